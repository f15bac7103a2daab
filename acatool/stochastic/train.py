"""Training a network with stochastic architectures."""

import json
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Unpack

import torch

from acatool import ranks
from acatool.console import say
from acatool.data.batches import Batches
from acatool.data.splits import Data, Images, hold_out
from acatool.errors import UserError, choose, require_whole
from acatool.files import write_atomically, write_json
from acatool.genotype.sources import MODEL_FILE
from acatool.stochastic.ensemble import ensemble_of
from acatool.stochastic.models import StochasticModel, member_classifier
from acatool.stochastic.network import Family, StochasticNet
from acatool.stochastic.recipe import (
    DEFAULT_VARIANT,
    NEED_LABELS,
    VARIANTS,
    StochasticRecipe,
    recipes_for,
)
from acatool.stochastic.steps import FewLabelsStep, StochasticStep, TwoViews
from acatool.stochastic.uncertainty import Bin, judge
from acatool.stochastic.wiring import RESIDUAL, WIRINGS_FILE, Wiring
from acatool.training.devices import seeded
from acatool.training.loop import fit
from acatool.training.models import save_model
from acatool.training.runs import RESULT_FILE, RESULT_HEADER
from acatool.training.setup import Job, RunOptions, make_job, prepare

VALIDATION_EVERY = 10


@dataclass(frozen=True)
class TrainedStochastic:
    """The test figures are the ensemble's."""

    folder: Path
    variant: str
    architectures: int
    parameters: int
    epoch: int  # whose weights were kept
    passes: int
    test_accuracy: float
    test_loss: float
    test_images: int
    test_split: str
    calibration_error: float
    mutual_information: float
    reliability: list[Bin]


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
    if labels > (most := len(pool) - 2 * ranks.count()):
        raise UserError(
            f"--labels {labels:,} leaves no batch of unlabelled images beside the validation "
            f"split. Give at most {most:,}, or leave it out to use every label."
        )
    order = torch.randperm(len(pool), generator=torch.Generator().manual_seed(seed))
    labelled, unlabelled = (pool.select(i.sort().values) for i in order.tensor_split([labels]))
    return {"labelled": labelled, "unlabelled": unlabelled, "validation": validation}


def stochastic_net(job: Job[StochasticRecipe]) -> StochasticNet:
    family = Family(**{each.name: getattr(job.recipe, each.name) for each in fields(Family)})
    with seeded(job.setup.device, job.setup.seed):
        net = StochasticNet(job.shape, family, auxiliary=job.recipe.auxiliary_weight > 0)
    net.set_normalisation(*job.setup.data.statistics)
    return net


def _half_batches(job: Job[StochasticRecipe], split: Images) -> Batches:
    half = max(job.recipe.batch_size // (2 * ranks.count()), 2) * ranks.count()
    one = replace(job, recipe=replace(job.recipe, batch_size=half)).batches(
        split, job.recipe.cutout
    )
    views = TwoViews if job.recipe.consistency else Batches
    return views(one.split, one.batch_size, one.augmentation, one.device)


def _wirings(net: StochasticNet) -> str:
    names = (RESIDUAL if net.family.residual else f"seed {n + 1}" for n in range(len(net.links)))
    wirings = map(Wiring, names, net.links.cpu().numpy())
    return "".join(f"{json.dumps(each.to_dict(), separators=(',', ':'))}\n" for each in wirings)


def nsa_train(
    *,
    variant: str = DEFAULT_VARIANT,
    architectures: int | None = None,
    labels: int | None = None,
    nodes: int | None = None,
    **options: Unpack[RunOptions],
) -> TrainedStochastic:
    """Train one set of weights under many wirings. With `labels`, only so many are labelled."""
    choose("variant", variant := variant.strip().lower(), VARIANTS)
    if variant in NEED_LABELS and labels is None:
        raise UserError(f"--variant {variant} is a baseline for few labels. Add --labels N.")
    if options.get("align") or options.get("se"):
        raise UserError("align and se belong to a genotype's network, not to NSA.")
    given = {"architectures": architectures, "cells": nodes}
    settings = {
        **(options.get("settings") or {}),
        **{k: v for k, v in given.items() if v is not None},
    }
    setup = prepare(options | {"settings": settings})
    data, device = setup.data, setup.device
    splits = {} if labels is None else _with_few_labels(data, labels, setup.seed)
    recipes = recipes_for(variant, setup.layout, few_labels=bool(splits))
    job = make_job(setup, "train", recipes, lambda _: len(data.train))
    recipe, net, test = job.recipe, stochastic_net(job), data.open_test()
    if splits:
        step: StochasticStep = FewLabelsStep(net, recipe, device, splits["validation"])
        streams = [_half_batches(job, splits[name]) for name in ("unlabelled", "labelled")]
    else:
        step, streams = (
            StochasticStep(net, recipe, device),
            [job.batches(data.train, recipe.cutout)],
        )
    recorded = {name: split for name, split in splits.items() if name != "unlabelled"}
    run = job.open_folder("nsa", recorded, variant=variant, labels=labels)
    ranks.on_leader(lambda: write_atomically(run.path / WIRINGS_FILE, _wirings(net)))
    parameters = sum(p.numel() for name, p in net.named_parameters() if "auxiliary" not in name)
    say(f"Training {variant} on {data} into {run.path}", style="bold")
    say(
        f"  architectures: {recipe.architectures:,}; 3 stages of {recipe.cells} nodes from "
        f"{recipe.channels} channels; {parameters:,} parameters\n  {job}"
    )
    if splits:
        say(f"  images: {', '.join(f'{len(split):,} {name}' for name, split in splits.items())}")

    epoch = len(fit("train", step, streams, recipe.epochs, setup.seed, run))

    if isinstance(step, FewLabelsStep):
        net.load_state_dict(step.best["net"])
        epoch = step.best["epoch"]
    model = StochasticModel(net, data.classes, data.crop_fraction)
    ranks.on_leader(lambda: save_model(model, run.path / MODEL_FILE))
    for statistic in net.buffers():  # all ranks test the net that was saved
        ranks.follow_leader(statistic)
    ensemble = ensemble_of(net)
    with seeded(device, setup.seed):
        verdicts = judge(member_classifier(ensemble, device), test, shared=True)
    result = TrainedStochastic(
        folder=run.path,
        variant=variant,
        architectures=recipe.architectures,
        parameters=parameters,
        epoch=epoch,
        passes=len(ensemble.choices),
        test_accuracy=float(verdicts.right.mean()),
        test_loss=float(verdicts.loss.mean()),
        test_images=len(test),
        test_split=data.test_name,
        calibration_error=verdicts.calibration_error(),
        mutual_information=float(verdicts.information.mean()),
        reliability=verdicts.reliability(),
    )
    figures = {name: value for name, value in asdict(result).items() if name != "folder"}
    ranks.on_leader(lambda: write_json(run.path / RESULT_FILE, RESULT_HEADER | figures))
    return result
