"""The commands that work on a genotype without running it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import acatool
from acatool.cli.flags import SHAPE, AsJson, GenotypeArgument, taking
from acatool.cli.output import print_json, show, show_table
from acatool.console import warn
from acatool.genotype.model import Edge, Genotype
from acatool.genotype.sources import Opened, open_source

if TYPE_CHECKING:
    from acatool.plan.inspection import CellFigures


def open_argument(name: str, options: dict[str, Any]) -> Opened:
    return open_source(name)


def edge_text(edge: Edge) -> str:
    strength = "" if edge.strength is None else f" ({edge.strength:.3g})"
    return f"{edge.op} from {edge.source}{strength}"


def show_genotype(genotype: Genotype) -> None:
    show_table(
        ("cell", ">state", "edges"),
        (
            (kind, state, " + ".join(map(edge_text, node)))
            for kind, cell in genotype.cells.items()
            for state, node in zip(cell.states, cell.nodes, strict=True)
        ),
    )
    show()


def _show_cell(kind: str, cell: "CellFigures") -> None:
    show(
        f"\n{kind} cell: depth {cell.depth}, width {cell.width:.3g}, "
        f"{cell.parameter_free_share:.0%} of edges parameter-free, "
        f"output joins states {', '.join(map(str, cell.concat))}",
        style="bold",
    )
    widths = (f">op + skip of {width}" for width in cell.channels)
    show_table(
        (">state", ">from", "operation", ">strength", *widths),
        (
            (
                *(edge.state, edge.source, edge.op, edge.strength and f"{edge.strength:.4g}"),
                *map("{} + {}".format, edge.op_channels, edge.skip_channels),
            )
            for edge in cell.edges
        ),
    )


@taking(SHAPE)
def inspect(genotype: GenotypeArgument, as_json: AsJson = False, **options: Any) -> None:
    """Show a genotype's edges, their allocated widths, and the network's exact cost."""
    found = acatool.inspect(open_argument(genotype, options), **options)
    if as_json:
        print_json(found)
    else:
        from acatool.plan.shape import make_shape

        show(f"{make_shape(found.shape)}, allocation {found.allocation}")
        for kind, cell in found.cells.items():
            _show_cell(kind, cell)
        show()
        rows = [
            (
                s.kind,
                s.cells or None,
                s.channels,
                s.output,
                s.parameters,
                s.macs,
                s.activation_bytes,
            )
            for s in found.stages
        ]
        total = ("total", None, None, None, found.parameters, found.macs, found.activation_bytes)
        costs = (">parameters", ">multiply-adds", ">activations")
        show_table(
            ("stage", ">cells", ">width", "output", *costs),
            ((*row[:-1], f"{row[-1] / 1e6:,.2f} MB") for row in (*rows, total)),
        )
        show(
            f"\nFor one image, in float32. The auxiliary head, used only in training, "
            f"adds {found.auxiliary_parameters:,} parameters."
        )
    for warning in found.warnings:
        warn(warning)


@taking(SHAPE)
def render(
    genotype: GenotypeArgument,
    out: Annotated[
        Path, typer.Option("--out", "-o", help="Its suffix picks SVG, PNG, PDF or DOT.")
    ] = Path("cells.svg"),
    strengths: Annotated[
        bool, typer.Option("--strengths", help="Show each edge's strength and channel share.")
    ] = False,
    cell: Annotated[str, typer.Option(help="normal, reduce or both.")] = "both",
    network: Annotated[
        bool, typer.Option("--network", help="Draw the stacked network, with shapes and costs.")
    ] = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Draw a genotype. With --channels, each edge shows its channel counts."""
    source = open_argument(genotype, options)
    path = acatool.render(source, out, strengths=strengths, cell=cell, network=network, **options)
    if as_json:
        print_json({"path": path})
    else:
        show(f"Wrote {path}")


def diversity(
    space: Annotated[str, typer.Option(help="s, or s2 to s7.")] = "s6",
    nodes: Annotated[int, typer.Option(help="Nodes in a cell.")] = 4,
    channels: Annotated[int, typer.Option(help="The width of the first cells.")] = 36,
    as_json: AsJson = False,
) -> None:
    """Count a space's cells, architectures and channel allocations, exactly."""
    counts = acatool.diversity(space, nodes=nodes, channels=channels)
    if as_json:
        print_json(counts)
        return
    show(f"Space {counts.space}, {counts.nodes} nodes, {counts.channels} channels\n")
    show_table(
        ("count", ">exactly", "what it counts"),
        [
            ("cells", counts.cells, "two sources and their operations for each node"),
            (
                "cells_up_to_isomorphism",
                counts.cells_up_to_isomorphism,
                "the same, renumbered nodes counted once",
            ),
            ("architectures", counts.architectures, "a normal and a reduction cell"),
            ("allocations.lower_bound", counts.allocations.lower_bound, "the weaker edge"),
        ],
    )


PANEL = "Genotypes"
COMMANDS = {"inspect": inspect, "render": render, "diversity": diversity}
