"""Labels in a CSV file."""

import json
from pathlib import Path
from unicodedata import normalize

import pytest

import acatool
from tests.data.helpers import open_data
from tests.helpers import fill, inputs_of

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
    "an id and a name": lambda rows: table(rows, "image_id,filename,label", '7,"{}","{}"'),
    "in a bucket": lambda rows: table(rows, "", '"s3://bucket/v2/{}","{}"'),
    "bare ids": lambda rows: table([(Path(file).stem, label) for file, label in rows], "id,label"),
    "another header": lambda rows: table(rows, "file,breed,split", '"{}","{}",'),
    "decomposed": lambda rows: table([(normalize("NFD", file), label) for file, label in rows]),
    "json lines": lambda rows: "\n".join(json.dumps({"pic": f, "label": each}) for f, each in rows),
    "fenced": lambda rows: f"```csv\n{table(rows)}```",
    "a plain list": lambda rows: "\n".join(file for file, _ in rows),
    "one-hot": lambda rows: table(
        [(file, int(label == "cat"), int(label != "cat")) for file, label in rows],
        'filename, cat, "grúa, gris"',
        '"{}", {}.00E+00, {}.0',
    ),
    "an empty split column": lambda rows: table(rows, "file,label,split"),
}


@pytest.mark.slow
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
        (lambda text: text + "images/cat/0.png,dog", "line 32: .*'images/cat/0.png'"),
        (lambda text: text + "images/cat/0.png,Cat", "'cat', and line 32 'Cat'"),
        (lambda text: text + "images/cat/0.png,cat,tabby", "more values than the header"),
        (lambda text: text.replace("label", "class,category", 1), "Name one with --label-column"),
        (lambda text: text.replace('"images', '"gone', 1), "line 2: there is no file"),
        (
            lambda text: text.replace("label", "label,split", 1) + "images/cat/0.png,cat,train",
            "a split is",
        ),
        (lambda text: text + "images/cat/0.png,cat.", "'cat', and line 32 'cat.'"),
        (lambda text: "file,split\nimages/cat/0.png,train", "no column holds labels"),
        (lambda text: '{"files": [{"file": "images/cat/0.png"}]}', "no column names image files"),
        (lambda text: '{"file": "images/cat/0.png"}\n{"file": }', "not JSON.*line 2"),
        (lambda text: "a,b\nc,d", "no column names image files"),
    ],
)
def test_a_fault_is_named(change, cause, rows):
    with pytest.raises(acatool.UserError, match=cause):
        opened(change(table(rows)))


def test_another_encoding_is_named(rows):
    with pytest.raises(acatool.UserError, match="CSV UTF-8"):
        opened(table(rows), "cp1252")


def test_excels_unicode_text(rows):
    assert opened(table(rows, "file\tlabel", "{}\t{}"), "utf-16").classes == CLASSES


def test_a_workbook_is_named_as_one():
    Path("labels.xlsx").write_bytes(b"PK")
    with pytest.raises(acatool.UserError, match="workbook"):
        open_data("labels.xlsx")


@pytest.mark.parametrize(
    ("header", "train", "test"),
    [
        ("usage", "Training", "PublicTest"),
        ("phase", "train", "test"),
        ("fold", "TRAIN", "val"),
        ("is_valid", "False", "True"),
        ("is_train", "1", "0"),
        ("split", "", "test"),
    ],
)
def test_a_split_is_found_by_its_values(header, train, test, rows, capsys):
    listed = [(*row, train if place % 5 else test) for place, row in enumerate(rows)]
    data = opened(table(listed, f"name,label,{header}", '"{}","{}",{}'))
    assert sorted(data.open_test().images.members()) == sorted(file for file, _ in rows[::5])
    assert len(data.train) == 24
    assert f"the split from column '{header}'" in capsys.readouterr().err


def test_one_file_twice_with_its_split_spelled_in_two_ways(rows):
    listed = [(*row, "train") for row in rows] + [(*rows[0], "Train")]
    assert opened(table(listed, "file,label,split", '"{}","{}",{}')).classes == CLASSES


@pytest.mark.parametrize("later", ["sharp", '12"'])
def test_an_unclosed_quote_is_refused_at_its_line(later, rows):
    listed = [(file, "ab"[number % 2], "sharp") for number, (file, _) in enumerate(rows[15:])]
    listed[3], listed[9] = (*listed[3][:2], '"blurry'), (*listed[9][:2], later)
    with pytest.raises(acatool.UserError, match="line 5 opens a quote"):
        opened(table(listed, "file,label,note", "{},{},{}"))


def test_a_note_may_have_several_lines(rows):
    text = table(rows, "file,label,note", '"{}","{}","seen twice,\nat dawn, and, at dusk"')
    assert opened(text).classes == CLASSES


@pytest.mark.parametrize("mark", ["#N/A", "NA", "nan"])
def test_a_programs_mark_for_no_label_is_no_class(mark, rows, capsys):
    assert opened(table([(rows[0][0], mark), *rows[1:]])).classes == CLASSES
    assert f"without a label, or with {mark} (1), from line 2" in capsys.readouterr().err


@pytest.mark.parametrize("twins", [("mésange", "mesange"), ("great tit", "great_tit"), ("1", "01")])
def test_two_spellings_of_a_class_are_refused(twins, rows):
    with pytest.raises(acatool.UserError, match="probably the same class"):
        opened(table([(file, twins[place % 2]) for place, (file, _) in enumerate(rows)]))


def test_rival_columns_are_listed_and_a_flag_chooses(rows):
    listed = [(*row, "xyz"[place % 3]) for place, row in enumerate(rows)]
    with pytest.raises(acatool.UserError, match=r"'breed' .*'site' .*--label-column"):
        opened(table(listed, "file,breed,site", '"{}","{}",{}'))
    assert classes_of("set/labels.csv", label_column="Site") == ("x", "y", "z")
    with pytest.raises(acatool.UserError, match="--label-column names no column"):
        classes_of("set/labels.csv", label_column="colour")


def test_two_columns_of_files_need_a_flag(rows):
    listed = [(*row, other) for row, (other, _) in zip(rows, reversed(rows), strict=True)]
    with pytest.raises(acatool.UserError, match="--file-column"):
        opened(table(listed, "left,label,right", '"{}","{}","{}"'))
    assert classes_of("set/labels.csv", file_column="right") == CLASSES


def classes_of(data, **hints):
    return inputs_of({"data": data, **hints}).data.classes


def test_a_slip_in_a_one_hot_column_does_not_drop_its_class(rows):
    listed = [
        (file, *("1" if place % 3 == each else "0" for each in range(3)))
        for place, (file, _) in enumerate(rows)
    ]
    listed[0] = (listed[0][0], "#REF!", "0", "0")
    with pytest.raises(acatool.UserError, match="line 2 has '#REF!' under 'a'"):
        opened(table(listed, "file,a,b,c", '"{}",{},{},{}'))


def test_an_id_is_not_guessed_to_be_the_label(rows):
    with pytest.raises(acatool.UserError, match=r"no column holds labels.*'patient_id'"):
        opened(table(rows, "file,patient_id,site", '"{}","{}",north'))


@pytest.mark.parametrize(
    ("header", "form", "labels"),
    [
        ("file,label", '"{}",{}', ["a", "b", "a b"]),
        ("file,label", '"{}",{}', ["a", "b", "b|a"]),
        ("file,tags", '"{}",{}', ["a c", "b c", "a"]),
        ("file,label,also", '"{}",{}', ["a,", "b,", "a,b"]),
        ("", "{} {}", ["0 1", "0", "1"]),
        ("", "{} {}", ["0", "0 1", "1"]),
    ],
)
def test_several_labels_for_an_image_are_refused(header, form, labels, rows):
    listed = [(file, labels[place % 3]) for place, (file, _) in enumerate(rows)]
    with pytest.raises(acatool.UserError, match="image has one"):
        opened(table(listed, header, form))


def test_a_label_may_have_several_words(rows):
    names = ("dog", "hot dog")
    listed = [(file, names[place % 2]) for place, (file, _) in enumerate(rows)]
    assert opened(table(listed)).classes == names
