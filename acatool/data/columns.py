"""Which of a table's columns hold the labels and the split. Whatever is in doubt is refused."""

import re
import shlex
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from acatool.console import say, warn
from acatool.data.names import SPLIT_WORDS, USUAL_SPLIT_NAMES, split_named, words_of
from acatool.data.sheets import Sheet, is_picture
from acatool.errors import UserError, brief

# The first pattern that any column matches wins.
LABEL_HEADERS = (
    "label",
    r"(class)?labels?(name)?|class(name)?|category|species|target",
    r"(class|label|category)(id|idx|index|number)",
)
NO_LABEL_HEADER = r"k?folds?|width|height"
SPLIT_HEADER = r"split|set|subset|partition"
SWITCH_HEADER = r"is(train|training|val|valid|validation|test)(image|img)?"  # as fastai's is_valid
YES, NO = ("true", "1", "yes", "y"), ("false", "0", "no", "n", "")
MISSING = ("", "#N/A", "N/A", "n/a", "NA", "<NA>", "nan", "NaN", "null", "NULL")
SLIPS_ONE_IN = 10  # of a one-hot column's cells, at most


class NoLabels(UserError):
    """The table lists images only, as that of a competition's test split does."""


def _splits_in(sheet: Sheet, column: int) -> list[str] | None:
    """Return each row's split, if the column holds it. Where no row says train, a blank does."""
    values, header = sheet.values(column), "".join(words_of(sheet.name(column)))
    switch = re.fullmatch(SWITCH_HEADER, header)
    if switch and all(value.lower() in YES + NO for value in values):
        own = USUAL_SPLIT_NAMES[switch[1]]
        other = "test" if own == "train" else "train"
        return [own if value.lower() in YES else other for value in values]
    named = {value: split_named(value) for value in set(values) if value}
    is_mostly_splits = 2 * sum(bool(named.get(value)) for value in values) > sum(map(bool, values))
    is_plain = len(named) <= len(SPLIT_WORDS) and not any(map(is_picture, named))
    if not named or not (re.fullmatch(SPLIT_HEADER, header) or (is_mostly_splits and is_plain)):
        return None
    if "train" not in named.values():
        named[""] = "train"
    for row, value in zip(sheet.rows, values, strict=True):
        if not named.get(value):
            raise UserError(
                f"line {row.number:,}: a split is train, val or test, not {brief(value)}. "
                f"They are read from {brief(sheet.name(column))}."
            )
    return [str(named[value]) for value in values]


def find_splits(sheet: Sheet, columns: Sequence[int]) -> dict[int, list[str]]:
    """Return the columns that hold the split, which must agree, each with its rows' splits."""
    tried = {each: _splits_in(sheet, each) for each in sheet.headed("split", columns) or columns}
    found = {column: splits for column, splits in tried.items() if splits}
    if len(set(map(tuple, found.values()))) > 1:
        raise UserError(
            f"the split could be in {sheet.show(found)}. Head the right column 'split'."
        )
    return found


def _tidied(sheet: Sheet, column: int) -> list[str]:
    """Return a column's cells, with a spreadsheet's 3.0 as 3."""
    cells = (unicodedata.normalize("NFC", cell) for cell in sheet.values(column))
    return [re.sub(r"^(\d+)[.,]0+$", r"\1", cell) for cell in cells]


def _tick(cell: str) -> float | None:
    """Return 0 or 1, however it is written. A blank is 0."""
    with suppress(ValueError):
        number = float(cell.replace(",", ".") or 0)
        if number in (0, 1):
            return number
    return None


def _one_hot(sheet: Sheet, columns: Sequence[int]) -> list[str] | None:
    """Return each row's ticked class. A column with a slip still counts, or its class would go."""
    ticks = {column: list(map(_tick, sheet.values(column))) for column in columns}
    most_slips = len(sheet.rows) // SLIPS_ONE_IN
    own = [each for each in columns if ticks[each].count(None) <= most_slips]
    if len(own) < 2 or not sheet.header:
        return None
    if len(set(map(sheet.name, own))) < len(own):
        raise UserError("the header must give each one-hot column a name of its own.")
    labels = []
    for place, row in enumerate(sheet.rows):
        if slips := [each for each in own if ticks[each][place] is None]:
            raise UserError(
                f"line {row.number:,} has {brief(row.at(slips[0]))} under "
                f"{brief(sheet.name(slips[0]))}, where one-hot labels have 0 or 1."
            )
        names = [sheet.name(each) for each in own if ticks[each][place]]
        if len(names) > 1:
            raise UserError(
                f"line {row.number:,} has a 1 under both {brief(names[0])} and {brief(names[1])}. "
                "An image has one class. If one column holds it, name that with --label-column."
            )
        labels.append("".join(names))
    return labels


def _is_an_id(sheet: Sheet, column: int) -> bool:
    return words_of(sheet.name(column))[-1:] == ["id"]


def _may_be_labels(sheet: Sheet, column: int) -> bool:
    """A class has several images, and is neither a measurement nor an id."""
    values = set(_tidied(sheet, column)) - {""}
    is_measured = any(re.fullmatch(r"-?\d*[.,]\d+", value) for value in values)
    return 1 < len(values) <= len(sheet.rows) / 2 and not (is_measured or _is_an_id(sheet, column))


def headed_as_labels(sheet: Sheet, columns: Sequence[int]) -> list[int]:
    """Return the columns whose names say that they hold labels."""
    return next(filter(None, (sheet.headed(pattern, columns) for pattern in LABEL_HEADERS)), [])


def find_labels(sheet: Sheet, free: Sequence[int], rivals: Sequence[int]) -> tuple[list[str], str]:
    """Return each row's label, and their origin: one of the `rivals`, or else of the `free`."""
    if not free and not rivals:  # a list of nothing but paths, such as `cat/1.jpg`
        folders = [Path(cell.replace("\\", "/")).parent.name for cell in sheet.values(sheet.files)]
        if all(folders) and len(set(folders)) > 1 and not all(map(split_named, set(folders))):
            return folders, "the files' folders"
    if not rivals:
        free = [each for each in free if any(sheet.values(each))]
        if ticked := _one_hot(sheet, free):
            return ticked, "one-hot columns"
        free = [each for each in free if not sheet.headed(NO_LABEL_HEADER, [each])]
        is_alone = len(free) == 1 and (len(sheet.columns) == 2 or not _is_an_id(sheet, free[0]))
        rivals = free if is_alone else [each for each in free if _may_be_labels(sheet, each)]
    if len(rivals) > 1:
        raise UserError(
            f"the labels could be in {sheet.show(rivals)}. Name one with --label-column."
        )
    if not rivals:
        cure = f"It has {sheet.show(free)}: name one with --label-column."
        raise NoLabels(f"no column holds labels. {cure if free else 'Add one headed label.'}")
    return _tidied(sheet, rivals[0]), f"column {brief(sheet.name(rivals[0]))}"


def check_labels(sheet: Sheet, labels: Sequence[str]) -> None:
    """Count the rows without a label, and refuse two labels that differ by a slip in typing."""
    lines = [row.number for row, each in zip(sheet.rows, labels, strict=True) if each in MISSING]
    if len(lines) == len(labels):
        raise NoLabels("it lists no image with a label.")
    if lines:
        marks = "".join(f", or with {mark}" for mark in MISSING if mark and mark in labels)
        warn(f"left out: rows without a label{marks} ({len(lines):,}), from line {lines[0]}.")
    firsts: dict[str, tuple[int, str]] = {}
    for row, label in zip(sheet.rows, labels, strict=True):
        if label in MISSING:
            continue
        spoken = re.sub(r"[\s\0]|\.$", "", unicodedata.normalize("NFKC", label).casefold())
        line, first = firsts.setdefault(spoken, (row.number, label))
        if first != label and len(label) > 1:  # `A` and `a` are letters to tell apart
            raise UserError(
                f"line {line:,} has the label {brief(first)}, and line {row.number:,} "
                f"{brief(label)}. Spell one class alike, or name two more distinctly."
            )


def go_together(first: Sequence[str], second: Sequence[str]) -> bool:
    """Tell whether two columns part the rows in the same way."""
    return len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=True)))


def suggest_groups(sheet: Sheet, free: Sequence[int], labels: Sequence[str]) -> None:
    """Point to a column of ids that repeat, such as patients', as a rule for groups."""
    for column in free:
        values = sheet.values(column)
        repeats = 1 < len(set(values)) < len(values)
        if _is_an_id(sheet, column) and repeats and not go_together(values, labels):
            name = shlex.quote(sheet.name(column))
            say(f"If rows with one {name} belong together, give --group-column {name}.")
            return
