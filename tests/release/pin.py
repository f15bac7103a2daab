"""Write what the tests hold every later version to. Run it with the release first on the path:

PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/release/pin.py tests/release/v2
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import acatool

sys.path.insert(0, str(Path(__file__).parents[2]))  # these tests, and not the release's own

from tests.release import jobs, jobs_v2

PLACE = "FOLDER"  # stands for the folder in the stored paths
REDRAWN = ("*.html", "*.svg", ".lock")


def write_data():
    labels = np.arange(24) % 2
    noise = np.random.default_rng(0).integers(0, 120, (24, 8, 8, 3))
    images = (noise + 60 * labels.reshape(-1, 1, 1, 1)).astype("uint8")
    np.savez("floats.npz", x_train=images.astype("float32") / 255, y_train=labels)
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        folder = Path("jpegs", ("cat", "dog")[label])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.jpg")


def write_runs():
    for name, job in jobs_v2.FINISHED.items():
        job(out=name)
    acatool.export("budgeted", "int8.onnx", precision="int8", padded=False)
    for name, job in jobs_v2.CUT_IN_THE_RACE.items():
        with jobs.killed_after("candidates.json", writes=11):
            job(out=name)
    for name, job in jobs_v2.CUT_AFTER_AN_EPOCH.items():
        with jobs.killed_after("history.jsonl", writes=2):
            job(out=name)


def measure():
    unbroken = jobs_v2.SEEDED | jobs_v2.CUT_AFTER_AN_EPOCH
    models = ("budgeted", "plugin", "on-jpegs", "on-floats")
    raced = jobs_v2.CUT_IN_THE_RACE["cut-race"]()
    return {
        "losses": {name: jobs.losses(job().folder) for name, job in unbroken.items()},
        "race": {"rungs": jobs.rungs(raced.folder), "test_loss": raced.test_loss},
        "test_loss": {name: acatool.evaluate(name).loss for name in models},
        "int8_loss": acatool.evaluate("int8.onnx", data="digits").loss,
        "json_keys": {command: jobs.json_keys(command) for command in jobs_v2.JSON_COMMANDS},
        "flags": jobs.flags(),
        "arguments": {name: jobs.arguments(name) for name in acatool.__all__},
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    out = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write_data()
        write_runs()
        shutil.copytree(scratch, out, ignore=shutil.ignore_patterns(*REDRAWN))
        for file in out.rglob("settings.json"):
            file.write_text(file.read_text().replace(str(Path.cwd()), PLACE))
        (out / "expected.json").write_text(json.dumps(measure(), indent=0) + "\n")
