"""A study's learning curves as one picture."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from protocol import Result


def plot(
    results: dict[tuple[str, str], list[Result]],
    path: Path,
    label: str = "held-out reward",
    source: str = "curve",
    metric: str = "reward",
    along: str = "completions",
) -> None:
    """A panel for each task, with each arm's mean over the seeds, and their range shaded."""
    tasks = list(dict.fromkeys(task for task, _ in results))
    figure = Figure(figsize=(max(min(5 * len(tasks), 14), 7), 3.8), layout="constrained")
    panels = dict(zip(tasks, figure.subplots(1, len(tasks), squeeze=False)[0], strict=True))
    for (task, arm), seeds in results.items():
        shortest = min(len(seed[source]) for seed in seeds)
        spent, values = (
            np.array([[point[name] for point in seed[source][:shortest]] for seed in seeds]) for name in (along, metric)
        )
        panels[task].plot(spent.mean(0), values.mean(0), label=arm)
        panels[task].fill_between(spent.mean(0), values.min(0), values.max(0), alpha=0.18)
        panels[task].set(title=task, xlabel=f"{along} trained on" if along == "completions" else along)
    first = panels[tasks[0]]
    first.set_ylabel(label)
    figure.legend(*first.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=100)
