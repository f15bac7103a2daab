"""How older releases read and recorded data, as far as their runs and models need it.

`data_rules` is the number that a run has stored.
"""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from acatool.data.arrays import class_names, open_npz
from acatool.data.images import ImageSource, Statistics, measure
from acatool.data.listings import Reading, list_folder, open_listings
from acatool.data.originals import DIGITS, DOWNLOADS, open_originals
from acatool.data.preprocessing import Preprocessing
from acatool.data.seen import UNKNOWN, SeenImages
from acatool.data.sheets import TABLE_SUFFIXES
from acatool.data.sources import data_options, open_images
from acatool.data.splits import Data, even_split, fingerprint_of, split
from acatool.errors import UserError
from acatool.files import PathLike
from acatool.store.files import SPLITS_FILE
from acatool.store.folder import read_splits


def _names_from_zero(values: Any, names: Any) -> tuple[str, ...]:
    """Name the classes as if the labels counted from 0, even where they might count from 1."""
    is_numbered = names is not None and values.dtype.kind in "ui"
    if is_numbered and values[0] > 0 and values[-1] < names.size:
        names = names.ravel()[values]
    return class_names(values, names)


def open_as_released(
    data_rules: int,
    options: Mapping[str, Any],
    preprocessing: Preprocessing,
    reading: Reading,
    opened: ImageSource | None = None,
) -> ImageSource:
    """Open a run's data as its release did. The older ones looked for no tables in a folder."""
    given = data_options(options)
    if data_rules < 4:
        reading = replace(reading, strict=False)
        preprocessing = replace(preprocessing, stretches=False)
    if data_rules == 1:
        preprocessing = replace(preprocessing, eight_bits=True)
    data = given.get("data")
    is_plain_path = isinstance(data, str | os.PathLike) and given.keys() <= {"data", "data_dir"}
    if data_rules < 3 and is_plain_path and not opened:
        path = Path(str(data)).expanduser()
        if path.is_file() and not path.name.lower().endswith(TABLE_SUFFIXES):
            opened = open_npz(path, preprocessing, reading.for_testing, _names_from_zero)
        elif path.is_dir() and str(data) not in (DIGITS, *DOWNLOADS) and not open_originals(path):
            name, listers = str(path.resolve()), list_folder(path, strict=False)
            opened = open_listings(name, listers, preprocessing, reading)
    return open_images(given, preprocessing, reading, opened)


def _first_fingerprints(source: ImageSource) -> list[str]:
    """Compute the first release's fingerprints: its class names were a list, or a tuple."""
    pool = source.open()
    ends = next(pool.fetch([torch.tensor([0, len(pool) - 1])])).numpy().tobytes()
    contents = (
        repr((kind(source.classes), pool.labels.tolist(), pool.members())) for kind in (list, tuple)
    )
    return [hashlib.sha256(each.encode() + ends).hexdigest()[:16] for each in contents]


def fingerprint_for(data_rules: int, stored: str, source: ImageSource, data: Data) -> str:
    """Return a run's `stored` fingerprint if this is still its data, and else the data's own."""
    if data_rules >= 3:
        return data.fingerprint
    has_validation = data.validation and not source.changeable
    compared = [source.open(), source.open("val")] if has_validation else [source.open()]
    forms = {fingerprint_of(source, compared)}
    if data_rules == 1:
        forms.update(_first_fingerprints(source))
    return data.fingerprint if forms.isdisjoint(stored.split()) else stored


def stored_test(data_rules: int, folder: PathLike | None, source: ImageSource) -> list[Any] | None:
    """Return the test images of a resumed run. An older one's cannot be worked out again."""
    members = read_splits(folder).get("test")
    if members is None and data_rules < 3 and not source.test_name:
        raise UserError(
            f"{folder} has no {SPLITS_FILE} that lists its test images, and its data has no test "
            "split. Restore the file or the split, or choose another --out."
        )
    return members


def seen_without_record(
    source: ImageSource, statistics: Statistics, folder: Path | None
) -> SeenImages:
    """Work out which images a model of the first release has seen.

    It held an even fifth out. Its normalisation was measured on the rest, and so shows whether
    this is still that data. If not, the names in its run's folder may tell.
    """
    if source.test_name:
        return UNKNOWN
    pool = source.open()
    if pool.labels.bincount().max() > 1:
        train, test = even_split(pool)
        ours, theirs = torch.tensor(statistics), torch.tensor(measure(train))
        if ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=1e-6, atol=0):
            return SeenImages().with_trained(train).with_held_out(test)
    members = read_splits(folder).get("test") or ()
    names = {name for name in members if isinstance(name, str)}  # a row's number tells nothing
    held = torch.tensor([name in names for name in pool.members()])
    if not held.any():
        return UNKNOWN
    return UNKNOWN.with_trained(pool.select(~held)).with_held_out(pool.select(held))


def seen_by_older_search(
    data_rules: int, fingerprint: str, folder: Path, source: ImageSource
) -> SeenImages:
    """Work out which images a search without a record has seen, if this is still its data."""
    members = read_splits(folder).get("test")
    has_its_test = set(members) <= set(source.open().members()) if members else source.test_name
    if not has_its_test:
        return SeenImages()
    data = split(source, chooses_on_validation=True, test_members=members)
    if fingerprint_for(data_rules, fingerprint, source, data) != fingerprint:
        return SeenImages()
    return data.seen.with_held_out(*data.held_out.values())
