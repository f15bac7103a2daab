"""Training a network with stochastic architectures."""

import json
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Unpack

import torch

from acatool import ranks
from acatool.config.merge import RunKind, merge, recipe_flags
from acatool.config.nsa_recipes import DEFAULT_VARIANT, NEED_LABELS, VARIANTS, recipes_for
from acatool.config.options import RunOptions
from acatool.config.stochastic import StochasticRecipe
from acatool.console import say
from acatool.data.batches import Batches
from acatool.data.images import Images, hold_out
from acatool.data.splits import Data
from acatool.errors import UserError, choose, require_whole
from acatool.files import PathLike, write_atomically
from acatool.genotype.model import NB201
from acatool.genotype.wiring import RESIDUAL, WIRINGS_FILE, Wiring
from acatool.nets.nsa.ensemble import ensemble_of
from acatool.nets.nsa.network import Family, StochasticNet
from acatool.plan.shape import COMPACT
from acatool.seeds import seeded
from acatool.training.initialisation import initialise
from acatool.training.loop import run_epochs
from acatool.training.nsa_steps import FewLabelsStep, StochasticStep, TwoViews
from acatool.training.precise_norm import recompute_statistics
from acatool.training.setup import Job, Setup, make_job, make_setup
from acatool.training.testing import DETAILS, Trained, save_and_test, write_result

NSA = RunKind(
    {"train": StochasticRecipe},
    recipe_flags("train") | {"nodes": ("train.cells",), "architectures": ("train.architectures",)},
    options=("variant", "labels", *DETAILS),
)
VALIDATION_EVERY = 10


@dataclass(frozen=True)
class TrainedStochastic(Trained):
    """The test figures and the multiply-adds are the ensemble's."""

    variant: str
    architectures: int
    epoch: int  # whose weights were kept
    passes: int
    mutual_information: float


def _with_few_labels(data: Data, labels: int, seed: int) -> dict[str, Images]:
    """The labelled images are drawn without regard to class."""
    require_whole("--labels", labels, 2, 10**12)
    if labels > len(data.train):
        raise UserError(
            f"--labels {labels:,} is more than the {len(data.train):,} training images."
        )
    pool, validation = data.train, data.validation
    if validation is None:
        pool, validation = hold_out(pool, VALIDATION_EVERY, seed)
    most = len(pool) - 2 * ranks.count()
    if labels > most:
        raise UserError(
            f"--labels {labels:,} leaves no batch of unlabelled images beside the validation "
            f"split. Give at most {most:,}, or leave it out to use every label."
        )
    order = torch.randperm(len(pool), generator=torch.Generator().manual_seed(seed))
    labelled = pool.select(order[:labels].sort().values)
    unlabelled = pool.select(order[labels:].sort().values)
    return {"labelled": labelled, "unlabelled": unlabelled, "validation": validation}


def stochastic_net(job: Job[StochasticRecipe]) -> StochasticNet:
    family = Family(**{each.name: getattr(job.recipe, each.name) for each in fields(Family)})
    with seeded(job.setup.device, job.setup.seed):
        net = StochasticNet(job.shape, family, auxiliary=job.recipe.auxiliary_weight > 0)
    initialise(net, job.recipe, job.setup.data)
    net.set_normalisation(*job.setup.data.statistics)
    return net


def _half_batches(job: Job[StochasticRecipe], split: Images) -> Batches:
    half = max(job.recipe.batch_size // (2 * ranks.count()), 2) * ranks.count()
    halved = replace(job, recipe=replace(job.recipe, batch_size=half))
    one = halved.batches(split, job.recipe.cutout)
    views = TwoViews if job.recipe.consistency else Batches
    return views(one.split, one.batch_size, one.augmentation, one.device)


def _wirings(net: StochasticNet) -> str:
    names = (RESIDUAL if net.family.residual else f"seed {n + 1}" for n in range(len(net.links)))
    wirings = map(Wiring, names, net.links.cpu().numpy())
    return "".join(f"{json.dumps(each.to_dict(), separators=(',', ':'))}\n" for each in wirings)


def _variant_of(setup: Setup) -> str:
    variant = str(setup.options.variant or DEFAULT_VARIANT).strip().lower()
    choose("variant", variant, VARIANTS)
    if variant in NEED_LABELS and setup.options.labels is None:
        raise UserError(f"--variant {variant} is a baseline for few labels. Add --labels N.")
    if setup.options.align or setup.options.se:
        raise UserError("align and se belong to a genotype's network, not to NSA.")
    return variant


def _step_and_streams(
    job: Job[StochasticRecipe], splits: dict[str, Images]
) -> tuple[StochasticStep, list[Batches]]:
    net, recipe, device = stochastic_net(job), job.recipe, job.setup.device
    if not splits:
        return StochasticStep(net, recipe, device), [
            job.batches(job.setup.data.train, recipe.cutout)
        ]
    streams = [_half_batches(job, splits[name]) for name in ("unlabelled", "labelled")]
    return FewLabelsStep(net, recipe, device, splits["validation"]), streams


def _describe(job: Job[StochasticRecipe], net: StochasticNet, splits: dict[str, Images]) -> None:
    recipe = job.recipe
    say(
        f"  architectures: {recipe.architectures:,}; 3 stages of {recipe.cells} nodes from "
        f"{recipe.channels} channels; {net.parameter_count():,} parameters\n  {job}"
    )
    if splits:
        say(f"  images: {', '.join(f'{len(split):,} {name}' for name, split in splits.items())}")


def _finish(
    job: Job[StochasticRecipe], net: StochasticNet, folder: Path, epoch: int
) -> TrainedStochastic:
    ensemble = ensemble_of(net)
    trained, scores = save_and_test(job.setup, ensemble, folder)
    result = TrainedStochastic(
        **vars(trained),
        variant=_variant_of(job.setup),
        architectures=job.recipe.architectures,
        epoch=epoch,
        passes=ensemble.passes.number,
        mutual_information=float(scores.information.mean()),
    )
    ranks.on_leader(lambda: write_result(result))
    return result


def nsa_train(
    *,
    variant: str | None = None,
    architectures: int | None = None,
    labels: int | None = None,
    nodes: int | None = None,
    errors: PathLike | None = None,
    confusion: PathLike | None = None,
    **options: Unpack[RunOptions],
) -> TrainedStochastic:
    """Train one set of weights under many wirings. With `labels`, only so many are labelled."""
    own = {"variant": variant, "architectures": architectures, "labels": labels, "nodes": nodes}
    merged = merge(NSA, {**options, **own, "errors": errors, "confusion": confusion})
    setup = make_setup(replace(NSA, chooses_on_validation=merged.labels is not None), merged)
    if setup.layout in (COMPACT, NB201):
        raise UserError(f"the {setup.layout} layout is for cells. NSA takes cifar or imagenet.")
    data, variant, labels = setup.data, _variant_of(setup), merged.labels
    splits = {} if labels is None else _with_few_labels(data, labels, setup.seed)
    by_sgd = setup.release.nsa_quick_is_sgd
    recipes = recipes_for(variant, setup.layout, few_labels=bool(splits), quick_by_sgd=by_sgd)
    job = make_job(setup, "train", recipes, lambda _: len(data.train))
    setup.open_test()  # a fault in it should show now, and not after the training
    step, streams = _step_and_streams(job, splits)
    labelled = splits.get("labelled", data.train)
    step.log_shares = job.log_shares(labelled)
    recorded = {name: split for name, split in splits.items() if name != "unlabelled"}
    description = replace(job.describe("nsa"), variant=variant, labels=labels)
    with job.open_folder(description, recorded) as run:
        ranks.on_leader(lambda: write_atomically(run.path / WIRINGS_FILE, _wirings(step.net)))
        say(f"Training {variant} on {data} into {run.path}", style="bold")
        _describe(job, step.net, splits)

        epoch = len(run_epochs("train", step, streams, job.recipe.epochs, setup.seed, run))

        if isinstance(step, FewLabelsStep):
            step.net.load_state_dict(step.best["net"])
            epoch = step.best["epoch"]
        if job.recipe.precise_norm:
            batches = job.batches(labelled, job.recipe.cutout)
            recompute_statistics(step, batches, setup.seed)
        return _finish(job, step.net, run.path, epoch)
