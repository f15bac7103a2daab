"""Python, JSON and YAML values in the middle of other text, however the lines were broken."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from acatool.errors import UserError, brief, parsing

MAX_CHARACTERS, MAX_DEPTH, MAX_RANGE = 2**20, 40, 1000
MAX_YAML_CHARACTERS = 8 * 2**20

STRING = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
TOKEN = re.compile(rf"{STRING}|#[^\r\n]*|(?P<opens>[(\[{{])|(?P<closes>[)\]}}])", re.DOTALL)
# With its indent, a mail's quoting and YAML's backslashes. No literal needs space between tokens.
LINE_BREAK = re.compile(r"\\?[\r\n][\s>]*\\?")
UNTIDY = re.compile(
    rf"(?P<quote>''(?=\w)|(?<=\w)''|[\u2018\u2019\u201c\u201d])|(?P<string>{STRING})"
    rf"|(?P<space>[^\S\r\n])|#[^\r\n]*|{LINE_BREAK.pattern}",
    re.DOTALL,
)
GENOTYPE_FIELDS = ("normal", "normal_concat", "reduce", "reduce_concat")
CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
# Calls that only dress a value up, as in np.float32(0.15).
WRAPPERS = re.compile(r"list|tuple|tensor|array|str_|bool_|u?int\d*|float\d*")
YAML_START = re.compile(r"^(?:\{|!!|\w++:(?:[ \t]*+$| [^\s]++[ \t]*+$| [\[{&]))", re.MULTILINE)


def _end(text: str, start: int) -> int:
    depth = 0
    for token in TOKEN.finditer(text, start, start + MAX_CHARACTERS):
        depth += bool(token["opens"]) - bool(token["closes"])
        if depth > MAX_DEPTH:
            raise UserError(f"it is cut short, or nested more than {MAX_DEPTH} levels deep.")
        if token["closes"] and not depth:
            return token.end()
    raise UserError("it is cut short, or past the limit of 1 MiB: its brackets never close.")


def enclosing_brace(text: str, position: int) -> int:
    """Find where the dictionary that holds `position` opens."""
    floor, depth = max(position - MAX_CHARACTERS, 0), 1
    while depth:
        opening = text.rfind("{", floor, position)
        if opening < 0:
            raise UserError("it is cut short, or past the limit of 1 MiB: no { opens it.")
        depth += text.count("}", opening, position) - 1
        position = opening
    return position


def _tidy(token: re.Match[str]) -> str:
    if token["string"]:
        return LINE_BREAK.sub("", token[0])
    return "'" if token["quote"] else " " if token["space"] else ""


def _call(name: str, arguments: list[Any], keywords: list[ast.keyword]) -> Any:
    if name.lower() == "genotype":
        named = {str(keyword.arg): _value(keyword.value) for keyword in keywords}
        return dict(zip(GENOTYPE_FIELDS, arguments, strict=False)) | named
    if name == "range" and all(type(n) is int and abs(n) <= MAX_RANGE for n in arguments):
        return list(range(*arguments))
    if WRAPPERS.fullmatch(name) and len(arguments) == 1:
        return arguments[0]
    raise UserError(f"it calls {brief(name)}, and acatool reads only plain data.")


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(str() | int() | float() | None as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
        case ast.Name(name) if name.lower() in CONSTANTS:
            return CONSTANTS[name.lower()]
        case ast.List(items) | ast.Tuple(items):
            return list(map(_value, items))
        case ast.Dict(keys, values):
            return {str(_value(key)): _value(item) for key, item in zip(keys, values, strict=True)}
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), arguments, keywords):
            return _call(name, list(map(_value, arguments)), keywords)
    found = ast.unparse(node) if node else "**"
    raise UserError(f"{brief(found)} is not plain data. Write its value out.")


def read_literal(text: str, start: int) -> Any:
    """Read the value that begins at `start`. Tuples become lists, and `Genotype(...)` a dict."""
    source = text[start : _end(text, start)]
    with suppress(ValueError):
        return json.loads(source)
    with parsing():
        return _value(ast.parse(UNTIDY.sub(_tidy, source), "genotype", mode="eval").body)


def read_yaml(text: str) -> Any:
    """Read a document with the base loader, which makes plain values whatever a tag asks for."""
    import yaml

    if len(text) > MAX_YAML_CHARACTERS:
        raise UserError(f"the limit for a description is {MAX_YAML_CHARACTERS // 2**20} MiB.")
    text = re.sub(r"(?m)^```.*", "", text)  # as pasted from a web page
    start = YAML_START.search(text)  # below any title
    with parsing():
        return yaml.load(text[start.start() if start else 0 :], yaml.BaseLoader)
