"""The MultiWOZ config on three seeds, and twice without imitation: a table, and a plot of success against steps.

A run whose report exists is not repeated.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

from matplotlib.figure import Figure

from trl_ext.scripts.report import print_table
from trl_ext.scripts.run_files import METRICS_FILE, METRICS_VERSION, read_lines
from trl_ext.training.report_file import REPORT_FILE, read_report

RECIPES = Path(__file__).parent.parent / "recipes"
RUNS = {
    **{f"seed-{seed}": (f"from imitation, seed {seed}", ["--seed", str(seed)]) for seed in range(3)},
    "scratch": ("from scratch", ["--seed", "0", "--skip_imitation"]),
    "scratch-free": ("from scratch, waste_cost 0", ["--seed", "0", "--skip_imitation", "--waste_cost", "0"]),
}
TIMES_FILE = "minutes.json"


def train(folder: Path, flags: list[str]) -> None:
    def clocks() -> tuple[float, float]:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.monotonic(), usage.ru_utime + usage.ru_stime

    command = [sys.executable, RECIPES / "dialogue_ppo.py", "--config", RECIPES / "configs/dialogue_multiwoz.yaml"]
    start = clocks()
    subprocess.run([*map(str, command), "--output_dir", str(folder), "--overwrite_output_dir", *flags], check=True)
    (folder / TIMES_FILE).write_text(json.dumps([(now - then) / 60 for now, then in zip(clocks(), start, strict=True)]))


def row(folder: Path) -> list[object]:
    report = read_report(folder / REPORT_FILE)
    before, after = (report[stage]["success_rate"] for stage in ("before", "after"))
    interval = "{:.3f} to {:.3f}".format(*report["success_interval"]["after"])
    precisions = (report[stage]["inform_precision"] for stage in ("before", "after"))
    times = folder / TIMES_FILE  # a run that was started by hand has none
    minutes = [f"{each:.1f}" for each in json.loads(times.read_text())] if times.exists() else []
    removed = (after - before) / (1 - before) if before < 1 else None
    return [folder.name, before, after, interval, removed, *precisions, *minutes]


def plot(folders: list[Path], path: Path) -> None:
    figure = Figure(figsize=(9, 3.7), layout="constrained")
    titles = {"env/success_rate": "rollouts, sampled", "eval_success_rate": "held-out goals, greedy"}
    for axes, (metric, title) in zip(figure.subplots(1, 2, sharey=True), titles.items(), strict=True):
        for folder in folders:
            lines = [line for line in read_lines(folder / METRICS_FILE, METRICS_VERSION) if metric in line["metrics"]]
            label, _ = RUNS[folder.name]
            axes.plot([line["step"] for line in lines], [line["metrics"][metric] for line in lines], label=label)
        axes.set(title=title, xlabel="PPO step", ylabel="success", ylim=(-0.03, 1.03))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.legend(*axes.get_legend_handles_labels(), frameon=False, loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/multiwoz"))
    options = parser.parse_args()
    folders = [options.output_dir / name for name in RUNS]
    for folder in folders:
        if not (folder / REPORT_FILE).exists():
            train(folder, ["--data_dir", options.data_dir, *RUNS[folder.name][1]])
    header = ["run", "success before", "after", "95% interval", "failures removed", "precision before", "after"]
    print_table("Test goals", [*header, "minutes", "CPU minutes"], [row(folder) for folder in folders])
    plot(folders, options.output_dir / "success.png")
