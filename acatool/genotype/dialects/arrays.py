"""Finding α tables in NumPy files and torch checkpoints."""

import io
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from acatool.errors import UserError
from acatool.files import load_tensors
from acatool.genotype.dialects.alphas import from_tables, table_key
from acatool.genotype.dialects.found import FoundGenotypes
from acatool.genotype.native import from_dict
from acatool.genotype.stored import SEARCH_WEIGHTS, is_of_a_search

NPY, ZIP, PICKLE = b"\x93NUMPY", b"PK\x03\x04", b"\x80"
MAX_TABLE_BYTES, MAX_NESTING = 2**22, 4


def _listed(table: Any) -> Any:
    if getattr(table, "nbytes", 0) > MAX_TABLE_BYTES:
        raise UserError(f"the limit for an α table is {MAX_TABLE_BYTES // 2**20} MiB.")
    return table.tolist() if hasattr(table, "tolist") else table


def _from_numpy(file: io.BytesIO) -> dict[str, Any]:
    import numpy as np

    loaded = np.load(file, allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        tables = _listed(loaded) if loaded.ndim == 3 else [_listed(loaded)]
        if len(tables) > 2:
            raise UserError(f"α in one array has the shape 2×edges×operations, not {loaded.shape}.")
        return dict(zip(("alphas_normal", "alphas_reduce"), tables, strict=False))
    members = (member for member in loaded.zip.infolist() if member.file_size <= MAX_TABLE_BYTES)
    names = (member.filename.removesuffix(".npy") for member in members)
    return {name: loaded[name] for name in names if table_key(name)}


def _load(content: bytes) -> dict[str, Any]:
    file = io.BytesIO(content)
    try:
        members = zipfile.ZipFile(file).namelist() if content.startswith(ZIP) else []
        file.seek(0)
        if content.startswith(NPY) or any(name.endswith(".npy") for name in members):
            return _from_numpy(file)
    except UserError:
        raise
    except Exception as error:  # a damaged archive can raise nearly anything
        raise UserError(f"this file is damaged, or holds more than arrays ({error}).") from error
    return load_tensors(file)


def _entries(value: Mapping[Any, Any], room: int = MAX_NESTING) -> Iterator[tuple[str, Any]]:
    for key, item in value.items():
        if isinstance(item, Mapping) and room:
            yield from _entries(item, room - 1)
        else:
            yield str(key), item


def _tables_by_node(entries: Mapping[str, Any]) -> dict[tuple[str, str], Any]:
    """pt.darts keeps a table for each node, as in alpha_normal.0."""
    tables: dict[tuple[str, str], Any] = {}
    for name, item in entries.items():
        stem, _, node = name.rpartition(".")
        if (
            node.isdecimal()
            and (key := table_key(stem))
            and isinstance(rows := _listed(item), list)
        ):
            tables[key] = tables.get(key, []) + rows
    return tables


def find_in_arrays(content: bytes, ops: str | Sequence[str] | None) -> FoundGenotypes:
    stored = _load(content)
    if stored.get("format") == "acatool.checkpoint":
        epochs = [record["genotype"] for record in stored["history"] if "genotype" in record]
        if epochs:
            return FoundGenotypes(len(epochs), lambda index: from_dict(epochs[index]))
    entries = dict(_entries(stored))
    tables = {key: _listed(item) for name, item in entries.items() if (key := table_key(name))}
    tables = tables or _tables_by_node(entries)
    if not tables and is_of_a_search(entries):
        raise UserError(f"it holds no α: {SEARCH_WEIGHTS}")
    if not tables:
        raise UserError(
            "found no alphas_normal or alphas_reduce in it. If it holds a network's weights, "
            "name the genotype and give this file as --weights."
        )
    return FoundGenotypes(1, lambda _: from_tables(tables, ops))
