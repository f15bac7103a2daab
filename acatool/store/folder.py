"""A run's folder while the run holds it."""

import io
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any, Self

import torch
from filelock import FileLock, Timeout

from acatool import ranks
from acatool.config.options import Options
from acatool.errors import UserError, within
from acatool.files import PathLike, as_json, write_atomically, write_json
from acatool.genotype.sources import HISTORY_FILE
from acatool.genotype.stored import SETTINGS_FILE, read_settings
from acatool.store.description import Description, require_same
from acatool.store.files import (
    CHECKPOINT_FILE,
    CHECKPOINT_FORMAT,
    LOCK_FILE,
    RUN_FILES,
    SPLITS_FILE,
    VERSION,
    Record,
    read_checkpoint,
)
from acatool.store.migration import stored_description


def fresh_folder(kind: str) -> Path:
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
        self, description: Description, held_out: Mapping[str, list[Any]], options: Options
    ) -> None:
        """Start a run in `options.out`, or with `resume` take up the one that is there."""
        if options.tensorboard and not find_spec("tensorboard"):
            raise UserError("--tensorboard needs its package. Run `pip install tensorboard`.")
        self.description, self.tensorboard = description, options.tensorboard
        self.lock: FileLock | None = None
        try:
            self.path = ranks.on_leader(lambda: self._open(held_out, options))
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

    def _places(self) -> dict[str, Any]:
        """Where the data is; also as seen from the run, since the two may be moved together."""
        now = self.description.circumstances
        places = {"data": now.data, "data_dir": now.data_dir}
        if Path(now.data).is_absolute():
            with suppress(ValueError):  # on another drive
                places["data_from_run"] = os.path.relpath(now.data, self.path.resolve())
        return places

    def _open(self, held_out: Mapping[str, list[Any]], options: Options) -> Path:
        out = options.out
        self.path = fresh_folder(self.description.kind) if out is None else Path(out)
        self._take_lock()
        check_free(out, resume=options.resume)
        if stored := stored_description(self.path):
            with within(f"cannot resume {self.path}"):
                require_same(stored, self.description)
            if stored.circumstances.data != self.description.circumstances.data:
                write_json(self.path / SETTINGS_FILE, read_settings(self.path) | self._places())
        else:
            write_json(self.path / SETTINGS_FILE, self.description.to_dict() | self._places())
        if held_out:
            header = {"format": "acatool.splits", "version": VERSION}
            write_atomically(self.path / SPLITS_FILE, json.dumps({**header, **held_out}) + "\n")
        return self.path

    def save(self, state: Mapping[str, Any], history: list[Record]) -> None:
        """The checkpoint holds the history too, so that the two cannot disagree after a crash."""
        if not ranks.leads():
            return
        header = {"format": CHECKPOINT_FORMAT, "version": VERSION}
        buffer = io.BytesIO()
        torch.save({**header, "history": history, "state": dict(state)}, buffer)
        write_atomically(self.path / CHECKPOINT_FILE, buffer.getvalue())
        lines = "".join(f"{as_json(record, indent=None)}\n" for record in history)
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
