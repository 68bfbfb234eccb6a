"""Runs' folders and processes, without any training."""

import json
import sys

from trl_ext.webui.monitor.processes import spawn
from trl_ext.webui.monitor.run import Run


def write_lines(path, records, ending=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record | {"format_version": 1}) + "\n" for record in records) + ending)


def logged(folder, values, name="reward", ending=""):
    lines = [{"step": step, "metrics": {name: value}} for step, value in enumerate(values)]
    write_lines(folder / "metrics.jsonl", lines, ending)
    return Run(folder)


def spawned(library, folder, code):
    run = Run(folder)
    run.control.mkdir(parents=True, exist_ok=True)
    name = library.add(run)
    spawn(run, [sys.executable, "-S", "-c", code, str(folder)], "ppo", "seed: 1")
    return name
