"""The page for exploring a genotype. All its figures are worked out here, by the plan."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from acatool.draw import dot
from acatool.draw.cells import blank_cell_graph, colours_for, edge_box, title_of
from acatool.draw.scales import Scale
from acatool.genotype.model import Genotype
from acatool.plan.inspection import InspectedEdge, Inspection, inspect_at
from acatool.plan.network import fixed_refill, make_plan
from acatool.plan.shape import Shape
from acatool.reports.pages import Page

WIDTHS = (16, 24, 36, 48, 64)
USUAL_REFILL = 8  # channels, as in the ACA paper's ablation


def _allocations(genotype: Genotype, narrowest: int) -> dict[str, str]:
    """Return the allocations to choose from, with their names on the page."""
    refill = fixed_refill(genotype.allocation) or min(USUAL_REFILL, narrowest // 2)
    choices = {"none": "None"}
    if refill:
        choices[f"fixed:{refill}"] = f"Fixed: {refill} channels"
    if genotype.has_strengths:
        choices["adaptive"] = "Adaptive"
    if genotype.allocation == "direct":
        choices["direct"] = "Direct"
    return choices


def _measurements(edge: InspectedEdge) -> dict[str, str]:
    facts = {}
    if edge.latency_ms is not None:
        facts["Latency"] = f"{edge.latency_ms:.3g} ± {edge.latency_noise_ms:.2g} ms"
    if edge.importance is not None:
        facts["Importance"] = f"{edge.importance:.3g}"
    return facts


def _edge_view(edge: InspectedEdge, widths: list[int], found: Inspection) -> dict[str, Any]:
    splits = list(zip(widths, edge.op_channels, edge.skip_channels, strict=True))
    facts = {"Operation": edge.op, "Edge": f"state {edge.source} → {edge.state}"}
    if edge.strength is not None:
        facts["Strength"] = f"{edge.strength:.4g}"
    for width, given, rest in splits:
        facts[f"Of {width} channels"] = f"{given} + skip {rest}" if rest else "all"
    for title, own, total in (
        ("Parameters", edge.parameters, found.parameters),
        ("Multiply-adds", edge.macs, found.macs),
    ):
        facts[title] = f"{own:,} ({(own or 0) / (total or 1):.1%})"
    width, given, rest = splits[0]
    return {
        "share": given / width,
        "split": f"{given} + skip {rest}" if rest else f"{given} channels",
        "facts": list((facts | _measurements(edge)).items()),
    }


def _view(found: Inspection) -> dict[str, Any]:
    """Return the texts of the page under one allocation and width."""
    edges = {
        edge.name: _edge_view(edge, cell.channels, found)
        for cell in found.cells.values()
        for edge in cell.edges
        if cell.channels
    }
    return {"parameters": f"{found.parameters:,}", "macs": f"{found.macs:,}", "edges": edges}


def _diagram(genotype: Genotype, kind: str, scale: Scale | None) -> dict[str, Any]:
    """Lay a cell out with empty boxes, and give each box's place in per cent of the picture."""
    graph = blank_cell_graph(genotype, kind, scale)
    layout = dot.layout(graph)
    *_, width, height = map(float, layout["bb"].split(","))
    width, height = width + 2 * dot.PAD_POINTS, height + 2 * dot.PAD_POINTS
    nodes = {each["name"]: each for each in layout["objects"]}
    edges = {name: edge for name, edge in genotype.named_edges().items() if name.kind == kind}
    colours, boxes = colours_for(genotype.operations), []
    for number, (name, edge) in enumerate(edges.items()):
        x, y = map(float, nodes[edge_box(kind, number)]["pos"].split(","))
        boxes.append(
            {
                "name": str(name),
                "edge": edge,
                "colour": scale.colour_of(name) if scale else colours[edge.op],
                "left": 100 * (x + dot.PAD_POINTS) / width,
                "top": 100 - 100 * (y + dot.PAD_POINTS) / height,
            }
        )
    svg = dot.picture(graph, "svg")
    return {"title": title_of(kind, genotype), "svg": svg, "width": width, "boxes": boxes}


def _variants(
    genotype: Genotype, shape: Shape, allocations: Mapping[str, str], widths: list[int]
) -> Iterator[tuple[str, Inspection]]:
    for allocation in allocations:
        allocated = replace(genotype, allocation=allocation)
        for width in widths:
            yield f"{allocation} {width}", inspect_at(allocated, replace(shape, channels=width))


def explorer_page(
    name: str, genotype: Genotype, shape: Shape, found: Inspection, scale: Scale | None
) -> Page:
    """Return the page. What has been measured is in `found`, and shows only in its own variant."""
    make_plan(genotype, shape)  # which refuses an operation that has no known cost
    refill = fixed_refill(genotype.allocation)
    widths = sorted({shape.channels, *(width for width in WIDTHS if width > refill + shape.align)})
    allocations = _allocations(genotype, replace(shape, channels=widths[0]).width(0))
    variants = dict(_variants(genotype, shape, allocations, widths))
    variants[f"{genotype.allocation} {shape.channels}"] = found
    kinds = [kind for kind, cell in found.cells.items() if cell.channels]
    values = {
        "name": name,
        "genotype": genotype,
        "shape": shape,
        "allocations": allocations,
        "widths": {width: width for width in widths},
        "diagrams": [_diagram(genotype, kind, scale) for kind in kinds],
        "scale": scale,
        "views": {key: _view(each) for key, each in variants.items()},
    }
    return Page("explorer.html", values)
