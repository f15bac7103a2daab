"""A genotype's network as readable PyTorch source, which needs only torch.

Every layer is written from the plan. The weights have the same names as in our own net.
"""

import sys
from collections.abc import Mapping
from pathlib import Path
from textwrap import indent
from typing import assert_never

from jinja2 import Environment, PackageLoader, StrictUndefined

from acatool.errors import UserError
from acatool.genotype.spaces import SKIP
from acatool.nets.cells.custom import OWN_OPERATIONS
from acatool.nets.cells.layers import MAXIMUM_SCALE
from acatool.plan import layers as described
from acatool.plan.layers import Layer, Layers, factorized_reduce, operation, projection
from acatool.plan.network import CellPlan, Plan
from acatool.store.model import ModelCard

LINE_LENGTH, INDENT = 88, "    "  # as ruff and black have them
# A function's layers are planned with these numbers, which are then written as its arguments.
WIDTH, INPUTS, OUTPUTS, STRIDE = 10_007, 10_009, 10_037, 10_039
ARGUMENTS = {WIDTH: "width", INPUTS: "inputs", OUTPUTS: "outputs", STRIDE: "stride"}
ARGUMENTS[described.EXPANSION * WIDTH] = f"{described.EXPANSION} * width"
ADAPTERS = {"relu_conv_bn": projection, "factorized_reduce": factorized_reduce}
STEM_STRIDES = {"imagenet": 8}
TEMPLATES = Environment(
    loader=PackageLoader("acatool.deploy", "."),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


def _value(value: object) -> str:
    """Write a number, or a pair of them, which is one number if both are the same."""
    if isinstance(value, tuple):
        first, second = map(_value, value)
        return first if first == second else f"({first}, {second})"
    return ARGUMENTS.get(value, str(value)) if isinstance(value, int) else str(value)


def _string(text: str) -> str:
    """Write a user's text as a literal, in double quotes if it holds no quote."""
    return ascii(text) if {"'", '"'} & set(text) else f'"{ascii(text)[1:-1]}"'


def _call(name: str, *arguments: object, **keywords: object) -> str:
    named = (f"{key}={_value(value)}" for key, value in keywords.items())
    return f"{name}({', '.join([*map(_value, arguments), *named])})"


def _wrapped(opening: str, items: list[str], closing: str, *, always: bool = False) -> str:
    """Put items between brackets: on one line if that is short, and else on a line each."""
    line = f"{opening}{', '.join(items)}{closing}"
    if len(line) <= LINE_LENGTH - 4 * len(INDENT) and "\n" not in line and not always:
        return line
    return f"{opening}\n" + "".join(indent(f"{item},\n", INDENT) for item in items) + closing


def _conv(inputs: int, outputs: int, kernel: object, **keywords: object) -> str:
    changed = {key: value for key, value in keywords.items() if _value(value) != "1"}
    return _call("conv", inputs, outputs, kernel, **changed)


def _layer(layer: Layer) -> str:
    match layer:
        case described.Relu():
            return "nn.ReLU()"
        case described.Norm(channels):
            return _call("nn.BatchNorm2d", channels)
        case described.Conv(inputs, outputs, kernel, stride):
            return _conv(inputs, outputs, kernel, stride=stride)
        case described.Depthwise(width, side, step, dilation):
            return _conv(width, width, side, stride=step, dilation=dilation, groups=width)
        case described.OffsetConvs(inputs, outputs):
            return _call("OffsetConvs", inputs, outputs)
        case described.Pool("max", step):
            return _call("nn.MaxPool2d", 3, step, padding=1)
        case described.Pool(_, step):
            return _call("nn.AvgPool2d", 3, step, padding=1, count_include_pad=False)
        case described.Halve(kind):
            return _call("nn.MaxPool2d" if kind == "max" else "nn.AvgPool2d", 2, ceil_mode=True)
        case described.Filler(kind, step):
            return _call(
                "Filler", "torch.zeros_like" if kind == "zeros" else "torch.randn_like", step
            )
        case described.Excite(channels):
            return _call("SqueezeExcite", channels, layer.hidden)
        case described.LinearHead(inputs, classes):
            return _call("Head", inputs, classes)
        case described.Branches(branches):
            return _wrapped("Branches(", list(map(_sequence, branches)), ")")
        case described.Custom(factory, width, step):
            return _call("Imported", _call(f"make_{factory.name}", width, step))
        case described.Windows():
            raise NotImplementedError("only the auxiliary head has it, which is not exported")
        case _:
            assert_never(layer)


def _sequence(layers: Layers) -> str:
    return _wrapped("nn.Sequential(", list(map(_layer, layers)), ")") if layers else "nn.Identity()"


def _adapter(block: described.Block) -> str:
    """Write the layers on one of a cell's inputs, by their function's name if they have one."""
    widths = block.input.channels, block.output.channels
    named = (name for name, make in ADAPTERS.items() if make(*widths) == block.layers)
    name = next(named, None)
    return _call(name, *widths) if name else _sequence(block.layers)


def _cell(cell: CellPlan) -> str:
    slot = cell.slot
    table = "FIXED" if slot.is_fixed else slot.kind.upper()
    items = [table, str(slot.width), *map(_adapter, slot.inputs)]
    if slot.strided:
        items.append("stride=2")
    if cell.gate.layers:
        items.append(f"gate={_sequence(cell.gate.layers)}")
    line = f"Cell({', '.join(items)})"
    fits = len(line) < LINE_LENGTH - 2 * len(INDENT) and "\n" not in line
    return line if fits else _wrapped("Cell(", items, ")", always=True)


def _nodes(plan: Plan, kind: str) -> list[str]:
    """Write each node's edges, with their channels at each of the cell's widths if allocated."""
    cells = {cell.slot.width: cell for cell in plan.cells if cell.slot.kind == kind}
    nodes = []
    for at, node in enumerate(plan.genotype.cells[kind].nodes):
        edges = []
        for place, edge in enumerate(node):
            given = {width: cell.nodes[at][place].op_channels for width, cell in cells.items()}
            allocated = "" if plan.genotype.allocation == "none" else f", {given}"
            edges.append(f"({edge.op.lower()}, {edge.source}{allocated})")
        nodes.append(_wrapped("[", edges, "]"))
    return nodes


def _import_of(name: str) -> str:
    """Return the line that imports a user's operation, and refuse one that no module holds."""
    make = OWN_OPERATIONS[name].make
    module, attribute = getattr(make, "__module__", ""), getattr(make, "__qualname__", "")
    if module == "__main__" or getattr(sys.modules.get(module), attribute, None) is not make:
        raise UserError(
            f"your operation {name} cannot be imported by the file. Define its factory at the top "
            "of a module that your plugin imports, or export to .pt2, which holds the operation."
        )
    return f"from {module} import {attribute} as make_{name}"


def _stages(plan: Plan) -> Mapping[int, tuple[int, int]]:
    """Return the channels and the stride of the last cell at each resolution, by its index."""
    stride = plan.shape.stem or STEM_STRIDES.get(plan.shape.layout, 1)
    stages = {}
    for index, (cell, following) in enumerate(
        zip(plan.cells, [*plan.cells[1:], None], strict=True)
    ):
        stride *= 2 if cell.slot.reduces else 1
        if following is None or following.slot.reduces:
            stages[index] = cell.slot.output.channels, stride
    return stages


def _resizing(card: ModelCard) -> str:
    if card.preprocessing.stretches:
        return "Stretch an image to that size"
    share = card.preprocessing.crop_fraction or 1
    return "Resize an image's centre to that size" + (f" (crop {share:g})" if share < 1 else "")


def python_source(plan: Plan, card: ModelCard, weights: Path | None) -> str:
    """Write a plan's network as a module. It loads any `weights` from a file beside it."""
    kinds = list(dict.fromkeys(cell.slot.kind for cell in plan.cells if not cell.slot.is_fixed))
    ops = sorted({e.op.lower() for kind in kinds for _, e in plan.genotype.cells[kind].edges()})
    is_allocated = plan.genotype.allocation != "none"
    functions = {op: _sequence(operation(op, WIDTH, STRIDE)) for op in ops if op != SKIP}
    cells = list(map(_cell, plan.cells))
    stems = [
        _wrapped("self.stems.append(", [_sequence(s.layers)], ")") for s in plan.skeleton.stems
    ]
    has_skip = SKIP in ops or is_allocated
    adapters = {
        name: _sequence(make(INPUTS, OUTPUTS))
        for name, make in ADAPTERS.items()
        if any(name in cell for cell in cells) or (has_skip and make is factorized_reduce)
    }
    is_named = card.classes != tuple(map(str, range(plan.shape.classes)))
    return TEMPLATES.get_template("source.py.jinja").render(
        plan=plan,
        resizing=_resizing(card),
        imports=[_import_of(op) for op in ops if op in OWN_OPERATIONS],
        weights=_string(weights.name) if weights else None,
        classes=list(map(_string, card.classes)) if is_named else [],
        functions=functions,
        adapters=adapters,
        has_skip=has_skip,
        is_allocated=is_allocated,
        tables={kind: _nodes(plan, kind) for kind in kinds},
        stems=stems,
        cells=cells,
        head=plan.skeleton.head.layers[0],
        maximum_scale=MAXIMUM_SCALE,
        stages=_stages(plan),
        code="\n".join([*functions.values(), *adapters.values(), *cells]),
    )
