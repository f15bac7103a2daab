"""A user's value in the type that a setting has, whether it came as text or from a file."""

from contextlib import suppress
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from acatool.errors import UserError, brief, choose

SWITCH = {"true": True, "on": True, "yes": True, "1": True}
SWITCH |= {"false": False, "off": False, "no": False, "0": False}
OFF = ("", "off", "none", "no", "false")
WANTED = {
    int: "a whole number",
    float: "a number",
    str: "text in quotes",
    list: "a list in brackets",
    dict: "a table",
}


def as_text(value: object) -> str:
    """Spell a setting's value as `--set` takes it."""
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    return text.strip().lower() if text and value is not None else "off"


def _alternative(kinds: tuple[Any, ...], value: object) -> Any:
    """Pick the type that the value has already, or else the first."""
    return next((kind for kind in kinds if type(value) is (get_origin(kind) or kind)), kinds[0])


def typed(name: str, kind: Any, value: Any) -> Any:
    """Convert a value to the type `kind`. Text is parsed; any other value must have that type."""
    outer, inner = get_origin(kind) or kind, get_args(kind)
    if outer in (UnionType, Union):
        if NoneType in inner and str not in inner and as_text(value) in OFF:
            return None
        return typed(name, _alternative(inner, value), value)
    if outer is bool:
        return choose(f"value for {name}", as_text(value), SWITCH)
    if outer is tuple:
        text = as_text(value)
        is_off = text in ("", "off") if inner[0] is str else text in OFF  # `none` is an operation
        parts = [] if is_off else text.strip("[]()").replace(",", " ").split()
        return tuple(typed(name, inner[0], part) for part in parts)
    if outer in (int, float) and isinstance(value, str):
        with suppress(ValueError):
            return outer(value)
    if outer is not Any and type(value) is not outer:
        raise UserError(f"{name} must be {WANTED[outer]}, not {brief(value)}.")
    if outer is list:
        return [typed(name, inner[0], item) for item in value]
    if outer is dict:
        return {key: typed(f"{name}.{key}", inner[1], item) for key, item in value.items()}
    return value
