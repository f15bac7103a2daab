"""Class names and probabilities for image files."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from acatool.console import progress, warn
from acatool.data.folders import image_files
from acatool.data.listings import infos_or_faults
from acatool.data.pictures import ImageInfo, range_of, read_picture
from acatool.deploy.predictors import Predictor, open_predictor
from acatool.errors import UserError, brief, require_whole
from acatool.evaluation.calibration import threshold_for
from acatool.evaluation.scoring import mutual_information, require_finite
from acatool.files import PathLike, for_spreadsheet, require_ours_or_new, write_atomically
from acatool.genotype.sources import Source
from acatool.nets.classifier import pooled
from acatool.nets.nsa.ensemble import ArchitectureName
from acatool.plan.shape import MAX_CLASSES
from acatool.seeds import seeded
from acatool.store.opening import ModelOptions

BATCH_SIZE, MOST_NAMED = 32, 20  # the second of files that cannot be read
HEADER = ("image", "label", "probability")


@dataclass(frozen=True)
class Prediction:
    image: Path
    label: str
    probability: float
    probabilities: dict[str, float]  # of the likeliest classes, in order
    mutual_information: float | None = None  # of an NSA ensemble, in nats
    unsure: bool | None = None  # whether it falls below the precision that was asked for


def _files(images: tuple[PathLike, ...]) -> Iterator[Path]:
    for path in map(Path, images):
        files = image_files(path) if path.is_dir() else [path]
        if not files:
            raise UserError(f"{path} holds no images.")
        yield from files


def readable(files: Sequence[Path]) -> dict[Path, ImageInfo]:
    """Check the files. One that cannot be read is named, and does not cost the others' results."""
    found = dict(zip(files, infos_or_faults(files), strict=True))
    faults = [each for each in found.values() if isinstance(each, UserError)]
    if faults and len(faults) == len(found):
        raise faults[0]
    for fault in faults[:MOST_NAMED]:
        warn(f"left out: {fault}")
    if len(faults) > MOST_NAMED:
        warn(f"left out: {len(faults) - MOST_NAMED:,} more images that cannot be read.")
    return {file: info for file, info in found.items() if isinstance(info, ImageInfo)}


def picture_batches(
    infos: Mapping[Path, ImageInfo], predictor: Predictor, files: Sequence[Path] = ()
) -> Iterator[Tensor]:
    """Yield the pixels of the `files`, by default of all, as the predictor takes them."""
    own, files = predictor.preprocessing(), files or list(infos)
    scaled = replace(own, pixel_range=range_of(list(infos.values()), own, for_testing=True))
    read = partial(read_picture, size=predictor.size, preprocessing=scaled)
    with progress("predict", len(files)) as advance, ThreadPoolExecutor() as pool:
        for start in range(0, len(files), BATCH_SIZE):
            batch = list(pool.map(read, files[start : start + BATCH_SIZE]))
            pixels = torch.stack(batch).permute(0, 3, 1, 2)
            yield pixels if pixels.is_floating_point() else pixels / 255
            advance(len(batch))


def _prediction(file: Path, members: Tensor, predictor: Predictor, top: int) -> Prediction:
    """Make a prediction from one image's 1×T×K logits."""
    require_finite(members)
    best = pooled(members)[0].exp().topk(min(top, len(predictor.card.classes)))
    names = [predictor.card.classes[number] for number in best.indices]
    probabilities = best.values.tolist()
    return Prediction(
        image=file,
        label=names[0],
        probability=probabilities[0],
        probabilities=dict(zip(names, probabilities, strict=True)),
        mutual_information=float(mutual_information(members)) if predictor.passes else None,
    )


def _as_csv(predictions: Sequence[Prediction], has_promise: bool) -> bytes:
    rows = []
    for each in predictions:
        unsure = ["true" if each.unsure else "false"] if has_promise else []
        rows.append([str(each.image), each.label, round(each.probability, 4), *unsure])
    return for_spreadsheet([*HEADER, "unsure"] if has_promise else HEADER, rows)


def predict(
    model: Source,
    *images: PathLike,
    top: int = 5,
    device: str = "auto",
    architecture: ArchitectureName | None = None,
    passes: int | None = None,
    min_precision: float | None = None,
    csv: PathLike | None = None,
) -> list[Prediction]:
    """Classify image files, or all those in a folder, prepared exactly as in evaluation.

    Below the probability from which its answers reach `min_precision`, one is `unsure`.
    """
    require_whole("--top", top, 1, MAX_CLASSES)
    if min_precision is not None and not 0 < min_precision < 1:
        raise UserError(
            f"--min-precision is between 0 and 1, as in 0.95, not {brief(min_precision)}."
        )
    if csv:
        require_ours_or_new(Path(csv), HEADER, "predictions")
    files = list(_files(images))
    options = ModelOptions(architecture=architecture, passes=passes)
    predictor = open_predictor(model, device, options)
    infos = readable(files)
    files = [file for file in files if file in infos]
    with seeded(predictor.device, 0):
        batches = map(predictor.members, picture_batches(infos, predictor, files))
        by_image = (members for batch in batches for members in batch.split(1))
        pairs = zip(files, by_image, strict=True)
        predictions = [_prediction(file, members, predictor, top) for file, members in pairs]
    if min_precision is not None:
        least = threshold_for(predictor.card.calibration, min_precision)
        predictions = [replace(each, unsure=each.probability < least) for each in predictions]
    if csv:
        write_atomically(csv, _as_csv(predictions, min_precision is not None))
    return predictions
