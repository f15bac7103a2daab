"""The commands that set genotypes beside each other and beside their space."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import acatool
from acatool.cli.flags import PICK, AsJson, GenotypeArgument, Nodes, only, taking
from acatool.cli.genotypes import OutFile
from acatool.cli.output import edge_text, print_json, show, show_genotype, show_table
from acatool.config.options import SPACE_HELP
from acatool.errors import UserError, require_whole
from acatool.genotype.model import NB201, Edge, Genotype
from acatool.genotype.native import to_json
from acatool.genotype.sources import load_all
from acatool.genotype.spaces import NSA_NODES, NSA_STAGES, names_nb201

if TYPE_CHECKING:
    from acatool.genotype.diversity import Diversity, Population

MAX_MATRIX_SHOWN, MAX_TOPOLOGIES_SHOWN = 16, 10


def _side(value: object, genotype: Genotype) -> object:
    if isinstance(value, tuple):
        return ", ".join(map(str, value))
    return edge_text(value, genotype) if isinstance(value, Edge) else value


@taking(only(PICK, "ops"))
def diff(
    first: GenotypeArgument,
    second: GenotypeArgument,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="Draw the changes: SVG, PNG, PDF or DOT.")
    ] = None,
    pick: Annotated[
        list[str] | None, typer.Option(help="Once for the first genotype, again for the second.")
    ] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Show what changed between two genotypes, and whether they are the same graph."""
    picks = dict(enumerate(pick or ()))
    if len(picks) > 2:
        raise UserError("give --pick at most twice: once for each genotype.")
    old = acatool.load(first, pick=picks.get(0), **options)
    new = acatool.load(second, pick=picks.get(1), **options)
    found = acatool.diff(old, new)
    if out:
        from acatool.draw.cells import changes_graph
        from acatool.draw.dot import write_picture

        write_picture(changes_graph(old, new, (first, second)), out)
    if as_json:
        print_json(found)
        return
    if found.changes:
        rows = []
        for change in found.changes:
            state = None if change.state is None else old.shown(change.state)
            before, after = _side(change.before, old), _side(change.after, old)
            rows.append((change.cell, state, change.kind, before, after))
        show_table(("cell", ">state", "change", "first", "second"), rows)
        show()
    if found.isomorphic:
        show("Identical." if found.identical else "The same graph, up to renumbering the nodes.")
    else:
        edits = "" if found.edit_distance is None else f" Edit distance: {found.edit_distance}."
        show(f"Different graphs.{edits}")
    if out:
        show(f"Wrote {out}")


def _show_space(counts: "Diversity") -> None:
    ways, ratios = counts.allocations, counts.ratio_to_darts
    classes, reductions = counts.cells_up_to_isomorphism, counts.reduce_cells_up_to_isomorphism
    rows = [
        ("cells", counts.cells, "two sources for each node, and an operation on each"),
        ("up to isomorphism", classes, "cells that differ only by numbering count once"),
        ("architectures", counts.architectures, "a normal and a reduction cell"),
        (
            "allocations: lower bound",
            ways.lower_bound,
            "a node's weaker edge takes 1 to C channels",
        ),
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


def _show_nb201(counts: "Diversity") -> None:
    show("NAS-Bench-201's space: one of five operations on each of six edges", style="bold")
    show(f"  cells              {counts.cells:,}")
    show(f"  up to isomorphism  {counts.cells_up_to_isomorphism:,}  (none is no edge)")


def _show_wirings(nodes: int, as_json: bool) -> None:
    from acatool.genotype.diversity import count_wirings
    from acatool.genotype.wiring import MAX_NODES

    require_whole("nodes", nodes, 1, MAX_NODES)
    count = count_wirings(nodes)
    skips = count.bit_length() - 1
    if as_json:
        print_json({"space": "nsa", "nodes": nodes, "skips": skips, "architectures": count})
    else:
        show(f"NSA's space, {NSA_STAGES} stages of {nodes} nodes", style="bold")
        show(f"  architectures  {count:,}  (each of {skips} skips is there or is not)")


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
            rows = ((number, *row) for number, row in zip(numbers, found.distances, strict=True))
            show_table(("", *(f">{number}" for number in numbers)), rows)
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


@taking(PICK)
def diversity(
    genotypes: Annotated[
        list[str] | None, typer.Argument(help="Genotypes, or files with many, to compare.")
    ] = None,
    space: Annotated[
        str | None, typer.Option(help=f"{SPACE_HELP} Or nsa, for NSA's wirings.")
    ] = None,
    nodes: Annotated[
        int | None, typer.Option(help="The nodes in a cell: by default 4, and 8 for nsa.")
    ] = None,
    channels: Annotated[int, typer.Option(help="The width of the first cells.")] = 36,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Count a space exactly, and measure the variety among given genotypes."""
    if space and space.strip().lower() == "nsa" and not genotypes:
        _show_wirings(NSA_NODES if nodes is None else nodes, as_json)
        return
    nodes = 4 if nodes is None else nodes
    population = []
    for name in genotypes or ():
        if options["pick"] is None:
            population += load_all(name, ops=options["ops"])
        else:
            population.append(acatool.load(name, **options))
    space = space or (NB201 if population and all(g.is_nb201 for g in population) else "s6")
    counts = acatool.diversity(*population, space=space, nodes=nodes, channels=channels)
    if as_json:
        print_json(counts)
        return
    show_counts = _show_nb201 if names_nb201(space) else _show_space
    show_counts(counts)
    if counts.population:
        _show_population(counts.population)


def sample(
    space: Annotated[str, typer.Option(help=SPACE_HELP)] = "s6",
    seed: Annotated[int, typer.Option(help="The same seed gives the same genotype.")] = 0,
    nodes: Nodes = 4,
    allocation: Annotated[
        str | None, typer.Option(help="By default adaptive if the space has no skip, else none.")
    ] = None,
    chain: Annotated[
        bool, typer.Option("--chain", help="Cells as a search within a budget makes them.")
    ] = False,
    out: OutFile = None,
    as_json: AsJson = False,
) -> None:
    """Draw a random genotype: the baseline that a search has to beat."""
    genotype = acatool.sample(space, seed=seed, nodes=nodes, allocation=allocation, chain=chain)
    if out:
        acatool.save(genotype, out)
    if as_json or not out:
        print(to_json(genotype), end="")
    else:
        show_genotype(genotype)
        show(f"Wrote {out}")


PANEL = "Compare genotypes"
COMMANDS = {"diff": diff, "diversity": diversity, "sample": sample}
