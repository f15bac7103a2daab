"""A trained network's accuracy on a test split."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import torch

from acatool.console import warn
from acatool.data.sources import DIGITS, DataSource, open_data
from acatool.data.splits import Data, Images
from acatool.deploy.classifiers import Classifier, open_classifier
from acatool.deploy.weights import Weights
from acatool.errors import UserError, brief
from acatool.files import PathLike
from acatool.genotype.sources import Source
from acatool.plan.shape import ShapeOptions
from acatool.training.devices import seeded
from acatool.training.runs import SETTINGS_FILE, read_settings
from acatool.training.scoring import score


@dataclass(frozen=True)
class Evaluation:
    accuracy: float
    loss: float
    images: int
    data: str
    split: str
    provider: str


def _settings_beside(file: Path | None) -> dict[str, Any]:
    return read_settings(file.parent) if file and (file.parent / SETTINGS_FILE).exists() else {}


def _test_split(data: Data, classifier: Classifier) -> Images:
    """Labelled as the network numbers its classes."""
    test, shape = data.open_test(), classifier.shape
    if test.size != shape.input:
        raise UserError(
            f"the network takes {shape.input} images, and {data.name} has {test.size}. "
            "Name its data with --data."
        )
    numbers = {name: number for number, name in enumerate(classifier.classes)}
    if all(name in numbers for name in data.classes):
        return replace(test, labels=torch.tensor([numbers[n] for n in data.classes])[test.labels])
    unnamed = any(all(map(str.isdecimal, names)) for names in (data.classes, classifier.classes))
    if not unnamed or len(data.classes) != shape.classes:
        stranger = next(name for name in data.classes if name not in numbers)
        raise UserError(
            f"the network has no class {brief(stranger)}, which {data.name} has. "
            "Name its data with --data."
        )
    return test


def evaluate(
    model: Source,
    *,
    data: DataSource | None = None,
    data_dir: PathLike | None = None,
    device: str = "auto",
    weights: PathLike | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    **shape: Unpack[ShapeOptions],
) -> Evaluation:
    """Test a run, a model file or an ONNX file, by default on the data of the run that holds it."""
    classifier = open_classifier(model, device, Weights(weights, mean, std), shape)
    run, size = _settings_beside(classifier.file), classifier.shape.input
    source = run.get("data", DIGITS) if data is None else data
    resizes = run.get("image_size") or (isinstance(source, str | Path) and Path(source).is_dir())
    sides = f"{size.height}x{size.width}" if resizes else None
    opened = open_data(source, data_dir or run.get("data_dir"), sides)
    changed = opened.name == run.get("data") and opened.fingerprint != run["data_fingerprint"]
    if changed and opened.held_out:
        warn("the data has changed since the run, which may have trained on these held-out images.")
    return evaluate_on(classifier, opened, run.get("seed", 0))


def evaluate_on(classifier: Classifier, data: Data, seed: int) -> Evaluation:
    test = _test_split(data, classifier)
    with seeded(torch.device("cpu"), seed):  # for the noise operation
        tested = score(classifier.classify, test)
    return Evaluation(
        tested.accuracy, tested.loss, tested.images, data.name, data.test_name, classifier.provider
    )
