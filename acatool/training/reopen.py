"""Opening data for a trained model: the images that it has not seen, in its class numbers."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from acatool.console import warn
from acatool.data.collection import Collection
from acatool.data.identity import UNKNOWN, SeenImages
from acatool.data.images import Images, Statistics, measure
from acatool.data.names import distinct, matched
from acatool.data.sources import DIGITS, DIGITS_SIZE, DataSource, open_collection
from acatool.data.splits import HELD_OUT, TestSplit, even_split, without_trained
from acatool.data.stores import as_read
from acatool.errors import UserError, brief
from acatool.files import PathLike
from acatool.genotype.stored import SETTINGS_FILE, read_settings
from acatool.models.model import ModelCard
from acatool.plan.shape import Shape
from acatool.training.runs import SPLITS_FILE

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

    def run_settings(self) -> dict[str, Any]:
        if self.file and (self.file.parent / SETTINGS_FILE).exists():
            return read_settings(self.file.parent)
        return {}

    def _has_statistics_of(self, train: Images) -> bool:
        ours, theirs = torch.tensor(self.statistics), torch.tensor(measure(train))
        return ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=1e-6, atol=0)

    def _names_held_out(self) -> set[str]:
        if self.file is None or not (self.file.parent / SPLITS_FILE).exists():
            return set()
        members = json.loads((self.file.parent / SPLITS_FILE).read_bytes()).get("test", ())
        return {name for name in members if isinstance(name, str)}  # a row's number tells nothing

    def seen_in(self, source: Collection) -> SeenImages:
        """A model without a record held an even fifth out. Its normalisation was measured on the
        rest, and so shows whether this is still that data."""
        if self.card.seen is not None:
            return self.card.seen
        if source.own_test():
            return UNKNOWN
        pool = source.open_train()
        if pool.labels.bincount().max() > 1:
            train, test = even_split(pool)
            if self._has_statistics_of(train):
                return SeenImages(train.digests(), test.digests())
        names = self._names_held_out()
        held = torch.tensor([name in names for name in pool.members()])
        if held.any():
            return SeenImages(pool.digests()[~held], pool.digests()[held], complete=False)
        return UNKNOWN


def _data_of_run(run: Mapping[str, Any], file: Path | None, shape: Shape) -> str:
    if "data" not in run or file is None:
        if shape.input != DIGITS_SIZE:
            raise UserError(f"the network takes {shape.input} images. Name its data with --data.")
        return DIGITS
    moved_along = file.parent / run.get("data_from_run", run["data"])
    has_moved = not Path(run["data"]).exists() and moved_along.exists()
    return str(moved_along if has_moved else run["data"])


def _unseen(source: Collection, seen: SeenImages) -> TestSplit:
    if own_test := source.own_test():
        name, open_test = own_test
        return without_trained(open_test(), name, seen.trained, published=source.published)
    pool = source.open_train()
    if source.changeable:
        return TestSplit(even_split(pool)[1], HELD_OUT)
    known = torch.isin(pool.digests(), seen.trained)
    if known.all():
        return without_trained(pool, HELD_OUT, seen.trained, published=False)
    return TestSplit(pool.select(~known), HELD_OUT if seen.complete or known.any() else ALL)


def _in_numeric_order(names: Sequence[str]) -> list[int]:
    """Their places. As text, 10 would come before 2."""
    if all(map(str.isdecimal, names)):
        return sorted(range(len(names)), key=lambda place: int(names[place]))
    return list(range(len(names)))


def _class_numbers(source: Collection, labels: list[int], classes: Sequence[str]) -> list[int]:
    """The model's number for each class of the data. `labels` are those that need one."""
    names = distinct(source.classes)
    places = matched(names, classes)
    strangers = [names[label] for label in labels if places[label] is None]
    is_numbered = any(all(map(str.isdecimal, each)) for each in (names, classes))
    if None in places and is_numbered and len(names) == len(classes):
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
    run, reading = history.run_settings(), history.card.reading(shape.input)
    if data is None:
        data = _data_of_run(run, history.file, shape)
    source = open_collection(data, folder or run.get("data_dir"), reading)
    seen = history.seen_in(source)
    test = _unseen(source, seen)
    numbers = _class_numbers(source, test.images.labels.unique().tolist(), history.card.classes)
    images = as_read(test.images, reading)
    images = replace(images, labels=torch.tensor(numbers)[images.labels])
    if not seen.complete or source.changeable:
        warn(UNKNOWN_PAST)
    return Reopened(source, TestSplit(images, test.name), run.get("seed", 0))
