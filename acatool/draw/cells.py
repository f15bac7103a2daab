"""The diagram of a genotype's cells."""

from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from itertools import cycle
from typing import Any

from acatool.draw.dot import PALE, escaped, legend, new_graph, picture, rows, small
from acatool.errors import UserError
from acatool.genotype.model import INPUTS, Cell, Edge, Genotype, Node
from acatool.genotype.spaces import OPERATIONS
from acatool.plan.allocation import allocate, fixed_refill, shares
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


def colours_of(cells: Iterable[Cell]) -> dict[str, str]:
    return colours_for({edge.op for cell in cells for _, edge in cell.edges()})


def colours_for(used: Set[str]) -> dict[str, str]:
    """A user's operations get the spare colours, in the order of their registration."""
    known = {op: colour for op, colour in COLOURS.items() if op in used}
    others = dict.fromkeys(op for op in (*OPERATIONS, *sorted(used)) if op not in COLOURS)
    spares = zip(others, cycle(SPARE_COLOURS), strict=False)
    return known | {op: colour for op, colour in spares if op in used}


def title_of(kind: str, genotype: Genotype) -> str:
    return "NAS-Bench-201 cell" if genotype.is_nb201 else TITLES[kind]


@contextmanager
def cell_frame(
    graph: Any, kind: str, genotype: Genotype, note: str = "", name: str = ""
) -> Iterator[Any]:
    """A titled cluster with the cell's states in it, as `name_0` and so on, and `name_out`.

    The name is by default the kind.
    """
    title, name = f"<<b>{title_of(kind, genotype)}</b>{note}>", name or kind
    look = {"label": title, "labeljust": "l", "fontsize": "14", "peripheries": "0"}
    with graph.subgraph(name=f"cluster_{name}", graph_attr=look) as cluster:
        _draw_states(cluster, name, genotype.cells[kind], genotype)
        yield cluster


def _draw_states(graph: Any, kind: str, cell: Cell, genotype: Genotype) -> None:
    if sum(map(len, cell.nodes)) > MAX_DRAWN_EDGES:
        raise UserError(f"the limit for a drawing is {MAX_DRAWN_EDGES} edges in a cell.")
    with graph.subgraph(graph_attr={"rank": "same"}) as inputs:
        for state in range(int(genotype.is_nb201), INPUTS):
            name = f"cell k−{INPUTS - state}"  # no subscript, which some fonts set too low
            label = rows(name, small(f"state {genotype.shown(state)}"))
            inputs.node(f"{kind}_{state}", label, fillcolor="#eef1f5")
        if not genotype.is_nb201:
            inputs.edge(f"{kind}_1", f"{kind}_0", style="invis")  # keeps the older one on top
    for state in cell.states:
        shape = {"shape": "circle", "width": "0.42", "fixedsize": "true"}
        graph.node(f"{kind}_{state}", str(genotype.shown(state)), fillcolor="white", **shape)
    output = rows("cell k", small("concat" if len(cell.concat) > 1 else "output"))
    graph.node(f"{kind}_out", output, fillcolor="#eef1f5")


def labelled_edge(
    graph: Any, ends: tuple[str, str], label: str, frame: str, upright: bool = False, **line: str
) -> None:
    """The label is a box on the line, since dot routes crossing edges through edge labels."""
    box = f"{ends[0]}_to_{ends[1]}_{len(graph.body)}"  # parallel edges each get their own
    look = {"fontsize": "11", "margin": "0.06,0.03", "height": "0.25"}
    graph.node(box, label, color=frame, fillcolor="white", **look)
    graph.edge(ends[0], box, arrowhead="none", headport="n" if upright else "w", **line)
    graph.edge(box, ends[1], tailport="s" if upright else "e", **line)


@dataclass(frozen=True)
class Split:
    """How an edge's channels divide between its operation and the refilled skip."""

    share: Fraction | None  # the operation's; unknown for fixed:N until there is a width
    text: str

    @property
    def refills(self) -> bool:
        return self.share != 1


def _splits(node: Node, allocation: str, width: int | None, align: int) -> list[Split]:
    def split(share: Fraction, given: str, rest: str) -> Split:
        return Split(share, given if share == 1 else f"{given} + skip {rest}")

    if width is not None:
        widths = allocate(node, allocation, width, align)
        return [split(Fraction(n, width), f"{n} ch", f"{width - n} ch") for n in widths]
    if refill := fixed_refill(allocation):
        return [Split(None, f"skip {refill} ch")] * len(node)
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


def _line(split: Split, colour: str) -> str:
    """Along its length the line is the operation's for its share, and the refill's for the rest."""
    if split.share is None:
        return f"{colour}:invis:{PALE}"
    return f"{PALE};{float(1 - split.share):.3f}:{colour}" if split.refills else colour


def _label(edge: Edge, split: Split | None, colour: str, strengths: bool) -> str:
    name = escaped(edge.op)
    lines = [f"{name}  <b>{edge.strength:.3g}</b>" if strengths and edge.strength else name]
    if split:
        lines += [_bar(split.share, colour)] if split.share else []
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
    """With a `shape`, each cell is shown at its first width in it. An `upright` one runs down."""
    cells = {kind: genotype.cells[kind] for kind in kinds if kind in genotype.used_cells}
    if not cells:
        raise UserError("in the nb201 layout the reductions are fixed, so there is no such cell.")
    colours, refilled = colours_of(cells.values()), False
    strongest = max(e.strength or 0 for cell in cells.values() for _, e in cell.edges())
    shows_split = shape is not None or (strengths and genotype.allocation != "none")
    graph = new_graph(nodesep="0.22", ranksep="0.42", fontsize="11")
    if upright:
        graph.attr(rankdir="TB", ranksep="0.25")
    for kind, cell in reversed(cells.items()):  # left to right, dot stacks clusters bottom up
        width, align = (shape.first_widths[kind], shape.align) if shape else (None, 1)
        with cell_frame(graph, kind, genotype, f", {width} channels" if width else "") as cluster:
            for state, node in enumerate(cell.nodes, INPUTS):
                splits = _splits(node, genotype.allocation, width, align)
                for edge, split in zip(node, splits, strict=True):
                    colour, refilled = colours[edge.op], refilled or split.refills
                    weight = 1 + 2 * edge.strength / strongest if edge.strength else 1.6
                    labelled_edge(
                        cluster,
                        (f"{kind}_{edge.source}", f"{kind}_{state}"),
                        _label(edge, split if shows_split else None, colour, strengths),
                        colour,
                        upright=upright,
                        color=_line(split, colour),
                        penwidth=f"{weight:.2f}",
                    )
            for state in cell.concat:
                cluster.edge(f"{kind}_{state}", f"{kind}_out", style="dashed", color=CONCAT)
    graph.attr(
        label=legend(colours | ({REFILL: PALE} if refilled else {}), columns=3 if upright else 5)
    )
    return graph


def cells_svg(genotype: Genotype) -> str:
    return picture(cells_graph(genotype, strengths=True), "svg").decode()
