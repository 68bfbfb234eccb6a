"""Reading what a reward returned. Text, keys and bytes can pass for numbers or lists in Python, and are neither."""

from collections.abc import Iterator, Sequence, ValuesView
from typing import Any

from trl_ext.errors import RewardError


def as_list(result: Any, name: str, count: int, things: str, entries: str = "rewards") -> list[Any]:
    """`result`, which the reward `name` must have filled with one entry for each of `count` things."""
    is_array = hasattr(result, "tolist") and getattr(result, "ndim", 1) > 0
    if isinstance(result, str | bytes) or not (is_array or isinstance(result, Sequence | Iterator | ValuesView)):
        raise RewardError(f"{name} returned {result!r:.60} for {count} {things}. Return a list, with one entry each.")
    values = list(result)
    if len(values) != count:
        raise RewardError(f"{name} returned {len(values)} {entries} for {count} {things}. Return one for each.")
    return values


def as_number(result: Any, name: str) -> float | None:
    """A number of any library, or an array that holds just one."""
    value = result.tolist() if hasattr(result, "tolist") else result
    while value is not result and isinstance(value, list) and len(value) == 1:
        value = value[0]
    if value is not None and not hasattr(value, "__float__"):
        raise RewardError(
            f"{name} returned {result!r:.60} ({type(result).__name__}) as a score. Return a number, or None where it "
            "does not apply."
        )
    return None if value is None else float(value)
