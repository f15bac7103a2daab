"""Drawing a genotype into a file."""

from pathlib import Path
from typing import Unpack

from acatool.console import warn
from acatool.draw.cells import TITLES, cells_graph
from acatool.draw.dot import write_picture
from acatool.draw.network import network_graph
from acatool.errors import choose
from acatool.files import PathLike
from acatool.genotype.sources import Source
from acatool.genotype.spaces import OPERATIONS, unknown_operation
from acatool.plan.network import make_plan, resolve
from acatool.plan.shape import ShapeOptions

VIEWS = {
    "both": tuple(TITLES),
    "normal": ("normal",),
    "reduce": ("reduce",),
    "reduction": ("reduce",),
}


def render(
    genotype: Source,
    out: PathLike = "cells.svg",
    *,
    strengths: bool = False,
    cell: str = "both",
    network: bool = False,
    **shape: Unpack[ShapeOptions],
) -> Path:
    """Draw the cells, or the stacked `network`. The suffix picks SVG, PNG, PDF or DOT.

    Edges show their channel counts if `channels` is given, or if the genotype has a shape.
    """
    resolved, full_shape = resolve(genotype, shape)
    if network:
        return write_picture(network_graph(make_plan(resolved, full_shape)), out)
    for op in sorted(resolved.operations):
        if op not in OPERATIONS:
            warn(f"{unknown_operation(op)} Without that it can be drawn, but not built.")
    if strengths and not resolved.has_strengths:
        warn("this genotype has edges without a strength, so none is shown on them.")
    has_widths = resolved.shape and not (resolved.is_nb201 and resolved.allocation == "none")
    counted_in = full_shape if shape.get("channels") or has_widths else None
    graph = cells_graph(
        resolved, choose("cell", cell, VIEWS), strengths=strengths, shape=counted_in
    )
    return write_picture(graph, out)
