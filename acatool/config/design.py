"""What a study asks for, and reading that from its TOML file."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from acatool.config.budget import CountOptions, budgets_in
from acatool.config.merge import parse_options
from acatool.config.options import STUDY, ImageOptions
from acatool.config.values import typed
from acatool.errors import UserError, brief, require_seed, unknown, within
from acatool.files import check_format, read_toml
from acatool.genotype.spaces import space_name
from acatool.option import declared

RANDOM, MAX_NAME = "random", 40
FORMAT, VERSION, MAX_TRIALS = "acatool.study", 1, 10_000
VARIANT_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,39}")  # safe in a path and in a CSV cell
FILE_OPTIONS = (*declared(ImageOptions), *declared(CountOptions), "recipe", "layout")


@dataclass(frozen=True)
class Design:
    """What a study compares. A list that is left empty stands for each method's own choice."""

    title: str = ""
    note: str = ""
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

    def fixed(self) -> dict[str, str]:
        """Return the fixed genotypes, by the names of their rows."""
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
        """Yield each combination's name, its method, and its changes to that recipe."""
        spaces = list(map(space_name, self.spaces))
        axes = (axis or [None] for axis in (spaces, self.depths, self.search_epochs))
        for name, values in product(self.methods, product(*axes)):
            own = dict(self.variants.get(name, {"method": name}))
            varied = zip(("space", "cells", "epochs"), values, strict=True)
            chosen = {key: value for key, value in varied if value is not None}
            yield name, own.pop("method"), self.search | own | chosen


def _lowered(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in table.items()}


def require_few_trials(trials: int) -> None:
    """Refuse a study of so many trials that planning it would hang."""
    if trials > MAX_TRIALS:
        raise UserError(f"it asks for {trials:,} trials or more; the limit is {MAX_TRIALS:,}.")


def _design(table: Mapping[str, Any]) -> Design:
    kinds: dict[str, Any] = {each.name: each.type for each in fields(Design)}
    for key in table.keys() - kinds.keys():
        raise unknown("key", key, [*kinds, *FILE_OPTIONS])
    given = {key: typed(key, kinds[key], value) for key, value in table.items()}
    for key in given.keys() & {"methods", "allocations"}:
        given[key] = [name.lower().replace(" ", "") for name in given[key]]
    variants = {}
    for name, changes in _lowered(given.pop("variants", {})).items():
        if not VARIANT_NAME.fullmatch(name) or name == RANDOM:
            rule = f"up to {MAX_NAME} letters, digits and dashes, and not {RANDOM}"
            raise UserError(f"name the variant {brief(name)} with {rule}.")
        variants[name] = _lowered(changes)
        variants[name]["method"] = str(variants[name].get("method", name)).lower()
    design = Design(**given, variants=variants)
    for seed in design.seeds:
        require_seed(seed)
    has_rows = design.methods or design.genotypes
    if not (has_rows and design.seeds) or len(set(design.seeds)) < len(design.seeds):
        raise UserError("name at least one method or genotype and one seed, and each seed once.")
    axes = (design.methods, design.spaces, design.depths, design.search_epochs)
    require_few_trials(len(design.seeds) * prod(len(axis) or 1 for axis in axes))
    return design


def read_study_file(path: Path) -> tuple[Design, dict[str, Any]]:
    """Return what a study's file compares, and the options that it gives every trial."""
    table = {"title": path.stem, **read_toml(path)}
    given = {key.replace("-", "_"): value for key, value in _lowered(table).items()}
    with within(path):
        check_format({"format": FORMAT, "version": given.pop("version", VERSION)}, FORMAT, VERSION)
        options = parse_options(STUDY.options, {k: given.pop(k, None) for k in FILE_OPTIONS})
        design = _design(given)
        if budgets_in(options) and "channels" in _lowered(design.train):
            raise UserError("a budget chooses each net's channels. Leave them out of [train].")
    return design, options
