"""Class names and probabilities for image files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from acatool.console import progress
from acatool.data.folders import image_files
from acatool.data.listings import file_infos
from acatool.data.pictures import range_of, read_picture
from acatool.deploy.predictors import Predictor, open_predictor
from acatool.errors import UserError, require_whole
from acatool.files import PathLike
from acatool.genotype.sources import Source
from acatool.models.opening import ModelOptions
from acatool.models.scoring import require_finite
from acatool.models.uncertainty import mutual_information
from acatool.nets.classifier import pooled
from acatool.nets.ensemble import ArchitectureName
from acatool.plan.shape import MAX_CLASSES
from acatool.seeds import seeded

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
        files = image_files(path) if path.is_dir() else [path]
        if not files:
            raise UserError(f"{path} holds no images.")
        yield from files


def picture_batches(files: Sequence[Path], predictor: Predictor) -> Iterator[Tensor]:
    size = predictor.shape.input
    reading = predictor.history.card.reading(size)
    reading = replace(reading, pixel_range=range_of(file_infos(files), reading))
    with progress("predict", len(files)) as advance:
        for start in range(0, len(files), BATCH_SIZE):
            batch = [
                read_picture(file, size, reading) for file in files[start : start + BATCH_SIZE]
            ]
            pixels = torch.stack(batch).permute(0, 3, 1, 2)
            yield pixels if pixels.is_floating_point() else pixels / 255
            advance(len(batch))


def _prediction(file: Path, members: Tensor, predictor: Predictor, top: int) -> Prediction:
    """From one image's 1×T×K logits."""
    require_finite(members)
    best = pooled(members)[0].exp().topk(min(top, len(predictor.history.card.classes)))
    names = [predictor.history.card.classes[number] for number in best.indices]
    probabilities = best.values.tolist()
    return Prediction(
        image=file,
        label=names[0],
        probability=probabilities[0],
        probabilities=dict(zip(names, probabilities, strict=True)),
        mutual_information=float(mutual_information(members)) if predictor.passes else None,
    )


def predict(
    model: Source,
    *images: PathLike,
    top: int = 5,
    device: str = "auto",
    architecture: ArchitectureName | None = None,
    passes: int | None = None,
) -> list[Prediction]:
    """Classify image files, or all those in a folder, prepared exactly as in evaluation."""
    require_whole("--top", top, 1, MAX_CLASSES)
    files = list(_files(images))
    options = ModelOptions(architecture=architecture, passes=passes)
    predictor = open_predictor(model, device, options)
    with seeded(predictor.device, 0):
        batches = map(predictor.members, picture_batches(files, predictor))
        by_image = (members for batch in batches for members in batch.split(1))
        pairs = zip(files, by_image, strict=True)
        return [_prediction(file, members, predictor, top) for file, members in pairs]
