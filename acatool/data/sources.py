"""Opening data by name, by path or as a Dataset."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from torch.utils.data import Dataset

from acatool.config.options import DataOptions, absolute
from acatool.data.arrays import DATASET_PREFIX, open_datasets, open_npz
from acatool.data.images import Images, ImageSource, without_labels
from acatool.data.listings import (
    Reading,
    image_files,
    list_folder,
    make_listing,
    open_listings,
)
from acatool.data.originals import DIGITS, DOWNLOADS, open_digits, open_named, open_originals
from acatool.data.preprocessing import Preprocessing
from acatool.data.sheets import TABLE_SUFFIXES
from acatool.data.stores import Resident
from acatool.data.tables import NO_GROUPS, list_table, list_tables_in, table_flags
from acatool.errors import UserError, unknown
from acatool.files import PathLike

DEFAULT_FOLDER = "data"
DATA_OPTIONS = tuple(DataOptions.__annotations__)

DataSource = PathLike | Dataset[Any] | Mapping[str, Dataset[Any]]


def data_options(options: Mapping[str, Any]) -> DataOptions:
    """Pick what a dictionary of options says about data, check it, and spell it as it is stored."""
    given = {key: options[key] for key in DATA_OPTIONS if options.get(key) is not None}
    for key in given.keys() - {"data"}:
        given[key] = absolute(given[key]) if key == "images" else str(given[key])
    if "group_by" in given and "group_column" in given:
        raise UserError("give --group-column or --group-by, and not both.")
    return cast(DataOptions, given)


def _open(options: DataOptions, preprocessing: Preprocessing, reading: Reading) -> ImageSource:
    for_testing, strict = reading.for_testing, reading.strict
    data, folder = options.get("data", DIGITS), options.get("data_dir")
    if not isinstance(data, str | os.PathLike):
        return open_datasets(data, preprocessing, for_testing, strict)
    typed = os.fspath(data)
    path = Path(typed).expanduser()
    name = typed.lower().replace("_", "-").replace("cifar-", "cifar")
    if name == DIGITS:
        return open_digits()
    if name in DOWNLOADS and not (folder is None and path.is_dir()):
        return open_named(name, Path(folder or DEFAULT_FOLDER).expanduser())
    if path.is_dir():
        if originals := open_originals(path):
            return originals
        listers = list_tables_in(path, options, strict) or list_folder(path, strict)
    elif path.is_file():
        if not path.name.lower().endswith(TABLE_SUFFIXES):
            return open_npz(path, preprocessing, for_testing)
        listers = list_table(path, options, strict)
    elif typed.startswith(DATASET_PREFIX):
        raise UserError("this run trained on a torch Dataset. Name its test images as the data.")
    elif path.suffix or len(path.parts) > 1:
        raise UserError(
            f"{typed} does not exist. Give a folder, a .csv or .npz file, or a data set's name."
        )
    else:
        raise unknown("data set or folder", typed, [DIGITS, *DOWNLOADS])
    return open_listings(str(path.resolve()), listers, preprocessing, reading)


def open_images(
    options: Mapping[str, Any],
    preprocessing: Preprocessing | None = None,
    reading: Reading | None = None,
    opened: ImageSource | None = None,
) -> ImageSource:
    """Open the data that the `DataOptions` among the options name, by default the digits.

    The source has the data's own classes, and the options' rule for groups if they give one.
    The same data, already `opened`, is not checked again.
    """
    given, asked = data_options(options), preprocessing or Preprocessing()
    reading, flags = reading or Reading(), table_flags(given)
    if "group_column" in given or "group_by" in given:
        column = None if given.get("group_column") == NO_GROUPS else given.get("group_column")
        asked = replace(asked, group_column=column, group_by=given.get("group_by"))
    elif asked.group_column is not None:
        given["group_column"] = asked.group_column
    if asked.group_by or reading.for_testing or not reading.strict:  # no table need then ask
        given.setdefault("group_column", NO_GROUPS)
    if opened and opened.reopen:
        source = opened.reopen(asked)
    elif opened and isinstance(opened.open(), Resident):
        source = opened
    else:
        source = _open(given, asked, reading)
    flags += ["--group-by"] if "group_by" in given else []
    if flags and not source.reopen:
        raise UserError(f"{flags[0]} is for image files, and {source.name} holds arrays.")
    found = source.preprocessing
    filled = replace(
        asked,
        classes=found.classes,
        stretches=asked.stretches and found.stretches,
        crop_fraction=found.crop_fraction or 1,
        pixel_range=found.pixel_range,
        flip=found.flip if asked.flip is None else asked.flip,
    )
    return replace(source, preprocessing=filled)


def open_unlabelled(folder: PathLike, preprocessing: Preprocessing) -> Images:
    """Read all images below a folder, without labels or groups."""
    root = Path(folder).expanduser()
    files = image_files(root) if root.is_dir() else []
    if not files:
        raise UserError(f"--unlabelled names {folder}, which is no folder with images.")
    listing = make_listing(root, [(file.relative_to(root), "", None) for file in files])
    listers = {"train": lambda: listing}
    source = open_listings(str(root), listers, preprocessing.ungrouped(), Reading())
    return without_labels(source.open())
