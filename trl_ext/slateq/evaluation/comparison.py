"""What a ranker serves, beside the best simple baseline."""

from collections.abc import Mapping

import numpy as np

from trl_ext.evaluation.intervals import Interval
from trl_ext.evaluation.verdict import Verdict, judge
from trl_ext.slateq.evaluation.fitted_q import best_rival
from trl_ext.slateq.evaluation.measures import ORDER_METRICS
from trl_ext.slateq.evaluation.off_policy import has_too_little_data
from trl_ext.slateq.model.baselines import BASELINES

Metrics = Mapping[str, float]
RIVALS = {"random": "a random order"} | BASELINES
POLICIES = {"logged_": "the logging policy", "random_": "a random policy"}
_RELATIONS = {1: "ahead of", 0: "within chance of", -1: "behind"}
_FOR_NO_LEAD = "Add sessions, train for more epochs, or give the ranker more to read: features, texts or ids."
_FOR_A_LOSS = {
    "popularity": "Set use_ids to always, so that the ranker can learn which items are popular.",
    "untrained": "Leave the text model frozen, or lower backbone_learning_rate.",
}
_FOR_OTHER_LOSSES = "Train again with serve=auto, and with held-out logs that are like these."
_FOR_A_LOW_RETURN = "Train for more steps, or with more users."
_FOR_NO_MEASURE = (
    "Evaluate on more sessions. Slates need a clicked and an unclicked item, or else propensities and candidates."
)


def estimate_of(metrics: Metrics, name: str) -> Interval:
    return Interval(metrics[name], metrics[f"{name}_low"], metrics[f"{name}_high"])


def _lead(own: Interval, other: Interval) -> int:
    """1 or -1 if all of one interval lies on that side of the other."""
    return int(own.low > other.high) - int(own.high < other.low)


def judge_logs(metrics: Metrics) -> Verdict:
    """Of a result of `evaluate_on_logs`."""
    signs, reasons, advice = [], [], []
    for metric, label in ORDER_METRICS.items() if not np.isnan(metrics["auc_gain_low"]) else ():
        means = {name: metrics[f"{name}_{metric}"] for name in RIVALS if f"{name}_{metric}" in metrics}
        best, gain = max(means, key=means.__getitem__), estimate_of(metrics, f"{metric}_gain")
        signs.append(gain.sign)
        relation = f"{_RELATIONS[signs[-1]]} {RIVALS[best]} at {means[best]:.3f}: {gain.in_words('+.2g')}"
        if gain.low == gain.high == 0:
            relation = f"the same as for {RIVALS[best]}"
        reasons.append(f"{label} is {metrics[metric]:.3f}, {relation}.")
        if signs[-1] < 0:
            advice.append(_FOR_A_LOSS.get(best.replace("most_clicked", "popularity"), _FOR_OTHER_LOSSES))
    has_returns = not np.isnan(metrics.get("session_return_gain_low", np.nan))
    if has_returns:
        gain, rival = estimate_of(metrics, "session_return_gain"), best_rival(metrics)
        reason = (
            f"The estimated return of a session is {metrics['session_return']:.4g}, {_RELATIONS[gain.sign]} "
            f"{POLICIES[rival]} at {metrics[f'{rival}session_return']:.4g}: {gain.in_words('+.3g')}."
        )
        if gain.sign:
            return judge([gain.sign], [reason, *reasons], [_FOR_OTHER_LOSSES], _FOR_NO_LEAD)
        reasons.append(reason)
    if not np.isnan(metrics.get("long_term_gain_low", np.nan)):
        gain = estimate_of(metrics, "long_term_gain")
        reason = f"Long-term DCG is {_RELATIONS[gain.sign]} the best order by click chance: {gain.in_words('+.2g')}."
        if gain.sign:  # clicks now are what such a ranker gives up
            return judge([gain.sign], [reason, *reasons], [_FOR_OTHER_LOSSES], _FOR_NO_LEAD)
        reasons.append(reason)
    # The reward of one slate says nothing of a ranker that may give it up for a longer session.
    return judge(signs, reasons, advice, _FOR_NO_LEAD) if signs or has_returns else _judge_estimates(metrics, reasons)


def _judge_estimates(metrics: Metrics, reasons: list[str]) -> Verdict:
    for kind in ("", "item_"):
        if f"{kind}dr_reward" in metrics and not has_too_little_data(metrics, kind):
            own, random = (estimate_of(metrics, f"{policy}{kind}dr_reward") for policy in ("", "random_"))
            rival = max(random, estimate_of(metrics, "logged_reward"))
            name, sign = "a random policy" if rival is random else "the logging policy", _lead(own, rival)
            reason = f"The estimated reward is {own.mean:.4f}, {_RELATIONS[sign]} {name} at {rival.mean:.4f}."
            return judge([sign], [reason, *reasons], [_FOR_OTHER_LOSSES], _FOR_NO_LEAD)
    return Verdict(0, ["There is too little data to compare the ranker with.", *reasons], [_FOR_NO_MEASURE])


def judge_returns(returns: Metrics, baselines: Mapping[str, Metrics]) -> Verdict:
    """Of results of `evaluate_policy`."""
    best = max(baselines, key=lambda name: baselines[name]["mean_return"])
    own, rival = (estimate_of(each, "mean_return") for each in (returns, baselines[best]))
    sign = _lead(own, rival)
    reason = f"The mean return is {own.mean:.1f}, {_RELATIONS[sign]} the {best} policy at {rival.mean:.1f}."
    return judge([sign], [reason], [_FOR_A_LOW_RETURN], _FOR_A_LOW_RETURN)
