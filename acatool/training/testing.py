"""How every training ends: its model is saved and tested, and the result is stored."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from acatool import ranks
from acatool.console import kept_warnings, warn
from acatool.evaluation.calibration import Coverage, coverage, with_test
from acatool.evaluation.results import (
    DetailFiles,
    Figures,
    accuracy_interval,
    flip_warnings,
    report_figures,
)
from acatool.evaluation.scoring import Scores, require_finite
from acatool.files import as_json, write_atomically
from acatool.genotype.sources import MODEL_FILE
from acatool.genotype.stored import BACKBONE
from acatool.nets.classifier import Classifier
from acatool.plan.layers import Size
from acatool.store.files import RESULT_FILE, RESULT_HEADER, read_result, write_answers
from acatool.store.model import Calibration, Model, ModelCard, write_model
from acatool.training.distillation import teacher_warnings
from acatool.training.finishing import score_on
from acatool.training.job import Job

ELSEWHERE = ("folder", "genotype")  # the parts of a result that result.json leaves out
MOST_INDENTED_CLASSES = 100  # a larger confusion matrix would take seconds to indent


@dataclass(frozen=True)
class Trained(Figures):
    """The result of a training: its test, and what its network costs."""

    folder: Path
    test_accuracy: float
    test_loss: float
    test_images: int
    test_split: str  # test; val where there is no test; or held-out
    parameters: int
    macs: int
    test_interval: tuple[float, float] = field(kw_only=True)  # of the accuracy, at 95%
    test_groups: int | None = field(kw_only=True)
    coverage: list[Coverage] = field(kw_only=True)  # the accuracy above each of some thresholds
    architecture: dict[str, Any] = field(kw_only=True)  # its `kind`, and a backbone's description
    teacher_accuracy: float | None = field(default=None, kw_only=True)
    missed_limits: list[str] = field(default_factory=list, kw_only=True)  # its files are kept


Result = TypeVar("Result", bound=Trained)


def report_test(
    job: Job[Any], scores: Scores, folder: Path, net: Classifier, details: DetailFiles
) -> Trained:
    """Return a test's figures, give its warnings, and write the files that the user asked for."""
    test = job.data.open_test()
    caveats = flip_warnings(scores) if job.recipe.flip else []
    figures = report_figures(scores, test.images, job.data.classes, details, caveats)
    groups, cost, kind = test.images.groups(), net.cost(), net.architecture.kind
    described = net.architecture.to_dict()[kind] if kind == BACKBONE else {}
    return Trained(
        folder=folder,
        test_accuracy=scores.accuracy,
        test_loss=scores.loss,
        test_images=len(scores.labels),
        test_split=test.name,
        parameters=cost.parameters,
        macs=cost.macs,
        test_interval=accuracy_interval(scores.right, groups),
        test_groups=None if groups is None else len(groups.unique()),
        coverage=coverage(scores.confidence, scores.right),
        architecture={"kind": kind, **described},
        **vars(figures),
    )


def beside_teacher(trained: Trained, accuracy: float, size: Size) -> Trained:
    """Add a teacher's accuracy to its student's result, with a warning if it is no better."""
    for warning in teacher_warnings(accuracy, trained.test_accuracy, size):
        warn(warning)
    return replace(trained, teacher_accuracy=accuracy)


def save_and_test(
    job: Job[Any],
    net: Classifier,
    folder: Path,
    details: DetailFiles,
    calibration: Calibration | None = None,
) -> tuple[Trained, Scores]:
    """Test a trained net, and write its model file and its answers into the folder."""
    test = job.data.open_test().images
    scores = score_on(job, net, test)
    require_finite(scores.losses)
    if calibration:
        calibration = with_test(calibration, scores.confidence, scores.right)
    seen = job.data.seen.with_held_out(test)
    card = ModelCard(preprocessing=job.data.preprocessing, calibration=calibration, seen=seen)

    def write() -> Trained:
        write_model(Model(net, card), folder / MODEL_FILE)
        write_answers(folder, scores.right, test.groups())
        return report_test(job, scores, folder, net, details)

    return ranks.on_leader(write), scores


def write_result(result: Result) -> Result:
    """Add the run's warnings to a result, and write it without what other files hold."""
    earlier = read_result(result.folder).get("warnings", [])  # of a run that has been resumed
    result = replace(result, warnings=list(dict.fromkeys(earlier + kept_warnings())))
    stored = {name: each for name, each in vars(result).items() if name not in ELSEWHERE}
    indent = 2 if len(result.classes) <= MOST_INDENTED_CLASSES else None
    text = as_json(RESULT_HEADER | stored, indent, default=vars)
    write_atomically(result.folder / RESULT_FILE, f"{text}\n")
    return result
