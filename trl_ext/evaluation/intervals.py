"""Means with 95% intervals, over rows that come in groups: those of a document, or of a session."""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

_MISSES = 0.05


class Interval(NamedTuple):
    """A mean with its 95% interval, and how many equally weighted rows it is worth. NaN: there is no evidence."""

    mean: float
    low: float = np.nan
    high: float = np.nan
    effective_rows: float = np.nan

    @property
    def sign(self) -> int:
        """1 or -1 if all of it lies on that side of 0."""
        return int(self.low > 0) - int(self.high < 0)

    def named(self, name: str) -> dict[str, float]:
        return {name: self.mean, f"{name}_low": self.low, f"{name}_high": self.high}

    def as_gain(self) -> dict[str, float | None]:
        return {name: None if np.isnan(end) else end for name, end in zip(("gain", "low", "high"), self, strict=False)}

    def in_words(self, form: str = "+.3f") -> str | None:
        ends = "" if np.isnan(self.low) else f" ({self.low:{form}} to {self.high:{form}})"
        return None if np.isnan(self.mean) else f"{self.mean:{form}}{ends}"


def tail(tries: int = 1) -> float:
    """The chance that is left beyond each end. For the best of several `tries`, they share it (Bonferroni)."""
    return _MISSES / 2 / tries


def self_normalized(values: np.ndarray, weights: np.ndarray, groups: np.ndarray, tries: int = 1) -> Interval:
    """The sum over columns of each column's weighted mean, from `(rows, columns)` and the number of each row's group.

    With importance weights this is the self-normalised off-policy estimate. The interval is the delta method's,
    clustered by group, with Student's t for the groups that have any weight.
    """
    totals = weights.sum(0)
    if not totals.all():
        return Interval(np.nan, effective_rows=0.0)
    means = (weights * values).sum(0) / totals
    effective_rows = float((totals**2 / np.square(weights).sum(0)).min())
    mean, count = float(means.sum()), len(np.unique(groups[weights.any(1)]))
    if count < 2:
        return Interval(mean, effective_rows=effective_rows)
    influence = np.bincount(groups, (weights * (values - means) / totals).sum(1))
    margin = float(stdtrit(count - 1, 1 - tail(tries)) * np.sqrt(np.square(influence).sum() * count / (count - 1)))
    return Interval(mean, mean - margin, mean + margin, effective_rows)


def grouped_mean(values: np.ndarray, groups: np.ndarray, tries: int = 1) -> Interval:
    """Of the rows that are not NaN."""
    return self_normalized(np.nan_to_num(values)[:, None], 1.0 * ~np.isnan(values)[:, None], groups, tries)
