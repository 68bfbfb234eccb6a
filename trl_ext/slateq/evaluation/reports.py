"""A ranker's report: on logs, or with an environment's users."""

from collections.abc import Mapping
from dataclasses import asdict

from trl_ext.evaluation.report import Report, Table
from trl_ext.slateq.evaluation.comparison import POLICIES, RIVALS, Metrics, estimate_of, judge_logs, judge_returns
from trl_ext.slateq.evaluation.fitted_q import ASSUMPTIONS
from trl_ext.slateq.evaluation.measures import ORDER_METRICS
from trl_ext.slateq.evaluation.off_policy import NO_CANDIDATES, has_too_little_data
from trl_ext.slateq.model.serving import Serving

_ORDERS = {"": "served"} | {f"{name}_": words for name, words in RIVALS.items()}
_ORDERS |= {"choice_": "the choice head alone", "logged_order_": "as logged (helped by position bias)"}
_POLICIES = {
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
    estimated = {prefix: words for prefix, words in _POLICIES.items() if f"{prefix}snips_reward" in metrics}
    notes = [
        f"There is {_TOO_LITTLE} for the reward of {words} (effective rows: "
        f"{metrics[f'{prefix}snips_effective_rows']:.0f}, clicks: {metrics[f'{prefix}snips_effective_clicks']:.0f})."
        for prefix, words in estimated.items()
        if has_too_little_data(metrics, prefix)
    ]
    shown: list[Table | str] = []
    if metrics["random_ndcg"] < 1:  # else every order is the best one, as in slates of one item
        orders = [
            [words, *(estimate_of(metrics, prefix + name).in_words(".3f") for name in ORDER_METRICS)]
            for prefix, words in _ORDERS.items()
            if f"{prefix}auc" in metrics
        ]
        shown.append(Table(f"{title}, with 95% intervals", ["order", *ORDER_METRICS.values()], orders))
    if "logged_reward" in metrics:
        rows = [["as logged", estimate_of(metrics, "logged_reward").in_words(".4f"), None, None]]
        for prefix, words in estimated.items():
            estimates = (estimate_of(metrics, f"{prefix}{kind}_reward").in_words(".4f") for kind in ("snips", "dr"))
            rows.append([words, *estimates, _TOO_LITTLE if has_too_little_data(metrics, prefix) else None])
        shown.append(Table("Mean reward, with 95% intervals", ["policy", "self-normalised", "doubly robust", ""], rows))
        notes += [] if estimated else [NO_CANDIDATES]
    if "session_return" in metrics:
        rows = [
            [words, estimate_of(metrics, f"{prefix}session_return").in_words(".4g") or _TOO_LITTLE]
            for prefix, words in ({"": "the ranker"} | POLICIES).items()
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
        [name.replace("true_quality", "true quality (cheats)"), estimate_of(each, "mean_return").in_words(".1f")]
        for name, each in policies.items()
    ]
    table = Table(f"{title}, with 95% intervals", ["policy", "mean return"], rows)
    return Report.of(judge_returns(metrics, fair), {"after": metrics, "baselines": baselines}, [table])
