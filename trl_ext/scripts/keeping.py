"""Choosing the model that a recipe hands back: the best that it evaluated, with its start among the candidates."""

import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from trl_ext.evaluation.verdict import SIGNS, main_metric
from trl_ext.options.fields import overridden
from trl_ext.ppo.trainer import PPOTrainer
from trl_ext.runs.checkpoints import MODEL_FOLDER, find_flaw, list_models, resolve_resume
from trl_ext.runs.restoring import has_weights
from trl_ext.sft.trainer import WarmStartTrainer


class KeepBest(TrainerCallback):
    """Saves the weights of each evaluation that is the best so far. One whose verdict is "worse" is no candidate.

    All that it knows is in the log and on the disk, so a resumed run chooses as the whole one would.
    """

    def __init__(self, trainer: PPOTrainer | WarmStartTrainer) -> None:
        self._trainer, self._folder = trainer, Path(trainer.args.output_dir)
        self._checkpoint = resolve_resume(trainer.args.resume_from_checkpoint, self._folder)

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        if self._checkpoint is None:
            return
        self._delete(lambda step: step > state.global_step)  # these may be half written
        for step, folder in list_models(self._checkpoint.parent).items() if args.should_save else ():
            if step <= state.global_step and not (self._folder / folder.name).exists():  # resumed into another folder
                shutil.copytree(folder, self._folder / folder.name)
        self._save_if_best()

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, metrics: dict[str, float], **_: Any
    ) -> None:
        if "eval_runtime" in metrics and self._trainer.is_in_train:
            self._save_if_best()
            if args.save_strategy == "no":
                self.on_save(args, state)

    def on_save(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        """Not before: a run that goes on from the previous checkpoint needs the best of that time."""
        best = self._best_step()
        self._delete(lambda step: step not in (0, best))

    def take_best(self) -> Path | None:
        """Once the last step is evaluated, load and evaluate the best. Gives where the last is, if it differs."""
        trainer, best, steps = self._trainer, self._best_step(), self._trainer.state.global_step
        source = self._saved(best)
        if source is None or best == steps:
            self._delete(lambda _: True)
            return None
        last = self._saved(steps) or self._save()
        trainer.take_weights(source, best)
        with overridden(trainer, report_evaluation=lambda _: None):  # or the curves would end in a false recovery
            trainer.evaluate()
        self._delete(lambda step: step not in (0, best, steps))
        return last

    def _save_if_best(self) -> None:
        state = self._trainer.state
        if self._best_step() == state.global_step < state.max_steps:
            self._save()

    def _save(self) -> Path:
        folder = self._folder / f"{MODEL_FOLDER}{self._trainer.state.global_step}"
        self._trainer.save_without_push(folder)
        return folder

    def _delete(self, is_spare: Callable[[int], bool]) -> None:
        self._trainer.accelerator.wait_for_everyone()
        for step, folder in list_models(self._folder).items() if self._trainer.args.should_save else ():
            if is_spare(step):
                shutil.rmtree(folder)

    def _best_step(self) -> int:
        """Of equals, the latest."""
        args, state = self._trainer.args, self._trainer.state
        logs = {log["step"]: log for log in state.log_history if "eval_runtime" in log}
        names = {name.removeprefix("eval_") for log in logs.values() for name in log}
        metric = "eval_" + (args.metric_for_best_model or main_metric(names)).removeprefix("eval_")
        first = self._trainer.evaluator.first_comparable_step(metric)
        self._trainer.accelerator.wait_for_everyone()  # every rank must find the same folders
        candidates = [
            (-log[metric] if args.greater_is_better is False else log[metric], step)
            for step, log in logs.items()
            if step >= first
            and not math.isnan(log.get(metric, math.nan))
            and log.get("eval_verdict") != SIGNS["worse"]
            and (step == state.global_step or self._saved(step))
        ]
        self._trainer.accelerator.wait_for_everyone()
        return int(max(candidates, default=(0, state.global_step))[1])

    def _saved(self, step: int) -> Path | None:
        model, checkpoint = self._folder / f"{MODEL_FOLDER}{step}", self._folder / f"checkpoint-{step}"
        if has_weights(model):
            return model
        return checkpoint if checkpoint.is_dir() and not find_flaw(checkpoint) else None
