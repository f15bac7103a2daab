"""Opening whatever a user names as a genotype."""

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any, BinaryIO

from acatool.errors import UserError
from acatool.files import PathLike
from acatool.genotype.model import Genotype
from acatool.genotype.native import from_dict, within
from acatool.genotype.stored import read_description

MAX_TEXT_BYTES = 256 * 2**20
GENOTYPE_FILE, MODEL_FILE = "genotype.json", "model.safetensors"


@dataclass(frozen=True)
class Opened:
    """A genotype, with the shape and the weights that were stored beside it, if any."""

    genotype: Genotype
    shape: Mapping[str, Any] = field(default_factory=dict)
    weights: Path | None = None


Source = Genotype | Opened | PathLike


def shipped() -> dict[str, Path]:
    """The genotypes that come with acatool: inside the package in a wheel, beside it in a clone."""
    package = Path(__file__).parents[1]
    folder = package / "genotypes"
    folder = folder if folder.is_dir() else package.parent / "genotypes"
    return {path.stem: path for path in sorted(folder.glob("*.json"))}


def _open_text(file: BinaryIO) -> Opened:
    content = file.read(MAX_TEXT_BYTES + 1)
    if len(content) > MAX_TEXT_BYTES:
        raise UserError(f"the limit for a text file is {MAX_TEXT_BYTES // 2**20} MiB.")
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UserError(f"this is not valid JSON ({error}).") from error
    return Opened(from_dict(value))


def _open_file(path: Path) -> Opened:
    if path.suffix.lower() in (".safetensors", ".onnx"):
        description = read_description(path)
        weights = path if path.suffix.lower() == ".safetensors" else None
        return Opened(from_dict(description["genotype"]), description["shape"], weights)
    with path.open("rb") as file:
        return _open_text(file)


def _file_of_run(folder: Path) -> Path:
    for name in (MODEL_FILE, f"train/{MODEL_FILE}", GENOTYPE_FILE, f"search/{GENOTYPE_FILE}"):
        if (folder / name).is_file():
            return folder / name
    raise UserError(f"{folder} holds no {GENOTYPE_FILE}. Name a finished run, or a genotype file.")


def _locate(name: str) -> Path:
    path, known = Path(name).expanduser(), shipped()
    if path.is_dir():
        return _file_of_run(path)
    if path.exists():
        return path
    key = name.lower().replace("-", "_")
    if key in known:
        return known[key]
    nearest = get_close_matches(key, known, n=1)
    cure = f"Did you mean {nearest[0]}?" if nearest else "Check the path."
    raise UserError(f"{name} is neither a file, a run folder nor a shipped genotype. {cure}")


def open_source(source: Source) -> Opened:
    if isinstance(source, Opened):
        return source
    if isinstance(source, Genotype):
        return Opened(source)
    if source == "-":
        with within("standard input"):
            return _open_text(sys.stdin.buffer)
    path = _locate(str(source))
    with within(path):
        return _open_file(path)


def load(source: Source) -> Genotype:
    """The genotype in a file, a run folder, a model or an ONNX file, or one shipped by name."""
    return open_source(source).genotype
