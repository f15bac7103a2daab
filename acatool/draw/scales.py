"""A figure of each edge, such as its cost, as a colour and a thickness with a key."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from acatool.genotype.edits import EdgeName

# From light to dark, so that the order survives a print in grey.
RAMP = np.array([(240, 200, 60), (70, 180, 110), (35, 130, 145), (60, 75, 140), (68, 1, 84)])
THINNEST, THICKEST = 1.0, 5.0  # points
SUFFIXES = {"G": 1e9, "M": 1e6, "k": 1e3}


def short_number(value: float) -> str:
    """Write a number with three digits, as in 0.0412 or 12.5M."""
    for suffix, unit in SUFFIXES.items():
        if float(f"{value:.3g}") >= unit:
            return f"{value / unit:.3g}{suffix}"
    return f"{round(value, 4) + 0.0:.3g}"


def _colour(level: float) -> str:
    stops = np.linspace(0, 1, len(RAMP))
    return "#" + "".join(f"{round(np.interp(level, stops, part)):02x}" for part in RAMP.T)


@dataclass(frozen=True)
class Scale:
    """Each edge's value, on a scale from the least of them to the largest."""

    title: str
    values: Mapping[EdgeName, float]

    def _level(self, name: EdgeName) -> float:
        least, most = min(self.values.values()), max(self.values.values())
        return (self.values[name] - least) / (most - least) if most > least else 0

    def colour_of(self, name: EdgeName) -> str:
        """Return an edge's colour."""
        return _colour(self._level(name))

    def thickness_of(self, name: EdgeName) -> float:
        """Return the width of an edge's line."""
        return THINNEST + (THICKEST - THINNEST) * self._level(name)

    def key(self) -> dict[str, str]:
        """Return evenly spaced values as text, each with its colour."""
        least, most = min(self.values.values()), max(self.values.values())
        levels = np.linspace(0, 1, len(RAMP)).tolist() if most > least else [0]
        return {short_number(least + level * (most - least)): _colour(level) for level in levels}
