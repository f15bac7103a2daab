"""Opening data for a trained model: the images that it has not seen, in its class numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from acatool.console import warn
from acatool.data.collection import Collection
from acatool.data.hints import Hints
from acatool.data.images import Images, Statistics, evenly
from acatool.data.names import distinct, matched
from acatool.data.reading import Reading
from acatool.data.seen import (
    HELD_OUT,
    SeenImages,
    TestSplit,
    apart_from,
    even_split,
    read_seen,
    without_trained,
)
from acatool.data.sources import DIGITS, DIGITS_SIZE, DataSource, open_collection
from acatool.data.stores import as_read
from acatool.errors import UserError, brief
from acatool.files import PathLike
from acatool.genotype.model import Genotype
from acatool.plan.shape import Shape
from acatool.store.description import Description
from acatool.store.files import SEEN_FILE, read_result
from acatool.store.migration import (
    release_of,
    seen_by_older_search,
    seen_without_record,
    stored_description,
)
from acatool.store.model import ModelCard

ALL = "all"  # the name of a test of which nothing is known
UNKNOWN_PAST = (
    "it cannot be known which images these weights were trained on. "
    "If some are among those tested, the figures are too good."
)


@dataclass(frozen=True, kw_only=True)
class ModelHistory:
    """What there is to go by, to tell which images a model has seen."""

    card: ModelCard
    statistics: Statistics  # those that it normalises with
    file: Path | None

    def run(self) -> Description | None:
        return stored_description(self.file and self.file.parent)

    def data_dir(self) -> str | None:
        run = self.run()
        return run.circumstances.data_dir if run else None

    def seen_in(self, source: Collection) -> SeenImages:
        folder = self.file.parent if self.file else None
        return self.card.seen or seen_without_record(source, self.statistics, folder)


def seen_by_search(genotype: Genotype, source: Collection) -> SeenImages:
    """The images that chose a genotype, as the folder that it came from knows them."""
    origin = genotype.origin
    for folder in (origin, origin / "search", origin.parent / "search") if origin else ():
        if record := read_result(folder, SEEN_FILE):
            return read_seen(record)
        if (search := stored_description(folder)) and search.kind == "search":
            return seen_by_older_search(search, source)
    return SeenImages()


def _data_of_run(history: ModelHistory, shape: Shape) -> str:
    run = history.run()
    if run is None or history.file is None:
        if shape.input != DIGITS_SIZE:
            raise UserError(f"the network takes {shape.input} images. Name its data with --data.")
        return DIGITS
    data = run.circumstances.data
    moved_along = history.file.parent / (run.circumstances.data_from_run or data)
    has_moved = not Path(data).exists() and moved_along.exists()
    return str(moved_along if has_moved else data)


def _unseen(source: Collection, seen: SeenImages) -> TestSplit:
    if own_test := source.own_test():
        name, open_test = own_test
        return without_trained(open_test(), name, seen, published=source.published)
    pool = source.open_train()
    if source.changeable:
        return TestSplit(even_split(pool)[1], HELD_OUT)
    known = seen.has_trained_on(pool)
    if known.all():
        return without_trained(pool, HELD_OUT, seen, published=False)
    return TestSplit(pool.select(~known), HELD_OUT if seen.complete or known.any() else ALL)


def _in_numeric_order(names: Sequence[str]) -> list[int]:
    """Their places. As text, 10 would come before 2."""
    if all(map(str.isdecimal, names)):
        return sorted(range(len(names)), key=lambda place: int(names[place]))
    return list(range(len(names)))


def _are_places(names: Sequence[str]) -> bool:
    """Whether they only count the classes, from 0 or from 1, and so name nothing."""
    numbers = sorted(int(name) for name in names if name.isdecimal())
    return numbers in (list(range(len(names))), list(range(1, len(names) + 1)))


def _pair_in_order(ours: Sequence[str], theirs: Sequence[str]) -> bool:
    """Other numbers are names, such as angles. So are those that both sides use."""
    counted = [_are_places(ours), _are_places(theirs)]
    share_none = set(ours).isdisjoint(theirs)
    return len(ours) == len(theirs) and (all(counted) or (any(counted) and share_none))


def _class_numbers(source: Collection, labels: list[int], classes: Sequence[str]) -> list[int]:
    """The model's number for each class of the data. `labels` are those that need one."""
    names = distinct(source.classes)
    places = matched(names, classes)
    strangers = [names[label] for label in labels if places[label] is None]
    if None in places and _pair_in_order(names, classes):
        pairs = dict(zip(_in_numeric_order(names), _in_numeric_order(classes), strict=True))
        shown = (f"{names[ours]} = {classes[theirs]}" for ours, theirs in list(pairs.items())[:3])
        warn(
            "the data and the model name their classes differently, so they are paired in "
            f"order: {', '.join(shown)} and so on."
        )
        return [pairs[label] for label in range(len(names))]
    if strangers:
        raise UserError(
            f"the network has no class {brief(strangers[0])}, which {source.name} has. "
            "Name its data with --data."
        )
    return [place or 0 for place in places]


@dataclass(frozen=True)
class AskedData:
    """What a user says of the data for a trained model. All of it may be left to its run."""

    source: DataSource | None = None
    folder: PathLike | None = None
    hints: Hints = field(default_factory=Hints)


def _is_at(data: DataSource, place: str) -> bool:
    return isinstance(data, str | Path) and Path(data).expanduser().resolve() == Path(place)


@dataclass(frozen=True)
class Reopened:
    source: Collection
    test: TestSplit
    seed: int  # the run's

    def reference_and_test(self, count: int, reading: Reading) -> tuple[Images, Images]:
        """At most so many of the model's own kind of images, and test images that are others."""
        test = self.test.images
        others = apart_from(self.source.open_train(), test)
        if len(others):
            return as_read(evenly(others, count, 0), reading), test
        reference = evenly(test, min(count, len(test) // 2), 0)
        test = apart_from(test, reference)
        if not (len(reference) and len(test)):
            raise UserError("this needs some images to calibrate on, and others to test on.")
        return reference, test


def reopen(history: ModelHistory, shape: Shape, asked: AskedData) -> Reopened:
    """By default the data of the run that holds the model, read as that run read it."""
    run, reading = history.run(), history.card.reading(shape.input)
    data, hints = (
        _data_of_run(history, shape) if asked.source is None else asked.source,
        asked.hints,
    )
    rules = replace(reading.rules, labels_from_zero=release_of(run).data_rules.labels_from_zero)
    if run and (asked.source is None or _is_at(data, run.circumstances.data)):
        rules = replace(rules, infers_tables=release_of(run).data_rules.infers_tables)
        hints = replace(Hints(**run.circumstances.hints), **hints.given())
    reading = replace(reading, rules=rules, hints=hints)
    source = open_collection(data, asked.folder or history.data_dir(), reading)
    seen = history.seen_in(source)
    test = _unseen(source, seen)
    numbers = _class_numbers(source, test.images.labels.unique().tolist(), history.card.classes)
    images = as_read(test.images, reading)
    images = replace(images, labels=torch.tensor(numbers)[images.labels])
    if not seen.complete or source.changeable:
        warn(UNKNOWN_PAST)
    return Reopened(source, TestSplit(images, test.name), run.seed if run else 0)
