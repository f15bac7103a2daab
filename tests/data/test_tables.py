"""Labels in a CSV file."""

from pathlib import Path

import pytest

import acatool
from acatool.data.sources import open_data
from tests.helpers import fill

CLASSES = ("cat", "grúa, gris")


@pytest.fixture
def rows():
    fill("set/images", 30, classes=CLASSES)
    files = sorted(Path("set/images").glob("*/*"), reverse=True)
    return [(file.relative_to("set").as_posix(), file.parent.name) for file in files]


def table(rows, header="file,label", form='"{}","{}"'):
    return "\n".join([header, *(form.format(*row) for row in rows)]) + "\n"


def opened(text, encoding="utf-8"):
    Path("set/labels.csv").write_bytes(text.encode(encoding))
    return open_data("set/labels.csv")


SAVED_AS = {
    "plain": table,
    "excel": lambda rows: "\ufeff" + table(rows, "File Name;Class", "{};{}").replace("\n", "\r\n"),
    "tabs": lambda rows: table(rows, "label\timage_path", "{1}\t{0}"),
    "title and blanks": lambda rows: (
        "My birds,,\n\n" + table(rows, "PATH,Label,", '"{}","{}",\n,,')
    ),
    "no header": lambda rows: table(rows, ""),
    "unknown header": lambda rows: table(rows, "Datei,Art"),
    "an index": lambda rows: table(rows, ",filename,label,notes", '7, "{}", "{}",blurred'),
    "backslashes": lambda rows: table(rows).replace("/", "\\"),
    "a row twice": lambda rows: table([*rows, rows[0]]),
    "an empty split column": lambda rows: table(rows, "file,label,split"),
}


@pytest.mark.parametrize("saved", SAVED_AS)
def test_a_list_gives_what_the_folder_gives(saved, rows):
    data, folder = opened(SAVED_AS[saved](rows)), open_data("set/images")
    assert (data.classes, data.fingerprint) == (CLASSES, folder.fingerprint)


def test_a_split_column(rows, capsys):
    splits = ["Train", "train ", "validation", "TEST", "training"] * 6
    listed = [(*row, split) for row, split in zip(rows, splits, strict=True)]
    data = opened(table([*listed, ("new.png", "", "test")], "file,label,split", '"{}","{}",{}'))
    assert (len(data.train), len(data.validation), len(data.open_test().images)) == (18, 6, 6)
    assert "rows without a label (1)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text + "images/gone.png,cat", "line 32: there is no file"),
        (lambda text: text + "images/cat/0.png,dog", "disagree on 'images/cat/0.png'"),
        (lambda text: text + "images/cat/0.png,Cat", "'cat', and line 32 'Cat'"),
        (lambda text: text + "images/cat/0.png,cat,tabby", "more values than the header"),
        (lambda text: text.replace("label", "class,category", 1), "could both be the label"),
        (
            lambda text: text.replace("label", "label,split", 1) + "images/cat/0.png,cat,train",
            "a split is",
        ),
        (lambda text: text + "images/cat/0.png,cat.", "'cat', and line 32 'cat.'"),
        (lambda text: "file,split\nimages/cat/0.png,train", "names of splits"),
        (lambda text: "a,b\n1,2", "no header"),
    ],
)
def test_a_fault_is_named(change, cause, rows):
    with pytest.raises(acatool.UserError, match=cause):
        opened(change(table(rows)))


def test_another_encoding_is_named(rows):
    with pytest.raises(acatool.UserError, match="CSV UTF-8"):
        opened(table(rows), "cp1252")
