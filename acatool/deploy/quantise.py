"""An int8 file, by onnxruntime's static quantisation, held against the float32 one."""

import logging
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import onnx
from torch import Tensor

from acatool.console import warn
from acatool.data.images import Images
from acatool.deploy.bench import bench
from acatool.deploy.graph import INPUT
from acatool.deploy.runtime import Session
from acatool.errors import UserError
from acatool.models.model import Model
from acatool.models.scoring import score
from acatool.runs.reopen import AskedData, ModelHistory, reopen

INT8 = "int8"  # made from a checked float32 file, and judged on real images
CALIBRATION_IMAGES = 512
MOST_LOSS = 0.01  # of accuracy, without a warning
ROUNDS, SECONDS = 5, 0.1  # the files take turns, so that a busy moment hits both


@dataclass(frozen=True)
class FileResult:
    file_bytes: int
    accuracy: float
    latency_ms: float  # of one image, on the CPU


@dataclass(frozen=True)
class Quantisation:
    calibration_images: int
    test_images: int
    test_split: str
    float32: FileResult
    int8: FileResult


class _Feeds:
    """The calibration images, as onnxruntime asks for them."""

    def __init__(self, batches: Iterable[Tensor]) -> None:
        self.feeds = ({INPUT: pixels.contiguous().numpy()} for pixels in batches)

    def get_next(self) -> object:
        return next(self.feeds, None)


@contextmanager
def _without_advice() -> Iterator[None]:
    """The quantiser advises folding batch norms first, which our graphs already have."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def quantise(proto: onnx.ModelProto, calibration: Iterable[Tensor]) -> bytes:
    from onnxruntime.quantization import QuantType, quantize_static

    with _without_advice(), tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "float32.onnx"), Path(folder, "int8.onnx")
        onnx.save(proto, source)
        quantize_static(
            source,
            target,
            _Feeds(calibration),
            per_channel=True,
            reduce_range=True,  # with 8-bit weights, x86 without VNNI overflows its sums
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
        )
        return target.read_bytes()


def _images(model: Model, data: AskedData) -> tuple[Images, Images, str]:
    """Those to calibrate on; and those to test on, which are never the same, with their name."""
    history = ModelHistory(card=model.card, statistics=model.statistics(), file=model.file)
    if data.source is None and history.run() is None:
        raise UserError("int8 is calibrated on real images. Name them with --data.")
    reopened, reading = (
        reopen(history, model.net.shape, data),
        model.card.reading(model.net.shape.input),
    )
    return *reopened.reference_and_test(CALIBRATION_IMAGES, reading), reopened.test.name


def _results(files: tuple[Path, Path], test: Images) -> list[FileResult]:
    timings = bench(*files * ROUNDS, batch_sizes=[1], device="cpu", seconds=SECONDS).results
    results = []
    for file in files:
        scores = score(Session(file).members, test)
        latency = median(each.median_ms for each in timings if each.model == str(file))
        results.append(FileResult(file.stat().st_size, scores.accuracy, latency))
    return results


def _warn_of_losses(full: FileResult, small: FileResult) -> None:
    if small.latency_ms > full.latency_ms:
        warn(
            f"the int8 file is slower than the float32 one here: {small.latency_ms:.2f} ms against "
            f"{full.latency_ms:.2f}. Its layers save less than converting to and from int8 costs."
        )
    if small.file_bytes > full.file_bytes:
        warn(
            f"the int8 file is larger than the float32 one: {small.file_bytes:,} bytes against "
            f"{full.file_bytes:,}. So small a net saves less than its added nodes take."
        )
    if small.accuracy < full.accuracy - MOST_LOSS:
        warn(f"int8 lowers the accuracy from {full.accuracy:.1%} to {small.accuracy:.1%}.")


def quantised(
    model: Model, proto: onnx.ModelProto, data: AskedData
) -> tuple[bytes, float, Quantisation]:
    """The int8 file's content, the largest change of a logit on real images, and both results."""
    calibration, test, test_name = _images(model, data)
    content = quantise(proto, (pixels for pixels, _ in calibration.chunks()))
    with tempfile.TemporaryDirectory() as folder:
        files = Path(folder, "float32.onnx"), Path(folder, "int8.onnx")
        onnx.save(proto, files[0])
        files[1].write_bytes(content)
        full, small = _results(files, test)
        pixels, _ = next(test.chunks())
        error = float((Session(files[1])(pixels) - Session(files[0])(pixels)).abs().max())
    _warn_of_losses(full, small)
    return content, error, Quantisation(len(calibration), len(test), test_name, full, small)
