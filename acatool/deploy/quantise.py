"""Making an int8 file by onnxruntime's static quantisation, and comparing it with float32."""

import logging
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import numpy as np
import onnx
from onnx import helper, numpy_helper
from torch import Tensor

from acatool.config.options import DataOptions
from acatool.console import warn
from acatool.data.images import Images
from acatool.deploy.graph import INPUT
from acatool.deploy.runtime import Session, random_pixels, time_warm_runs, using_threads
from acatool.errors import UserError
from acatool.evaluation.scoring import score
from acatool.plan.layers import Size
from acatool.store.model import Model
from acatool.store.reopen import open_test, reference_and_test, run_of

INT8 = "int8"  # made from a checked float32 file, and judged on real images
FLOAT32, ALL, DENSE, NONE = "float32", "all", "dense", "none"  # the last three are sets of layers
CALIBRATION_IMAGES, LARGEST_INT8 = 512, 127
LEAST_GAIN = 0.03  # of the latency, for which more layers compute in int8
MOST_LOSS = 0.01  # of accuracy, that an int8 file may have
ROUNDS, SECONDS = 5, 0.1  # the files take turns, so that a busy moment hits both


@dataclass(frozen=True)
class FileResult:
    """One file's size, test accuracy and speed."""

    file_bytes: int
    accuracy: float
    latency_ms: float  # of one image, on one thread of the CPU


@dataclass(frozen=True)
class Quantisation:
    """How an int8 file was made, and how it compares with the float32 one."""

    calibration_images: int
    test_images: int
    test_split: str
    float32: FileResult
    int8: FileResult
    layers: str = ALL  # that compute in int8

    def missed_limits(self) -> list[str]:
        """Say so if int8 loses more than a point of accuracy, and more than one image."""
        before, after = self.float32.accuracy, self.int8.accuracy
        if before - after <= max(MOST_LOSS, 1.5 / self.test_images):
            return []
        return [f"int8 lowers the accuracy from {before:.1%} to {after:.1%}. Use fp32 or fp16."]


@contextmanager
def _without_advice() -> Iterator[None]:
    """Silence the quantiser's advice to fold batch norms, which our graphs already have."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def _store_weights_in_int8(proto: onnx.ModelProto) -> None:
    """Store the remaining float weights in int8. A runtime turns them back as it loads."""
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


def _name_dense_convolutions(proto: onnx.ModelProto) -> list[str]:
    """Name those that mix channels and pixels, and so compute most per converted value."""
    sizes, names = {each.name: each.dims for each in proto.graph.initializer}, []
    for node in proto.graph.node:
        size = sizes.get(node.input[1]) if node.op_type == "Conv" else None
        if size and size[1] > 1 and size[2] * size[3] > 1:
            node.name = node.output[0]
            names.append(node.name)
    return names


def quantise(proto: onnx.ModelProto, calibration: Iterable[Tensor], layers: str = ALL) -> bytes:
    """Return a file that stores all weights in int8, and whose `layers` compute in it too."""
    from onnxruntime.quantization import QuantType, quantize_static

    proto = deepcopy(proto)
    names = _name_dense_convolutions(proto) if layers == DENSE else None
    if layers == ALL or names:
        feeds = ({INPUT: pixels.contiguous().numpy()} for pixels in calibration)
        with _without_advice(), tempfile.TemporaryDirectory() as folder:
            source, target = Path(folder, "float32.onnx"), Path(folder, "int8.onnx")
            onnx.save(proto, source)
            quantize_static(
                source,
                target,
                SimpleNamespace(get_next=lambda: next(feeds, None)),
                nodes_to_quantize=names,
                per_channel=True,
                reduce_range=True,  # with 8-bit weights, x86 without VNNI overflows its sums
                activation_type=QuantType.QUInt8,
                weight_type=QuantType.QInt8,
            )
            proto = onnx.load(target)
    _store_weights_in_int8(proto)
    return bytes(proto.SerializeToString())


def _latencies(files: Mapping[str, bytes], size: Size) -> dict[str, float]:
    """Return each file's median milliseconds for one image, on one thread of the CPU."""
    with using_threads(1):
        runs = {name: Session(file).bound(random_pixels(1, size)) for name, file in files.items()}
    rounds = [
        {name: median(time_warm_runs(run, SECONDS)) for name, run in runs.items()}
        for _ in range(ROUNDS)
    ]
    return {name: median(each[name] for each in rounds) for name in files}


def _result(file: bytes, test: Images, latency_ms: float) -> FileResult:
    return FileResult(len(file), score(Session(file).members, test).accuracy, latency_ms)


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


def quantised(
    model: Model, proto: onnx.ModelProto, data: DataOptions, all_layers: bool
) -> tuple[bytes, float, Quantisation]:
    """Return the fastest int8 file, its largest change of a logit, and both files' results."""
    if "data" not in data and run_of(model) is None:
        raise UserError("int8 is calibrated on real images. Name them with --data.")
    source, unseen = open_test(model, data)
    calibration, test = reference_and_test(source, unseen.images, CALIBRATION_IMAGES)
    choices = [ALL] if all_layers else [NONE, DENSE, ALL]
    files = {FLOAT32: proto.SerializeToString()}
    for layers in choices:
        files[layers] = quantise(proto, (pixels for pixels, _ in calibration.chunks()), layers)
    latencies = _latencies(files, model.net.architecture.input)
    layers = choices[0]
    for more in choices[1:]:
        if latencies[more] < (1 - LEAST_GAIN) * min(latencies[layers], latencies[FLOAT32]):
            layers = more
    full, small = (_result(files[name], test, latencies[name]) for name in (FLOAT32, layers))
    _warn_of_losses(full, small, layers)
    pixels, _ = next(test.chunks())
    change = Session(files[layers])(pixels) - Session(files[FLOAT32])(pixels)
    found = Quantisation(len(calibration), len(test), unseen.name, full, small, layers)
    return files[layers], float(change.abs().max()), found
