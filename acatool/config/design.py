"""What a study asks for, and reading that from its TOML file."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, NamedTuple, get_origin

from acatool.config.budget import CountOptions, budgets_in
from acatool.config.merge import parse_options
from acatool.config.options import STUDY, ImageOptions
from acatool.config.search import SearchRecipe
from acatool.config.values import as_text, typed
from acatool.errors import UserError, brief, require_seed, unknown, within
from acatool.files import check_format, read_toml
from acatool.genotype.spaces import space_name
from acatool.option import declared

RANDOM, MAX_NAME = "random", 40
FORMAT, VERSION, MAX_TRIALS = "acatool.study", 1, 10_000
VARIANT_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,39}")  # safe in a path and in a CSV cell
FILE_OPTIONS = (*declared(ImageOptions), *declared(CountOptions), "recipe", "layout")
RANDOM_SEARCH = "random-search"  # the row of the method `random`, since that name is the baseline's
AXES = ("methods", "spaces", "depths", "search_epochs", "allocations", "seeds", "genotypes")
# The settings whose one value is a list. Any other that is given a list is swept.
LISTS = {"space", *(each.name for each in fields(SearchRecipe) if get_origin(each.type) is tuple)}
TRAIN = "[train]"


class Sweep(NamedTuple):
    """One choice among the values of the swept settings."""

    values: tuple[tuple[str, str], ...] = ()
    suffix: str = ""  # of its folder's name


def _choices(key: str, value: Any) -> list[str]:
    """Return a setting's values as text: several if it is swept."""
    is_swept = isinstance(value, list) and key.lower() not in LISTS
    return list(dict.fromkeys(map(as_text, value))) if is_swept else [as_text(value)]


def _swept(table: Mapping[str, Any]) -> list[str]:
    return [key for key in table if isinstance(table[key], list) and key.lower() not in LISTS]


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
    # By row and setting, the value that a study ran with before that setting became a sweep.
    # Its trials keep their folders.
    first_values: dict[str, dict[str, str]] = field(default_factory=dict)

    def fixed(self) -> dict[str, str]:
        """Return the fixed genotypes, by the names of their rows."""
        named: dict[str, str] = {}
        for source in self.genotypes:
            words = re.findall("[a-z0-9_]+", source.lower().removesuffix(".json"))
            name = "-".join(words)[-MAX_NAME:].lstrip("-") or "genotype"
            if name in (*named, *self.methods, RANDOM, RANDOM_SEARCH):
                raise UserError(
                    f"the genotype {brief(source)} would share the name {name} with another row. "
                    "Rename its file."
                )
            named[name] = source
        return named

    def tables(self) -> dict[str, dict[str, Any]]:
        """Return the settings of each method's searches, and those of the trainings."""
        own = {name: self.variants.get(name, {"method": name}) for name in self.methods}
        return {name: self.search | changes for name, changes in own.items()} | {TRAIN: self.train}

    def _sweeps(self, name: str, table: Mapping[str, Any]) -> Iterator[Sweep]:
        keys, first = sorted(_swept(table)), self.first_values.get(name, {})
        require_few_trials(prod(len(table[key]) for key in keys))
        for key in (key for key in keys if not table[key]):
            raise UserError(f"the sweep of {key} has no values.")
        for texts in product(*(_choices(key, table[key]) for key in keys)):
            values = tuple(zip(keys, texts, strict=True))
            named = (f"_{key}-{text}" for key, text in values if first.get(key) != text)
            yield Sweep(values, re.sub(r"[^\w.+-]", "-", "".join(named)))

    def trainings(self) -> list[Sweep]:
        """Return each choice among the values that [train] sweeps."""
        return list(self._sweeps(TRAIN, self.train))

    def searches(self) -> Iterator[tuple[str, str, dict[str, Any], Sweep]]:
        """Yield each combination's name, its method, its changes to that recipe, and its sweep."""
        spaces = list(map(space_name, self.spaces))
        axes = (axis or [None] for axis in (spaces, self.depths, self.search_epochs))
        for name, values in product(self.methods, product(*axes)):
            varied = zip(("space", "cells", "epochs"), values, strict=True)
            own = self.tables()[name] | {key: value for key, value in varied if value is not None}
            method = str(own.pop("method"))
            for sweep in self._sweeps(name, own):
                row = RANDOM_SEARCH if name == RANDOM else name
                yield row, method, own | dict(sweep.values), sweep

    def keeping_folders_of(self, stored: "Design") -> "Design":
        """Return this design such that the trials of a stored one keep their folders.

        A setting that had one value and is now swept leaves that value out of its folders' names.
        """
        first, tables = (
            {name: dict(own) for name, own in stored.first_values.items()},
            self.tables(),
        )
        for name, old in stored.tables().items():
            for key in set(_swept(tables.get(name, {}))) & old.keys() - set(_swept(old)):
                first.setdefault(name, {})[key] = as_text(old[key])
        return replace(self, first_values=first)

    def with_additions(self, now: "Design") -> "Design":
        """Return this design with all that another only adds: seeds, methods and swept values.

        Whatever still differs between the two has been changed or removed.
        """

        def grown(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
            both = old.keys() & new.keys()
            kept = (k for k in both if set(_choices(k, old[k])) <= set(_choices(k, new[k])))
            return {**old, **{key: new[key] for key in kept}}

        axes = {
            name: getattr(now, name)
            for name in AXES
            if all(each in getattr(now, name) for each in getattr(self, name))
        }
        variants = {name: own for name, own in now.variants.items() if name not in self.methods}
        for name in self.variants.keys() & self.methods:
            variants[name] = grown(self.variants[name], now.variants.get(name, {}))
        search, train = grown(self.search, now.search), grown(self.train, now.train)
        return replace(
            self,
            **axes,
            search=search,
            train=train,
            variants=variants,
            first_values=now.first_values,
        )


def _lowered(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in table.items()}


def require_few_trials(trials: int) -> None:
    """Refuse a study of so many trials that planning it would hang."""
    if trials > MAX_TRIALS:
        raise UserError(f"it asks for {trials:,} trials or more; the limit is {MAX_TRIALS:,}.")


def _design(table: Mapping[str, Any]) -> Design:
    kinds: dict[str, Any] = {each.name: each.type for each in fields(Design)}
    del kinds["first_values"]
    for key in table.keys() - kinds.keys():
        raise unknown("key", key, [*kinds, *FILE_OPTIONS])
    given = {key: typed(key, kinds[key], value) for key, value in table.items()}
    for key in given.keys() & {"methods", "allocations"}:
        given[key] = [name.lower().replace(" ", "") for name in given[key]]
    variants = {}
    for name, changes in _lowered(given.pop("variants", {})).items():
        if not VARIANT_NAME.fullmatch(name) or name in (RANDOM, RANDOM_SEARCH):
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
