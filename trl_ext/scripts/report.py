"""What a finished run leaves behind: `report.json`, a picture of its curves, and a table on the terminal."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

import trl_ext
from trl_ext.evaluation.report_file import store_report
from trl_ext.options.run import RunOptions
from trl_ext.options.secrets import without_secrets
from trl_ext.publishing.cleaning import local_names

_PACKAGES = ("trl", "transformers", "accelerate", "peft", "datasets", "torch")


def versions() -> dict[str, str]:
    return {"trl_ext": trl_ext.__version__} | {package: version(package) for package in _PACKAGES}


def write_report(args: RunOptions, other_options: Sequence[Any], results: dict[str, Any]) -> None:
    """Write `results` ("before", "after", ...) with all that is needed to repeat the run."""
    config = {name: value for options in other_options for name, value in asdict(options).items()}
    facts = {"world_size": args.world_size, "seed": args.seed, "versions": versions()}
    config = without_secrets(config) | args.stored_options()
    store_report(Path(args.output_dir), results | facts | {"config": config, "local_names": local_names(config)})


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


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Floats get four decimals and None is blank. Text is never read as markup."""

    def cell(value: object) -> Text:
        return Text("" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value))

    table = Table(title=Text(title))
    for index, name in enumerate(header):
        table.add_column(Text(name), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(cell, row))
    console = Console()
    if not console.is_terminal:
        console.width = 140  # a log file has no edge to wrap at
    console.print(table)
