"""Other programs' cells: as lists of edges, as a key for each choice, or in a whole network."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from acatool.console import warn
from acatool.errors import UserError, brief, within
from acatool.genotype.model import (
    INPUTS,
    MAX_NODES,
    Cell,
    Edge,
    Genotype,
    Node,
    joining_all,
    nodes_of,
)
from acatool.genotype.spaces import CONVOLUTIONS, NONE, OPERATIONS, POOLS, SKIP, links, spelled

NUMBERED_OPERATIONS = (*POOLS, SKIP, *CONVOLUTIONS)  # the order of NASLib and of NNI's examples
OTHER_NAMES = {  # the starts of AutoDL's, Katib's and MMRazor's
    "dua_sepc_": "sep_conv_",
    "dil_sepc_": "dil_conv_",
    "separable_convolution_": "sep_conv_",
    "dilated_convolution_": "dil_conv_",
    "max_pooling_": "max_pool_",
    "avg_pooling_": "avg_pool_",
    "skip_connection": SKIP,
    "identity": SKIP,
    "zero": NONE,
}


def _operation_name(op: Any) -> Any:
    for theirs, ours in OTHER_NAMES.items():
        if isinstance(op, str) and op.lower().startswith(theirs):
            renamed = ours + op.lower().removeprefix(theirs)
            if renamed in OPERATIONS or ours.endswith("_"):
                return renamed
    return spelled(op)


def _numbered_operation(index: Any) -> str:
    if type(index) is not int or not 0 <= index < len(NUMBERED_OPERATIONS):
        last = len(NUMBERED_OPERATIONS) - 1
        raise UserError(f"operations are numbered 0 to {last}, not {brief(index)}.")
    return NUMBERED_OPERATIONS[index]


def _paired(cells: Mapping[str, Any], read: Callable[[Any], Cell]) -> Genotype:
    """Read both kinds of cell. Other programs allocate no channels, even with strengths."""
    for kind, other in (("normal", "reduce"), ("reduce", "normal")):
        if not cells.get(kind):
            found = f"a {other} cell without its partner" if cells.get(other) else "no cell"
            raise UserError(f"this is {found}: a genotype needs a {kind} cell too.")
    with within("normal cell"):
        normal = read(cells["normal"])
    with within("reduction cell"):
        return Genotype(normal, read(cells["reduce"]), "none")


def _agreed(cells: Mapping[str, list[Any]], read: Callable[[Any], Cell]) -> Genotype:
    """Read the cells of a program that lists several of each kind."""

    def read_all(descriptions: list[Any]) -> Cell:
        first, *others = map(read, descriptions)
        if any(other != first for other in others):
            raise UserError("its cells of this kind differ from each other. A genotype has one.")
        return first

    return _paired(cells, read_all)


def _from_links(triples: Iterable[Sequence[Any]], concat: Any) -> Cell:
    edges = ((target, _edge([op, source])) for op, source, target in triples)
    return _joined(nodes_of(edges), concat)


def _joined(nodes: list[Node], concat: Any) -> Cell:
    if concat is None:
        return joining_all(nodes)
    if not isinstance(concat, list):
        raise UserError(f"concat is a list of states, not {brief(concat)}.")
    return Cell(tuple(nodes), tuple(concat))


def _is_edge(entry: Any) -> bool:
    return isinstance(entry, list) and len(entry) in (2, 3) and isinstance(entry[0], str)


def _edge(entry: Any) -> Edge:
    if not _is_edge(entry):
        raise UserError(f"an edge is (operation, source), not {brief(entry)}.")
    return Edge(_operation_name(entry[0]), *entry[1:])


def _from_triples(triples: list[Any]) -> Cell:
    """Read FairDARTS's (op, target, source). Edges from a node that has none are left out."""
    arriving = defaultdict(list)
    for op, target, source in triples:
        edge = _edge([op, source])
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


def _listed_cell(entries: Any, concat: Any) -> Cell:
    if not isinstance(entries, list) or not all(isinstance(entry, list) for entry in entries):
        raise UserError(f"a cell is a list of edges, not {brief(entries)}.")
    if all(_is_edge(entry) and type(entry[-1]) is int and len(entry) == 3 for entry in entries):
        if all(type(first) is int and first < second for _, first, second in entries):
            return _from_links(entries, concat)  # NAT's and aw_nas's order
        return _from_triples(entries)
    if _is_edge(entries[0]):
        if len(entries) % 2:
            raise UserError(f"a flat list has two edges for each node, not {len(entries)} in all.")
        entries = [entries[start : start + 2] for start in range(0, len(entries), 2)]
    return _joined([tuple(map(_edge, node)) for node in entries], concat)


def from_fields(value: Mapping[str, Any]) -> Genotype:
    """Read the fields of a `Genotype(...)`, as DARTS and its forks write them."""
    fields = {key.lower(): item for key, item in value.items()}
    if "recurrent" in fields:
        raise UserError("this is a recurrent genotype, and acatool has only convolutional cells.")
    # aw_nas numbers its groups of cells, as in normal_0 and reduce_1.
    keys = {
        kind: [key for key in fields if re.fullmatch(rf"{kind}(_\d+)?", key) and fields[key]]
        for kind in ("normal", "reduce")
    }
    return _agreed(keys, lambda key: _listed_cell(fields[key], fields.get(f"{key}_concat")))


def from_compact(value: list[Any]) -> Genotype:
    """Read NASLib's compact form: for each cell, pairs of a source and an operation's number."""

    def named(entry: Any) -> list[Any]:
        if not isinstance(entry, list) or len(entry) != 2:
            raise UserError(f"a NASLib edge is (source, operation's number), not {brief(entry)}.")
        return [_numbered_operation(entry[1]), entry[0]]

    lists = [value] if isinstance(value[0][0], int) else value
    if len(lists) > 2 or not all(isinstance(entries, list) for entries in lists):
        raise UserError("NASLib's compact form is a normal and a reduction cell, and no more.")
    cells = dict(zip(("normal", "reduce"), lists, strict=False))
    return _paired(cells, lambda entries: _listed_cell(list(map(named, entries)), None))


# A key for each choice: NNI and NAS-Bench-301.
Choices = dict[str, Any]  # one cell's, keyed by what follows the cell's name
Edges = Iterator[tuple[int, Edge]]  # each after the state that it feeds
# As NNI's examples write them: maxpool, skipconnect, sepconv3x3 and so on.
SHORT_NAMES = {re.sub(r"(?<=pool)_3x3|_", "", op): op for op in NUMBERED_OPERATIONS}


def _numbered(choices: Choices, pattern: str) -> list[tuple[int, ...]]:
    found = (re.fullmatch(pattern.replace("#", r"(\d{1,4})"), key) for key in choices)
    return sorted({tuple(map(int, match.groups())) for match in found if match})


def _get(choices: Choices, key: str) -> Any:
    if choices.get(key, []) == []:
        raise UserError(f"the choice {key} is missing.")
    return choices[key]


def _only(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _hub(choices: Choices) -> Edges:
    for state, place in _numbered(choices, "(?:op|input)_#_#"):
        op, source = (_only(_get(choices, f"{key}_{state}_{place}")) for key in ("op", "input"))
        yield state, Edge(_operation_name(op), source)


def _marked(mask: list[Any]) -> list[int]:
    return [index for index, chosen in enumerate(mask) if chosen]


def _example_operation(value: Any) -> Any:
    value = _only(_marked(value) if isinstance(value, list) and len(value) > 1 else value)
    if not isinstance(value, str):
        return _numbered_operation(value)
    return SHORT_NAMES.get(value.lower()) or _operation_name(value)


def _switched(switch: Any) -> list[Any]:
    if not isinstance(switch, list):
        raise UserError(f"a switch is a list of sources, not {brief(switch)}.")
    is_mask = len(switch) > len(set(map(str, switch))) or isinstance(switch[0], bool)
    if is_mask and all(each in (0, 1) for each in switch):
        return _marked(switch)
    return [str(each).rpartition("_p")[2] for each in switch]


def _examples(choices: Choices) -> Edges:
    for (state,) in _numbered(choices, r"n#_(?:switch|p\d+)"):
        for source in _switched(_get(choices, f"n{state}_switch")):
            if not re.fullmatch(r"[0-9]{1,4}", str(source)):
                raise UserError(f"n{state}_switch names {brief(source)}, which is no source.")
            op = _example_operation(_get(choices, f"n{state}_p{source}"))
            yield state, Edge(op, int(source))


def _bench_301(choices: Choices) -> Edges:
    every_link = links(MAX_NODES)
    for (number,) in _numbered(choices, "#"):
        if number >= len(every_link):
            raise UserError(f"there is no edge {number} in a cell of up to {MAX_NODES} nodes.")
        source, state = every_link[number]
        yield state, Edge(_operation_name(_get(choices, str(number))), source)


FORMS: dict[str, Callable[[Choices], Edges]] = {
    r"(normal|reduce)/((?:op|input)_\d+_\d+)": _hub,
    r"(normal|reduce)_(n\d+_(?:p\d+|switch))": _examples,
    r"(?:.*:)?edge_(normal|reduce)_(\d+)": _bench_301,
}


def _by_cell(value: Mapping[str, Any], pattern: str) -> dict[str, Choices]:
    cells: dict[str, Choices] = defaultdict(dict)
    for key, choice in value.items():
        found = re.fullmatch(pattern, key.lower())
        if found:
            cells[found[1]][found[2]] = choice
    return cells


def from_choices(value: Mapping[str, Any]) -> Genotype:
    """Read a key for each choice, as NNI's hub, NNI's examples and NAS-Bench-301 write them."""
    pattern = max(FORMS, key=lambda pattern: len(_by_cell(value, pattern)))
    cells = _by_cell(value, pattern)
    return _paired(cells, lambda choices: joining_all(nodes_of(FORMS[pattern](choices))))


# Whole networks in YAML or JSON: Archai, MMRazor and Vega.
MAX_YAML_CHARACTERS = 8 * 2**20
ARCHAI = re.compile(r"^_cell_descs:", re.MULTILINE)
MMRAZOR = re.compile(r"""(normal|reduce)_n\d++["']?:\s*+\{?\s*+["']?chosen""")
VEGA = re.compile(r"""\btype["']?:\s*+["']?(Normal|Reduce)Cell\b""")
FIRST_LINE = re.compile(r"^(?:\{|!!|\w++:(?:[ \t]*+$| [^\s]++[ \t]*+$| [\[{&]))", re.MULTILINE)


def _load_yaml(text: str) -> Any:
    """Parse with the base loader, which makes only plain values whatever a tag asks for."""
    import yaml

    if len(text) > MAX_YAML_CHARACTERS:
        raise UserError(f"the limit for a description is {MAX_YAML_CHARACTERS // 2**20} MiB.")
    text = re.sub(r"(?m)^```.*", "", text)  # as pasted from a web page
    start = FIRST_LINE.search(text)  # below any title
    try:
        return yaml.load(text[start.start() if start else 0 :], yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(
            f"it is malformed or cut short ({' '.join(str(error).split())})."
        ) from error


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


def _archai_cell(description: Any) -> Cell:
    nodes = []
    for node in description["_nodes"]:
        ops = [_operation_name(edge["op_desc"]["name"]) for edge in node["edges"]]
        sources = [int(*edge["input_ids"]) for edge in node["edges"]]
        nodes.append(tuple(map(Edge, ops, sources)))
    return joining_all(nodes)


def _archai(document: Any) -> Genotype:
    """Read Archai's description, which lists every cell of the network."""
    cells: dict[str, list[Any]] = {"normal": [], "reduce": []}
    for description in document["_cell_descs"]:
        reduces = "reduction" in description["cell_type"]
        cells["reduce" if reduces else "normal"].append(description)
    return _agreed(cells, _archai_cell)


def _mmrazor(document: Any) -> Genotype:
    """Read MMRazor's choices: those of NNI's examples, but a node's key has no `_switch`."""
    choices = {}
    for dictionary in _dictionaries(document):
        for key, value in dictionary.items():
            if isinstance(value, dict) and "chosen" in value:
                is_node = re.search(r"_n\d+$", key)
                choices[f"{key}_switch" if is_node else key] = value["chosen"]
    return from_choices(choices)


def _vega_cell(description: Any) -> Cell:
    triples = [(op, int(source), int(target)) for op, target, source in description["genotype"]]
    concat = description.get("concat")
    return _from_links(triples, list(map(int, concat)) if concat else concat)


def _vega(document: Any) -> Genotype:
    found = list(_dictionaries(document))
    normal = [each for each in found if each.get("type") == "NormalCell"]
    reduce = [each for each in found if each.get("type") == "ReduceCell"]
    return _agreed({"normal": normal, "reduce": reduce}, _vega_cell)


READERS = {"Archai": (ARCHAI, _archai), "MMRazor": (MMRAZOR, _mmrazor), "Vega": (VEGA, _vega)}


def from_document(text: str) -> Genotype | None:
    """Read Archai's, MMRazor's or Vega's description of a network. Return None for other text."""
    if "Genotype(" in text:  # a log, even if it quotes a description
        return None
    for program, (mark, read) in READERS.items():
        if mark.search(text):
            try:
                return read(_load_yaml(text))
            except UserError:
                raise
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                raise UserError(
                    f"it is not as {program} describes a network ({error!r})."
                ) from error
    return None
