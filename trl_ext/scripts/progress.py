"""A progress bar with the few numbers worth watching, in place of Trainer's printed dictionaries."""

from collections.abc import Sequence
from typing import Any

from transformers import ProgressCallback, Trainer, TrainerControl, TrainerState, TrainingArguments


class _Progress(ProgressCallback):
    def __init__(self, metrics: Sequence[str]) -> None:
        super().__init__()
        self._metrics = metrics

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **_: Any
    ) -> None:
        shown = {name: f"{logs[name]:.4g}" for name in self._metrics if logs.get(name) is not None}
        if self.training_bar is None or not shown:
            return
        if "loss" in logs:
            self.training_bar.set_postfix(shown, refresh=False)
        else:
            self.training_bar.write(f"step {state.global_step}: " + ", ".join(map(" ".join, shown.items())))


def show_progress(trainer: Trainer, metrics: Sequence[str]) -> None:
    """Training metrics appear beside the bar, and evaluation metrics above it."""
    if trainer.pop_callback(ProgressCallback):
        trainer.add_callback(_Progress(metrics))
