"""Time reading and splitting a folder of photos, and one of ten times as many."""

import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from acatool.data.sources import open_images
from acatool.data.splits import split

COUNTS, CLASSES, SHOTS, SIDE = (3_000, 30_000), 10, 2, 64


def write_photos(folder: Path, count: int) -> None:
    random = np.random.default_rng(0)
    for scene in range(count // SHOTS):
        own = folder / str(scene % CLASSES)
        own.mkdir(exist_ok=True)
        blotches = random.integers(20, 235, (6, 6, 3))
        for shot in range(SHOTS):
            pixels = random.normal(blotches, 3).astype("uint8")
            Image.fromarray(pixels).resize((SIDE, SIDE)).save(own / f"{scene}_{shot}.jpg")


def seconds_to_split(count: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        write_photos(Path(folder), count)
        started = time.perf_counter()
        split(open_images({"data": folder})).open_test()
        return time.perf_counter() - started


def main() -> None:
    seconds_to_split(100)  # which imports what is needed
    few, many = map(seconds_to_split, COUNTS)
    print(f"{COUNTS[0]:,} files: {few:.1f} s; {COUNTS[1]:,}: {many:.1f} s; {many / few:.1f} times")


if __name__ == "__main__":
    main()
