"""The commands that compare methods and present runs."""

from typing import Annotated, Any

import typer

import acatool
from acatool.cli.flags import DATA, RUN, AsJson, only, taking
from acatool.cli.output import print_json, show
from acatool.files import shipped_files

SHIPPED = ", ".join(shipped_files("studies", ".toml"))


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
    else:
        show(str(outcome))


PANEL, COMMANDS = "Compare and present", {"study": study}
