"""The options of every kind of run. To add one, declare it in one of these groups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypedDict, cast

from acatool.config.budget import BudgetOptions, CountOptions, budgets_in
from acatool.config.presets import MODERN
from acatool.config.recipe import Recipe, StochasticRecipe, TrainingRecipe, typed_changes
from acatool.config.search import SearchRecipe
from acatool.config.time_limit import TimeLimit, start_clock
from acatool.files import PathLike
from acatool.option import Option
from acatool.plan.shape import NetOptions, StackOptions, spelled_size

SPACE_HELP = "s, s1 to s7, no-none, dense, nb201, or operations with commas between."
AUTO, NO_BACKBONE = "auto", "none"
SIZES = ("channels", "cells")  # the parts of a shape that are settings of a recipe
LAYOUT_OPTIONS = ("layout", "align", "se", "stem", "padded")  # those that are options


def absolute(path: PathLike) -> str:
    """Spell a path so that it means the same from any folder."""
    return str(Path(path).expanduser().resolve())


def _backbone_name(name: PathLike) -> str:
    if str(name).lower() in (AUTO, NO_BACKBONE):
        return str(name).lower()
    return absolute(name) if Path(name).expanduser().is_dir() else str(name)


def _recipe_name(name: str) -> str:
    return MODERN if name.lower() == "timed" else name.lower()


Location = partial(
    Option, parse=absolute, may_change=True
)  # files may move; their content is compared
PerCall = partial(Option, stored=False)


class DataOptions(TypedDict, total=False):
    """Where the images are, and how their labels and groups are found."""

    data: Annotated[
        Any,  # in Python also a Dataset, or a dictionary of them
        Option(
            "A folder, table or .npz; digits, cifar10, cifar100, svhn, fashion-mnist.",
            may_change=True,
        ),
    ]
    data_dir: Annotated[PathLike, Location("Where named data sets are kept. By default ./data.")]
    images: Annotated[PathLike, Location("The folder of the files that a table lists.")]
    file_column: Annotated[
        str, Option("The table's column of files, by name or number.", may_change=True)
    ]
    label_column: Annotated[
        str, Option("The table's column of labels, by name or number.", may_change=True)
    ]
    group_column: Annotated[str, Option("The table's column of patients or bursts, or none.")]
    group_by: Annotated[str, Option("A regular expression whose first capture is a path's group.")]


class ImageOptions(DataOptions, total=False):
    """Which of those images a run learns from, and at what size."""

    image_size: Annotated[
        int | str, Option("Resize the images to this side, or height×width.", parse=spelled_size)
    ]
    limit: Annotated[int, Option("Use at most this many training images, evenly over the classes.")]


class ProcessOptions(TypedDict, total=False):
    """Where and how a run is carried out."""

    seed: Annotated[int, Option("The seed of all that is random.", 0, within=(0, 2**63 - 1))]
    device: Annotated[str, PerCall("auto, cpu, cuda or cuda:N.", "auto")]
    out: Annotated[PathLike, PerCall("The run's folder. By default a fresh one under ./runs.")]
    resume: Annotated[bool, PerCall("Go on with the run in --out.", False)]
    tensorboard: Annotated[bool, PerCall("Also write TensorBoard logs.", False)]


class RecipeOptions(TypedDict, total=False):
    """The named recipe, and changes to it."""

    recipe: Annotated[
        str,
        Option("The named set of settings, such as paper, quick or modern.", parse=_recipe_name),
    ]
    epochs: Annotated[
        int, Option("The epochs of each stage. Schedules stretch to fit.", sets="epochs")
    ]
    batch_size: Annotated[
        int,
        Option("The images in a step, over all GPUs. The rate scales with it.", sets="batch_size"),
    ]
    accumulate: Annotated[int, Option("Pass a batch in this many pieces.", sets="accumulate")]
    settings: Annotated[
        Mapping[str, object],
        PerCall("key=value, for any setting. `--set help` lists them.", flag="--set"),
    ]
    config: Annotated[PathLike, PerCall("A TOML file of flags and settings.")]


class MethodOptions(TypedDict, total=False):
    """How to search."""

    method: Annotated[
        str, Option("The search method: by default aca, or chain within a budget.", parse=str.lower)
    ]
    space: Annotated[str, Option(f"{SPACE_HELP} By default the method's own.", sets="search.space")]


class TimeOptions(TypedDict, total=False):
    """The time that a run may take."""

    max_time: Annotated[
        str | float | TimeLimit,
        Option("The time for the whole run, as in 10min.", parse=start_clock),
    ]


class LabelOptions(TypedDict, total=False):
    """Learning from few labels."""

    labels: Annotated[
        int, Option("Keep this many labels, and treat the other images as unlabelled.")
    ]


class TeacherOptions(LabelOptions, total=False):
    """Learning from a pretrained model."""

    teacher: Annotated[PathLike, Option("A timm model, by name or as a folder.", may_change=True)]
    unlabelled: Annotated[PathLike, Location("A folder of unlabelled images for the teacher.")]


class BackboneOptions(TypedDict, total=False):
    """Starting from a pretrained model."""

    backbone: Annotated[
        PathLike,
        Option(
            "A timm model to fine-tune, by name or as a folder. In `run` also auto or none.",
            parse=_backbone_name,
            may_change=True,
        ),
    ]


class WeightOptions(TypedDict, total=False):
    """Trained weights."""

    weights: Annotated[
        PathLike,
        Option("A run, its model.safetensors, or a state dict: ours or DARTS's.", may_change=True),
    ]
    mean: Annotated[Sequence[float], Option("Each channel's mean, for another program's weights.")]
    std: Annotated[Sequence[float], Option("Each channel's deviation, for such weights.")]


class ResultOptions(TypedDict, total=False):
    """Files that show a test in detail."""

    errors: Annotated[PathLike, PerCall("List the mistakes in this .csv, the worst first.")]
    confusion: Annotated[
        PathLike, PerCall("Draw the confusion matrix into this .svg, .png or .pdf.")
    ]


class CommonOptions(ImageOptions, RecipeOptions, ProcessOptions, StackOptions, total=False):
    """The options that every kind of run takes."""


class SearchOptions(CommonOptions, MethodOptions, BudgetOptions, total=False):
    """The keyword arguments of `run_search`."""


class ScoreOptions(ImageOptions, total=False):
    """The keyword arguments of `score`, besides its own."""

    seed: Annotated[int, Option("The seed of the cells, the images and the weights.", 0)]
    device: Annotated[str, PerCall("auto, cpu, cuda or cuda:N.", "auto")]
    settings: Annotated[
        Mapping[str, object], PerCall("key=value, such as cells=8 or score_size=32.", flag="--set")
    ]


class _Training(
    CommonOptions, NetOptions, TimeOptions, TeacherOptions, BackboneOptions, ResultOptions
):
    """The options that `train` and `run` share."""


class TrainOptions(_Training, WeightOptions, total=False):
    """The keyword arguments of `train`."""

    freeze: Annotated[
        str | int, Option("Keep the stem, all cells or blocks, or the stem and N.", sets="freeze")
    ]


class RunOptions(SearchOptions, _Training, total=False):
    """The keyword arguments of `run`."""

    search_epochs: Annotated[int, Option("--epochs for the search alone.", sets="search.epochs")]
    compare: Annotated[bool, Option("Search in any case, and train every candidate in full.")]
    thumbnails: Annotated[bool, PerCall("Show the worst mistakes, your own images, in the page.")]


class NsaOptions(CommonOptions, LabelOptions, ResultOptions, total=False):
    """The keyword arguments of `nsa_train`."""

    variant: Annotated[
        str,
        Option(
            "nsa, nsa-i, nsa-id, residual, mc-dropout, labels-only or pi.", "nsa-i", parse=str.lower
        ),
    ]
    architectures: Annotated[
        int, Option("How many wirings the weights are trained under.", sets="architectures")
    ]
    nodes: Annotated[int, Option("The nodes in a stage: 8, or 4 in `quick`.", sets="cells")]


class _Study(CommonOptions, CountOptions):
    """The options that a study hands to each of its trials."""


class Options(RunOptions, TrainOptions, NsaOptions, total=False):
    """The options of any run once they are merged. One that has no value is absent."""

    changes: Mapping[str, Mapping[str, object]]  # by phase, the settings that the user changed
    has_search_settings: bool  # whether any of those was given for the search alone
    padded: bool  # of the shape. It comes from a genotype or a budget, and never from the user.


@dataclass(frozen=True)
class RunKind:
    """A kind of run: the options that it takes, and the recipe of each of its phases."""

    name: str
    options: Any  # one of the TypedDicts above
    phases: Mapping[str, type[Recipe]]
    sized: str  # the phase whose net --channels and --cells size


SEARCH = RunKind("search", SearchOptions, {"search": SearchRecipe}, "search")
TRAIN = RunKind("train", TrainOptions, {"train": TrainingRecipe}, "train")
NSA = RunKind("nsa", NsaOptions, {"train": StochasticRecipe}, "train")
RUN = RunKind("run", RunOptions, {**SEARCH.phases, **TRAIN.phases}, "train")
STUDY = replace(RUN, name="study", options=_Study)
# The net that a search fits to a budget takes its size from the `train.` settings.
FITTED_SEARCH = replace(SEARCH, phases=RUN.phases)
KINDS = {kind.name: kind for kind in (SEARCH, TRAIN, NSA, RUN, STUDY)}


def named_backbone(options: Mapping[str, Any]) -> str | None:
    """Return the name or the folder of the one backbone that the user has asked for, if any."""
    name: str | None = options.get("backbone")
    return None if name in (AUTO, NO_BACKBONE) else name


def is_limited(options: Options) -> bool:
    """Say whether a run chooses its net's shape: for a budget, a time limit or a backbone."""
    has_backbone = options.get("backbone", NO_BACKBONE) != NO_BACKBONE
    return "max_time" in options or bool(budgets_in(options)) or has_backbone


def with_settings(options: Options, phase: str, settings: Mapping[str, object]) -> Options:
    """Add changes to one phase's recipe, as if the user had asked for them."""
    changes = {**options["changes"], phase: {**options["changes"].get(phase, {}), **settings}}
    return options | {"changes": changes}


def with_shape(options: Options, shape: Mapping[str, Any]) -> Options:
    """Return the options as if the user had asked to train a network of this shape."""
    layout = {name: shape[name] for name in LAYOUT_OPTIONS if name in shape}
    sizes = {name: shape[name] for name in SIZES if name in shape}
    return with_settings(options | cast(Options, layout), "train", sizes)


def asked_of_training(options: Options, *names: str) -> dict[str, Any]:
    """Return those of the named training settings that the user has changed, in their types."""
    changes = options["changes"].get("train", {})
    asked = typed_changes(
        TrainingRecipe(), {name: changes[name] for name in names if name in changes}
    )
    TrainingRecipe(**asked)  # which checks their ranges
    return asked


def asked_shape(options: Options) -> dict[str, Any]:
    """Return what the options say of the trained network's shape."""
    layout = {name: value for name, value in options.items() if name in LAYOUT_OPTIONS}
    return layout | asked_of_training(options, *SIZES)
