"""Networks of equal cost, compared by short real trainings. Everything measured is stored."""

import math
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from acatool import ranks
from acatool.console import say
from acatool.data.images import hold_out
from acatool.files import write_json
from acatool.genotype.model import Genotype
from acatool.genotype.native import from_dict, to_dict
from acatool.models.by_class import by_class
from acatool.models.scoring import in_torch, score
from acatool.plan.budget import Footprint
from acatool.plan.fitting import Fitter
from acatool.plan.network import Plan, plan_source
from acatool.plan.shape import Shape, make_shape
from acatool.seeds import seeded
from acatool.training.changes import customised
from acatool.training.loop import run_briefly
from acatool.training.precise_norm import recompute_statistics
from acatool.training.recipe import TrainingRecipe
from acatool.training.runs import CANDIDATES_FILE, RESULT_HEADER, read_result
from acatool.training.setup import Job
from acatool.training.train import training_step

SEARCHED = "searched"  # a family; the others are the baselines
VALIDATION_EVERY = 5
LEAST_STEPS = 100  # fewer tell nets apart by luck
NORM_IMAGES = 512


@dataclass(frozen=True)
class Round:
    """One short training, scored on the validation images."""

    epochs: int
    accuracy: float  # balanced, if the training is
    loss: float | None  # None if it diverged


@dataclass(frozen=True)
class Entrant:
    name: str
    family: str
    genotype: Genotype  # with its shape
    footprint: Footprint
    rounds: list[Round] = field(default_factory=list)

    @property
    def shape(self) -> Shape:
        return make_shape(self.genotype.shape)

    @property
    def plan(self) -> Plan:
        return plan_source(self.genotype, {})

    def to_dict(self) -> dict[str, Any]:
        rounds = list(map(asdict, self.rounds))
        return {
            **vars(self),
            "genotype": to_dict(self.genotype),
            "footprint": asdict(self.footprint),
            "rounds": rounds,
        }


def read_entrants(folder: Path) -> dict[str, Entrant | None]:
    """By name. None is one that did not fit."""
    stored = read_result(folder, CANDIDATES_FILE)
    entrants: dict[str, Entrant | None] = dict.fromkeys(stored.get("too_dear", ()))
    for each in stored.get("candidates", ()):
        entrants[each["name"]] = Entrant(
            name=each["name"],
            family=each["family"],
            genotype=from_dict(each["genotype"]),
            footprint=Footprint(**each["footprint"]),
            rounds=[Round(**one) for one in each["rounds"]],
        )
    return entrants


class Race:
    """What the folder already holds is not measured again, so a resumed race chooses alike."""

    def __init__(self, job: Job[TrainingRecipe], fitter: Fitter, folder: Path) -> None:
        self.job, self.fitter, self.folder = job, fitter, folder
        self.entrants = ranks.on_leader(lambda: read_entrants(folder))
        data = job.setup.data
        if data.validation is None:
            self.train, self.validation = hold_out(data.train, VALIDATION_EVERY, job.setup.seed)
        else:
            self.train, self.validation = data.train, data.validation

    def _save(self) -> None:
        record = {
            "validation_images": len(self.validation),
            "candidates": [each.to_dict() for each in self.entrants.values() if each],
            "too_dear": [name for name, each in self.entrants.items() if not each],
        }
        ranks.on_leader(lambda: write_json(self.folder / CANDIDATES_FILE, RESULT_HEADER | record))

    def enter(self, name: str, family: str, fit: Callable[[], Plan | None]) -> Entrant | None:
        def fitted() -> Entrant | None:
            plan = fit()
            if plan is None:
                return None
            return Entrant(name, family, plan.genotype, self.fitter.footprint(plan))

        if name not in self.entrants:
            self.entrants[name] = ranks.on_leader(fitted)
            self._save()
        return self.entrants[name]

    def epochs_for(self, share: float) -> int:
        """Of a round that is that share of the whole training."""
        recipe = self.job.recipe
        steps = max(len(self.train) // recipe.batch_size, 1)
        wanted = max(round(share * recipe.epochs), math.ceil(LEAST_STEPS / steps))
        return min(wanted, recipe.epochs)

    def _train(self, entrant: Entrant, epochs: int) -> Round:
        """From scratch, with the whole schedule: half of a long one says little."""
        plan, setup = entrant.plan, self.job.setup
        recipe = customised(self.job.recipe, {"epochs": epochs})
        job = replace(self.job, recipe=recipe, shape=plan.shape)
        step, batches = training_step(job, plan), job.batches(self.train, recipe.cutout)
        run_briefly(entrant.name, step, batches, epochs, setup.seed)
        recompute_statistics(step, batches, setup.seed, NORM_IMAGES)
        for statistic in step.net.buffers():
            ranks.follow_leader(statistic)
        with seeded(setup.device, setup.seed):
            scores = score(in_torch(step.net, setup.device), self.validation, shared=True)
        if not math.isfinite(scores.loss):
            return Round(epochs, 0, None)
        if not recipe.balance:
            return Round(epochs, scores.accuracy, scores.loss)
        labels = scores.labels.cpu()
        by_label = [scores.losses[labels == label].mean().item() for label in labels.unique()]
        balanced = by_class(scores, setup.data.classes).balanced_accuracy
        return Round(epochs, balanced, sum(by_label) / len(by_label))

    def result(self, entrant: Entrant, epochs: int) -> Round:
        for known in entrant.rounds:
            if known.epochs == epochs:
                return known
        entrant.rounds.append(new := self._train(entrant, epochs))
        self._save()
        shape = entrant.shape
        say(
            f"  {entrant.name}: {shape.cells} cells of {shape.channels} channels, "
            f"{entrant.footprint.latency_ms:.3g} ms; after epoch {epochs}, {new.accuracy:.1%}"
        )
        return new

    def ranked(self, entrants: Iterable[Entrant | None], epochs: int) -> list[Entrant]:
        """The best first, by validation loss, which is steadier than the accuracy."""

        def loss(entrant: Entrant) -> float:
            found = self.result(entrant, epochs).loss
            return math.inf if found is None else found

        return sorted(filter(None, entrants), key=loss)
