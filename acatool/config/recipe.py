"""Recipes: the settings of a run, and their limits."""

from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from acatool.errors import UserError, brief, unknown
from acatool.plan.shape import MAX_CELLS, MAX_CHANNELS

MAX_EPOCHS, MAX_BATCH_SIZE = 100_000, 1_000_000


def number(default: Any, least: float = 0, most: float = 1e30, *, follows: str = "") -> Any:
    """A numeric setting. It scales with the setting that it `follows`, unless it is set too."""
    return field(default=default, metadata={"range": (least, most), "follows": follows})


def one_of(*choices: str) -> Any:
    """A setting that is one of a few words, by default the first."""
    return field(default=choices[0], metadata={"choices": choices})


def _require_within(name: str, value: Any, least: float, most: float) -> None:
    numbers = value if isinstance(value, tuple) else (value,)
    if not all(least <= each <= most for each in numbers):
        raise UserError(f"{name} must be from {least:,g} to {most:,g}, not {brief(value)}.")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What search and training share."""

    channels: int = number(16, 1, MAX_CHANNELS)
    cells: int = number(5, 1, MAX_CELLS)
    epochs: int = number(50, 1, MAX_EPOCHS)
    batch_size: int = number(64, 2, MAX_BATCH_SIZE)
    accumulate: int = number(1, 1, MAX_BATCH_SIZE)  # a batch passes through in this many pieces
    learning_rate: float = number(0.025, follows="batch_size")
    final_learning_rate: float = number(0, follows="batch_size")
    warmup_epochs: float = number(0, follows="epochs")
    schedule: str = one_of("cosine", "linear", "exponential", "steps", "trapezoid")
    milestones: tuple[float, ...] = number((), 0, 1)  # for steps, as shares of the run
    schedule_every: str = one_of("epoch", "step")
    optimiser: str = one_of("sgd", "muon")  # Muon takes the convolutions that mix channels
    muon_rate: float = number(0.8)  # as a share of the learning rate
    muon_momentum: float = number(0.6, 0, 0.999)
    muon_weight_decay: float = number(0.05, follows="weight_decay")
    initialisation: str = one_of("random", "identity")  # of the dense 3×3 convolutions
    whitening: bool = False  # the first convolution starts as the images' whitening filters
    shift_rate: float = number(1)  # of batch norms' shifts, as a multiple of the learning rate
    momentum: float = number(0.9, 0, 0.999)
    nesterov: bool = False
    weight_decay: float = number(3e-4)
    gradient_clip: float = number(5)  # 0 turns it off
    crop_padding: int = number(4, 0, 10_000, follows="side")
    crop_fill: str = one_of("black", "mirror")
    flip: bool = True
    alternating_flip: bool = False  # each image is flipped in every other epoch
    resized_crop: bool = False
    balance: bool = False  # make every class count the same
    jitter: float = number(0, 0, 1)
    warp: float = number(0, 0, 1)  # the share of the images that are turned and zoomed a little
    precision: str = one_of("auto", "float32", "bfloat16")
    cuda_graph: bool = True
    triton: bool = False  # it has no effect, and is kept for the commands that give it

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            choices, limits = setting.metadata.get("choices"), setting.metadata.get("range")
            if choices and value not in choices:
                raise unknown(setting.name, value, choices)
            if limits and value is not None:
                _require_within(setting.name, value, *limits)


@dataclass(frozen=True, kw_only=True)
class SupervisedRecipe(Recipe):
    """What the training of a cell net and of an NSA net share."""

    cutout: int = number(16, 0, 10_000, follows="side")
    auxiliary_weight: float = number(0.4)  # 0 leaves the auxiliary head out
    label_smoothing: float = number(0, 0, 1)
    precise_norm: bool = False  # measure batch norm's statistics again at the end


@dataclass(frozen=True, kw_only=True)
class TrainingRecipe(SupervisedRecipe):
    drop_path: float = number(0.2, 0, 0.99)  # reached at the end, rising from 0
    freeze: str = "off"  # with trained weights: stem, cells, or a number of cells
    calibrate: bool = False  # fit a temperature on a few images that are held out
    average_over: float = number(0, 0, 1)  # the share of the run that the final weights average
    teacher_size: int = number(112, 14, 1024)  # the side of the images that a teacher is shown
    compile: bool = False  # with torch.compile


R = TypeVar("R", bound=Recipe)
