"""Runs as rows: a list of them all, and a few side by side."""

import json
from collections.abc import Sequence
from typing import Any

import yaml

from trl_ext.webui.monitor.run import Run
from trl_ext.webui.monitor.stages import Stage, judged_stages, stages_of

_HEADLINES = ("success_rate", "mean_return", "ndcg", "rouge1", "reward", "auc", "accuracy")
_NAMES_OF_THE_RUN = ("output_dir", "run_name", "logging_dir", "resume_from_checkpoint", "overwrite_output_dir")


def overview(runs: Sequence[Run]) -> list[dict[str, Any]]:
    return [_summary(run) for run in runs]


def headlines(run: Run) -> dict[str, Any]:
    """Each stage with the few metrics that say most."""
    stages = judged_stages(run)
    names = [name for name in (*_HEADLINES, "faithfulness", "invented") if any(name in each.metrics for each in stages)]
    return {"stages": stages, "headlines": names}


def comparison(runs: Sequence[Run]) -> dict[str, Any]:
    """The options in which the runs differ, and each metric at each stage."""
    are_reported = all(run.report for run in runs)
    configs = [run.report.get("config", {}) if are_reported else _given_options(run) for run in runs]
    absent = "" if are_reported else "default"
    options = {
        name: [_text(config[name]) if name in config else absent for config in configs]
        for name in sorted({name for config in configs for name in config}.difference(_NAMES_OF_THE_RUN))
        if not are_reported or all(name in config for config in configs)  # else two recipes would differ in hundreds
    }
    stages = [stages_of(run) or [Stage("", "", {})] for run in runs]
    names = dict.fromkeys(name for each in stages for stage in each for name in stage.metrics)
    ordered = [name for name in (*_HEADLINES, *names) if name in names]
    is_known = are_reported or all(run.record for run in runs)
    return {
        "names": [run.name for run in runs],
        "stages": stages,
        "options": {name: texts for name, texts in options.items() if is_known and len(set(texts)) > 1},
        "metrics": {name: [stage.metrics.get(name) for each in stages for stage in each] for name in ordered},
    }


def _summary(run: Run) -> dict[str, Any]:
    try:
        stages = stages_of(run)
        row = {"name": run.name, "state": run.state, "step": run.progress.step, "verdict": run.report.get("verdict")}
    except (ValueError, LookupError, TypeError, AttributeError, OSError) as error:  # one folder must not hide the rest
        return {"name": run.name, "state": "unreadable", "step": None, "problem": str(error)}
    metric = next((name for name in _HEADLINES if any(name in each.metrics for each in stages)), "")
    values = {stage.label: stage.metrics[metric] for stage in stages if metric in stage.metrics}
    return row | {"metric": metric, "values": values}


def _given_options(run: Run) -> dict[str, Any]:
    return {"recipe": run.record["recipe"], **yaml.safe_load(run.record["config"])} if run.record else {}


def _text(value: Any) -> str:
    return value if isinstance(value, str) else "not set" if value is None else json.dumps(value, ensure_ascii=False)
