"""The cells that every NAS-Bench-201 result stands beside, within the same budget."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, reduce

import numpy as np
from numpy.typing import NDArray

from acatool.errors import UserError
from acatool.genotype.benchmark import DATA_SETS, BenchmarkScore, accuracies, score_of
from acatool.genotype.model import Edge, Genotype, nodes_of, of_nb201
from acatool.genotype.spaces import NB201_LINKS, NB201_OPERATIONS, NONE, SKIP
from acatool.plan.layers import Cost
from acatool.plan.network import make_plan
from acatool.plan.shape import LAYOUTS

RANDOM_CELL, RULE, OPTIMUM = "a random cell", "the rule without data", "the optimum"
CONVOLUTIONS, RESIDUAL_BLOCK = "six 3×3 convolutions", "the residual block"
FIXED_CELLS = {
    CONVOLUTIONS: ("conv_3x3",) * 6,  # a method that merely prefers parameters finds it
    RESIDUAL_BLOCK: ("conv_3x3", NONE, "conv_3x3", SKIP, NONE, SKIP),
}
COUNTS = {"macs": "multiply-adds", "parameters": "parameters"}
Limits = Mapping[str, float]  # the most of each of the COUNTS


def cost_in_benchmark(genotype: Genotype) -> Cost:
    """Return the cost of the benchmark's own net with a cell's operations."""
    return make_plan(replace(genotype, allocation="none"), LAYOUTS["nb201"]).cost


def _over_all_cells(of_edges: list[list[float]]) -> NDArray[np.float64]:
    """Sum a figure of each operation on each edge, into a table like that of the accuracies."""
    return np.asarray(reduce(np.add.outer, map(np.array, of_edges)), float)


@cache
def _costs(count: str) -> NDArray[np.float64]:
    """Return every cell's cost. An operation costs the same on each of the six edges."""
    shares = []
    for op in NB201_OPERATIONS:
        cell = of_nb201(nodes_of((state, Edge(op, source)) for source, state in NB201_LINKS))
        shares.append(getattr(cost_in_benchmark(cell), count))
    return _over_all_cells([shares] * len(NB201_LINKS)) / len(NB201_LINKS)


def cells_within(limits: Limits) -> NDArray[np.bool_]:
    """Tell for each cell whether it keeps within the limits. Refuse limits that none does."""
    for count in COUNTS:
        if (least := _costs(count).min()) > limits.get(count, np.inf):
            unit = "multiply-adds" if count == "macs" else count
            raise UserError(f"NAS-Bench-201's smallest net has {least:,.0f} {unit}. Allow more.")
    fitting = [_costs(count) <= limits.get(count, np.inf) for count in COUNTS]
    return np.asarray(np.all(fitting, axis=0))


def _chosen_by_rule(fitting: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Find the cells that tie for the most multiply-adds plus FreeREA's skip term."""
    is_skip = [float(op == SKIP) for op in NB201_OPERATIONS]
    jumps = [[skip * (state - source - 1) for skip in is_skip] for source, state in NB201_LINKS]
    skips = _over_all_cells(jumps) / np.maximum(_over_all_cells([is_skip] * len(jumps)), 1)
    fitness = sum(term / max(term[fitting].max(), 1) for term in (_costs("macs"), skips))
    return np.asarray(fitting & np.isclose(fitness, np.where(fitting, fitness, 0).max()))


def landmarks(data_set: str, limits: Limits | None = None) -> dict[str, float]:
    """Return the accuracies to hold a result against. The two fixed cells ignore the limits."""
    table, fitting = accuracies(data_set), cells_within(limits or {})
    places = {name: tuple(map(NB201_OPERATIONS.index, ops)) for name, ops in FIXED_CELLS.items()}
    return {
        RANDOM_CELL: float(table[fitting].mean()),
        **{name: float(table[place]) for name, place in places.items()},
        RULE: float(table[_chosen_by_rule(fitting)].mean()),
        OPTIMUM: float(table[fitting].max()),
    }


def limits_of(genotype: Genotype) -> dict[str, float]:
    """Return the counts that limited the search for a cell.

    The table knows no latencies, so for such a limit the cell's own multiply-adds stand.
    """
    provenance = genotype.provenance if isinstance(genotype.provenance, Mapping) else {}
    stored = provenance.get("limits")
    if not isinstance(stored, Mapping):
        return {}
    limits = {name: stored[name] for name in COUNTS if isinstance(stored.get(name), int | float)}
    if stored.keys() - limits.keys():
        limits["macs"] = cost_in_benchmark(genotype).macs
    return limits if cells_within(limits).any() else {}


def described(limits: Limits) -> str:
    """Put limits into words."""
    return " and ".join(f"{most:,.0f} {COUNTS[name]}" for name, most in limits.items())


def standing_of(genotype: Genotype) -> BenchmarkScore | None:
    """Look a cell up, with the landmarks of its budget. Return None if the table lacks it."""
    score = score_of(genotype)
    if score is None:
        return None
    limits = limits_of(genotype)
    by_data_set = {name: landmarks(name, limits) for name in DATA_SETS}
    references = {
        reference: {name: by_data_set[name][reference] for name in DATA_SETS}
        for reference in by_data_set["cifar10"]
    }
    return replace(score, references=references, budget=described(limits) or None)
