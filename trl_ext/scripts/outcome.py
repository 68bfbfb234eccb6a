"""Telling what a run came to: its verdict and its changed outputs, on the terminal and in W&B."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import wandb
from transformers import TrainingArguments

from trl_ext.evaluation.verdict import main_metric
from trl_ext.scripts.run_files import read_lines
from trl_ext.training.evaluator import PREDICTIONS_VERSION
from trl_ext.training.tracking import log_table

_MOST_ROWS = 500


def changed_outputs(output_dir: Path, step: int) -> list[dict[str, Any]]:
    """Each validation row's output before training and at `step`, the largest loss first."""
    paths = [output_dir / "predictions" / f"eval-step-{each}.jsonl" for each in (0, step)]
    if not all(path.exists() for path in paths):  # those of step 0 stay behind when a run is resumed elsewhere
        return []
    before, after = (read_lines(path, PREDICTIONS_VERSION) for path in paths)
    rows = []
    for old, new in zip(before, after, strict=False):
        scores = [each["scores"].get(main_metric(new["scores"])) for each in (old, new)]
        if None not in scores:
            texts = {"before": old["prediction"], "after": new["prediction"], "reference": "\n".join(new["references"])}
            numbers = {"score_before": scores[0], "score_after": scores[1]}
            rows.append({"row": new["row"], "change": scores[1] - scores[0]} | texts | numbers)
    return sorted(rows, key=lambda row: row["change"])


def log_outcome(args: TrainingArguments, report: Mapping[str, Any]) -> None:
    if "wandb" in args.report_to and wandb.run is not None:
        wandb.run.summary.update({name: report[name] for name in ("verdict", "reasons", "advice", "kept")})
        if "gain" in report:
            log_table(args, "before_and_after", changed_outputs(Path(args.output_dir), report["steps"])[:_MOST_ROWS])


def verdict_lines(report: Mapping[str, Any]) -> list[str]:
    lines = [f"Verdict: {report['verdict']}", *(f"  {reason}" for reason in report["reasons"])]
    return lines + [f"  Try: {advice}" for advice in report["advice"]]


def print_outcome(report: Mapping[str, Any], output_dir: str) -> None:
    lines = verdict_lines(report)
    lines.append(f"{output_dir} holds {report['kept']}.")
    if report.get("last"):
        lines[-1] += f" The verdict is of the last one, in {Path(output_dir, report['last']['folder'])}."
    print("\n".join(lines), flush=True)
