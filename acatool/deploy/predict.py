"""Running a trained model in torch or in onnxruntime, and naming the classes of image files."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from acatool.console import progress, warn
from acatool.data.images import Statistics
from acatool.data.listings import image_files, infos_or_faults
from acatool.data.pictures import range_of, read_picture
from acatool.data.preprocessing import Preprocessing
from acatool.deploy.graph import statistics_of
from acatool.deploy.photos import PHOTO
from acatool.deploy.runtime import Session, is_onnx
from acatool.devices import choose_device
from acatool.errors import UserError, brief, require_whole, within
from acatool.evaluation.calibration import threshold_for
from acatool.evaluation.novelty import features_in_torch, read_familiar
from acatool.evaluation.scoring import Members, in_torch, mutual_information, require_finite
from acatool.files import PathLike, for_spreadsheet, require_ours_or_new, write_atomically
from acatool.genotype.sources import Source
from acatool.genotype.stored import FINGERPRINT, TRAINED, read_description
from acatool.nets.classifier import Classifier, pooled
from acatool.nets.nsa.ensemble import ArchitectureName
from acatool.plan.layers import Size
from acatool.plan.shape import MAX_CLASSES
from acatool.seeds import forked_random, seeded
from acatool.store.model import ModelCard, fingerprint, origin_of, read_card, read_model_file
from acatool.store.opening import ModelOptions, open_model

BATCH_SIZE = 32
HEADER = ("image", "label", "probability")


@dataclass(frozen=True)
class Predictor:
    """A trained network that is ready to classify, with what is known of it."""

    members: Members
    card: ModelCard
    size: Size  # of its images
    statistics: Callable[[], Statistics]  # those that it normalises with
    file: Path | None
    provider: str
    device: torch.device  # whose random numbers it draws
    net: Classifier | None = None  # unless onnxruntime runs the file
    origin: Path | None = None  # the model file that an ONNX file was exported from, if it is found

    def preprocessing(self) -> Preprocessing:
        """Return how it reads images."""
        return self.card.preprocessing.at(self.size)


def open_predictor(
    source: Source | torch.nn.Module, device: str, options: ModelOptions
) -> Predictor:
    """Open an ONNX file in onnxruntime, and any other model in torch."""
    if is_onnx(source) and options.weights is None:
        options.refuse_members()
        file, cpu = Path(str(source)), torch.device("cpu")
        session = Session(file, device)
        with within(file):
            entries = read_description(file)
            if not entries.get(TRAINED, True):
                raise UserError("it is untrained: its weights are random. Export a training run.")
            if session.inputs[0].name == PHOTO:
                raise UserError(
                    "it is for your own programs, with its preprocessing inside. Name its run, "
                    "or a file that was exported without --with-preprocessing."
                )
            card = read_card(entries)
        if origin := origin_of(file, str(entries.get(FINGERPRINT))):  # it knows the images
            card = read_card(read_description(origin))
        size, statistics = Size(*session.inputs[0].shape[1:]), partial(statistics_of, file)
        return Predictor(
            session.members, card, size, statistics, file, session.provider, cpu, origin=origin
        )
    chosen, model = choose_device(device), open_model(source, options)
    net, provider = model.net, f"torch {chosen.type}"
    members, size = in_torch(net, chosen), net.architecture.input
    return Predictor(members, model.card, size, model.statistics, model.file, provider, chosen, net)


def read_files(files: Sequence[Path], predictor: Predictor) -> tuple[list[Path], Iterator[Tensor]]:
    """Return the files that can be read, and batches of their pixels. The others are named."""
    readable, infos, faults = [], [], []
    for file, info in zip(files, infos_or_faults(files), strict=True):
        if isinstance(info, UserError):
            faults.append(info)
        else:
            readable.append(file)
            infos.append(info)
    if faults and not readable:
        raise faults[0]
    for fault in faults:
        warn(f"left out: {fault}")

    def batches() -> Iterator[Tensor]:
        own = predictor.preprocessing()
        scaled = replace(own, pixel_range=range_of(infos, own, for_testing=True))
        read = partial(read_picture, size=predictor.size, preprocessing=scaled)
        with progress("predict", len(readable)) as advance, ThreadPoolExecutor() as pool:
            for start in range(0, len(readable), BATCH_SIZE):
                batch = list(pool.map(read, readable[start : start + BATCH_SIZE]))
                pixels = torch.stack(batch).permute(0, 3, 1, 2)
                yield pixels if pixels.is_floating_point() else pixels / 255
                advance(len(batch))

    return readable, batches()


@dataclass(frozen=True)
class Prediction:
    """An image's likeliest classes."""

    image: Path
    label: str
    probability: float
    probabilities: dict[str, float]  # of the likeliest classes, in order
    mutual_information: float | None = None  # of an NSA ensemble, in nats
    unsure: bool | None = None  # whether it is foreign, or below the precision that was asked for
    foreign: bool | None = None  # whether it is unlike the training images, if that can be told


def _prediction(file: Path, members: Tensor, predictor: Predictor, top: int) -> Prediction:
    """Make a prediction from one image's 1×T×K logits."""
    require_finite(members)
    best = pooled(members)[0].exp().topk(min(top, len(predictor.card.classes)))
    names = [predictor.card.classes[number] for number in best.indices]
    probabilities = best.values.tolist()
    is_ensemble = predictor.net and predictor.net.passes
    return Prediction(
        image=file,
        label=names[0],
        probability=probabilities[0],
        probabilities=dict(zip(names, probabilities, strict=True)),
        mutual_information=float(mutual_information(members)) if is_ensemble else None,
    )


def _foreign_test(predictor: Predictor) -> Callable[[Tensor], list[bool]] | None:
    """Return a function that tells which images are foreign, if the model's run has the means."""
    net = read_model_file(predictor.origin).net if predictor.origin else predictor.net
    file = predictor.origin or predictor.file
    familiar = read_familiar(file.parent, fingerprint(net)) if net and file else None
    if net is None or familiar is None:
        return None
    features = features_in_torch(net, in_torch(net, predictor.device))

    def are_foreign(pixels: Tensor) -> list[bool]:
        with forked_random(predictor.device):
            return familiar.are_foreign(features(pixels)).tolist()

    return are_foreign


def _as_csv(predictions: Sequence[Prediction], tells_unsure: bool) -> bytes:
    rows = []
    for each in predictions:
        unsure = ["true" if each.unsure else "false"] if tells_unsure else []
        rows.append([str(each.image), each.label, round(each.probability, 4), *unsure])
    return for_spreadsheet([*HEADER, "unsure"] if tells_unsure else HEADER, rows)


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

    One is `unsure` if it is unlike the training images, or if it lies below the probability from
    which the answers reach `min_precision`.
    """
    require_whole("--top", top, 1, MAX_CLASSES)
    if min_precision is not None and not 0 < min_precision < 1:
        raise UserError(
            f"--min-precision is between 0 and 1, as in 0.95, not {brief(min_precision)}."
        )
    if csv:
        require_ours_or_new(Path(csv), HEADER, "predictions")
    files: list[Path] = []
    for path in map(Path, images):
        found = image_files(path) if path.is_dir() else [path]
        if not found:
            raise UserError(f"{path} holds no images.")
        files += found
    options = ModelOptions(architecture=architecture, passes=passes)
    predictor = open_predictor(model, device, options)
    files, batches = read_files(files, predictor)
    are_foreign = _foreign_test(predictor)
    by_image: list[Tensor] = []
    foreign: list[bool] = []
    with seeded(predictor.device, 0):
        for batch in batches:
            by_image += predictor.members(batch).split(1)
            foreign += are_foreign(batch) if are_foreign else []
    pairs = zip(files, by_image, strict=True)
    predictions = [_prediction(file, members, predictor, top) for file, members in pairs]
    for place, is_foreign in enumerate(foreign):
        predictions[place] = replace(predictions[place], foreign=is_foreign, unsure=is_foreign)
    if min_precision is not None:
        least = threshold_for(predictor.card.calibration, min_precision)
        predictions = [
            replace(each, unsure=each.unsure or each.probability < least) for each in predictions
        ]
    if csv:
        write_atomically(csv, _as_csv(predictions, bool(foreign) or min_precision is not None))
    return predictions
