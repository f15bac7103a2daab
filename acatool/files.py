"""Reading files safely, and writing them so that no reader ever sees a part of one."""

import csv
import hashlib
import io
import json
import os
import shlex
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

from acatool.errors import UserError, brief, parsing

PathLike = str | os.PathLike[str]
MAX_TOML_BYTES = 2**20
REPLACE_TRIES, REPLACE_PAUSE = 100, 0.1  # the second in seconds
COMMENTS = {".py": "# {}\n", ".tex": "% {}\n", ".html": "<!-- {} -->\n"}
STARTS_OF_A_FORMULA = ("=", "+", "-", "@", "\t", "\r")


def _replace(draft: Path, target: Path) -> None:
    """Windows refuses to replace a file while another program reads it, so wait for that."""
    for _ in range(REPLACE_TRIES if sys.platform == "win32" else 0):
        with suppress(PermissionError):
            draft.replace(target)
            return
        time.sleep(REPLACE_PAUSE)
    draft.replace(target)


def write_atomically(path: PathLike, content: bytes | str) -> Path:
    """Replace a file in one step, making its folder if need be."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.part")
    try:
        with draft.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        _replace(draft, target)
    except OSError as error:
        raise UserError(f"cannot write {target}: {error.strerror}.") from error
    finally:
        draft.unlink(missing_ok=True)
    return target


def _signature(content: bytes, suffix: str) -> bytes:
    """Return the first line of a file, by which we know it again as long as nobody edits it."""
    checksum = hashlib.sha256(content).hexdigest()[:8]
    comment = COMMENTS.get(suffix.lower(), COMMENTS[".html"])
    return comment.format(f"Written by acatool, with the checksum {checksum}.").encode()


def require_signed_or_new(path: Path, overwrite: bool) -> None:
    """Refuse to replace a file of the kind that people write, unless it is as we wrote it."""
    if overwrite or not path.is_file():
        return
    first, newline, rest = path.read_bytes().partition(b"\n")
    if first + newline not in (b"", _signature(rest, path.suffix)):
        raise UserError(
            f"{path} is no file of acatool's, or has been edited, and would be lost. "
            "Give another name, or --overwrite."
        )


def write_signed(path: PathLike, text: str, overwrite: bool) -> Path:
    """Write a Python, LaTeX or HTML file, which never replaces a person's work unasked."""
    target, content = Path(path), text.encode()
    require_signed_or_new(target, overwrite)
    return write_atomically(target, _signature(content, target.suffix) + content)


def as_json(value: object, indent: int | None = 2, default: Any = None) -> str:
    """Return a value as JSON, in which NaN and infinity become null."""
    plain = json.loads(json.dumps(value, default=default), parse_constant=lambda _: None)
    return json.dumps(plain, indent=indent)


def write_json(path: PathLike, value: object) -> Path:
    """Write a value to a JSON file atomically."""
    return write_atomically(path, as_json(value) + "\n")


def _as_text(value: object) -> object:
    """Quote a name such as `=cmd`, which a spreadsheet would run as a formula."""
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(STARTS_OF_A_FORMULA)
    return f"'{value}" if is_formula else value


def for_spreadsheet(header: Sequence[str], rows: Iterable[Iterable[object]]) -> bytes:
    """Return a CSV file in which users' names stay text."""
    text = io.StringIO()
    csv.writer(text).writerow(header)
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_as_text, row) for row in rows)
    return text.getvalue().encode(errors="replace")


def require_ours_or_new(path: Path, header: Sequence[str], content: str) -> None:
    """Refuse to replace a CSV file that lacks this header: it may be a user's own labels."""
    if path.suffix.lower() != ".csv":
        raise UserError(f"cannot list the {content} in {path}. End its name in .csv.")
    first = ",".join(header).encode()
    if path.exists() and not first.startswith(path.read_bytes()[: len(first)]):
        raise UserError(f"{path} is there, and is no list of {content}. Choose another name.")


def cache_folder() -> Path:
    """Return the folder for what acatool keeps between runs."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "acatool")


@cache
def _folder_of_this_process() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="acatool-", ignore_cleanup_errors=True)


def writable_cache() -> Path:
    """Return the cache folder or, if that cannot be written, one that lasts for this process."""
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return Path(_folder_of_this_process().name)
    return folder


def split_command(command: str) -> list[str]:
    """Split a command into its words. On Windows a backslash is a part of a path."""
    return shlex.split(command.replace("\\", "\\\\") if sys.platform == "win32" else command)


def shipped_files(name: str, suffix: str) -> dict[str, Path]:
    """Return a shipped folder's files by name. In a clone it lies beside the package."""
    package = Path(__file__).parent
    folder = package / name if (package / name).is_dir() else package.parent / name
    return {path.stem: path for path in sorted(folder.glob(f"*{suffix}"))}


def read_toml(path: Path) -> dict[str, Any]:
    """Read a TOML file, and refuse one that is malformed or too large."""
    with path.open("rb") as file:
        content = file.read(MAX_TOML_BYTES + 1)
    if len(content) > MAX_TOML_BYTES:
        raise UserError(f"{path}: the limit for a TOML file is 1 MiB.")
    with parsing(f"{path} is not TOML in UTF-8"):
        return tomllib.loads(io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read())


def load_tensors(file: Path | BinaryIO) -> dict[str, Any]:
    """Load a dictionary that torch saved, unpacking only tensors and plain values, never code."""
    import torch

    try:
        return dict(torch.load(file, map_location="cpu", weights_only=True).items())
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UserError(
            "this file is damaged, or is not a dictionary of tensors and plain values."
        ) from error


def check_format(header: Mapping[str, Any], name: str, newest: int) -> None:
    """Refuse a stored value that is not of the format `name`, or is of a later version of it."""
    if header.get("format") != name:
        raise UserError(f'"format" must be "{name}", not {brief(header.get("format"))}.')
    version = header.get("version")
    if type(version) is not int or version < 1:
        raise UserError(f'"version" must be a whole number from 1 up, not {brief(version)}.')
    if version > newest:
        raise UserError(
            f"this is {name} version {version}, and this acatool reads up to version {newest}. "
            "Upgrade acatool."
        )
