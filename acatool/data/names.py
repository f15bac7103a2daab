"""What people call their splits and their classes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from acatool.console import warn
from acatool.errors import UserError, brief

USUAL_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
SPLIT_WORDS = {
    **USUAL_SPLIT_NAMES,
    **dict.fromkeys(("dev", "devel", "development", "validate"), "val"),
    **dict.fromkeys(("eval", "evaluation", "holdout", "heldout"), "test"),
}


def object_to(message: str, strict: bool) -> None:
    """Refuse doubtful data. A run that an older release began on it goes on, with a warning."""
    if strict:
        raise UserError(message)
    warn(message)


def words_of(name: str) -> list[str]:
    """Split a name into words: `seg_train`, `TrainImages` and `train2017` all have `train`."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def split_named(name: str) -> str | None:
    """Return `train`, `val` or `test`, if the name speaks of exactly one of them."""
    words = (re.sub(r"(?<=.)(set|data|images)$", "", word) for word in words_of(name))
    splits = {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


def distinct(classes: Sequence[str]) -> tuple[str, ...]:
    """Number repeated names, as in `crane (2)`, since classes are matched by name."""
    times: Counter[str] = Counter()
    names = []
    for name in classes:
        times[name] += 1
        names.append(name if times[name] == 1 else f"{name} ({times[name]})")
    return tuple(names)


def numbered(labels: Sequence[object], classes: Sequence[object], split: str) -> Tensor:
    """Return each label's place among the training `classes`, and refuse any other."""
    numbers = {name: number for number, name in enumerate(classes)}
    if strangers := [label for label in labels if label not in numbers]:
        raise UserError(
            f"the class {brief(strangers[0])} of the {split} split has no training images. "
            "Add some, or remove the class."
        )
    return torch.tensor([numbers[label] for label in labels])


def _loosely(name: str) -> str:
    name = name.strip().casefold()
    return name.lstrip("0") or "0" if name.isdecimal() else name


def matched(classes: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """Find each class among the `known`. Case and leading zeros count only to tell two apart."""
    exact = {name: place for place, name in enumerate(known)}
    loose = {_loosely(name): place for place, name in enumerate(known)}
    if len(loose) < len(known) or len(set(map(_loosely, classes))) < len(classes):
        loose = {}
    return [exact.get(name, loose.get(_loosely(name))) for name in classes]


def _bare(name: str) -> str:
    """Return a name without accents, case, separators and leading zeros."""
    letters = unicodedata.normalize("NFKD", _loosely(name))
    return re.sub(r"[\u0300-\u036f]|(?<=\D)[\s_-](?=.)", "", letters)


def twins(names: Sequence[str], spelling: Callable[[str], str]) -> Iterator[tuple[str, str]]:
    """Yield the pairs of different names that have one `spelling`."""
    firsts: dict[str, str] = {}
    for name in dict.fromkeys(names):
        first = firsts.setdefault(spelling(name), name)
        if first != name and len(name) + len(first) > 2:  # `A` and `a` are letters to tell apart
            yield first, name


def check_spellings(classes: Sequence[str], strict: bool) -> None:
    """Refuse two classes whose names differ only in their spelling."""
    for one, other in twins(classes, _bare):
        object_to(
            f"{brief(one)} and {brief(other)} are probably the same class. "
            "Merge them under one name, or name two more distinctly.",
            strict,
        )
