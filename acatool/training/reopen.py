"""Opening data again for a trained network: by default its run's, with its own class numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from acatool.console import warn
from acatool.data.sources import DIGITS, DataSource, open_data
from acatool.data.splits import Data, Images
from acatool.errors import UserError, brief
from acatool.files import PathLike
from acatool.genotype.stored import SETTINGS_FILE, read_settings
from acatool.plan.shape import Shape


def settings_beside(file: Path | None) -> dict[str, Any]:
    return read_settings(file.parent) if file and (file.parent / SETTINGS_FILE).exists() else {}


def data_of_run(
    run: Mapping[str, Any], shape: Shape, data: DataSource | None, data_dir: PathLike | None
) -> Data:
    source = run.get("data", DIGITS) if data is None else data
    resizes = run.get("image_size") or (isinstance(source, str | Path) and Path(source).is_dir())
    sides = f"{shape.input.height}x{shape.input.width}" if resizes else None
    opened = open_data(source, data_dir or run.get("data_dir"), sides)
    changed = opened.name == run.get("data") and opened.fingerprint != run["data_fingerprint"]
    if changed and opened.held_out:
        warn("the data has changed since the run, which may have trained on these held-out images.")
    return opened


def labelled_for(data: Data, shape: Shape, classes: Sequence[str]) -> Images:
    """The test split, labelled as the network numbers its classes."""
    test = data.open_test()
    if test.size != shape.input:
        raise UserError(
            f"the network takes {shape.input} images, and {data.name} has {test.size}. "
            "Name its data with --data."
        )
    numbers = {name: number for number, name in enumerate(classes)}
    if all(name in numbers for name in data.classes):
        return replace(test, labels=torch.tensor([numbers[n] for n in data.classes])[test.labels])
    unnamed = any(all(map(str.isdecimal, names)) for names in (data.classes, classes))
    if not unnamed or len(data.classes) != shape.classes:
        stranger = next(name for name in data.classes if name not in numbers)
        raise UserError(
            f"the network has no class {brief(stranger)}, which {data.name} has. "
            "Name its data with --data."
        )
    return test
