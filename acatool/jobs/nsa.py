"""Training a network with stochastic architectures."""

import json
from dataclasses import dataclass, fields, replace
from typing import Unpack

import torch

from acatool import ranks
from acatool.config.merge import merge, warn_of_idle_settings
from acatool.config.options import NSA, NsaOptions, Options
from acatool.config.presets import NSA_VARIANTS, nsa_recipes
from acatool.config.recipe import StochasticRecipe
from acatool.console import keeping_warnings, say
from acatool.data.batches import Batches
from acatool.data.images import Images
from acatool.errors import UserError, choose, require_whole
from acatool.files import write_atomically
from acatool.genotype.model import NB201
from acatool.genotype.wiring import RESIDUAL, WIRINGS_FILE, Wiring
from acatool.jobs.inputs import Inputs, details_of, open_folder, open_inputs, record_of
from acatool.jobs.stages import as_stored, make_job, recipe_layout
from acatool.nets.nsa.ensemble import ensemble_of
from acatool.nets.nsa.network import Family, StochasticNet
from acatool.plan.shape import COMPACT
from acatool.seeds import seeded
from acatool.training.finishing import recompute_statistics
from acatool.training.initialisation import initialise
from acatool.training.job import Job
from acatool.training.loop import run_epochs
from acatool.training.nsa_steps import FewLabelsStep, StochasticStep, TwoViews
from acatool.training.testing import Trained, save_and_test, write_result

VALIDATION_EVERY = 10


@dataclass(frozen=True)
class TrainedStochastic(Trained):
    """The result of an NSA training. Its test and its multiply-adds are the ensemble's."""

    variant: str
    architectures: int
    epoch: int  # whose weights were kept
    passes: int
    mutual_information: float
    labels_used: int  # in all: with `labels`, also those that chose the epoch


def _with_few_labels(job: Job[StochasticRecipe], labels: int) -> dict[str, Images]:
    """Split the images into labelled ones, drawn without regard to class, the rest, and val."""
    data = job.data
    require_whole("--labels", labels, 2, 10**12)
    if labels > len(data.train):
        raise UserError(
            f"--labels {labels:,} is more than the {len(data.train):,} training images."
        )
    pool, validation = data.train, data.validation
    if validation is None:
        pool, validation = job.hold_out("validation", pool, VALIDATION_EVERY)
    most = len(pool) - 2 * ranks.count()
    if labels > most:
        raise UserError(
            f"--labels {labels:,} leaves no batch of unlabelled images beside the validation "
            f"split. Give at most {most:,}, or leave it out to use every label."
        )
    order = torch.randperm(len(pool), generator=torch.Generator().manual_seed(job.seed))
    labelled = pool.select(order[:labels].sort().values)
    unlabelled = pool.select(order[labels:].sort().values)
    return {"labelled": labelled, "unlabelled": unlabelled, "validation": validation}


def stochastic_net(job: Job[StochasticRecipe]) -> StochasticNet:
    """Build a job's network with its first weights."""
    family = Family(**{each.name: getattr(job.recipe, each.name) for each in fields(Family)})
    with seeded(job.device, job.seed):
        net = StochasticNet(job.shape, family, auxiliary=job.recipe.auxiliary_weight > 0)
    initialise(net, job.recipe, job.data)
    net.set_normalisation(*job.data.statistics)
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


def nsa_job(options: Options, inputs: Inputs) -> Job[StochasticRecipe]:
    """Make and check the job of the variant that the options ask for."""
    variant, layout = options["variant"], options.get("layout")
    choose("variant", variant, NSA_VARIANTS)
    if variant in ("labels-only", "pi") and "labels" not in options:
        raise UserError(f"--variant {variant} is a baseline for few labels. Add --labels N.")
    if options.get("align") or options.get("se"):
        raise UserError("align and se belong to a genotype's network, not to NSA.")
    if layout in (COMPACT, NB201):
        raise UserError(f"the {layout} layout is for cells. NSA takes cifar or imagenet.")
    recipes = nsa_recipes(variant, recipe_layout(options, inputs), few_labels="labels" in options)
    return make_job(options, inputs, "train", recipes, lambda job: len(job.data.train))


def _step_and_streams(
    job: Job[StochasticRecipe], splits: dict[str, Images]
) -> tuple[StochasticStep, list[Batches]]:
    net, recipe = stochastic_net(job), job.recipe
    if splits:
        streams = [_half_batches(job, splits[name]) for name in ("unlabelled", "labelled")]
        return FewLabelsStep(net, recipe, job.device, splits["validation"]), streams
    return StochasticStep(net, recipe, job.device), [job.batches(job.data.train, recipe.cutout)]


@keeping_warnings()
def nsa_train(**options: Unpack[NsaOptions]) -> TrainedStochastic:
    """Train one set of weights under many wirings. With `labels`, only so many train it."""
    asked = merge(NSA, options)
    inputs = open_inputs(NSA, asked, chooses_on_validation="labels" in asked)
    job = as_stored(nsa_job(asked, inputs), asked, "train")
    splits = _with_few_labels(job, asked["labels"]) if "labels" in asked else {}
    inputs.open_test()
    step, streams = _step_and_streams(job, splits)
    net, recipe, labelled = step.net, job.recipe, splits.get("labelled", job.data.train)
    step.log_shares = job.log_shares(labelled)

    record = replace(record_of(NSA, asked, inputs), train=recipe, shape=job.shape)
    held_out = {name: images for name, images in splits.items() if name != "unlabelled"}
    labels_used = len(labelled) + len(splits.get("validation", ()))
    warn_of_idle_settings(job.recipe, asked["changes"]["train"], asked)
    with open_folder(record, asked, inputs, held_out) as folder:
        ranks.on_leader(lambda: write_atomically(folder.path / WIRINGS_FILE, _wirings(net)))
        say(f"Training {asked['variant']} on {job.data} into {folder.path}", style="bold")
        say(
            f"  architectures: {recipe.architectures:,}; 3 stages of {recipe.cells} nodes from "
            f"{recipe.channels} channels; {net.parameter_count():,} parameters\n  {job}"
        )
        if splits:
            say(f"  images: {', '.join(f'{len(splits[name]):,} {name}' for name in splits)}")
            say(f"  {labels_used:,} labels are used in all, since validation chooses the epoch")
        epoch = len(run_epochs("train", step, streams, recipe.epochs, job.seed, folder))
        if isinstance(step, FewLabelsStep):
            net.load_state_dict(step.best["net"])
            epoch = step.best["epoch"]
        if recipe.precise_norm:
            recompute_statistics(step, job.batches(labelled, recipe.cutout), job.seed)

        ensemble = ensemble_of(net)
        trained, scores = save_and_test(job, ensemble, folder.path, details_of(asked))
        result = TrainedStochastic(
            **vars(trained),
            variant=asked["variant"],
            architectures=recipe.architectures,
            epoch=epoch,
            passes=ensemble.passes.number,
            mutual_information=float(scores.information.mean()),
            labels_used=labels_used,
        )
        return ranks.on_leader(lambda: write_result(result))
