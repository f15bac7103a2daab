"""The record of a race: each candidate's cost and its short trainings. It decides nothing."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from acatool import ranks
from acatool.budget.fitting import Fitter
from acatool.config.budget import Footprint
from acatool.console import say
from acatool.files import write_json
from acatool.genotype.model import Genotype
from acatool.genotype.native import from_dict, to_dict
from acatool.plan.network import Plan, plan_source
from acatool.plan.shape import Shape, make_shape
from acatool.store.files import CANDIDATES_FILE, RESULT_HEADER, read_result

SEARCHED = "searched"  # a family; the others are the baselines


@dataclass(frozen=True)
class Rung:
    """One short training, scored on the validation images."""

    epochs: int
    accuracy: float  # balanced, if the training is
    loss: float | None  # None if it diverged


@dataclass(frozen=True)
class Candidate:
    name: str
    family: str
    genotype: Genotype  # with its shape
    footprint: Footprint
    rungs: list[Rung] = field(default_factory=list)

    @property
    def shape(self) -> Shape:
        return make_shape(self.genotype.shape)

    @property
    def plan(self) -> Plan:
        return plan_source(self.genotype, {})

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "family": self.family,
            "genotype": to_dict(self.genotype),
            "footprint": asdict(self.footprint),
            "rounds": list(map(asdict, self.rungs)),
        }


Candidates = dict[str, Candidate | None]  # by name; None did not fit
Trainer = Callable[[str, Plan, int], Rung]  # a network's name, its plan and the epochs


def write_candidates(
    folder: Path,
    validation_images: int,
    candidates: Candidates,
    outcomes: dict[str, str] | None = None,
) -> None:
    record = {
        "validation_images": validation_images,
        "candidates": [each.to_dict() for each in candidates.values() if each],
        "too_dear": [name for name, each in candidates.items() if not each],
        "outcomes": outcomes or {},
    }
    ranks.on_leader(lambda: write_json(folder / CANDIDATES_FILE, RESULT_HEADER | record))


def read_candidates(folder: Path) -> Candidates:
    stored = read_result(folder, CANDIDATES_FILE)
    candidates: Candidates = dict.fromkeys(stored.get("too_dear", ()))
    for each in stored.get("candidates", ()):
        candidates[each["name"]] = Candidate(
            name=each["name"],
            family=each["family"],
            genotype=from_dict(each["genotype"]),
            footprint=Footprint(**each["footprint"]),
            rungs=[Rung(**one) for one in each["rounds"]],
        )
    return candidates


@dataclass(frozen=True)
class Race:
    """What is already known is not measured again, so a resumed race chooses alike."""

    fitter: Fitter
    trainer: Trainer
    candidates: Candidates = field(default_factory=dict)
    save: Callable[[Candidates], None] = lambda _: None
    outcomes: dict[str, str] = field(default_factory=dict)  # by name: why it went no further

    def note(self, candidates: Iterable[Candidate | None], outcome: str) -> None:
        """A later note replaces an earlier one."""
        self.outcomes.update((each.name, outcome) for each in candidates if each)

    def enter(self, name: str, family: str, fit: Callable[[], Plan | None]) -> Candidate | None:
        def fitted() -> Candidate | None:
            plan = fit()
            if plan is None:
                return None
            return Candidate(name, family, plan.genotype, self.fitter.footprint(plan))

        if name not in self.candidates:
            self.candidates[name] = ranks.on_leader(fitted)
            self.save(self.candidates)
        return self.candidates[name]

    def result(self, candidate: Candidate, epochs: int) -> Rung:
        for known in candidate.rungs:
            if known.epochs == epochs:
                return known
        rung = self.trainer(candidate.name, candidate.plan, epochs)
        candidate.rungs.append(rung)
        self.save(self.candidates)
        shape = candidate.shape
        say(
            f"  {candidate.name}: {shape.cells} cells of {shape.channels} channels, "
            f"{candidate.footprint.latency_ms:.3g} ms; after epoch {epochs}, {rung.accuracy:.1%}"
        )
        return rung
