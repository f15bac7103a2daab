"""A trained network's accuracy on a test split."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Unpack

import torch
from torch import Tensor

from acatool.config.options import DataOptions
from acatool.console import warn
from acatool.data.folders import image_files
from acatool.data.images import Images, ImageSource
from acatool.data.sources import DataSource, open_images
from acatool.data.stores import as_read
from acatool.deploy.novelty import REFERENCE_IMAGES, novelty_against
from acatool.deploy.predict import picture_batches, readable
from acatool.deploy.predictors import ModelAndDataOptions, Predictor, open_predictor, shape_and_data
from acatool.draw.plots import Plot, plot_kind, reliability
from acatool.evaluation.by_class import ClassResult, DetailFiles, by_class
from acatool.evaluation.calibration import Coverage, coverage
from acatool.evaluation.caveats import accuracy_interval
from acatool.evaluation.scoring import (
    Bin,
    Scores,
    calibration_error,
    mutual_information,
    require_finite,
    score,
    separation,
)
from acatool.files import PathLike
from acatool.genotype.sources import Source
from acatool.nets.classifier import Passes, pooled
from acatool.nets.nsa.ensemble import ArchitectureName
from acatool.seeds import forked_random, seeded
from acatool.store.opening import ModelOptions
from acatool.store.reopen import open_test, reference_and_test, run_of, seed_of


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
    interval: tuple[float, float]  # of the accuracy, at 95%. It counts groups, if there are any.
    calibration_error: float
    reliability: list[Bin]
    coverage: list[Coverage]
    ood_auc: float | None  # of the features' distance, with the other data as positives
    ood_auc_by_probability: float | None  # what the top probability alone would give


class Detection(NamedTuple):
    """The AUC of each way to tell other images from the test's."""

    by_features: float | None = None
    by_probability: float | None = None
    by_information: float | None = None


def _other_images(data: DataSource, options: DataOptions, predictor: Predictor) -> Iterator[Tensor]:
    """Read any folder of images, or a data set's test split, in the network's size and colours."""
    is_folder = isinstance(data, str | Path) and Path(data).is_dir()
    files = image_files(Path(str(data))) if is_folder else []
    if files:
        return picture_batches(readable(files), predictor)
    run = run_of(predictor)
    folder = options.get("data_dir") or (run.options.get("data_dir") if run else None)
    preprocessing = predictor.preprocessing()
    source = open_images({"data": data, "data_dir": folder}, preprocessing, for_testing=True)
    images = as_read(source.open(source.test_name or "train"), preprocessing)
    return (pixels for pixels, _ in images.chunks())


def _detect(
    predictor: Predictor,
    source: ImageSource,
    test: Images,
    scores: Scores,
    others: Iterator[Tensor],
) -> Detection:
    reference, own = reference_and_test(source, test, REFERENCE_IMAGES)
    features = predictor.features()

    def features_apart(pixels: Tensor) -> Tensor:
        with forked_random(predictor.device):  # dropout's passes stay as they are without it
            found: Tensor = features(pixels)
        return found

    def features_of(images: Images) -> Tensor:
        return torch.cat([features(pixels) for pixels, _ in images.chunks()])

    with seeded(predictor.device, seed_of(predictor), 0):
        found = [(predictor.members(pixels), features_apart(pixels)) for pixels in others]
        members, theirs = (torch.cat(each) for each in zip(*found, strict=True))
        novelty = novelty_against(features_of(reference))
        ours = features_of(own)
    doubt = -pooled(members.double()).amax(1).exp()
    return Detection(
        separation(novelty(theirs).tolist(), novelty(ours).tolist()),
        separation(doubt.tolist(), (-scores.confidence).tolist()),
        separation(mutual_information(members).tolist(), scores.information.tolist()),
    )


def _uncertainty(passes: Passes, scores: Scores, detection: Detection) -> Uncertainty:
    return Uncertainty(
        passes=passes.number,
        exact=passes.exact,
        calibration_error=calibration_error(scores.reliability()),
        mutual_information=float(scores.information.mean()),
        reliability=scores.reliability(),
        ood_auc=detection.by_information if passes.number > 1 else None,
    )


def score_test(predictor: Predictor, test: Images) -> Scores:
    """Score the images with the run's seed, which the noise operation and dropout draw from."""
    with seeded(predictor.device, seed_of(predictor)):
        scores = score(predictor.members, test)
    require_finite(scores.losses)
    return scores


def evaluate(
    model: Source | torch.nn.Module,
    *,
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
    **options: Unpack[ModelAndDataOptions],
) -> Evaluation:
    """Test a run, a model file or an ONNX file, by default on the data of the run that holds it.

    `errors` names a CSV file for the images that it gets wrong, `confusion` a picture, and `plot`
    one for its reliability. `ood` names other data, to be told from the model's own.
    """
    details = DetailFiles(errors, confusion)
    shape, data = shape_and_data(options)
    of_model = ModelOptions(
        shape=shape, weights=weights, mean=mean, std=std, architecture=architecture, passes=passes
    )
    predictor = open_predictor(model, device, of_model)
    classes = predictor.card.classes
    details.check(classes)
    if plot:
        plot_kind(plot)
    others = None if ood is None else _other_images(ood, data, predictor)

    source, test = open_test(predictor, data)
    scores, detection = score_test(predictor, test.images), Detection()
    if others is not None:
        detection = _detect(predictor, source, test.images, scores, others)
    bins = scores.reliability()
    if plot:
        Plot([reliability(list(map(vars, bins)), calibration_error(bins))]).write(plot)
    details.write(scores, test.images, classes)
    results = by_class(scores, classes)
    for warning in results.warnings:
        warn(warning)
    return Evaluation(
        accuracy=scores.accuracy,
        loss=scores.loss,
        images=len(scores.labels),
        data=source.name,
        split=test.name,
        provider=predictor.provider,
        **vars(results),
        uncertainty=_uncertainty(predictor.passes, scores, detection) if predictor.passes else None,
        interval=accuracy_interval(scores.right, test.images.groups()),
        calibration_error=calibration_error(bins),
        reliability=bins,
        coverage=coverage(scores.confidence, scores.right),
        ood_auc=detection.by_features,
        ood_auc_by_probability=detection.by_probability,
    )
