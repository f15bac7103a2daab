"""Write what the tests hold every later version to. Run it with the release first on the path:

PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/release/pin.py tests/release/v3
"""

import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import acatool

sys.path.insert(0, str(Path(__file__).parents[2]))  # these tests, and not the release's own

from tests.release import jobs, jobs_v3

PLACE = "FOLDER"  # stands for the folder in the stored paths
LEFT_OUT = ("*.html", "*.svg", "*.pdf", ".lock", "teacher")  # all are made again


def write_photos():
    """Twenty objects, each shot twice."""
    noise = np.random.default_rng(0).integers(0, 120, (40, 8, 8, 3))
    for number, pixels in enumerate(noise):
        thing, shot = divmod(number, 2)
        folder = Path("photos", ("cat", "dog")[thing % 2])
        folder.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray((pixels + 60 * (thing % 2)).astype("uint8"))
        image.save(folder / f"{thing}_{shot}.png")


def write_runs():
    for name, job in jobs_v3.FINISHED.items():
        job(out=name)
    for name in ("taught", "grouped"):
        acatool.export(name, f"{name}.onnx")
    for name, (job, file, writes) in jobs_v3.UNFINISHED.items():
        with jobs.killed_after(file, writes):
            job(out=name)


def write_examples():
    """The Python examples of the release's docs."""
    for page in ("python", "extending"):
        text = Path(acatool.__file__).parents[1].joinpath("docs", f"{page}.md").read_text()
        Path(f"{page}.txt").write_text(
            "\n".join(re.findall("```python\n(.*?)```", text, re.DOTALL))
        )


def logits_of(model):
    size = acatool.inspect(model).shape["input"]
    return {"size": size, "logits": jobs.logits(acatool.load_model(model), torch.Size(size))}


def measure():
    files = (path for name in jobs_v3.FINISHED for path in Path(name).rglob("model.safetensors"))
    logits = {file.as_posix(): logits_of(file) for file in sorted(files)}
    for folder in jobs_v3.UNBROKEN:
        name = Path(folder).parts[0]
        jobs_v3.UNFINISHED[name][0](out=name, resume=True)
    return {
        "logits": logits,
        "losses": {name: jobs.losses(job().folder) for name, job in jobs_v3.SEEDED.items()},
        "resumed_losses": {folder: jobs.losses(folder) for folder in jobs_v3.UNBROKEN},
        "test_loss": {n: acatool.evaluate(n).loss for n in jobs_v3.FINISHED if n != "study"},
        "json_keys": {command: jobs.json_keys(command) for command in jobs_v3.JSON_COMMANDS},
        "flags": jobs.flags(),
        "arguments": {name: jobs.arguments(name) for name in acatool.__all__},
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    out = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, jobs.direct_convolutions():
        os.chdir(scratch)
        write_photos()
        write_runs()
        write_examples()
        shutil.copytree(scratch, out, ignore=shutil.ignore_patterns(*LEFT_OUT))
        for file in out.rglob("*.json"):
            file.write_text(file.read_text().replace(str(Path.cwd()), PLACE))
        (out / "expected.json").write_text(json.dumps(measure(), indent=0) + "\n")
