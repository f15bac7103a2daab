"""The `acatool` command. Each subcommand imports what it needs when it runs."""

import sys
from typing import Annotated

import typer

from acatool import __version__
from acatool.cli import comparison, deployment, genotypes, runs
from acatool.console import say
from acatool.errors import UserError

USER_ERROR = 2

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for module in (runs, genotypes, comparison, deployment):
    for name, command in module.COMMANDS.items():
        app.command(name, rich_help_panel=module.PANEL)(command)


@app.callback(invoke_without_command=True)
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Differentiable architecture search, built around the genotype. Start with `acatool run`."""
    if version:
        print(f"acatool {__version__}")
        raise typer.Exit


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="acatool")
    except UserError as error:
        say(f"Error: {error}", style="red")
        sys.exit(USER_ERROR)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        say(f"Error: {place}{error.strerror or error}.", style="red")
        sys.exit(USER_ERROR)
