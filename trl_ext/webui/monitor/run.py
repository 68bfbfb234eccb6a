"""One run, read from its folder. The server keeps nothing of it, so a run outlives the page and the server."""

import socket
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import psutil

from trl_ext.data.stored import read_json
from trl_ext.scripts import run_files
from trl_ext.webui.monitor.logs import last_error, read_tail

State = Literal["starting", "running", "stopping", "stopped", "failed", "finished", "unfinished"]
"""A run that the page did not start, and that has no report, is unfinished: it may be going on, or not."""

RECORD_VERSION = 1
_REPORT_VERSION = _MANIFEST_VERSION = 1
_LAST_READ: dict[Path, tuple[object, Any]] = {}


@dataclass(frozen=True)
class Progress:
    step: int = 0
    max_steps: int | None = None
    seconds_left: float | None = None


class Run:
    """A snapshot: each thing is read once. Make another to see what has changed."""

    def __init__(self, folder: Path, name: str | None = None) -> None:
        self.folder, self.name = folder, name or folder.name
        self.control = folder / "_webui"  # Trainer uploads nothing that starts with an underscore
        self.config_file, self.log_file = self.control / "config.yaml", self.control / "log.txt"
        self.record_file, self.stop_file = self.control / "launch.json", self.control / run_files.STOP_FILE
        self.progress_file = self.control / run_files.PROGRESS_FILE
        self.report_file, self.metrics_file = folder / "report.json", folder / run_files.METRICS_FILE

    @cached_property
    def began(self) -> int | None:
        """A time to sort by. None if the folder holds no run."""
        files = (self.record_file, self.report_file, self.metrics_file, self.supervised.metrics_file)
        return next(filter(None, map(changed_at, files)), None)

    @cached_property
    def supervised(self) -> "Run":
        """The stage before PPO, which is a run of its own. Its folder may not exist."""
        return Run(self.folder / "supervised")

    @property
    def is_in_supervised_stage(self) -> bool:
        """Its model is saved, with this file, only when it ends."""
        return self.supervised.folder.is_dir() and not (self.supervised.folder / "training_config.json").exists()

    @cached_property
    def record(self) -> dict[str, Any]:
        """How the page last started it. Empty if it never did."""
        return stored(self.record_file, read_json, RECORD_VERSION) or {}

    @cached_property
    def process(self) -> psutil.Process | None:
        """Its launcher, while that lives. The command tells it from a later process with the same id."""
        if self.record.get("host") != socket.gethostname():
            return None
        try:
            process = psutil.Process(self.record["pid"])
            return process if process.cmdline()[-1:] == self.record["command"][-1:] else None
        except psutil.Error:
            return None

    @property
    def is_live(self) -> bool:
        return self.process is not None

    @cached_property
    def state(self) -> State:
        if self.is_live:
            return "stopping" if self.stop_file.exists() else "running" if self.progress_file.exists() else "starting"
        if self.report:
            return "finished"
        if self.stop_file.exists():
            return "stopped"
        return "failed" if self.record.get("host") == socket.gethostname() else "unfinished"

    @cached_property
    def report(self) -> dict[str, Any]:
        """Empty until this launch has written one."""
        if changed_at(self.report_file) == self.record.get("earlier_report"):
            return {}
        return stored(self.report_file, read_json, _REPORT_VERSION) or {}

    @property
    def kept_step(self) -> int | None:
        """That of the model in the folder, once there is a report."""
        step = self.report.get("best_step")
        return self.report.get("steps") if step is None else step

    @cached_property
    def logs(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`."""
        return stored(self.metrics_file, run_files.read_lines, run_files.METRICS_VERSION) or []

    @cached_property
    def progress(self) -> Progress:
        if not self.is_live and (steps := self.report.get("steps")):
            return Progress(steps, steps)
        if told := stored(self.progress_file, read_json, run_files.PROGRESS_VERSION):
            return Progress(told["step"], told["max_steps"], told["seconds_left"])
        logs = self.logs or self.supervised.logs
        return Progress(logs[-1]["step"] if logs else 0)

    @cached_property
    def checkpoint(self) -> str | None:
        """The name of the last one whose save came to an end."""
        numbered = {
            path.parent.name.partition("-")[2]: path for path in self.folder.glob("checkpoint-*/checkpoint.json")
        }
        for step in sorted(filter(str.isdecimal, numbered), key=int, reverse=True):
            if (stored(numbered[step], read_json, _MANIFEST_VERSION) or {}).get("files"):
                return numbered[step].parent.name
        of_the_stage = self.supervised.checkpoint if self.supervised.folder.is_dir() else None
        return of_the_stage and f"{self.supervised.folder.name}/{of_the_stage}"

    @property
    def log(self) -> str:
        return read_tail(self.log_file)

    @property
    def error(self) -> str:
        found = last_error(read_tail(self.log_file, self.record.get("log_start", 0)))
        return found or "It ended without a message. The system may have killed it, perhaps for lack of memory."


def changed_at(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None


def stored(path: Path, read: Callable[[Path, int], Any], version: int) -> Any:
    """None if there is no such file. The page asks every second or two, so only a changed file is read again."""
    try:
        status = path.stat()
    except OSError:
        return None
    stamp, known = (status.st_mtime_ns, status.st_size, status.st_ino), _LAST_READ.get(path)
    if known is None or known[0] != stamp:
        known = _LAST_READ[path] = stamp, read(path, version)
    return known[1]
