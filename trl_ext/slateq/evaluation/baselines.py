"""Fitting the simple click models: of positions alone, and of positions and one kind of signal."""

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import logsumexp

from trl_ext.slateq.learning.losses import outcome_shares
from trl_ext.slateq.logs.reading import SlateLogs
from trl_ext.slateq.model.baselines import PRIOR_CLICKS, Baselines, ClickModel, click_signal, digest
from trl_ext.slateq.model.observations import select_items, select_rows
from trl_ext.slateq.model.ranker import Ranker

_ROUNDS = 200
_LEAST_SLOPE = 0.01  # a lone signal keeps its direction, so that its order is the one that its name promises


def click_shares(logs: SlateLogs) -> np.ndarray:
    return outcome_shares(torch.from_numpy(logs.clicks)).double().numpy()


def fit_position_weights(logs: SlateLogs) -> np.ndarray:
    """The most likely weight of each position against a no-click weight of 1, with half a click of smoothing."""
    patterns, counts = np.unique(logs.slate >= 0, axis=0, return_counts=True)
    outcomes = click_shares(logs).sum(0) + PRIOR_CLICKS / 2
    offered = np.column_stack([patterns, np.ones(len(patterns))])
    offered, counts = np.vstack([offered, np.ones(len(outcomes))]), np.append(counts, len(outcomes) * PRIOR_CLICKS / 2)
    weights = outcomes
    for _ in range(_ROUNDS):  # Hunter's minorise-maximise update, for slates that differ in length
        weights = outcomes / ((counts / (offered @ weights)) @ offered)
    return weights[:-1] / weights[-1]


def fit_baselines(ranker: Ranker, logs: SlateLogs, batch_size: int) -> Baselines:
    """Those that the ranker's inputs allow. They have position bias if it has."""
    seen, shown = select_items(logs.observation, logs.slate), logs.slate >= 0
    if logs.has_positions:
        positions = fit_position_weights(logs)
    else:
        positions = np.full(shown.shape[1], np.exp(_fit(np.zeros((shown.sum(), 1)), logs, None, False).intercept))
    weights = positions * shown
    chances = weights / (1 + weights.sum(1, keepdims=True))
    of_impressions = np.stack([click_shares(logs)[:, :-1][shown], chances[shown]])

    ids, item = np.unique(seen["item_ids"][shown], return_inverse=True)
    of_items = _sums(of_impressions, item)
    # In training an item is known by its other sessions alone, as it will be in serving.
    _, visit = np.unique(logs.session[shown.nonzero()[0]] * len(ids) + item, return_inverse=True)
    elsewhere = (of_items[:, item] - _sums(of_impressions, visit)[:, visit]).clip(min=0)
    signals = {name: click_signal(name, *elsewhere) for name in ("popularity", "most_clicked")}
    if "item_features" in ranker.config.feature_sizes:
        signals["linear"] = seen["item_features"][shown]
    if ranker.config.compares_texts:
        batches = (select_rows(seen, slice(start, start + batch_size)) for start in range(0, len(logs), batch_size))
        signals["untrained"] = torch.cat(list(map(ranker.compare_texts, batches))).cpu().numpy()[shown][:, None]

    start = np.log(positions) if ranker.position_bias is not None else None
    return Baselines(
        position_weights=positions.tolist(),
        counts=dict(zip(map(digest, ids), of_items.T.round(6).tolist(), strict=True)),
        models={name: _fit(each, logs, start, name != "linear") for name, each in signals.items()},
    )


def _sums(values: np.ndarray, group: np.ndarray) -> np.ndarray:
    return np.stack([np.bincount(group, each) for each in values])


def _fit(signals: np.ndarray, logs: SlateLogs, position_bias: np.ndarray | None, rises: bool) -> ClickModel:
    """A logit model of choice, from the `(impressions, signals)` of what was shown.

    Standardised slopes, and each position's change from `position_bias`, have a standard normal prior.
    """
    shown, shares = logs.slate >= 0, click_shares(logs)
    mean, spread = signals.mean(0, dtype=float), signals.std(0, dtype=float)
    spread[spread <= 1e-6 * np.abs(mean)] = 1
    standard, count = (signals - mean) / spread, len(mean)
    start, has_positions = (np.zeros(shown.shape[1]), False) if position_bias is None else (position_bias, True)
    precision = np.r_[np.ones(count), 0.01, np.ones(len(start))]

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = np.zeros(shares.shape)
        logits[:, :-1] = np.where(shown, start + weights[count] + weights[count + 1 :], -np.inf)
        logits[:, :-1][shown] += standard @ weights[:count]
        logits -= logsumexp(logits, 1, keepdims=True)
        errors = (np.exp(logits) - shares)[:, :-1]
        gradient = np.r_[errors[shown] @ standard, errors.sum(), errors.sum(0) * has_positions]
        return precision @ weights**2 / 2 - shares[shares > 0] @ logits[shares > 0], gradient + precision * weights

    bounds = [(_LEAST_SLOPE if rises else None, None)] * count + [(None, None)] * (1 + len(start))
    weights = minimize(loss, np.zeros(len(precision)), jac=True, method="L-BFGS-B", bounds=bounds).x
    slopes = weights[:count] / spread
    fitted = (start + weights[count + 1 :]).tolist() if has_positions else [0.0]
    return ClickModel(slopes.tolist(), float(weights[count] - slopes @ mean), fitted)
