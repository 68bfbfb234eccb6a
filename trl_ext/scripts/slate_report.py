"""What the slate recipe and `trl-ext evaluate` say of a ranker on logs."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from trl_ext.scripts.report import print_table
from trl_ext.slateq.evaluation.measures import ORDER_METRICS
from trl_ext.slateq.evaluation.off_policy import NO_CANDIDATES, has_too_little_data
from trl_ext.slateq.evaluation.verdict import RIVALS, Metrics, judge_logs
from trl_ext.slateq.model.ranker import Ranker

_ORDERS = {"": "served"} | {f"{name}_": words for name, words in RIVALS.items()}
_ORDERS |= {"choice_": "the choice head alone", "logged_order_": "as logged (helped by position bias)"}
_POLICIES = {
    "": "the ranker, by whole slates",
    "item_": "the ranker, by position",
    "random_": "a random policy, by whole slates",
    "random_item_": "a random policy, by position",
}
_TOO_LITTLE = "too little data"


def conclusions(ranker: Ranker, metrics: Metrics) -> dict[str, Any]:
    """The entries of `report.json` beside the metrics."""
    notes = [
        f"There is {_TOO_LITTLE} for the reward of {words} (effective rows: "
        f"{metrics[f'{prefix}snips_effective_rows']:.0f}, clicks: {metrics[f'{prefix}snips_effective_clicks']:.0f})."
        for prefix, words in _estimated(metrics).items()
        if has_too_little_data(metrics, prefix)
    ]
    if "logged_reward" in metrics and not _estimated(metrics):
        notes.append(NO_CANDIDATES)
    serving = {"by": ranker.serving.by} | asdict(ranker.serving)
    return judge_logs(metrics).for_report() | {"serving": serving, "off_policy_notes": notes}


def _estimated(metrics: Metrics) -> dict[str, str]:
    return {prefix: words for prefix, words in _POLICIES.items() if f"{prefix}snips_reward" in metrics}


def with_interval(metrics: Metrics, name: str, digits: int) -> str | None:
    mean, low, high = (metrics[name + end] for end in ("", "_low", "_high"))
    interval = "" if np.isnan(low) else f" ({low:.{digits}f} to {high:.{digits}f})"
    return None if np.isnan(mean) else f"{mean:.{digits}f}{interval}"


def print_logs(report: Mapping[str, Any]) -> None:
    metrics = report["after"]
    if metrics["random_ndcg"] < 1:  # else every order is the best one, as in slates of one item
        rows = [
            [words, *(with_interval(metrics, prefix + name, 3) for name in ORDER_METRICS)]
            for prefix, words in _ORDERS.items()
            if f"{prefix}auc" in metrics
        ]
        print_table("Held-out logs, with 95% intervals", ["order", *ORDER_METRICS.values()], rows)
    if "logged_reward" in metrics:
        rows = [["as logged", with_interval(metrics, "logged_reward", 4), None, None]]
        for prefix, words in _estimated(metrics).items():
            estimates = (with_interval(metrics, f"{prefix}{kind}_reward", 4) for kind in ("snips", "dr"))
            rows.append([words, *estimates, _TOO_LITTLE if has_too_little_data(metrics, prefix) else None])
        print_table("Mean reward, with 95% intervals", ["policy", "self-normalised", "doubly robust", ""], rows)
    serving = report["serving"]
    lines = [*report["off_policy_notes"], f"Served by: {serving['by']}", *(f"  {each}" for each in serving["reasons"])]
    print("\n".join(lines), flush=True)
