"""The search methods. Those with a file of their own use only what a user's method can."""

from acatool.search.methods import darts_pt, drnas, gdas, sdarts, zero_cost_pt  # noqa: F401
from acatool.search.methods.family import DARTS
from acatool.search.methods.table import (
    METHODS,
    TAKEN_NAMES,
    method_named,
    own_methods,
    register_method,
)

__all__ = ["DARTS", "METHODS", "method_named", "own_methods", "register_method"]

DEFAULT_METHOD, BUDGET_METHOD = "aca", "chain"
TAKEN_NAMES.update(METHODS)
