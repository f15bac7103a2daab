"""The commands that work on one genotype without running it."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import acatool
from acatool.cli.flags import (
    BUDGET,
    PICK,
    SHAPE,
    AsJson,
    GenotypeArgument,
    only,
    open_argument,
    taking,
)
from acatool.cli.output import print_json, show, show_table
from acatool.console import warn
from acatool.errors import UserError
from acatool.files import write_atomically
from acatool.genotype.model import NB201
from acatool.genotype.sources import shipped
from acatool.genotype.stored import require_expendable
from acatool.plan.shape import make_shape

if TYPE_CHECKING:
    from acatool.plan.inspection import InspectedCell, Inspection, StageCost

OutFile = Annotated[Path | None, typer.Option("--out", "-o", help="By default standard output.")]


def _show_cell(kind: str, cell: "InspectedCell", shown: Callable[[int], int]) -> None:
    show(
        f"\n{kind} cell: depth {cell.depth}, width {cell.width:.3g}, "
        f"{cell.parameter_free_share:.0%} of edges parameter-free, "
        f"output joins states {', '.join(str(shown(state)) for state in cell.concat)}",
        style="bold",
    )
    rows = []
    for edge in cell.edges:
        strength = f"{edge.strength:.4g}" if edge.strength else None
        splits = map("{} + {}".format, edge.op_channels, edge.skip_channels)
        rows.append((shown(edge.state), shown(edge.source), edge.op, strength, *splits))
    widths = (f">op + skip of {width}" for width in cell.channels)
    show_table((">state", ">from", "operation", ">strength", *widths), rows)


def _show_costs(found: "Inspection", activation_bytes: int) -> None:
    def figures(cost: "Inspection | StageCost", memory: int) -> tuple[object, ...]:
        return cost.parameters, cost.macs, f"{memory / 1e6:,.2f} MB"

    rows: list[tuple[object, ...]] = []
    for stage in found.stages:
        place = stage.kind, stage.cells or None, stage.channels, stage.output
        rows.append(place + figures(stage, stage.activation_bytes))
    rows.append(("total", None, None, None, *figures(found, activation_bytes)))
    costs = (">parameters", ">multiply-adds", ">activations")
    show()
    show_table(("stage", ">cells", ">width", "output", *costs), rows)
    show(
        f"\nFor one image, in float32. The auxiliary head, used only in training, "
        f"adds {found.auxiliary_parameters:,} parameters."
    )


@taking(SHAPE, PICK)
def inspect(genotype: GenotypeArgument, as_json: AsJson = False, **options: Any) -> None:
    """Show a genotype's edges, their allocated widths, and the network's exact cost."""
    opened = open_argument(genotype, options)
    found = acatool.inspect(opened, **options)
    if as_json:
        print_json(found)
    else:
        show(f"{make_shape(found.shape)}, allocation {found.allocation}")
        for kind, cell in found.cells.items():
            _show_cell(kind, cell, replace(opened.genotype, shape=found.shape).shown)
        if found.activation_bytes is not None:
            _show_costs(found, found.activation_bytes)
        if found.benchmark:
            show(f"\n{found.benchmark}")
    for warning in found.warnings:
        warn(warning)


@taking(SHAPE, PICK)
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


@taking(PICK)
def convert(
    genotype: GenotypeArgument,
    out: OutFile = None,
    to: Annotated[
        str | None,
        typer.Option(help="json, darts, nni or nb201. By default darts for .py and .txt."),
    ] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Write a genotype in another form, and say what that form loses."""
    opened = open_argument(genotype, options)
    as_text = NB201 if opened.genotype.is_nb201 else "darts"
    form = to or (as_text if out and out.suffix.lower() in (".py", ".txt") else "json")
    converted = acatool.convert(opened, form)
    if out:
        if out.exists() and Path(genotype).exists() and out.samefile(genotype):
            raise UserError(f"{out} is the file being read. Give -o another name.")
        require_expendable(out)
        write_atomically(out, converted.text)
    if as_json:
        print_json({"path": out, "format": form.lower(), **vars(converted)})
    else:
        print(f"Wrote {out}\n" if out else converted.text, end="")
    if converted.losses:
        warn(f"the {form} form loses {'; '.join(converted.losses)}.")


@taking(BUDGET, only(SHAPE, *(name for name in SHAPE if name != "channels")), PICK)
def fit(genotype: GenotypeArgument, as_json: AsJson = False, **options: Any) -> None:
    """Find the most channels that keep a network within a budget."""
    fitted = acatool.fit(open_argument(genotype, options), **options)
    if as_json:
        print_json(fitted)
        return
    show(f"{make_shape(fitted.shape)}")
    show(f"{fitted.parameters:,} parameters, {fitted.macs:,} multiply-adds")
    if fitted.latency_ms is not None:
        show(f"Its ONNX file: {fitted.latency_ms:.3g} ms an image, {fitted.file_bytes:,} bytes")


def list_shipped(as_json: AsJson = False) -> None:
    """List the genotypes that come with acatool."""
    entries = []
    for name, path in shipped().items():
        genotype = acatool.load(path)
        found = acatool.inspect(genotype)
        origin = {key: genotype.provenance[key] for key in ("source", "note")}
        entries.append({"name": name, "parameters": found.parameters, "macs": found.macs, **origin})
    if as_json:
        print_json(entries)
    else:
        headers = ("name", ">parameters", ">multiply-adds", "source", "note")
        show_table(headers, (entry.values() for entry in entries))
        show(f"\nSizes are for {make_shape()}, unless a genotype has a shape of its own.")


PANEL = "Genotypes"
COMMANDS = {
    "list": list_shipped,
    "inspect": inspect,
    "render": render,
    "convert": convert,
    "fit": fit,
}
