"""Trainers of reward models. They read texts through the very encoders that the rewards use later."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from peft import PeftConfig, get_peft_model
from torch import Tensor, nn
from transformers import (
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    PreTrainedTokenizerBase,
    set_seed,
)
from trl import RewardTrainer
from trl.trainer.utils import disable_dropout_in_model

from trl_ext.data.documents import Documents, documents_of
from trl_ext.data.files import ROW_COLUMN, fingerprint
from trl_ext.data.stored import read_json, write_json
from trl_ext.errors import UsageError, as_usage_error, name_rows
from trl_ext.evaluation.report import Report
from trl_ext.evaluation.statistics import Examination
from trl_ext.models.classifiers import head_of, load_classifier, saved_head
from trl_ext.models.fast.layers import faster_products
from trl_ext.models.loading import Policy, base_model_name, naming_failure
from trl_ext.options.defaults import intervals
from trl_ext.options.fields import overridden
from trl_ext.reward_training.config import ONLY_FOR_PAIRS, RewardTrainingConfig
from trl_ext.reward_training.labels import holds_documents, holds_pairs
from trl_ext.reward_training.layouts import Row
from trl_ext.reward_training.quality import Cases, Floats, compare
from trl_ext.rewards.scoring_models import length_limit
from trl_ext.rewards.step_formats import StepEncoder, pad_spans, span_logits
from trl_ext.rewards.text_formats import TextEncoder, mark
from trl_ext.runs.resuming import resolve_defaults
from trl_ext.training.judged import JudgedTrainer

logger = logging.getLogger(__name__)

_DATA_FILE, _DATA_VERSION = "labels.json", 1
_NO_STEP = -100


class LabelTrainer(JudgedTrainer):
    """What training on pairs and on steps share. Its tables come from `read_labels`."""

    auto_class: Any
    task_type: str
    labels: tuple[str, ...]
    watched = ("loss", "accuracy", "eval_loss", "eval_accuracy", "eval_auc")
    _collator: Callable[..., Any] | None = None
    """None is TRL's, for pairs."""

    def __init__(
        self,
        model: str,
        args: RewardTrainingConfig,
        train_dataset: Dataset,
        eval_dataset: Dataset,
        processing_class: PreTrainedTokenizerBase,
        peft_config: PeftConfig | None = None,
    ) -> None:
        args = resolve_defaults(args, intervals(args.given, has_eval_data=True))
        set_seed(args.seed)  # the head is new
        classifier = self._load(model, args, peft_config)
        self._configure(classifier, processing_class, train_dataset, args)
        limit = length_limit(classifier, processing_class, args.max_length, model)
        processing_class.model_max_length = limit  # saved, so the reward reads as far as training did
        self._held_out, self._training_cases = eval_dataset, Cases.of(train_dataset)
        self._train_data, self.main_metric = fingerprint(train_dataset), self._training_cases.metric
        args.check_best_metric([self.main_metric, "loss"])
        args.remove_unused_columns = False
        init_kwargs, args.model_init_kwargs = args.model_init_kwargs, None  # TRL would warn that it ignores them
        super().__init__(
            model=classifier,
            args=args,
            data_collator=self._collator,
            train_dataset=self._encode(train_dataset, processing_class, "training"),
            eval_dataset=self._encode(eval_dataset, processing_class, "validation"),
            processing_class=processing_class,
        )
        args.model_init_kwargs = init_kwargs
        self._loaded_from.append(model)
        self._note_training_rows(train_dataset)
        self.note_overlap(eval_dataset, "validation")

    def _load(self, name: str, args: RewardTrainingConfig, peft_config: PeftConfig | None) -> Policy:
        head = {"id2label": dict(enumerate(self.labels)), "num_labels": len(self.labels)}
        head["label2id"] = {label: index for index, label in enumerate(self.labels)}
        options = {"dtype": "float32", "trust_remote_code": args.trust_remote_code, "ignore_mismatched_sizes": True}
        with naming_failure("model", name):
            if base_model_name(name) != name and saved_head(name) not in (None, head_of(self.auto_class.__name__)):
                raise UsageError(f'The adapter "{name}" learned from another kind of rows. Start from its base model.')
            model, new = load_classifier(self.auto_class, name, **options | head | dict(args.model_init_kwargs or {}))
        model.config.problem_type = None  # of an earlier head
        if in_body := [key for key in new if key.startswith(f"{model.base_model_prefix}.") and "pooler" not in key]:
            raise UsageError(f'"{name}" has no weights for {min(in_body)}. Pass a whole pretrained model.')
        return _adapted(model, peft_config, self.task_type, new) if peft_config else model

    def _configure(
        self, model: Policy, tokenizer: PreTrainedTokenizerBase, labels: Dataset, args: RewardTrainingConfig
    ) -> None:
        """Settle how texts are written and padded, and record it in the tokenizer."""
        raise NotImplementedError

    def _encode(self, labels: Dataset, tokenizer: PreTrainedTokenizerBase, split: str) -> Dataset:
        raise NotImplementedError

    def _batch_scores(self, model: nn.Module, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The loss, and `(rows, cases)` scores."""
        raise NotImplementedError

    def _case_scores(self, scores: Floats, encoded: Dataset, labels: Dataset) -> Floats:
        """One for each of `Cases.of(labels)`, from those of all batches."""
        raise NotImplementedError

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Tensor], *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor, None]:
        with torch.no_grad(), self.compute_loss_context_manager(), faster_products(self.model):
            return *self._batch_scores(model, inputs), None

    def _labels(self, rows: Dataset) -> Dataset:
        """Trainer holds the validation rows as tokens."""
        return self._held_out if rows is self.eval_dataset else rows

    def _documents(self, rows: Dataset) -> Documents:
        return documents_of(self._labels(rows))

    def _score(self, rows: Dataset) -> tuple[float, Floats]:
        """The loss, and each case's score."""
        encoded = rows if rows is self.eval_dataset else self._encode(rows, self.processing_class, "test")
        with overridden(self.args, train_sampling_strategy="random"):  # grouping by length would reorder the scores
            loader = self.get_test_dataloader(encoded)
        output = self.evaluation_loop(loader, "Evaluation")  # `predict` would tell trackers that these are test rows
        scores = self._case_scores(output.predictions.astype(np.float64), encoded, self._labels(rows))
        return output.metrics["eval_loss"], scores

    def _examine(self, rows: Dataset, split: str) -> Examination:
        (loss, scores), cases = self._score(rows), Cases.of(self._labels(rows))
        return Examination.of_metrics(self.weights_step, {"loss": loss, cases.metric: cases.agreement(scores)})

    def _compare(self, rows: Dataset, split: str, tries: int) -> Report:
        with self._as_served():
            _, scores = self._score(rows)
        title = f"{self._title(split)}, step {self.weights_step}"
        labels = self._labels(rows)
        report = compare(scores, Cases.of(labels), self._training_cases, title, tries, self._baselines(labels))
        if start := self.keeper.before.get(split):
            report.figures["before"] = {name: value for name, value in start.metrics.items() if name in report.after}
        return report

    def _baselines(self, labels: Dataset) -> dict[str, Floats]:
        """The scores of other models that it has to beat."""
        return {}

    def _save_run_state(self, folder: Path) -> None:
        super()._save_run_state(folder)
        if self.args.should_save:
            write_json(folder / _DATA_FILE, {"train_data": self._train_data}, _DATA_VERSION)

    def _check_resumable(self, checkpoint: Path) -> None:
        trained_on = read_json(checkpoint / _DATA_FILE, _DATA_VERSION)["train_data"]
        if trained_on != self._train_data and not self.args.ignore_data_skip:
            raise UsageError(
                f"{checkpoint} was trained on other labels than these. Pass that run's data, or start a new run with "
                "that folder as the model."
            )
        super()._check_resumable(checkpoint)


class PairTrainer(LabelTrainer, RewardTrainer):
    """TRL's reward trainer, on rows that are tokenized here: its own way needs an end token, and drops long rows."""

    method, task_type, labels = "Reward", "SEQ_CLS", ("score",)
    auto_class = AutoModelForSequenceClassification

    def _configure(
        self, model: Policy, tokenizer: PreTrainedTokenizerBase, labels: Dataset, args: RewardTrainingConfig
    ) -> None:
        mark(tokenizer, as_chat=bool(tokenizer.chat_template) and not isinstance(labels[0]["prompt"], str))

    def _encode(self, labels: Dataset, tokenizer: PreTrainedTokenizerBase, split: str) -> Dataset:
        encoder, rows, too_long = TextEncoder(tokenizer, tokenizer.model_max_length, "trl_ext"), [], []
        for row in labels:
            texts = {name: encoder.encode(row["prompt"], row[name]) for name in ("chosen", "rejected")}
            ids = {f"{name}_ids": text.inputs["input_ids"] for name, text in texts.items()}
            rows.append(ids | ({"margin": row["margin"]} if "margin" in row else {}))
            rows[-1]["length"] = max(map(len, ids.values()))
            if any(text.is_prompt_cut for text in texts.values()):
                too_long.append(row[ROW_COLUMN])
        _warn_of_length(too_long, split, tokenizer, "The prompt loses its end, and then the reply.")
        return Dataset.from_list(rows)

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        self._learn_on_batch(inputs)
        return self._require_finite(super().compute_loss(model, inputs, *args, **kwargs))

    def _batch_scores(self, model: nn.Module, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        chosen, rejected = logits.float().chunk(2)
        return -nn.functional.logsigmoid(chosen - rejected).mean(), chosen - rejected

    def _case_scores(self, scores: Floats, encoded: Dataset, labels: Dataset) -> Floats:
        return scores[:, 0]


class StepTrainer(LabelTrainer):
    """A token classifier that learns which steps are sound. TRL no longer has a trainer for these."""

    method, task_type = "PRM", "TOKEN_CLS"
    labels: tuple[str, ...] = ("flawed", "sound")
    auto_class = AutoModelForTokenClassification
    loss_is_scaled_for_ga = False

    def _configure(
        self, model: Policy, tokenizer: PreTrainedTokenizerBase, labels: Dataset, args: RewardTrainingConfig
    ) -> None:
        for name in (name for name in ONLY_FOR_PAIRS if getattr(args, name)):
            raise UsageError(f"{name} applies to preference pairs, and these rows label steps. Leave it out.")
        if args.disable_dropout:
            disable_dropout_in_model(model)
        mark(tokenizer, is_framed=None not in (tokenizer.cls_token_id, tokenizer.sep_token_id))
        # On some GPUs, TRL's config leaves "auto" for its own trainer to resolve.
        self._pad_multiple = None if args.pad_to_multiple_of == "auto" else args.pad_to_multiple_of
        self._collator = partial(_pad_windows, tokenizer, self._pad_multiple)

    def _encode(self, labels: Dataset, tokenizer: PreTrainedTokenizerBase, split: str) -> Dataset:
        encoder, rows, too_long, first_case = StepEncoder(tokenizer, tokenizer.model_max_length), [], [], 0
        for row in labels:
            windows = encoder.encode(row["prompt"], row["completions"])
            for window in windows:
                rows.append({"input_ids": window.input_ids, "spans": window.spans, "length": len(window.input_ids)})
                rows[-1]["step_labels"] = [row["labels"][step] for step in window.steps]
                rows[-1]["cases"] = [first_case + step for step in window.steps]
            first_case += len(row["labels"])
            if any(window.is_cut for window in windows):
                too_long.append(row[ROW_COLUMN])
        _warn_of_length(too_long, split, tokenizer, "The prompt may lose its end, and the steps are read in windows.")
        return Dataset.from_list(rows)

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        self._learn_on_batch(inputs)
        return self._require_finite(self._batch_scores(model, inputs)[0])

    def _batch_scores(self, model: nn.Module, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        steps = span_logits(logits, batch["spans"])
        loss = nn.functional.cross_entropy(steps.flatten(0, 1), batch["step_labels"].flatten(), ignore_index=_NO_STEP)
        return loss, steps[..., 1] - steps[..., 0]

    def _case_scores(self, scores: Floats, encoded: Dataset, labels: Dataset) -> Floats:
        """As the instructor scores them: by a step's worst part, and lowest if it has no token."""
        lowest = np.full(sum(map(len, labels["labels"])), np.nan)
        for cases, row in zip(encoded["cases"], scores, strict=True):
            np.fmin.at(lowest, cases, row[: len(cases)])
        return np.nan_to_num(lowest, nan=-np.inf)


def trainer_class(labels: Dataset) -> type[LabelTrainer]:
    """The trainer for this kind of labels. It is built with the arguments that the reward recipe shows."""
    if holds_documents(labels):
        from trl_ext.reward_training.checker_trainer import CheckerTrainer  # which builds on this module

        return CheckerTrainer
    return PairTrainer if holds_pairs(labels) else StepTrainer


def _adapted(model: Policy, config: PeftConfig, task_type: str, new: set[str]) -> Policy:
    """The head, and a pooler that was not pretrained, are trained whole and saved with the adapter."""
    body = f"{model.base_model_prefix}."
    keys = {key for key, _ in model.named_parameters() if key in new or not key.startswith(body)}
    layers = sorted({key.rpartition(".")[0] for key in keys})
    config.task_type, config.exclude_modules = task_type, layers
    unknown_to_peft = [layer for layer in layers if not layer.partition(".")[0].endswith(("classifier", "score"))]
    config.modules_to_save = [*(config.modules_to_save or ()), *unknown_to_peft]
    with as_usage_error():
        return get_peft_model(model, config)


def _pad_windows(tokenizer: PreTrainedTokenizerBase, multiple: int | None, rows: list[Row]) -> dict[str, Tensor]:
    ids = {"input_ids": [row["input_ids"] for row in rows]}
    batch = tokenizer.pad(ids, padding_side="right", pad_to_multiple_of=multiple, return_tensors="pt")
    labels = [torch.tensor(row["step_labels"], dtype=torch.long) for row in rows]
    padded = nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=_NO_STEP)
    return {**batch, "spans": pad_spans([row["spans"] for row in rows]), "step_labels": padded}


def _warn_of_length(rows: list[int], split: str, tokenizer: PreTrainedTokenizerBase, outcome: str) -> None:
    if rows:
        found = f"Of the {split} data, more than {tokenizer.model_max_length} tokens are in {name_rows(sorted(rows))}"
        logger.warning("%s (counting from 0). %s", found, outcome)
