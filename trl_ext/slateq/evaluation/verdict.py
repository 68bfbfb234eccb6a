"""Whether what a ranker serves is better or worse than the best simple baseline."""

from collections.abc import Mapping

import numpy as np

from trl_ext.evaluation.verdict import Verdict
from trl_ext.slateq.evaluation.estimates import Estimate
from trl_ext.slateq.evaluation.measures import ORDER_METRICS
from trl_ext.slateq.evaluation.off_policy import has_too_little_data
from trl_ext.slateq.model.baselines import BASELINES

Metrics = Mapping[str, float]
RIVALS = {"random": "a random order"} | BASELINES
_WORDS = {1: "better", 0: "unclear", -1: "worse"}
_RELATIONS = {1: "ahead of", 0: "within chance of", -1: "behind"}
_FOR_NO_LEAD = "Add sessions, train for more epochs, or give the ranker more to read: features, texts or ids."
_FOR_A_LOSS = {
    "popularity": "Set use_ids to always, so that the ranker can learn which items are popular.",
    "untrained": "Leave the text model frozen, or lower backbone_learning_rate.",
}
_FOR_OTHER_LOSSES = "Train again with serve=auto, and with held-out logs that are like these."
_FOR_NO_MEASURE = (
    "Evaluate on more sessions. Slates need a clicked and an unclicked item, or else propensities and candidates."
)


def estimate_of(metrics: Metrics, name: str) -> Estimate:
    return Estimate(metrics[name], metrics[f"{name}_low"], metrics[f"{name}_high"], np.nan)


def _sign(estimate: Estimate, other: Estimate | None = None) -> int:
    """1 or -1 if the whole interval lies on that side of the other's, or of 0."""
    low, high = (0.0, 0.0) if other is None else (other.low, other.high)
    return int(estimate.low > high) - int(estimate.high < low)


def judge_logs(metrics: Metrics) -> Verdict:
    """Of a result of `evaluate_on_logs`."""
    signs, reasons, advice = [], [], []
    for metric, label in ORDER_METRICS.items() if not np.isnan(metrics["auc_gain_low"]) else ():
        means = {name: metrics[f"{name}_{metric}"] for name in RIVALS if f"{name}_{metric}" in metrics}
        best, gain = max(means, key=means.__getitem__), estimate_of(metrics, f"{metric}_gain")
        signs.append(_sign(gain))
        relation = f"{_RELATIONS[signs[-1]]} {RIVALS[best]} at {means[best]:.3f}: {gain.in_words()}"
        if gain.low == gain.high == 0:
            relation = f"the same as for {RIVALS[best]}"
        reasons.append(f"{label} is {metrics[metric]:.3f}, {relation}.")
        if signs[-1] < 0:
            advice.append(_FOR_A_LOSS.get(best.replace("most_clicked", "popularity"), _FOR_OTHER_LOSSES))
    if not np.isnan(metrics.get("long_term_gain_low", np.nan)):
        gain = estimate_of(metrics, "long_term_gain")
        reason = f"Long-term DCG is {_RELATIONS[_sign(gain)]} the best order by click chance: {gain.in_words()}."
        if _sign(gain):  # clicks now are what such a ranker gives up
            return _verdict([_sign(gain)], [reason, *reasons], [_FOR_OTHER_LOSSES])
        reasons.append(reason)
    return _verdict(signs, reasons, list(dict.fromkeys(advice))) if signs else _judge_estimates(metrics, reasons)


def _judge_estimates(metrics: Metrics, reasons: list[str]) -> Verdict:
    for kind in ("", "item_"):
        if f"{kind}dr_reward" in metrics and not has_too_little_data(metrics, kind):
            own, random = (estimate_of(metrics, f"{policy}{kind}dr_reward") for policy in ("", "random_"))
            rival = max(random, estimate_of(metrics, "logged_reward"))
            name, sign = "a random policy" if rival is random else "the logging policy", _sign(own, rival)
            reason = f"The estimated reward is {own.mean:.4f}, {_RELATIONS[sign]} {name} at {rival.mean:.4f}."
            return _verdict([sign], [reason, *reasons], [_FOR_OTHER_LOSSES])
    return Verdict("unclear", ["There is too little data to compare the ranker with.", *reasons], [_FOR_NO_MEASURE])


def judge_returns(returns: Metrics, baselines: Mapping[str, Metrics]) -> Verdict:
    """Of results of `evaluate_policy`."""
    best = max(baselines, key=lambda name: baselines[name]["mean_return"])
    own, rival = (estimate_of(each, "mean_return") for each in (returns, baselines[best]))
    sign = _sign(own, rival)
    reason = f"The mean return is {own.mean:.1f}, {_RELATIONS[sign]} the {best} policy at {rival.mean:.1f}."
    return Verdict(_WORDS[sign], [reason], [] if sign > 0 else ["Train for more steps, or with more users."])


def _verdict(signs: list[int], reasons: list[str], for_a_loss: list[str]) -> Verdict:
    sign = max(signs) + min(signs) if max(signs) != min(signs) else signs[0]
    return Verdict(_WORDS[sign], reasons, for_a_loss if min(signs) < 0 else [] if sign else [_FOR_NO_LEAD])
