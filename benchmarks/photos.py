"""The processor's time to read a folder of photos as a camera makes them."""

import io
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from acatool.data.preprocessing import Preprocessing
from acatool.data.sources import open_images
from acatool.data.splits import split

PHOTOS, CLASSES, SIDES, READ_AT = 200, 4, (4000, 3000), (160, 160)


@dataclass
class Read:
    photos: int
    megabytes: float  # of each file
    cpu_seconds: float

    def __str__(self) -> str:
        files = f"{self.photos} JPEG files of 12 megapixels and {self.megabytes:.1f} MB"
        return f"\nReading and splitting {files} takes {self.cpu_seconds:.1f} CPU-seconds."


def _photo(number: int, grain: np.ndarray) -> bytes:
    blotches = np.random.default_rng(number).integers(30, 225, (9, 12, 3), "uint8")
    pixels = np.asarray(Image.fromarray(blotches).resize(SIDES, Image.Resampling.BILINEAR)) + grain
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def time_reading() -> Read:
    """The seconds are those of this process and of its workers."""
    grain = np.random.default_rng(0).integers(0, 16, (*SIDES[::-1], 1), "uint8")
    with tempfile.TemporaryDirectory() as folder:
        sizes = []
        for number in range(PHOTOS):
            file = Path(folder, str(number % CLASSES), f"{number}.jpg")
            file.parent.mkdir(exist_ok=True)
            sizes.append(file.write_bytes(_photo(number, grain)))
        before = sum(os.times()[:4])
        split(open_images({"data": folder}, Preprocessing(sides=READ_AT))).open_test()
        return Read(PHOTOS, float(np.mean(sizes)) / 1e6, sum(os.times()[:4]) - before)
