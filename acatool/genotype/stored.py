"""What a model file, an ONNX file or a run folder says about itself, read without torch."""

import json
import re
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from acatool.errors import UserError, parsing, within
from acatool.files import PathLike, check_format

FORMAT, VERSION = "acatool.model", 1
RUN_FORMAT, RUN_VERSION, SETTINGS_FILE = "acatool.run", 3, "settings.json"
MODEL_FILE = "model.safetensors"
RECORDS = (
    MODEL_FILE,
    SETTINGS_FILE,
    "candidates.json",
    "design.toml",
    "diagnosis.json",
    "familiar.safetensors",
    "genotype.json",
    "history.jsonl",
    "plan.json",
    "result.csv",
    "result.json",
    "scores.csv",
    "seen.json",
    "splits.json",
    "wirings.jsonl",
)
SEARCH_WEIGHTS = (
    "these are a search's weights, with every candidate operation on every edge, and no genotype's "
    "network can use them. Take the genotype from the search's log, and `acatool train` it."
)
ZIP, PICKLE, NPY = b"PK\x03\x04", b"\x80", b"\x93NUMPY"  # how such files start
PROGRAM_DESCRIPTION, MAX_DESCRIPTION_BYTES = "acatool.json", 2**26  # within a .pt2 file
STOCHASTIC, BACKBONE = "nsa", "backbone"  # the entries that models have in place of a genotype
TRAINED, FINGERPRINT = "trained", "weights_fingerprint"  # entries that older files lack


def pack(description: Mapping[str, Any]) -> dict[str, str]:
    """Turn a network's description into the metadata of a model or ONNX file, which is text."""
    entries = {key: json.dumps(value) for key, value in description.items()}
    return {"format": FORMAT, "version": str(VERSION), **entries}


def stored_kind(head: bytes) -> str | None:
    """Tell from a file's first 9 bytes whether it is `onnx`, `safetensors` or neither."""
    if head[4:9] == b"\0\0\0\0{":  # the header's length in 64 bits, then the header
        return "safetensors"
    return "onnx" if head.startswith(b"\x08") else None  # protobuf's tag for the IR version


def _metadata_of_program(path: Path) -> Mapping[str, str]:
    """Read the description in a file of torch.export's, which is a zip archive."""
    with parsing("this is not a .pt2 file of acatool's"), zipfile.ZipFile(path) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith(PROGRAM_DESCRIPTION))
        with archive.open(name) as file:
            return dict(json.loads(file.read(MAX_DESCRIPTION_BYTES)))


def _metadata(path: Path) -> Mapping[str, str]:
    if path.suffix.lower() == ".pt2":
        return _metadata_of_program(path)
    with path.open("rb") as raw:
        kind = stored_kind(raw.read(9))
    if kind == "onnx":
        import onnx

        with parsing("this is not an ONNX file, or it is cut short"):
            model = onnx.load(path, format="protobuf", load_external_data=False)
        return {entry.key: entry.value for entry in model.metadata_props}

    from safetensors import safe_open

    with parsing("this is not a safetensors file, or it is cut short"):
        return safe_open(path, framework="numpy").metadata() or {}


def is_our_model(path: Path) -> bool:
    """Tell whether acatool wrote this safetensors or ONNX file."""
    return _metadata(path).get("format") == FORMAT


def is_of_a_search(names: Iterable[str]) -> bool:
    """Tell whether weights of these names are a super-net's: DARTS's, a fork's or our own."""
    return any(re.search(r"\._ops\.\d+\.(_ops|m_ops)\.|\.fans\.", name) for name in names)


def read_description(path: Path) -> dict[str, Any]:
    """Return what `pack` stored in a model or ONNX file, and refuse any other file."""
    return unpack(_metadata(path))


def unpack(metadata: Mapping[str, str]) -> dict[str, Any]:
    """Turn a file's metadata back into the description."""
    if metadata.get("format") != FORMAT:
        raise UserError("acatool did not write this file, so it holds no genotype.")
    entries: dict[str, Any] = {"crop_fraction": 1}
    for key, text in metadata.items():
        with suppress(ValueError):  # other programs, such as the quantiser, add plain text
            entries[key] = json.loads(text)
    check_format({**entries, "format": FORMAT}, FORMAT, VERSION)
    return entries


def read_settings(folder: Path) -> dict[str, Any]:
    """Return a run's settings as stored, and refuse those of a later version."""
    path = folder / SETTINGS_FILE
    content = path.read_bytes()
    with within(path), parsing("this is not a run's settings"):
        settings = dict(json.loads(content))
        check_format(settings, RUN_FORMAT, RUN_VERSION)
    return settings


def belongs_to_a_run(path: Path) -> bool:
    """Tell whether a file is one of a run folder's own records, or its weights."""
    return path.name in RECORDS and (path.parent / SETTINGS_FILE).exists()


def require_expendable(path: PathLike) -> None:
    """Refuse to write a picture or a table over a run's file, or over weights or data."""
    target = Path(path)
    if not target.is_file():
        return
    with target.open("rb") as file:
        head = file.read(9)
    if stored_kind(head) or head.startswith((ZIP, PICKLE, NPY)):
        raise UserError(f"{target} holds weights or data, which would be lost. Give another name.")
    if belongs_to_a_run(target):
        raise UserError(f"{target} belongs to a run, and would be lost. Give another name.")
