"""The commands that train something."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

import acatool
from acatool.cli.deployment import show_timings
from acatool.cli.flags import (
    PICK,
    RUN,
    SHAPE,
    SPACE_HELP,
    TRAINED_SHAPE,
    AsJson,
    GenotypeArgument,
    only,
    open_argument,
    run_options,
    taking,
)
from acatool.cli.output import print_json, show, show_genotype, suggest

Method = Annotated[str, typer.Option(help="The search method.")]
Space = Annotated[str | None, typer.Option(help=f"{SPACE_HELP} By default the method's own.")]


def _same_data(options: Mapping[str, Any]) -> list[object]:
    """The flags that the next command should repeat."""
    given = (name for name in ("data", "data_dir", "limit", "recipe") if options[name])
    return [part for name in given for part in (f"--{name.replace('_', '-')}", options[name])]


@taking(RUN, TRAINED_SHAPE)
def run(
    method: Method = "aca",
    space: Space = None,
    search_epochs: Annotated[
        int | None, typer.Option(help="--epochs for the search alone.")
    ] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Search, draw, train, export and benchmark, into one folder."""
    outcome = acatool.run(method, space=space, search_epochs=search_epochs, **run_options(options))
    if as_json:
        print_json(outcome)
    else:
        show_genotype(outcome.genotype)
        show(f"{outcome.parameters:,} parameters, {outcome.macs:,} multiply-adds")
        show(
            f"Accuracy on {outcome.test_images:,} test images: {outcome.test_accuracy:.2%} in "
            f"torch, {outcome.onnx_accuracy:.2%} in onnxruntime\n"
        )
        show_timings(outcome.latency)
        show(
            f"\nIn {outcome.folder}: {', '.join(sorted(p.name for p in outcome.folder.iterdir()))}"
        )
    suggest("inspect", outcome.folder)


@taking(RUN, only(SHAPE, "channels", "cells"))
def search(
    method: Method = "aca", space: Space = None, as_json: AsJson = False, **options: Any
) -> None:
    """Search for a genotype. --channels and --cells size the super-net."""
    found = acatool.run_search(method, space=space, **run_options(options))
    if as_json:
        print_json(found)
    else:
        show_genotype(found.genotype)
        show(f"Wrote {found.folder / 'genotype.json'}")
    suggest("train", found.folder, *_same_data(options))


@taking(RUN, TRAINED_SHAPE, PICK)
def train(genotype: GenotypeArgument, as_json: AsJson = False, **options: Any) -> None:
    """Train a genotype's network from scratch, and test its last epoch."""
    trained = acatool.train(open_argument(genotype, options), **run_options(options))
    if as_json:
        print_json(trained)
    else:
        show(f"Accuracy on {trained.test_images:,} test images: {trained.test_accuracy:.2%}")
        show(f"Wrote {trained.folder / 'model.safetensors'}")
    suggest("export", trained.folder, trained.folder / "model.onnx")


PANEL, COMMANDS = "Search and train", {"run": run, "search": search, "train": train}
