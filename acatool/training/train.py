"""Training a genotype's network from scratch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor

from acatool import ranks
from acatool.console import say
from acatool.data.batches import Batch
from acatool.files import write_json
from acatool.genotype.model import Genotype
from acatool.genotype.native import save, to_dict
from acatool.genotype.sources import GENOTYPE_FILE, MODEL_FILE, Source
from acatool.nets.target import TargetNet
from acatool.plan.network import Plan, make_plan, resolve
from acatool.training.descent import Figures, WeightDescent, accuracy
from acatool.training.devices import autocast, seeded
from acatool.training.loop import fit
from acatool.training.models import Model, save_model
from acatool.training.recipes import TRAINING_RECIPES, TrainingRecipe
from acatool.training.runs import RESULT_FILE, RESULT_HEADER, Record
from acatool.training.scoring import score, torch_classifier
from acatool.training.setup import Job, RunOptions, Setup, make_job, prepare


class TrainingStep:
    def __init__(self, net: TargetNet, recipe: TrainingRecipe, device: torch.device) -> None:
        self.net, self.recipe, self.device = net.to(device), recipe, device
        self.descent = WeightDescent(net, recipe)
        self.drop_path = torch.zeros((), device=device) if recipe.drop_path else None
        self.variant = "train" if recipe.cuda_graph else None

    def schedule(self, position: float) -> None:
        self.descent.schedule(position)
        if self.drop_path is not None:
            self.drop_path.fill_(self.recipe.drop_path * math.floor(position) / self.recipe.epochs)

    def measure(self, batch: Batch) -> tuple[Tensor, Figures]:
        images, labels = batch
        with autocast(self.device, self.recipe.precision):
            heads = self.net.heads(images, self.drop_path)
        smoothing = self.recipe.label_smoothing
        loss, *others = (
            F.cross_entropy(h.float(), labels, label_smoothing=smoothing) for h in heads
        )
        figures = {"train_loss": loss.detach(), "train_accuracy": accuracy(heads[0], labels)}
        return loss + self.recipe.auxiliary_weight * sum(others), figures

    def __call__(self, *batches: Batch) -> Figures:
        return self.descent.minimise(self.measure, *batches)

    def summary(self) -> Record:
        return {"learning_rate": self.descent.rate.item()}

    def state_dict(self) -> dict[str, Any]:
        return self.descent.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.descent.load_state_dict(state)


@dataclass(frozen=True)
class Trained:
    folder: Path
    test_accuracy: float
    test_loss: float
    test_images: int
    test_split: str  # test; val where there is no test; or held-out
    parameters: int
    macs: int


def training_job(setup: Setup) -> Job[TrainingRecipe]:
    return make_job(setup, "train", TRAINING_RECIPES[setup.layout], lambda _: len(setup.data.train))


def training_step(job: Job[TrainingRecipe], plan: Plan) -> TrainingStep:
    with seeded(job.setup.device, job.setup.seed):
        net = TargetNet(plan, auxiliary=job.recipe.auxiliary_weight > 0)
    net.set_normalisation(*job.setup.data.statistics)
    return TrainingStep(net, job.recipe, job.setup.device)


def train_job(job: Job[TrainingRecipe], genotype: Genotype) -> Trained:
    setup, recipe, data = job.setup, job.recipe, job.setup.data
    plan, test = make_plan(genotype, job.shape), data.open_test()
    step = training_step(job, plan)
    net = step.net
    run = job.open_folder("train", {}, genotype=to_dict(replace(genotype, provenance={})))
    ranks.on_leader(lambda: save(genotype, run.path / GENOTYPE_FILE))
    say(f"Training on {data} into {run.path}", style="bold")
    say(f"  {plan}\n  {job}")

    fit("train", step, [job.batches(data.train, recipe.cutout)], recipe.epochs, setup.seed, run)

    model = Model(net, data.classes, data.crop_fraction)
    ranks.on_leader(lambda: save_model(model, run.path / MODEL_FILE))
    for statistic in net.buffers():  # all ranks test the net that was saved
        ranks.follow_leader(statistic)
    with seeded(setup.device, setup.seed):
        tested = score(torch_classifier(net, setup.device), test, shared=True)
    cost = plan.cost.parameters, plan.cost.macs
    result = Trained(run.path, tested.accuracy, tested.loss, tested.images, data.test_name, *cost)
    figures = {name: value for name, value in vars(result).items() if name != "folder"}
    ranks.on_leader(lambda: write_json(run.path / RESULT_FILE, RESULT_HEADER | figures))
    return result


def train(
    genotype: Source, *, allocation: str | None = None, **options: Unpack[RunOptions]
) -> Trained:
    """Train a genotype's network, and test its last epoch."""
    resolved, _ = resolve(genotype, {"allocation": allocation})
    return train_job(training_job(prepare(options)), resolved)
