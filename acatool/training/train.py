"""Training a genotype's network."""

from dataclasses import replace
from typing import Unpack

from acatool import ranks
from acatool.console import say
from acatool.genotype.model import Genotype
from acatool.genotype.native import save, to_dict
from acatool.genotype.sources import GENOTYPE_FILE, Source, open_source
from acatool.nets.target import TargetNet
from acatool.plan.network import Plan, make_plan, resolve
from acatool.seeds import seeded
from acatool.training.ending import Trained, save_and_test, write_result
from acatool.training.loop import run_epochs
from acatool.training.presets import TRAINING_RECIPES
from acatool.training.recipe import TrainingRecipe
from acatool.training.settings import Command, RunOptions, recipe_flags
from acatool.training.setup import Job, Setup, make_job, prepare
from acatool.training.step import TargetStep

TRAIN = Command({"train": TrainingRecipe}, recipe_flags("train"), options=("allocation",))


def training_job(setup: Setup) -> Job[TrainingRecipe]:
    return make_job(setup, "train", TRAINING_RECIPES[setup.layout], lambda _: len(setup.data.train))


def training_step(job: Job[TrainingRecipe], plan: Plan) -> TargetStep:
    with seeded(job.setup.device, job.setup.seed):
        net = TargetNet(plan, auxiliary=job.recipe.auxiliary_weight > 0)
    net.set_normalisation(*job.setup.data.statistics)
    return TargetStep(net, job.recipe, job.setup.device)


def train_job(job: Job[TrainingRecipe], genotype: Genotype) -> Trained:
    setup, recipe, data = job.setup, job.recipe, job.setup.data
    plan = make_plan(genotype, job.shape)
    setup.open_test()  # a fault in it should show now, and not after the training
    step = training_step(job, plan)
    run = job.open_folder("train", {}, genotype=to_dict(replace(genotype, provenance={})))
    ranks.on_leader(lambda: save(genotype, run.path / GENOTYPE_FILE))
    say(f"Training on {data} into {run.path}", style="bold")
    say(f"  {plan}\n  {job}")

    batches = job.batches(data.train, recipe.cutout)
    run_epochs("train", step, [batches], recipe.epochs, setup.seed, run)

    trained, _ = save_and_test(setup, step.net, run.path)
    ranks.on_leader(lambda: write_result(trained))
    return trained


def train(
    genotype: Source, *, allocation: str | None = None, **options: Unpack[RunOptions]
) -> Trained:
    """Train a genotype's network, and test its last epoch."""
    opened = open_source(genotype)
    setup = prepare(TRAIN, {**options, "allocation": allocation})
    resolved, _ = resolve(opened, {"allocation": setup.options.get("allocation")})
    return train_job(training_job(setup), resolved)
