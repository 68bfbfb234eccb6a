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
    """The options in which the runs differ, and each metric before and after."""
    are_reported = all(run.report for run in runs)
    configs = [run.report.get("config", {}) if are_reported else _given_options(run) for run in runs]
    absent = "" if are_reported else "default"
    options = {
        name: [_text(config[name]) if name in config else absent for config in configs]
        for name in sorted({name for config in configs for name in config}.difference(_NAMES_OF_THE_RUN))
        if not are_reported or all(name in config for config in configs)  # else two recipes would differ in hundreds
    }
    results = [_results(run) for run in runs]
    names = dict.fromkeys(name for _, after in results for name in after)
    ordered = [name for name in (*_HEADLINES, *names) if name in names]
    is_known = are_reported or all(run.record for run in runs)
    return {
        "names": [run.name for run in runs],
        "kept": [run.report.get("best_step") if run.report.get("kept") else None for run in runs],
        "options": {name: texts for name, texts in options.items() if is_known and len(set(texts)) > 1},
        "metrics": {name: [(before.get(name), after.get(name)) for before, after in results] for name in ordered},
    }


def _summary(run: Run) -> dict[str, Any]:
    try:
        before, after = _results(run)
        row = {"name": run.name, "state": run.state, "step": run.progress.step, "verdict": run.report.get("verdict")}
    except (ValueError, LookupError, TypeError, AttributeError, OSError) as error:  # one folder must not hide the rest
        return {"name": run.name, "state": "unreadable", "step": None, "problem": str(error)}
    metric = next((name for name in _HEADLINES if name in after), "")
    return row | {"metric": metric, "before": before.get(metric), "after": after.get(metric)}


def _results(run: Run) -> tuple[dict[str, Any], dict[str, Any]]:
    """The report's metrics; until there is one, those of the first and the latest evaluation."""
    if run.report:
        return run.report.get("before") or {}, run.report.get("after") or {}
    by_step: dict[int, dict[str, Any]] = {}
    for line in run.logs:
        for name, value in line["metrics"].items():
            if name.startswith("eval_") and name != "eval_runtime":
                by_step.setdefault(line["step"], {})[name.removeprefix("eval_")] = value
    before = by_step.pop(0, {})
    return before, by_step[max(by_step)] if by_step else {}


def _given_options(run: Run) -> dict[str, Any]:
    return {"recipe": run.record["recipe"], **yaml.safe_load(run.record["config"])} if run.record else {}


def _text(value: Any) -> str:
    return value if isinstance(value, str) else "not set" if value is None else json.dumps(value, ensure_ascii=False)
