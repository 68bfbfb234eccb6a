"""Training a checker: a classifier of passage and sentence, which `EntailmentInstructor` uses."""

import random
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from datasets import Dataset
from peft import PeftConfig
from scipy.optimize import minimize
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, DataCollatorWithPadding, PreTrainedTokenizerBase

from trl_ext.models.classifiers import hub_options
from trl_ext.models.loading import Policy, load_config
from trl_ext.reward_training.config import RewardTrainingConfig
from trl_ext.reward_training.labels import sentences_with_documents
from trl_ext.reward_training.quality import Floats
from trl_ext.reward_training.trainer import StepTrainer
from trl_ext.rewards.checker import Checker, novelty
from trl_ext.rewards.passages import passage_picker
from trl_ext.rewards.reference_free import NLI_MODEL, EntailmentInstructor
from trl_ext.rewards.text_formats import as_literal, mark

CHECKER_DEFAULTS = {
    "model_name_or_path": NLI_MODEL,
    "learning_rate": 3e-5,
    "num_train_epochs": 1,
    "per_device_train_batch_size": 16,
    "disable_dropout": True,
    "eval_steps": 0.5,
}
_SOUND_PER_FLAWED = 3
_SPREADS = (0.5, 0.2, 2.0)  # of the prior on the slope's logarithm, the cost of novelty and the bias
_SUPPORTED = "entailment"


class CheckerTrainer(StepTrainer):
    """An NLI model keeps its head. Any other gets a new one."""

    method, task_type = "Checker", "SEQ_CLS"
    labels: tuple[str, ...] = ("unsupported", _SUPPORTED)
    auto_class = AutoModelForSequenceClassification

    def _load(self, name: str, args: RewardTrainingConfig, peft_config: PeftConfig | None) -> Policy:
        options = hub_options({"trust_remote_code": args.trust_remote_code} | dict(args.model_init_kwargs or {}))
        own = tuple(str(label).casefold() for _, label in sorted(load_config(name, **options).id2label.items()))
        self._untrained, self._scored = None, dict[int, tuple[float, Floats]]()
        if _SUPPORTED in own and len(own) > 1:
            self.labels = own
            self._untrained = partial(
                EntailmentInstructor, name, dtype="bfloat16" if args.bf16 else "float32", **options
            )
        return super()._load(name, args, peft_config)

    def _configure(
        self, model: Policy, tokenizer: PreTrainedTokenizerBase, labels: Dataset, args: RewardTrainingConfig
    ) -> None:
        super()._configure(model, tokenizer, labels, args)
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
        self._checker, self._seed = Checker(self.labels.index(_SUPPORTED)), args.seed
        self._collator = DataCollatorWithPadding(tokenizer, pad_to_multiple_of=self._pad_multiple)
        tokenizer.padding_side = "right"
        mark(tokenizer, checker=asdict(self._checker))

    def _encode(self, labels: Dataset, tokenizer: PreTrainedTokenizerBase, split: str) -> Dataset:
        is_sound = [label for row in labels["labels"] for label in row]
        cases = list(zip(*sentences_with_documents(labels), is_sound, strict=True))
        if split == "training":  # most sentences are sound, and more of those teach little
            sound = [index for index, label in enumerate(is_sound) if label]
            spare = max(len(sound) - _SOUND_PER_FLAWED * (len(cases) - len(sound)), 0)
            left_out = set(random.Random(self._seed).sample(sound, spare))
            cases = [case for index, case in enumerate(cases) if index not in left_out]
        limit, rows = tokenizer.model_max_length, []
        passage = passage_picker(tokenizer, min(self._checker.passage_tokens, limit // 2))
        for document, sentence, label in cases:
            texts = (as_literal(tokenizer, text) for text in (passage(document, sentence), sentence))
            inputs = dict(tokenizer(*texts, truncation=True, max_length=limit))
            rows.append(inputs | {"novelty": novelty(document, sentence), "is_sound": float(label)})
            rows[-1]["length"] = len(inputs["input_ids"])
        return Dataset.from_list(rows)

    def _batch_scores(self, model: nn.Module, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        inputs = {name: each for name, each in batch.items() if name not in ("novelty", "is_sound", "length")}
        log_odds = self._checker.log_odds(model(**inputs).logits.float())
        loss = nn.functional.binary_cross_entropy_with_logits(log_odds, batch["is_sound"])
        return loss, torch.stack([log_odds, batch["novelty"].float()], dim=1)

    def _case_scores(self, scores: Floats, encoded: Dataset, labels: Dataset) -> Floats:
        """Both inputs of the calibration, which `_score` joins."""
        return scores.T

    def _score(self, rows: Dataset) -> tuple[float, Floats]:
        """Whenever the validation rows are scored, the present weights are calibrated on them."""
        if rows is self.eval_dataset:
            if self.weights_step not in self._scored:
                self._scored[self.weights_step] = super()._score(rows)
            loss, (log_odds, novelties) = self._scored[self.weights_step]
            self._checker = fit_calibration(self._checker, log_odds, novelties, list(rows["is_sound"]))
            mark(self.processing_class, checker=asdict(self._checker))
        else:
            loss, (log_odds, novelties) = super()._score(rows)
        return loss, self._checker.calibrated(torch.tensor(log_odds), torch.tensor(novelties)).numpy()

    def _begin_run(self, checkpoint: Path | None) -> None:
        self._scored.clear()
        super()._begin_run(checkpoint)

    def _end_run(self) -> None:
        super()._end_run()
        self._score(self.eval_dataset)  # the model that was kept may be an earlier one

    def _baselines(self, labels: Dataset) -> dict[str, Floats]:
        if not self._untrained:
            return {}
        return {"the untrained model": np.array(self._untrained().probabilities(*sentences_with_documents(labels)))}


def fit_calibration(checker: Checker, log_odds: Floats, novelties: Floats, is_sound: Sequence[bool]) -> Checker:
    """Platt scaling, with novelty as a second input. On few rows, a prior keeps the numbers near their defaults."""
    signs, prior = np.where(is_sound, 1, -1), np.array([np.log(Checker.slope), Checker.novelty_cost, Checker.bias])
    inputs = np.stack([log_odds, -novelties, np.ones(len(signs))], axis=1)

    def loss(point: Floats) -> float:
        margins = signs * (inputs @ [np.exp(point[0]), *point[1:]])
        return float(np.logaddexp(0, -margins).sum() + np.square((point - prior) / _SPREADS).sum() / 2)

    log_slope, cost, bias = minimize(loss, prior, bounds=[(-10, 10), (0, None), (None, None)]).x.tolist()
    return replace(checker, slope=float(np.exp(log_slope)), novelty_cost=cost, bias=bias)
