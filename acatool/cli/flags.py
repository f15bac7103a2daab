"""Arguments and groups of flags that several commands share."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from acatool.errors import UserError, brief
from acatool.genotype.sources import Opened, open_source

Command = TypeVar("Command", bound=Callable[..., None])
Flags = Mapping[str, Any]  # a keyword argument's name to its annotation

GenotypeArgument = Annotated[
    str,
    typer.Argument(
        metavar="GENOTYPE",
        help="A genotype file, a shipped name, a run folder, a model, an nb201 string, or -.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON value and nothing else.")]
SPACE_HELP = "s, s1 to s7, no-none, dense, nb201, or operations with commas between."
Nodes = Annotated[int, typer.Option(help="The nodes in a cell.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]


def _group(panel: str, **flags: tuple[Any, ...]) -> Flags:
    """Each flag has a type and a help text, and then its spellings if they are not its name."""
    return {
        name: Annotated[kind | None, typer.Option(*spellings, help=text, rich_help_panel=panel)]
        for name, (kind, text, *spellings) in flags.items()
    }


def only(flags: Flags, *names: str) -> Flags:
    return {name: flags[name] for name in names}


SHAPE = _group(
    "Network",
    layout=(str, "cifar, imagenet, compact or nb201."),
    channels=(int, "The width of the first cells."),
    cells=(int, "How many cells are stacked."),
    classes=(int, "How many logits come out."),
    input=(str, "The image size, as in 3x32x32."),
    allocation=(str, "adaptive, direct, none or fixed:N. By default the genotype's own."),
    align=(int, "Round allocated widths up to a multiple of this."),
    se=(bool, "Add squeeze and excitation after every cell.", "--se"),
    stem=(int, "The stride of the compact layout's stem: 1, 2, 4 and so on."),
)
PICK = _group(
    "Genotype file",
    pick=(str, "Which of several genotypes: a name, a number from 1, or -1 for the last."),
    ops=(str, "The columns of α tables: darts, pt.darts, a space's name, or a list."),
)
TRAINED_SHAPE = only(SHAPE, "layout", "channels", "cells", "allocation", "align", "se", "stem")
DATA = _group(
    "Data",
    data=(
        str,
        "A folder, a table, an .npz file, digits, cifar10, cifar100, svhn or fashion-mnist.",
    ),
    data_dir=(Path, "Where named data sets are found or downloaded to. By default ./data."),
    images=(Path, "The folder of the files that a table lists."),
    file_column=(str, "The table's column of files, by name or number, if that is in doubt."),
    label_column=(str, "Its column of labels, likewise."),
    group_column=(str, "Its column of patients, specimens or bursts. Each stays on one side."),
    group_by=(str, "The same from each path, by a regular expression's first capture."),
)
RUN = {
    **DATA,
    **_group(
        "Data",
        image_size=(str, "Resize to this side, or to height×width."),
        limit=(int, "Use at most this many training images, evenly over the classes."),
    ),
    **_group(
        "Run",
        recipe=(
            str,
            "Such as paper, quick, modern or timed. The docs on recipes give the default.",
        ),
        epochs=(int, "For each stage. Warm-ups and schedules follow."),
        batch_size=(int, "Over all ranks. The learning rate follows, unless it is set too."),
        accumulate=(int, "Pass each batch through in this many pieces, to save memory."),
        settings=(list[str], "key=value, for any setting of the recipe.", "--set"),
        config=(Path, "A TOML file of flags and settings."),
        seed=(int, "By default 0."),
        device=(str, "auto, cpu, cuda or cuda:N."),
        out=(Path, "The run's folder. By default a fresh one under ./runs."),
        resume=(bool, "Go on with the run in --out.", "--resume"),
        tensorboard=(bool, "Also write TensorBoard logs.", "--tensorboard"),
    ),
}
PARTS = _group(
    "Method",
    nodes=(int, "The nodes in a cell."),
    partial=(int, "K: search 1/K of each edge's channels."),
    shuffle=(bool, "Shuffle the searched and the bypassed channels."),
    auxiliary_skip=(str, "off, linear, cosine or constant."),
    edge_normalisation=(
        bool,
        "Learn a weight for each edge.",
        "--edge-normalisation/--no-edge-normalisation",
    ),
    chain=(bool, "Each node reads the state before it, and the last is the output."),
    order=(int, "1 or 2: the order of α's gradient."),
)
METHOD = {
    **_group(
        "Method",
        method=(str, "By default aca; in a budget, chain. `acatool methods` lists them."),
        space=(str, f"{SPACE_HELP} By default the method's own."),
    ),
    **PARTS,
}
BUDGET = _group(
    "Budget",
    max_latency=(str, "For one image in onnxruntime, as in 0.6ms. `run` takes several: 0.3ms,1ms."),
    max_macs=(str, "Multiply-adds, as in 600M, the mobile setting."),
    max_params=(str, "Parameters, as in 3.3M."),
    max_size=(str, "Of the ONNX file, as in 500kB."),
    provider=(str, "onnxruntime's, for the latency. By default cpu."),
    threads=(int, "For the latency. By default 1."),
    measure_with=(str, "A command that is given an ONNX file, and prints its milliseconds."),
    export_precision=(
        str,
        "Of the ONNX file: fp32, fp16 or int8.",
        "--precision",
        "--export-precision",
    ),
)
TIME = _group(
    "Time",
    max_time=(str, "For everything, as in 10min. The run plans how to spend it."),
    estimate=(bool, "Print that plan, and stop.", "--estimate"),
    compare=(bool, "Search in any case, and also train the second finalist.", "--compare"),
)
TEACHER = _group(
    "Teacher",
    teacher=(str, "A pretrained timm model to learn from, by name or as a folder."),
    unlabelled=(Path, "A folder of images without labels, for the teacher to teach on."),
    labels=(int, "Keep only this many labels, evenly over the classes."),
)
STOCHASTIC = _group(
    "Architectures",
    variant=(str, "nsa, nsa-i (the default), nsa-id, residual, mc-dropout, labels-only or pi."),
    architectures=(int, "S: how many to train under. By default 5."),
    labels=(int, "Keep only this many labels, and learn from the other images without."),
    nodes=(int, "The nodes in a stage. By default 8, and 4 in the short recipes."),
)
MEMBERS = _group(
    "NSA runs",
    architecture=(str, "One in place of the ensemble: an index from 0, seed:N or a JSON file."),
    passes=(int, "The most architectures in the ensemble. By default 100."),
)
UNCERTAINTY = _group(
    "Results",
    ood=(str, "Other data or any folder of images, to be told from the model's own."),
    plot=(Path, "Draw the reliability plot into this .svg, .png or .pdf."),
)
RESULTS = _group(
    "Results",
    errors=(Path, "List the images that it gets wrong in this .csv, the worst first."),
    confusion=(Path, "Draw the confusion matrix into this .svg, .png or .pdf."),
)
THUMBNAILS = _group(
    "Results",
    thumbnails=(
        bool,
        "Show the worst mistakes in the page. These are your images.",
        "--thumbnails",
    ),
)
FREEZE = _group(
    "Weights",
    freeze=(str, "Keep these as they are: stem, cells, or the stem and the first N cells."),
)
WEIGHTS = _group(
    "Weights",
    weights=(Path, "A training run, its model.safetensors, or a state dict: ours or DARTS's."),
    mean=(list[str], "Each channel's mean, for another program's weights."),
    std=(list[str], "Each channel's deviation, likewise."),
)


def taking(*groups: Flags) -> Callable[[Command], Command]:
    """Make groups of flags the `**options` of a command."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        *own, _ = signature.parameters.values()
        flags = {name: annotation for group in groups for name, annotation in group.items()}
        shared = (
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
            for name, kind in flags.items()
        )
        vars(command)["__signature__"] = signature.replace(parameters=[*own, *shared])
        command.__annotations__.update(flags)
        return command

    return decorate


def open_argument(name: str, options: dict[str, Any]) -> Opened:
    """Open a genotype, taking the `PICK` flags out of `options`."""
    return open_source(name, pick=options.pop("pick"), ops=options.pop("ops"))


def numbers(flag: str, texts: list[str]) -> list[float]:
    """A flag's numbers, whether it was repeated or given a list."""
    try:
        return [float(part) for text in texts for part in text.replace(",", " ").split()]
    except ValueError:
        raise UserError(f"{flag} takes numbers with commas between, not {brief(texts)}.") from None
