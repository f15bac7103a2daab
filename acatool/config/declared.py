"""The options of every run, each declared once."""

from pathlib import Path
from typing import Annotated, Any, TypedDict

from acatool.files import PathLike
from acatool.option import Option


def absolute(path: PathLike) -> str:
    """Spell a path so that it means the same from any folder."""
    return str(Path(path).expanduser().resolve())


class DataOptions(TypedDict, total=False):
    """Where the images are, and how their labels and groups are found."""

    data: Annotated[
        Any,  # in Python also a Dataset, or a dictionary of them
        Option(
            "A folder, a table, an .npz file, digits, cifar10, cifar100, svhn or fashion-mnist."
        ),
    ]
    data_dir: Annotated[PathLike, Option("Where named data sets are kept. By default ./data.")]
    images: Annotated[PathLike, Option("The folder of the files that a table lists.")]
    file_column: Annotated[str, Option("The table's column of files, by name or number.")]
    label_column: Annotated[str, Option("The table's column of labels, by name or number.")]
    group_column: Annotated[str, Option("The table's column of patients, specimens or bursts.")]
    group_by: Annotated[str, Option("A regular expression whose first capture is a path's group.")]
