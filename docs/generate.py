"""Write the reference pages from the code. With --check, only compare them."""

import inspect
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import typer

import acatool
from acatool.cli import EXIT_CODES, app
from acatool.config.presets import TRAINING_RECIPES, nsa_recipes
from acatool.config.recipe import Recipe
from acatool.config.values import as_text
from acatool.search.methods import METHODS

NOTICE = "<!-- docs/generate.py writes this page from the code. -->"
RECIPES = ("paper", "quick", "modern")
LEAST_SHARING = 3  # commands, for a flag to stand once below all of them

COMMANDS = """`GENOTYPE` is a file in [any known form](../research/from-darts.md#forms-that-open), a
shipped name, a run folder, a model, a NAS-Bench-201 string, or `-` for standard input. With
`--json` a command prints one JSON value that includes its `warnings`, and progress goes to
standard error. `acatool COMMAND --help` prints the same as this page."""
SETTINGS = """Change a setting with `--set key=value`, or in Python with `settings={"key": value}`.
In `run`, `search.` or `train.` before the key limits it to one stage. `off` empties a list or
lifts a limit. The defaults below are those of each [recipe](recipes.md) on 32×32 colour images.
Other methods, other images and `--labels` change some of them. A run's `settings.json` has the
values that it used."""
PYTHON = """Only the names on this page are public. A function that ends in `**options` takes its
[command](commands.md)'s flags as keyword arguments, with `_` in place of `-`. `--set` is the
dictionary `settings`, and a budget's `--precision` is `export_precision`. A result has the keys of
the command's JSON as attributes. A mistake raises `UserError`."""


def table(headers: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    lines = [list(headers), ["---" for _ in headers], *rows]
    escaped = ([str(cell).replace("|", "\\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in escaped)


def page(title: str, *parts: str) -> str:
    return "\n\n".join([f"# {title}", NOTICE, *parts]) + "\n"


def leaves(command: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    for word, each in command.commands.items():
        full = f"{name} {word}".strip()
        yield from leaves(each, full) if hasattr(each, "commands") else [(full, each)]


def described(parameter: Any) -> tuple[str, str]:
    """Return how a flag or an argument is typed, and its help."""
    if parameter.param_type_name == "argument":
        return f"`{(parameter.metavar or parameter.name).upper()}`", parameter.help or ""
    spellings = ", ".join(f"`{each}`" for each in (*parameter.opts, *parameter.secondary_opts))
    is_known = parameter.default not in (None, False)
    default = f" By default {parameter.default}." if is_known else ""
    return spellings, f"{parameter.help}{default}"


def commands_page() -> str:
    commands = dict(leaves(typer.main.get_command(app)))
    flags = {name: list(map(described, each.params)) for name, each in commands.items()}
    counts = Counter(flag for own in flags.values() for flag in own if flag[0].startswith("`-"))
    usual = {flag[0]: flag for flag, count in counts.most_common()[::-1] if count >= LEAST_SHARING}
    shared = list(usual.values())  # of each flag's meanings, the most common
    parts = [COMMANDS, "## Exit codes", table(["Code", "Meaning"], EXIT_CODES.items())]
    for name, command in commands.items():
        parts += [f"## {name}", inspect.cleandoc(command.help)]
        if own := [flag for flag in flags[name] if flag not in shared]:
            parts.append(table(["Argument or flag", "Meaning"], own))
        others = ", ".join(flag[0] for flag in flags[name] if flag in shared)
        parts.append(f"It takes these [shared flags](#shared-flags): {others}.")
    return page("Commands", *parts, "## Shared flags", table(["Flag", "Meaning"], sorted(shared)))


def spelled(value: object) -> str:
    return ("on" if value else "off") if isinstance(value, bool) else as_text(value)


def settings_table(recipes: dict[str, Recipe]) -> str:
    rows = [
        [
            f"`{each.name}`",
            *(spelled(getattr(recipes[name], each.name)) for name in RECIPES),
            each.metadata["help"],
        ]
        for each in fields(recipes["paper"])
        if "help" in each.metadata
    ]
    return table(["Setting", *(f"`{name}`" for name in RECIPES), "Meaning"], rows)


def settings_page() -> str:
    sections = {
        "Training": TRAINING_RECIPES["cifar"],
        "A search with `aca`": METHODS["aca"].recipes("cifar"),
        "NSA with `nsa-i`": nsa_recipes("nsa-i", "cifar", few_labels=False),
    }
    parts = (f"## {title}\n\n{settings_table(dict(each))}" for title, each in sections.items())
    own = [
        [f"`{name}`", f"`{key}`", spelled(value)]
        for name, method in METHODS.items()
        for key, value in method.recipe.own_settings.items()
    ]
    methods = (
        "## Settings of single methods\n\n[The methods](../research/methods.md) explain these."
    )
    return page("Settings", SETTINGS, *parts, methods, table(["Method", "Setting", "`paper`"], own))


def entry(name: str, value: Any) -> str:
    """Return a name's signature, without its types, and its docstring."""
    text = inspect.getdoc(value)
    if value is acatool.UserError:
        return f"## {name}\n\n{text}"
    signature = inspect.signature(value)
    given = (each for each in signature.parameters.values() if each.name != "self")
    bare = [each.replace(annotation=each.empty) for each in given]
    call = signature.replace(parameters=bare, return_annotation=signature.empty)
    return f"## {name}\n\n`{name}{call}`\n\n{text}"


def python_page() -> str:
    named = {name: getattr(acatool, name) for name in acatool.__all__}
    named |= {
        f"Genotype.{each}": getattr(acatool.Genotype, each) for each in ("edit", "named_edges")
    }
    entries = (entry(name, named[name]) for name in sorted(named, key=str.lower))
    return page("Python API", PYTHON, *entries)


def pages() -> dict[Path, str]:
    folder = Path(__file__).with_name("reference")
    made = {"commands": commands_page, "settings": settings_page, "python": python_page}
    return {folder / f"{name}.md": make() for name, make in made.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        if "--check" not in sys.argv:
            path.write_text(text, "utf-8")
        elif path.read_text("utf-8") != text:
            sys.exit(f"{path} is out of date. Run `make docs`.")
