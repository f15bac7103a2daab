"""How every training ends: its model is saved and tested, and the result is stored."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from acatool import ranks
from acatool.console import warn
from acatool.files import write_json
from acatool.genotype.sources import MODEL_FILE
from acatool.models.by_class import ClassResult, by_class
from acatool.models.model import Model, ModelCard
from acatool.models.scoring import Scores, in_torch, score
from acatool.models.storage import write_model
from acatool.nets.classifier import Classifier
from acatool.seeds import seeded
from acatool.training.runs import ANSWERS_FILE, DATA_RULES, RESULT_FILE, RESULT_HEADER, read_result
from acatool.training.setup import Setup

DETAILS = ("errors", "confusion")  # the options that ask for more of a test


@dataclass(frozen=True)
class Trained:
    folder: Path
    test_accuracy: float
    test_loss: float
    test_images: int
    test_split: str  # test; val where there is no test; or held-out
    parameters: int
    macs: int
    balanced_accuracy: float
    classes: list[ClassResult]
    confusion: list[list[int]] | None
    warnings: list[str]


def card_of(setup: Setup) -> ModelCard:
    """Without the test images, which a search never reads."""
    data, seen = setup.data, setup.data.seen
    has_chosen_by_validation = "search" in setup.command.phases or "labels" in setup.options
    if data.validation is not None and has_chosen_by_validation:
        seen = replace(seen, trained=torch.cat([seen.trained, data.validation.digests()]))
    return ModelCard(
        classes=data.classes,
        crop_fraction=data.crop_fraction,
        pixel_range=data.pixel_range,
        as_version_1=setup.data_rules < DATA_RULES,
        seen=seen,
    )


def _write_answers(scores: Scores, folder: Path) -> None:
    """Which test images were right, so that two trainings can be compared image by image."""
    marks = "".join(map(str, scores.right.int().tolist()))
    write_json(folder / ANSWERS_FILE, RESULT_HEADER | {"right": marks})


def read_answers(folder: Path) -> NDArray[np.bool_] | None:
    marks = read_result(folder, ANSWERS_FILE).get("right")
    return np.array([mark == "1" for mark in marks]) if marks else None


def save_and_test(setup: Setup, net: Classifier, folder: Path) -> tuple[Trained, Scores]:
    test, classes = setup.open_test(), setup.data.classes
    for statistic in net.buffers():  # all ranks test the net that is saved
        ranks.follow_leader(statistic)
    card = card_of(setup)
    assert card.seen is not None
    held_out = torch.cat([card.seen.held_out, test.images.digests()])
    model = Model(net, replace(card, seen=replace(card.seen, held_out=held_out)))
    ranks.on_leader(lambda: write_model(model, folder / MODEL_FILE))
    with seeded(setup.device, setup.seed):
        scores = score(in_torch(net, setup.device), test.images, shared=True)
    ranks.on_leader(lambda: setup.details.write(scores, test.images, classes))
    ranks.on_leader(lambda: _write_answers(scores, folder))
    results = by_class(scores, classes)
    for warning in results.warnings:
        warn(warning)
    cost = net.cost()
    trained = Trained(
        folder=folder,
        test_accuracy=scores.accuracy,
        test_loss=scores.loss,
        test_images=len(scores.labels),
        test_split=test.name,
        parameters=cost.parameters,
        macs=cost.macs,
        **vars(results),
    )
    return trained, scores


def write_result(result: Trained) -> None:
    """Without what the folder holds in other files."""
    stored: dict[str, Any] = asdict(result)
    for name in ("folder", "genotype"):
        stored.pop(name, None)
    write_json(result.folder / RESULT_FILE, RESULT_HEADER | stored)
