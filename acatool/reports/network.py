"""A trained network's sections: its channels, its cost, and its latency."""

from collections.abc import Sequence

from acatool.console import plural
from acatool.draw.cells import title_of
from acatool.draw.page import Section, Table
from acatool.genotype.model import Genotype
from acatool.plan.inspection import InspectedCell, Inspection, inspect
from acatool.plan.shape import COMPACT, Shape
from acatool.reports.parts import diagrams, explain_cells
from acatool.store.files import Record


def _allocation(kind: str, cell: InspectedCell, genotype: Genotype) -> Table:
    rows = [
        [
            f"{genotype.shown(edge.source)} → {genotype.shown(edge.state)}",
            edge.op,
            "" if edge.strength is None else f"{edge.strength:.3f}",
            *map("{} + {}".format, edge.op_channels, edge.skip_channels),
        ]
        for edge in cell.edges
    ]
    headers = ["edge", "operation", ">share" if genotype.allocation == "direct" else ">strength"]
    headers += [f">of {width}" for width in cell.channels]
    caption = f"{title_of(kind, genotype)}: channels for the operation + the skip"
    return Table(caption, headers, rows)


def _cost(found: Inspection) -> Table:
    rows = [
        [
            each.kind,
            str(each.cells or ""),
            str(each.output),
            f"{each.parameters:,}",
            f"{each.macs:,}",
        ]
        for each in found.stages
    ]
    total = ["total", "", "", f"{found.parameters:,}", f"{found.macs:,}"]
    headers = ["stage", ">cells", ">output", ">parameters", ">multiply-adds"]
    return Table("Cost for one image, without the auxiliary head", headers, [*rows, total])


def _widths(shape: Shape, found: Inspection) -> str:
    widths = dict.fromkeys(each.channels for each in found.stages if each.channels)
    if not widths:
        return ""
    rounded = shape.layout == COMPACT and shape.align > 1
    return (
        f"Its cells have {', then '.join(map(str, widths))} channels: the setting of "
        f"{shape.channels}, doubled at each reduction"
        + (f" and rounded to a multiple of {shape.align}." if rounded else ".")
    )


def network_section(genotype: Genotype, shape: Shape) -> Section:
    """With only the kinds of cell that the net has."""
    found = inspect(genotype, **shape.to_dict())
    cells = {kind: cell for kind, cell in found.cells.items() if cell.channels}
    [pictures] = diagrams([genotype], shape)
    tables = [_allocation(kind, cell, genotype) for kind, cell in cells.items()]
    if found.stages:  # else it has an operation that is not registered
        tables.append(_cost(found))
    text = (
        f"It stacks {plural(shape.cells, 'cell')} in the {shape.layout} layout, and reads images "
        f"of {shape.input.height}×{shape.input.width} pixels. {_widths(shape, found)} "
        + explain_cells(genotype)
    )
    warnings = (f"Warning: {warning}" for warning in found.warnings)
    return Section("The network", " ".join([text, *warnings]), pictures, tables)


def latency_section(timings: Sequence[Record], is_budgeted: bool) -> Section:
    rows = [
        [
            each["provider"],
            str(each["batch_size"]),
            *(f"{each[name]:.2f}" for name in ("median_ms", "p90_ms", "p99_ms")),
            f"{each['images_per_second']:,.0f}",
        ]
        for each in timings
    ]
    headers = ["provider", ">batch", ">median ms", ">p90 ms", ">p99 ms", ">images/s"]
    text = "The time for one batch of random images, on the machine that made this run."
    if is_budgeted:
        text += " This is a timing of its own. The one at the top leaves out the busier moments."
    table = Table("The ONNX file in onnxruntime", headers, rows)
    return Section("Latency by batch size", text, tables=[table], folded=True)
