"""One image file as pixels. Training, evaluation and prediction all read through here."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, JpegImagePlugin
from torch import Tensor

from acatool.data.batches import crop_boxes
from acatool.data.preprocessing import BULK, DeepValues, PixelRange, Preprocessing, range_for
from acatool.data.seen import Digests, digest_of_jpeg, digests_of_image
from acatool.data.stores import in_colours
from acatool.errors import UserError
from acatool.plan.layers import Size

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".pbm",
    ".pnm",
    ".avif",
)
# By name, so that a file's content cannot send Pillow to a decoder that runs another program.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
JPEG_START = b"\xff\xd8\xff"
USUAL_STARTS = re.compile(JPEG_START + rb"|\x89PNG|GIF8[79]a|RIFF....WEBP", re.DOTALL)
JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
SCAN, BETWEEN_SCANS = 0xDA, (0xC4, 0xDA, 0xDD)  # markers of a JPEG
MAX_PIXELS, MAX_JPEG_PIXELS = 178_956_970, 2**28  # the first is Pillow's own limit
TOO_LARGE = f"the limit is {MAX_PIXELS:,} pixels, and {MAX_JPEG_PIXELS:,} for a JPEG"
TURNS = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def is_picture(name: str) -> bool:
    """Tell whether a name ends as an image file's does."""
    return name.lower().endswith(SUFFIXES)


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(12)


def holds_picture(path: Path) -> bool:
    """Tell whether a file begins as a JPEG, PNG, GIF or WebP does, whatever its name."""
    return path.is_file() and bool(USUAL_STARTS.match(_start_of(path)))


def _through_last_scan(content: bytes) -> bytes:
    """Cut a JPEG off at the first marker that cannot be a part of its picture."""
    place, has_scan = 2, False
    while marker := JPEG_MARKER.search(content, place):
        kind, place = marker[0][1], marker.end()
        if has_scan and kind not in BETWEEN_SCANS:
            return content[: marker.start()]
        has_scan |= kind == SCAN
        place += int.from_bytes(content[place : place + 2], "big")
    return content


def _decoded_jpeg(content: bytes) -> Image.Image:
    image = JpegImagePlugin.jpeg_factory(io.BytesIO(content))  # Image.open has the lower limit
    if image.width * image.height > MAX_JPEG_PIXELS:
        raise Image.DecompressionBombError
    if image.width * image.height > MAX_PIXELS:
        image.draft(None, (image.width // 4, image.height // 4))
    image.load()
    return image


def _jpeg(content: bytes) -> Image.Image:
    """Decode a JPEG. One without its end is whole if no pixel depends on what is put there."""
    try:
        return _decoded_jpeg(content)
    except OSError:
        coded = _through_last_scan(content)
        one, other = (_decoded_jpeg(coded + 64 * fill + b"\xff\xd9") for fill in (b"\0", b"\xaa"))
        if one.tobytes() != other.tobytes():
            raise
        return one


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        start = _start_of(path)
        if start.startswith(JPEG_START):
            yield _jpeg(path.read_bytes())
        elif start[4:].startswith(b"ftyphei"):
            raise UserError(f"{path} is in HEIC, which acatool does not read. Convert it to JPEG.")
        else:
            with Image.open(path, formats=FORMATS) as image:
                yield image
    except (UserError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise UserError(f"the image {path} is too large: {TOO_LARGE}. Shrink it.") from None
    except Exception as error:  # a damaged image can raise nearly anything
        reason = getattr(error, "strerror", None) or str(error).removesuffix(f" {str(path)!r}")
        raise UserError(f"cannot read the image {path} ({reason}). Mend or remove it.") from error


def _upright(image: Image.Image) -> Image.Image:
    """Turn an image as its EXIF says. Pillow's own way also writes the EXIF, and fails if odd."""
    image.load()
    turn = None
    with suppress(Exception):  # damaged metadata leaves the pixels good
        turn = TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image.copy() if turn is None else image.transpose(turn)


def _is_grey(image: Image.Image) -> bool:
    if image.mode in ("P", "PA"):
        colours = np.asarray(image.convert("RGBA"))[..., :3]
        return bool((colours == colours[..., :1]).all())
    return Image.getmodebase(image.mode) == "L"


def _other_bytes(image: Image.Image) -> Image.Image | None:
    """Read the low bytes of 16-bit colour, by swapping their order: Pillow keeps the high ones."""
    tiles = getattr(image, "tile", None) or ()
    arguments = [each.args if isinstance(each.args, tuple) else (each.args,) for each in tiles]
    if not tiles or not re.fullmatch(r"RGBA?;16[BLN]", str(arguments[0][0])):
        return None
    with Image.open(getattr(image, "filename", ""), formats=FORMATS) as again:
        again.tile = []
        for tile, (mode, *rest) in zip(tiles, arguments, strict=True):
            swapped = mode[:-1] + ("L" if mode.endswith("B") else "B")
            again.tile.append(tile._replace(args=(swapped, *rest) if rest else swapped))
        return _upright(again)


def _deep_values(image: Image.Image) -> NDArray[Any] | None:
    """Return the H×W×C values of an image with more than 8 bits, which Pillow would crush."""
    if image.mode.startswith(("I", "F")):
        values = np.asarray(_upright(image))[..., None]
        return np.where(np.isfinite(values), values, 0) if image.mode == "F" else values
    low = _other_bytes(image) if getattr(image, "filename", "") else None
    if low is None:
        return None
    high = np.asarray(_upright(image), np.uint16)
    return np.asarray(256 * high + np.asarray(low))[..., :3]


class ImageInfo(NamedTuple):
    """What one pass over an image tells."""

    size: Size
    digests: Digests
    deep: DeepValues | None = None


def image_info(image: Image.Image) -> ImageInfo:
    """Find an image's size, its digests and the range of any deep values."""
    values = _deep_values(image)
    if values is None:
        channels = 1 if _is_grey(image) else 3
        pixels = np.atleast_3d(np.asarray(_in_mode(image, channels)))
        return ImageInfo(Size(channels, *pixels.shape[:2]), digests_of_image(pixels))
    height, width, channels = values.shape
    least, low, high, most = np.percentile(values.astype(np.float64), (0, *BULK, 100)).tolist()
    name = str(getattr(image, "filename", "") or "one image")
    deep = DeepValues((least, most), (low, high), values.dtype.kind != "f", name)
    return ImageInfo(Size(channels, height, width), digests_of_image(values), deep)


def file_info(path: Path) -> ImageInfo:
    """Decode a file to its end, so that one that is cut short is found now."""
    with _opened(path) as image:
        info = image_info(image)
        if image.format not in ("JPEG", "MPO"):
            return info
        digests = info.digests._replace(as_stored=digest_of_jpeg(path.read_bytes()))
        return info._replace(digests=digests)


def range_of(
    infos: Sequence[ImageInfo], preprocessing: Preprocessing, for_testing: bool
) -> PixelRange | None:
    """Choose the one scale of all images that have more than 8 bits, if any has."""
    deep = [info.deep for info in infos if info.deep]
    if deep and preprocessing.eight_bits:
        return preprocessing.pixel_range
    return range_for(deep, preprocessing.pixel_range, for_testing)


def _as_eight_bits(image: Image.Image) -> Image.Image:
    """Cut a deep image to bytes, as was done for the models that record no scale."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.nan_to_num(np.asarray(image, np.float32))
    white = 65535
    if image.mode == "F":
        white = 1 if values.max() <= 1 else 255
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


def _in_mode(image: Image.Image, channels: int) -> Image.Image:
    if channels not in MODES:
        raise UserError(f"an image file has 1, 3 or 4 channels, and this needs {channels}.")
    image = _as_eight_bits(_upright(image))
    if image.has_transparency_data and channels != 4:  # as a viewer shows it: on white
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(MODES[channels])


def _resized(image: Image.Image, size: Size, crop_fraction: float, crop: Tensor | None) -> Tensor:
    """Resize the centre at the wanted proportions, or the crop that the draws choose."""
    width, height = image.size
    if crop is None:
        scale = crop_fraction * min(width / size.width, height / size.height)
        across, down = min(scale * size.width / width, 1), min(scale * size.height / height, 1)
        left, top = (1 - across) / 2, (1 - down) / 2
    else:
        left, top, across, down = crop_boxes(crop.double(), width / height).tolist()
    box = (left * width, top * height, min(left + across, 1) * width, min(top + down, 1) * height)
    resized = image.resize((size.width, size.height), Image.Resampling.BILINEAR, box)
    return torch.from_numpy(np.array(resized)).view(size.height, size.width, -1)


def to_pixels(
    image: Image.Image, size: Size, preprocessing: Preprocessing, crop: Tensor | None = None
) -> Tensor:
    """Return H×W×C bytes; or, given a pixel range, floats that are 1 for its white."""
    fraction = preprocessing.crop_fraction or 1
    values = _deep_values(image) if preprocessing.pixel_range else None
    if values is None or preprocessing.pixel_range is None:
        pixels = _resized(_in_mode(image, size.channels), size, fraction, crop)
        return pixels / 255 if preprocessing.pixel_range else pixels
    black, white = preprocessing.pixel_range
    scaled = ((values.astype(np.float64) - black) / (white - black)).astype(np.float32)
    planes = [_resized(Image.fromarray(p), size, fraction, crop) for p in scaled.transpose(2, 0, 1)]
    return in_colours(torch.cat(planes, 2)[None], size.channels)[0]


def read_picture(
    path: Path, size: Size, preprocessing: Preprocessing, crop: Tensor | None = None
) -> Tensor:
    """Read an image file as `to_pixels` gives it."""
    with _opened(path) as image:
        return to_pixels(image, size, preprocessing, crop)
