"""Finding the image files that a table's cells name: by path, by name, or by a bare id."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path

from acatool.data.folders import HIDDEN, MAX_DEPTH
from acatool.data.names import split_named
from acatool.data.pictures import SUFFIXES
from acatool.errors import UserError, brief

MAX_CELL = 1024  # characters of a path


def is_picture(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def _key(text: str) -> str:
    """macOS stores an accent as a character of its own, and Windows ignores case."""
    return unicodedata.normalize("NFC", text).casefold()


@dataclass
class Disk:
    starts: Sequence[Path]  # where a path may begin
    searched: Path  # below which a name is looked for
    known: dict[str, list[Path]] = field(default_factory=dict)

    @cached_property
    def by_ending(self) -> dict[str, list[Path]]:
        """Each picture under every ending of its path, with and without its suffix."""
        index: dict[str, list[Path]] = defaultdict(list)
        for folder, inner, names in os.walk(self.searched, followlinks=True):
            above = [_key(part) for part in Path(folder).relative_to(self.searched).parts]
            inner[:] = sorted(
                name for name in inner if not name.startswith(HIDDEN) and len(above) < MAX_DEPTH
            )
            for name in sorted(filter(is_picture, names)):
                path = Path(folder, name)
                for last in () if name.startswith(HIDDEN) else (name, name.rpartition(".")[0]):
                    for first in range(len(above) + 1):
                        index["/".join([*above[first:], _key(last)])].append(path)
        return dict(index)

    def at_path(self, cell: str) -> list[Path]:
        """As the cell spells it, which needs no search."""
        if "." not in cell or len(cell) > MAX_CELL:
            return []
        paths = (start / cell.replace("\\", "/") for start in self.starts)
        return list(islice(filter(os.path.isfile, paths), 1))

    def find(self, cell: str) -> list[Path]:
        """All the files that it may mean."""
        if cell not in self.known:
            ending = _key(cell.replace("\\", "/").removeprefix("./"))
            self.known[cell] = self.at_path(cell) or self.by_ending.get(ending, [])
        return self.known[cell]

    def split_of(self, file: Path) -> str | None:
        """As the outermost of its folders that speaks of one has it."""
        folders = (
            file.parent.relative_to(self.searched).parts
            if file.is_relative_to(self.searched)
            else ()
        )
        return next(filter(None, map(split_named, folders)), None)

    def one(self, cell: str, split: str | None) -> Path:
        """Of several files, the one in a folder of its own split."""
        found = self.find(cell)
        if not found:
            raise UserError(
                f"there is no file {brief(cell)} in or below {self.searched.resolve()}. "
                "If the images lie elsewhere, name their folder with --images."
            )
        if len(found) > 1:
            found = [file for file in found if split and self.split_of(file) == split] or found
        if len(found) > 1:
            raise UserError(
                f"{brief(cell)} could be {found[0]} or {found[1]}. "
                "Name the images' folder with --images, or give whole paths."
            )
        return found[0]
