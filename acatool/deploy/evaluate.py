"""A trained network's accuracy on a test split."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import torch
from torch import Tensor

from acatool.console import warn
from acatool.data.folders import image_files
from acatool.data.sources import DataSource, open_collection
from acatool.data.stores import as_read
from acatool.deploy.predict import picture_batches
from acatool.deploy.predictors import Predictor, open_predictor
from acatool.draw.plots import Plot, plot_kind, reliability
from acatool.errors import UserError
from acatool.files import PathLike
from acatool.genotype.sources import Source
from acatool.models.by_class import ClassResult, by_class
from acatool.models.mistakes import DetailFiles
from acatool.models.opening import ModelOptions
from acatool.models.scoring import Scores, require_finite, score
from acatool.models.uncertainty import Bin, calibration_error, mutual_information, separation
from acatool.nets.ensemble import ArchitectureName
from acatool.plan.shape import ShapeOptions
from acatool.runs.reopen import Reopened, reopen
from acatool.seeds import seeded


@dataclass(frozen=True)
class Uncertainty:
    passes: int
    exact: bool  # whether the passes are all the architectures, and not a sample
    calibration_error: float
    mutual_information: float  # the mean over the test images, in nats
    reliability: list[Bin]
    ood_auc: float | None  # of the mutual information, with the other data as positives


@dataclass(frozen=True)
class Evaluation:
    accuracy: float
    loss: float
    images: int
    data: str
    split: str
    provider: str
    balanced_accuracy: float
    classes: list[ClassResult]
    confusion: list[list[int]] | None
    warnings: list[str]
    uncertainty: Uncertainty | None  # of an NSA run


def _other_images(
    source: DataSource, data_dir: PathLike | None, predictor: Predictor
) -> Iterator[Tensor]:
    """Any folder of images, or a data set's test split, in the network's size and colours."""
    is_folder = isinstance(source, str | Path) and Path(source).is_dir()
    if is_folder and (files := image_files(Path(str(source)))):
        return picture_batches(files, predictor)
    reading = predictor.history.card.reading(predictor.shape.input)
    found = open_collection(source, data_dir, reading)
    _, open_images = found.own_test() or ("", found.open_train)
    return (pixels for pixels, _ in as_read(open_images(), reading).chunks())


def _uncertainty(
    predictor: Predictor, scores: Scores, others: Iterator[Tensor] | None
) -> Uncertainty | None:
    if predictor.passes is None:
        return None
    ood_auc = None
    if others is not None:
        of_others = torch.cat([mutual_information(predictor.members(pixels)) for pixels in others])
        ood_auc = separation(of_others.tolist(), scores.information.tolist())
    return Uncertainty(
        passes=predictor.passes.number,
        exact=predictor.passes.exact,
        calibration_error=calibration_error(scores.reliability()),
        mutual_information=float(scores.information.mean()),
        reliability=scores.reliability(),
        ood_auc=ood_auc,
    )


def score_unseen(
    predictor: Predictor, data: DataSource | None, data_dir: PathLike | None
) -> tuple[Reopened, Scores]:
    reopened = reopen(predictor.history, predictor.shape, data, data_dir)
    with seeded(predictor.device, reopened.seed):  # for the noise operation and for dropout
        scores = score(predictor.members, reopened.test.images)
    require_finite(scores.losses)
    return reopened, scores


def evaluate(
    model: Source | torch.nn.Module,
    *,
    data: DataSource | None = None,
    data_dir: PathLike | None = None,
    device: str = "auto",
    weights: PathLike | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    architecture: ArchitectureName | None = None,
    passes: int | None = None,
    ood: DataSource | None = None,
    plot: PathLike | None = None,
    errors: PathLike | None = None,
    confusion: PathLike | None = None,
    **shape: Unpack[ShapeOptions],
) -> Evaluation:
    """Test a run, a model file or an ONNX file, by default on the data of the run that holds it.

    `errors` names a CSV file for the images that it gets wrong, and `confusion` a picture.
    An NSA run also gives its uncertainty: `ood` names other data to detect, and `plot` a file for
    the reliability plot.
    """
    details = DetailFiles(errors, confusion)
    options = ModelOptions(
        shape=shape, weights=weights, mean=mean, std=std, architecture=architecture, passes=passes
    )
    predictor = open_predictor(model, device, options)
    details.check(predictor.history.card.classes)
    if predictor.passes is None and (plot or ood is not None):
        raise UserError("--ood and --plot need an NSA run or its model file.")
    if ood is not None and predictor.passes and predictor.passes.number == 1:
        raise UserError("--ood measures how passes disagree, and this net makes only one.")
    if plot:
        plot_kind(plot)
    folder = data_dir or predictor.history.data_dir()
    others = None if ood is None else _other_images(ood, folder, predictor)
    reopened, scores = score_unseen(predictor, data, data_dir)
    with seeded(predictor.device, reopened.seed, 0):
        doubt = _uncertainty(predictor, scores, others)
    if plot and doubt:
        Plot([reliability(list(map(vars, doubt.reliability)), doubt.calibration_error)]).write(plot)
    classes = predictor.history.card.classes
    details.write(scores, reopened.test.images, classes)
    results = by_class(scores, classes)
    for warning in results.warnings:
        warn(warning)
    return Evaluation(
        accuracy=scores.accuracy,
        loss=scores.loss,
        images=len(scores.labels),
        data=reopened.source.name,
        split=reopened.test.name,
        provider=predictor.provider,
        **vars(results),
        uncertainty=doubt,
    )
