"""Everything about a network that its genotype leaves open."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from math import floor, log2
from typing import Annotated, Any, TypedDict

from acatool.errors import UserError, brief, choose, require_whole, unknown
from acatool.genotype.model import NB201
from acatool.option import Option
from acatool.plan.layers import Size

MAX_CHANNELS, MAX_CELLS, MAX_CLASSES, MAX_SIDE = 4096, 500, 1_000_000, 16_384
MAX_ALIGN = 256
COMPACT = "compact"
STEM_STRIDES = (1, 2, 4, 8, 16, 32)


class StackOptions(TypedDict, total=False):
    """How cells are stacked into a network."""

    layout: Annotated[str, Option("cifar, imagenet, compact or nb201.", parse=str.lower)]
    channels: Annotated[int, Option("The width of the first cells.", sets="channels")]
    cells: Annotated[int, Option("How many cells are stacked.", sets="cells")]
    align: Annotated[int, Option("Round allocated widths up to a multiple of this.")]
    se: Annotated[bool, Option("Add squeeze and excitation after every cell.")]
    stem: Annotated[int, Option("The stride of the compact layout's stem: 1, 2, 4 and so on.")]


class NetOptions(StackOptions, total=False):
    """What the data leaves open about a genotype's network."""

    allocation: Annotated[
        str, Option("adaptive, direct, none or fixed:N. By default the genotype's own.")
    ]


class ShapeOptions(NetOptions, total=False):
    """Everything that shapes a genotype's network."""

    classes: Annotated[int, Option("How many logits come out.")]
    input: Annotated[str | Sequence[int], Option("The image size, as in 3x32x32.")]


@dataclass(frozen=True)
class Shape:
    """The layout, width, depth, input and classes of a network of cells."""

    layout: str
    channels: int
    cells: int
    classes: int
    input: Size
    align: int = 1  # allocated widths are rounded up to a multiple of this
    se: bool = False  # squeeze and excitation on every cell's output
    stem: int | None = None  # by how much the compact layout's stem shrinks an image's side
    padded: bool = True  # whether its ONNX file may get zero channels, which a count forbids

    def __post_init__(self) -> None:
        require_whole("channels", self.channels, 1, MAX_CHANNELS)
        require_whole("cells", self.cells, 1, MAX_CELLS)
        require_whole("classes", self.classes, 1, MAX_CLASSES)
        require_whole("align", self.align, 1, MAX_ALIGN)
        object.__setattr__(self, "input", parse_size(self.input))
        object.__setattr__(self, "layout", self.layout.lower())
        for name, switch in (("se", self.se), ("padded", self.padded)):
            if not isinstance(switch, bool):
                raise UserError(f"{name} is true or false, not {brief(switch)}.")
        if self.layout != COMPACT and self.stem is not None:
            raise UserError(f"--stem is for --layout compact. The {self.layout} stem is fixed.")
        if self.layout == COMPACT and not (type(self.stem) is int and self.stem in STEM_STRIDES):
            raise UserError(f"--stem is 1, 2, 4, 8, 16 or 32, not {brief(self.stem)}.")

    def width(self, reductions: int) -> int:
        """Return the cells' width after so many reductions, in whole blocks if it is compact."""
        doubled = self.channels * 2.0**reductions
        block = self.align if self.layout == COMPACT else 1
        return max(floor(doubled / block + 0.5), 1) * block

    @property
    def first_widths(self) -> dict[str, int]:
        """Return the width of the first cell of each kind."""
        return {"normal": self.width(0), "reduce": self.width(1)}

    def to_dict(self) -> dict[str, Any]:
        """Return the entries from which `make_shape` gives this shape again."""
        entries = {**asdict(self), "input": list(self.input)}
        return {name: value for name, value in entries.items() if value is not None}

    def __str__(self) -> str:
        return (
            f"{self.cells} cells of {self.channels} channels, {self.layout} layout, "
            f"{self.input} input, {self.classes} classes"
            + (f", stem of stride {self.stem}" if self.stem else "")
            + (f", widths aligned to {self.align}" if self.align > 1 else "")
            + (", with SE" if self.se else "")
        )


def parse_size(value: str | Sequence[int]) -> Size:
    """Return the size that `3x32x32` or three numbers stand for."""
    parts: Sequence[Any] = value
    if isinstance(value, str):
        texts = re.split(r"\s*[xX×,]\s*", value.strip())
        parts = [int(text) if re.fullmatch(r"[0-9]{1,9}", text) else text for text in texts]
    if len(parts) != len(Size._fields):
        raise UserError(f"an input is channels×height×width, as in 3x32x32, not {brief(value)}.")
    for name, part in zip(Size._fields, parts, strict=True):
        require_whole(f"the input's {name}", part, 1, MAX_SIDE)
    return Size(*parts)


LAYOUTS = {
    "cifar": Shape("cifar", 36, 20, 10, Size(3, 32, 32)),
    "imagenet": Shape("imagenet", 48, 14, 1000, Size(3, 224, 224)),
    COMPACT: Shape(COMPACT, 32, 3, 10, Size(3, 32, 32), stem=2),
    NB201: Shape(NB201, 16, 17, 10, Size(3, 32, 32)),
}


def parse_image_size(value: int | str) -> tuple[int, int]:
    """Return the height and the width that `32` or `32x48` stands for."""
    found = re.fullmatch(r"([0-9]{1,9})(?:\s*[x×,]\s*([0-9]{1,9}))?", str(value).strip().lower())
    if not found:
        raise UserError(f"--image-size is a side or height×width, as in 32x48, not {brief(value)}.")
    sides = int(found[1]), int(found[2] or found[1])
    for side in sides:
        require_whole("--image-size", side, 1, MAX_SIDE)
    return sides


def spelled_size(value: int | str) -> str:
    """Return the one spelling of an --image-size."""
    height, width = parse_image_size(value)
    return str(height) if height == width else f"{height}x{width}"


def layout_for(size: Size) -> str:
    """Name the layout for such images. The ImageNet stem shrinks small ones too much."""
    return "imagenet" if min(size.height, size.width) >= 128 else "cifar"


def stem_for(size: Size) -> int:
    """Return the compact layout's usual stem for such images."""
    side = min(size.height, size.width)
    wanted = 16 if layout_for(size) == "cifar" else 28  # pixels a side, in the first cells
    possible = (stride for stride in STEM_STRIDES if stride == 1 or side / stride >= 7)
    return min(possible, key=lambda stride: abs(log2(side / stride / wanted)))


def make_shape(*choices: Mapping[str, Any]) -> Shape:
    """Return a layout's default shape, overridden by each mapping in turn."""
    given = {key: value for each in choices for key, value in each.items() if value is not None}
    names = [field.name for field in fields(Shape)]
    for key in given:
        if key not in names:
            raise unknown("shape option", key, names)
    defaults = choose("layout", str(given.get("layout", "cifar")), LAYOUTS)
    if defaults.layout != COMPACT and choices and not choices[-1].get("stem"):
        given.pop("stem", None)  # it came with a layout that has been replaced
    return replace(defaults, **given)
