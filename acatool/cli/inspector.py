"""The commands that inspect, draw, edit and compare genotypes."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import acatool
from acatool.cli.flags import (
    DATA,
    DEVICE,
    PICK,
    SHAPE,
    GenotypeArgument,
    flag,
    open_argument,
    taking,
)
from acatool.cli.genotypes import OVERWRITE, Genotypes
from acatool.cli.output import edge_text, show, show_table
from acatool.console import warn
from acatool.draw.tables import listed
from acatool.errors import UserError
from acatool.genotype.model import Edge
from acatool.genotype.sources import open_all, open_source
from acatool.plan.shape import make_shape

if TYPE_CHECKING:
    from acatool.plan.comparison import CostedDifference
    from acatool.plan.inspection import ImportanceTest, InspectedCell, Inspection, Removal

PARTS = {"inputs": "the cells' input layers", "gates": "squeeze and excitation"}
Edits = Annotated[
    list[str],
    typer.Argument(help="cell:state:source=operation. =none removes, and @0.4 gives a strength."),
]
Picture = Annotated[Path | None, typer.Argument(help="The same as --out.")]


def _show_cell(kind: str, cell: "InspectedCell") -> None:
    show(
        f"\n{kind} cell: depth {cell.depth}, width {cell.width:.3g}, "
        f"{cell.parameter_free_share:.0%} of edges parameter-free, "
        f"output joins states {', '.join(map(str, cell.concat))}",
        style="bold",
    )
    columns = {"edge": "{name}", "operation": "{op}", ">strength": "{strength:.4g}"}
    for place, width in enumerate(cell.channels):
        columns[f">op + skip of {width}"] = f"{{op_channels[{place}]}} + {{skip_channels[{place}]}}"
    columns |= {">parameters": "{parameters:,}", ">multiply-adds": "{macs:,}"}
    columns[">ms"] = "{latency_ms:.3f} ± {latency_noise_ms:.3f}"
    table = listed("", cell.edges, columns)
    show_table(table.headers, table.rows)


def _show_costs(found: "Inspection") -> None:
    places = [(each.kind, each.cells or None, each.channels, each.output) for each in found.stages]
    costs: list[Any] = [*found.stages, found]
    rows = []
    for place, cost in zip([*places, ("total", None, None, None)], costs, strict=True):
        rows.append((*place, cost.parameters, cost.macs, f"{cost.activation_bytes / 1e6:,.2f} MB"))
    headers = ("stage", ">cells", ">width", "output", ">parameters", ">multiply-adds")
    show()
    show_table((*headers, ">activations"), rows)
    parts = [
        (PARTS.get(name, name), each.parameters, each.macs) for name, each in found.parts.items()
    ]
    show()
    show_table(("the same, by part", *headers[-2:]), (row for row in parts if row[1]))
    show(
        f"\nCosts are for one image in float32, and an edge's are summed over all its cells.\n"
        f"In training, the auxiliary head adds {found.auxiliary_parameters:,} parameters."
    )
    if found.latency_ms is not None:
        in_edges = sum(edge.latency_ms or 0 for edge in found.edges())
        show(
            f"On one CPU thread the ONNX file takes {found.latency_ms:.3f} ± "
            f"{found.latency_noise_ms:.3f} ms, of which the edges take {in_edges:.3f}.\n"
            "Each time is a median, and half of all runs lie within its ±."
        )


def _harm(removal: "Removal | None") -> tuple[str, str]:
    if removal is None:
        return "", ""
    points = (100 * each for each in (removal.accuracy, *removal.accuracy_interval))
    loss = "{:.3f} ({:.3f} to {:.3f})".format(removal.loss, *removal.loss_interval)
    return loss, "{:.1f} ({:.1f} to {:.1f})".format(*points)


def _show_importances(found: "Inspection", test: "ImportanceTest") -> None:
    show(
        f"\nOn {test.images:,} {test.split} images the whole net has a loss of {test.loss:.3f} and "
        f"an accuracy of {test.accuracy:.1%}.",
        style="bold",
    )
    rows = []
    for edge in sorted(found.edges(), key=lambda edge: -(edge.importance or 0)):
        rows.append((edge.name, edge.op, *_harm(edge.removal)))
        if edge.refill_removal:
            rows.append(("", "its refill alone", *_harm(edge.refill_removal)))
    show_table(("without", "", ">loss rises by", ">accuracy falls by, points"), rows)
    show("\nThe brackets hold 95% intervals. Nothing was retrained.")
    ranking = test.agreement
    if ranking and ranking.spearman is not None:
        show(
            f"Spearman's ρ of strength and importance: {ranking.spearman:.2f} "
            f"(p = {ranking.p_value:.2g})."
        )
    if ranking and ranking.pairs:
        show(
            f"Of {ranking.pairs} pairs of edges into one node, the stronger is the more important "
            f"in {ranking.agreeing_pairs}."
        )


@taking(
    SHAPE,
    PICK,
    DATA,
    measure=flag(bool, "Time each edge in onnxruntime.", "--measure"),
    importance=flag(bool, "Test a trained model without each edge.", "--importance"),
    device=DEVICE,
)
def inspect(genotype: GenotypeArgument, **flags: Any) -> object:
    """Show each edge's channels and exact cost, and on request its latency and importance."""
    found = acatool.inspect(open_argument(genotype, flags), **flags)
    show(f"{make_shape(found.shape)}, allocation {found.allocation}")
    for kind, cell in found.cells.items():
        _show_cell(kind, cell)
    if found.activation_bytes is not None:
        _show_costs(found)
    if found.importance:
        _show_importances(found, found.importance)
    if found.benchmark:
        show(f"\n{found.benchmark}")
    for warning in found.warnings:
        warn(warning)
    return found


@taking(
    SHAPE,
    PICK,
    DATA,
    out=flag(Path, "A .svg, .png, .pdf, .dot, .tex or .html. By default cells.svg.", "--out", "-o"),
    strengths=flag(bool, "Show each edge's strength and channel share.", "--strengths"),
    by=flag(str, "Colour the edges by strength, macs, parameters, latency or importance."),
    cell=flag(str, "normal, reduce or both. By default both."),
    network=flag(bool, "Draw the stacked network, with shapes and costs.", "--network"),
    overwrite=OVERWRITE,
)
def render(genotype: GenotypeArgument, file: Picture = None, **flags: Any) -> object:
    """Draw a genotype, or write a page for exploring it. --channels shows the channel counts."""
    if file and flags.setdefault("out", file) != file:
        raise UserError("name the file once, with or without --out.")
    path = acatool.render(open_argument(genotype, flags), **flags)
    show(f"Wrote {path}")
    return {"path": path}


def _side(value: object) -> object:
    if isinstance(value, tuple):
        return ", ".join(map(str, value))
    return edge_text(value) if isinstance(value, Edge) else value


def _show_changes(found: "CostedDifference", *titles: str) -> None:
    if not found.changes:
        return
    rows = [(c.cell, c.state, c.kind, _side(c.before), _side(c.after)) for c in found.changes]
    show_table(("cell", ">state", "change", *titles), rows)
    show()
    if found.parameters:
        show(f"With {make_shape(found.shape)}:")
        show(f"  parameters     {found.parameters}\n  multiply-adds  {found.macs}")


@taking(
    SHAPE,
    PICK,
    out=flag(Path, "Save the result in this .json.", "--out", "-o"),
    overwrite=OVERWRITE,
)
def edit(genotype: GenotypeArgument, edits: Edits, **flags: Any) -> object:
    """Replace, add or remove edges, or change their strengths, and show what that costs."""
    edited = acatool.edit(open_argument(genotype, flags), *edits, **flags)
    _show_changes(edited, "before", "after")
    if not edited.changes:
        show("Nothing has changed.")
    show(f"Wrote {edited.path}" if edited.path else "Nothing was saved. -o FILE does that.")
    return edited


@taking(
    SHAPE,
    out=flag(Path, "Draw the changes: SVG, PNG, PDF, DOT or TikZ.", "--out", "-o"),
    pick=flag(list[str], "Once for the first genotype, again for the second."),
    ops=PICK["ops"],
    overwrite=OVERWRITE,
)
def diff(
    first: GenotypeArgument, second: GenotypeArgument, out: Path | None = None, **flags: Any
) -> object:
    """Show what changed between two genotypes and their costs, and whether they are one graph."""
    picks, ops = dict(enumerate(flags.pop("pick", ()))), flags.pop("ops", None)
    overwrite = flags.pop("overwrite", False)
    if len(picks) > 2:
        raise UserError("give --pick at most twice: once for each genotype.")
    old = open_source(first, pick=picks.get(0), ops=ops)
    new = open_source(second, pick=picks.get(1), ops=ops)
    found = acatool.diff(old, new, **flags)
    _show_changes(found, "first", "second")
    if found.isomorphic:
        show("Identical." if found.identical else "The same graph, up to renumbering the nodes.")
    else:
        edits = "" if found.edit_distance is None else f" Edit distance: {found.edit_distance}."
        show(f"Different graphs.{edits}")
        if found.same_where_used:
            show("They are one function, since they differ only in edges that reach no output.")
    if out:
        from acatool.draw.cells import changes_graph
        from acatool.draw.dot import write_picture

        write_picture(changes_graph(old.genotype, new.genotype, (first, second)), out, overwrite)
        show(f"Wrote {out}")
    return found


@taking(
    SHAPE,
    published=flag(bool, "Add the published cells that come with acatool.", "--published"),
    out=flag(Path, "Also write the table into this .csv or .tex.", "--out", "-o"),
    ops=PICK["ops"],
    overwrite=OVERWRITE,
)
def compare(genotypes: Genotypes = None, **flags: Any) -> object:
    """Lay genotypes, runs or a study's cells side by side, with their costs at one shape."""
    from acatool.jobs.inspector import comparison_table

    ops = flags.pop("ops", None)
    sources = [each for name in genotypes or () for each in open_all(name, ops=ops)]
    compared = acatool.compare(*sources, **flags)
    table = comparison_table(compared)
    show_table(table.headers, table.rows)
    show("\n".join(["", *table.notes]))
    if "out" in flags:
        show(f"Wrote {flags['out']}")
    return compared


PANEL, COMMANDS = "Genotypes", (inspect, render, edit, diff, compare)
