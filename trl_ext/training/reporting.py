"""What goes with a report: the run's settings, a picture of its curves, and its summary in W&B."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import wandb

from trl_ext.evaluation.report import Report, versions
from trl_ext.options.run import RunOptions
from trl_ext.options.secrets import without_secrets
from trl_ext.publishing.cleaning import local_names
from trl_ext.training.tracking import log_table

_MOST_ROWS = 500


def with_provenance(results: dict[str, Any], args: RunOptions) -> dict[str, Any]:
    """With all that is needed to repeat the run."""
    config = without_secrets(args.of_the_recipe) | args.stored_options()
    facts = {"world_size": args.world_size, "seed": args.seed, "versions": versions()}
    return results | facts | {"config": config, "chosen": sorted(args.chosen), "local_names": local_names(config)}


def plot_curves(log_history: Sequence[Mapping[str, Any]], metrics: Sequence[str], path: Path) -> None:
    """One panel for each of `metrics` that was logged."""
    curves = {name: [(log["step"], log[name]) for log in log_history if log.get(name) is not None] for name in metrics}
    curves = {name: points for name, points in curves.items() if points}
    columns = min(max(len(curves), 1), 3)
    rows = max(-(-len(curves) // columns), 1)
    from matplotlib.figure import Figure  # here, so that commands start sooner

    figure = Figure(figsize=(4 * columns, 2.6 * rows), layout="constrained")
    for index, (name, points) in enumerate(curves.items(), start=1):
        axes = figure.add_subplot(rows, columns, index, title=name, xlabel="step")
        axes.plot(*zip(*points, strict=True), marker="o" if len(points) < 12 else None, linewidth=1.4)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.savefig(path, dpi=110)


def log_outcome(args: RunOptions, report: Report) -> None:
    if "wandb" in args.report_to and wandb.run is not None:
        outcome = report.to_dict()
        wandb.run.summary.update(
            {name: outcome[name] for name in ("verdict", "reasons", "advice", "kept", "best_step")}
        )
        wandb.run.summary.update({f"kept/{name}": value for name, value in report.after.items()})
        log_table(args, "before_and_after", report.outputs[:_MOST_ROWS])
