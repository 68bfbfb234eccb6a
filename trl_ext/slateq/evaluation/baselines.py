"""Fitting the simple click models: of positions alone, and of positions and one kind of signal."""

import numpy as np
from scipy.optimize import minimize

from trl_ext.slateq.logs.slate_logs import SlateLogs
from trl_ext.slateq.model.baselines import PRIOR_CLICKS, Baselines, ClickModel, click_signal, digest
from trl_ext.slateq.model.history import RECENT_RATE
from trl_ext.slateq.model.observations import number_names, select_items, select_rows
from trl_ext.slateq.model.ranker import Ranker
from trl_ext.slateq.model.trees import grow_trees

_ROUNDS = 200
_LEAST_SLOPE = 0.01  # a lone signal keeps its direction, so that its order is the one that its name promises


class _Choices:
    """The logit model on the impressions of some logs, against a no-click weight of 1."""

    def __init__(self, logs: SlateLogs) -> None:
        self.row, self.position = logs.impressions
        clicks = logs.clicks.at(*logs.impressions)
        self.shares = clicks / np.bincount(self.row, clicks).clip(min=1)[self.row]
        self.width, self._starts = logs.slate.shape[1], self.row.searchsorted(np.arange(len(logs)))

    def log_totals(self, logits: np.ndarray) -> np.ndarray:
        """Of each row's weights."""
        largest = np.maximum.reduceat(logits, self._starts).clip(min=0)
        totals = np.bincount(self.row, np.exp(logits - largest[self.row])) + np.exp(-largest)
        return largest + np.log(totals)

    def chances(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(logits - self.log_totals(logits)[self.row])


def fit_position_weights(logs: SlateLogs) -> np.ndarray:
    """The most likely weight of each position against a no-click weight of 1, with half a click of smoothing."""
    choices = _Choices(logs)
    shown = np.zeros(logs.slate.shape, bool)
    shown[logs.impressions] = True
    patterns, counts = np.unique(np.packbits(shown, 1), axis=0, return_counts=True)
    patterns = np.unpackbits(patterns, 1, choices.width)
    clicks = np.bincount(choices.position, choices.shares, choices.width)
    outcomes = np.append(clicks, len(logs) - clicks.sum()) + PRIOR_CLICKS / 2
    offered = np.column_stack([patterns, np.ones(len(patterns))])
    offered, counts = np.vstack([offered, np.ones(len(outcomes))]), np.append(counts, len(outcomes) * PRIOR_CLICKS / 2)
    weights = outcomes
    for _ in range(_ROUNDS):  # Hunter's minorise-maximise update, for slates that differ in length
        weights = outcomes / ((counts / (offered @ weights)) @ offered)
    return weights[:-1] / weights[-1]


def fit_baselines(ranker: Ranker, logs: SlateLogs, batch_size: int) -> Baselines:
    """Those that the ranker's inputs allow. They have position bias if it has."""
    if logs.has_positions:
        positions = fit_position_weights(logs)
    else:
        level = _fit(np.zeros((len(logs.impressions[0]), 1)), _Choices(logs), None, False).intercept
        positions = np.full(logs.slate.shape[1], np.exp(level))
    ids, item, of_impressions = _clicks_and_chances(logs, positions)
    counts = dict(zip(ids, _sums(of_impressions, item).T.tolist(), strict=True))

    logs = logs.latest()
    choices, (ids, item, of_impressions) = _Choices(logs), _clicks_and_chances(logs, positions)
    # In training an item is known by its other sessions alone, as it will be in serving.
    _, visit = np.unique(logs.session[choices.row] * len(ids) + item, return_inverse=True)
    of_items = np.array([counts[name] for name in ids]).T
    elsewhere = (of_items[:, item] - _sums(of_impressions, visit)[:, visit]).clip(min=0)
    signals = {name: click_signal(name, *elsewhere) for name in ("popularity", "most_clicked")}
    if "item_features" in ranker.config.feature_sizes:
        signals["linear"] = logs.of_impressions("item_features")
    if ranker.config.compares_texts:
        signals["untrained"] = _similarities(ranker, logs, batch_size)
    if ranker.config.time_scales:
        inputs, signals["recent"] = _tree_inputs(ranker, logs)

    start = np.log(positions[: choices.width]) if ranker.position_bias is not None else None
    models = {name: _fit(each, choices, start, name != "linear") for name, each in signals.items()}
    trees = None
    if ranker.config.time_scales:
        recent = models["recent"]  # its position bias allows for the better items having stood higher
        offsets = recent.intercept + np.resize(recent.position_bias, choices.width)[choices.position]
        models["trees"] = ClickModel([1.0], recent.intercept, recent.position_bias)
        num_categories = sum(ranker.config.category_columns.values())
        trees = grow_trees(inputs, num_categories, choices.shares, lambda scores: choices.chances(scores + offsets))
    stored_counts = {digest(name): np.round(each, 6).tolist() for name, each in counts.items()}
    return Baselines(positions.tolist(), stored_counts, models, trees)


def _clicks_and_chances(logs: SlateLogs, positions: np.ndarray) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The ids, each impression's place among them, and `(2, impressions)`: its clicks and those of its position."""
    choices = _Choices(logs)
    chances = choices.chances(np.log(positions)[choices.position])
    return *number_names(logs.of_impressions("item_ids")), np.stack([choices.shares, chances])


def _similarities(ranker: Ranker, logs: SlateLogs, batch_size: int) -> np.ndarray:
    parts = []
    for rows in logs.blocks(batch_size):
        seen = select_items(select_rows(logs.observation, rows), logs.slate[rows])
        parts.append(ranker.compare_texts(seen).cpu().numpy()[seen["item_mask"]])
    return np.concatenate(parts)[:, None]


def _tree_inputs(ranker: Ranker, logs: SlateLogs) -> tuple[np.ndarray, np.ndarray]:
    """For each impression, with its recent click rate. The inputs compare it with all of its row's candidates."""
    parts, rates = [], []
    for rows in logs.blocks():
        observation, slate = select_rows(logs.observation, rows), logs.slate[rows]
        inputs, history = ranker.tree_inputs(observation)
        counts = observation["item_mask"].sum(1)
        shown = ((counts.cumsum() - counts)[:, None] + slate)[slate >= 0]
        parts.append(inputs[shown])
        rates.append(history[shown, RECENT_RATE])
    return np.concatenate(parts), np.concatenate(rates)[:, None]


def _sums(values: np.ndarray, group: np.ndarray) -> np.ndarray:
    return np.stack([np.bincount(group, each) for each in values])


def _fit(signals: np.ndarray, choices: _Choices, position_bias: np.ndarray | None, rises: bool) -> ClickModel:
    """A logit model of choice, from the `(impressions, signals)` of what was shown.

    Standardised slopes, and each position's change from `position_bias`, have a standard normal prior.
    """
    mean, spread = signals.mean(0, dtype=float), signals.std(0, dtype=float)
    spread[spread <= 1e-6 * np.abs(mean)] = 1
    standard, count = (signals - mean) / spread, len(mean)
    start, has_positions = (np.zeros(choices.width), False) if position_bias is None else (position_bias, True)
    precision = np.r_[np.ones(count), 0.01, np.ones(len(start))]

    # The search is in units of each weight's rough standard error, since late positions have few clicks.
    clicks = np.r_[np.full(count + 1, choices.shares.sum()), np.bincount(choices.position, choices.shares, len(start))]
    units = (precision + clicks) ** -0.5

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        weights = units * point
        logits = (start + weights[count] + weights[count + 1 :])[choices.position] + standard @ weights[:count]
        totals = choices.log_totals(logits)
        errors = np.exp(logits - totals[choices.row]) - choices.shares
        of_positions = np.bincount(choices.position, errors, choices.width) * has_positions
        gradient = np.r_[errors @ standard, errors.sum(), of_positions]
        value = precision @ weights**2 / 2 + totals.sum() - choices.shares @ logits
        return value, units * (gradient + precision * weights)

    bounds = [(_LEAST_SLOPE / units[0] if rises else None, None)] * count + [(None, None)] * (1 + len(start))
    weights = units * minimize(loss, np.zeros(len(precision)), jac=True, method="L-BFGS-B", bounds=bounds).x
    slopes = weights[:count] / spread
    fitted = (start + weights[count + 1 :]).tolist() if has_positions else [0.0]
    return ClickModel(slopes.tolist(), float(weights[count] - slopes @ mean), fitted)
