"""The command that repeats a run, from its description."""

import shlex
from collections.abc import Iterator

from acatool.config.time_limit import spelled_time
from acatool.config.values import as_text
from acatool.genotype.sources import GENOTYPE_FILE
from acatool.store.description import Description
from acatool.store.files import DESIGN_FILE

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
    # Under a time limit, to name any part of the search is to ask for one.
    searched = run.search if run.method and not run.max_time else None
    yield from {"method": run.method, "allocation": run.allocation}.items()
    if searched:
        yield "space", searched.space
    yield from {"variant": run.variant, "labels": run.labels}.items()
    yield from {"teacher": used.teacher, "unlabelled": used.unlabelled}.items()
    yield from {"weights": used.weights, "mean": run.mean, "std": run.std}.items()
    yield from {"data": used.data, "data_dir": used.data_dir, **used.hints}.items()
    if run.design:  # its file holds the rest
        return
    yield from {"image_size": run.image_size, "limit": run.limit}.items()
    yield from {"recipe": run.recipe, "seed": run.seed}.items()
    limits = run.budget.options() if run.budget and run.budget.limits else {}
    if run.lower_latencies:
        latencies = (*run.lower_latencies, limits["max_latency"])
        limits["max_latency"] = ",".join(f"{each:g}ms" for each in latencies)
    yield from limits.items()
    yield from {
        "max_time": run.max_time and spelled_time(run.max_time),
        "compare": run.compare,
    }.items()
    changes = dict(used.changes)
    changed_settings = changes.pop("settings")
    if searched:
        changes.pop("space", None)
    if searched and run.kind == "run":
        changes["search_epochs"] = searched.epochs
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
