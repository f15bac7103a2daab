"""Opening whatever a user names as a genotype, and writing it again."""

import json
import os
import sys
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

from acatool.errors import UserError, choose, parsing, within
from acatool.files import PathLike, shipped_files, write_atomically
from acatool.genotype import stored
from acatool.genotype.dialects import FoundGenotypes, Ops
from acatool.genotype.dialects.alphas import find_in_arrays
from acatool.genotype.dialects.text import find_in_text
from acatool.genotype.formats import WRITERS, Converted, from_dict, to_json
from acatool.genotype.model import Genotype

MAX_TEXT_BYTES, MAX_ARRAY_BYTES, MAX_LOADED = 256 * 2**20, 2**30, 10_000
PIECE_BYTES, MAX_WRITTEN_BYTES = 2**16, 2**20
GENOTYPE_FILE, MODEL_FILE, HISTORY_FILE = "genotype.json", stored.MODEL_FILE, "history.jsonl"
RESIDUAL = "resnet"  # the shipped baseline
FROM_THE_DATA = ("layout", "input", "classes")


@dataclass(frozen=True)
class Opened:
    """A genotype, with the shape and the weights that were stored beside it, if any."""

    genotype: Genotype
    shape: Mapping[str, Any] = field(default_factory=dict)
    weights: Path | None = None
    name: str = "genotype"  # what tables and pages call it


Source = Genotype | Opened | PathLike


def shipped() -> dict[str, Path]:
    """Return the files of the genotypes that come with acatool, by name."""
    return shipped_files("genotypes", ".json")


def _file_of_run(folder: Path, every_epoch: bool) -> Path:
    if every_epoch:
        for history in (folder / HISTORY_FILE, folder / "search" / HISTORY_FILE):
            if history.is_file() and b'"genotype"' in history.read_bytes():
                return history
    for name in (MODEL_FILE, f"train/{MODEL_FILE}", GENOTYPE_FILE, f"search/{GENOTYPE_FILE}"):
        if (folder / name).is_file():
            return folder / name
    raise UserError(
        f"{folder} holds no {GENOTYPE_FILE}. Name a finished run or a genotype file, "
        "or --pick an epoch of an unfinished search."
    )


def _shape_of_run(folder: Path) -> dict[str, Any]:
    """Return a run's shape, without a search's width and depth, which are its super-net's."""
    if not (folder / stored.SETTINGS_FILE).is_file():
        return {}
    settings = stored.read_settings(folder)
    shape: dict[str, Any] = settings.get("shape") or {}
    if settings.get("kind") == "search":
        return {key: shape[key] for key in FROM_THE_DATA}
    if settings.get("kind") == "run":  # a budget may have narrowed the net that it had planned
        return _shape_of_run(folder / "train") or shape
    return shape


def _locate(source: PathLike, every_epoch: bool) -> Path | str:
    """Return the file to read. `-` and NAS-Bench-201's string itself stay as they are."""
    name = os.fspath(source)
    if name == "-" or name.lstrip().startswith("|"):
        return name
    path, known = Path(name).expanduser(), shipped()
    if path.is_dir():
        return _file_of_run(path, every_epoch)
    if path.exists():
        return path
    key = name.lower().replace("-", "_")
    if key in known:
        return known[key]
    nearest = get_close_matches(key, known, n=1)
    cure = f"Did you mean {nearest[0]}?" if nearest else "Check the path, or `acatool list`."
    raise UserError(f"{name} is neither a file, a run folder nor a shipped genotype. {cure}")


def _find_in_model(path: Path, has_weights: bool) -> FoundGenotypes:
    description = stored.read_description(path)
    if stored.STOCHASTIC in description:
        raise UserError(
            "an NSA network has wirings, not a genotype. `acatool nsa render` draws them, "
            "and eval, predict and export take its run."
        )
    if stored.BACKBONE in description:
        raise UserError(
            "a pretrained backbone has blocks, not a genotype. `acatool report` draws them, "
            "and train, eval, predict and export take its run."
        )
    with parsing("it holds no genotype, or its description is damaged"):
        read = partial(from_dict, description["genotype"])
        weights = path if has_weights else None
        return FoundGenotypes([read], shape=description["shape"], weights=weights)


def _find(place: Path | str, ops: Ops) -> FoundGenotypes:
    if isinstance(place, str) and place != "-":
        return find_in_text(place)
    with place.open("rb") if isinstance(place, Path) else nullcontext(sys.stdin.buffer) as file:
        head = file.read(9)
        kind = stored.stored_kind(head)
        if kind and isinstance(place, Path):
            return _find_in_model(place, has_weights=kind == "safetensors")
        holds_arrays = head.startswith((stored.NPY, stored.ZIP, stored.PICKLE))
        limit = MAX_ARRAY_BYTES if holds_arrays else MAX_TEXT_BYTES
        size = place.stat().st_size if isinstance(place, Path) else 0
        content = bytearray(head)
        # In pieces, since a pipe has no size, and one read would reserve the whole limit.
        for piece in iter(partial(file.read, PIECE_BYTES), b""):
            content += piece
            if max(size, len(content)) > limit:
                raise UserError(f"the limit for such a file is {limit // 2**20:,} MiB.")
    if holds_arrays:
        return find_in_arrays(bytes(content), ops)
    text = content.decode(json.detect_encoding(head), errors="replace")
    del content
    return find_in_text(text, ops)


def open_source(source: Source, *, pick: str | int | None = None, ops: Ops = None) -> Opened:
    """Read a genotype as `load` does, with any shape and weights that are stored beside it."""
    if isinstance(source, Opened):
        return source
    if isinstance(source, Genotype):
        return Opened(source, source.shape)
    place = _locate(source, every_epoch=pick is not None)
    title = "standard input" if place == "-" else str(place)
    with within(title):
        found = _find(place, ops)
        genotype = found.choose(pick, title)
    shape = found.shape
    if isinstance(place, Path) and (place.parent / stored.SETTINGS_FILE).is_file():
        genotype = replace(genotype, origin=place.resolve().parent)
    if isinstance(place, Path) and not shape:
        shape = _shape_of_run(Path(source).expanduser())
    return Opened(genotype, {**genotype.shape, **shape}, found.weights, os.fspath(source))


def load(source: Source, *, pick: str | int | None = None, ops: Ops = None) -> Genotype:
    """Read a genotype from a file of any known form or a run folder, or a shipped one by name.

    `pick` chooses among several, by name or by number from 1. `ops` names the columns of α tables.
    """
    return open_source(source, pick=pick, ops=ops).genotype


def load_shipped(name: str) -> Genotype:
    """Read a shipped genotype, even if the working folder has a file of that name."""
    return load(shipped()[name])


def _cells_of_study(folder: Path) -> list[Opened]:
    """Return each trial's genotype, under the trial's name: as searched, or else as trained."""
    cells = []
    for trial in sorted(folder.glob("trials/*/seed-*")):
        files = sorted(trial.glob(f"*/{GENOTYPE_FILE}"))  # `search` comes before `train-…`
        name = f"{trial.parent.name}/{trial.name}"
        cells += [replace(open_source(file), name=name) for file in files[:1]]
    if not cells:
        raise UserError(f"no trial of the study in {folder} has a genotype yet.")
    return cells


def open_all(source: Source, *, ops: Ops = None) -> list[Opened]:
    """Read every genotype in a file or a study, each with a name. A run gives its final one."""
    if isinstance(source, Genotype | Opened):
        return [open_source(source)]
    folder = Path(source).expanduser()
    if folder.is_dir():
        is_study = (folder / "trials").is_dir()
        return _cells_of_study(folder) if is_study else [open_source(source, ops=ops)]
    place = _locate(source, every_epoch=False)
    with within(place):
        found = _find(place, ops)
        count = len(found.readers)
        if count > MAX_LOADED:
            raise UserError(f"it holds {count:,} genotypes; the limit is {MAX_LOADED:,}.")
        genotypes = [read() for read in found.readers]
    names = [f"{source}:{number}" for number in range(1, count + 1)] if count > 1 else [str(source)]
    for name, index in found.names.items() if count > 1 else ():
        names[index] = name
    return [
        Opened(genotype, {**genotype.shape, **found.shape}, found.weights, name)
        for genotype, name in zip(genotypes, names, strict=True)
    ]


def _is_as_we_write_it(path: Path) -> bool:
    """Tell whether a file holds one genotype and nothing else, to the letter as `convert` does."""
    if path.stat().st_size > MAX_WRITTEN_BYTES:
        return False
    text = path.read_text("utf-8", errors="replace")
    for write in WRITERS.values():
        with suppress(UserError):
            if write(find_in_text(text).readers[0]()).text == text:
                return True
    return False


def _precious(path: Path, fingerprint: str | None) -> str | None:
    """Say what a file is, unless nothing is lost by replacing it."""
    if stored.belongs_to_a_run(path):
        return "belongs to a run"
    try:
        entries = stored.read_description(path)
    except UserError:
        return None if _is_as_we_write_it(path) else "is no file of acatool's, or has been edited"
    is_same = fingerprint and entries.get(stored.FINGERPRINT) == fingerprint
    return "holds a trained model" if entries.get(stored.TRAINED, True) and not is_same else None


def require_replaceable(path: PathLike, overwrite: bool, fingerprint: str | None = None) -> None:
    """Refuse to replace a trained model, a run's file or a file that acatool did not write.

    A model may replace its own file, which has the same `fingerprint` of its weights.
    """
    target = Path(path)
    if overwrite or not target.is_file() or not target.stat().st_size:
        return
    if what := _precious(target, fingerprint):
        raise UserError(f"{target} {what}, and would be lost. Give another name, or --overwrite.")


def save(genotype: Genotype, path: PathLike, *, overwrite: bool = False) -> Path:
    """Write a genotype as JSON. Without `overwrite`, it replaces no file of value."""
    require_replaceable(path, overwrite)
    return write_atomically(path, to_json(genotype))


def convert(genotype: Source, to: str = "json") -> Converted:
    """Write a genotype as `json`, `darts`, `nni` or `nb201`, and say what that form loses."""
    return choose("format", to, WRITERS)(load(genotype))
