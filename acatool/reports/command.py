"""The command that repeats a run, from its description."""

import shlex
from collections.abc import Iterator

from acatool.genotype.sources import GENOTYPE_FILE
from acatool.runs.description import Description
from acatool.runs.files import DESIGN_FILE
from acatool.settings.values import as_text

COMMANDS = {
    "search": ["search"],
    "train": ["train", GENOTYPE_FILE],
    "run": ["run"],
    "study": ["study", DESIGN_FILE],
    "nsa": ["nsa", "train"],
}


def _flags(run: Description) -> Iterator[tuple[str, object]]:
    used = run.circumstances
    yield from (("plugin", file) for file in used.plugins)
    yield from {"method": run.method, "allocation": run.allocation}.items()
    if run.search:
        yield "space", run.search.space
    yield from {"variant": run.variant, "labels": run.labels}.items()
    yield from {"weights": used.weights, "mean": run.mean, "std": run.std}.items()
    yield from {"data": used.data, "data_dir": used.data_dir}.items()
    if run.design:  # its file holds the rest
        return
    yield from {"image_size": run.image_size, "limit": run.limit}.items()
    yield from {"recipe": run.recipe, "seed": run.seed}.items()
    yield from run.budget.options().items() if run.budget else ()
    changes = dict(used.changes)
    changed_settings = changes.pop("settings")
    changes.pop("space", None)
    if run.kind == "run" and run.search:
        changes["search_epochs"] = run.search.epochs
    for name, value in changes.items():
        yield "nodes" if (run.kind, name) == ("nsa", "cells") else name, value
    for key, value in changed_settings.items():
        if key != "space":
            yield "set", f"{key}={value}"


def command(run: Description) -> str:
    processes = run.circumstances.ranks
    launcher = ["torchrun", "--nproc-per-node", str(processes), "-m"] if processes > 1 else []
    words = [*launcher, "acatool", *COMMANDS[run.kind]]
    for name, value in _flags(run):
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            words.append(flag)
        elif value is not None:
            words += [flag, as_text(value) if isinstance(value, list) else str(value)]
    return shlex.join(words)
