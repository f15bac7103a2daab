"""What a model file, an ONNX file or a run folder says about itself, read without torch."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from acatool.errors import UserError, within
from acatool.files import check_format

FORMAT, VERSION = "acatool.model", 1
RUN_FORMAT, RUN_VERSION, SETTINGS_FILE = "acatool.run", 1, "settings.json"
KEYS = ("shape", "classes", "crop_fraction")
STOCHASTIC = "nsa"  # the entry that an NSA model has in place of a genotype


def pack(description: Mapping[str, Any]) -> dict[str, str]:
    """Both formats keep metadata as text, so each entry is stored as JSON."""
    entries = {key: json.dumps(value) for key, value in description.items()}
    return {"format": FORMAT, "version": str(VERSION), **entries}


def stored_kind(head: bytes) -> str | None:
    """`onnx` or `safetensors`, from a file's first bytes."""
    if head[4:9] == b"\0\0\0\0{":  # the header's length in 64 bits, then the header
        return "safetensors"
    return "onnx" if head.startswith(b"\x08") else None  # protobuf's tag for the IR version


def _metadata(path: Path) -> Mapping[str, str]:
    with path.open("rb") as raw:
        kind = stored_kind(raw.read(9))
    if kind == "onnx":
        import onnx
        from google.protobuf.message import DecodeError

        try:
            model = onnx.load(path, format="protobuf", load_external_data=False)
        except DecodeError as error:
            raise UserError("this is not an ONNX file, or it is cut short.") from error
        return {entry.key: entry.value for entry in model.metadata_props}

    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="numpy") as file:
            return file.metadata() or {}
    except SafetensorError as error:
        raise UserError("this is not a safetensors file, or it is cut short.") from error


def read_description(path: Path) -> dict[str, Any]:
    """The `KEYS` and the network of a model or ONNX file that acatool wrote."""
    metadata = _metadata(path)
    if metadata.get("format") != FORMAT:
        raise UserError("acatool did not write this file, so it holds no genotype.")
    try:
        check_format({"format": FORMAT, "version": int(metadata["version"])}, FORMAT, VERSION)
        entries = {"crop_fraction": "1", **metadata}
        network = STOCHASTIC if STOCHASTIC in entries else "genotype"
        return {key: json.loads(entries[key]) for key in (network, *KEYS)}
    except UserError:
        raise
    except (KeyError, ValueError) as error:
        raise UserError(f"its description of the network is damaged ({error}).") from error


def read_settings(folder: Path) -> dict[str, Any]:
    path = folder / SETTINGS_FILE
    with within(path):
        try:
            settings = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError, RecursionError) as error:
            raise UserError(f"this is not a run's settings ({error}).") from error
        check_format(settings, RUN_FORMAT, RUN_VERSION)
    return settings
