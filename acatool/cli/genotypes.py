"""The commands that list, convert, fit, count and sample genotypes."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import acatool
from acatool.cli.flags import PICK, GenotypeArgument, flag, flags_of, open_argument, taking
from acatool.cli.output import show, show_genotype, show_table
from acatool.config.budget import BudgetOptions
from acatool.config.options import SPACE_HELP
from acatool.console import warn
from acatool.errors import UserError, require_whole
from acatool.files import write_atomically
from acatool.genotype.formats import to_json
from acatool.genotype.model import NB201
from acatool.genotype.sources import open_all, open_source, require_replaceable, shipped
from acatool.genotype.spaces import NSA_NODES, NSA_STAGES, names_nb201
from acatool.plan.shape import ShapeOptions, make_shape

if TYPE_CHECKING:
    from acatool.genotype.diversity import Diversity, Population

MAX_MATRIX_SHOWN, MAX_TOPOLOGIES_SHOWN = 16, 10
OUT_FILE = flag(Path, "By default standard output.", "--out", "-o")
OVERWRITE = flag(bool, "Replace even a trained model, or a file of your own.", "--overwrite")
Genotypes = Annotated[
    list[str] | None, typer.Argument(help="Genotypes, files with many, or studies.")
]


@taking()
def list_() -> object:
    """List the genotypes that come with acatool."""
    entries = []
    for name, path in shipped().items():
        genotype = acatool.load(path)
        found = acatool.inspect(genotype)
        origin = {key: genotype.provenance[key] for key in ("source", "note")}
        entries.append({"name": name, "parameters": found.parameters, "macs": found.macs, **origin})
    headers = ("name", ">parameters", ">multiply-adds", "source", "note")
    show_table(headers, (entry.values() for entry in entries))
    show(f"\nSizes are for {make_shape()}, unless a genotype has a shape of its own.")
    return entries


@taking(
    PICK,
    out=OUT_FILE,
    overwrite=OVERWRITE,
    to=flag(str, "json, darts, nni or nb201. By default darts for .py and .txt."),
)
def convert(genotype: GenotypeArgument, out: Path | None = None, **flags: Any) -> object:
    """Write a genotype in another form, and say what that form loses."""
    opened = open_argument(genotype, flags)
    as_text = NB201 if opened.genotype.is_nb201 else "darts"
    form = flags.get("to", as_text if out and out.suffix.lower() in (".py", ".txt") else "json")
    converted = acatool.convert(opened, form)
    if out:
        if out.exists() and Path(genotype).exists() and out.samefile(genotype):
            raise UserError(f"{out} is the file being read. Give -o another name.")
        require_replaceable(out, flags.get("overwrite", False))
        write_atomically(out, converted.text)
    print(f"Wrote {out}\n" if out else converted.text, end="")
    if converted.losses:
        warn(f"the {form} form loses {'; '.join(converted.losses)}.")
    return {"path": out, "format": form.lower(), **vars(converted)}


@taking(flags_of(BudgetOptions), flags_of(ShapeOptions, "channels"), PICK)
def fit(genotype: GenotypeArgument, **flags: Any) -> object:
    """Find the most channels that keep a network within a budget."""
    fitted = acatool.fit(open_argument(genotype, flags), **flags)
    show(f"{make_shape(fitted.shape)}")
    show(f"{fitted.parameters:,} parameters, {fitted.macs:,} multiply-adds")
    if fitted.latency_ms is not None:
        show(f"Its ONNX file: {fitted.latency_ms:.3g} ms an image, {fitted.file_bytes:,} bytes")
    return fitted


def _show_space(counts: "Diversity") -> None:
    ways, ratios = counts.allocations, counts.ratio_to_darts
    classes, reductions = counts.cells_up_to_isomorphism, counts.reduce_cells_up_to_isomorphism
    rows = [
        ("cells", counts.cells, "two sources for each node, and an operation on each"),
        ("up to isomorphism", classes, "cells that differ only by numbering count once"),
        ("architectures", counts.architectures, "a normal and a reduction cell"),
        ("allocations: lower bound", ways.lower_bound, "a weaker edge takes 1 to C channels"),
        ("allocations: one width", ways.one_width, "either edge may be the weaker"),
        ("allocations: network", ways.network, "as the last stage, at 4C, tells them apart"),
    ]
    if reductions != classes:
        rows.insert(2, ("reduction cells", reductions, "likewise"))
    title = f"Space {counts.space}, {counts.nodes} nodes, C = {counts.channels} channels"
    show(title, style="bold")
    for name, count, meaning in rows:
        show(f"  {name:<25}{count:,}  ({meaning})")
    show(
        f"Against DARTS's space: {ratios['architectures']:.3g} times the architectures; with "
        f"allocation {ratios['lower_bound']:.3g}, {ratios['one_width']:.3g} or "
        f"{ratios['network']:.3g} times."
    )
    show(f"NSA's wirings, for comparison: {counts.nsa_wirings:,} (--space nsa)")


def _count_wirings(nodes: int) -> object:
    from acatool.genotype.diversity import count_wirings
    from acatool.genotype.wiring import MAX_NODES

    require_whole("nodes", nodes, 1, MAX_NODES)
    count = count_wirings(nodes)
    skips = count.bit_length() - 1
    show(f"NSA's space, {NSA_STAGES} stages of {nodes} nodes", style="bold")
    show(f"  architectures  {count:,}  (each of {skips} skips is there or is not)")
    return {"space": "nsa", "nodes": nodes, "skips": skips, "architectures": count}


def _show_population(found: "Population") -> None:
    show(
        f"\nGenotypes: {found.genotypes:,}; distinct: {found.distinct:,}; "
        f"up to renumbering: {found.distinct_up_to_isomorphism:,}",
        style="bold",
    )
    if found.distances is None:
        show("There are too many, or their cells are too large, for pairwise edit distances.")
    elif len(found.distances) > 1:
        largest = max(map(max, found.distances))
        show(f"Edit distance between those: mean {found.mean_distance:.2f}, largest {largest}")
        if len(found.distances) <= MAX_MATRIX_SHOWN:
            numbers = [f"#{number}" for number in found.representatives]
            names = (found.names[number - 1] for number in found.representatives)
            rows = zip(numbers, names, *found.distances, strict=True)  # the matrix is symmetric
            show_table(("", "genotype", *(f">{number}" for number in numbers)), rows)
    for kind, counts in found.operations.items():
        show()
        shares = ((op, n, f"{n / sum(counts.values()):.0%}") for op, n in counts.items())
        show_table((f"{kind} operation", ">edges", ">share"), shares)
        topologies = found.topologies[kind]
        show(f"\n{kind} topologies: {len(topologies):,}")
        wirings = []
        for each in topologies[:MAX_TOPOLOGIES_SHOWN]:
            sources = "  ".join("+".join(map(str, node)) for node in each.sources)
            wirings.append((sources, each.depth, f"{each.width:.3g}", each.count))
        show_table(("each node's sources", ">depth", ">width", ">cells"), wirings)


@taking(
    PICK,
    space=flag(str, f"{SPACE_HELP} Or nsa, for NSA's wirings."),
    nodes=flag(int, "The nodes in a cell: by default 4, and 8 for nsa."),
    channels=flag(int, "The width of the first cells. By default 36."),
)
def diversity(genotypes: Genotypes = None, space: str = "", **flags: Any) -> object:
    """Count a space exactly, and measure the variety among given genotypes."""
    if space.strip().lower() == "nsa" and not genotypes:
        return _count_wirings(flags.get("nodes", NSA_NODES))
    pick, ops, population = flags.pop("pick", None), flags.pop("ops", None), []
    for name in genotypes or ():
        population += [open_source(name, pick=pick, ops=ops)] if pick else open_all(name, ops=ops)
    space = space or (
        NB201 if population and all(each.genotype.is_nb201 for each in population) else "s6"
    )
    counts = acatool.diversity(*population, space=space, **flags)
    if names_nb201(space):
        show("NAS-Bench-201's space: one of five operations on each of six edges", style="bold")
        show(f"  cells              {counts.cells:,}")
        show(f"  up to isomorphism  {counts.cells_up_to_isomorphism:,}  (none is no edge)")
    else:
        _show_space(counts)
    if counts.population:
        _show_population(counts.population)
    return counts


@taking(
    space=flag(str, f"{SPACE_HELP} By default s6."),
    seed=flag(int, "The same seed gives the same genotype. By default 0."),
    nodes=flag(int, "The nodes in a cell. By default 4."),
    allocation=flag(str, "By default adaptive if the space has no skip, else none."),
    chain=flag(bool, "Cells as a search within a budget makes them.", "--chain"),
    out=OUT_FILE,
    overwrite=OVERWRITE,
)
def sample(out: Path | None = None, overwrite: bool = False, **flags: Any) -> object:
    """Draw a random genotype: the baseline that a search has to beat."""
    genotype = acatool.sample(**flags)
    if out:
        acatool.save(genotype, out, overwrite=overwrite)
        show_genotype(genotype)
    print(f"Wrote {out}\n" if out else to_json(genotype), end="")
    return genotype


PANEL, COMMANDS = "Genotypes", (list_, convert, fit, diversity, sample)
