"""Folders as public data sets lay them out. Every image's brightness tells its class."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import acatool
from acatool.data.listings import Reading
from acatool.data.preprocessing import Preprocessing
from acatool.data.sources import open_images
from acatool.store.old_data import open_as_released
from tests.data.helpers import open_data
from tests.helpers import BRIEF, SMALL_CELL, blobs, fill, inputs_of

NAMES = ("ant", "bee", "cow")
PIXELS, LABELS = blobs(36)


def put(form, numbers=range(36)):
    """The images with these numbers. It gives the fields of each."""
    rows = []
    for n in numbers:
        label = int(LABELS[n])
        fields = {"n": n, "label": label, "name": NAMES[label], "part": n // 18, "pair": n // 6}
        fields["hot"] = ",".join(str(int(label == each)) for each in range(3))
        path = Path("set", form.format(**fields))
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS[n]).save(path)
        rows.append(fields)
    return rows


def write(file, header, form, rows):
    Path("set", file).parent.mkdir(exist_ok=True)
    Path("set", file).write_text("\n".join([header, *(form.format(**row) for row in rows)]))


TRAIN_ROWS, TEST_ROWS = range(27), range(27, 36)


def in_parts():
    write(
        "meta.csv",
        "lesion_id,image_id,dx,site",
        "L{pair}{label},T{n},{name},x",
        put("part_{part}/T{n}.png"),
    )


def competition():
    write("train.csv", "image_id,label", "{n}.png,{label}", put("train_images/{n}.png"))
    write(
        "sample_submission.csv", "image_id,label", "{n}.png,0", put("test_images/{n}.png", range(6))
    )


def one_hot_in_each_split():
    for split, numbers in (("train", TRAIN_ROWS), ("valid", TEST_ROWS)):
        write(
            f"{split}/_classes.csv",
            "filename, ant, bee, cow",
            "p{n}.png,{hot}",
            put(split + "/p{n}.png", numbers),
        )


def two_forms_in_each_split():
    for split, numbers in (("train", TRAIN_ROWS), ("test", TEST_ROWS)):
        rows = put(split + "/p{n}.png", numbers)
        write(f"{split}/metadata.csv", "file_name,label", "p{n}.png,{name}", rows)
        write(f"{split}/metadata.jsonl", "", '{{"file_name": "p{n}.png", "label": "{name}"}}', rows)


def a_table_beside_each_split():
    header = "Width,Box.X1,ClassId,Path"
    write(
        "Train.csv",
        header,
        "8,{pair},{label},Train/{label}/{n}.png",
        put("Train/{label}/{n}.png", TRAIN_ROWS),
    )
    write("Test.csv", header, "8,{pair},{label},Test/{n}.png", put("Test/{n}.png", TEST_ROWS))


def a_flat_val():
    put("train/{name}/images/{n}.png", TRAIN_ROWS)
    put("test/images/t{n}.png", range(3))
    write(
        "val/val_annotations.txt",
        "",
        "v{n}.png\t{name}\t{part}\t{pair}",
        put("val/images/v{n}.png", TEST_ROWS),
    )


def a_plain_list():
    write("train.txt", "", "my pictures/{n}.png {label}", put("my pictures/{n}.png"))


def from_an_annotation_tool():
    header = "annotation_id,annotator,choice,id,image,lead_time"
    write("export.csv", header, "{n},1,{name},{n},pictures/{n}.png,2.{n}", put("pictures/{n}.png"))


def records_in_each_split():
    for split, numbers in (("training", TRAIN_ROWS), ("testing", TEST_ROWS)):
        rows = put(split + "/{name}.{n}.png", numbers)
        files = [
            {"path": "{name}.{n}.png".format(**row), "label": {"label": row["name"]}}
            for row in rows
        ]
        Path("set", split, "info.labels").write_text(json.dumps(files))


@pytest.mark.parametrize(
    ("lay_out", "test_name"),
    [
        (in_parts, "held-out"),
        (competition, "held-out"),
        (one_hot_in_each_split, "val"),
        (two_forms_in_each_split, "test"),
        (a_table_beside_each_split, "test"),
        (a_plain_list, "held-out"),
        (from_an_annotation_tool, "held-out"),
        (records_in_each_split, "test"),
    ],
)
def test_every_image_gets_its_own_label(lay_out, test_name, capsys):
    lay_out()
    data = open_data("set", group_column="none")
    test = data.open_test()
    assert data.classes in (NAMES, ("0", "1", "2"))
    assert (test.name, len(data.train) + len(test.images)) == (test_name, 36)
    for split in (data.train, test.images):
        for pixels, labels in split.chunks():
            assert (255 * pixels.mean((1, 2, 3)) // 60).long().equal(labels)
    assert "labels from" in capsys.readouterr().err


def test_a_table_of_several_columns_that_repeat_needs_a_flag():
    a_flat_val()
    with pytest.raises(acatool.UserError, match=r"'2' .*'4' .*--label-column"):
        open_data("set")
    data = open_data("set", label_column="2")
    assert (data.classes, data.test_name, len(data.open_test().images)) == (NAMES, "val", 9)


def test_images_and_their_masks_are_not_guessed_between():
    put("annotations/masks/{name}_{n}.png")
    write(
        "annotations/list.txt",
        "#Image CLASS-ID GROUP",
        "{name}_{n} {label} 1",
        put("images/{name}_{n}.jpg"),
    )
    for data in ("set", "set/annotations/list.txt"):
        with pytest.raises(acatool.UserError, match=r"list\.txt.*could be .*--images"):
            open_data(data)
        train = inputs_of({"data": data, "images": "set/images"}).data.train
        assert all(name.endswith(".jpg") for name in train.members())


def test_tables_that_differ_are_listed():
    rows = put("images/{n}.png")
    write("a.csv", "id,label", "{n},{name}", rows)
    write("b.csv", "id,label", "{n},{part}", rows)
    with pytest.raises(acatool.UserError, match=r"a\.csv, .*b\.csv. Give one of them as --data"):
        open_data("set")


@pytest.mark.parametrize("form", ["{name}/{n}.png,{label}", "{name}/{n}.png,person {pair}"])
def test_class_folders_beside_a_table_that_adds_no_labels_are_kept_and_it_is_named(form, capsys):
    write("about.csv", "file,by", form, put("{name}/{n}.png"))
    Path("set/README.txt").write_text("Three animals.\nSee ant/0.png first.")
    assert open_data("set").classes == NAMES
    said = capsys.readouterr().err
    assert "about.csv is not read" in said
    assert "README" not in said


def test_an_older_run_reads_its_data_as_it_did():
    in_parts()
    assert open_as_released(2, {"data": "set"}, Preprocessing(), Reading()).classes == (
        "part_0",
        "part_1",
    )
    np.savez("a.npz", x=PIXELS, y=LABELS + 1, classes=["none", *NAMES])
    assert open_as_released(2, {"data": "a.npz"}, Preprocessing(), Reading()).classes == NAMES


def test_a_run_remembers_how_its_table_was_read():
    write("labels.csv", "id,kind,site", "{n},{name},{part}", put("../elsewhere/{n}.png"))
    hints = {"images": "elsewhere", "label_column": "kind"}
    trained = acatool.train(SMALL_CELL, data="set/labels.csv", **hints, **BRIEF)
    assert acatool.evaluate(trained.folder).loss == pytest.approx(trained.test_loss)
    assert "--label-column kind" in acatool.report(trained.folder).read_text()


def test_identical_files_in_two_classes_are_named(capsys):
    fill("set")
    Path("set/dog/twin.png").write_bytes(Path("set/cat/0.png").read_bytes())
    open_data("set")
    assert "'cat/0.png' in 'cat' and 'dog/twin.png' in 'dog'" in capsys.readouterr().err


def test_volumes_are_not_silently_read_as_channels(capsys):
    images, labels = blobs(12, size=(8, 8, 8))
    np.savez("set.npz", images=images, labels=labels)
    open_data("set.npz")
    assert "If they are volumes" in capsys.readouterr().err


def test_a_poor_result_names_flips():
    for n, image in enumerate(blobs(80, classes=1)[0]):
        image[:, :4] += 150
        Path("set", "lr"[n % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[:, :: (1, -1)[n % 2]]).save(f"set/{'lr'[n % 2]}/{n}.png")
    options = BRIEF | {"data": "set", "settings": {"learning_rate": 0, "flip": "on"}}
    assert "flip=off" in " ".join(acatool.train(SMALL_CELL, **options).warnings)
    options["settings"] |= {"flip": "off"}
    assert "flip=off" not in " ".join(acatool.train(SMALL_CELL, **options).warnings)


def test_notes_in_class_folders_and_our_own_predictions_are_no_labels():
    rows = put("{name}/{n}.png")
    write("answers.csv", "image,label,probability", "{name}/{n}.png,{part},0.9", rows)
    write("ant/boxes.txt", "", "{n}.png {part} {pair}", rows[::3])
    assert open_data("set").classes == NAMES


def test_numbered_folders_give_way_to_a_table(capsys):
    write("about.csv", "file,dx", "{n}.png,{name}", put("disk{part}/{n}.png"))
    assert open_data("set").classes == NAMES
    assert "not taken for classes" in capsys.readouterr().err


def counts(data="set", **options):
    source = open_images({"data": data, **options})
    return source.classes, {name: len(source.open(name)) for name in source.splits}


def test_a_table_that_lists_some_images_is_refused_unless_it_is_chosen(capsys):
    write("a.csv", "file,label", "images/{n}.png,{name}", put("images/{n}.png")[:9])
    with pytest.raises(acatool.UserError, match="9 of 36"):
        counts()
    assert counts("set/a.csv") == (NAMES, {"train": 9})
    assert "(27)" in capsys.readouterr().err


def test_a_table_that_contradicts_the_class_folders_is_refused():
    rows = put("{name}/{n}.png")
    write("a.csv", "file,dx", "{n}.png,{name}", [rows[0] | {"name": "bee"}, *rows[1:]])
    with pytest.raises(acatool.UserError, match=r"ant/0\.png.*'bee'"):
        counts()


@pytest.mark.parametrize(("header", "cell"), [("label", "{name}"), ("by", "person {pair}")])
def test_a_split_column_beside_class_folders_is_used(header, cell):
    rows = [row | {"split": ("train", "test")[row["n"] > 26]} for row in put("{name}/{n}.png")]
    write("a.csv", f"file,{header},split", f"{{n}}.png,{cell},{{split}}", rows)
    assert counts() == (NAMES, {"train": 27, "test": 9})
    assert list(open_images({"data": "set"}, reading=Reading(strict=False)).splits) == ["train"]


@pytest.mark.parametrize("folder", ["images", "{name}", "train/{name}"])
@pytest.mark.parametrize(
    ("header", "cell"), [("Subject", "{pair}"), ("eye_id", "{pair}"), ("who", "{name}{pair}")]
)
def test_a_column_like_patients_needs_a_yes_or_a_no(folder, header, cell):
    write("a.csv", f"file,label,{header}", "{n}.png,{name}," + cell, put(folder + "/{n}.png"))
    with pytest.raises(acatool.UserError, match=f"--group-column {header} .*--group-column none"):
        counts()
    assert open_images({"data": "set", "group_column": header}).open().groups() is not None
    assert open_images({"data": "set", "group_column": "none"}).open().groups() is None


def test_a_table_of_groups_keeps_the_folders_classes_and_splits():
    rows = put("train/{name}/{n}.png", TRAIN_ROWS) + put("test/{name}/{n}.png", TEST_ROWS)
    write("a.csv", "file,patient,age", "{n}.png,p{pair},{part}", rows)
    assert counts(group_column="patient") == (NAMES, {"train": 27, "test": 9})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", b"id,label\n0,caf\xe9\n1,b"),
        ("a.csv", b"file,label\n0.png,a\nx.png,b\ny.png,b"),
        ("a.json", b'{"0.png": "a", "1.png": "b"}'),
        ("a.txt", b"0.jpg a\n1.jpg b"),
        ("a.xlsx", b"PK"),
        ("a.parquet", b"PAR1"),
    ],
)
def test_a_table_that_cannot_be_read_stops_a_new_run_only(name, content):
    put("{name}/{n}.png", range(6))
    Path("set", name).write_bytes(content)
    with pytest.raises(acatool.UserError, match=name):
        counts()
    assert open_images({"data": "set"}, reading=Reading(strict=False)).classes == NAMES


def test_paths_of_another_machine_and_a_number_before_the_file_are_read():
    write("a.txt", "", "{n} gs://b/all/{name}/{n}.png {name}", put("all/{name}/{n}.png"))
    assert counts() == (NAMES, {"train": 36})


@pytest.mark.parametrize("form", ["{name[0]}/{name}{part}/{n}.png", "site{part}/{name}/{n}.png"])
def test_two_levels_that_could_both_be_the_classes_are_refused(form):
    put(form)
    with pytest.raises(acatool.UserError, match=r"could be .* or .*'ant"):
        counts()


@pytest.mark.parametrize("masks", ["{name}/images/{n}_mask_1.png", "{name}/masks/{n}.png"])
def test_masks_are_left_out_and_named(masks, capsys):
    put("{name}/images/{n}.png")
    put(masks)
    assert counts() == (NAMES, {"train": 36})
    assert "masks of other images (36)" in capsys.readouterr().err


def test_an_archive_is_to_be_unpacked():
    put("{name}/{n}.png", range(3))
    for kind in ("zip", "gztar"):
        with pytest.raises(acatool.UserError, match="Unpack"):
            counts(shutil.make_archive("packed", kind, "set"))
