"""Reading run folders, and migrating what older releases stored in them."""

from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from acatool.config.budget import CountOptions
from acatool.config.design import Design
from acatool.config.merge import by_phase, parse_options, shortcuts_of
from acatool.config.options import KINDS, LAYOUT_OPTIONS
from acatool.config.presets import MODERN
from acatool.config.time_limit import PlannedNet, TimePlan
from acatool.config.values import as_text
from acatool.errors import UserError, within
from acatool.files import PathLike
from acatool.genotype.formats import from_dict
from acatool.genotype.model import Genotype
from acatool.genotype.sources import GENOTYPE_FILE, load
from acatool.genotype.stored import SETTINGS_FILE, read_settings
from acatool.nets.cells.custom import OWN_OPERATIONS
from acatool.plan.shape import Shape, make_shape, spelled_size
from acatool.store.files import CANDIDATES_FILE, CHOSEN_FILE, OTHERS, Record, read_result
from acatool.store.record import DATA_RULES, RunRecord, record_from
from acatool.store.timetable import read_plan

METHODS_OF_VERSION_1 = (
    *("aca", "darts", "darts-v2", "darts-s", "darts-minus", "pc-darts", "p-darts", "p-aca"),
    *("pc-aca", "chain", "drnas", "gdas", "sdarts", "darts-pt", "zero-cost-pt"),
)


def _design_from(stored: Mapping[str, Any]) -> Design:
    return Design(
        **{each.name: stored[each.name] for each in fields(Design) if each.name in stored}
    )


def _version_2_from_1(stored: Record) -> Record:
    """Version 1 knew the names of a user's own code at most, and a study not even those."""
    names = stored.get("registered", ())
    if stored["kind"] == "study":
        methods = (method for _, method, *_ in _design_from(stored["design"]).searches())
        names = [method for method in methods if method not in METHODS_OF_VERSION_1]
    size = stored.get("image_size")
    return {
        "data_rules": 1,
        "plugins": [],
        "changes": {"settings": {}},
        **stored,
        "image_size": spelled_size(size) if size else None,
        "behaviours": {name: {} for name in names},
    }


def _changes_by_phase(stored: Record) -> Record:
    """Version 2 kept the changed settings as the flags that would repeat them."""
    kind, flags = KINDS[stored["kind"]], stored["changes"]
    settings = {key: flags[name] for name, key in shortcuts_of(kind).items() if name in flags}
    settings |= {key: value for key, value in flags["settings"].items() if "triton" not in key}
    changes = by_phase(kind, settings, own=list(settings))
    return {phase: {name: as_text(own[name]) for name in own} for phase, own in changes.items()}


def _version_3_from_2(stored: Record, folder: Path) -> Record:
    """Version 3 has every option at the top, under its own name."""
    layout = {name: value for name, value in stored["changes"].items() if name in LAYOUT_OPTIONS}
    new: Record = stored | stored.get("hints", {}) | layout | (stored.get("budget") or {})
    new["changes"] = _changes_by_phase(stored)
    if "max_latency" in new:
        new["max_latency"] = [*(stored.get("lower_latencies") or ()), new["max_latency"]]
    if stored["recipe"] == "timed":
        new["recipe"] = MODERN
    if genotype := stored.get("genotype"):
        new["genotype"] = {key: genotype[key] for key in genotype.keys() - {"shape", "provenance"}}
    if design := stored.get("design"):
        counts = {name: design.get(name) for name in ("max_macs", "max_params")}
        new |= parse_options(CountOptions, counts) | {"design": vars(_design_from(design))}
        new["layout"] = design.get("layout")
    if stored["kind"] != "train" and (stored.get("budget") or stored.get("max_time")):
        new["method"] = stored.get("method") or "chain"
        if new.get("align") == 16:  # which a limit chose, unless the user did
            del new["align"]
    if stored["kind"] == "run" and stored.get("max_time"):
        new["train"] = None  # it was stored before the plan had given the training its length
        plan, _ = read_plan(folder)
        if plan and not plan.candidates:
            new["search"] = None
    return new


def read_run(folder: Path) -> RunRecord:
    """Read the settings.json in a folder, of any version."""
    stored = read_settings(folder)
    with within(folder / SETTINGS_FILE):
        try:
            if stored["version"] == 1:
                stored = _version_2_from_1(stored)
            if stored["version"] <= 2:
                stored = _version_3_from_2(stored, folder)
            record = record_from(stored)
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(f"this is not a run's settings ({error!r}).") from error
        if record.data_rules > DATA_RULES:
            raise UserError("a later release has begun this run. Upgrade acatool.")
    return record


def stored_record(folder: PathLike | None) -> RunRecord | None:
    """Read the run in a folder, if it holds one."""
    if folder is None or not Path(folder, SETTINGS_FILE).is_file():
        return None
    return read_run(Path(folder))


def comparable(stored: RunRecord, now: RunRecord) -> RunRecord:
    """Leave out of a new record what a stored one cannot have noted.

    A study before `data_rules` 3 noted a user's own operations only in its trials.
    """
    if not stored.design or stored.data_rules >= 3:
        return now
    methods = {name: each for name, each in now.behaviours.items() if name not in OWN_OPERATIONS}
    return replace(now, behaviours=methods)


def stored_plan(folder: PathLike | None) -> TimePlan | None:
    """Return the plan of the run in a folder, if it has one.

    Before version 3, a run within a budget but no time limit stored none. It always searched, and
    trained every finalist of its race.
    """
    plan, _ = read_plan(folder)
    run = stored_record(folder)
    if plan or not (run and run.budget and run.search and run.shape):
        return plan
    if read_settings(Path(str(folder)))["version"] >= 3:
        return None
    fixed = run.changes.get("train", {})
    sizes = {"cells": int(fixed.get("cells", 2)), "channels": int(fixed.get("channels", 96))}
    net = PlannedNet("the net", run.shape.to_dict() | sizes, macs=0, epochs=0)
    finalists = 2 + run.search.random_baselines
    lower_budgets = len(run.options.get("max_latency", [0])) - 1
    return TimePlan(None, 0, [net] * (finalists + lower_budgets), candidates=1)


def _net_of(genotype: Genotype) -> tuple[Genotype, Shape]:
    return genotype, make_shape(genotype.shape)


def read_candidates(folder: Path) -> Record:
    """Read a search's candidates.json, without those that a race of version 0.1.0 had dropped.

    These are the ones that missed its longest round, and the rivals of a finalist that it stored.
    """
    stored = {"candidates": [], "too_dear": [], **read_result(folder, CANDIDATES_FILE)}
    raced = [each for each in stored["candidates"] if each["rounds"]]
    longest = max((each["rounds"][-1]["epochs"] for each in raced), default=0)
    dropped = [each for each in raced if each["rounds"][-1]["epochs"] < longest]

    trainings = [folder.parent / "train", *folder.parent.glob(f"{OTHERS}/*")]
    files = [folder / CHOSEN_FILE, *(each / GENOTYPE_FILE for each in (folder, *trainings))]
    nets = [_net_of(load(file)) for file in files if raced and file.is_file()]
    finalists = [each for each in raced if _net_of(from_dict(each["genotype"])) in nets]
    decided = {each["family"] for each in finalists}
    dropped += [each for each in raced if each["family"] in decided and each not in finalists]
    return stored | {"candidates": [each for each in stored["candidates"] if each not in dropped]}


def read_study(folder: Path) -> Record:
    """Read a study's result. The oldest studies do not count the trials that had finished."""
    result = read_result(folder)
    trials = {
        (row["method"], row["space"], row["nodes"], row["depth"], row["search_epochs"], seed)
        for row in result.get("rows", ())
        for seed in row["seeds"]
    }
    return {"finished": len(trials), **result} if result else {}
