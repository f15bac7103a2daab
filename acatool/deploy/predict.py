"""Class names and probabilities for image files."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from acatool.console import progress
from acatool.data.folders import image_files
from acatool.data.pictures import read_picture
from acatool.deploy.classifiers import open_classifier
from acatool.deploy.weights import Weights
from acatool.errors import UserError, require_whole
from acatool.files import PathLike
from acatool.genotype.sources import Source
from acatool.plan.shape import MAX_CLASSES

BATCH_SIZE = 32


@dataclass(frozen=True)
class Prediction:
    image: Path
    label: str
    probability: float
    probabilities: dict[str, float]  # of the likeliest classes, in order


def _files(images: tuple[PathLike, ...]) -> Iterator[Path]:
    for path in map(Path, images):
        files = list(image_files(path)) if path.is_dir() else [path]
        if not files:
            raise UserError(f"{path} holds no images.")
        yield from files


def predict(
    model: Source, *images: PathLike, top: int = 5, device: str = "auto"
) -> list[Prediction]:
    """Classify image files, or all those in a folder, prepared exactly as in evaluation."""
    require_whole("--top", top, 1, MAX_CLASSES)
    files, predictions = list(_files(images)), []
    classifier = open_classifier(model, device, Weights(), {})
    size, fraction = classifier.shape.input, classifier.crop_fraction
    with progress("predict", len(files)) as advance:
        for start in range(0, len(files), BATCH_SIZE):
            batch = files[start : start + BATCH_SIZE]
            stored = torch.stack([read_picture(file, size, fraction) for file in batch])
            logits = classifier.classify(stored.permute(0, 3, 1, 2).float() / 255)
            best = logits.softmax(1).topk(min(top, len(classifier.classes)))
            for file, values, indices in zip(batch, *(t.tolist() for t in best), strict=True):
                names = [classifier.classes[index] for index in indices]
                likeliest = dict(zip(names, values, strict=True))
                predictions.append(Prediction(file, names[0], values[0], likeliest))
            advance(len(batch))
    return predictions
