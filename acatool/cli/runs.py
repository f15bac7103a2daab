"""The commands that search and train."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated, Any

import typer

import acatool
from acatool import ranks
from acatool.cli.config import run_arguments
from acatool.cli.deployment import show_timings
from acatool.cli.flags import (
    METHOD,
    PICK,
    RUN,
    SHAPE,
    TRAINED_SHAPE,
    AsJson,
    GenotypeArgument,
    only,
    open_argument,
    taking,
)
from acatool.cli.output import print_json, show, show_genotype, suggest

REPEATED = ("config", "data", "data_dir", "image_size", "limit", "recipe", "layout")


def _repeated(options: Mapping[str, Any]) -> list[object]:
    """The flags that the next command should repeat."""
    given = (name for name in REPEATED if name in options)
    return [part for name in given for part in (f"--{name.replace('_', '-')}", options[name])]


@taking(METHOD, RUN, TRAINED_SHAPE)
def run(
    search_epochs: Annotated[
        int | None, typer.Option(help="--epochs for the search alone.")
    ] = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Search, draw, train, export and benchmark, into one folder."""
    outcome = acatool.run(**run_arguments({**flags, "search_epochs": search_epochs}))
    if as_json:
        print_json(outcome)
    elif ranks.leads():
        show_genotype(outcome.genotype)
        show(f"{outcome.parameters:,} parameters, {outcome.macs:,} multiply-adds")
        show(
            f"Accuracy on {outcome.test_images:,} {outcome.test_split} images: "
            f"{outcome.test_accuracy:.2%} in torch, {outcome.onnx_accuracy:.2%} in onnxruntime\n"
        )
        show_timings(outcome.latency)
        show(
            f"\nIn {outcome.folder}: {', '.join(sorted(p.name for p in outcome.folder.iterdir()))}"
        )
    suggest("inspect", outcome.folder)


@taking(METHOD, RUN, only(SHAPE, "layout", "channels", "cells"))
def search(as_json: AsJson = False, **flags: Any) -> None:
    """Search for a genotype. --channels and --cells size the super-net."""
    options = run_arguments(flags)
    found = acatool.run_search(**options)
    if as_json:
        print_json(found)
    else:
        show_genotype(found.genotype)
        show(f"Wrote {found.folder / 'genotype.json'}")
    suggest("train", found.folder, *_repeated(options))


@taking(RUN, TRAINED_SHAPE, PICK)
def train(genotype: GenotypeArgument, as_json: AsJson = False, **flags: Any) -> None:
    """Train a genotype's network from scratch, and test its last epoch."""
    trained = acatool.train(open_argument(genotype, flags), **run_arguments(flags))
    if as_json:
        print_json(trained)
    else:
        images = f"{trained.test_images:,} {trained.test_split} images"
        show(f"Accuracy on {images}: {trained.test_accuracy:.2%}")
        show(f"Wrote {trained.folder / 'model.safetensors'}")
    suggest("export", trained.folder, trained.folder / "model.onnx")


def methods(as_json: AsJson = False) -> None:
    """List the search methods, each with the settings in which it differs from DARTS."""
    from acatool.search.methods import DARTS, METHODS
    from acatool.training.changes import as_text

    if as_json:
        print_json(
            {name: {"summary": m.summary, **asdict(m.recipe)} for name, m in METHODS.items()}
        )
        return
    for name, method in METHODS.items():
        own = {k: v for k, v in asdict(method.recipe).items() if v != getattr(DARTS, k)}
        shown = own or asdict(DARTS)
        show(f"{name}: {method.summary}", style="bold")
        show("  " + " ".join(f"{key}={as_text(value)}" for key, value in shown.items()))


PANEL = "Search and train"
COMMANDS = {"run": run, "search": search, "train": train, "methods": methods}
