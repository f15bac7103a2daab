"""Diagrams of a genotype: its cells, its stacked network, and its differences from another."""

from collections.abc import Container, Iterable, Iterator, Mapping, Set
from fractions import Fraction
from itertools import cycle, pairwise
from typing import Any, NamedTuple

from acatool.draw import dot
from acatool.draw.dot import MUTED, PALE, escaped, rows, small
from acatool.draw.scales import Scale, short_number
from acatool.errors import UserError
from acatool.genotype.difference import kinds_of
from acatool.genotype.model import INPUTS, Genotype
from acatool.genotype.spaces import OPERATIONS
from acatool.plan.inspection import stages
from acatool.plan.network import Plan, allocate, fixed_refill, shares
from acatool.plan.shape import Shape

MAX_DRAWN_EDGES = 128  # in a cell; past this, layout takes minutes and shows a thicket
TITLES = {"normal": "Normal cell", "reduce": "Reduction cell"}
VIEWS = {"both": list(TITLES), "normal": ["normal"], "reduce": ["reduce"], "reduction": ["reduce"]}
FILLS = {"stem": "#eef1f5", "normal": "#d6eaf8", "reduce": "#fbe3c0", "head": "#eef1f5"}
NAMES = TITLES | {"stem": "Stem", "head": "Classifier"}
NB201_NAMES = NAMES | {"normal": "Cell", "reduce": "Residual reduction"}
COST = "{0.parameters:,} parameters, {0.macs:,} multiply-adds"
BLANK_BOX = 'width="102" height="35"'  # in points. With its margins it is as large as a button.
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


class _Arrow(NamedTuple):
    """The look of one edge."""

    label: str
    border: str
    line: str  # a colour, or Graphviz's list of colours
    width: float


def colours_for(used: Set[str]) -> dict[str, str]:
    """Give each operation its colour. A user's get the spare ones, in order of registration."""
    known = {op: colour for op, colour in COLOURS.items() if op in used}
    others = dict.fromkeys(op for op in (*OPERATIONS, *sorted(used)) if op not in COLOURS)
    spares = zip(others, cycle(SPARE_COLOURS), strict=False)
    return known | {op: colour for op, colour in spares if op in used}


def title_of(kind: str, genotype: Genotype) -> str:
    """Return what a diagram calls a kind of cell."""
    return "NAS-Bench-201 cell" if genotype.is_nb201 else TITLES[kind]


def edge_box(cell: str, number: int) -> str:
    """Return the name of the DOT node that labels one of a cell's edges."""
    return f"{cell}_edge_{number}"


def _add_cell(
    graph: Any,
    name: str,
    genotype: Genotype,
    kind: str,
    note: str,
    arrows: Iterable[_Arrow],
    concat: Mapping[int, str],
) -> None:
    """Draw a cell as a titled cluster. `concat` has the colour of each arrow into the output."""
    cell = genotype.cells[kind]
    if sum(map(len, cell.nodes)) > MAX_DRAWN_EDGES:
        raise UserError(f"the limit for a drawing is {MAX_DRAWN_EDGES} edges in a cell.")
    is_upright = graph.graph_attr["rankdir"] == "TB"
    head, tail = ("n", "s") if is_upright else ("w", "e")
    title = f"<<b>{title_of(kind, genotype)}</b>{note}>"
    look = {"label": title, "labeljust": "l", "fontsize": "14", "peripheries": "0"}
    with graph.subgraph(name=f"cluster_{name}", graph_attr=look) as cluster:
        with cluster.subgraph(graph_attr={"rank": "same"}) as inputs:
            for state in range(int(genotype.is_nb201), INPUTS):
                cell_name = f"cell k−{INPUTS - state}"  # no subscript, which some fonts set too low
                label = rows(cell_name, small(f"state {state}"))
                inputs.node(f"{name}_{state}", label, fillcolor="#eef1f5")
            if not genotype.is_nb201:
                inputs.edge(f"{name}_1", f"{name}_0", style="invis")  # keeps the older one on top
        circle = {"shape": "circle", "width": "0.42", "fixedsize": "true"}
        for state in cell.states:
            cluster.node(f"{name}_{state}", str(state), fillcolor="white", **circle)
        output = rows("cell k", small("concat" if len(cell.concat) > 1 else "output"))
        cluster.node(f"{name}_out", output, fillcolor="#eef1f5")
        # A label is a box on its line, since dot routes edges through ordinary labels.
        box_look = {"fontsize": "11", "margin": "0.06,0.03", "height": "0.25", "fillcolor": "white"}
        for number, ((state, edge), arrow) in enumerate(zip(cell.edges(), arrows, strict=True)):
            box = edge_box(name, number)
            line = {"color": arrow.line, "penwidth": f"{arrow.width:.2f}"}
            cluster.node(box, arrow.label, color=arrow.border, **box_look)
            cluster.edge(f"{name}_{edge.source}", box, arrowhead="none", headport=head, **line)
            cluster.edge(box, f"{name}_{state}", tailport=tail, **line)
            if is_upright and state > INPUTS:  # one node's edges to a row, so that a phone holds it
                cluster.edge(f"{name}_{state - 1}", box, style="invis")
        for state, colour in concat.items():
            cluster.edge(f"{name}_{state}", f"{name}_out", style="dashed", color=colour)


def _splits(
    genotype: Genotype, kind: str, shape: Shape | None
) -> Iterator[tuple[Fraction | None, str]]:
    """Yield each operation's share of its edge's channels, and that split in words.

    The share under fixed:N is unknown without a shape.
    """
    refill = fixed_refill(genotype.allocation)
    for node in genotype.cells[kind].nodes:
        if shape:
            width = shape.first_widths[kind]
            for given in allocate(node, genotype.allocation, width, shape.align):
                rest = f" + skip {width - given} ch" if given < width else ""
                yield Fraction(given, width), f"{given} ch{rest}"
        elif refill:
            yield from [(None, f"skip {refill} ch")] * len(node)
        else:
            for share in shares(node, genotype.allocation):
                given = min(max(round(100 * share), 1), 99)
                yield share, f"{given}% + skip {100 - given}%" if share < 1 else "100%"


def _bar(share: Fraction, colour: str) -> str:
    given = min(max(round(BAR_POINTS * share), 2), BAR_POINTS - 2) if share < 1 else BAR_POINTS
    parts = "".join(
        f'<td bgcolor="{fill}" width="{points}" height="5" fixedsize="true"></td>'
        for fill, points in ((colour, given), (PALE, BAR_POINTS - given))
        if points
    )
    size = f'width="{BAR_POINTS}" height="5" fixedsize="true"'
    return f'<table border="0" cellspacing="0" cellpadding="0" {size}><tr>{parts}</tr></table>'


def _line(share: Fraction | None, colour: str) -> str:
    """Colour a line as the operation for its share of the length, and the rest as the refill."""
    if share is None:
        return f"{colour}:invis:{PALE}"
    return f"{PALE};{float(1 - share):.3f}:{colour}" if share != 1 else colour


def cells_graph(
    genotype: Genotype,
    kinds: Container[str] = tuple(TITLES),
    *,
    strengths: bool = False,
    shape: Shape | None = None,
    upright: bool = False,
    scale: Scale | None = None,
) -> Any:
    """Draw a genotype's cells, each at its first width in any `shape`. `upright` runs downwards.

    An edge's colour is that of its operation, unless a `scale` gives it one.
    """
    cells = {kind: cell for kind, cell in genotype.used_cells.items() if kind in kinds}
    if not cells:
        raise UserError("in the nb201 layout the reductions are fixed, so there is no such cell.")
    edges = [edge for cell in cells.values() for _, edge in cell.edges()]
    colours = colours_for({edge.op for edge in edges})
    strongest = max(edge.strength or 0 for edge in edges)
    shows_split = shape is not None or (strengths and genotype.allocation != "none")
    direction, gap = ("TB", "0.25") if upright else ("LR", "0.42")
    graph = dot.new_graph(direction, ranksep=gap)
    for kind, cell in reversed(cells.items()):  # left to right, dot stacks clusters bottom up
        arrows, splits = [], _splits(genotype, kind, shape)
        named = (pair for pair in genotype.named_edges().items() if pair[0].kind == kind)
        for (name, edge), (share, split) in zip(named, splits, strict=True):
            colour = scale.colour_of(name) if scale else colours[edge.op]
            label = [escaped(edge.op)]
            if scale:
                label[0] += f"  <b>{short_number(scale.values[name])}</b>"
            elif strengths and edge.strength:
                label[0] += f"  <b>{edge.strength:.3g}</b>"
            if shows_split:
                label += [_bar(share, colour), small(split)] if share else [small(split)]
            if share != 1:
                colours[REFILL] = PALE
            line = _line(share, colour)
            width = 1 + 2 * edge.strength / strongest if edge.strength else 1.6
            if scale:
                line, width = colour, scale.thickness_of(name)
            arrows.append(_Arrow(rows(*label), colour, line, width))
        note = f", {shape.first_widths[kind]} channels" if shape else ""
        _add_cell(graph, kind, genotype, kind, note, arrows, dict.fromkeys(cell.concat, CONCAT))
    if scale:
        graph.attr(label=dot.legend(scale.key(), 5, f"Colour and thickness: {scale.title}"))
    else:
        graph.attr(label=dot.legend(colours, columns=2 if upright else 5))
    return graph


def blank_cell_graph(genotype: Genotype, kind: str, scale: Scale | None) -> Any:
    """Draw one cell downwards with an empty box for each edge, for a page to fill."""
    colours, arrows = colours_for(genotype.operations), []
    blank = f'<<table border="0"><tr><td {BLANK_BOX} fixedsize="true"></td></tr></table>>'
    for name, edge in genotype.named_edges().items():
        if name.kind == kind:
            line = scale.colour_of(name) if scale else colours[edge.op]
            arrows.append(_Arrow(blank, "white", line, scale.thickness_of(name) if scale else 1.6))
    graph = dot.new_graph("TB", ranksep="0.2", nodesep="0.12")
    concat = dict.fromkeys(genotype.cells[kind].concat, CONCAT)
    _add_cell(graph, kind, genotype, kind, "", arrows, concat)
    return graph


def cells_svg(genotype: Genotype) -> str:
    """Draw both cells with their strengths, as a notebook shows a genotype."""
    return dot.picture(cells_graph(genotype, strengths=True), "svg").decode()


def changes_graph(first: Genotype, second: Genotype, titles: tuple[str, str]) -> Any:
    """Draw two genotypes' cells, each with the edges that the other lacks in colour."""
    if titles[0] == titles[1]:
        titles = f"{titles[0]} (first)", f"{titles[1]} (second)"
    key = {f"only in {titles[0]}": REMOVED, f"only in {titles[1]}": ADDED, "in both": PALE}
    graph = dot.new_graph("LR", ranksep="0.42", label=dot.legend(key))
    sides = (second, first, titles[1], ADDED), (first, second, titles[0], REMOVED)
    for kind in reversed(kinds_of(first, second)):  # left to right, dot stacks clusters bottom up
        for genotype, other, title, colour in sides:
            cell, twin = genotype.cells[kind], other.cells[kind]
            shared = {(state, edge.source, edge.op) for state, edge in twin.edges()}
            arrows = []
            for state, edge in cell.edges():
                ink = PALE if (state, edge.source, edge.op) in shared else colour
                arrows.append(_Arrow(rows(escaped(edge.op)), ink, ink, 1.2 if ink == PALE else 2.2))
            concat = {state: CONCAT if state in twin.concat else colour for state in cell.concat}
            name, note = f"{kind}_{colour[1:]}", f" of {escaped(title)}"
            _add_cell(graph, name, genotype, kind, note, arrows, concat)
    return graph


def network_graph(plan: Plan) -> Any:
    """Draw the stacked network, with each stage's size and cost."""
    lines = [f"<b>{COST.format(plan.cost)}</b>", escaped(f"allocation {plan.genotype.allocation}")]
    if any(cell.reads_older for cell in plan.genotype.cells.values()):
        lines.append(small("A cell also reads the output of the cell before the last."))
    graph = dot.new_graph("TB", label=rows(*lines), fontsize="12", ranksep="0.22")
    titles = NB201_NAMES if plan.genotype.is_nb201 else NAMES
    parts = stages(plan)
    names = ["images", *(f"stage_{index}" for index in range(len(parts))), "logits"]
    for end in (names[0], names[-1]):
        graph.node(end, end, shape="plaintext", style="", height="0.2", fontsize="12")
    for name, stage in zip(names[1:-1], parts, strict=True):
        times = f" × {stage.cells}" if stage.cells > 1 else ""
        width = f", {stage.channels} channels" if stage.channels else ""
        label = rows(f"<b>{titles[stage.kind]}</b>{times}{width}", small(COST.format(stage)))
        graph.node(name, label, fillcolor=FILLS[stage.kind], width="3.8", fontsize="12")
    sizes = [plan.shape.input, *(stage.output for stage in parts[:-1]), (plan.shape.classes,)]
    for (tail, head), size in zip(pairwise(names), sizes, strict=True):
        graph.edge(tail, head, "  " + "×".join(map(str, size)), color=MUTED)
    return graph
