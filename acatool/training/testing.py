"""How every training ends: its model is saved and tested, and the result is stored."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from acatool import ranks
from acatool.console import warn
from acatool.data.splits import TRAINING
from acatool.evaluation.by_class import ClassResult, by_class
from acatool.evaluation.calibration import Calibration
from acatool.evaluation.mistakes import DetailFiles
from acatool.evaluation.scoring import Scores, in_torch, require_finite, score
from acatool.evaluation.trust import accuracy_interval, flip_warnings, near_copy_warnings
from acatool.evaluation.uncertainty import Bin, calibration_error
from acatool.files import write_json
from acatool.genotype.sources import MODEL_FILE
from acatool.nets.classifier import Classifier
from acatool.plan.layers import Cost, Size
from acatool.seeds import seeded
from acatool.store.files import RESULT_FILE, RESULT_HEADER, write_answers
from acatool.store.model import Model, ModelCard
from acatool.store.storage import write_model
from acatool.training.setup import Setup, asked_of_training
from acatool.training.teacher.distillation import teacher_warnings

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
    test_interval: tuple[float, float] = field(kw_only=True)  # of the accuracy, at 95%
    test_groups: int | None = field(kw_only=True)
    calibration_error: float = field(kw_only=True)
    reliability: list[Bin] = field(kw_only=True)
    teacher_accuracy: float | None = field(default=None, kw_only=True)


def card_of(setup: Setup) -> ModelCard:
    """Without the test images, which a search never reads."""
    return ModelCard(preprocessing=setup.data.preprocessing, seen=setup.data.seen)


def _doubts(setup: Setup, scores: Scores) -> list[str]:
    """A published test set stays as it is, so its near copies are no news."""
    test, doubts = setup.data.open_test(), []
    if not setup.source.published and test.name != TRAINING:
        doubts += near_copy_warnings(scores, test.images, setup.data.train)
    if asked_of_training(setup.options, "flip").get("flip", setup.data.preprocessing.flip):
        doubts += flip_warnings(scores)
    return doubts


def report_test(setup: Setup, scores: Scores, folder: Path, cost: Cost) -> Trained:
    """A test's figures, with its warnings and with the files that the user asked for."""
    test, classes = setup.data.open_test(), setup.data.classes
    DetailFiles(setup.options.errors, setup.options.confusion).write(scores, test.images, classes)
    results, groups = by_class(scores, classes), test.images.groups()
    results.warnings.extend(_doubts(setup, scores))
    for warning in results.warnings:
        warn(warning)
    return Trained(
        folder=folder,
        test_accuracy=scores.accuracy,
        test_loss=scores.loss,
        test_images=len(scores.labels),
        test_split=test.name,
        parameters=cost.parameters,
        macs=cost.macs,
        **vars(results),
        test_interval=accuracy_interval(scores.right, groups),
        test_groups=None if groups is None else len(groups.unique()),
        calibration_error=calibration_error(scores.reliability()),
        reliability=scores.reliability(),
    )


def beside_teacher(trained: Trained, accuracy: float | None, size: Size) -> Trained:
    if accuracy is None:
        return trained
    doubts = teacher_warnings(accuracy, trained.test_accuracy, size)
    for doubt in doubts:
        warn(doubt)
    return replace(trained, teacher_accuracy=accuracy, warnings=trained.warnings + doubts)


def save_and_test(
    setup: Setup, net: Classifier, folder: Path, calibration: Calibration | None = None
) -> tuple[Trained, Scores]:
    test = setup.open_test()
    for statistic in net.buffers():  # all ranks test the net that is saved
        ranks.follow_leader(statistic)
    with seeded(setup.device, setup.seed):
        scores = score(in_torch(net, setup.device), test.images, shared=True)
    require_finite(scores.losses)
    card = replace(
        card_of(setup), seen=setup.data.seen.with_held_out(test.images), calibration=calibration
    )
    ranks.on_leader(lambda: write_model(Model(net, card), folder / MODEL_FILE))
    ranks.on_leader(lambda: write_answers(folder, scores.right, test.images.groups()))
    return ranks.on_leader(lambda: report_test(setup, scores, folder, net.cost())), scores


def write_result(result: Trained) -> None:
    """Without what the folder holds in other files."""
    stored: dict[str, Any] = asdict(result)
    for name in ("folder", "genotype"):
        stored.pop(name, None)
    write_json(result.folder / RESULT_FILE, RESULT_HEADER | stored)
