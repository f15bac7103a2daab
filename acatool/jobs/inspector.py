"""Inspecting, drawing, editing and comparing genotypes. Only a measurement imports torch."""

from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path
from typing import Unpack, cast

from acatool.config.options import DataOptions
from acatool.console import warn
from acatool.draw import dot
from acatool.draw.cells import VIEWS, cells_graph, network_graph
from acatool.draw.scales import Scale
from acatool.draw.tables import Table, listed
from acatool.errors import UserError, choose
from acatool.files import (
    PathLike,
    for_spreadsheet,
    require_ours_or_new,
    write_atomically,
    write_signed,
)
from acatool.genotype.model import Genotype
from acatool.genotype.sources import Opened, Source, open_all, open_source, save, shipped
from acatool.genotype.spaces import OPERATIONS, unknown_operation
from acatool.option import declared
from acatool.plan import inspection
from acatool.plan.comparison import (
    Compared,
    ComparedGenotype,
    CostedDifference,
    compare_opened,
    diff,
)
from acatool.plan.inspection import Inspection
from acatool.plan.network import make_plan, resolve
from acatool.plan.shape import ShapeOptions, make_shape

# What `render --by` takes: an edge's attribute, and its title in the key.
FIGURES = {
    "strength": ("strength", "strength"),
    "macs": ("macs", "multiply-adds, over all cells"),
    "parameters": ("parameters", "parameters, over all cells"),
    "latency": ("latency_ms", "milliseconds, over all cells"),
    "importance": ("importance", "the rise of the loss without the edge"),
}
COLUMNS = {
    "genotype": "{name}",
    "allocation": "{allocation}",
    ">parameters": "{parameters:,}",
    ">multiply-adds": "{macs:,}",
    ">depth": "{depth}",
    ">width": "{width:.3g}",
    ">skips": "{skips}",
    ">distance": "{distance}",
    "published accuracy, %": "{published}",
    "source": "{published_source}",
}


class InspectOptions(ShapeOptions, DataOptions, total=False):
    """The shape of the network, and the data on which to measure importances."""


def _split(options: InspectOptions) -> tuple[ShapeOptions, DataOptions]:
    data = {name: value for name, value in options.items() if name in declared(DataOptions)}
    shape = {name: value for name, value in options.items() if name not in data}
    return cast(ShapeOptions, shape), cast(DataOptions, data)


def inspect(
    genotype: Source,
    *,
    measure: bool = False,
    importance: bool = False,
    device: str = "auto",
    **options: Unpack[InspectOptions],
) -> Inspection:
    """Work out the widths and the exact costs of a genotype's network, edge by edge.

    `measure` adds each edge's latency. `importance` needs a trained model, and adds what it loses
    without each edge, on the `data` or else on its run's.
    """
    opened, (shape, data) = open_source(genotype), _split(options)
    if data and not importance:
        raise UserError("--data is only for measuring importances. Add --importance.")
    found = inspection.inspect(opened, **shape)
    if importance:
        from acatool.jobs.measuring import with_importances

        found = with_importances(found, opened, shape, data, device)
    if measure:
        from acatool.jobs.measuring import with_latencies

        found = with_latencies(found, make_plan(*resolve(opened, shape)))
    return found


def _scale(by: str, genotype: Genotype, found: Inspection) -> Scale:
    attribute, title = choose("figure for --by", by, FIGURES)
    names = {str(name): name for name in genotype.named_edges()}
    values = {names[edge.name]: getattr(edge, attribute) for edge in found.edges()}
    unknown = [str(name) for name, value in values.items() if value is None]
    if unknown:
        raise UserError(f"the edge {unknown[0]} has no known {by}. Choose another --by.")
    if attribute == "importance" and found.importance:
        title += f", on {found.importance.split} images"
    return Scale(title, values)


def render(
    genotype: Source,
    out: PathLike = "cells.svg",
    *,
    strengths: bool = False,
    by: str | None = None,
    cell: str = "both",
    network: bool = False,
    overwrite: bool = False,
    **options: Unpack[InspectOptions],
) -> Path:
    """Draw the cells, or the stacked `network`. The suffix picks SVG, PNG, PDF, DOT, TikZ or HTML.

    Edges show their channel counts if `channels` is given, or if the genotype has a shape. Their
    colour and thickness follow `by`: strength, macs, parameters, latency or importance.
    """
    opened, (asked, _) = open_source(genotype), _split(options)
    resolved, shape = resolve(opened, asked)
    is_page = Path(out).suffix.lower() in (".html", ".htm")
    if network and (by or is_page):
        raise UserError("--network draws no edges. Leave it out for --by, or for an HTML page.")
    if not is_page:
        dot.format_of(out)
    if network:
        return dot.write_picture(network_graph(make_plan(resolved, shape)), out, overwrite)
    by = by.lower() if by else None
    scale = None
    if by or is_page:
        found = inspect(opened, measure=by == "latency", importance=by == "importance", **options)
        scale = _scale(by, resolved, found) if by else None
    if is_page:
        from acatool.reports.explorer import explorer_page

        page = explorer_page(Path(opened.name).name, resolved, shape, found, scale)
        return write_signed(out, page.html(), overwrite)
    for op in sorted(resolved.operations - set(OPERATIONS)):
        warn(f"{unknown_operation(op)} Without that it can be drawn, but not built.")
    if strengths and not resolved.has_strengths:
        warn("this genotype has edges without a strength, so none is shown on them.")
    has_widths = resolved.shape and not (resolved.is_nb201 and resolved.allocation == "none")
    counted = shape if asked.get("channels") or has_widths else None
    kinds = choose("cell", cell, VIEWS)
    graph = cells_graph(resolved, kinds, strengths=strengths, shape=counted, scale=scale)
    return dot.write_picture(graph, out, overwrite)


@dataclass(frozen=True)
class Edited(CostedDifference):
    """The result of `edit`: the new genotype, and how it differs from the old."""

    genotype: Genotype
    path: Path | None


def edit(
    genotype: Source,
    *edits: str,
    out: PathLike | None = None,
    overwrite: bool = False,
    **shape: Unpack[ShapeOptions],
) -> Edited:
    """Make `Genotype.edit`'s changes, tell what they do to the cost, and save the result in `out`.

    The genotype of a trained model keeps that model's shape.
    """
    opened = open_source(genotype)
    edited = opened.genotype.edit(*edits)
    for op in sorted(edited.operations - opened.genotype.operations - set(OPERATIONS)):
        raise unknown_operation(op)
    if "channels" in opened.shape:
        edited = replace(edited, shape=opened.shape)
    difference = diff(opened, replace(opened, genotype=edited), **shape)
    if out and Path(out).suffix.lower() != ".json":
        raise UserError(f"cannot save a genotype into {out}. End its name in .json.")
    path = save(edited, out, overwrite=overwrite) if out else None
    return Edited(**vars(difference), genotype=edited, path=path)


def _published(row: ComparedGenotype) -> str | None:
    if row.published_accuracy is None:
        return None
    spread = f" ± {row.published_deviation:.2f}" if row.published_deviation else ""
    return f"{row.published_accuracy:.2f}{spread} on {row.published_data}"


def comparison_table(compared: Compared) -> Table:
    """List the rows of a comparison, with notes that say what the columns hold."""
    records = [vars(row) | {"published": _published(row)} for row in compared.rows]
    columns = dict(COLUMNS)
    if all(row.allocation == "none" for row in compared.rows):
        del columns["allocation"]
    notes = [
        f"Costs are for {make_shape(compared.shape)}.",
        "Depth, width and skips are the normal cell's. A distance counts edits from the first row.",
    ]
    if any(row.published_accuracy for row in compared.rows):
        notes.append("Each published accuracy is for its paper's own shape and recipe.")
    return replace(listed("", records, columns), notes=notes)


def _write_comparison(compared: Compared, out: Path, overwrite: bool) -> None:
    if out.suffix.lower() == ".tex":
        write_signed(out, comparison_table(compared).latex(), overwrite)
        return
    if out.suffix.lower() != ".csv":
        raise UserError(f"cannot write a comparison into {out}. End its name in .csv or .tex.")
    header = [each.name for each in fields(ComparedGenotype)]
    if not overwrite:
        require_ours_or_new(out, header, "genotypes")
    write_atomically(out, for_spreadsheet(header, map(astuple, compared.rows)))


def compare(
    *genotypes: Source,
    published: bool = False,
    out: PathLike | None = None,
    overwrite: bool = False,
    **shape: Unpack[ShapeOptions],
) -> Compared:
    """Lay genotypes, runs or a study's cells side by side, with their costs at one shape.

    `published` adds the shipped cells, and uses the shape of their papers unless one is given.
    `out` names a CSV or LaTeX file for the table.
    """
    sources: list[Opened] = [each for source in genotypes for each in open_all(source)]
    if published:
        names = {each.name for each in sources}
        others = (replace(open_source(file), name=name) for name, file in shipped().items())
        sources += (each for each in others if each.name not in names)
        sources = [replace(each, shape={}) for each in sources]
    if not sources:
        raise UserError("name some genotypes, runs or studies, or give --published.")
    compared = compare_opened(sources, shape)
    if out:
        _write_comparison(compared, Path(out), overwrite)
    return compared
