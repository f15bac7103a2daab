"""A run's data: which images it learns from, and which it is tested on."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from acatool.console import say, warn
from acatool.data.images import (
    Images,
    ImageSource,
    Statistics,
    evenly,
    hold_out,
    measure,
    without_labels,
)
from acatool.data.invariance import Invariance, invariance_of
from acatool.data.names import distinct
from acatool.data.near_copies import are_near, clusters
from acatool.data.preprocessing import Preprocessing
from acatool.data.seen import SeenImages, apart_from, copies_among, digests_of_groups
from acatool.data.stores import as_read
from acatool.errors import UserError, brief, require_whole

TEST_EVERY, TEST_SEED = 5, 0  # not the run's seed, so that no run trains on another's test images
HELD_OUT, TRAINING = "held-out", "training"
ALL = "all"  # the name of a test for a model whose past is unknown


@dataclass(frozen=True)
class TestSplit:
    """The images that a model is tested on, and what its results call them."""

    images: Images
    name: str  # test, val, held-out or all; or `training`, if there are no others


@dataclass(frozen=True, kw_only=True)
class Data:
    """The images of one run, divided and at the size that its net takes."""

    name: str  # what `--data` takes to open it again
    preprocessing: Preprocessing  # with nothing left open
    train: Images
    validation: Images | None  # α's, if the data has a split for it
    open_test: Callable[[], TestSplit]  # on demand, so that a search never reads it
    test_name: str
    published: bool  # then its test set stays as it is
    statistics: Statistics
    invariance: Invariance  # which changes leave its classes as they are
    fingerprint: str
    seen: SeenImages  # with all of `train`, even where a limit leaves some of it out
    hidden: Images | None = None  # training images whose labels --labels has taken away
    unlabelled: Images | None = None  # from a folder of their own
    held_out: Mapping[str, Images] = field(default_factory=dict)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.preprocessing.classes

    def unlabelled_count(self) -> int:
        """Count the images that only a teacher can make use of."""
        return sum(len(each) for each in (self.hidden, self.unlabelled) if each)

    def __str__(self) -> str:
        return (
            f"{self.name} ({len(self.train):,} training images of {self.train.size}, "
            f"{len(self.classes)} classes)"
        )


def fingerprint_of(source: ImageSource, splits: Sequence[Images]) -> str:
    """Compute a digest of the classes, labels and images, which a resumed run compares."""
    content = hashlib.sha256(repr(list(source.classes)).encode())
    for part in splits:
        _, as_stored = part.digests().T
        images = part.rows if source.changeable else as_stored
        content.update(repr((part.labels.tolist(), images.tolist())).encode())
    return content.hexdigest()[:16]


def even_split(pool: Images) -> tuple[Images, Images]:
    """Return the rest, and a fifth of each class. Any change to the pool draws it afresh."""
    return hold_out(pool, TEST_EVERY, TEST_SEED)


def _with_clusters(images: Images) -> Images:
    """Mark the near copies among images that have no groups, so that no split parts them."""
    if images.groups() is not None:
        return images
    marks = torch.zeros(len(images.all_digests), dtype=torch.int64)
    marks[images.rows] = images.rows[clusters(images)]
    return replace(images, all_clusters=marks)


def _split_by_content(
    pool: Images, seen: SeenImages, classes: Sequence[str]
) -> tuple[Images, Images]:
    """Choose each image's side by its group alone, or else by the first of its near copies.

    So it keeps its side when other images are added, unless a side would be empty.
    """
    digests, unit = pool.units(), "group"
    assert digests is not None
    if pool.groups() is None:
        digests, unit = pool.all_digests[digests, 0], "distinct image"
    is_free = ~seen.has_trained_on(pool)
    held = is_free & (digests % TEST_EVERY == 0) | seen.has_held_out(pool)
    # An earlier model may know only some of a group's images.
    held = torch.isin(digests, digests[held]) & ~torch.isin(digests, digests[~is_free])
    left_to_train = pool.labels[~held].bincount(minlength=len(classes))
    for label in (left_to_train == 0).nonzero().flatten().tolist():
        say(f"The class {brief(classes[label])} has too few {unit}s to hold any out.")
        held &= ~torch.isin(digests, digests[pool.labels == label])
    if not held.any():  # a handful of images: take one of each class that can spare it
        for label in range(len(classes)):
            own = pool.labels == label
            if len(digests[own].unique()) > 1 and (own & is_free).any():
                more = held | (digests == digests[own & is_free].min())
                keeps_classes = len(pool.labels[~more].unique()) == len(pool.labels.unique())
                held = more if keeps_classes else held
    if not held.any() or held.all():
        raise UserError(f"no class has a second, new {unit} to hold out. Give more {unit}s.")
    return pool.select(~held), pool.select(held)


def split_by_members(images: Images, members: Sequence[Any]) -> tuple[Images, Images]:
    """Return the rest, and the images that a run's splits.json lists, in that order."""
    places = {name: place for place, name in enumerate(images.members())}
    if missing := [name for name in members if name not in places]:
        raise UserError(
            f"the run's images have changed: {len(missing):,} of those that it held out are "
            f"missing, such as {brief(missing[0])}. Put them back, or choose another --out."
        )
    listed = torch.tensor([places[name] for name in members], dtype=torch.int64)
    is_listed = torch.isin(torch.arange(len(images)), listed)
    return images.select(~is_listed), images.select(listed)


def _without(images: Images, unwanted: Tensor, reason: str) -> Images:
    """Drop some images, and warn of how many they are. The `reason` says what they are."""
    if unwanted.any():
        warn(f"{int(unwanted.sum()):,} of the {len(images):,} {reason}, and are left out.")
    return images.select(~unwanted)


def _without_trained(
    test: Images, name: str, seen: SeenImages, trained: Images | None, *, published: bool
) -> TestSplit:
    """Leave out the test images that trained or chose anything, with their copies and groups.

    Near copies are looked for among the `trained` images, where those are at hand.
    """
    known = seen.has_trained_on(test)
    if trained and not published:
        known |= are_near(test, trained)
    if known.all():
        warn(
            "the model trained on all of these images, their near copies or their groups, so its "
            "figures say nothing of new ones."
        )
        return TestSplit(test, TRAINING)
    reason = f"{name} images are copies or near copies of images that trained or chose the net"
    if test.groups() is not None:
        reason += ", or share their groups"
    if published and known.any():
        warn(
            f"{int(known.sum()):,} of the {len(test):,} {reason}. They stay in, so that the "
            "figures compare with published ones."
        )
        return TestSplit(test, name)
    return TestSplit(_without(test, known, reason), name)


def _warn_of_copies_in_two_classes(images: Images, classes: Sequence[str]) -> None:
    labels = images.labels.tolist()
    torn = [each for each in copies_among(images) if len({labels[place] for place in each}) > 1]
    if not torn:
        return
    one_a_class = list({labels[place]: place for place in torn[0]}.values())[:2]
    pair = zip(images.select(torch.tensor(one_a_class)).members(), one_a_class, strict=True)
    first, second = (f"{brief(name)} in {brief(classes[labels[place]])}" for name, place in pair)
    warn(f"identical images are in two classes ({len(torn):,}), such as {first} and {second}.")


def split(
    source: ImageSource,
    seen: SeenImages | None = None,
    *,
    chooses_on_validation: bool = False,
    test_members: Sequence[Any] | None = None,
    invariance: Invariance | None = None,
) -> Data:
    """Use the splits that the source has, and hold a test split out if it has none.

    `seen` is the past of the weights or genotype that the run starts from. A resumed run that held
    its test out gives the `test_members`, and gets exactly those. The `invariance` may be known
    from the same data at another size.
    """
    if len(source.classes) < 2:
        raise UserError(
            f"{source.name} has only the class {brief(source.classes[0])}. Give two or more."
        )
    seen, asked, pool = seen or SeenImages(), source.preprocessing, source.open()
    if not (source.published or source.changeable):
        pool = _with_clusters(pool)
    own_test = source.test_name if test_members is None else None
    validation = source.open("val") if own_test and "val" in source.splits else None
    if own_test == "val":  # it was only read to find its faults now
        validation = None
    held_out = {}
    if test_members is not None:
        train, held_out["test"] = split_by_members(pool, test_members)
    elif own_test:
        known = seen.has_held_out(pool)
        if known.all():
            raise UserError("the model has held all of these images out, so none can train.")
        if known.any():
            say(f"{int(known.sum()):,} training images were held out before, and stay out.")
        train = pool.select(~known)
    elif source.published or source.changeable:
        train, held_out["test"] = even_split(pool)
    else:
        train, held_out["test"] = _split_by_content(pool, seen, source.classes)
    _warn_of_copies_in_two_classes(pool, source.classes)
    ours, theirs = validation.groups() if validation else None, train.groups()
    if validation and ours is not None and theirs is not None:
        shared = torch.isin(ours, theirs)
        validation = _without(validation, shared, "val images are of a group that trains")
    seen = seen.with_trained(train)
    if validation and chooses_on_validation:
        seen = seen.with_trained(validation)

    @cache
    def open_test() -> TestSplit:
        whole = source.open(own_test) if own_test else held_out["test"]
        is_standard = source.published and own_test is not None
        trained = None if source.published or source.changeable else train
        test = _without_trained(whole, own_test or HELD_OUT, seen, trained, published=is_standard)
        return replace(test, images=as_read(test.images, asked))

    # With the training images, since another JPEG decoder might hold others out.
    compared = [pool, validation, train] if validation and not source.changeable else [pool, train]
    # Colour images are taken for photographs; grey ones are often writing.
    flip = train.size.channels > 1 if asked.flip is None else asked.flip
    resized = as_read(train, asked)
    if source.published:
        invariance = Invariance(flip=True, brightness=False)
    keeps = invariance or invariance_of(resized)
    found = replace(asked, classes=distinct(source.classes), flip=flip and keeps.flip)
    return Data(
        name=source.name,
        preprocessing=found.at(resized.size),
        train=resized,
        validation=as_read(validation, asked) if validation else None,
        open_test=open_test,
        test_name=own_test or HELD_OUT,
        published=source.published,
        statistics=source.statistics or measure(train),
        invariance=keeps,
        fingerprint=fingerprint_of(source, compared),
        seen=replace(seen, complete=seen.complete and not source.changeable),
        held_out=held_out,
    )


def unseen_test(source: ImageSource, seen: SeenImages, trained: Images | None) -> TestSplit:
    """Return the test for a trained model: the source's own, or else all that did not train.

    Near copies of the `trained` images are left out of it.
    """
    if name := source.test_name:
        return _without_trained(source.open(name), name, seen, trained, published=source.published)
    pool = source.open()
    if source.changeable:
        return TestSplit(even_split(pool)[1], HELD_OUT)
    known = seen.has_trained_on(pool)
    name = HELD_OUT if seen.complete or known.any() else ALL
    unseen = pool if known.all() else pool.select(~known)
    return _without_trained(unseen, name, seen, trained, published=False)


def limited(data: Data, limit: int, seed: int) -> Data:
    """Keep at most `limit` training images, evenly over the classes."""
    require_whole("--limit, which gives each class an image,", limit, len(data.classes), 10**12)
    return replace(data, train=evenly(data.train, limit, seed))


def with_few_labels(data: Data, count: int, seed: int) -> Data:
    """Keep `count` labels, evenly over the classes, and hide the rest. A val split goes too."""
    require_whole("--labels, which gives each class an image,", count, len(data.classes), 10**12)
    if count > len(data.train):
        raise UserError(f"--labels {count:,} is more than the {len(data.train):,} training images.")
    few = replace(data, train=evenly(data.train, count, seed), validation=None)
    hidden = apart_from(replace(data.train, all_groups=None), few.train)
    keeps = data.invariance if data.published else invariance_of(few.train)
    reads = replace(data.preprocessing, flip=data.preprocessing.flip and keeps.flip)
    return replace(
        few, hidden=without_labels(hidden) or None, invariance=keeps, preprocessing=reads
    )


def _are_of_groups(images: Images, groups: Tensor, pattern: str | None) -> Tensor:
    """Tell for each file whether its path names one of the groups: by the pattern, or in words."""
    are_named = []
    for path in images.members():
        if pattern:
            names = [found[min(found.re.groups, 1)] or "" for found in re.finditer(pattern, path)]
        else:  # each run of up to three words, as a table might have named a group
            words = re.split(r"([\W_]+)", path)
            starts = range(0, len(words), 2)
            names = [
                "".join(words[start : start + length]) for start in starts for length in (1, 3, 5)
            ]
        are_named.append(bool(torch.isin(digests_of_groups(names), groups).any()))
    return torch.tensor(are_named)


def with_unlabelled(data: Data, images: Images) -> Data:
    """Add unlabelled images, but none that copies a labelled one or is of a held-out group.

    Any labelled image may yet be held out, to calibrate or to choose.
    """
    held_out = [each for each in (data.open_test().images, data.validation) if each]
    kept = images.select(~data.seen.has_held_out(images))
    kept = apart_from(kept, *held_out, *filter(None, (data.train, data.hidden)))
    groups = [own for each in held_out if (own := each.groups()) is not None]
    if groups and kept:
        kept = kept.select(~_are_of_groups(kept, torch.cat(groups), data.preprocessing.group_by))
    if copies := len(images) - len(kept):
        say(
            f"{copies:,} of the unlabelled images are left out, since they copy a labelled image "
            "or are of a held-out group."
        )
    digests = hashlib.sha256(kept.digests()[:, 1].numpy().tobytes()).hexdigest()[:16]
    return replace(
        data,
        unlabelled=kept or None,
        seen=data.seen.with_trained(kept),
        fingerprint=f"{data.fingerprint}+{digests}",
    )
