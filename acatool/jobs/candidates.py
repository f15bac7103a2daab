"""The networks that a run may deliver: proposing their cells, fitting them, and choosing one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from acatool import ranks
from acatool.budget.fitting import Net, architecture_of, counted
from acatool.budget.planning import trial_epochs
from acatool.budget.shapes import MOST_CHANNELS, shapes_within, smallest
from acatool.config.budget import Budget, Footprint
from acatool.config.options import asked_shape
from acatool.console import say, warn
from acatool.files import write_atomically, write_json
from acatool.genotype.derive import sample
from acatool.genotype.formats import from_dict, to_dict, to_json
from acatool.genotype.model import Genotype
from acatool.genotype.sources import GENOTYPE_FILE, RESIDUAL, load, load_shipped
from acatool.jobs.planning import Planned
from acatool.plan.network import Plan, make_plan, plan_source, resolve
from acatool.search.run import Found
from acatool.store.files import (
    CANDIDATES_FILE,
    CHOSEN_FILE,
    RESULT_HEADER,
    SEARCHED,
    Record,
    read_history,
)
from acatool.store.migration import read_candidates
from acatool.training.train import Trial, train_briefly

VALIDATION_EVERY = 5


@dataclass(frozen=True)
class Candidate:
    """A network that fits. Its family is `searched`, `resnet`, `random-N` or `backbone`."""

    name: str
    family: str
    plan: Net
    footprint: Footprint
    trial: Trial | None = None

    @property
    def genotype(self) -> Genotype:
        """Its cells. Only candidates that have some are compared and stored."""
        assert isinstance(self.plan, Plan)
        return self.plan.genotype


def _wiring(genotype: Genotype) -> list[list[tuple[int, int, str]]]:
    cells = genotype.cells.values()
    return [sorted((state, edge.source, edge.op) for state, edge in c.edges()) for c in cells]


def _latest_cells(found: Found, count: int, budget: Budget) -> list[Genotype]:
    """Return a search's own choice, and then those of its earlier epochs that differ."""
    provenance = {**found.genotype.provenance, "budget": str(budget)}
    cells = [replace(found.genotype, provenance=provenance)]
    for record in reversed(read_history(found.folder)):
        genotype = replace(from_dict(record["genotype"]), provenance=provenance)
        if _wiring(genotype) not in map(_wiring, cells):
            cells.append(genotype)
    return cells[:count]


def proposed_cells(
    planned: Planned, found: Found | None, *, with_residual: bool
) -> dict[str, list[Genotype]]:
    """Return the cells to choose among, by family: the searched, the residual and random ones."""
    residual = {RESIDUAL: [load_shipped(RESIDUAL)]} if with_residual else {}
    if found is None or planned.search is None:
        return residual
    if planned.time_plan is None:
        allocation = planned.options.get("allocation", "")
        return {SEARCHED: [resolve(found.genotype, {"allocation": allocation})[0]]}
    recipe = planned.search.recipe
    cells = {SEARCHED: _latest_cells(found, recipe.finalists, planned.budget), **residual}
    for number in range(1, recipe.random_baselines + 1):
        seed = (planned.search.seed * 1000 + number) % 2**63
        drawn = sample(recipe.space, seed=seed, nodes=recipe.nodes, chain=recipe.chain)
        cells[f"random-{number}"] = [drawn]
    return cells


def fit_within(planned: Planned, genotype: Genotype, out: Path) -> Plan | None:
    """Return a cell's widest net in the planned shape, or the one whose training began in `out`."""
    fitter, shape = planned.fitters[-1], planned.training.shape
    if (out / GENOTYPE_FILE).exists():  # whatever this machine would measure now
        return plan_source(load(out / GENOTYPE_FILE), {})
    shaped = replace(genotype, shape=shape.to_dict())
    return replace(fitter, most_channels=shape.channels).widest(shaped, shape)


def _fit_other(planned: Planned, genotype: Genotype, family: str) -> Plan | None:
    """Fit a cell that the shape was not planned for. Only an untimed run may make it wider."""
    shape, fixed = planned.training.shape, asked_shape(planned.options)
    is_timed = "max_time" in planned.options
    most_channels = shape.channels if is_timed else fixed.get("channels", MOST_CHANNELS)
    fitter = replace(planned.fitters[-1], most_channels=most_channels)
    widest = fitter.widest_allocated if family == SEARCHED else fitter.widest
    others = shapes_within(
        fitter.budget, [shape.input], shape.classes, fixed | {"align": shape.align}
    )
    for each in (shape, smallest(others, fixed)):
        if plan := widest(replace(genotype, shape=each.to_dict()), each):
            return plan
    return None


def _candidate_from(stored: Record) -> Candidate:
    plan = plan_source(from_dict(stored["genotype"]), {})
    trial = Trial(**stored["rounds"][-1]) if stored["rounds"] else None
    return Candidate(
        stored["name"], stored["family"], plan, Footprint(**stored["footprint"]), trial
    )


def _write_candidates(folder: Path, candidates: Sequence[Candidate], **entries: object) -> None:
    listed = [
        {
            "name": each.name,
            "family": each.family,
            "genotype": to_dict(each.genotype),
            "footprint": asdict(each.footprint),
            "rounds": [asdict(each.trial)] if each.trial else [],
        }
        for each in candidates
    ]
    stored = read_candidates(folder) | entries | {"candidates": listed}
    write_json(folder / CANDIDATES_FILE, RESULT_HEADER | stored)


def fit_residual(planned: Planned, out: Path) -> Plan:
    """Fit the residual cell. Planning has made sure that at least its narrowest net fits."""
    residual, shape = load_shipped(RESIDUAL), planned.training.shape
    return fit_within(planned, residual, out) or planned.fitters[-1].narrowest(residual, shape)


def _fit_all(
    planned: Planned, cells: Mapping[str, list[Genotype]], folder: Path
) -> list[Candidate]:
    """Fit the families that the search's folder does not list yet, and store them there."""
    stored, fitter = read_candidates(folder), planned.fitters[-1]
    candidates, too_large = list(map(_candidate_from, stored["candidates"])), stored["too_dear"]
    known = {*too_large, *(each.family for each in candidates)}
    missing = [family for family in cells if family not in known]
    for family in missing:
        for number, genotype in enumerate(cells[family], 1):
            name = family if number == 1 else f"{family}-{number}"
            if family == RESIDUAL:
                plan: Plan | None = fit_residual(planned, folder / RESIDUAL)
            else:
                plan = _fit_other(planned, genotype, family)
            if plan:
                candidates.append(Candidate(name, family, plan, fitter.footprint(plan)))
            else:
                too_large.append(name)
                warn(f"the cell {name} does not fit into {fitter.budget} at any width.")
    if not any(each.family in (SEARCHED, RESIDUAL) for each in candidates):
        least = fitter.narrowest(cells[SEARCHED][0], planned.training.shape)
        cure = f"Raise the budget, or give {folder / GENOTYPE_FILE} to `acatool fit`."
        raise fitter.refusal(least, cure)
    if missing:
        _write_candidates(folder, candidates, too_dear=too_large)
    places = {SEARCHED: 0, RESIDUAL: 1}  # random cells come last, and the first wins a tie
    return sorted(candidates, key=lambda each: places.get(each.family, len(places)))


def fit_candidates(
    planned: Planned, cells: Mapping[str, list[Genotype]], found: Found | None, out: Path
) -> list[Candidate]:
    """Give each cell the widths that the budget allows. The chosen one will train in `out`."""
    if planned.start:  # the plan has chosen it
        net = planned.start.architecture
        return [Candidate(net.kind, net.kind, net, counted(net))]
    if planned.time_plan is None:
        plan = make_plan(cells[SEARCHED][0], planned.training.shape)
        return [Candidate(SEARCHED, SEARCHED, plan, counted(plan))]
    if found is None:
        plan = ranks.on_leader(lambda: fit_residual(planned, out))
        return [Candidate(RESIDUAL, RESIDUAL, plan, counted(plan))]
    return ranks.on_leader(lambda: _fit_all(planned, cells, found.folder))


def _with_trials(planned: Planned, candidates: list[Candidate], folder: Path) -> list[Candidate]:
    """Train each candidate briefly, unless an earlier process has, and score it."""
    job, teacher = planned.training, planned.inputs.teacher
    images, validation = job.data.train, job.data.validation
    if validation is None:
        images, validation = job.hold_out("validation", images, VALIDATION_EVERY)
    targets = teacher.targets(images) if teacher else None  # without the validation's labels
    count = len(targets.images if targets else images)
    epochs = trial_epochs(count, job.recipe.batch_size, job.recipe.epochs)
    say(f"Trying {len(candidates)} candidates on {len(validation):,} validation images", "bold")
    tried = list(candidates)
    for place, each in enumerate(candidates):
        if each.trial and each.trial.epochs == epochs:
            continue
        trial = train_briefly(job, architecture_of(each.plan), epochs, images, validation, targets)
        tried[place] = replace(each, trial=trial)
        ranks.on_leader(lambda: _write_candidates(folder, tried, validation_images=len(validation)))
        say(f"  {each.name}: {trial.accuracy:.1%} after epoch {epochs}, with {each.plan}")
    return tried


def _loss(candidate: Candidate) -> float:
    trial = candidate.trial
    return math.inf if trial is None or trial.loss is None else trial.loss


def _merit(candidate: Candidate) -> tuple[float, float]:
    return candidate.trial.accuracy if candidate.trial else 0, -_loss(candidate)


def choose(
    planned: Planned, candidates: list[Candidate], found: Found | None
) -> tuple[Candidate, list[Candidate]]:
    """Return the candidate that is best on validation images, and each family's best.

    Within a family the loss decides, which is steadier. No test image is read.
    """
    if found is None or planned.time_plan is None:
        return candidates[0], candidates
    if len(candidates) > 1 and not all(each.trial for each in candidates):
        candidates = _with_trials(planned, candidates, found.folder)
    families: dict[str, list[Candidate]] = {}
    for each in candidates:
        families.setdefault(each.family, []).append(each)
    finalists = [min(members, key=_loss) for members in families.values()]
    chosen = max(finalists, key=_merit)
    files = {CHOSEN_FILE: chosen}
    if finalists[0].family == SEARCHED:
        files[GENOTYPE_FILE] = finalists[0]
    for name, each in files.items() if ranks.leads() else ():
        write_atomically(found.folder / name, to_json(each.genotype))
    return chosen, finalists
