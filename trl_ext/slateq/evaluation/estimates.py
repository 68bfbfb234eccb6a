"""Means with intervals for logged data, and ranking quality. Slates of one session are not independent."""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit


class Estimate(NamedTuple):
    """A mean with its 95% interval, and how many equally weighted rows it is worth. NaN: there is no evidence."""

    mean: float
    low: float
    high: float
    effective_rows: float

    def named(self, name: str) -> dict[str, float]:
        return {name: self.mean, f"{name}_low": self.low, f"{name}_high": self.high}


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
    return self_normalized(values[:, None], np.ones((len(values), 1)), session)


def ndcg(gains: np.ndarray, order: np.ndarray) -> float:
    """Mean NDCG of showing `gains` `(rows, items)` in `order`, over the rows that have any gain."""
    discounts = 1 / np.log2(np.arange(gains.shape[1]) + 2)
    ideal = np.sort(gains, 1)[:, ::-1] @ discounts
    actual = (np.take_along_axis(gains, order, 1) * (order >= 0)) @ discounts
    return float(np.mean(actual[ideal > 0] / ideal[ideal > 0])) if (ideal > 0).any() else np.nan
