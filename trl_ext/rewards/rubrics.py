"""A row's own rubric: criteria with weights, and the one grade that their grades come to."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trl_ext.errors import UsageError

_OPENS_JSON = re.compile(r"""\s*(\[\s*[]{"']|\{\s*["'])""")
# A criterion may name a fault. The judge says only whether it is there, and its weight charges for it.
_ASKED = "The score is high if this holds and low if not, whether that is good or bad: "


class Criterion(NamedTuple):
    text: str
    weight: float = 1.0


def read_rubric(cell: Any, column: str, default: str | None) -> list[Criterion]:
    """A cell holds a text or a list, perhaps as JSON. An empty one stands for `default`."""
    if isinstance(cell, str) and _OPENS_JSON.match(cell):
        try:
            cell = json.loads(cell)
        except ValueError as error:
            raise UsageError(
                f'A rubric in the column "{column}" looks like a list, and is no JSON ({error}): {cell[:200]!r}. Write '
                "it with json.dumps."
            ) from error
    cell = (cell.strip() if isinstance(cell, str) else cell) or default
    if isinstance(cell, str):
        return [Criterion(cell)]
    criteria = list(map(_criterion, cell if isinstance(cell, list) else [cell]))
    if not all(each.text and math.isfinite(each.weight) for each in criteria) or max(c.weight for c in criteria) <= 0:
        raise UsageError(
            f'A row has {str(cell)[:200]!r} as its rubric, in the column "{column}". Give it a text, or a list such as '
            '[{"criterion": "It names the cause.", "weight": 2}] with a weight above 0. For rows without one, pass '
            "a rubric (--judge_rubric)."
        )
    return [Criterion(_ASKED + text, weight) for text, weight in criteria]


def _criterion(entry: Any) -> Criterion:
    """HealthBench calls a weight "points", and Rubrics as Rewards calls a criterion "description"."""
    given = entry if isinstance(entry, Mapping) else {"criterion": entry}
    text = given.get("criterion") or given.get("description")
    weight = next((given[name] for name in ("weight", "points") if given.get(name) is not None), 1.0)
    return Criterion(
        text.strip() if isinstance(text, str) else "", weight if type(weight) in (int, float) else math.nan
    )


def weighted_grade(criteria: Sequence[Criterion], grades: Sequence[float]) -> float:
    """The share of the positive weights that was earned. Never below 0, which saying nothing earns."""
    earned = sum(each.weight * grade for each, grade in zip(criteria, grades, strict=True))
    return max(earned / sum(max(each.weight, 0) for each in criteria), 0.0)
