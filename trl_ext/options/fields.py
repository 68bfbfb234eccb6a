"""Declaring an option, and checking its value."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import MISSING, Field, dataclass, field, fields
from functools import cache
from numbers import Real
from types import NoneType
from typing import Any, get_args, get_type_hints

from trl_ext.errors import UsageError, did_you_mean


@dataclass(frozen=True)
class Limits:
    """`low` and `high` are inclusive; `above` and `below` are not. Only `high=math.inf` lets infinity pass."""

    low: float | None = None
    high: float | None = None
    above: float | None = None
    below: float | None = None

    def allow(self, value: Any) -> bool:
        return (
            isinstance(value, Real)
            and (math.isfinite(value) or value == self.high)
            and (self.low is None or float(value) >= self.low)
            and (self.high is None or float(value) <= self.high)
            and (self.above is None or float(value) > self.above)
            and (self.below is None or float(value) < self.below)
        )

    def __str__(self) -> str:
        bounds = {"at least": self.low, "above": self.above, "at most": self.high, "below": self.below}
        said = [f"{words} {bound}" for words, bound in bounds.items() if bound not in (None, math.inf)]
        return " and ".join(said) or "finite"


class _HelpText(str):
    """Limits ride on the help text, because `HfArgumentParser` hands every metadata key to argparse."""

    limits: Limits


def option(
    default: Any,
    help: str,
    *,
    choices: Collection[Any] | None = None,
    low: float | None = None,
    high: float | None = None,
    above: float | None = None,
    **argparse_settings: Any,
) -> Any:
    """A dataclass field with its help and its valid values. `low` and `high` are inclusive; `above` is not."""
    text = _HelpText(help)
    text.limits = Limits(low, high, above)
    metadata = {"help": text, **argparse_settings} | ({"choices": list(choices)} if choices else {})
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def option_names(*classes: type) -> set[str]:
    return {spec.name for each in classes for spec in fields(each)}


def check_options(config: Any, inherited: Mapping[str, Limits] | None = None) -> None:
    """Hold each field of a dataclass to the choices and limits that `option` gave it, or else to its `inherited` ones.

    A count written as `1e4` becomes an `int`.
    """
    declared = declared_types(config.__class__)
    for spec in fields(config):
        name, value, kind = spec.name, getattr(config, spec.name), declared[spec.name]
        limits = getattr(spec.metadata.get("help"), "limits", None) or (inherited or {}).get(name)
        if limits is None or (value is None and NoneType in get_args(kind)):
            continue
        check_choice(name, value, spec.metadata.get("choices", ()))
        if kind in (int, int | None, float, float | None):
            setattr(config, name, checked_number(name, value, limits, is_whole=kind in (int, int | None)))


@cache
def declared_types(config_class: type) -> dict[str, Any]:
    """Not the fields' own `type`, from which `HfArgumentParser` strips `None`."""
    return get_type_hints(config_class)


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    """Without `choices`, any value will do."""
    if choices and value not in choices:
        known = [str(choice) for choice in choices]
        hint = did_you_mean(str(value), known)
        raise UsageError(f"{name}={value!r} is not one of: {', '.join(known)}.{hint}", option=name)


def checked_number(name: str, value: Any, limits: Limits, is_whole: bool = False) -> Any:
    if not limits.allow(value) or (is_whole and value % 1):
        kind = "whole number" if is_whole else "number"
        raise UsageError(f"{name}={value!r} is out of range. Pass a {kind} that is {limits}.", option=name)
    return int(value) if is_whole and not isinstance(value, int) else value


def default_of(spec: Field[Any]) -> Any:
    return spec.default if spec.default_factory is MISSING else spec.default_factory()


def help_of(spec: Field[Any]) -> str:
    """On one line, and without argparse's escapes."""
    return " ".join(spec.metadata.get("help", "").replace("%%", "%").split())


def changed_options(config: Any) -> set[str]:
    """The fields of a dataclass that differ from their defaults."""
    return {spec.name for spec in fields(config) if getattr(config, spec.name) != default_of(spec)}


@contextmanager
def overridden(config: Any, **values: Any) -> Iterator[None]:
    """Show TRL or Trainer other values of some options for the length of one call."""
    own = vars(config)
    before = {name: own[name] for name in values.keys() & own.keys()}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(before)
