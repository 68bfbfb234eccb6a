"""Means with intervals for logged data. Slates of one session are not independent."""

from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, ndtri, stdtrit


class Estimate(NamedTuple):
    """A mean with its 95% interval, and how many equally weighted rows it is worth. NaN: there is no evidence."""

    mean: float
    low: float
    high: float
    effective_rows: float

    def named(self, name: str) -> dict[str, float]:
        return {name: self.mean, f"{name}_low": self.low, f"{name}_high": self.high}

    def in_words(self) -> str:
        interval = "" if np.isnan(self.low) else f" (95% interval {self.low:+.2g} to {self.high:+.2g})"
        return f"{self.mean:+.2g}{interval}"


def self_normalized(values: np.ndarray, weights: np.ndarray, session: np.ndarray) -> Estimate:
    """The sum over columns of each column's weighted mean, from `(rows, columns)` and each row's session.

    With importance weights this is the self-normalised off-policy estimate. The interval is the delta method's,
    clustered by session, with Student's t for the sessions that have any weight.
    """
    totals = weights.sum(0)
    if not totals.all():
        return Estimate(np.nan, np.nan, np.nan, 0.0)
    means = (weights * values).sum(0) / totals
    effective_rows = float((totals**2 / np.square(weights).sum(0)).min())
    mean, count = float(means.sum()), len(np.unique(session[weights.any(1)]))
    if count < 2:
        return Estimate(mean, np.nan, np.nan, effective_rows)
    influence = np.bincount(session, (weights * (values - means) / totals).sum(1))
    margin = float(stdtrit(count - 1, 0.975) * np.sqrt(np.square(influence).sum() * count / (count - 1)))
    return Estimate(mean, mean - margin, mean + margin, effective_rows)


def session_mean(values: np.ndarray, session: np.ndarray) -> Estimate:
    """Of the rows that are not NaN."""
    return self_normalized(np.nan_to_num(values)[:, None], 1.0 * ~np.isnan(values)[:, None], session)


def allow_for_rare(estimate: Estimate, least: float, most: float, parts: int = 1) -> Estimate:
    """The interval anew, for a sum of `parts` means of values from `least` to `most` whose extremes may be rare.

    A sample that holds few clicks also understates their variance. So each end comes from a beta distribution with the
    estimate's mean and variance after one more row, of the extreme value on that side. For equally weighted clicks that
    is close to the exact interval of Clopper and Pearson, and it is never a single point.
    """
    if np.isnan(estimate.low):
        return estimate
    floor, span = parts * least, parts * (most - least)
    mean = float(np.clip((estimate.mean - floor) / span, 0, 1))
    variance = ((estimate.high - estimate.mean) / ndtri(0.975) / span) ** 2
    row = 1 / (parts * estimate.effective_rows)

    def end(extreme: int, level: float) -> float:
        centre = (mean + row * extreme) / (1 + row)
        scatter = (variance + (row * (extreme - mean)) ** 2) / (1 + row) ** 2
        size = centre * (1 - centre) / scatter - 1 if scatter else 0
        share = betaincinv(centre * size, (1 - centre) * size, level) if size > 0 else extreme
        return floor + span * float(share)

    return Estimate(floor + span * mean, end(0, 0.025), end(1, 0.975), estimate.effective_rows)
