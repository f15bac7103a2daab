"""The command that repeats a run, from its stored settings."""

import shlex
from collections.abc import Iterator

from acatool.genotype.sources import GENOTYPE_FILE
from acatool.training.runs import DESIGN_FILE, Record

COMMANDS = {
    "search": ["search"],
    "train": ["train", GENOTYPE_FILE],
    "run": ["run"],
    "study": ["study", DESIGN_FILE],
    "nsa": ["nsa", "train"],
}
SHARED = ("data", "data_dir", "image_size", "limit", "recipe", "seed")
OWN = {"search": ("method", "space"), "run": ("method", "allocation"), "nsa": ("variant", "labels")}


def _flags(settings: Record) -> Iterator[tuple[str, object]]:
    kind = settings["kind"]
    if kind == "study":  # its file holds the rest
        yield from ((name, settings[name]) for name in ("data", "data_dir"))
        return
    yield from ((name, settings[name]) for name in (*OWN.get(kind, ()), *SHARED))
    if kind == "run":
        yield "space", settings["search"]["space"]
        yield "search_epochs", settings["search"]["epochs"]
    for name, value in settings["changes"].items():
        if name == "settings":
            yield from (("set", f"{key}={each}") for key, each in value.items())
        else:
            yield "nodes" if (kind, name) == ("nsa", "cells") else name, value


def command(settings: Record) -> str:
    launcher = ["torchrun", "--nproc-per-node", str(settings["ranks"]), "-m"]
    words = [*(launcher if settings["ranks"] > 1 else []), "acatool", *COMMANDS[settings["kind"]]]
    for name, value in _flags(settings):
        if value is not None:
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return shlex.join(words)
