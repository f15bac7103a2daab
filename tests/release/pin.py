"""Write what the tests hold every later version to. Run it with a release first on the path:

PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/release/pin.py tests/release/VERSION
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import jobs
import numpy as np
import torch
from PIL import Image

import acatool

PLACE = "FOLDER"  # stands for the folder in the stored paths
REDRAWN = ("*.html", "*.svg")


def write_data():
    labels = np.arange(40) % 2
    noise = np.random.default_rng(0).integers(0, 120, (40, 6, 6, 3))
    images = (noise + 60 * labels.reshape(-1, 1, 1, 1)).astype("uint8")
    np.savez("arrays.npz", x_train=images, y_train=labels)
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        folder = Path("photos", ("cat", "dog")[label])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.png")


def write_runs():
    for name, job in jobs.FINISHED.items():
        job(out=name)
    for name in ("on-folder", "on-arrays", "nsa"):
        acatool.export(name, f"{name}.onnx")
    for name, job in jobs.INTERRUPTED.items():
        stop = patch("acatool.training.runs.RunFolder.log", side_effect=KeyboardInterrupt)
        with stop, suppress(KeyboardInterrupt):
            job(out=name)


def measure():
    digit = torch.Size([1, 8, 8])
    unbroken = jobs.SEEDED | jobs.INTERRUPTED
    names = ("run", "nsa", "on-folder", "on-arrays")
    return {
        "losses": {name: jobs.losses(job().folder) for name, job in unbroken.items()},
        "logits": {
            "run": jobs.logits(acatool.load_model("run"), digit),
            "nsa": jobs.logits(acatool.nsa_load("nsa"), digit),
        },
        "test_loss": {name: acatool.evaluate(name).loss for name in names},
        "weights": list(acatool.build("amoebanet", cells=3, layout="imagenet").state_dict()),
        "json_keys": {command: jobs.json_keys(command) for command in jobs.JSON_COMMANDS},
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
