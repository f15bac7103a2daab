"""A trained network's accuracy on a test split."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import torch
from torch import Tensor

from acatool.data.folders import image_files
from acatool.data.sources import DataSource, open_data
from acatool.data.splits import Data
from acatool.deploy.classifiers import Classifier, Members, open_classifier
from acatool.deploy.predict import picture_batches
from acatool.deploy.weights import Weights
from acatool.draw.plots import Plot, plot_kind, reliability
from acatool.errors import UserError
from acatool.files import PathLike
from acatool.genotype.sources import Source
from acatool.plan.shape import ShapeOptions
from acatool.stochastic.ensemble import Architecture
from acatool.stochastic.uncertainty import Bin, judge, mutual_information, separation
from acatool.training.devices import seeded
from acatool.training.reopen import data_of_run, labelled_for, settings_beside
from acatool.training.scoring import score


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
    uncertainty: Uncertainty | None = None  # of an NSA run


def _other_images(
    source: DataSource, data_dir: PathLike | None, classifier: Classifier
) -> Iterator[Tensor]:
    """Any folder of images, or a data set's test split, in the network's size and colours."""
    size = classifier.shape.input
    is_folder = isinstance(source, str | Path) and Path(source).is_dir()
    if is_folder and (files := list(image_files(Path(str(source))))):
        return picture_batches(files, classifier)
    test = open_data(source, data_dir, f"{size.height}x{size.width}").open_test()
    chunks = (pixels for pixels, _ in test.chunks())
    if test.size.channels == size.channels:
        return chunks
    return (pixels.mean(1, keepdim=True).expand(-1, *size) for pixels in chunks)


def evaluate_on(
    classifier: Classifier, data: Data, seed: int, others: Iterator[Tensor] | None = None
) -> Evaluation:
    test = labelled_for(data, classifier.shape, classifier.classes)
    about = len(test), data.name, data.test_name, classifier.provider
    ensemble, members = classifier.ensemble, classifier.members
    with seeded(classifier.device, seed):  # for the noise operation and for dropout
        if ensemble is None or members is None:
            tested = score(classifier.classify, test)
            return Evaluation(tested.accuracy, tested.loss, *about)
        verdicts, auc = judge(members, test), None
        if others is not None:
            strange = torch.cat([mutual_information(members(pixels)) for pixels in others])
            auc = separation(strange.tolist(), verdicts.information.tolist())
    figures = verdicts.calibration_error(), float(verdicts.information.mean())
    doubt = Uncertainty(
        len(ensemble.choices), ensemble.exact, *figures, verdicts.reliability(), auc
    )
    return Evaluation(float(verdicts.right.mean()), float(verdicts.loss.mean()), *about, doubt)


def evaluate(
    model: Source,
    *,
    data: DataSource | None = None,
    data_dir: PathLike | None = None,
    device: str = "auto",
    weights: PathLike | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    architecture: Architecture | None = None,
    passes: int | None = None,
    ood: DataSource | None = None,
    plot: PathLike | None = None,
    **shape: Unpack[ShapeOptions],
) -> Evaluation:
    """Test a run, a model file or an ONNX file, by default on the data of the run that holds it.

    An NSA run also gives its uncertainty: `ood` names other data to detect, and `plot` a file for
    the reliability plot.
    """
    members = Members(architecture, passes)
    classifier = open_classifier(model, device, Weights(weights, mean, std), shape, members)
    if classifier.ensemble is None and (plot or ood is not None):
        raise UserError("--ood and --plot need an NSA run or its model file.")
    if ood is not None and classifier.ensemble and len(classifier.ensemble.choices) == 1:
        raise UserError("--ood measures how passes disagree, and this net makes only one.")
    if plot:
        plot_kind(plot)
    run = settings_beside(classifier.file)
    opened = data_of_run(run, classifier.shape, data, data_dir)
    folder = data_dir or run.get("data_dir")
    others = None if ood is None else _other_images(ood, folder, classifier)
    result = evaluate_on(classifier, opened, run.get("seed", 0), others)
    if plot and (doubt := result.uncertainty):
        Plot([reliability(list(map(vars, doubt.reliability)), doubt.calibration_error)]).write(plot)
    return result
