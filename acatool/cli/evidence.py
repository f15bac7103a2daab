"""The commands that compare methods and present runs."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import acatool
from acatool.cli.flags import DATA, RUN, AsJson, Device, only, taking, without
from acatool.cli.output import print_json, show, show_table
from acatool.console import clock, percent
from acatool.files import shipped_files

if TYPE_CHECKING:
    from acatool.jobs.summary import Study

SHOWN_SUSPECTS = 10
SHIPPED = ", ".join(shipped_files("studies", ".toml"))


def _show_written(path: Path, as_json: bool) -> None:
    if as_json:
        print_json({"path": path})
    else:
        show(f"Wrote {path}")


def _show_study(outcome: "Study", folder: Path) -> None:
    from acatool.reports.study import finding, noise_of, study_table

    result = asdict(outcome)
    table = study_table(result)
    show_table(table.headers, table.rows)
    show("\n".join(["", *table.notes[1:], noise_of(result), ""]))
    show(finding(result), style="bold")
    for trial, cause in outcome.failures.items():
        show(f"Failed: {trial}: {cause}", style="red")
    show(f"Wrote report.html, and the results as CSV, LaTeX, SVG and PDF, in {folder}")


@taking(DATA, only(RUN, "out", "resume"))
def study(
    file: Annotated[str, typer.Argument(help=f"A TOML file, or a shipped study: {SHIPPED}.")],
    device: Annotated[
        str, typer.Option(help="auto for all GPUs, cpu, or a list such as cuda:0,cuda:2.")
    ] = "auto",
    estimate: Annotated[bool, typer.Option("--estimate", help="Only say what it costs.")] = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Compare methods over seeds, beside random genotypes."""
    outcome = acatool.study(file, device=device, estimate_only=estimate, **options)
    if as_json:
        print_json(outcome)
    elif outcome.folder is None:
        show(f"{outcome.trials} trials would take about {clock(outcome.estimated_seconds)}.")
    else:
        _show_study(outcome, outcome.folder)
    if outcome.failures:
        raise typer.Exit(1)


@taking(only(RUN, "thumbnails"), DATA)
def report(
    run: Annotated[Path, typer.Argument(help="The folder of any run or study.")],
    out: Annotated[Path | None, typer.Option(help="By default report.html in the folder.")] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Write one HTML page about a run, which needs no other file and no network."""
    thumbnails = bool(options.pop("thumbnails"))
    _show_written(acatool.report(run, out, thumbnails=thumbnails, **options), as_json)


def strengths(
    run: Annotated[Path, typer.Argument(help="The folder of a search, or of a whole run.")],
    out: Annotated[
        Path, typer.Option("--out", "-o", help="Its suffix picks SVG, PNG, PDF or CSV.")
    ] = Path("strengths.svg"),
    as_json: AsJson = False,
) -> None:
    """Write a search's strengths over its epochs, as a figure or as a table."""
    _show_written(acatool.strengths(run, out), as_json)


@taking(without(DATA, "data"), only(RUN, "teacher"))
def audit(
    data: Annotated[str, typer.Argument(help="Labelled images, as --data takes them.")],
    out: Annotated[
        Path | None, typer.Option(help="A folder. By default a fresh one under ./runs.")
    ] = None,
    csv: Annotated[Path | None, typer.Option(help="By default audit.csv in that folder.")] = None,
    device: Device = "auto",
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Find labels that are probably wrong, copies, and files that cannot be read."""
    given = {name: value for name, value in options.items() if value is not None}
    found = acatool.audit(data, out=out, csv=csv, device=device, **given)
    if as_json:
        print_json(found)
        return
    rows = (
        (str(each.image), each.label, each.suggested, percent(each.probability))
        for each in found.suspects[:SHOWN_SUSPECTS]
    )
    show_table(("image", "label", "or rather", ">probability"), rows)
    show(f"\nThe teacher agrees with {found.agreement:.1%} of {found.images:,} labels.")
    show(
        f"Pairs of copies: {len(found.duplicates):,}. Files that cannot be read: "
        f"{len(found.unreadable):,}."
    )
    show(f"Wrote {found.table} and {found.page}")


PANEL = "Studies and reports"
COMMANDS = {"study": study, "report": report, "strengths": strengths, "audit": audit}
