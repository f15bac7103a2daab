"""A run's data: which images it learns from, and which it is tested on."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from acatool.data.collection import Collection
from acatool.data.images import Images, Statistics, evenly, measure
from acatool.data.names import distinct
from acatool.data.reading import PixelRange, Reading, warn_if_cropped
from acatool.data.seen import (
    HELD_OUT,
    SeenImages,
    TestSplit,
    even_split,
    outside_groups_of,
    split_by_content,
    warn_of_copies_in_two_classes,
    without_held_out,
    without_trained,
)
from acatool.data.stores import Resident, as_read
from acatool.errors import UserError, brief, require_whole
from acatool.plan.layers import Size


@dataclass(frozen=True, kw_only=True)
class Data:
    name: str  # what `--data` takes to open it again
    classes: tuple[str, ...]
    train: Images
    validation: Images | None  # α's, if the data has a split for it
    open_test: Callable[[], TestSplit]  # on demand, so that a search never reads it
    test_name: str
    statistics: Statistics
    flip: bool  # whether a mirror image shows the same class
    fingerprint: str
    seen: SeenImages  # with all of `train`, even where a limit leaves some of it out
    hidden: Images | None = None  # training images whose labels --labels has taken away
    unlabelled: Images | None = None  # from a folder of their own
    held_out: Mapping[str, Images] = field(default_factory=dict)
    crop_fraction: float = 1
    pixel_range: PixelRange | None = None

    def unlabelled_count(self) -> int:
        return sum(len(each) for each in (self.hidden, self.unlabelled) if each)

    def __str__(self) -> str:
        return (
            f"{self.name} ({len(self.train):,} training images of {self.train.size}, "
            f"{len(self.classes)} classes)"
        )


def _fingerprint(source: Collection, splits: Sequence[Images]) -> str:
    content = hashlib.sha256(repr(list(source.classes)).encode())
    for split in splits:
        _, as_stored = split.digests().T
        images = split.rows if source.changeable else as_stored
        content.update(repr((split.labels.tolist(), images.tolist())).encode())
    return content.hexdigest()[:16]


def divide(
    source: Collection, reading: Reading, seen: SeenImages, *, chooses_on_validation: bool = False
) -> Data:
    """Use the splits that the source has, and hold a test split out if it has none."""
    if len(source.classes) < 2:
        raise UserError(
            f"{source.name} has only the class {brief(source.classes[0])}. Give two or more."
        )
    pool, own_test = source.open_train(), source.own_test()
    validation = source.open_validation() if source.open_validation else None
    if not source.open_test:  # then any val split is the test
        validation = None
    held_out = {}
    if own_test:
        train = without_held_out(pool, seen)
    elif source.published or source.changeable or reading.rules.held_out_by == "place":
        train, held_out["test"] = even_split(pool)
    else:
        train, held_out["test"] = split_by_content(pool, seen, source.classes, reading.rules)
    if isinstance(pool, Resident) and reading.sides and not source.reopen:
        warn_if_cropped(pool.size, Size(pool.size.channels, *reading.sides))
    warn_of_copies_in_two_classes(pool, source.classes)
    if validation:
        validation = outside_groups_of(validation, train)
    test_name, open_whole_test = own_test or (HELD_OUT, lambda: held_out["test"])
    seen = seen.with_trained(train)
    if validation and chooses_on_validation:
        seen = seen.with_trained(validation)

    @cache
    def open_test() -> TestSplit:
        whole = as_read(open_whole_test(), reading)
        is_standard = source.published and own_test is not None
        return without_trained(whole, test_name, seen, published=is_standard)

    compared = [pool, validation] if validation and not source.changeable else [pool]
    if reading.rules.held_out_by == "pixels":  # another JPEG decoder might hold others out
        compared.append(train)
    return Data(
        name=source.name,
        classes=distinct(source.classes),
        train=as_read(train, reading),
        validation=as_read(validation, reading) if validation else None,
        open_test=open_test,
        test_name=test_name,
        statistics=source.statistics or measure(train),
        # Colour images are taken for photographs; grey ones are often writing.
        flip=train.size.channels > 1 if source.flip is None else source.flip,
        fingerprint=_fingerprint(source, compared),
        seen=replace(seen, complete=seen.complete and not source.changeable),
        held_out=held_out,
        crop_fraction=source.crop_fraction,
        pixel_range=source.pixel_range,
    )


def limited(data: Data, limit: int, seed: int) -> Data:
    require_whole("--limit, which gives each class an image,", limit, len(data.classes), 10**12)
    return replace(data, train=evenly(data.train, limit, seed))
