"""One image file as pixels. Training, evaluation and prediction all read through here."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from acatool.data.augmentation import crop_boxes
from acatool.errors import UserError, brief, require_whole
from acatool.plan.layers import Size
from acatool.plan.shape import MAX_SIDE

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".avif",
)
# By name, so that a file's content cannot send Pillow to a decoder that runs another program.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def parse_image_size(value: int | str) -> tuple[int, int]:
    """Height and width, from `32` or `32x48`."""
    found = re.fullmatch(r"([0-9]{1,9})(?:\s*[x×,]\s*([0-9]{1,9}))?", str(value).strip().lower())
    if not found:
        raise UserError(f"--image-size is a side or height×width, as in 32x48, not {brief(value)}.")
    sides = int(found[1]), int(found[2] or found[1])
    for side in sides:
        require_whole("--image-size", side, 1, MAX_SIDE)
    return sides


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=FORMATS) as image:
            yield image
    except UserError:
        raise
    except Exception as error:  # a damaged image can raise nearly anything
        reason = getattr(error, "strerror", None) or str(error).removesuffix(f" {str(path)!r}")
        raise UserError(f"cannot read the image {path} ({reason}). Mend or remove it.") from error


def is_grey(image: Image.Image) -> bool:
    if image.mode in ("P", "PA"):
        colours = np.asarray(image.convert("RGBA"))[..., :3]
        return bool((colours == colours[..., :1]).all())
    return Image.getmodebase(image.mode) == "L"


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips 16-bit and float values instead of scaling them."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.nan_to_num(np.asarray(image, np.float32))
    white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


def _in_mode(image: Image.Image, channels: int) -> Image.Image:
    if channels not in MODES:
        raise UserError(f"an image file has 1, 3 or 4 channels, and this needs {channels}.")
    image = _eight_bit(ImageOps.exif_transpose(image))
    if image.has_transparency_data and channels != 4:  # as a viewer shows it: on white
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(MODES[channels])


def to_pixels(
    image: Image.Image, size: Size, crop_fraction: float = 1, crop: Tensor | None = None
) -> Tensor:
    """H×W×C uint8: the centre at the wanted proportions, or the crop that the draws choose."""
    image = _in_mode(image, size.channels)
    width, height = image.size
    if crop is None:
        scale = crop_fraction * min(width / size.width, height / size.height)
        across, down = min(scale * size.width / width, 1), min(scale * size.height / height, 1)
        left, top = (1 - across) / 2, (1 - down) / 2
    else:
        left, top, across, down = crop_boxes(crop.double(), width / height).tolist()
    box = (left * width, top * height, min(left + across, 1) * width, min(top + down, 1) * height)
    resized = image.resize((size.width, size.height), Image.Resampling.BILINEAR, box)
    return torch.from_numpy(np.array(resized)).view(size.height, size.width, size.channels)


def read_picture(
    path: Path, size: Size, crop_fraction: float = 1, crop: Tensor | None = None
) -> Tensor:
    with opened(path) as image:
        return to_pixels(image, size, crop_fraction, crop)
