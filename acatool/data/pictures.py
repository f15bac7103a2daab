"""One image file as pixels. Training, evaluation and prediction all read through here."""

import io
import math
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
from acatool.data.images import THUMBNAIL_SIDE
from acatool.data.preprocessing import (
    LEEWAY,
    DeepValues,
    PixelRange,
    Preprocessing,
    deep_values,
    range_for,
)
from acatool.data.seen import Digests, digest_of_jpeg, digests_of_image
from acatool.data.stores import in_colours
from acatool.errors import UserError
from acatool.files import write_atomically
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
LARGE_JPEG = 2_000_000  # pixels. A larger one is decoded at a reduced size where that is enough.
DRAFT_MARGIN = 1.5  # it is then at least so many times as large as it is needed
NEARLY_WHITE = 240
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


def _decoded_jpeg(content: bytes, side: int | None) -> Image.Image:
    image = JpegImagePlugin.jpeg_factory(io.BytesIO(content))  # Image.open has the lower limit
    pixels = image.width * image.height
    if pixels > MAX_JPEG_PIXELS:
        raise Image.DecompressionBombError
    if side and pixels > LARGE_JPEG:
        image.info["full_size"] = image.size
        least = math.ceil(DRAFT_MARGIN * side)
        image.draft(None, (least, least))
    elif pixels > MAX_PIXELS:
        image.draft(None, (image.width // 4, image.height // 4))
    image.load()
    return image


def _jpeg(content: bytes, side: int | None) -> Image.Image:
    """Decode a JPEG. One without its end is whole if no pixel depends on what is put there."""
    try:
        return _decoded_jpeg(content, side)
    except OSError:
        coded = _through_last_scan(content)
        one, other = (
            _decoded_jpeg(coded + 64 * fill + b"\xff\xd9", side) for fill in (b"\0", b"\xaa")
        )
        if one.tobytes() != other.tobytes():
            raise
        return one


@contextmanager
def _opened(path: Path, side: int | None) -> Iterator[Image.Image]:
    """Open an image. A large JPEG may come smaller, if no more than a `side` is needed."""
    try:
        start = _start_of(path)
        if start.startswith(JPEG_START):
            yield _jpeg(path.read_bytes(), side)
        elif start[4:].startswith(b"ftyphei"):
            raise UserError(f"{path} is in HEIC, which acatool does not read. Convert it to JPEG.")
        else:
            with Image.open(path, formats=FORMATS) as image:
                yield image
    except (UserError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise UserError(f"the image {path} is too large: {TOO_LARGE}. Shrink it.") from None
    except FileNotFoundError:
        raise UserError(f"there is no image or folder {path}.") from None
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
    thumbnail: bytes | None = None  # RGB, of an image with 8 bits


def image_info(image: Image.Image) -> ImageInfo:
    """Find an image's size, its digests and the range of any deep values."""
    values = _deep_values(image)
    if values is None:
        channels = 1 if _is_grey(image) else 3
        shown = _in_mode(image, channels)
        pixels = np.atleast_3d(np.asarray(shown))
        small = shown.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BOX).convert("RGB")
        size = Size(channels, *pixels.shape[:2])
        return ImageInfo(size, digests_of_image(pixels), thumbnail=small.tobytes())
    height, width, channels = values.shape
    return ImageInfo(Size(channels, height, width), digests_of_image(values), deep_values(values))


def file_info(path: Path, *, quickly: bool = True, draft: Path | None = None) -> ImageInfo:
    """Decode a file to its end, so that one that is cut short is found now.

    If it is done `quickly`, a large JPEG is known only by its coded picture. The small picture
    that is then decoded is saved as the `draft`, which spares `read_picture` a second decoding.
    """
    with _opened(path, THUMBNAIL_SIDE if quickly else None) as image:
        info = image_info(image)
        if image.format not in ("JPEG", "MPO"):
            return info
        coded = digest_of_jpeg(path.read_bytes())
        if "full_size" not in image.info:
            return info._replace(digests=info.digests._replace(as_stored=coded))
        if draft:
            _in_mode(image, info.size.channels).save(small := io.BytesIO(), "PPM")
            with suppress(UserError):  # on a full disk the original is decoded again
                write_atomically(draft, small.getvalue())
        width, height = image.info["full_size"]
        sides = (height, width) if info.size.height == image.height else (width, height)  # turned
        return info._replace(size=Size(info.size.channels, *sides), digests=Digests(coded, coded))


def thumbnails_in(infos: Sequence[ImageInfo]) -> Tensor | None:
    """Return the images' thumbnails as `Images` holds them, unless one is deep and so has none."""
    if not all(info.thumbnail for info in infos):
        return None
    content = bytearray().join(info.thumbnail or b"" for info in infos)
    pixels = torch.frombuffer(content, dtype=torch.uint8).view(
        -1, THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3
    )
    return pixels.permute(0, 3, 1, 2).half() / 255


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


def _on_background(image: Image.Image) -> Image.Image:
    """Put an image on white, as a viewer does; or on black, if nothing would show on white."""
    shown = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if np.asarray(shown).min() < NEARLY_WHITE:
        return shown
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)


def _in_mode(image: Image.Image, channels: int) -> Image.Image:
    if channels not in MODES:
        raise UserError(f"an image file has 1, 3 or 4 channels, and this needs {channels}.")
    image = _as_eight_bits(_upright(image))
    if image.has_transparency_data and channels != 4:
        image = _on_background(image.convert("RGBA"))
    return image.convert(MODES[channels])


def _resized(
    image: Image.Image, size: Size, preprocessing: Preprocessing, crop: Tensor | None
) -> Tensor:
    """Resize the whole image, its centre, or the crop that the draws choose."""
    (width, height), crop_fraction = image.size, preprocessing.crop_fraction or 1
    if crop is None and preprocessing.stretches:
        left, top, across, down = 0.0, 0.0, 1.0, 1.0
    elif crop is None:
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
    values = _deep_values(image) if preprocessing.pixel_range else None
    if values is None or preprocessing.pixel_range is None:
        pixels = _resized(_in_mode(image, size.channels), size, preprocessing, crop)
        return pixels / 255 if preprocessing.pixel_range else pixels
    black, white = preprocessing.pixel_range
    scaled = (values.astype(np.float64) - black) / (white - black)
    clipped = scaled.clip(-LEEWAY, 1 + LEEWAY).astype(np.float32).transpose(2, 0, 1)
    planes = [_resized(Image.fromarray(each), size, preprocessing, crop) for each in clipped]
    return in_colours(torch.cat(planes, 2)[None], size.channels)[0]


def preview(path: Path, side: int) -> bytes:
    """Return the whole of an image as a JPEG file, in its own proportions and within a `side`."""
    with _opened(path, side) as image:
        shown = _in_mode(image, 3)
    shown.thumbnail((side, side))
    shown.save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


def read_picture(
    path: Path,
    size: Size,
    preprocessing: Preprocessing,
    crop: Tensor | None = None,
    draft: Path | None = None,
) -> Tensor:
    """Read an image file as `to_pixels` gives it, or its `draft` if that gives the same pixels."""
    side = max(size.height, size.width) if preprocessing.stretches and crop is None else None
    if side and draft and draft.exists():
        with _opened(draft, None) as image:
            if min(image.size) > math.ceil(DRAFT_MARGIN * side):
                return to_pixels(image, size, preprocessing)
    with _opened(path, side) as image:
        return to_pixels(image, size, preprocessing, crop)
