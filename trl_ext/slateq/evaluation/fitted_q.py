"""A policy's return over a session, estimated from logs by fitted Q evaluation.

Q is linear in features of a state and a slate, so the fixed point of the fitting is one solve (LSTD-Q).
"""

from collections.abc import Mapping

import numpy as np
import torch

from trl_ext.evaluation.intervals import Interval, grouped_mean
from trl_ext.slateq.envs.environments import random_slates
from trl_ext.slateq.evaluation.scored_logs import ScoredLogs
from trl_ext.slateq.model.observations import number_names
from trl_ext.slateq.model.scores import Scores

_ENOUGH_ENDINGS = 30
_GROUPS = 20  # of sessions, which the jackknife leaves out in turn
_WIDEST = 24  # of the users' features, and of the items'
_NEGLIGIBLE = 1e-4
ASSUMPTIONS = (
    "The return of a session is estimated by fitted Q evaluation, which uses no propensities. It assumes that the "
    "logging policy went by nothing that the ranker cannot read, and that it also showed items like the ranker's."
)


def return_metrics(scored: ScoredLogs, served: Scores, slate: np.ndarray) -> dict[str, float]:
    """Of the ranker's own `slate`, the logged one and a random one. Empty where the logs cannot tell them apart."""
    logs = scored.logs
    if not logs.has_candidates or (logs.next_row < 0).all() or logs.terminated.sum() < _ENOUGH_ENDINGS:
        return {}
    drawn = random_slates(logs.observation, slate.shape[1], np.random.default_rng(0))
    random = np.where(scored.shown, np.take_along_axis(drawn, (scored.shown.cumsum(1) - 1).clip(min=0), 1), -1)
    fitted = FittedQ(scored, served)
    returns = {"": fitted.estimate(slate), "logged_": fitted.estimate(logs.slate), "random_": fitted.estimate(random)}
    metrics: dict[str, float] = {}
    for prefix, values in returns.items():
        metrics |= interval_of(values).named(f"{prefix}session_return")
    gains = returns[""] - returns[best_rival(metrics)]
    return metrics | interval_of(gains).named("session_return_gain")


def best_rival(metrics: Mapping[str, float]) -> str:
    return "random_" if metrics["random_session_return"] > metrics["logged_session_return"] else "logged_"


class FittedQ:
    """`choice` gives the click chances by which a slate's features are the mean of its items'."""

    def __init__(self, scored: ScoredLogs, choice: Scores) -> None:
        self._logs, self._choice, heads, seen = scored.logs, choice, scored.heads, scored.logs.observation
        mask = seen["item_mask"]
        if "item_features" in seen:
            described = _leading_components(seen["item_features"][mask])
        else:
            item = number_names(seen["item_ids"][mask])[1]
            described = item[:, None] == np.argsort(-np.bincount(item), kind="stable")[:_WIDEST]
        advantages = (heads.q_values - heads.null_q[:, None]).numpy()[mask]
        self._of_items = np.column_stack([np.ones(len(advantages)), advantages, described])
        self._starts = mask.sum(1).cumsum() - mask.sum(1)
        users = _leading_components(seen.get("user_features", np.zeros((len(mask), 0))))
        self._of_states = self._states(np.column_stack([np.ones(len(mask)), heads.null_q, users, users**2]))
        self._is_known = self._logs.terminated | (self._logs.next_row >= 0)

        # An orthonormal basis of what varies in the logs. Of other directions they say nothing.
        logged = self._features(self._logs.slate) * self._is_known[:, None]
        sizes = np.linalg.norm(logged, axis=0).clip(min=_NEGLIGIBLE)
        basis, spreads, directions = np.linalg.svd(logged / sizes, full_matrices=False)
        varies = spreads > _NEGLIGIBLE * spreads[0]
        self._logged, self._to_basis = basis[:, varies], directions[varies].T / spreads[varies] / sizes[:, None]

    def _states(self, users: np.ndarray) -> np.ndarray:
        """What a session has consumed stands in for what is hidden of its user, such as patience.

        Users differ more while much of a session is left, so their features also come scaled by its progress: the
        part of the logged remainder that the consumption explains.
        """
        logs = self._logs
        shares = logs.clicks / logs.clicks.sum(1, keepdims=True).clip(min=1)
        clicked = np.delete(self._mean_item(logs.slate, shares), 1, 1)  # an advantage belongs to its own step
        steps = np.column_stack([logs.reward, np.ones(len(users)), clicked])
        before = steps.cumsum(0) - steps
        before -= before[logs.session.searchsorted(logs.session)]
        consumed, remainder = before[:, 1:], np.bincount(logs.session, logs.reward)[logs.session] - before[:, 0]
        slopes = np.linalg.lstsq(np.column_stack([users, consumed]), remainder, rcond=_NEGLIGIBLE**2)[0]
        progress = consumed @ slopes[users.shape[1] :]
        return np.column_stack([users, consumed, progress[:, None] * users[:, 1:]])

    def _features(self, slate: np.ndarray) -> np.ndarray:
        chances = self._choice.click_probabilities(torch.from_numpy(slate)).double().numpy()
        return np.column_stack([self._of_states, self._mean_item(slate, chances)])

    def _mean_item(self, slate: np.ndarray, shares: np.ndarray) -> np.ndarray:
        items = (self._starts[:, None] + slate.clip(min=0)).T
        by_position = (share[:, None] * self._of_items[item] for share, item in zip(shares.T, items, strict=True))
        return np.asarray(sum(by_position))

    def estimate(self, slate: np.ndarray) -> np.ndarray:
        """The undiscounted return of the policy that shows `slate` in each row, as the jackknife's pseudo-values.

        Their mean is the estimate, less the bias of a small sample. `interval_of` takes them, or the differences of two
        policies'. They are NaN if, by some fit, sessions would never end.
        """
        logs, own = self._logs, self._features(slate) @ self._to_basis
        _, firsts, session = np.unique(logs.session, return_index=True, return_inverse=True)
        differences = self._logged - own[logs.next_row] * (logs.next_row >= 0)[:, None]
        sides = np.column_stack([differences, logs.reward, np.ones(len(logs))])
        count = min(_GROUPS, len(firsts))
        groups = [self._logged[rows].T @ sides[rows] for rows in session % count == np.arange(count)[:, None]]
        total, returns = np.sum(groups, 0), []
        for left_out, part in enumerate([*groups, 0]):
            starts = own[firsts[np.arange(len(firsts)) % count != left_out]]
            equations = total - part
            value, length = starts.mean(0) @ np.linalg.lstsq(equations[:, :-2], equations[:, -2:], _NEGLIGIBLE**2)[0]
            returns.append(value if length > 0 else np.nan)
        return np.asarray(count * returns[-1] - (count - 1) * np.array(returns[:-1]))


def interval_of(pseudo_values: np.ndarray) -> Interval:
    if np.isnan(pseudo_values).any():
        return Interval(np.nan)
    return grouped_mean(pseudo_values, np.arange(len(pseudo_values)))


def _leading_components(features: np.ndarray) -> np.ndarray:
    if features.shape[1] <= _WIDEST:
        return features
    standard = (features - features.mean(0)) / features.std(0).clip(min=_NEGLIGIBLE)
    return np.asarray(standard @ np.linalg.eigh(standard.T @ standard)[1][:, -_WIDEST:])
