"""An ONNX file that takes a decoded photo of any size, and gives probabilities.

It resizes by two products with matrices of weights, which it works out from the photo's size.
That is exactly Pillow's filter, in any runtime: ONNX's own Resize antialiases only from set 18 on.
"""

from functools import partial
from pathlib import Path

import onnx
import torch
from onnx import TensorProto
from onnx.helper import make_tensor_value_info

from acatool.console import say
from acatool.deploy.graph import Graph
from acatool.errors import UserError
from acatool.files import write_atomically
from acatool.genotype.sources import require_replaceable
from acatool.genotype.stored import FINGERPRINT, read_description, unpack
from acatool.plan.layers import Size
from acatool.store.files import CLASSIFIER_FILE
from acatool.store.model import ModelCard, read_card

PHOTO, PROBABILITIES = "image", "probabilities"
RESIZE_FILTER = "bilinear, antialiased (Pillow's BILINEAR)"
LUMA = (0.299, 0.587, 0.114)  # the shares of red, green and blue in Pillow's grey
LEFT_OUT = ("seen", "format", "version")  # of the net's description; the last two are added anew


def require_photos(card: ModelCard, size: Size) -> None:
    """Refuse a model that reads anything but 8-bit grey or RGB images."""
    if card.preprocessing.pixel_range or size.channels not in (1, 3):
        raise UserError(
            "only a model of 8-bit grey or RGB images can have its preprocessing inside. "
            "Use the plain ONNX file, with values scaled to [0, 1]."
        )


def _number(graph: Graph, value: float) -> str:
    return graph.constant(torch.tensor(value))


def _filter(graph: Graph, length: str, step: str, count: int) -> str:
    """Return the count×length weights of pixels that lie `step` apart, around a side's middle."""
    add, number = graph.add, partial(_number, graph)
    places = add("Range", number(0.5), length, number(1))
    from_middle = add("Sub", places, add("Div", length, number(2)))
    centres = add("Mul", graph.constant(torch.arange(count)[:, None] + (1 - count) / 2), step)
    distances = add("Abs", add("Sub", from_middle, centres))
    weights = add("Relu", add("Sub", add("Max", step, number(1)), distances))
    return add("Div", weights, add("ReduceSum", weights, graph.constant([1])))


def _pixels(graph: Graph, size: Size, card: ModelCard) -> str:
    """Resize the photo as `to_pixels` does, into a batch of one in [0, 1]."""
    add, number = graph.add, partial(_number, graph)
    sides = add("Cast", add("Shape", PHOTO), to=TensorProto.FLOAT)
    indices = (graph.constant(torch.tensor(axis), TensorProto.INT64) for axis in (0, 1))
    height, width = (add("Gather", sides, index) for index in indices)
    down, across = add("Div", height, number(size.height)), add("Div", width, number(size.width))
    if not card.preprocessing.stretches:
        fraction = number(card.preprocessing.crop_fraction or 1)
        down = across = add("Mul", add("Min", down, across), fraction)

    x = add("Flatten", add("Cast", PHOTO, to=TensorProto.FLOAT))
    x = add("MatMul", _filter(graph, height, down, size.height), x)
    x = add("Reshape", x, add("Concat", graph.constant([0]), add("Shape", PHOTO, start=1), axis=0))
    x = add("MatMul", _filter(graph, width, across, size.width), x)
    x = add("Expand", x, graph.constant([1, size.height, size.width, 3]))  # grey becomes RGB
    if size.channels == 1:
        x = add("MatMul", x, graph.constant(torch.tensor(LUMA)[:, None]))
    return add("Div", add("Round", add("Transpose", x, perm=[0, 3, 1, 2])), number(255))


def for_photos(net: onnx.ModelProto) -> bytes:
    """Put the preprocessing before an exported net, and the softmax after it."""
    entries = unpack({entry.key: entry.value for entry in net.metadata_props})
    card = read_card(entries)
    size = Size(*(side.dim_value for side in net.graph.input[0].type.tensor_type.shape.dim[1:]))
    require_photos(card, size)
    graph = Graph("fp32", padded=None)
    logits = graph.splice(_pixels(graph, size, card), net.graph)
    probabilities = graph.add("Softmax", graph.add("Squeeze", logits, graph.constant([0])))
    given = make_tensor_value_info(PHOTO, TensorProto.UINT8, ["height", "width", "channels"])
    result = make_tensor_value_info(PROBABILITIES, TensorProto.FLOAT, [len(card.classes)])
    kept = {name: entry for name, entry in entries.items() if name not in LEFT_OUT}
    return bytes(graph.finish(probabilities, given, result, kept).SerializeToString())


def write_classifier(exported: Path) -> Path | None:
    """Write classifier.onnx beside an exported file; or say why not, and return None."""
    path = exported.with_name(CLASSIFIER_FILE)
    try:
        require_replaceable(path, False, read_description(exported).get(FINGERPRINT))
        content = for_photos(onnx.load(exported))
    except UserError as error:
        say(f"No {CLASSIFIER_FILE} was written: {error}")
        return None
    return write_atomically(path, content)
