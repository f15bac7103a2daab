"""A run's data: which images it learns from, and which it is tested on."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import torch
from torch import Tensor

from acatool.console import say, warn
from acatool.data.collection import Collection
from acatool.data.identity import SeenImages
from acatool.data.images import Images, Statistics, evenly, hold_out, measure
from acatool.data.names import distinct
from acatool.data.reading import PixelRange, Reading
from acatool.data.stores import as_read
from acatool.errors import UserError, brief, require_whole

TEST_EVERY, TEST_SEED = 5, 0  # not the run's seed, so that no run trains on another's test images
HELD_OUT, TRAINING = "held-out", "training"


@dataclass(frozen=True)
class TestSplit:
    images: Images
    name: str  # test, val or held-out; or `training`, if there are no others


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
    held_out: Mapping[str, Images] = field(default_factory=dict)
    crop_fraction: float = 1
    pixel_range: PixelRange | None = None

    def __str__(self) -> str:
        return (
            f"{self.name} ({len(self.train):,} training images of {self.train.size}, "
            f"{len(self.classes)} classes)"
        )


def even_split(pool: Images) -> tuple[Images, Images]:
    """A fifth of each class. Any change to the pool draws it afresh, so it is for fixed sets."""
    return hold_out(pool, TEST_EVERY, TEST_SEED)


def _held_by_content(pool: Images, seen: SeenImages, classes: Sequence[str]) -> Tensor:
    """Each image's side follows from that image alone, unless a side would then be empty."""
    digests = pool.digests()
    is_free = ~torch.isin(digests, seen.trained)
    held = (digests % TEST_EVERY == 0) | torch.isin(digests, seen.held_out)
    held &= is_free
    for label in _absent(pool.labels[~held], len(classes)):
        say(f"The class {brief(classes[label])} has too few images to hold any out.")
        held &= ~torch.isin(digests, digests[pool.labels == label])
    if not held.any():  # a handful of images: take one of each class that can spare it
        for label in range(len(classes)):
            own = pool.labels == label
            if len(digests[own].unique()) > 1 and (own & is_free).any():
                held |= digests == digests[own & is_free].min()
    if not held.any() or held.all():
        raise UserError("no class has a second, new image to hold out. Give more images.")
    return held


def _absent(labels: Tensor, classes: int) -> list[int]:
    absent: list[int] = (labels.bincount(minlength=classes) == 0).nonzero().flatten().tolist()
    return absent


def without_trained(test: Images, name: str, trained: Tensor, *, published: bool) -> TestSplit:
    """No image is scored as held out if the model could learn from it, or from a copy of it."""
    known = torch.isin(test.digests(), trained)
    count = int(known.sum())
    if not count:
        return TestSplit(test, name)
    if count == len(test):
        warn("the model trained on all of these images, so its figures say nothing of new ones.")
        return TestSplit(test, TRAINING)
    copies = f"{count:,} of the {len(test):,} {name} images are copies of training images"
    if published:
        warn(f"{copies}. They stay in, so that the figures compare with published ones.")
        return TestSplit(test, name)
    warn(f"{copies}, and are left out.")
    return TestSplit(test.select(~known), name)


def _without_held_out(train: Images, seen: SeenImages) -> Images:
    known = torch.isin(train.digests(), seen.held_out) & ~torch.isin(train.digests(), seen.trained)
    if known.all():
        raise UserError("the model has held all of these images out, so none is left to train on.")
    if known.any():
        say(f"{int(known.sum()):,} training images were held out before, and stay out.")
    return train.select(~known)


def _fingerprint(classes: Sequence[str], splits: Sequence[Images]) -> str:
    content = hashlib.sha256(repr(list(classes)).encode())
    for split in splits:
        content.update(repr((split.labels.tolist(), split.digests().tolist())).encode())
    return content.hexdigest()[:16]


def _fingerprint_of_version_1(classes: Sequence[str], pool: Images) -> str:
    ends = next(pool.fetch([torch.tensor([0, len(pool) - 1])])).numpy().tobytes()
    contents = (
        repr((kind(classes), pool.labels.tolist(), pool.members())) for kind in (list, tuple)
    )
    # The class names came as a list from some sources, and as a tuple from others.
    return " ".join(hashlib.sha256(each.encode() + ends).hexdigest()[:16] for each in contents)


def divide(source: Collection, reading: Reading, seen: SeenImages) -> Data:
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
        train = _without_held_out(pool, seen)
    elif source.published or source.changeable or reading.as_version_1:
        train, held_out["test"] = even_split(pool)
    else:
        held = _held_by_content(pool, seen, source.classes)
        train, held_out["test"] = pool.select(~held), pool.select(held)
    test_name, open_whole_test = own_test or (HELD_OUT, lambda: held_out["test"])
    trained = torch.cat([seen.trained, train.digests()])

    @cache
    def open_test() -> TestSplit:
        whole = as_read(open_whole_test(), reading)
        is_standard = source.published and own_test is not None
        return without_trained(whole, test_name, trained, published=is_standard)

    if source.changeable:
        fingerprint = _fingerprint(source.classes, [replace(pool, all_digests=pool.rows)])
    elif reading.as_version_1:
        fingerprint = _fingerprint_of_version_1(source.classes, pool)
    else:
        fingerprint = _fingerprint(source.classes, [pool, validation] if validation else [pool])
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
        fingerprint=fingerprint,
        seen=replace(seen, trained=trained, complete=seen.complete and not source.changeable),
        held_out=held_out,
        crop_fraction=source.crop_fraction,
        pixel_range=source.pixel_range,
    )


def limited(data: Data, limit: int, seed: int) -> Data:
    require_whole("--limit, which gives each class an image,", limit, len(data.classes), 10**12)
    return replace(data, train=evenly(data.train, limit, seed))
