"""What a study asks for: its methods, genotypes, seeds and settings."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from acatool.errors import UserError, brief
from acatool.genotype.spaces import space_name

RANDOM, MAX_NAME = "random", 40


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
