"""Values as Hydra, verl's command-line parser, spells them."""

import math
import re
from typing import Any

import yaml

_BARE = re.compile(r"[A-Za-z_/][A-Za-z0-9_\-/.]*")  # Hydra refuses a ~ outside quotes
_KEYWORDS = ("null", "none", "true", "false", "inf", "nan")


def write_value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(write_value, value))}]"
    if not isinstance(value, str):
        return "null" if value is None else str(value)
    if _BARE.fullmatch(value) and value.lower() not in _KEYWORDS:
        return value
    # A backslash is special only before `${`, a quote or the end.
    value = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return '"' + re.sub(r'(\\*)("|\Z)', lambda found: found[1] * 2 + ('\\"' if found[2] else ""), value) + '"'


def kind_of(text: str) -> type:
    """The type that Hydra gives a plain value."""
    if text.lower() in ("true", "false"):
        return bool
    return int if re.fullmatch(r"-?\d+", text) else float if re.fullmatch(r"-?\d*\.?\d+(e-?\d+)?", text) else str


def read_value(text: str, kind: type) -> Any:
    """`text` as a `kind`, or None for `null`. Raises ValueError with the reason."""
    if text.strip().lower() in ("null", "none", ""):
        return None
    if re.search(r"(?<!\\)\$\{", text):
        raise ValueError("it refers to another of verl's options. Write its value.")
    if kind is str:
        return _unquoted(text)
    if kind is list:
        return _read_list(text.strip())
    plain = _unquoted(text).strip().lower()
    if kind is bool:
        if plain not in ("true", "false", "1", "0"):
            raise ValueError("it is neither True nor False.")
        return plain in ("true", "1")
    try:
        number = float(plain)
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or (kind is int and number % 1):
        raise ValueError(f"it is not a {'whole ' * (kind is int)}number.")
    return int(plain) if kind is int and plain.isdecimal() else kind(number)


def _unquoted(text: str) -> str:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = re.sub(rf"(\\+)({text[0]}|\Z)", lambda found: found[1][: len(found[1]) // 2] + found[2], text[1:-1])
    return re.sub(r"(\\*)\1\\\$\{", r"\1${", text)


def _read_list(text: str) -> list[str]:
    if not text.startswith("["):
        return [_unquoted(text)]
    try:
        items = yaml.load(text, yaml.BaseLoader)  # it builds strings, lists and dicts alone
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError("it is not a list such as [a,b].") from error
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise ValueError("it is not a list such as [a,b].")
    return items
