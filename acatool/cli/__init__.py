"""The `acatool` command. Each subcommand imports what it needs when it runs."""

import gc
import io
import signal
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from acatool import ranks
from acatool.cli import deployment, evidence, genotypes, inspector, runs
from acatool.cli.neighbours import share_busy_cores
from acatool.cli.output import MISSED_LIMIT
from acatool.console import keeping_warnings, say
from acatool.errors import UserError, explaining_memory
from acatool.version import __version__

USER_ERROR = 2
EXIT_CODES = {
    0: "The command did what was asked.",
    1: "A check of `doctor` or a trial of a study failed.",
    USER_ERROR: "The input was refused. The message names the cause, and nothing was overwritten.",
    MISSED_LIMIT: "The result missed a limit, such as its budget or its time. Its files are kept.",
    130: "The command was interrupted. `--resume` goes on with a run.",
}
COLLECT_EVERY = 50_000  # new objects. At Python's 700, importing torch takes a second longer.
TRAINING_COMMANDS = ("run", "search", "train", "study", "nsa")
NO_MEMORY = "memory ran out. Lower --batch-size, --image-size, --channels or --cells."

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for module in (runs, inspector, genotypes, deployment, evidence):
    for command in module.COMMANDS:  # list_ and eval_ keep clear of Python's built-in names
        app.command(command.__name__.rstrip("_"), rich_help_panel=module.PANEL)(command)
app.add_typer(runs.nsa, name="nsa", rich_help_panel=runs.PANEL)


@app.callback(invoke_without_command=True)
def _options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Differentiable architecture search, built around the genotype. Start with `acatool run`."""
    if version:
        print(f"acatool {__version__}")
        raise typer.Exit
    if context.invoked_subcommand in TRAINING_COMMANDS:
        share_busy_cores()


def _interrupt(*_: object) -> None:
    raise KeyboardInterrupt


def main(arguments: list[str] | None = None) -> None:
    """Run a command. A user's mistake exits with status 2 and no traceback."""
    gc.set_threshold(COLLECT_EVERY)
    before = signal.signal(signal.SIGTERM, _interrupt)  # a scheduler's stop is like Ctrl-C
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class's name may be beyond the terminal
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with (
            redirect_stdout(sys.stdout if ranks.leads() else io.StringIO()),
            explaining_memory(NO_MEMORY),
            keeping_warnings(),
        ):
            app(arguments, prog_name="acatool")
    except (UserError, OSError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}."
        say(f"Error: {message}", style="red", every_rank=True)
        sys.exit(USER_ERROR)
    finally:
        signal.signal(signal.SIGTERM, before)
