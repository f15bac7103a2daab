"""The genotype: a normal and a reduction cell, and how their channels are allocated."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from acatool.errors import UserError, brief, within
from acatool.genotype.edits import EdgeName, Edit, parse_edit

INPUTS = 2  # states 0 and 1; `nodes[k]` is state k + INPUTS
MAX_NODES = 64
MAX_EDGES_PER_NODE = 64
MAX_NAME_LENGTH = 200
KINDS = ("normal", "reduce")  # of cell
NB201 = "nb201"  # NAS-Bench-201's space, and its layout
BY_STRENGTH = ("adaptive", "direct")  # the allocations that read the edges' strengths


@dataclass(frozen=True)
class Edge:
    """An operation applied to the state `source`, with the strength that a search gave it."""

    op: str
    source: int
    strength: float | None = None

    def __post_init__(self) -> None:
        op, strength = self.op, self.strength
        if not (isinstance(op, str) and 0 < len(op) <= MAX_NAME_LENGTH and op.isprintable()):
            raise UserError(
                f"an operation is 1 to {MAX_NAME_LENGTH} printable characters, not {brief(op)}."
            )
        if type(self.source) is not int or self.source < 0:
            raise UserError(f"a source is a state's number, 0 or more, not {brief(self.source)}.")
        if strength is None:
            return
        is_number = isinstance(strength, int | float) and not isinstance(strength, bool)
        if not (is_number and 0 < strength <= 1):
            raise UserError(f"a strength is a softmax of α, in (0, 1], not {brief(strength)}.")
        object.__setattr__(self, "strength", float(strength))


Node = tuple[Edge, ...]


@dataclass(frozen=True)
class Cell:
    """`nodes[k]` lists the edges summed into state k + 2; the output joins the `concat` states."""

    nodes: tuple[Node, ...]
    concat: tuple[int, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "nodes", tuple(map(tuple, self.nodes)))
        object.__setattr__(self, "concat", tuple(self.concat))
        if not 0 < len(self.nodes) <= MAX_NODES:
            raise UserError(f"a cell has 1 to {MAX_NODES} nodes, not {len(self.nodes):,}.")
        for state, node in enumerate(self.nodes, INPUTS):
            if not 0 < len(node) <= MAX_EDGES_PER_NODE:
                raise UserError(
                    f"state {state} has {len(node):,} edges; a node has 1 to {MAX_EDGES_PER_NODE}."
                )
        for state, edge in self.edges():
            if edge.source >= state:
                raise UserError(
                    f"state {state} has an edge from state {edge.source}, which is not earlier. "
                    f"Its sources are 0 to {state - 1}."
                )
        for state in self.concat:
            if type(state) is not int or state not in self.states:
                raise UserError(
                    f"concat names state {brief(state)}, which is not a node of this cell. "
                    f"Its nodes are states {INPUTS} to {self.states[-1]}."
                )
        if not self.concat or len(set(self.concat)) < len(self.concat):
            raise UserError("concat must name at least one state, and each only once.")

    @property
    def states(self) -> range:
        """Return the numbers of the nodes."""
        return range(INPUTS, INPUTS + len(self.nodes))

    def edges(self) -> Iterator[tuple[int, Edge]]:
        """Yield every edge, after the state that it feeds."""
        for state, node in enumerate(self.nodes, INPUTS):
            for edge in node:
                yield state, edge

    @property
    def reads_older(self) -> bool:
        """Tell whether an edge reads the cell before the last."""
        return any(edge.source == 0 for _, edge in self.edges())

    @property
    def depth(self) -> int:
        """Count the edges on the longest path to the output, the last arrow included."""
        longest = [0] * INPUTS
        for node in self.nodes:
            longest.append(1 + max(longest[edge.source] for edge in node))
        return 1 + max(longest[state] for state in self.concat)

    @property
    def width(self) -> float:
        """Count the nodes that read the cell's inputs, each by the share of its edges that do."""
        return sum(sum(edge.source < INPUTS for edge in node) / len(node) for node in self.nodes)

    @property
    def used_states(self) -> set[int]:
        """Return the states from which a path leads to the output. `none` is no path."""
        used = set(self.concat)
        for state, edge in reversed(list(self.edges())):
            if state in used and edge.op != "none":
                used.add(edge.source)
        return used

    def share_of(self, *ops: str) -> float:
        """Return the share of the edges that hold one of these operations."""
        chosen = [edge.op in ops for _, edge in self.edges()]
        return sum(chosen) / len(chosen)


def nodes_of(edges: Iterable[tuple[int, Edge]]) -> list[Node]:
    """Group edges into nodes by the state that each feeds. This undoes `Cell.edges`."""
    by_state = defaultdict(list)
    for state, edge in edges:
        by_state[state].append(edge)
    states = sorted(by_state)
    if states != list(range(INPUTS, INPUTS + len(states))):
        raise UserError(f"its nodes must be states 2, 3 and so on, not {brief(states)}.")
    return [tuple(by_state[state]) for state in states]


def joining_all(nodes: Iterable[Node]) -> Cell:
    """Make a cell whose output joins every node, as DARTS's do."""
    listed = tuple(nodes)
    return Cell(listed, tuple(range(INPUTS, INPUTS + len(listed))))


@dataclass(frozen=True)
class Genotype:
    """An architecture.

    `allocation` is `adaptive`, `direct`, `none` or `fixed:N`. Left as `auto`, it becomes `adaptive`
    if every edge has a strength and `none` otherwise. `provenance` is free-form. `shape` is the
    network that the cells were chosen in, if they were. `origin` is the folder that it was read
    from, which knows the images that chose it; it is not saved. `==` ignores these three.
    """

    normal: Cell
    reduce: Cell
    allocation: str = "auto"
    provenance: Any = field(default_factory=dict, compare=False)
    shape: Mapping[str, Any] = field(default_factory=dict, compare=False)
    origin: Path | None = field(default=None, compare=False, repr=False)
    # Notebooks call this for a diagram. Drawing is a higher layer, so the public API sets it.
    _repr_svg_: ClassVar[Callable[["Genotype"], str]]

    def __post_init__(self) -> None:
        allocation = str(self.allocation).lower().replace(" ", "")
        if allocation == "auto":
            allocation = "adaptive" if self.has_strengths else "none"
        if not re.fullmatch(r"adaptive|direct|none|fixed:[1-9][0-9]{0,5}", allocation):
            raise UserError(
                f"unknown allocation {brief(self.allocation)}. "
                "Use adaptive, direct, none, or fixed:N with N skip channels on each edge."
            )
        if allocation in BY_STRENGTH and not self.has_strengths:
            raise UserError(
                f"{allocation} allocation needs a strength on every edge. "
                "Add them, or use the allocation none or fixed:N."
            )
        object.__setattr__(self, "allocation", allocation)

    @property
    def cells(self) -> dict[str, Cell]:
        """Return both cells by their kind."""
        return {"normal": self.normal, "reduce": self.reduce}

    @property
    def is_nb201(self) -> bool:
        """Tell whether its layout is NAS-Bench-201's: one cell, whose one input is state 1."""
        return str(self.shape.get("layout")).lower() == NB201

    @property
    def used_cells(self) -> dict[str, Cell]:
        """Return the cells that its layout stacks, by their kind."""
        return {"normal": self.normal} if self.is_nb201 else self.cells

    @property
    def operations(self) -> set[str]:
        """Return the names of the operations in either cell."""
        return {edge.op for cell in self.cells.values() for _, edge in cell.edges()}

    @property
    def has_strengths(self) -> bool:
        """Tell whether every edge has a strength."""
        return all(e.strength is not None for cell in self.cells.values() for _, e in cell.edges())

    def named_edges(self) -> dict[EdgeName, Edge]:
        """Return the edges of the cells that its layout stacks, in their order, by name."""
        named = {}
        for kind, cell in self.used_cells.items():
            for state, node in zip(cell.states, cell.nodes, strict=True):
                sources = [edge.source for edge in node]
                for place, edge in enumerate(node):
                    has_twin = sources.count(edge.source) > 1
                    twin = sources[: place + 1].count(edge.source) if has_twin else None
                    named[EdgeName(kind, state, edge.source, twin)] = edge
        return named

    def edit(self, *edits: str) -> "Genotype":
        """Return the genotype with some edges changed, each named as `cell:state:source`.

        `normal:3:0=skip_connect` replaces the operation of that edge, or adds the edge.
        `normal:3:0=none` removes it, and `normal:3:0=@0.4` changes its strength.
        """
        edges = self.named_edges()
        try:
            for text in edits:
                with within(brief(text)):
                    self._apply(parse_edit(text), edges)
            cells = {kind: _rebuilt(kind, cell, edges) for kind, cell in self.used_cells.items()}
        except UserError as error:
            listed = ", ".join(f"{name}={edge.op}" for name, edge in self.named_edges().items())
            raise UserError(f"{error} The edges are: {listed}.") from None
        before = self.provenance if isinstance(self.provenance, Mapping) else {}
        provenance = {**before, "edits": [*before.get("edits", ()), *edits]}
        normal = cells["normal"]
        return replace(
            self, normal=normal, reduce=cells.get("reduce", normal), provenance=provenance
        )

    def _apply(self, edit: Edit, edges: dict[EdgeName, Edge]) -> None:
        """Make one change among the named edges."""
        name, old = edit.edge, edges.get(edit.edge)
        if name.kind not in self.used_cells or name.state not in self.cells[name.kind].states:
            raise UserError("there is no such node.")
        if name._replace(twin=1) in edges and old is None and name.twin is None:
            raise UserError(f"the node has several such edges. Name one, as in {name}:1.")
        if old is None and (edit.op in (None, "none") or name.twin or self.is_nb201):
            raise UserError("there is no such edge.")
        if edit.op == "none" and not self.is_nb201:  # whose cells keep all six edges
            del edges[name]
            return
        kept = {"op": old.op, "strength": old.strength} if old else {}
        given = {"op": edit.op, "strength": edit.strength}
        parts: dict[str, Any] = kept | {key: new for key, new in given.items() if new is not None}
        edges[name] = Edge(source=name.source, **parts)
        if self.allocation in BY_STRENGTH and edges[name].strength is None:
            raise UserError(f"its allocation needs a strength, as in {name}={edit.op}@0.3.")


def _rebuilt(kind: str, cell: Cell, edges: Mapping[EdgeName, Edge]) -> Cell:
    """Make a cell anew, from those of the named edges that are of its kind."""
    nodes: dict[int, list[Edge]] = {state: [] for state in cell.states}
    for name, edge in edges.items():
        if name.kind == kind:
            nodes[name.state].append(edge)
    with within(f"the edited {kind} cell"):
        return Cell(tuple(map(tuple, nodes.values())), cell.concat)


def of_nb201(nodes: Iterable[Node], allocation: str = "none") -> Genotype:
    """Make a genotype in NAS-Bench-201's layout from the nodes of its one cell."""
    listed = tuple(nodes)
    cell = Cell(listed, (INPUTS + len(listed) - 1,))
    return Genotype(cell, cell, allocation, shape={"layout": NB201})
