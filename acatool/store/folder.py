"""A run's folder while the run holds it."""

import io
import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any, Protocol, Self

import torch
from filelock import FileLock, Timeout

from acatool import ranks
from acatool.errors import UserError, within
from acatool.files import PathLike, as_json, check_format, write_atomically, write_json
from acatool.genotype.sources import HISTORY_FILE
from acatool.genotype.stored import SETTINGS_FILE, read_settings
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
from acatool.store.migration import stored_record
from acatool.store.record import RunRecord

SPLITS_FORMAT = "acatool.splits"


def fresh_folder(kind: str) -> Path:
    """Make the first free folder of this kind under ./runs."""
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
    taken = [name for name in RUN_FILES if (folder / name).exists()]
    # Checked after `taken`, since another shard may create the run between the two checks.
    if resume and (folder / SETTINGS_FILE).exists():
        return
    if taken:
        cure = ", or add --resume to continue it" if SETTINGS_FILE in taken else ""
        raise UserError(f"{folder} already holds a run ({taken[0]}). Choose another --out{cure}.")


def read_splits(folder: PathLike | None) -> dict[str, list[Any]]:
    """Return the members of each split that the run in a folder made, by the split's name."""
    if folder is None or not Path(folder, SPLITS_FILE).exists():
        return {}
    file = Path(folder, SPLITS_FILE)
    with within(file):
        try:
            stored = dict(json.loads(file.read_bytes()))
        except (ValueError, TypeError, RecursionError) as error:
            raise UserError("it is damaged, so the run's own split is not known.") from error
        check_format(stored, SPLITS_FORMAT, VERSION)
    return {name: members for name, members in stored.items() if isinstance(members, list)}


class Board(Protocol):
    """Where a run's history is written as it grows, for TensorBoard."""

    def write(self, history: Sequence[Record]) -> None: ...

    def close(self) -> None: ...


class RunFolder:
    """The folder of a run, locked against other processes until the end of its `with` block.

    Under torchrun every rank holds one, and only the leader touches the disk.
    """

    def __init__(
        self,
        record: RunRecord,
        splits: Mapping[str, list[Any]],
        out: PathLike | None,
        *,
        resume: bool,
        open_board: Callable[[Path, RunRecord], Board] | None = None,
    ) -> None:
        """Start a run in `out`, or with `resume` take up the one that is there."""
        if open_board and not find_spec("tensorboard"):
            raise UserError("--tensorboard needs its package. Run `pip install tensorboard`.")
        self.record, self.open_board = record, open_board
        self.board: Board | None = None
        self.lock: FileLock | None = None
        try:
            self.path = ranks.on_leader(lambda: self._open(splits, out, resume))
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.board:
            self.board.close()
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

    def _data_places(self) -> dict[str, Any]:
        """Say where the data is, also as seen from the run, since the two may move together."""
        options = self.record.options
        places = {name: options.get(name) for name in ("data", "data_dir", "images")}
        if Path(options["data"]).is_absolute():
            with suppress(ValueError):  # on another drive
                places["data_from_run"] = os.path.relpath(options["data"], self.path.resolve())
        return places

    def _open(self, splits: Mapping[str, list[Any]], out: PathLike | None, resume: bool) -> Path:
        self.path = fresh_folder(self.record.kind) if out is None else Path(out)
        self._take_lock()
        check_free(out, resume=resume)
        stored = stored_record(self.path)
        if stored is None:
            write_json(self.path / SETTINGS_FILE, self.record.to_dict() | self._data_places())
        elif stored.options["data"] != self.record.options["data"]:
            write_json(self.path / SETTINGS_FILE, read_settings(self.path) | self._data_places())
        if splits and not (self.path / SPLITS_FILE).exists():
            header = {"format": SPLITS_FORMAT, "version": VERSION}
            write_atomically(self.path / SPLITS_FILE, json.dumps({**header, **splits}) + "\n")
        return self.path

    def save(self, state: Mapping[str, Any], history: list[Record]) -> None:
        """Write the checkpoint. It holds the history too, so a crash cannot part the two."""
        if not ranks.leads():
            return
        header = {"format": CHECKPOINT_FORMAT, "version": VERSION}
        buffer = io.BytesIO()
        torch.save({**header, "history": history, "state": dict(state)}, buffer)
        write_atomically(self.path / CHECKPOINT_FILE, buffer.getvalue())
        lines = "".join(f"{as_json(record, indent=None)}\n" for record in history)
        write_atomically(self.path / HISTORY_FILE, lines)

    def log(self, history: Sequence[Record]) -> None:
        """Bring TensorBoard's file up to date, if that was asked for."""
        if self.open_board and ranks.leads():
            self.board = self.board or self.open_board(self.path / "tensorboard", self.record)
            self.board.write(history)

    def restore(self) -> tuple[dict[str, Any], list[Record]] | None:
        """Return the checkpoint's state and history on every rank, if there is one."""
        return ranks.on_leader(lambda: read_checkpoint(self.path))
