"""The life of every run: evaluate the start, train, keep the best, and report on the model that was kept."""

import math
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trl_ext.data.documents import Documents, overlap_notes, repeated_test_notes
from trl_ext.errors import UsageError
from trl_ext.evaluation.report import Report
from trl_ext.evaluation.statistics import Examination
from trl_ext.options.fields import overridden
from trl_ext.publishing import hub
from trl_ext.runs.checkpoints import step_of
from trl_ext.runs.keeper import Keeper
from trl_ext.runs.output_folder import trained_documents
from trl_ext.training.reporting import log_outcome, plot_curves, with_provenance
from trl_ext.training.run import RunTrainer


class JudgedTrainer(RunTrainer):
    """A task supplies `_checked`, `_examine` and `_compare`."""

    main_metric: str
    """What the best model is chosen by, unless `metric_for_best_model` says."""
    compares_with_start = False
    """Whether the start is a model that one could use. Then its weights are kept, and it may be the best."""
    watched: tuple[str, ...] = ()
    """The metrics that a recipe shows while it runs."""
    plotted: tuple[str, ...] = ()
    """Those of `curves.png` beside them."""
    trained_on: Documents = np.array([], dtype=np.int64)
    _train_data: str | None = None
    """A fingerprint of the training rows, which a resumed run must share."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.keeper = Keeper(self)
        self._latest: dict[str, Examination] = {}
        self._test_notes: list[str] = []

    # What a task supplies

    def _checked(self, dataset: Any, name: str) -> Any:
        """A user's rows, fit for `_examine`."""
        return dataset

    def _examine(self, rows: Any, split: str) -> Examination:
        """Measure the present weights. Every rank gets the same result."""
        raise NotImplementedError

    def _compare(self, rows: Any, split: str, tries: int) -> Report:
        """The present weights beside what they have to beat. They were the best of `tries` on these rows."""
        raise NotImplementedError

    def is_eligible(self, examination: Examination) -> bool:
        """Whether a trained model may be kept as the best."""
        return True

    def _review(self, examination: Examination, split: str) -> dict[str, float]:
        """What is logged beside an evaluation's metrics."""
        return {}

    def _documents(self, rows: Any) -> Documents:
        return np.array([], dtype=np.int64)

    # Evaluating

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Measure the model on held-out data, and log the result. Training is not affected.

        Args:
            eval_dataset: Data to use in place of the trainer's own, or the name of one of its sets.
            ignore_keys: Unused; it is part of `Trainer.evaluate`'s signature.
            metric_key_prefix: Put before each metric's name, with an underscore.

        Returns:
            The metrics by name, the same on every rank.
        """
        results, examined = dict[str, float](), {}
        with self._signals.busy():
            for split, rows in self._splits(eval_dataset, metric_key_prefix).items():
                start = time.perf_counter()
                examined[split] = self._latest[split] = examination = self._examined(rows, split)
                measured = examination.metrics | self._review(examination, split)
                metrics = {f"{split}_{name}": value for name, value in measured.items()}
                metrics[f"{split}_runtime"] = time.perf_counter() - start
                self.log(dict(metrics))
                self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
                results |= metrics
            if self.is_in_train and eval_dataset is None and metric_key_prefix == "eval":
                self.keeper.consider(examined)
                if self.args.metric_for_best_model:  # no row may have a score, and a schedule that reads it would raise
                    results.setdefault("_".join(self.criterion), math.nan)
        return results

    def examine_all(self) -> dict[str, Examination]:
        """The trainer's own held-out data, with nothing logged."""
        return {split: self._examined(rows, split) for split, rows in self._splits(None, "eval").items()}

    def _splits(self, dataset: Any, prefix: str) -> dict[str, Any]:
        if dataset is not None and not (isinstance(dataset, str) and isinstance(self.eval_dataset, dict)):
            rows = self._checked(dataset, prefix)
        elif (rows := self.eval_dataset[dataset] if dataset else self.eval_dataset) is None:
            raise UsageError(
                "There is nothing to evaluate on. Pass the trainer held-out data, such as an eval_dataset."
            )
        return {f"{prefix}_{key}": each for key, each in rows.items()} if isinstance(rows, dict) else {prefix: rows}

    @property
    def criterion(self) -> tuple[str, str]:
        """The split and the metric that choose the best model. Of several sets, by default the first."""
        splits = ["eval"] if self.eval_dataset is None else list(self._splits(None, "eval"))
        if not self.args.metric_for_best_model:
            return splits[0], self.main_metric
        wanted = "eval_" + self.args.metric_for_best_model.removeprefix("eval_")
        split = max((each for each in splits if wanted.startswith(f"{each}_")), key=len, default=splits[0])
        return split, wanted.removeprefix(f"{split}_")

    def _examined(self, rows: Any, split: str) -> Examination:
        with self._as_served(), _random_state_kept(self.args.device):
            examination = self._examine(rows, split)
        if examination.step == 0:
            self.keeper.before[split] = examination
        return examination

    @contextmanager
    def _as_served(self) -> Iterator[None]:
        """Without mixed precision, which rounds differently in each batch, and which no saved model runs under.

        Weights that are held in half precision need it. The model's folder then says so, for `predict` and its card.
        """
        model, precision = self.model, self.args.mixed_precision
        halves = {each.dtype for each in model.parameters()} & {torch.bfloat16, torch.float16}
        if halves or (self.is_fsdp_enabled and precision != "no"):
            is_fp16 = torch.float16 in halves or precision == "fp16"
            self.args.of_the_data |= {"dtype": "float16" if is_fp16 else "bfloat16", "bf16": precision == "bf16"}
            yield
            return
        plain = {"forward": model._original_forward} if "_original_forward" in vars(model) else {}
        with overridden(self.accelerator, native_amp=False), overridden(model, **plain):
            yield

    def note_overlap(self, rows: Any, name: str) -> list[str]:
        return overlap_notes(self._documents(rows), self.trained_on, name)

    def _note_training_rows(self, rows: Any) -> None:
        """What the start was trained on counts too, where its folder tells."""
        inherited = (trained_documents(name) for name in self._loaded_from if name)
        self.trained_on = np.unique(np.concatenate([self._documents(rows), *inherited]))

    # A run's start and end

    def _begin_run(self, checkpoint: Path | None) -> None:
        if self.weights_step > (step_of(checkpoint) if checkpoint else math.inf):
            self.keeper.stored()  # weights that are newer than the checkpoint's are set aside, and not lost
        if self.state.global_step:  # a new run, from these weights
            self.keeper.before, self._latest = {}, {}
        self.keeper.checkpoint = checkpoint
        self.pop_callback(Keeper)
        self.add_callback(self.keeper)  # last, so that the trackers run when it evaluates the start

    def _claim_output_dir(self, checkpoint: Path | None) -> None:
        earlier = [trained_documents(str(checkpoint))] if checkpoint else []
        self.trained_on = np.unique(np.concatenate([self.trained_on, *earlier]))
        super()._claim_output_dir(checkpoint)
        self.folder.note_documents(self.trained_on)

    def _end_run(self) -> None:
        self._evaluate_last()
        super()._end_run()
        self.keeper.take_best()
        hub.log_artifact(self, self._saved_tokenizer(), self.keeper.stored)

    def _evaluate_last(self) -> None:
        if self.eval_dataset is not None and self.state.global_step not in self.keeper.scores:
            self.evaluate()

    def _end_unfinished_run(self) -> None:
        """One that was interrupted, or a loop that is still open, has yet to choose its model."""
        self._close_loop()
        if self.is_in_train:
            self._evaluate_last()
            self.keeper.take_best()
            self.is_in_train: bool = False

    def _save_run_state(self, folder: Path) -> None:
        if self.args.should_save:
            self.keeper.save(folder, self._train_data)

    def _spared_checkpoint(self) -> Path | None:
        if self._spares_best_checkpoint:
            return self.folder.path / f"checkpoint-{self.keeper.best}"
        return self.keeper.best_folder  # some shardings save weights in checkpoints alone

    def _model_to_push(self, checkpoint: Path) -> Path:
        is_judged = any(self.keeper.scores)  # some step but 0
        return (is_judged and self.keeper.best_folder) or checkpoint

    # The report

    def report(self, test_dataset: Any = None) -> Report:
        """Judge the model that the run has kept, and save both into `output_dir`. Call it on every rank.

        A run that was interrupted, or a loop of your own, ends here.

        Args:
            test_dataset: One further set of held-out data, which had no part in choosing the model.

        Returns:
            What `report.json` holds: the `verdict`, its `reasons`, and the metrics `before` and `after`.
        """
        report = self.publish(self.assess(self.check_test_data(test_dataset)))
        if self.args.push_to_hub:
            self.push_to_hub()
        return report

    def check_test_data(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, dict):
            raise UsageError("test_dataset is a dictionary. Pass one data set; several can go into eval_dataset.")
        rows, self._test_notes = None if test_dataset is None else self._checked(test_dataset, "test"), []
        if rows is not None and self.eval_dataset is not None:
            deciding = self._splits(None, "eval")[self.criterion[0]]
            self._test_notes = repeated_test_notes(self._documents(rows), self._documents(deciding))
        return rows

    def assess(self, test_rows: Any) -> Report:
        """The first half of `report`, on checked rows."""
        if self._signals.is_busy:
            raise UsageError("report ends the run, so a callback cannot call it. Call it once train has returned.")
        if not (steps := self.state.global_step):
            raise UsageError("Nothing was trained yet, so there is nothing to report. Call train first, or evaluate.")
        if self.eval_dataset is None and test_rows is None:
            raise UsageError("A report needs held-out data. Pass it a test_dataset, or the trainer an eval_dataset.")
        with self._writing_to(self.folder.path):
            self.folder.require_latest(steps)
            self._end_unfinished_run()
            step = self.weights_step
            test = None if test_rows is None else self._judged(test_rows, "test", 1)
            if self.eval_dataset is None:
                report = test
                assert report is not None
            else:
                sets, deciding = self._splits(None, "eval"), self.criterion[0]
                report = self._judged(sets.pop(deciding), deciding, self.keeper.tries)
                for split, rows in sets.items():
                    report.add_set(split.removeprefix("eval_"), self._judged(rows, split, 1))
                report.add_test(test)
                report.reasons += self._test_notes
        seconds = (log["train_runtime"] for log in reversed(self.state.log_history) if "train_runtime" in log)
        report.figures |= {"steps": steps, "best_step": step, "train_seconds": next(seconds, None)}
        report.figures.setdefault("kept", _in_words(step, steps))
        return report

    def _judged(self, rows: Any, split: str, tries: int) -> Report:
        report = self._compare(rows, split, tries)
        report.reasons += self.note_overlap(rows, "test" if split == "test" else "validation")
        return report

    def publish(self, report: Report) -> Report:
        """The second half."""
        self._reports = {(self.weights_step, self.state.global_step): with_provenance(report.to_dict(), self.args)}
        self.save_without_push()
        if self.is_world_process_zero():
            plot_curves(self.state.log_history, (*self.watched, *self.plotted), self.folder.path / "curves.png")
            log_outcome(self.args, report)
        hub.log_artifact(self, self._saved_tokenizer(), lambda: self.folder.path)
        return report

    def _title(self, split: str) -> str:
        return "Test" if split == "test" else "Validation" + split.removeprefix("eval").replace("_", " on ", 1)


def _in_words(kept: int, steps: int) -> str:
    if kept == steps:
        return f"the model of the last step, {steps}"
    return (
        f"the model of step {kept} of {steps}, the best that was evaluated"
        if kept
        else "the model from before training"
    )


@contextmanager
def _random_state_kept(device: torch.device) -> Iterator[None]:
    """A user's reward, metric or environment may draw random numbers."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)
