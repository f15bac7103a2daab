"""A time counts only if the fast path computes what the plain one does."""

import torch

from acatool.genotype.sources import load
from acatool.plan.network import make_plan
from acatool.plan.shape import make_shape
from acatool.search.methods import METHODS
from benchmarks.workloads import Search, Training, Workload
from tests.twins import supernet_gap, target_gap

TOLERANCE = 1e-8  # relative, in float64


def largest_gap(works: list[Workload], device: str) -> float:
    shape = make_shape({"channels": 8, "cells": 3, "input": "3x8x8"})
    gaps = []
    for work in works:
        if isinstance(work, Training):
            gaps.append(target_gap(make_plan(load(work.genotype), shape), device, drop_path=0.5))
        elif type(work) is Search:  # NAS-Bench-201's twin is held to it in the tests
            recipe = METHODS[work.name].recipes(shape.layout)["paper"]
            parts = recipe.search_space, recipe.mixed_op, recipe.edge_normalisation
            gaps.append(supernet_gap(shape, *parts, device))
    return float(torch.tensor(gaps).max())  # unlike Python's max, it keeps a NaN
