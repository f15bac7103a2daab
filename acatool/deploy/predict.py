"""Class names and probabilities for image files."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from acatool.console import progress
from acatool.data.folders import image_files
from acatool.data.pictures import read_picture
from acatool.deploy.classifiers import Classifier, Members, open_classifier
from acatool.deploy.weights import Weights
from acatool.errors import UserError, require_whole
from acatool.files import PathLike
from acatool.genotype.sources import Source
from acatool.plan.shape import MAX_CLASSES
from acatool.stochastic.ensemble import Architecture, pooled
from acatool.stochastic.uncertainty import mutual_information
from acatool.training.devices import seeded

BATCH_SIZE = 32


@dataclass(frozen=True)
class Prediction:
    image: Path
    label: str
    probability: float
    probabilities: dict[str, float]  # of the likeliest classes, in order
    mutual_information: float | None = None  # of an NSA ensemble, in nats


def _files(images: tuple[PathLike, ...]) -> Iterator[Path]:
    for path in map(Path, images):
        files = list(image_files(path)) if path.is_dir() else [path]
        if not files:
            raise UserError(f"{path} holds no images.")
        yield from files


def picture_batches(files: Sequence[Path], classifier: Classifier) -> Iterator[Tensor]:
    size, fraction = classifier.shape.input, classifier.crop_fraction
    with progress("predict", len(files)) as advance:
        for start in range(0, len(files), BATCH_SIZE):
            batch = [read_picture(f, size, fraction) for f in files[start : start + BATCH_SIZE]]
            yield torch.stack(batch).permute(0, 3, 1, 2).float() / 255
            advance(len(batch))


def _opinions(classifier: Classifier, pixels: Tensor) -> Iterable[tuple[Tensor, float | None]]:
    if classifier.members is None:
        return ((logits, None) for logits in classifier.classify(pixels))
    members = classifier.members(pixels)
    return zip(pooled(members), mutual_information(members).tolist(), strict=True)


def predict(
    model: Source,
    *images: PathLike,
    top: int = 5,
    device: str = "auto",
    architecture: Architecture | None = None,
    passes: int | None = None,
) -> list[Prediction]:
    """Classify image files, or all those in a folder, prepared exactly as in evaluation."""
    require_whole("--top", top, 1, MAX_CLASSES)
    files, predictions = list(_files(images)), []
    classifier = open_classifier(model, device, Weights(), {}, Members(architecture, passes))
    opinions = (
        o for batch in picture_batches(files, classifier) for o in _opinions(classifier, batch)
    )
    with seeded(classifier.device, 0):
        for file, (logits, information) in zip(files, opinions, strict=True):
            best = logits.softmax(0).topk(min(top, len(classifier.classes)))
            names, values = [classifier.classes[i] for i in best.indices], best.values.tolist()
            likeliest = dict(zip(names, values, strict=True))
            predictions.append(Prediction(file, names[0], values[0], likeliest, information))
    return predictions
