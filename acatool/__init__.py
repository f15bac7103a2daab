"""Differentiable architecture search, built around the genotype.

The names below are the public API. They load on first use, so that work on genotypes alone never
waits for torch. Everything in the subpackages is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES = {
    "UserError": "errors",
    "Cell": "genotype.model",
    "Edge": "genotype.model",
    "Genotype": "genotype.model",
    "load": "genotype.sources",
    "save": "genotype.native",
    "diversity": "genotype.counts",
    "inspect": "plan.inspection",
    "render": "draw.render",
    "build": "nets.target",
    "load_model": "training.models",
    "train": "training.train",
    "run_search": "search.run",
    "export": "deploy.export",
    "evaluate": "deploy.evaluate",
    "bench": "deploy.bench",
    "run": "experiments.pipeline",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    pass
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'acatool' has no attribute {name!r}")
        return getattr(import_module(f"acatool.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted([*globals(), *_HOMES])
