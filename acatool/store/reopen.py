"""Opening data for a trained model: the images that it has not seen, in its class numbers."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import torch

from acatool.config.options import DataOptions, absolute
from acatool.console import say, warn
from acatool.data.arrays import DATASET_PREFIX
from acatool.data.images import Images, ImageSource, Statistics, evenly
from acatool.data.listings import Reading
from acatool.data.names import distinct, matched
from acatool.data.originals import DIGITS_SIZE
from acatool.data.preprocessing import Preprocessing
from acatool.data.seen import SeenImages, apart_from, read_seen
from acatool.data.sources import data_options, open_images
from acatool.data.splits import TestSplit, unseen_test
from acatool.data.stores import as_read
from acatool.errors import UserError, brief
from acatool.genotype.model import Genotype
from acatool.store.files import SEEN_FILE, read_result
from acatool.store.migration import stored_record
from acatool.store.model import ModelCard
from acatool.store.old_data import open_as_released, seen_by_older_search, seen_without_record
from acatool.store.record import DATA_RULES, RunRecord

VALIDATION = "validation"
GROUP_OPTIONS = {"group_column", "group_by"}
UNKNOWN_PAST = (
    "it cannot be known which images these weights were trained on. "
    "If some are among those tested, the figures are too good."
)


class TrainedModel(Protocol):
    """A `Model`, or one that is ready to run in torch or in onnxruntime."""

    @property
    def card(self) -> ModelCard: ...

    @property
    def file(self) -> Path | None: ...

    def preprocessing(self) -> Preprocessing: ...

    def statistics(self) -> Statistics: ...


def run_of(model: TrainedModel) -> RunRecord | None:
    """Read the run that holds a model's file, if there is one."""
    return stored_record(model.file.parent) if model.file else None


def _data_of(run: RunRecord, folder: Path) -> DataOptions:
    """Return what a run has stored about its data, which may have moved along with its folder."""
    data = run.options["data"]
    moved_along = folder / (run.data_from_run or data)
    has_moved = not Path(data).exists() and moved_along.exists()
    return data_options({**run.options, "data": str(moved_along) if has_moved else data})


def inherited_data(run: RunRecord, folder: Path, given: DataOptions) -> DataOptions:
    """Complete what a user says about data with what the run in a folder has stored.

    Its own data is read as the run read it. Other image files keep its rule for groups, or a
    patient who trained there could be tested on here.
    """
    own: dict[str, Any] = dict(_data_of(run, folder))
    data = given.get("data", own["data"])
    is_path = isinstance(data, str | Path)
    if not is_path or absolute(data) != absolute(own["data"]):
        are_files = is_path and Path(data).exists() and Path(data).suffix.lower() != ".npz"
        kept = {"data_dir", *GROUP_OPTIONS} if are_files else {"data_dir"}
        own = {key: own[key] for key in kept & own.keys()}
    replaced = GROUP_OPTIONS if GROUP_OPTIONS & given.keys() else ()
    return data_options({key: own[key] for key in own if key not in replaced} | dict(given))


def seed_of(model: TrainedModel) -> int:
    """Return the seed of the run that holds a model, or else 0."""
    run = run_of(model)
    return int(run.options["seed"]) if run else 0


def seen_by_model(model: TrainedModel, source: ImageSource) -> SeenImages:
    """Return the images that a model has seen: by its record, or else as far as can be told."""
    folder = model.file.parent if model.file else None
    return model.card.seen or seen_without_record(source, model.statistics(), folder)


def seen_by_search(genotype: Genotype, source: ImageSource) -> SeenImages:
    """Return the images that chose a genotype, as the folder that it came from knows them."""
    origin = genotype.origin
    for folder in (origin, origin / "search", origin.parent / "search") if origin else ():
        if record := read_result(folder, SEEN_FILE):
            return read_seen(record)
        run = stored_record(folder)
        if run and run.kind == "search":
            return seen_by_older_search(
                run.data_rules, run.inputs["data_fingerprint"], folder, source
            )
    return SeenImages()


def _in_numeric_order(names: Sequence[str]) -> list[int]:
    """Sort the names' places by their numbers. As text, 10 would come before 2."""
    if all(map(str.isdecimal, names)):
        return sorted(range(len(names)), key=lambda place: int(names[place]))
    return list(range(len(names)))


def _are_places(names: Sequence[str]) -> bool:
    """Tell whether the names only count the classes, from 0 or from 1."""
    numbers = sorted(int(name) for name in names if name.isdecimal())
    return numbers in (list(range(len(names))), list(range(1, len(names) + 1)))


def _class_numbers(source: ImageSource, labels: list[int], card: ModelCard) -> list[int]:
    """Return the model's number for each class of the data. `labels` must all have one."""
    classes = card.classes
    names = distinct(source.classes)
    places = matched(names, classes)
    strangers = [names[label] for label in labels if places[label] is None]
    # Another program's weights name no classes, and have them in the order of their data set.
    is_foreign = card.seen is not None and not card.seen.complete and set(names).isdisjoint(classes)
    only_counts = _are_places(classes) and (_are_places(names) or is_foreign)
    if None in places and len(names) == len(classes) and only_counts:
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
            f"Its classes are {brief(list(classes), 200)}. Give the data's classes those names."
        )
    return [place or 0 for place in places]


def _open_for(model: TrainedModel, options: Mapping[str, Any]) -> ImageSource:
    """Open the data that the options name. The model's own is read as its run read it."""
    given = data_options(options)
    run, preprocessing = run_of(model), model.preprocessing()
    if run is None or model.file is None:
        size = preprocessing.size_for(DIGITS_SIZE)
        if "data" not in given and size != DIGITS_SIZE:
            raise UserError(f"the network takes {size} images. Name its data with --data.")
        return open_images(given, preprocessing, Reading(for_testing=True))
    folder = model.file.parent
    inherited = inherited_data(run, folder, given)
    data, own = inherited["data"], _data_of(run, folder)["data"]
    is_path = isinstance(data, str | Path)
    is_own = absolute(data) == absolute(own) if is_path else own.startswith(DATASET_PREFIX)
    rules = run.data_rules if is_own else DATA_RULES
    return open_as_released(rules, inherited, preprocessing, Reading(for_testing=True))


def _training_images(model: TrainedModel, source: ImageSource, seen: SeenImages) -> Images | None:
    """Find the images that a model trained on: in this data, or else in its run's."""
    if source.published or source.changeable or not len(seen.trained):
        return None
    pool = source.open()
    if not seen.has_trained_on(pool).any() and run_of(model):
        with suppress(UserError, OSError):
            pool = _open_for(model, {}).open()
    return pool.select(seen.has_trained_on(pool))


def _for_model(model: TrainedModel, source: ImageSource, split: TestSplit) -> TestSplit:
    """Bring a split to a model's image size and class numbers."""
    numbers = _class_numbers(source, split.images.labels.unique().tolist(), model.card)
    images = as_read(split.images, source.preprocessing)
    if images.size != split.images.size:
        say(f"The images are {split.images.size}, and are brought to the model's {images.size}.")
    return TestSplit(replace(images, labels=torch.tensor(numbers)[images.labels]), split.name)


def _test_in(model: TrainedModel, source: ImageSource) -> TestSplit:
    seen = seen_by_model(model, source)
    test = _for_model(
        model, source, unseen_test(source, seen, _training_images(model, source, seen))
    )
    if not seen.complete or source.changeable:
        warn(UNKNOWN_PAST)
    return test


def open_test(model: TrainedModel, options: Mapping[str, Any]) -> tuple[ImageSource, TestSplit]:
    """Open data for a model, by default its run's, and return the images to test it on too."""
    source = _open_for(model, options)
    return source, _test_in(model, source)


def open_validation(model: TrainedModel, options: Mapping[str, Any]) -> TestSplit:
    """Return images that neither trained a model's weights nor test it, or else its test.

    They are the data's val split, if it also has a test, or else those that calibrated the model.
    """
    source = _open_for(model, options)
    if {"val", "test"} <= source.splits.keys():
        images = apart_from(source.open("val"), source.open())
    else:
        images = source.open().select(seen_by_model(model, source).has_calibrated_on(source.open()))
    if not len(images):
        return _test_in(model, source)
    return _for_model(model, source, TestSplit(images, VALIDATION))


def reference_and_test(source: ImageSource, test: Images, count: int) -> tuple[Images, Images]:
    """Return at most `count` images to calibrate on, and test images that are none of them."""
    others = apart_from(source.open(), test)
    if len(others):
        return as_read(evenly(others, count, 0), source.preprocessing), test
    reference = evenly(test, min(count, len(test) // 2), 0)
    test = apart_from(test, reference)
    if not (len(reference) and len(test)):
        raise UserError("this needs some images to calibrate on, and others to test on.")
    return reference, test
