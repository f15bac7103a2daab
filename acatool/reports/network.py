"""A trained network's sections: its channels, its cost, and its latency."""

from collections.abc import Sequence

from acatool.draw.cells import title_of
from acatool.draw.page import Section, Table
from acatool.genotype.model import Genotype
from acatool.plan.inspection import InspectedCell, Inspection, inspect
from acatool.plan.shape import make_shape
from acatool.reports.parts import diagrams
from acatool.runs.files import Record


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
    headers = ["edge", "operation", ">strength", *(f">of {width}" for width in cell.channels)]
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


def network_section(genotype: Genotype, shape: Record) -> Section:
    found = inspect(genotype, **shape)
    [pictures] = diagrams([genotype], shape=make_shape(shape))
    tables = [_allocation(kind, cell, genotype) for kind, cell in found.cells.items()]
    if found.stages:  # else it has an operation that is not registered
        tables.append(_cost(found))
    text = (
        f"{shape['cells']} cells of {shape['channels']} channels in the {shape['layout']} layout. "
        f"Channel allocation: {found.allocation}."
    )
    warnings = (f"Warning: {warning}" for warning in found.warnings)
    return Section("The network", " ".join([text, *warnings]), pictures, tables)


def latency_section(timings: Sequence[Record]) -> Section:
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
    return Section("Latency", text, tables=[Table("The ONNX file in onnxruntime", headers, rows)])
