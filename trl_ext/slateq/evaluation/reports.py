"""A ranker's report and its verdict: on logs, or with an environment's users."""

from collections.abc import Mapping
from dataclasses import asdict

import numpy as np

from trl_ext.evaluation.intervals import Interval
from trl_ext.evaluation.report import Report, Table
from trl_ext.evaluation.verdict import Verdict, judge
from trl_ext.slateq.evaluation.fitted_q import ASSUMPTIONS, best_rival
from trl_ext.slateq.evaluation.measures import ORDER_METRICS
from trl_ext.slateq.evaluation.off_policy import NO_CANDIDATES, has_too_little_data
from trl_ext.slateq.model.baselines import BASELINES
from trl_ext.slateq.model.serving import Serving

Metrics = Mapping[str, float]
_RIVALS = {"random": "a random order"} | BASELINES
_POLICIES = {"logged_": "the logging policy", "random_": "a random policy"}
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
_ORDERS = {"": "served"} | {f"{name}_": words for name, words in _RIVALS.items()}
_ORDERS |= {"choice_": "the choice head alone", "logged_order_": "as logged (helped by position bias)"}
_ESTIMATED = {
    "": "the ranker, by whole slates",
    "item_": "the ranker, by position",
    "random_": "a random policy, by whole slates",
    "random_item_": "a random policy, by position",
}
_UP_TO_DATE = (
    "Each slate was ranked with all that was logged before it. To get these figures in service, keep the ranker up to "
    "date, with Ranker.observe (--history_file)."
)
_TOO_LITTLE = "too little data"


def report_on_logs(metrics: Metrics, serving: Serving, title: str) -> Report:
    """Of a result of `evaluate_on_logs`."""
    estimated = {prefix: words for prefix, words in _ESTIMATED.items() if f"{prefix}snips_reward" in metrics}
    notes = [
        f"There is {_TOO_LITTLE} for the reward of {words} (effective rows: "
        f"{metrics[f'{prefix}snips_effective_rows']:.0f}, clicks: {metrics[f'{prefix}snips_effective_clicks']:.0f})."
        for prefix, words in estimated.items()
        if has_too_little_data(metrics, prefix)
    ]
    shown: list[Table | str] = []
    if metrics["random_ndcg"] < 1:  # else every order is the best one, as in slates of one item
        orders = [
            [words, *(_estimate_of(metrics, prefix + name).in_words(".3f") for name in ORDER_METRICS)]
            for prefix, words in _ORDERS.items()
            if f"{prefix}auc" in metrics
        ]
        shown.append(Table(f"{title}, with 95% intervals", ["order", *ORDER_METRICS.values()], orders))
    if "logged_reward" in metrics:
        rows = [["as logged", _estimate_of(metrics, "logged_reward").in_words(".4f"), None, None]]
        for prefix, words in estimated.items():
            estimates = (_estimate_of(metrics, f"{prefix}{kind}_reward").in_words(".4f") for kind in ("snips", "dr"))
            rows.append([words, *estimates, _TOO_LITTLE if has_too_little_data(metrics, prefix) else None])
        shown.append(Table("Mean reward, with 95% intervals", ["policy", "self-normalised", "doubly robust", ""], rows))
        notes += [] if estimated else [NO_CANDIDATES]
    if "session_return" in metrics:
        rows = [
            [words, _estimate_of(metrics, f"{prefix}session_return").in_words(".4g") or _TOO_LITTLE]
            for prefix, words in ({"": "the ranker"} | _POLICIES).items()
        ]
        shown.append(Table("Estimated return of a session, with 95% intervals", ["policy", "return"], rows))
        notes.append(ASSUMPTIONS)
    shown += [_UP_TO_DATE] * ("recent_auc" in metrics)
    shown += [*notes, f"Served by: {serving.by}", *(f"  {each}" for each in serving.reasons)]
    figures = {"after": metrics, "serving": {"by": serving.by} | asdict(serving), "off_policy_notes": notes}
    return Report.of(judge_logs(metrics), figures, shown)


def report_on_users(metrics: Metrics, baselines: Mapping[str, Metrics], before: Metrics | None, title: str) -> Report:
    """Of results of `evaluate_policy`."""
    fair = {name: each for name, each in baselines.items() if name != "true_quality"}
    policies = dict(baselines) | ({"untrained": before} if before else {}) | {"SlateQ": metrics}
    rows = [
        [name.replace("true_quality", "true quality (cheats)"), _estimate_of(each, "mean_return").in_words(".1f")]
        for name, each in policies.items()
    ]
    table = Table(f"{title}, with 95% intervals", ["policy", "mean return"], rows)
    return Report.of(judge_returns(metrics, fair), {"after": metrics, "baselines": baselines}, [table])


def _estimate_of(metrics: Metrics, name: str) -> Interval:
    return Interval(metrics[name], metrics[f"{name}_low"], metrics[f"{name}_high"])


def _lead(own: Interval, other: Interval) -> int:
    """1 or -1 if all of one interval lies on that side of the other."""
    return int(own.low > other.high) - int(own.high < other.low)


def judge_logs(metrics: Metrics) -> Verdict:
    signs, reasons, advice = [], [], []
    for metric, label in ORDER_METRICS.items() if not np.isnan(metrics["auc_gain_low"]) else ():
        means = {name: metrics[f"{name}_{metric}"] for name in _RIVALS if f"{name}_{metric}" in metrics}
        best, gain = max(means, key=means.__getitem__), _estimate_of(metrics, f"{metric}_gain")
        signs.append(gain.sign)
        relation = f"{_RELATIONS[signs[-1]]} {_RIVALS[best]} at {means[best]:.3f}: {gain.in_words('+.2g')}"
        if gain.low == gain.high == 0:
            relation = f"the same as for {_RIVALS[best]}"
        reasons.append(f"{label} is {metrics[metric]:.3f}, {relation}.")
        if signs[-1] < 0:
            advice.append(_FOR_A_LOSS.get(best.replace("most_clicked", "popularity"), _FOR_OTHER_LOSSES))
    has_returns = not np.isnan(metrics.get("session_return_gain_low", np.nan))
    if has_returns:
        gain, rival = _estimate_of(metrics, "session_return_gain"), best_rival(metrics)
        reason = (
            f"The estimated return of a session is {metrics['session_return']:.4g}, {_RELATIONS[gain.sign]} "
            f"{_POLICIES[rival]} at {metrics[f'{rival}session_return']:.4g}: {gain.in_words('+.3g')}."
        )
        if gain.sign:
            return judge([gain.sign], [reason, *reasons], [_FOR_OTHER_LOSSES], _FOR_NO_LEAD)
        reasons.append(reason)
    if not np.isnan(metrics.get("long_term_gain_low", np.nan)):
        gain = _estimate_of(metrics, "long_term_gain")
        reason = f"Long-term DCG is {_RELATIONS[gain.sign]} the best order by click chance: {gain.in_words('+.2g')}."
        if gain.sign:  # clicks now are what such a ranker gives up
            return judge([gain.sign], [reason, *reasons], [_FOR_OTHER_LOSSES], _FOR_NO_LEAD)
        reasons.append(reason)
    # The reward of one slate says nothing of a ranker that may give it up for a longer session.
    return judge(signs, reasons, advice, _FOR_NO_LEAD) if signs or has_returns else _judge_estimates(metrics, reasons)


def _judge_estimates(metrics: Metrics, reasons: list[str]) -> Verdict:
    for kind in ("", "item_"):
        if f"{kind}dr_reward" in metrics and not has_too_little_data(metrics, kind):
            own, random = (_estimate_of(metrics, f"{policy}{kind}dr_reward") for policy in ("", "random_"))
            rival = max(random, _estimate_of(metrics, "logged_reward"))
            name, sign = "a random policy" if rival is random else "the logging policy", _lead(own, rival)
            reason = f"The estimated reward is {own.mean:.4f}, {_RELATIONS[sign]} {name} at {rival.mean:.4f}."
            return judge([sign], [reason, *reasons], [_FOR_OTHER_LOSSES], _FOR_NO_LEAD)
    return Verdict(0, ["There is too little data to compare the ranker with.", *reasons], [_FOR_NO_MEASURE])


def judge_returns(returns: Metrics, baselines: Mapping[str, Metrics]) -> Verdict:
    best = max(baselines, key=lambda name: baselines[name]["mean_return"])
    own, rival = (_estimate_of(each, "mean_return") for each in (returns, baselines[best]))
    sign = _lead(own, rival)
    reason = f"The mean return is {own.mean:.1f}, {_RELATIONS[sign]} the {best} policy at {rival.mean:.1f}."
    return judge([sign], [reason], [_FOR_A_LOW_RETURN], _FOR_A_LOW_RETURN)
