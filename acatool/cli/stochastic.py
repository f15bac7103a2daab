"""The `acatool nsa` commands."""

from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import typer

import acatool
from acatool.cli.flags import DATA, AsJson, Device, flags_of, taking, with_plugins, without
from acatool.cli.output import print_json, show, suggest
from acatool.cli.runs import run_arguments, show_outcome
from acatool.config.options import NsaOptions
from acatool.genotype.spaces import NSA_NODES


@taking(without(flags_of(NsaOptions), "cells", "align", "se", "stem"))
def train(as_json: AsJson = False, **flags: Any) -> None:
    """Train one set of weights under many random wirings, and test their ensemble."""
    trained = acatool.nsa_train(**run_arguments(flags))
    show_outcome(trained, as_json)
    suggest("nsa", "diagnose", trained.folder)


@taking(DATA)
def diagnose(
    run: Annotated[Path, typer.Argument(help="An NSA run's folder.")],
    architectures: Annotated[int, typer.Option(help="How many to compare.")] = 100,
    limit: Annotated[int | None, typer.Option(help="Use at most this many images.")] = None,
    device: Device = "auto",
    out: Annotated[Path | None, typer.Option(help="A folder. By default the run's.")] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Measure the batch-norm gap, var(μ), unseen architectures and the ensemble's gain."""
    found = acatool.nsa_diagnose(
        run, architectures=architectures, limit=limit, device=device, out=out, **options
    )
    if as_json:
        print_json(found)
        return
    for name, each in (("seen", found.seen), ("unseen", found.unseen)):
        if each:
            show(
                f"Mean accuracy of {len(each.running)} {name}: {fmean(each.running):.2%} with "
                f"running statistics, {fmean(each.batch):.2%} with batch statistics"
            )
    if auc := found.seen_auc:
        show(f"AUC of seen against unseen: {auc['running']:.2f} and {auc['batch']:.2f}")
    else:
        show("Unseen architectures: none can run, since each has parameters of its own")
    show(f"Batch-norm gap: {found.batch_norm_gap:.2%}")
    show(f"var(μ) on {found.fixed_batch:,} images: {found.mean_variance:.3g}")
    show(f"Ensemble of {len(found.ensemble_accuracy)}: {found.ensemble_accuracy[-1]:.2%}")
    show(f"Wrote {found.figure} and {found.figure.with_suffix('.json')}")


def render(
    architectures: Annotated[
        list[str] | None,
        typer.Argument(help="Indices from 0, seed:N, residual, JSON files or an NSA run."),
    ] = None,
    out: Annotated[
        Path, typer.Option("--out", "-o", help="An .svg, .png or .pdf; or .json, for one wiring.")
    ] = Path("wirings.svg"),
    nodes: Annotated[int, typer.Option(help="In a stage, unless a file says.")] = NSA_NODES,
    as_json: AsJson = False,
) -> None:
    """Draw an architecture stage by stage, or several side by side."""
    from acatool.draw.wirings import find_wirings, write_wirings

    wirings = find_wirings(architectures or (), nodes)
    path = write_wirings(wirings, out)
    if as_json:
        print_json({"path": path, "wirings": [wiring.to_dict() for wiring in wirings]})
    else:
        show(f"Wrote {path}")


app = typer.Typer(no_args_is_help=True, help="Networks with stochastic architectures.")
for command in (train, diagnose, render):
    app.command()(with_plugins(command))
