"""Recipes: the settings of a run, each declared once with its default, meaning and range."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from math import sqrt
from typing import Any, TypeVar

from acatool.config.values import SWITCH, as_text, typed
from acatool.errors import UserError, brief, choose, require_whole, unknown
from acatool.genotype.spaces import NSA_NODES
from acatool.genotype.wiring import MAX_ARCHITECTURES, MAX_NODES
from acatool.plan.shape import MAX_CELLS, MAX_CHANNELS

MAX_EPOCHS, MAX_BATCH_SIZE = 100_000, 1_000_000
OWN = "own_settings"  # the field of a search recipe that holds those which its method declares
FREE_SETTINGS = ("cuda_graph", "compile")  # they change no result, so a resumed run may change them


def setting(
    default: Any, help: str, least: float = 0, most: float = 1e30, follows: str = ""
) -> Any:
    """Declare a setting. A number scales with the one that it `follows`, unless it is set too."""
    metadata = {"help": help, "range": (least, most), "follows": follows}
    return field(default=default, metadata=metadata)


def one_of(help: str, *choices: str) -> Any:
    """Declare a setting that is one of a few words, by default the first."""
    metadata = {"help": f"{help} One of {', '.join(choices)}.", "choices": choices}
    return field(default=choices[0], metadata=metadata)


def _require_within(name: str, value: Any, least: float, most: float) -> None:
    for each in value if isinstance(value, tuple) else (value,):
        if isinstance(each, int | float) and not least <= each <= most:
            raise UserError(f"{name} must be from {least:,g} to {most:,g}, not {brief(value)}.")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings that search and training share."""

    channels: int = setting(16, "The channels of the first cells.", 1, MAX_CHANNELS)
    cells: int = setting(5, "How many cells are stacked.", 1, MAX_CELLS)
    epochs: int = setting(50, "The passes over the training images.", 1, MAX_EPOCHS)
    batch_size: int = setting(64, "The images in a step, over all ranks.", 2, MAX_BATCH_SIZE)
    accumulate: int = setting(1, "The pieces in which a batch passes through.", 1, MAX_BATCH_SIZE)

    learning_rate: float = setting(0.025, "The weights' highest rate.", follows="batch_size")
    final_learning_rate: float = setting(0, "The weights' last rate.", follows="batch_size")
    warmup_epochs: float = setting(0, "The epochs over which the rate rises.", follows="epochs")
    schedule: str = one_of(
        "How the learning rate falls.", "cosine", "linear", "exponential", "steps", "trapezoid"
    )
    milestones: tuple[float, ...] = setting(
        (), "The shares of the run at which `steps` lowers the rate.", 0, 1
    )
    schedule_every: str = one_of("How often the rate changes.", "epoch", "step")
    optimiser: str = one_of(
        "The optimiser. Muon leaves all but the convolutions to SGD.", "sgd", "muon", "adam"
    )
    muon_rate: float = setting(0.8, "Muon's rate, as a share of the learning rate.")
    muon_momentum: float = setting(0.6, "Muon's momentum.", 0, 0.999)
    muon_weight_decay: float = setting(0.05, "Muon's weight decay.", follows="weight_decay")
    initialisation: str = one_of("How dense 3×3 convolutions start.", "random", "identity")
    whitening: bool = setting(False, "Start the first convolution as whitening filters.")
    shift_rate: float = setting(1, "The rate of batch norms' shifts, as a multiple of the others'.")
    momentum: float = setting(0.9, "SGD's momentum.", 0, 0.999)
    nesterov: bool = setting(False, "Use Nesterov's momentum.")
    weight_decay: float = setting(3e-4, "SGD's weight decay.")
    gradient_clip: float = setting(5, "The largest norm of the gradient; 0 is any.")

    crop_padding: int = setting(4, "The most pixels that an image shifts.", 0, 10_000, "side")
    crop_fill: str = one_of("What fills the edge of a shifted image.", "black", "mirror")
    flip: bool = setting(True, "Mirror images at random. For your own images a probe decides.")
    alternating_flip: bool = setting(False, "Mirror each image in every other epoch instead.")
    resized_crop: bool = setting(False, "Train on random resized crops.")
    balance: bool = setting(False, "Make every class count the same. Skewed classes turn it on.")
    brightness: float = setting(0, "How much the light changes. For your images: 0.3 or 0.", 0, 1)
    jitter: float = setting(0, "How much the colours change at random.", 0, 1)
    warp: float = setting(0, "The share of the images that are turned and zoomed a little.", 0, 1)

    precision: str = one_of(
        "The type that a step computes in.", "auto", "float32", "bfloat16", "float16"
    )
    cuda_graph: bool = setting(True, "Replay each step as a CUDA graph.")

    def __post_init__(self) -> None:
        for each in fields(self):
            value, declared = getattr(self, each.name), each.metadata
            if "choices" in declared and value not in declared["choices"]:
                raise unknown(each.name, value, declared["choices"])
            if "range" in declared:
                _require_within(each.name, value, *declared["range"])


@dataclass(frozen=True, kw_only=True)
class SupervisedRecipe(Recipe):
    """The settings that all trainings share."""

    cutout: int = setting(16, "The side of a square that is blanked out.", 0, 10_000, "side")
    auxiliary_weight: float = setting(0.4, "The weight of the auxiliary head; 0 leaves it out.")
    label_smoothing: float = setting(0, "The share of a label that goes to all classes.", 0, 1)
    precise_norm: bool = setting(False, "Measure batch norm's statistics again at the end.")


@dataclass(frozen=True, kw_only=True)
class TrainingRecipe(SupervisedRecipe):
    """The settings of `train`."""

    drop_path: float = setting(0.2, "The chance to drop a path, reached at the end.", 0, 0.99)
    freeze: str = setting(
        "off", "What does not learn: stem, cells, blocks, or the stem and N of them."
    )
    calibrate: bool = setting(False, "Fit a temperature on a few images that are held out.")
    average_over: float = setting(0, "The share of the run that the final weights average.", 0, 1)
    teacher_size: int = setting(112, "The side at which a teacher sees an image.", 14, 1024)
    compile: bool = setting(False, "Compile the net with torch.compile.")


@dataclass(frozen=True, kw_only=True)
class StochasticRecipe(SupervisedRecipe):
    """The settings of `nsa train`."""

    cells: int = setting(NSA_NODES, "The nodes in a stage.", 1, MAX_NODES)
    architectures: int = setting(5, "How many architectures are trained.", 1, MAX_ARCHITECTURES)
    per_example: bool = setting(False, "Draw an architecture for each image, not for each batch.")
    learned_edges: bool = setting(False, "Give each architecture its own edge weights.")
    conditional_norm: bool = setting(False, "Give each its own batch-norm scales and shifts.")
    residual: bool = setting(False, "Use one fixed wiring in place of the seeded ones.")
    dropout: float = setting(0, "Dropout, which stays on in the ensemble's passes.", 0, 0.99)
    auxiliary_weight: float = setting(0.1, "The weight of the auxiliary head; 0 leaves it out.")

    # These count only when some images have no label.
    consistency: float = setting(20, "The weight of the consistency loss, with `--labels`.")
    ramp: float = setting(0.5, "The share of the run over which `consistency` rises.", 0, 1)
    patience: float = setting(0, "Stop after so many epochs of no gain.", 0, MAX_EPOCHS, "epochs")

    def __post_init__(self) -> None:
        require_whole("nodes", self.cells, 1, MAX_NODES)  # under the name that its flag has
        super().__post_init__()
        if self.residual and self.architectures > 1:
            raise UserError("the residual net has one architecture. Leave --architectures out.")


R = TypeVar("R", bound=Recipe)


def typed_changes(recipe: Recipe, changes: Mapping[str, object]) -> dict[str, Any]:
    """Convert a user's settings, as text or values, to the types that the recipe holds."""
    kinds: dict[str, Any] = {each.name: each.type for each in fields(recipe) if each.name != OWN}
    declared: Mapping[str, Any] = getattr(recipe, OWN, {})
    kinds |= {name: type(default) for name, default in declared.items()}
    texts = {name: as_text(value) for name, value in changes.items()}
    if texts.get("auxiliary_skip") in SWITCH:
        texts["auxiliary_skip"] = "linear" if SWITCH[texts["auxiliary_skip"]] else "off"
    found = {name: typed(name, choose("setting", name, kinds), texts[name]) for name in texts}
    own = {name: found.pop(name) for name in declared if name in found}
    return found | {OWN: {**declared, **own}} if own else found


def rescaled(recipe: R, leader: str, factor: float) -> R:
    """Scale the settings that follow `leader`."""
    scaled: dict[str, Any] = {}
    for each in fields(recipe):
        if each.metadata.get("follows") == leader:
            value = getattr(recipe, each.name) * factor
            scaled[each.name] = int(value) if each.type is int else float(f"{value:.12g}")
    return replace(recipe, **scaled)


def customised(recipe: R, changes: Mapping[str, Any]) -> R:
    """Apply changes. A setting that follows another is scaled with it, unless it is set too."""
    changed = replace(recipe, **changes)
    for leader in ("epochs", "batch_size", "weight_decay"):
        if not getattr(recipe, leader):
            continue
        factor = getattr(changed, leader) / getattr(recipe, leader)
        if leader == "batch_size" and recipe.optimiser == "muon":
            factor = sqrt(factor)  # its steps have one length, however large the gradient is
        changed = rescaled(changed, leader, factor)
    changed = replace(changed, **changes)
    final_rate = min(changed.final_learning_rate, changed.learning_rate)
    return replace(changed, final_learning_rate=final_rate)
