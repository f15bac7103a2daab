"""Cells as one key for each choice: NNI's hub, NNI's examples and NAS-Bench-301."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from acatool.errors import UserError, brief
from acatool.genotype.dialects.listed import (
    NUMBERED_OPERATIONS,
    numbered_operation,
    operation_name,
    paired,
)
from acatool.genotype.model import INPUTS, MAX_NODES, Cell, Edge, Genotype, joining_all
from acatool.genotype.spaces import links

Choices = dict[str, Any]  # one cell's, keyed by what follows the cell's name
Nodes = dict[int, list[Edge]]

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


def _hub(choices: Choices) -> Nodes:
    nodes = defaultdict(list)
    for state, place in _numbered(choices, "(?:op|input)_#_#"):
        op, source = (_only(_get(choices, f"{key}_{state}_{place}")) for key in ("op", "input"))
        nodes[state].append(Edge(operation_name(op), source))
    return nodes


def _marked(mask: list[Any]) -> list[int]:
    return [index for index, chosen in enumerate(mask) if chosen]


def _example_operation(value: Any) -> Any:
    value = _only(_marked(value) if isinstance(value, list) and len(value) > 1 else value)
    if not isinstance(value, str):
        return numbered_operation(value)
    return SHORT_NAMES.get(value.lower()) or operation_name(value)


def _switched(switch: Any) -> list[Any]:
    if not isinstance(switch, list):
        raise UserError(f"a switch is a list of sources, not {brief(switch)}.")
    is_mask = len(switch) > len(set(map(str, switch))) or isinstance(switch[0], bool)
    if is_mask and all(each in (0, 1) for each in switch):
        return _marked(switch)
    return [str(each).rpartition("_p")[2] for each in switch]


def _examples(choices: Choices) -> Nodes:
    nodes = defaultdict(list)
    for (state,) in _numbered(choices, r"n#_(?:switch|p\d+)"):
        for source in _switched(_get(choices, f"n{state}_switch")):
            if not re.fullmatch(r"[0-9]{1,4}", str(source)):
                raise UserError(f"n{state}_switch names {brief(source)}, which is no source.")
            op = _example_operation(_get(choices, f"n{state}_p{source}"))
            nodes[state].append(Edge(op, int(source)))
    return nodes


def _bench_301(choices: Choices) -> Nodes:
    nodes, every_link = defaultdict(list), links(MAX_NODES)
    for (number,) in _numbered(choices, "#"):
        if number >= len(every_link):
            raise UserError(f"there is no edge {number} in a cell of up to {MAX_NODES} nodes.")
        source, state = every_link[number]
        nodes[state].append(Edge(operation_name(_get(choices, str(number))), source))
    return nodes


FORMS: dict[str, Callable[[Choices], Nodes]] = {
    r"(normal|reduce)/((?:op|input)_\d+_\d+)": _hub,
    r"(normal|reduce)_(n\d+_(?:p\d+|switch))": _examples,
    r"(?:.*:)?edge_(normal|reduce)_(\d+)": _bench_301,
}


def _cell(nodes: Nodes) -> Cell:
    states = list(range(INPUTS, INPUTS + len(nodes)))
    if sorted(nodes) != states:
        raise UserError(f"its nodes must be states 2, 3 and so on, not {brief(sorted(nodes))}.")
    return joining_all(tuple(nodes[state]) for state in states)


def _by_cell(value: Mapping[str, Any], pattern: str) -> dict[str, Choices]:
    cells: dict[str, Choices] = defaultdict(dict)
    for key, choice in value.items():
        if found := re.fullmatch(pattern, key.lower()):
            cells[found[1]][found[2]] = choice
    return cells


def from_choices(value: Mapping[str, Any]) -> Genotype:
    pattern = max(FORMS, key=lambda pattern: len(_by_cell(value, pattern)))
    cells = _by_cell(value, pattern)
    return paired(cells, lambda kind: _cell(FORMS[pattern](cells[kind])))
