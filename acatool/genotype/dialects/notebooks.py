"""Jupyter notebooks: JSON, with code and printed text in lists of lines."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from acatool.errors import UserError
from acatool.genotype.dialects.found import FoundGenotypes

Finder = Callable[[str], FoundGenotypes | None]


def is_notebook(text: str) -> bool:
    return '"cell_type"' in text and '"cells"' in text


def _joined(lines: Any) -> str:
    return "".join(lines) if isinstance(lines, list) else str(lines)


def _printed(cell: dict[str, Any]) -> Iterator[str]:
    for output in cell.get("outputs", ()):
        yield _joined(output.get("text") or output.get("data", {}).get("text/plain", ""))


def _parts(text: str) -> tuple[str, str, str]:
    """The code, what it printed, and the prose."""
    try:
        notebook, _ = json.JSONDecoder().raw_decode(text, text.index("{"))
        cells = notebook["cells"]
        code = [cell for cell in cells if cell["cell_type"] == "code"]
        prose = [cell for cell in cells if cell["cell_type"] != "code"]
        return (
            "\n".join(_joined(cell["source"]) for cell in code),
            "\n".join(each for cell in code for each in _printed(cell)),
            "\n".join(_joined(cell["source"]) for cell in prose),
        )
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"this notebook is damaged or cut short ({error}).") from error


def _together(written: FoundGenotypes, printed: FoundGenotypes) -> FoundGenotypes:
    def read(index: int) -> Any:
        in_code = index < written.count
        return written.read(index) if in_code else printed.read(index - written.count)

    count = written.count + printed.count
    names = written.names | {"printed": written.count + (printed.default or -1) % printed.count}
    remark = f": {written.count:,} in its code and {printed.count:,} in its outputs"
    return FoundGenotypes(count, read, names, default=None, remark=remark)


def find_in_notebook(text: str, find: Finder) -> FoundGenotypes | None:
    code, outputs, prose = _parts(text)
    written, printed = find(code), find(outputs)
    if not (written and printed):
        return written or printed or find(prose)
    known = [written.read(index) for index in range(written.count)]
    if all(printed.read(index) in known for index in range(printed.count)):  # mere echoes
        return written
    return _together(written, printed)
