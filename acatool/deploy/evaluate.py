"""A trained network's accuracy on a test split."""

from dataclasses import dataclass, replace
from typing import Unpack

from torch import nn

from acatool.console import keeping_warnings, kept_warnings
from acatool.data.images import Images
from acatool.data.sources import DataSource
from acatool.deploy.novelty import detection_aucs, other_images
from acatool.deploy.predict import Predictor, open_predictor
from acatool.draw.plots import Plot, plot_kind, reliability
from acatool.evaluation.calibration import Coverage, coverage
from acatool.evaluation.results import DetailFiles, Figures, accuracy_interval, report_figures
from acatool.evaluation.scoring import Bin, Scores, require_finite, score
from acatool.files import PathLike
from acatool.genotype.sources import Source
from acatool.seeds import seeded
from acatool.store.opening import ModelAndDataOptions, model_and_data
from acatool.store.reopen import open_test, seed_of


@dataclass(frozen=True)
class Uncertainty:
    """How much the members of an NSA ensemble disagree."""

    passes: int
    exact: bool  # whether the passes are all the architectures, and not a sample
    calibration_error: float
    mutual_information: float  # the mean over the test images, in nats
    reliability: list[Bin]
    ood_auc: float | None  # of the mutual information, with the other data as positives


@dataclass(frozen=True)
class Evaluation(Figures):
    """The result of `evaluate`."""

    accuracy: float
    loss: float
    images: int
    data: str
    split: str
    provider: str
    uncertainty: Uncertainty | None  # of an NSA run
    interval: tuple[float, float]  # of the accuracy, at 95%. It counts groups, if there are any.
    coverage: list[Coverage]
    ood_auc: float | None  # of the features' distance, with the other data as positives
    ood_auc_by_probability: float | None  # what the top probability alone would give


def score_test(predictor: Predictor, test: Images) -> Scores:
    """Score the images with the run's seed, which the noise operation and dropout draw from."""
    with seeded(predictor.device, seed_of(predictor)):
        scores = score(predictor.members, test)
    require_finite(scores.losses)
    return scores


@keeping_warnings()
def evaluate(
    model: Source | nn.Module,
    *,
    device: str = "auto",
    ood: DataSource | None = None,
    plot: PathLike | None = None,
    errors: PathLike | None = None,
    confusion: PathLike | None = None,
    **options: Unpack[ModelAndDataOptions],
) -> Evaluation:
    """Test a run, a model file or an ONNX file, by default on the data of the run that holds it.

    `errors` names a CSV file for the images that it gets wrong, `confusion` a picture, and `plot`
    one for its reliability. `ood` names other data, to be told from the model's own.
    """
    details = DetailFiles(errors, confusion)
    of_model, data = model_and_data(options)
    predictor = open_predictor(model, device, of_model)
    classes = predictor.card.classes
    details.check(classes)
    if plot:
        plot_kind(plot)
    others = None if ood is None else other_images(ood, data, predictor)

    source, test = open_test(predictor, data)
    scores = score_test(predictor, test.images)
    aucs = detection_aucs(predictor, source, test.images, scores, others) if others else {}
    figures = report_figures(scores, test.images, classes, details)
    if plot:
        bins = list(map(vars, figures.reliability))
        Plot([reliability(bins, figures.calibration_error)]).write(plot)
    uncertainty = None
    passes = predictor.net.passes if predictor.net else None
    if passes:
        uncertainty = Uncertainty(
            passes=passes.number,
            exact=passes.exact,
            calibration_error=figures.calibration_error,
            mutual_information=float(scores.information.mean()),
            reliability=figures.reliability,
            ood_auc=aucs.get("information") if passes.number > 1 else None,
        )
    return Evaluation(
        accuracy=scores.accuracy,
        loss=scores.loss,
        images=len(scores.labels),
        data=source.name,
        split=test.name,
        provider=predictor.provider,
        uncertainty=uncertainty,
        interval=accuracy_interval(scores.right, test.images.groups()),
        coverage=coverage(scores.confidence, scores.right),
        ood_auc=aucs.get("features"),
        ood_auc_by_probability=aucs.get("probability"),
        **vars(replace(figures, warnings=kept_warnings())),
    )
