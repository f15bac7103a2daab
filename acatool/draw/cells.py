"""Diagrams of cells: those of one genotype, and the changes between two."""

from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from itertools import chain, cycle
from typing import Any

from acatool.draw.dot import PALE, escaped, legend, new_graph, picture, rows, small
from acatool.errors import UserError
from acatool.genotype.difference import kinds_of, pair_edges, paired_nodes
from acatool.genotype.model import INPUTS, Cell, Edge, Genotype, Node
from acatool.genotype.spaces import OPERATIONS
from acatool.plan.operations import allocate, fixed_refill, shares
from acatool.plan.shape import Shape

MAX_DRAWN_EDGES = 128  # in a cell; past this, layout takes minutes and shows a thicket
TITLES = {"normal": "Normal cell", "reduce": "Reduction cell"}
REFILL, BAR_POINTS, CONCAT = "refilled skip", 72, "#80868b"

# Okabe and Ito's colour-blind-safe palette, and Paul Tol's where that runs out.
COLOURS = {
    "sep_conv_3x3": "#0072b2",
    "sep_conv_5x5": "#56b4e9",
    "dil_conv_3x3": "#d55e00",
    "dil_conv_5x5": "#e69f00",
    "max_pool_3x3": "#009e73",
    "avg_pool_3x3": "#cc79a7",
    "skip_connect": "#444444",
    "sep_conv_7x7": "#332288",
    "conv_7x1_1x7": "#882255",
    "conv_3x3": "#aa4499",
    "conv_1x1": "#44aa99",
    "conv_3x1_1x3": "#cc6677",
    "inverted_bottleneck": "#8c6d31",
    "noise": "#999933",
    "none": "#808080",
}
SPARE_COLOURS = ("#ee3377", "#117733", "#7b5cd6", "#661100", "#6699cc", "#b2b200")
REMOVED, ADDED = "#d55e00", "#0072b2"
MAX_OVERLAID = 6  # edges that only one of two cells has; with more, one drawing is a thicket


def colours_for(used: Set[str]) -> dict[str, str]:
    """Give each operation its colour. A user's get the spare ones, in order of registration."""
    known = {op: colour for op, colour in COLOURS.items() if op in used}
    others = dict.fromkeys(op for op in (*OPERATIONS, *sorted(used)) if op not in COLOURS)
    spares = zip(others, cycle(SPARE_COLOURS), strict=False)
    return known | {op: colour for op, colour in spares if op in used}


def title_of(kind: str, genotype: Genotype) -> str:
    """Return what a diagram calls a kind of cell."""
    return "NAS-Bench-201 cell" if genotype.is_nb201 else TITLES[kind]


@contextmanager
def _cluster(graph: Any, kind: str, genotype: Genotype, note: str, name: str) -> Iterator[Any]:
    """Open a titled cluster with a cell's states in it, as `name_0` and so on, and `name_out`."""
    cell = genotype.cells[kind]
    if sum(map(len, cell.nodes)) > MAX_DRAWN_EDGES:
        raise UserError(f"the limit for a drawing is {MAX_DRAWN_EDGES} edges in a cell.")
    title = f"<<b>{title_of(kind, genotype)}</b>{note}>"
    look = {"label": title, "labeljust": "l", "fontsize": "14", "peripheries": "0"}
    with graph.subgraph(name=f"cluster_{name}", graph_attr=look) as cluster:
        with cluster.subgraph(graph_attr={"rank": "same"}) as inputs:
            for state in range(int(genotype.is_nb201), INPUTS):
                cell_name = f"cell k−{INPUTS - state}"  # no subscript, which some fonts set too low
                label = rows(cell_name, small(f"state {genotype.shown(state)}"))
                inputs.node(f"{name}_{state}", label, fillcolor="#eef1f5")
            if not genotype.is_nb201:
                inputs.edge(f"{name}_1", f"{name}_0", style="invis")  # keeps the older one on top
        circle = {"shape": "circle", "width": "0.42", "fixedsize": "true"}
        for state in cell.states:
            cluster.node(f"{name}_{state}", str(genotype.shown(state)), fillcolor="white", **circle)
        output = rows("cell k", small("concat" if len(cell.concat) > 1 else "output"))
        cluster.node(f"{name}_out", output, fillcolor="#eef1f5")
        yield cluster


def _labelled_edge(
    graph: Any, ends: tuple[str, str], label: str, border: str, upright: bool = False, **line: str
) -> None:
    """Draw an edge with its label as a box on the line, since dot routes edges through labels."""
    box = f"{ends[0]}_to_{ends[1]}_{len(graph.body)}"  # parallel edges each get their own
    look = {"fontsize": "11", "margin": "0.06,0.03", "height": "0.25"}
    graph.node(box, label, color=border, fillcolor="white", **look)
    graph.edge(ends[0], box, arrowhead="none", headport="n" if upright else "w", **line)
    graph.edge(box, ends[1], tailport="s" if upright else "e", **line)


@dataclass(frozen=True)
class _Split:
    """How an edge's channels divide between its operation and the refilled skip."""

    share: Fraction | None  # the operation's; unknown for fixed:N until there is a width
    text: str


def _splits(node: Node, allocation: str, width: int | None, align: int) -> list[_Split]:
    def split(share: Fraction, given: str, rest: str) -> _Split:
        return _Split(share, given if share == 1 else f"{given} + skip {rest}")

    if width is not None:
        widths = allocate(node, allocation, width, align)
        return [split(Fraction(n, width), f"{n} ch", f"{width - n} ch") for n in widths]
    if refill := fixed_refill(allocation):
        return [_Split(None, f"skip {refill} ch")] * len(node)
    exact = shares(node, allocation)
    percents = [min(max(round(100 * share), 1), 99) if share < 1 else 100 for share in exact]
    return [split(s, f"{n}%", f"{100 - n}%") for s, n in zip(exact, percents, strict=True)]


def _bar(share: Fraction, colour: str) -> str:
    given = min(max(round(BAR_POINTS * share), 2), BAR_POINTS - 2) if share < 1 else BAR_POINTS
    parts = "".join(
        f'<td bgcolor="{fill}" width="{points}" height="5" fixedsize="true"></td>'
        for fill, points in ((colour, given), (PALE, BAR_POINTS - given))
        if points
    )
    size = f'width="{BAR_POINTS}" height="5" fixedsize="true"'
    return f'<table border="0" cellspacing="0" cellpadding="0" {size}><tr>{parts}</tr></table>'


def _line(split: _Split, colour: str) -> str:
    """Colour a line as the operation for its share of the length, and the rest as the refill."""
    if split.share is None:
        return f"{colour}:invis:{PALE}"
    return f"{PALE};{float(1 - split.share):.3f}:{colour}" if split.share != 1 else colour


def _label(edge: Edge, split: _Split | None, colour: str, strengths: bool) -> str:
    name = escaped(edge.op)
    lines = [f"{name}  <b>{edge.strength:.3g}</b>" if strengths and edge.strength else name]
    if split:
        if split.share:
            lines.append(_bar(split.share, colour))
        lines.append(small(split.text))
    return rows(*lines)


def cells_graph(
    genotype: Genotype,
    kinds: Iterable[str] = tuple(TITLES),
    *,
    strengths: bool = False,
    shape: Shape | None = None,
    upright: bool = False,
) -> Any:
    """Draw a genotype's cells, each at its first width in any `shape`. `upright` runs downwards."""
    cells = {kind: genotype.cells[kind] for kind in kinds if kind in genotype.used_cells}
    if not cells:
        raise UserError("in the nb201 layout the reductions are fixed, so there is no such cell.")
    edges = [edge for cell in cells.values() for _, edge in cell.edges()]
    colours = colours_for({edge.op for edge in edges})
    strongest = max(edge.strength or 0 for edge in edges)
    shows_split = shape is not None or (strengths and genotype.allocation != "none")
    graph = new_graph(nodesep="0.22", ranksep="0.42", fontsize="11")
    if upright:
        graph.attr(rankdir="TB", ranksep="0.25")
    for kind, cell in reversed(cells.items()):  # left to right, dot stacks clusters bottom up
        width, align = (shape.first_widths[kind], shape.align) if shape else (None, 1)
        by_node = (_splits(node, genotype.allocation, width, align) for node in cell.nodes)
        splits = list(chain(*by_node))
        if any(split.share != 1 for split in splits):
            colours[REFILL] = PALE
        note = f", {width} channels" if width else ""
        with _cluster(graph, kind, genotype, note, kind) as cluster:
            for (state, edge), split in zip(cell.edges(), splits, strict=True):
                colour = colours[edge.op]
                ends = f"{kind}_{edge.source}", f"{kind}_{state}"
                label = _label(edge, split if shows_split else None, colour, strengths)
                weight = 1 + 2 * edge.strength / strongest if edge.strength else 1.6
                line = {"color": _line(split, colour), "penwidth": f"{weight:.2f}"}
                _labelled_edge(cluster, ends, label, colour, upright, **line)
            for state in cell.concat:
                cluster.edge(f"{kind}_{state}", f"{kind}_out", style="dashed", color=CONCAT)
    graph.attr(label=legend(colours, columns=3 if upright else 5))
    return graph


def cells_svg(genotype: Genotype) -> str:
    """Draw both cells with their strengths, as a notebook shows a genotype."""
    return picture(cells_graph(genotype, strengths=True), "svg").decode()


def _arrow(cluster: Any, name: str, state: int, edge: Edge, colour: str, *lines: str) -> None:
    width = "1.2" if colour == PALE else "2.2"
    ends = f"{name}_{edge.source}", f"{name}_{state}"
    _labelled_edge(cluster, ends, rows(*lines), colour, color=colour, penwidth=width)


def _overlaid_node(cluster: Any, name: str, state: int, old: Node, new: Node) -> None:
    arrow = partial(_arrow, cluster, name, state)
    for kind, before, after in pair_edges(old, new):
        if after and kind == "same":
            arrow(after, PALE, escaped(after.op))
        elif before and after and kind == "strength":
            both = (f"{e.strength:.3g}" if e.strength else "no strength" for e in (before, after))
            arrow(after, PALE, escaped(after.op), small(" → ".join(both)))
        else:
            for edge, ink, sign in ((before, REMOVED, "−"), (after, ADDED, "+")):
                if edge:
                    arrow(edge, ink, f'<font color="{ink}">{sign} {escaped(edge.op)}</font>')


def _overlaid(graph: Any, kind: str, first: Genotype, second: Genotype) -> None:
    old, new = first.cells[kind], second.cells[kind]
    larger = first if len(old.nodes) >= len(new.nodes) else second
    if first.is_nb201 != second.is_nb201:  # then both inputs are needed
        larger = replace(larger, shape={})
    with _cluster(graph, kind, larger, "", kind) as cluster:
        for state, nodes in paired_nodes(old, new):
            _overlaid_node(cluster, kind, state, *nodes)
        for state in sorted({*old.concat, *new.concat}):
            colour = CONCAT
            if state not in old.concat:
                colour = ADDED
            elif state not in new.concat:
                colour = REMOVED
            cluster.edge(f"{kind}_{state}", f"{kind}_out", style="dashed", color=colour)


def _alone(graph: Any, kind: str, genotype: Genotype, other: Cell, title: str, colour: str) -> None:
    """Draw one cell, with the edges that the other cell lacks in colour."""
    cell = genotype.cells[kind]
    name, shared = f"{kind}_{colour[1:]}", _wiring(cell) & _wiring(other)
    with _cluster(graph, kind, genotype, f" of {escaped(title)}", name) as cluster:
        for state, edge in cell.edges():
            ink = PALE if (state, edge.source, edge.op) in shared else colour
            _arrow(cluster, name, state, edge, ink, escaped(edge.op))
        for state in cell.concat:
            ink = CONCAT if state in other.concat else colour
            cluster.edge(f"{name}_{state}", f"{name}_out", style="dashed", color=ink)


def _wiring(cell: Cell) -> set[tuple[int, int, str]]:
    return {(state, edge.source, edge.op) for state, edge in cell.edges()}


def changes_graph(first: Genotype, second: Genotype, titles: tuple[str, str]) -> Any:
    """Draw two genotypes over each other, or apart where their cells differ much."""
    of_first, of_second = titles
    if of_first == of_second:
        of_first, of_second = f"{of_first} (first)", f"{of_second} (second)"
    key = legend({f"only in {of_first}": REMOVED, f"only in {of_second}": ADDED, "in both": PALE})
    graph = new_graph(nodesep="0.22", ranksep="0.42", fontsize="11", label=key)
    for kind in reversed(kinds_of(first, second)):  # left to right, dot stacks clusters bottom up
        old, new = first.cells[kind], second.cells[kind]
        if len(_wiring(old) ^ _wiring(new)) <= MAX_OVERLAID:
            _overlaid(graph, kind, first, second)
        else:
            _alone(graph, kind, second, old, of_second, ADDED)
            _alone(graph, kind, first, new, of_first, REMOVED)
    return graph
