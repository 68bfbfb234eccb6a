"""Runs as rows: a list of them all, and a few side by side."""

import json
from collections.abc import Sequence
from typing import Any

import yaml

from trl_ext.webui.monitor.run import Run

_HEADLINES = ("success_rate", "mean_return", "ndcg", "rouge1", "reward", "auc", "accuracy")
_NAMES_OF_THE_RUN = ("output_dir", "run_name", "logging_dir", "resume_from_checkpoint", "overwrite_output_dir")


def overview(runs: Sequence[Run]) -> list[dict[str, Any]]:
    return [_summary(run) for run in runs]


def comparison(runs: Sequence[Run]) -> dict[str, Any]:
    """The options in which the runs differ, and each metric at the start, as kept and at the end."""
    are_reported = all(run.report for run in runs)
    configs = [run.report.get("config", {}) if are_reported else _given_options(run) for run in runs]
    absent = "" if are_reported else "default"
    options = {
        name: [_text(config[name]) if name in config else absent for config in configs]
        for name in sorted({name for config in configs for name in config}.difference(_NAMES_OF_THE_RUN))
        if not are_reported or all(name in config for config in configs)  # else two recipes would differ in hundreds
    }
    stages = [_stages(run) or {"": {}} for run in runs]
    names = dict.fromkeys(name for each in stages for metrics in each.values() for name in metrics)
    ordered = [name for name in (*_HEADLINES, *names) if name in names]
    is_known = are_reported or all(run.record for run in runs)
    return {
        "names": [run.name for run in runs],
        "stages": [list(each) for each in stages],
        "options": {name: texts for name, texts in options.items() if is_known and len(set(texts)) > 1},
        "metrics": {name: [metrics.get(name) for each in stages for metrics in each.values()] for name in ordered},
    }


def _summary(run: Run) -> dict[str, Any]:
    try:
        stages = _stages(run)
        row = {"name": run.name, "state": run.state, "step": run.progress.step, "verdict": run.report.get("verdict")}
    except (ValueError, LookupError, TypeError, AttributeError, OSError) as error:  # one folder must not hide the rest
        return {"name": run.name, "state": "unreadable", "step": None, "problem": str(error)}
    metric = next((name for name in _HEADLINES if any(name in each for each in stages.values())), "")
    return row | {"metric": metric, "values": {label: each[metric] for label, each in stages.items() if metric in each}}


def _stages(run: Run) -> dict[str, dict[str, Any]]:
    """The report's metrics under the names of their steps; until there is one, the first and the latest evaluation."""
    if report := run.report:
        if (steps := report.get("steps")) is None:
            return {"evaluated": report.get("after") or {}}
        kept, stages = run.kept_step, {"start, step 0": report.get("before")}
        stages = stages | {f"kept, step {kept}": report.get("after")} if kept else {"start, kept": report.get("after")}
        stages[f"last, step {steps}"] = (report.get("last") or {}).get("after")
        return {label: metrics for label, metrics in stages.items() if metrics}
    by_step: dict[int, dict[str, Any]] = {}
    for line in run.logs:
        for name, value in line["metrics"].items():
            if name.startswith("eval_") and name != "eval_runtime":
                by_step.setdefault(line["step"], {})[name.removeprefix("eval_")] = value
    return {f"step {step}": metrics for step, metrics in by_step.items() if step in (0, max(by_step))}


def _given_options(run: Run) -> dict[str, Any]:
    return {"recipe": run.record["recipe"], **yaml.safe_load(run.record["config"])} if run.record else {}


def _text(value: Any) -> str:
    return value if isinstance(value, str) else "not set" if value is None else json.dumps(value, ensure_ascii=False)
