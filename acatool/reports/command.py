"""The command that repeats a run, from its stored settings."""

import shlex
from collections.abc import Iterator

from acatool.genotype.sources import GENOTYPE_FILE
from acatool.training.changes import as_text
from acatool.training.runs import DESIGN_FILE, Record

COMMANDS = {
    "search": ["search"],
    "train": ["train", GENOTYPE_FILE],
    "run": ["run"],
    "study": ["study", DESIGN_FILE],
    "nsa": ["nsa", "train"],
}
SHARED = ("data", "data_dir", "image_size", "limit", "recipe", "seed")
OWN = {
    "train": ("weights", "mean", "std"),
    "search": ("method", "space"),
    "run": ("method", "allocation"),
    "nsa": ("variant", "labels"),
}


def _flags(settings: Record) -> Iterator[tuple[str, object]]:
    kind = settings["kind"]
    if kind == "study":  # its file holds the rest
        yield from ((name, settings[name]) for name in ("data", "data_dir"))
        return
    yield from ((name, settings.get(name)) for name in (*OWN.get(kind, ()), *SHARED))
    yield from (settings.get("budget") or {}).items()
    changes = dict(settings["changes"])
    changed_settings = changes.pop("settings")
    if kind == "run":
        search = settings["search"]
        changes |= {"space": search["space"], "search_epochs": search["epochs"]}
    for name, value in changes.items():
        yield "nodes" if (kind, name) == ("nsa", "cells") else name, value
    for key, value in changed_settings.items():
        if key != "space":  # a search's is a flag above
            yield "set", f"{key}={value}"


def command(settings: Record) -> str:
    launcher = ["torchrun", "--nproc-per-node", str(settings["ranks"]), "-m"]
    words = [*(launcher if settings["ranks"] > 1 else []), "acatool", *COMMANDS[settings["kind"]]]
    for name, value in _flags(settings):
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            words.append(flag)
        elif value is not None:
            words += [flag, as_text(value) if isinstance(value, list) else str(value)]
    return shlex.join(words)
