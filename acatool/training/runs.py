"""Run folders: settings, history and checkpoints."""

import io
import json
import os
import platform
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any, Self

import torch
from filelock import FileLock, Timeout

from acatool import __version__, ranks
from acatool.console import warn
from acatool.errors import UserError, brief, within
from acatool.files import PathLike, check_format, load_tensors, write_atomically, write_json
from acatool.genotype.sources import GENOTYPE_FILE, HISTORY_FILE, MODEL_FILE
from acatool.genotype.stored import RUN_FORMAT, RUN_VERSION, SETTINGS_FILE, read_settings

CHECKPOINT_FORMAT, VERSION = "acatool.checkpoint", 1
RESULT_HEADER = {"format": "acatool.result", "version": VERSION}
CHECKPOINT_FILE = "checkpoint.pt"
RESULT_FILE, SPLITS_FILE = "result.json", "splits.json"
DIAGRAM_FILE, ONNX_FILE, REPORT_FILE = "cells.svg", "model.onnx", "report.html"
DESIGN_FILE, TABLE_FILE, PLOT_FILE = "design.toml", "result.csv", "result.svg"
LATEX_FILE, SEEDS_FILE = "result.tex", "seeds.csv"
PAIRS_FILE, ANSWERS_FILE = "pairs.csv", "answers.json"
CANDIDATES_FILE, LOCK_FILE = "candidates.json", ".lock"
# How images are split, scaled and known again. A run that does not say has those of version 1.
DATA_RULES = 2
# If any of these is in a folder, starting a run there could overwrite something.
RUN_FILES = (
    *(SETTINGS_FILE, CHECKPOINT_FILE, HISTORY_FILE, RESULT_FILE, GENOTYPE_FILE, MODEL_FILE),
    *(SPLITS_FILE, DIAGRAM_FILE, ONNX_FILE, REPORT_FILE, DESIGN_FILE, TABLE_FILE, PLOT_FILE),
    *(CANDIDATES_FILE, LATEX_FILE, SEEDS_FILE, PAIRS_FILE, ANSWERS_FILE),
)
# Recorded, but free to change when a run resumes.
CIRCUMSTANCES = (
    "versions",
    "device",
    "data",
    "data_dir",
    "weights",
    "ranks",
    "cuda_graph",
    "triton",
    "compile",
    "changes",
    "registered",
    "title",
    "note",
)
UNPRINTABLE = {
    "genotype": "it trains another genotype",
    "fixed_genotypes": "one of its fixed genotypes has changed",
    "data_fingerprint": "its training images or their labels have changed",
    "weights_digest": "it started from other weights",
}

Record = dict[str, Any]


def read_checkpoint(folder: Path) -> tuple[dict[str, Any], list[Record]] | None:
    path = folder / CHECKPOINT_FILE
    if not path.exists():
        return None
    with within(path):
        checkpoint = load_tensors(path)
        check_format(checkpoint, CHECKPOINT_FORMAT, VERSION)
    return checkpoint["state"], checkpoint["history"]


def read_history(folder: Path) -> list[Record]:
    """A damaged one is taken from the checkpoint, which holds it too."""
    path = folder / HISTORY_FILE
    if not path.exists():
        return []
    try:
        return [dict(json.loads(line)) for line in path.read_bytes().splitlines() if line.strip()]
    except (ValueError, TypeError, RecursionError) as error:
        if (checkpoint := read_checkpoint(folder)) is None:
            raise UserError(f"{path} is damaged, and its checkpoint is gone.") from error
        warn(f"{path} is damaged, so the history is taken from the checkpoint.")
        _, history = checkpoint
        restored: list[Record] = json.loads(json.dumps(history))  # with lists for its tuples
        return restored


def read_result(folder: Path, name: str = RESULT_FILE) -> Record:
    """Empty until the run has finished."""
    path = folder / name
    if not path.exists():
        return {}
    with within(path):
        try:
            result = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError, RecursionError) as error:
            raise UserError(
                "it is damaged. Delete it, and repeat its command with --resume to write it again."
            ) from error
        check_format(result, str(RESULT_HEADER["format"]), VERSION)
    return result


def data_rules_of(out: PathLike | None) -> int:
    if out is None or not Path(out, SETTINGS_FILE).exists():
        return DATA_RULES
    return int(read_settings(Path(out)).get("data_rules", 1))


def _places(settings: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Where the data is; also as seen from the run, since the two may be moved together."""
    places = {"data": settings["data"], "data_dir": settings["data_dir"]}
    if Path(settings["data"]).is_absolute():
        with suppress(ValueError):  # on another drive
            places["data_from_run"] = os.path.relpath(settings["data"], folder.resolve())
    return places


def _fresh_folder(kind: str) -> Path:
    for number in count(1):
        folder = Path("runs", f"{kind}-{number}")
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        return folder
    raise AssertionError


def check_free(out: PathLike | None, *, resume: bool) -> None:
    """Refuse a folder that cannot take a run, without touching it."""
    if out is None:
        if resume:
            raise UserError("--resume needs --out, to name the folder of the run.")
        return
    folder = Path(out)
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Give --out a folder.")
    if resume and (folder / SETTINGS_FILE).exists():
        return
    if taken := [name for name in RUN_FILES if (folder / name).exists()]:
        cure = ", or add --resume to continue it" if SETTINGS_FILE in taken else ""
        raise UserError(f"{folder} already holds a run ({taken[0]}). Choose another --out{cure}.")


class RunFolder:
    """Under torchrun every rank holds one, and only the leader touches the disk.

    It is locked against other processes until the end of its `with` block.
    """

    def __init__(
        self,
        out: PathLike | None,
        settings: Mapping[str, Any],
        held_out: Mapping[str, list[Any]],
        *,
        resume: bool,
        tensorboard: bool = False,
    ) -> None:
        """Start a run in `out`, or with `resume` take up the one that is there."""
        if tensorboard and not find_spec("tensorboard"):
            raise UserError("--tensorboard needs its package. Run `pip install tensorboard`.")
        self.tensorboard, self.recipe = tensorboard, str(settings["recipe"])
        self.lock: FileLock | None = None
        try:
            self.path = ranks.on_leader(lambda: self._open(out, settings, held_out, resume))
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.lock:
            self.lock.release()

    def _take_lock(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self.lock = FileLock(self.path / LOCK_FILE)
        try:
            self.lock.acquire(blocking=False)
        except Timeout:
            raise UserError(
                f"another process is running in {self.path}. Wait for it, or choose another --out."
            ) from None

    def _open(
        self,
        out: PathLike | None,
        settings: Mapping[str, Any],
        held_out: Mapping[str, list[Any]],
        resume: bool,
    ) -> Path:
        self.path = _fresh_folder(settings["kind"]) if out is None else Path(out)
        self._take_lock()
        check_free(out, resume=resume)
        places = _places(settings, self.path)
        if (self.path / SETTINGS_FILE).exists():
            stored = read_settings(self.path)
            self._require_same(stored, json.loads(json.dumps(settings)))
            if stored["data"] != places["data"]:
                write_json(self.path / SETTINGS_FILE, stored | places)
        else:
            versions = {"acatool": __version__, "python": platform.python_version()}
            versions |= {name: version(name) for name in ("torch", "numpy")}
            header = {"format": RUN_FORMAT, "version": RUN_VERSION}
            record = {**header, **settings, **places, "versions": versions}
            write_json(self.path / SETTINGS_FILE, record)
        if held_out:
            header = {"format": "acatool.splits", "version": VERSION}
            write_atomically(self.path / SPLITS_FILE, json.dumps({**header, **held_out}) + "\n")
        return self.path

    def _require_same(self, stored: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        for name, value in settings.items():
            # A setting that the folder lacks came with a later release, and cannot be compared.
            if name in CIRCUMSTANCES or (before := stored.get(name, value)) == value:
                continue
            if name == "data_fingerprint" and before in value.split():  # it has two old forms
                continue
            if name in UNPRINTABLE:
                raise UserError(f"cannot resume {self.path}: {UNPRINTABLE[name]}.")
            if isinstance(before, dict) and isinstance(value, dict):
                self._require_same(before, value)
            else:
                raise UserError(
                    f"cannot resume {self.path}: it ran with {name}={brief(before)}, "
                    f"not {brief(value)}. Repeat its settings, or choose another --out."
                )

    def save(self, state: Mapping[str, Any], history: list[Record]) -> None:
        """The checkpoint holds the history too, so that the two cannot disagree after a crash."""
        if not ranks.leads():
            return
        header = {"format": CHECKPOINT_FORMAT, "version": VERSION}
        buffer = io.BytesIO()
        torch.save({**header, "history": history, "state": dict(state)}, buffer)
        write_atomically(self.path / CHECKPOINT_FILE, buffer.getvalue())
        lines = "".join(f"{json.dumps(record)}\n" for record in history)
        write_atomically(self.path / HISTORY_FILE, lines)

    def log(self, record: Record) -> None:
        if self.tensorboard and ranks.leads():
            from torch.utils.tensorboard import SummaryWriter

            with SummaryWriter(str(self.path / "tensorboard")) as board:
                for name, value in record.items():
                    if isinstance(value, float):
                        board.add_scalar(name, value, record["epoch"])

    def restore(self) -> tuple[dict[str, Any], list[Record]] | None:
        return ranks.on_leader(lambda: read_checkpoint(self.path))
