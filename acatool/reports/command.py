"""The command that repeats a run, from its record."""

import shlex
from collections.abc import Iterator

from acatool.config.merge import shortcuts_of
from acatool.config.options import KINDS, DataOptions
from acatool.config.time_limit import spelled_time
from acatool.config.values import as_text
from acatool.genotype.sources import GENOTYPE_FILE
from acatool.option import declared, flag_of
from acatool.store.files import DESIGN_FILE
from acatool.store.record import RunRecord

COMMANDS = {
    "search": ["search"],
    "train": ["train", GENOTYPE_FILE],
    "run": ["run"],
    "study": ["study", DESIGN_FILE],
    "nsa": ["nsa", "train"],
}


def _options(run: RunRecord) -> Iterator[tuple[str, object]]:
    """Yield each stored option's flag and value, unless that is its default."""
    options = dict(run.options)
    if run.search is None:  # to name a method is to ask for a search
        options.pop("method", None)
    if run.design:  # its file holds the rest
        options = {name: options[name] for name in declared(DataOptions) if name in options}
    if "max_latency" in options:
        options["max_latency"] = ",".join(f"{each:.10g}ms" for each in options["max_latency"])
    if "max_time" in options:
        options["max_time"] = spelled_time(options["max_time"])
    for name, (_, option) in declared(KINDS[run.kind].options).items():
        if name in options and (options[name] != option.default or name == "seed"):
            yield option.flag or flag_of(name), options[name]


def _settings(run: RunRecord) -> Iterator[tuple[str, object]]:
    """Yield each changed setting: by its own flag if it has one, and else by --set."""
    left = {f"{phase}.{name}": own[name] for phase, own in run.changes.items() for name in own}
    for name, setting in shortcuts_of(KINDS[run.kind]).items():
        keys = [setting] if "." in setting else [f"{phase}.{setting}" for phase in run.changes]
        values = {left.get(key) for key in keys}
        if len(values) == 1 and None not in values:
            yield flag_of(name), values.pop()
            left = {key: value for key, value in left.items() if key not in keys}
    for key, value in left.items():
        yield "--set", f"{key if len(run.changes) > 1 else key.partition('.')[2]}={value}"


def command(run: RunRecord) -> str:
    """Return the shell command that repeats a run."""
    processes = run.environment["ranks"]
    launcher = ["torchrun", "--nproc-per-node", str(processes), "-m"] if processes > 1 else []
    words = [*launcher, "acatool", *COMMANDS[run.kind]]
    plugins = [("--plugin", file) for file in run.environment["plugins"]]
    for flag, value in (*plugins, *_options(run), *_settings(run)):
        if value is True:
            words.append(flag)
        else:
            words += [flag, as_text(value) if isinstance(value, list) else str(value)]
    return shlex.join(words)
