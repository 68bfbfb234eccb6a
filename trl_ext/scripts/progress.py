"""A run's progress: a bar with the few numbers worth watching, `metrics.jsonl`, and a channel to the web UI."""

import json
import math
import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import ProgressCallback, Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from trl_ext.data.stored import write_json
from trl_ext.scripts.run_files import (
    CONTROL_VARIABLE,
    METRICS_FILE,
    METRICS_VERSION,
    PROGRESS_FILE,
    PROGRESS_VERSION,
    STOP_FILE,
    read_lines,
)

_SECONDS_BETWEEN_REPORTS = 0.5
REHEARSAL_VARIABLE = "TRL_EXT_REHEARSAL"


class TrainerIsBuilt(Exception):
    """Ends a recipe that the web form runs only to see whether its options are accepted."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer


class _Progress(ProgressCallback):
    def __init__(self, metrics: Sequence[str]) -> None:
        super().__init__()
        self._metrics = metrics

    def on_log(self, args: TrainingArguments, state: TrainerState, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        shown = {name: f"{logs[name]:.4g}" for name in self._metrics if logs.get(name) is not None}
        if self.training_bar is None or not shown:
            return
        if "loss" in logs:
            self.training_bar.set_postfix(shown, refresh=False)
        else:
            self.training_bar.write(f"step {state.global_step}: " + ", ".join(map(" ".join, shown.items())))


class _MetricsFile(TrainerCallback):
    """Appends each log's finite numbers. It drops the lines of steps that this run is about to take again."""

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        path = Path(args.output_dir) / METRICS_FILE
        if state.is_world_process_zero and path.exists():
            earlier = read_lines(path, METRICS_VERSION) if state.global_step else []
            kept = [json.dumps(line) + "\n" for line in earlier if line["step"] <= state.global_step]
            path.write_text("".join(kept), encoding="utf-8")

    def on_log(self, args: TrainingArguments, state: TrainerState, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if state.is_world_process_zero:
            numbers = {name: value for name, value in logs.items() if isinstance(value, int | float)}
            finite = {name: value for name, value in numbers.items() if math.isfinite(value)}
            line = {"format_version": METRICS_VERSION, "step": state.global_step, "metrics": finite}
            with (Path(args.output_dir) / METRICS_FILE).open("a", encoding="utf-8") as file:
                file.write(json.dumps(line) + "\n")


class _Supervised(TrainerCallback):
    """Reports the step to the web UI, and stops when it asks.

    It asks through a file: `accelerate launch` does not pass signals on in time, and Windows cannot send them.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._next_report = folder, -math.inf

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        self._first_step, self._start = state.global_step, time.monotonic()
        self._report(state)

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        if state.is_world_process_zero and (self._folder / STOP_FILE).exists():
            signal.raise_signal(signal.SIGTERM)  # the trainer's handler saves at the end of this step

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if control.should_save or control.should_training_stop or time.monotonic() > self._next_report:
            self._report(state)

    def _report(self, state: TrainerState) -> None:
        now, steps = time.monotonic(), state.global_step - self._first_step
        self._next_report = now + _SECONDS_BETWEEN_REPORTS
        left = (now - self._start) / steps * (state.max_steps - state.global_step) if steps else None
        if state.is_world_process_zero:
            with suppress(OSError):  # Windows cannot replace a file that the page is reading; the next report will do
                progress = {"step": state.global_step, "max_steps": state.max_steps, "seconds_left": left}
                write_json(self._folder / PROGRESS_FILE, progress, PROGRESS_VERSION)


def show_progress(trainer: Trainer, metrics: Sequence[str]) -> None:
    """Training metrics appear beside the bar, and evaluation metrics above it."""
    if os.environ.get(REHEARSAL_VARIABLE):
        raise TrainerIsBuilt(trainer)
    has_bar = trainer.pop_callback(ProgressCallback)
    in_stage = getattr(trainer, "stage_callbacks", []).append
    for add, shown in ((trainer.add_callback, metrics), (in_stage, ["loss"])):
        if has_bar:
            add(_Progress(shown))
        add(_MetricsFile())
        if folder := os.environ.get(CONTROL_VARIABLE):
            add(_Supervised(Path(folder)))
