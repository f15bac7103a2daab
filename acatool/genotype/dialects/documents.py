"""Whole networks described in YAML or JSON: Archai's, MMRazor's and Vega's."""

import re
from collections.abc import Iterator
from typing import Any

from acatool.errors import UserError
from acatool.genotype.dialects.keyed import from_choices
from acatool.genotype.dialects.listed import agreed, from_links, operation_name, paired
from acatool.genotype.model import Cell, Edge, Genotype, joining_all

MAX_CHARACTERS = 8 * 2**20
ARCHAI = re.compile(r"^_cell_descs:", re.MULTILINE)
MMRAZOR = re.compile(r"""(normal|reduce)_n\d++["']?:\s*+\{?\s*+["']?chosen""")
VEGA = re.compile(r"""\btype["']?:\s*+["']?(Normal|Reduce)Cell\b""")
FIRST_LINE = re.compile(r"^(?:\{|!!|\w++:(?:[ \t]*+$| [^\s]++[ \t]*+$| [\[{&]))", re.MULTILINE)


def _load(text: str) -> Any:
    """The base loader makes only text, lists and dictionaries, whatever a tag asks for."""
    import yaml

    if len(text) > MAX_CHARACTERS:
        raise UserError(f"the limit for such a description is {MAX_CHARACTERS // 2**20} MiB.")
    text = re.sub(r"(?m)^```.*", "", text)  # as pasted from a web page
    start = FIRST_LINE.search(text)  # below any title
    try:
        return yaml.load(text[start.start() if start else 0 :], yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(
            f"it is malformed or cut short ({' '.join(str(error).split())})."
        ) from error


def _dictionaries(document: Any) -> Iterator[dict[str, Any]]:
    """Each just once, however often an alias names it."""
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
        ops = [operation_name(edge["op_desc"]["name"]) for edge in node["edges"]]
        sources = [int(*edge["input_ids"]) for edge in node["edges"]]
        nodes.append(tuple(map(Edge, ops, sources)))
    return joining_all(nodes)


def _archai(document: Any) -> Genotype:
    """It lists every cell of the network."""
    cells: dict[str, list[Any]] = {"normal": [], "reduce": []}
    for description in document["_cell_descs"]:
        reduces = "reduction" in description["cell_type"]
        cells["reduce" if reduces else "normal"].append(description)
    return paired(cells, lambda kind: agreed(map(_archai_cell, cells[kind])))


def _mmrazor(document: Any) -> Genotype:
    """Its keys are those of NNI's examples, except that a node's has no `_switch`."""
    choices = {}
    for dictionary in _dictionaries(document):
        for key, value in dictionary.items():
            if isinstance(value, dict) and "chosen" in value:
                is_node = re.search(r"_n\d+$", key)
                choices[f"{key}_switch" if is_node else key] = value["chosen"]
    return from_choices(choices)


def _vega_cell(description: Any) -> Cell:
    links = [(op, int(source), int(target)) for op, target, source in description["genotype"]]
    concat = description.get("concat")
    return from_links(links, concat and list(map(int, concat)))


def _vega(document: Any) -> Genotype:
    kinds = {"NormalCell": "normal", "ReduceCell": "reduce"}
    cells: dict[str, list[Any]] = {"normal": [], "reduce": []}
    for dictionary in _dictionaries(document):
        if isinstance(dictionary.get("type"), str) and dictionary["type"] in kinds:
            cells[kinds[dictionary["type"]]].append(dictionary)
    return paired(cells, lambda kind: agreed(map(_vega_cell, cells[kind])))


READERS = {"Archai": (ARCHAI, _archai), "MMRazor": (MMRAZOR, _mmrazor), "Vega": (VEGA, _vega)}


def from_document(text: str) -> Genotype | None:
    if "Genotype(" in text:  # a log, even if it quotes a description
        return None
    for program, (mark, read) in READERS.items():
        if mark.search(text):
            try:
                return read(_load(text))
            except UserError:
                raise
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                raise UserError(
                    f"it is not as {program} describes a network ({error!r})."
                ) from error
    return None
