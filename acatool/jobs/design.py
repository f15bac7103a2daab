"""Reading and checking a study's file."""

import re
from collections.abc import Mapping
from dataclasses import fields
from math import prod
from pathlib import Path
from typing import Any

from acatool.config.design import RANDOM, Design
from acatool.config.values import typed
from acatool.errors import UserError, brief, choose, how_to_supply, require_seed, unknown, within
from acatool.files import PathLike, check_format, read_toml, shipped_files
from acatool.search.methods import METHODS, method_named

FORMAT, VERSION, MAX_TRIALS = "acatool.study", 1, 10_000
VARIANT_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,39}")  # safe in a path and in a CSV cell


def _lowered(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in table.items()}


def _variant(name: str, table: Mapping[str, Any]) -> dict[str, Any]:
    if not VARIANT_NAME.fullmatch(name) or name == RANDOM:
        raise UserError(
            f"name the variant {brief(name)} with up to 40 letters, digits and dashes, "
            f"and not {RANDOM}."
        )
    changes = _lowered(table)
    method = str(changes.get("method", name)).lower()
    method_named(method)
    return changes | {"method": method}


def _design(table: Mapping[str, Any]) -> Design:
    given = {key.replace("-", "_"): value for key, value in _lowered(table).items()}
    check_format({"format": FORMAT, "version": given.pop("version", VERSION)}, FORMAT, VERSION)
    kinds: dict[str, Any] = {each.name: each.type for each in fields(Design)}
    given = {key: typed(key, choose("key", key, kinds), value) for key, value in given.items()}
    variants = {n: _variant(n, t) for n, t in _lowered(given.get("variants", {})).items()}
    tidied: dict[str, Any] = {"variants": variants}
    for key in ("methods", "allocations"):
        if key in given:
            tidied[key] = [name.lower().replace(" ", "") for name in given[key]]
    design = Design(**given | tidied)
    for name in design.methods:
        if name not in METHODS and name not in variants:
            raise UserError(
                f"{unknown('method', name, [*METHODS, *variants])} {how_to_supply('method')}"
            )
    for seed in design.seeds:
        require_seed(seed)
    has_rows = design.methods or design.genotypes
    if not (has_rows and design.seeds) or len(set(design.seeds)) < len(design.seeds):
        raise UserError("name at least one method or genotype and one seed, and each seed once.")
    axes = (design.methods, design.spaces, design.depths, design.search_epochs)
    searches = prod(len(axis) or 1 for axis in axes)
    arms = searches + 1 + len(design.genotypes)  # with one random baseline, at least
    require_few_trials(arms * len(design.seeds))
    if design.budget and "channels" in _lowered(design.train):
        raise UserError("a budget chooses each net's channels. Leave them out of [train].")
    return design


def require_few_trials(trials: int) -> None:
    if trials > MAX_TRIALS:
        raise UserError(
            f"it asks for {trials:,} trials, baselines included; the limit is {MAX_TRIALS:,}."
        )


def design_file(source: PathLike) -> Path:
    """A TOML file, or a shipped study by name."""
    path = Path(source).expanduser()
    if path.is_file():
        return path
    return choose("study or file", str(source), shipped_files("studies", ".toml"))


def read_design(path: Path) -> Design:
    table = read_toml(path)
    with within(path):
        return _design({"title": path.stem, **table})
