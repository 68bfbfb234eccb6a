"""The reward that the ranker, or a random policy, would have got in the logged states."""

from collections.abc import Mapping

import numpy as np
from scipy.special import betaincinv, ndtri

from trl_ext.evaluation.intervals import Interval, grouped_mean, self_normalized
from trl_ext.slateq.logs.slate_logs import PaddedLogs
from trl_ext.slateq.model.scores import Scores

_ENOUGH_ROWS, _ENOUGH_CLICKS = 30, 10
NO_CANDIDATES = (
    "There is no off-policy estimate: the logs have propensities, and do not say what else could have been shown. "
    'Add "candidates", or set all_candidates if any item could.'
)


def off_policy_metrics(logs: PaddedLogs, scores: Scores, slate: np.ndarray, click_reward: float) -> dict[str, float]:
    """`slate` is the ranker's own for each row. `scores` and `click_reward` make the model of rewards."""
    if logs.propensity is None and logs.item_propensities is None:
        return {}
    logged = grouped_mean(logs.reward, logs.session)
    metrics = allow_for_rare(logged, *_range(logs.reward, click_reward)).named("logged_reward")
    if not logs.has_candidates:
        return metrics
    shown, candidates = logs.slate >= 0, logs.observation["item_mask"].sum(1, keepdims=True)
    of_logged, of_own, of_random = click_reward * _click_chances(scores, logs.slate, slate) * shown
    agrees, left = slate == logs.slate, (candidates - shown.cumsum(1) + 1).clip(min=1)
    policies = {  # the chance of the logged item, of that item given those before it, and the modelled reward
        "": (agrees, agrees, of_own.sum(1)),
        "random_": (1 / candidates, 1 / left, of_random.sum(1)),
    }
    for policy, (alone, in_turn, modelled) in policies.items():
        kinds = {}
        if logs.propensity is not None:
            weights = np.where(shown, in_turn, 1.0).prod(1) / logs.propensity
            kinds[policy] = logs.reward[:, None], of_logged.sum(1, keepdims=True), weights[:, None]
        if logs.item_propensities is not None:
            # An empty position is empty under both policies: it earns nothing, with weight 1.
            weights = np.where(shown, alone / logs.item_propensities, not logs.has_lone_impressions)
            parts = logs.rewards, of_logged, weights
            joined = (part.sum(1, keepdims=True) if logs.has_lone_impressions else part for part in parts)
            kinds[f"{policy}item_"] = tuple(joined)  # type: ignore[assignment]
        for prefix, (rewards, predicted, weights) in kinds.items():
            estimates = _estimates(rewards, predicted, weights, modelled, logs.session, click_reward)
            metrics |= {prefix + name: value for name, value in estimates.items()}
    return metrics


def has_too_little_data(metrics: Mapping[str, float], prefix: str) -> bool:
    rows, clicks = (metrics[f"{prefix}snips_effective_{unit}"] for unit in ("rows", "clicks"))
    return rows < _ENOUGH_ROWS or clicks < _ENOUGH_CLICKS


def _range(rewards: np.ndarray, click_reward: float) -> tuple[float, float]:
    return min(float(rewards.min()), 0.0), max(float(rewards.max()), click_reward)


def _estimates(
    rewards: np.ndarray,
    predicted: np.ndarray,
    weights: np.ndarray,
    modelled: np.ndarray,
    session: np.ndarray,
    click_reward: float,
) -> dict[str, float]:
    """Self-normalised, and doubly robust (Dudík et al. 2011): the model's reward plus its weighted errors."""
    plain = self_normalized(rewards, weights, session)
    errors = np.column_stack([rewards - predicted, modelled])
    robust = self_normalized(errors, np.column_stack([weights, np.ones(len(weights))]), session)
    bounds = (*_range(rewards, click_reward), rewards.shape[1])
    paid = weights[(rewards != 0) & (weights > 0)]
    return {
        **allow_for_rare(plain, *bounds).named("snips_reward"),
        **allow_for_rare(plain if np.isnan(plain.low) else robust, *bounds).named("dr_reward"),
        "snips_effective_rows": plain.effective_rows,
        "snips_effective_clicks": float(paid.sum() ** 2 / np.square(paid).sum()) if len(paid) else 0.0,
    }


def _click_chances(scores: Scores, logged: np.ndarray, own: np.ndarray) -> np.ndarray:
    """`(3, rows, positions)`: of the logged item, the ranker's and a random one, each beside average rivals.

    So a chance depends on the item and its position alone, as the estimates by position need.
    """
    weights, null = (part.double().numpy() for part in scores.weights())
    mask = scores.mask.numpy()
    seen = scores.position_log_weights(logged.shape[1]).exp().numpy() * (logged >= 0)
    rivals = (seen.sum(1, keepdims=True) - seen) * (weights.sum(1) / mask.sum(1))[:, None] + null[:, None]
    chances, rows = np.zeros((3, *logged.shape)), np.arange(len(logged))
    for position in range(logged.shape[1]):
        placed = weights * seen[:, position, None]
        chance = placed / (placed + rivals[:, position, None]).clip(min=np.finfo(float).tiny)
        of_random = chance.sum(1) / mask.sum(1)
        chances[:, :, position] = chance[rows, logged[:, position]], chance[rows, own[:, position]], of_random
    return chances


def allow_for_rare(estimate: Interval, least: float, most: float, parts: int = 1) -> Interval:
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

    return Interval(floor + span * mean, end(0, 0.025), end(1, 0.975), estimate.effective_rows)
