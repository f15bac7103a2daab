"""A study's file, and the searches and trainings that it asks for."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from inspect import formatannotation
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, get_args, get_origin

from acatool.errors import UserError, brief, choose, how_to_supply, require_seed, unknown, within
from acatool.files import PathLike, check_format, read_toml, shipped_files
from acatool.genotype.spaces import space_name
from acatool.plan.budget import Budget, read_budget
from acatool.search.methods import METHODS, method_named

FORMAT, VERSION, MAX_TRIALS = "acatool.study", 1, 10_000
VARIANT_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,39}")  # safe in a path and in a CSV cell
RANDOM, MAX_NAME = "random", 40


@dataclass(frozen=True)
class Design:
    """A list that is left empty stands for each method's own choice."""

    title: str = ""
    note: str = ""
    data: str = "digits"
    data_dir: str | None = None
    image_size: int | str | None = None
    limit: int | None = None
    recipe: str | None = None
    layout: str | None = None
    methods: list[str] = field(default_factory=lambda: ["aca"])
    spaces: list[str | list[str]] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    search_epochs: list[int] = field(default_factory=list)
    allocations: list[str] = field(default_factory=list)
    seeds: list[int] = field(default_factory=lambda: [0, 1, 2])
    search: dict[str, Any] = field(default_factory=dict)
    train: dict[str, Any] = field(default_factory=dict)
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)  # a method, and its changes
    genotypes: list[str] = field(default_factory=list)  # trained as they are
    max_params: int | float | str | None = None
    max_macs: int | float | str | None = None

    @property
    def budget(self) -> Budget | None:
        return read_budget({"max_params": self.max_params, "max_macs": self.max_macs})

    def fixed(self) -> dict[str, str]:
        """The fixed genotypes, by the names of their rows."""
        named: dict[str, str] = {}
        for source in self.genotypes:
            words = re.findall("[a-z0-9_]+", source.lower().removesuffix(".json"))
            name = "-".join(words)[-MAX_NAME:].lstrip("-") or "genotype"
            if name in (*named, *self.methods, RANDOM):
                raise UserError(
                    f"the genotype {brief(source)} would share the name {name} with another row. "
                    "Rename its file."
                )
            named[name] = source
        return named

    def searches(self) -> Iterator[tuple[str, str, dict[str, Any]]]:
        """Each combination's name, its method, and its changes to that method's recipe."""
        spaces = list(map(space_name, self.spaces))
        axes = (axis or [None] for axis in (spaces, self.depths, self.search_epochs))
        for name, values in product(self.methods, product(*axes)):
            own = dict(self.variants.get(name, {"method": name}))
            varied = zip(("space", "cells", "epochs"), values, strict=True)
            chosen = {key: value for key, value in varied if value is not None}
            yield name, own.pop("method"), self.search | own | chosen


def _is_of(value: Any, kind: Any) -> bool:
    if (origin := get_origin(kind)) in (list, dict):
        items = value.values() if isinstance(value, dict) else value
        return type(value) is origin and all(_is_of(item, get_args(kind)[-1]) for item in items)
    if options := get_args(kind):
        return any(_is_of(value, option) for option in options)
    return kind is Any or type(value) is kind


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
    for key, value in given.items():
        if not _is_of(value, kind := choose("key", key, kinds)):
            wanted = {list: "a list in brackets", dict: "a table"}.get(
                get_origin(kind), "one value"
            )
            raise UserError(f"{key} takes {wanted} ({formatannotation(kind)}), not {brief(value)}.")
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
