"""Other programs' cells: as lists of edges, as a key for each choice, or in a whole network.

Each dialect is a function that yields the cells of one kind from a parsed value. It takes its form
for granted: `Edge` and `Cell` check what it reads, and `read_cells` reports anything else.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from acatool.console import warn
from acatool.errors import UserError, brief, parsing, within
from acatool.genotype.model import INPUTS, KINDS, Cell, Edge, Genotype, Node, joining_all, nodes_of
from acatool.genotype.spaces import CONVOLUTIONS, NONE, POOLS, SKIP, spelled

NUMBERED_OPERATIONS = (*POOLS, SKIP, *CONVOLUTIONS)  # the order of NASLib and of NNI's examples
# As NNI's examples write them: maxpool, skipconnect, sepconv3x3 and so on.
SHORT_NAMES = {re.sub(r"(?<=pool)_3x3|_", "", op): op for op in NUMBERED_OPERATIONS}
OTHER_NAMES = {  # AutoDL's, Katib's and MMRazor's, without the kernel's size
    "dua_sepc": "sep_conv",
    "dil_sepc": "dil_conv",
    "separable_convolution": "sep_conv",
    "dilated_convolution": "dil_conv",
    "max_pooling": "max_pool",
    "avg_pooling": "avg_pool",
    "skip_connection": SKIP,
    "identity": SKIP,
    "zero": NONE,
}

Dialect = Callable[[Any, str], Iterator[Cell]]
Edges = Iterator[tuple[int, Edge]]  # each after the state that it feeds


def read_cells(dialect: Dialect, value: Any) -> Genotype:
    """Read both kinds of cell. Other programs allocate no channels, even with strengths."""
    cells = {}
    for kind in KINDS:
        with within(f"{kind} cell"), parsing():
            found = set(dialect(value, kind))
        if not found:
            raise UserError(f"it has no {kind} cell, and one without its partner is no genotype.")
        if len(found) > 1:
            raise UserError(f"its {kind} cells differ from each other. A genotype has one.")
        cells[kind] = found.pop()
    return Genotype(cells["normal"], cells["reduce"], "none")


def _edge(op: Any, source: Any, strength: Any = None) -> Edge:
    name = str(op).lower()
    stem = re.sub(r"_\d+x\d+$", "", name)
    if stem in OTHER_NAMES:
        op = name.replace(stem, OTHER_NAMES[stem])
    return Edge(spelled(op), source, strength)


def _numbered_operation(index: Any) -> str:
    if type(index) is not int or not 0 <= index < len(NUMBERED_OPERATIONS):
        last = len(NUMBERED_OPERATIONS) - 1
        raise UserError(f"operations are numbered 0 to {last}, not {brief(index)}.")
    return NUMBERED_OPERATIONS[index]


def _joined(nodes: Iterable[Node], concat: Any) -> Cell:
    return joining_all(nodes) if concat is None else Cell(tuple(nodes), concat)


def _from_triples(triples: list[Any]) -> Cell:
    """Read FairDARTS's (op, target, source). Edges from a node that has none are left out."""
    arriving = defaultdict(list)
    for op, target, source in triples:
        edge = _edge(op, source)
        if type(target) is not int or target < max(INPUTS, source + 1):
            raise UserError(f"{brief((op, target, source))} must lead to a later node.")
        arriving[target].append(edge)
    numbers, nodes = {state: state for state in range(INPUTS)}, []
    for target, edges in sorted(arriving.items()):
        node = tuple(Edge(e.op, numbers[e.source]) for e in edges if e.source in numbers)
        if node:
            numbers[target] = len(numbers)
            nodes.append(node)
    dropped = len(triples) - sum(map(len, nodes))
    if dropped:
        warn(f"edges that come from a missing node are left out, as in FairDARTS ({dropped}).")
    return joining_all(nodes)


def _is_triple(entry: Any) -> bool:
    return len(entry) == 3 and isinstance(entry[0], str) and type(entry[2]) is int


def _listed_cell(entries: Any, concat: Any = None) -> Cell:
    if all(map(_is_triple, entries)):
        if not all(first < second for _, first, second in entries):
            return _from_triples(entries)
        edges = ((target, _edge(op, source)) for op, source, target in entries)  # NAT and aw_nas
        return _joined(nodes_of(edges), concat)
    if isinstance(entries[0][0], str):
        if len(entries) % 2:
            raise UserError(f"a flat list has two edges for each node, not {len(entries)} in all.")
        entries = [entries[start : start + 2] for start in range(0, len(entries), 2)]
    return _joined((tuple(_edge(*entry) for entry in node) for node in entries), concat)


def listed(value: Any, kind: str) -> Iterator[Cell]:
    """Read the fields of a `Genotype(...)`, as DARTS and its forks write them."""
    fields = {key.lower(): item for key, item in value.items()}
    if "recurrent" in fields:
        raise UserError("this is a recurrent genotype, and acatool has only convolutional cells.")
    for key, entries in fields.items():
        if re.fullmatch(rf"{kind}(_\d+)?", key) and entries:  # aw_nas numbers its groups of cells
            yield _listed_cell(entries, fields.get(f"{key}_concat"))


def compact(value: Any, kind: str) -> Iterator[Cell]:
    """Read NASLib's compact form: for each cell, pairs of a source and an operation's number."""
    if len(value) != len(KINDS):
        raise UserError("NASLib's compact form is a normal cell and its partner, and no more.")
    pairs = value[KINDS.index(kind)]
    yield _listed_cell([(_numbered_operation(op), source) for source, op in pairs])


def _numbered(choices: Iterable[str], pattern: str) -> list[tuple[int, ...]]:
    """List, in order, the numbers that stand for the pattern's # in the keys that match it."""
    found = (re.fullmatch(pattern.replace("#", r"(\d{1,4})"), key) for key in choices)
    return sorted({tuple(map(int, match.groups())) for match in found if match})


def _only(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _marked(mask: list[Any]) -> list[int]:
    return [index for index, chosen in enumerate(mask) if chosen]


def _nni_hub(choices: dict[str, Any], kind: str) -> Edges:
    for state, place in _numbered(choices, f"{kind}/(?:op|input)_#_#"):
        op, source = (choices[f"{kind}/{key}_{state}_{place}"] for key in ("op", "input"))
        yield state, _edge(_only(op), _only(source))


def _switched(switch: list[Any]) -> list[int]:
    """Return the sources that a switch marks in a mask, or lists by number or by key."""
    is_mask = len(switch) > len(set(map(str, switch))) or isinstance(switch[0], bool)
    if is_mask and all(each in (0, 1) for each in switch):
        return _marked(switch)
    return [int(str(each).rpartition("_p")[2]) for each in switch]


def _nni_examples(choices: dict[str, Any], kind: str) -> Edges:
    for (state,) in _numbered(choices, rf"{kind}_n#_(?:switch|p\d+)"):
        for source in _switched(choices[f"{kind}_n{state}_switch"]):
            op = choices[f"{kind}_n{state}_p{source}"]
            op = _only(_marked(op) if isinstance(op, list) and len(op) > 1 else op)
            name = op if isinstance(op, str) else _numbered_operation(op)
            yield state, _edge(SHORT_NAMES.get(name.lower(), name), source)


def _bench_301(choices: dict[str, Any], kind: str) -> Edges:
    for (number,) in _numbered(choices, f"edge_{kind}_#"):
        source, state = number, INPUTS
        while source >= state:  # each state has a block of edges, one from every earlier state
            source, state = source - state, state + 1
        yield state, _edge(choices[f"edge_{kind}_{number}"], source)


def keyed(value: Any, kind: str) -> Iterator[Cell]:
    """Read a key for each choice, as NNI's hub, NNI's examples and NAS-Bench-301 write them."""
    choices = {key.lower().rpartition(":")[2]: choice for key, choice in value.items()}
    for read in (_nni_hub, _nni_examples, _bench_301):
        nodes = nodes_of(read(choices, kind))
        if nodes:
            yield joining_all(nodes)


def _dictionaries(document: Any) -> Iterator[dict[str, Any]]:
    """Yield each dictionary in a document just once, however often an alias names it."""
    waiting, visited = [document], set()
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict | list) and id(value) not in visited:
            visited.add(id(value))
            waiting += value.values() if isinstance(value, dict) else value
            if isinstance(value, dict):
                yield value


def archai(document: Any, kind: str) -> Iterator[Cell]:
    """Read Archai's description, which lists every cell of the network."""
    for cell in document["_cell_descs"]:
        if ("reduction" in cell["cell_type"]) == (kind == "reduce"):
            yield joining_all(
                tuple(_edge(e["op_desc"]["name"], int(*e["input_ids"])) for e in node["edges"])
                for node in cell["_nodes"]
            )


def mmrazor(document: Any, kind: str) -> Iterator[Cell]:
    """Read MMRazor's choices: those of NNI's examples, but a node's key has no `_switch`."""
    choices = {}
    for dictionary in _dictionaries(document):
        for key, value in dictionary.items():
            if isinstance(value, dict) and "chosen" in value:
                choices[re.sub(r"_n\d+$", r"\g<0>_switch", key)] = value["chosen"]
    return keyed(choices, kind)


def vega(document: Any, kind: str) -> Iterator[Cell]:
    """Read Vega's description, whose edges are (op, target, source)."""
    for cell in _dictionaries(document):
        if cell.get("type") == f"{kind.title()}Cell":
            edges = ((int(to), _edge(op, int(source))) for op, to, source in cell["genotype"])
            concat = list(map(int, cell["concat"])) if "concat" in cell else None
            yield _joined(nodes_of(edges), concat)
