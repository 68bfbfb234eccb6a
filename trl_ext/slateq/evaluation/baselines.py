"""Click models that know only positions, or positions and how popular an item is."""

from collections import Counter

import numpy as np
import torch

from trl_ext.slateq.learning.losses import choice_log_likelihood, outcome_shares
from trl_ext.slateq.logs.reading import SlateLogs
from trl_ext.slateq.model.observations import select_items

_PRIOR_CLICKS = 1.0
_ROUNDS = 200


def _shares(logs: SlateLogs) -> np.ndarray:
    return outcome_shares(torch.from_numpy(logs.clicks)).double().numpy()


def fit_position_weights(logs: SlateLogs) -> np.ndarray:
    """The most likely weight of each position against a no-click weight of 1, with half a click of smoothing."""
    patterns, counts = np.unique(logs.slate >= 0, axis=0, return_counts=True)
    outcomes = _shares(logs).sum(0) + _PRIOR_CLICKS / 2
    offered = np.column_stack([patterns, np.ones(len(patterns))])
    offered, counts = np.vstack([offered, np.ones(len(outcomes))]), np.append(counts, len(outcomes) * _PRIOR_CLICKS / 2)
    weights = outcomes
    for _ in range(_ROUNDS):  # Hunter's minorise-maximise update, for slates that differ in length
        weights = outcomes / ((counts / (offered @ weights)) @ offered)
    return weights[:-1] / weights[-1]


class Baselines:
    """Fitted on training logs. An item's popularity is its clicks over those that its positions would get."""

    def __init__(self, logs: SlateLogs) -> None:
        self._positions = fit_position_weights(logs)
        shown, weights = logs.slate >= 0, self.position_weights(logs)
        expected = weights / (1 + weights.sum(1, keepdims=True))
        self._clicks: Counter[str] = Counter()
        self._expected: Counter[str] = Counter()
        for name, share, chance in zip(
            _shown_ids(logs)[shown], _shares(logs)[:, :-1][shown], expected[shown], strict=True
        ):
            self._clicks[name] += share
            self._expected[name] += chance

    def position_weights(self, logs: SlateLogs) -> np.ndarray:
        size = logs.slate.shape[1]
        longer = np.append(self._positions, np.full(size, self._positions.min()))
        return longer[:size] * (logs.slate >= 0)

    def popularity(self, logs: SlateLogs) -> np.ndarray:
        """`(rows, positions)`: 1 for an unseen item, and 0 at an empty position."""

        def of(name: str) -> float:
            return (self._clicks[name] + _PRIOR_CLICKS) / (self._expected[name] + _PRIOR_CLICKS)

        return np.vectorize(of, otypes=[float])(_shown_ids(logs)) * (logs.slate >= 0)


def log_likelihoods(log_weights: np.ndarray, null_log_weight: np.ndarray, logs: SlateLogs) -> np.ndarray:
    """Of each row's clicks, given the weights `(rows, positions)` of what it showed."""
    parts = (log_weights, null_log_weight, logs.slate >= 0, _shares(logs))
    return choice_log_likelihood(*map(torch.from_numpy, parts)).numpy()


def _shown_ids(logs: SlateLogs) -> np.ndarray:
    return select_items({"item_ids": logs.observation["item_ids"]}, logs.slate)["item_ids"]
