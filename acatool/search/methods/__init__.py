"""The search methods. Those with a file of their own use only what a user's method can."""

from acatool.search.methods import (  # noqa: F401
    beta_darts,
    darts_pt,
    drnas,
    fair_darts,
    gdas,
    lambda_darts,
    sdarts,
)
from acatool.search.methods.table import (
    DARTS,
    METHODS,
    SHIPPED,
    method_named,
    own_methods,
    register_method,
)

__all__ = ["DARTS", "METHODS", "method_named", "own_methods", "register_method"]

DEFAULT_METHOD, BUDGET_METHOD = "aca", "chain"
SHIPPED.update(METHODS)
