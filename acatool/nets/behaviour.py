"""Fingerprints of a user's own code, which change with its results and not with its comments."""

import hashlib
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor

from acatool.console import warn
from acatool.errors import UserError

PROJECTIONS = 3
TOLERANCE = 1e-4  # of a result's norm: above float32's rounding on another processor
PLAIN_VALUES = (bool, int, float, str)

Behaviour = Mapping[str, Any]  # for each part of the code, a sketch or a digest


def waves(*size: int, phase: float = 0) -> Tensor:
    """Return values that look random, and are the same in every version of torch."""
    places = torch.arange(prod(size), dtype=torch.float64)
    return (places.square() * 0.7 + places + phase).sin().view(size).float()


def sketch(*results: Tensor) -> list[float]:
    """Return the results' norm, followed by their projections on fixed directions."""
    flat = [result.detach().cpu().double().flatten() for result in results]
    values = torch.cat([torch.zeros(1, dtype=torch.float64), *flat]).nan_to_num(0, 0, 0)
    directions = waves(PROJECTIONS, len(values), phase=1).double()
    return [float(values.norm()), *(directions @ values).tolist()]


def _described(value: object, module: str, visited: set[int]) -> object:
    """Return the code and plain values in it, with the same module's functions that it calls."""
    if isinstance(value, partial):
        value = (value.func, *value.args, *value.keywords.values())
    if isinstance(value, CodeType):
        constants = [_described(each, module, visited) for each in value.co_consts]
        return value.co_code, value.co_names, constants
    if isinstance(value, FunctionType) and value.__module__ == module:
        if id(value) in visited:
            return value.__name__
        visited.add(id(value))
        code, used = value.__code__, inspect.getclosurevars(value)
        bare = [None if each is value.__doc__ else each for each in code.co_consts]
        defaults = (value.__defaults__, *(value.__kwdefaults__ or {}).values())
        parts = (code.replace(co_consts=tuple(bare)), *defaults)
        parts += tuple(each for _, each in sorted({**used.globals, **used.nonlocals}.items()))
        return [_described(part, module, visited) for part in parts]
    if isinstance(value, tuple):
        return [_described(each, module, visited) for each in value]
    return value if isinstance(value, PLAIN_VALUES) else None


def digest_of_code(function: Callable[..., object]) -> dict[str, str]:
    """Return a digest of a function's bytecode, under the tag of the Python that compiled it."""
    module = getattr(function, "func", function).__module__
    content = repr(_described(function, module, set())).encode()
    return {str(sys.implementation.cache_tag): hashlib.sha256(content).hexdigest()[:16]}


def _agree(before: Any, now: Any) -> bool:
    if isinstance(before, list) and isinstance(now, list):
        most = TOLERANCE * max(before[0], now[0])
        return all(abs(old - new) <= most for old, new in zip(before, now, strict=True))
    if isinstance(before, dict) and isinstance(now, dict) and before.keys() != now.keys():
        warn("your own method was stored under another Python, so a change to it would not show.")
        return True
    return bool(before == now)


def require_unchanged(
    name: str, before: Behaviour, now: Behaviour, *, settings: bool = False
) -> None:
    """Refuse code whose behaviour differs from the stored one, if any was stored.

    A run goes on with its stored recipe, so a method's `settings` matter only for new trials.
    """
    if not before:
        return
    for part in {**before, **now}:
        if (settings or part != "settings") and not _agree(before.get(part), now.get(part)):
            raise UserError(
                f"your own {name} has changed since, in its {part}. Restore its code, "
                "or give the new one another name and another --out."
            )
