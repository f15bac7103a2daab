"""An int8 file, by onnxruntime's static quantisation, held against the float32 one."""

import logging
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
import onnx
from onnx import helper, numpy_helper
from torch import Tensor

from acatool.console import warn
from acatool.data.images import Images
from acatool.deploy.bench import bench
from acatool.deploy.graph import INPUT
from acatool.deploy.runtime import Session
from acatool.errors import UserError
from acatool.evaluation.scoring import score
from acatool.store.model import Model
from acatool.store.reopen import AskedData, ModelHistory, reopen

INT8 = "int8"  # made from a checked float32 file, and judged on real images
FLOAT32, ALL, DENSE, NONE = "float32", "all", "dense", "none"  # the last three are sets of layers
CALIBRATION_IMAGES, LARGEST_INT8 = 512, 127
LEAST_GAIN = 0.03  # of the latency, for which more layers compute in int8
MOST_LOSS = 0.01  # of accuracy, without a warning
ROUNDS, SECONDS = 5, 0.1  # the files take turns, so that a busy moment hits both


@dataclass(frozen=True)
class FileResult:
    file_bytes: int
    accuracy: float
    latency_ms: float  # of one image, on one thread of the CPU


@dataclass(frozen=True)
class Quantisation:
    calibration_images: int
    test_images: int
    test_split: str
    float32: FileResult
    int8: FileResult
    layers: str = ALL  # that compute in int8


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


def _store_weights_in_int8(proto: onnx.ModelProto) -> None:
    """Those that are still floats. A runtime turns them back once, as it loads the file."""
    graph, tensors = proto.graph, {each.name: each for each in proto.graph.initializer}
    layers = (node for node in graph.node if node.op_type in ("Conv", "Gemm"))
    for name in dict.fromkeys(node.input[1] for node in layers if node.input[1] in tensors):
        weight = numpy_helper.to_array(tensors[name])
        largest = np.abs(weight).max(tuple(range(1, weight.ndim)), keepdims=True)
        scale = np.where(largest > 0, largest / LARGEST_INT8, 1).astype(weight.dtype)
        stored, scales, cast = f"{name}_int8", f"{name}_scales", f"{name}_cast"
        tensors[name].CopyFrom(
            numpy_helper.from_array((weight / scale).round().astype("int8"), stored)
        )
        graph.initializer.append(numpy_helper.from_array(scale, scales))
        graph.node.insert(0, helper.make_node("Mul", [cast, scales], [name]))
        graph.node.insert(0, helper.make_node("Cast", [stored], [cast], to=onnx.TensorProto.FLOAT))


def _dense_convolutions(proto: onnx.ModelProto) -> list[onnx.NodeProto]:
    """They mix both channels and pixels, so they compute most for each value that is converted."""
    sizes = {each.name: each.dims for each in proto.graph.initializer}
    weights = (
        (node, sizes.get(node.input[1])) for node in proto.graph.node if node.op_type == "Conv"
    )
    return [node for node, size in weights if size and size[1] > 1 and size[2] * size[3] > 1]


def quantise(proto: onnx.ModelProto, calibration: Iterable[Tensor], layers: str = ALL) -> bytes:
    """All weights are stored in int8, and the `layers` compute in it too."""
    from onnxruntime.quantization import QuantType, quantize_static

    proto, names = deepcopy(proto), None
    if layers == DENSE:
        for node in (dense := _dense_convolutions(proto)):
            node.name = node.output[0]
        names = [node.name for node in dense]
    if layers == ALL or names:
        with _without_advice(), tempfile.TemporaryDirectory() as folder:
            source, target = Path(folder, "float32.onnx"), Path(folder, "int8.onnx")
            onnx.save(proto, source)
            quantize_static(
                source,
                target,
                _Feeds(calibration),
                nodes_to_quantize=names,
                per_channel=True,
                reduce_range=True,  # with 8-bit weights, x86 without VNNI overflows its sums
                activation_type=QuantType.QUInt8,
                weight_type=QuantType.QInt8,
            )
            proto = onnx.load(target)
    _store_weights_in_int8(proto)
    return bytes(proto.SerializeToString())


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


def _latencies(files: Mapping[str, Path]) -> dict[str, float]:
    in_turns = [*files.values()] * ROUNDS
    timings = bench(*in_turns, batch_sizes=[1], device="cpu", threads=1, seconds=SECONDS).results
    return {
        name: median(each.median_ms for each in timings if each.model == str(file))
        for name, file in files.items()
    }


def _result(file: Path, test: Images, latency_ms: float) -> FileResult:
    return FileResult(file.stat().st_size, score(Session(file).members, test).accuracy, latency_ms)


def _warn_of_losses(full: FileResult, small: FileResult, layers: str) -> None:
    if layers != NONE and small.latency_ms > full.latency_ms:  # else both run the same graph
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
    model: Model, proto: onnx.ModelProto, data: AskedData, all_layers: bool
) -> tuple[bytes, float, Quantisation]:
    """The int8 file's content, the largest change of a logit on real images, and both results."""
    calibration, test, test_name = _images(model, data)
    choices = [ALL] if all_layers else [NONE, DENSE, ALL]
    with tempfile.TemporaryDirectory() as folder:
        files = {name: Path(folder, f"{name}.onnx") for name in (FLOAT32, *choices)}
        onnx.save(proto, files[FLOAT32])
        for layers in choices:
            batches = (pixels for pixels, _ in calibration.chunks())
            files[layers].write_bytes(quantise(proto, batches, layers))
        latencies = _latencies(files)
        layers = choices[0]
        for more in choices[1:]:
            if latencies[more] < (1 - LEAST_GAIN) * min(latencies[layers], latencies[FLOAT32]):
                layers = more
        full, small = (_result(files[name], test, latencies[name]) for name in (FLOAT32, layers))
        pixels, _ = next(test.chunks())
        change = Session(files[layers])(pixels) - Session(files[FLOAT32])(pixels)
        content = files[layers].read_bytes()
    _warn_of_losses(full, small, layers)
    found = Quantisation(len(calibration), len(test), test_name, full, small, layers)
    return content, float(change.abs().max()), found
