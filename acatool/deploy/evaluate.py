"""A trained network's accuracy on a test split."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import torch

from acatool.data.sources import DIGITS, open_data
from acatool.data.splits import Data, Split
from acatool.deploy.classifiers import Classifier, open_classifier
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


def _test_split(data: Data, classifier: Classifier) -> Split:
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
    data: PathLike | None = None,
    data_dir: PathLike | None = None,
    device: str = "auto",
    weights: PathLike | None = None,
    **shape: Unpack[ShapeOptions],
) -> Evaluation:
    """Test a run, a model file or an ONNX file, by default on the data of the run that holds it."""
    classifier = open_classifier(model, device, weights, shape)
    run = _settings_beside(classifier.file)
    opened = open_data(data or run.get("data", DIGITS), data_dir or run.get("data_dir"))
    test = _test_split(opened, classifier)
    with seeded(torch.device("cpu"), run.get("seed", 0)):  # for the noise operation
        tested = score(classifier.classify, test)
    return Evaluation(
        tested.accuracy, tested.loss, tested.images, opened.name, "test", classifier.provider
    )
