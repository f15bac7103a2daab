"""Opening data for a trained model: the images that it has not seen, in its class numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from acatool.console import warn
from acatool.data.collection import Collection
from acatool.data.images import Statistics
from acatool.data.names import distinct, matched
from acatool.data.seen import (
    HELD_OUT,
    SeenImages,
    TestSplit,
    even_split,
    read_seen,
    without_trained,
)
from acatool.data.sources import DIGITS, DIGITS_SIZE, DataSource, open_collection
from acatool.data.stores import as_read
from acatool.errors import UserError, brief
from acatool.files import PathLike
from acatool.genotype.model import Genotype
from acatool.models.model import ModelCard
from acatool.plan.shape import Shape
from acatool.runs.description import Description
from acatool.runs.files import SEEN_FILE, read_result
from acatool.runs.migration import (
    release_of,
    seen_by_older_search,
    seen_without_record,
    stored_description,
)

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
class Reopened:
    source: Collection
    test: TestSplit
    seed: int  # the run's


def reopen(
    history: ModelHistory, shape: Shape, data: DataSource | None, folder: PathLike | None
) -> Reopened:
    """By default the data of the run that holds the model."""
    run, reading = history.run(), history.card.reading(shape.input)
    from_zero = release_of(run).data_rules.labels_from_zero
    reading = replace(reading, rules=replace(reading.rules, labels_from_zero=from_zero))
    if data is None:
        data = _data_of_run(history, shape)
    source = open_collection(data, folder or history.data_dir(), reading)
    seen = history.seen_in(source)
    test = _unseen(source, seen)
    numbers = _class_numbers(source, test.images.labels.unique().tolist(), history.card.classes)
    images = as_read(test.images, reading)
    images = replace(images, labels=torch.tensor(numbers)[images.labels])
    if not seen.complete or source.changeable:
        warn(UNKNOWN_PAST)
    return Reopened(source, TestSplit(images, test.name), run.seed if run else 0)
