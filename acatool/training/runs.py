"""Run folders: settings, history and checkpoints."""

import io
import json
import platform
from collections.abc import Mapping
from importlib.metadata import version
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any

import torch

from acatool import __version__, ranks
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
# If any of these is in a folder, starting a run there could overwrite something.
RUN_FILES = (
    *(SETTINGS_FILE, CHECKPOINT_FILE, HISTORY_FILE, RESULT_FILE, GENOTYPE_FILE, MODEL_FILE),
    *(SPLITS_FILE, DIAGRAM_FILE, ONNX_FILE, REPORT_FILE, DESIGN_FILE, TABLE_FILE, PLOT_FILE),
)
# Recorded, but free to change when a run resumes.
CIRCUMSTANCES = (
    "versions",
    "device",
    "data_dir",
    "ranks",
    "cuda_graph",
    "changes",
    "title",
    "note",
)
UNPRINTABLE = {
    "genotype": "it trains another genotype",
    "data_fingerprint": "its training images or their labels have changed",
}

Record = dict[str, Any]


def read_history(folder: Path) -> list[Record]:
    path = folder / HISTORY_FILE
    return list(map(json.loads, path.read_bytes().splitlines())) if path.exists() else []


def read_result(folder: Path, name: str = RESULT_FILE) -> Record:
    """Empty until the run has finished."""
    if not (path := folder / name).exists():
        return {}
    result: Record = json.loads(path.read_bytes())
    with within(path):
        check_format(result, str(RESULT_HEADER["format"]), VERSION)
    return result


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
    """Under torchrun every rank holds one, and only the leader touches the disk."""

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
        self.tensorboard = tensorboard
        self.path = ranks.on_leader(lambda: self._open(out, settings, held_out, resume))

    def _open(
        self,
        out: PathLike | None,
        settings: Mapping[str, Any],
        held_out: Mapping[str, list[Any]],
        resume: bool,
    ) -> Path:
        check_free(out, resume=resume)
        self.path = _fresh_folder(settings["kind"]) if out is None else Path(out)
        if (self.path / SETTINGS_FILE).exists():
            self._require_same(read_settings(self.path), json.loads(json.dumps(settings)))
        else:
            versions = {"acatool": __version__, "python": platform.python_version()}
            versions |= {name: version(name) for name in ("torch", "numpy")}
            header = {"format": RUN_FORMAT, "version": RUN_VERSION}
            write_json(self.path / SETTINGS_FILE, {**header, **settings, "versions": versions})
        if held_out:
            header = {"format": "acatool.splits", "version": VERSION}
            write_atomically(self.path / SPLITS_FILE, json.dumps({**header, **held_out}) + "\n")
        return self.path

    def _require_same(self, stored: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        for name, value in settings.items():
            # A setting that the folder lacks came with a later release, and cannot be compared.
            if name in CIRCUMSTANCES or (before := stored.get(name, value)) == value:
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
        return ranks.on_leader(self._read_checkpoint)

    def _read_checkpoint(self) -> tuple[dict[str, Any], list[Record]] | None:
        path = self.path / CHECKPOINT_FILE
        if not path.exists():
            return None
        with within(path):
            checkpoint = load_tensors(path)
            check_format(checkpoint, CHECKPOINT_FORMAT, VERSION)
        return checkpoint["state"], checkpoint["history"]
