"""Which of a table's columns hold the labels and the split."""

import re
import unicodedata
from collections.abc import Container, Sequence
from contextlib import suppress
from typing import NamedTuple

from acatool.data.names import SPLIT_WORDS, USUAL_SPLIT_NAMES, split_named, words_of
from acatool.data.tables.cells import Line
from acatool.data.tables.disk import is_picture
from acatool.data.tables.sheet import Sheet, plain
from acatool.errors import UserError, brief

LABEL_HEADER = r"(class)?labels?(name)?|class(name)?|category|species|target"
NUMBERED_LABEL_HEADER = r"(class|label|category)(id|idx|index|number)"
SPLIT_HEADER = r"split|set|subset|partition"
SWITCH_HEADER = r"is(train|training|val|valid|validation|test)(image|img)?"
NO_LABEL_HEADER = r"k?folds?|width|height"
SLIPS_ONE_IN = 10  # of a one-hot column's cells, at most
YES, NO = ("true", "1", "yes", "y"), ("false", "0", "no", "n", "")


class Labels(NamedTuple):
    values: list[str]  # for each row; empty where it has none
    origin: str  # in words


class Splits(NamedTuple):
    values: list[str]  # train, val or test
    column: int


class NoLabels(UserError):
    pass


def _by_switch(sheet: Sheet, column: int) -> list[str] | None:
    """Such as fastai's is_valid."""
    found = re.fullmatch(SWITCH_HEADER, plain(sheet.name(column)))
    values = [value.lower() for value in sheet.values(column)]
    if not found or not set(values) <= {*YES, *NO}:
        return None
    own = USUAL_SPLIT_NAMES[found[1]]
    return [own if value in YES else "test" if own == "train" else "train" for value in values]


def _by_names(sheet: Sheet, column: int) -> list[str] | None:
    """Where no row says train, a blank does."""
    values = sheet.values(column)
    named = {value: split_named(value) for value in set(values) if value}
    if not named:
        return None
    is_mostly_splits = 2 * sum(bool(named.get(value)) for value in values) > sum(map(bool, values))
    is_plain = len(named) <= len(SPLIT_WORDS) and not any(map(is_picture, named))
    if not (sheet.headed(SPLIT_HEADER, [column]) or (is_mostly_splits and is_plain)):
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


def find_splits(sheet: Sheet, columns: Sequence[int], *, by_values: bool) -> Splits | None:
    if not by_values:
        columns = sheet.headed(f"{SPLIT_HEADER}|datasets?", columns)
    found = []
    for column in sheet.headed("split", columns) or columns:
        if values := _by_switch(sheet, column) or _by_names(sheet, column):
            found.append(Splits(values, column))
    if any(each.values != found[0].values for each in found):
        rivals = sheet.choices(each.column for each in found)
        raise UserError(f"the split could be in {rivals}. Head the right column 'split'.")
    return found[0] if found else None


def _tidy(label: str) -> str:
    label = unicodedata.normalize("NFC", label)
    return re.sub(r"^(\d+)[.,]0+$", r"\1", label)  # a spreadsheet's 3.0


def _in_column(sheet: Sheet, column: int) -> Labels:
    return Labels(list(map(_tidy, sheet.values(column))), f"column {brief(sheet.name(column))}")


def _tick(cell: str) -> float | None:
    """0 or 1, however it is written. A blank is 0."""
    with suppress(ValueError):
        if (number := float(cell.replace(",", ".") or 0)) in (0, 1):
            return number
    return None


def _ticked(sheet: Sheet, row: Line, columns: Sequence[int]) -> str:
    for column in columns:
        if _tick(row.at(column)) is None:
            raise UserError(
                f"line {row.number:,} has {brief(row.at(column))} under "
                f"{brief(sheet.name(column))}, where one-hot labels have 0 or 1."
            )
    names = [sheet.name(column) for column in columns if _tick(row.at(column))]
    if len(names) > 1:
        raise UserError(
            f"line {row.number:,} has a 1 under both {brief(names[0])} and {brief(names[1])}. "
            "An image has one class. If one column holds it, name that with --label-column."
        )
    return "".join(names)


def _one_hot(sheet: Sheet, columns: Sequence[int]) -> Labels | None:
    """A column with one slip in it still counts, or its class would vanish."""

    def is_of_ticks(column: int) -> bool:
        others = [value for value in sheet.values(column) if _tick(value) is None]
        return len(others) <= len(sheet.rows) // SLIPS_ONE_IN

    own = list(filter(is_of_ticks, columns))
    if len(own) < 2 or not sheet.header:
        return None
    if len(set(map(sheet.name, own))) < len(own):
        raise UserError(
            f"the line above line {sheet.rows[0].number:,} must give each one-hot column a name "
            "of its own."
        )
    return Labels([_ticked(sheet, row, own) for row in sheet.rows], f"{len(own)} one-hot columns")


def goes_with(first: Sequence[object], second: Sequence[object]) -> bool:
    """Whether two columns part the rows in the same way."""
    return len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=True)))


def _the_one(sheet: Sheet, columns: Sequence[int]) -> Labels:
    """Columns that say the same, such as a class's number and its name, are no rivals."""
    first, *others = map(sheet.values, columns)
    if not all(goes_with(first, other) for other in others):
        raise UserError(
            f"the labels could be in {sheet.choices(columns)}. Name one with --label-column."
        )
    return _in_column(sheet, min(columns, key=lambda column: sheet.rows[0].at(column).isdecimal()))


def _may_be_labels(sheet: Sheet, column: int) -> bool:
    """A class has several images, and is no measurement."""
    values = set(map(_tidy, sheet.values(column))) - {""}
    is_measured = any(re.fullmatch(r"-?\d*[.,]\d+", value) for value in values)
    return 1 < len(values) <= len(sheet.rows) / 2 and not is_measured


def is_an_id(sheet: Sheet, column: int) -> bool:
    return words_of(sheet.name(column))[-1:] == ["id"]


def headed_as_labels(sheet: Sheet, columns: Sequence[int]) -> list[int]:
    patterns = ("label", LABEL_HEADER, NUMBERED_LABEL_HEADER)
    return next(filter(None, (sheet.headed(pattern, columns) for pattern in patterns)), [])


def find_labels(
    sheet: Sheet, columns: Sequence[int], asked: str | None, known: Container[str]
) -> Labels:
    """Among the `columns` without another role. Another split may have made the classes `known`."""
    if asked is not None:
        return _in_column(sheet, sheet.column(asked, "--label-column"))
    if headed := headed_as_labels(sheet, columns):
        return _the_one(sheet, headed)
    columns = [column for column in columns if any(sheet.values(column))]
    if one_hot := _one_hot(sheet, columns):
        return one_hot
    columns = [column for column in columns if not sheet.headed(NO_LABEL_HEADER, [column])]
    if len(columns) == 1 and (sheet.width == 2 or not is_an_id(sheet, columns[0])):
        return _in_column(sheet, columns[0])
    likely = [column for column in columns if _may_be_labels(sheet, column)]
    familiar = [
        column for column in columns if all(value in known for value in sheet.values(column))
    ]
    if rivals := familiar or [column for column in likely if not is_an_id(sheet, column)]:
        return _the_one(sheet, rivals)
    others = f" It has {sheet.choices(columns)}: name one with --label-column." if columns else ""
    raise NoLabels(f"no column holds labels.{others or ' Add one that is headed label.'}")
