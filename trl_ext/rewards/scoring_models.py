"""The models behind rewards: whole on each rank, in evaluation mode, and run on batches of similar length."""

from collections.abc import Sequence
from typing import Any

import torch
from accelerate import PartialState
from torch import Tensor
from transformers import AutoModelForSequenceClassification, PreTrainedModel, PreTrainedTokenizerBase

from trl_ext.errors import UsageError
from trl_ext.models.internals import unpartitioned_loading
from trl_ext.models.loading import load_tokenizer, naming_failure
from trl_ext.models.positions import max_positions
from trl_ext.models.weights import copy_model, is_partitioned

_DEFAULT_MAX_LENGTH = 512
_UNSET_TOKENIZER_LIMIT = 10**9


class ScoringModel:
    """A frozen model and its own tokenizer."""

    def __init__(
        self,
        model: str | PreTrainedModel,
        loader: Any,
        tokenizer: PreTrainedTokenizerBase | None,
        max_length: int | None,
        batch_size: int,
        **init_kwargs: Any,
    ) -> None:
        with unpartitioned_loading():
            if isinstance(model, str):
                with naming_failure("reward model", model):
                    loaded, report = loader(model, output_loading_info=True, **{"dtype": "float32"} | init_kwargs)
                if report["missing_keys"]:
                    raise UsageError(
                        f'"{model}" has no weights for {sorted(report["missing_keys"])[0]}, so its scores would be '
                        "random. Pass a model that was trained for this task."
                    )
            else:
                loaded = copy_model(model) if is_partitioned(model) else model
        self.model: PreTrainedModel = loaded.eval()
        self.tokenizer = tokenizer or load_tokenizer(self.model.name_or_path)
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        self.model.config.pad_token_id = self.tokenizer.pad_token_id  # causal classifiers find the last token by it
        limits = [max_positions(self.model.config), self.tokenizer.model_max_length]
        own_limit = min((each for each in limits if each and each < _UNSET_TOKENIZER_LIMIT), default=None)
        if max_length and limits[0] and max_length > limits[0]:
            raise UsageError(f"{self.name} reads at most {own_limit} tokens. Lower max_length from {max_length}.")
        self.max_length = max_length or own_limit or _DEFAULT_MAX_LENGTH
        self.batch_size = batch_size

    @property
    def name(self) -> str:
        return str(self.model.name_or_path).rstrip("/").rpartition("/")[2] or type(self.model).__name__

    @torch.no_grad()
    def run(self, encodings: Sequence[dict[str, list[int]]]) -> Tensor:
        """One float32 row for each encoding, in order, on the CPU."""
        if PartialState._shared_state and self.model.device.type == "cpu":
            self.model.to(PartialState().device)
        order = sorted(range(len(encodings)), key=lambda index: len(encodings[index]["input_ids"]))
        outputs = []
        for start in range(0, len(order), self.batch_size):
            batch = [encodings[index] for index in order[start : start + self.batch_size]]
            outputs.append(self._forward(batch).float().cpu())
        return torch.cat(outputs)[torch.tensor(order).argsort()]

    def _forward(self, batch: list[dict[str, list[int]]]) -> Tensor:
        inputs = self.tokenizer.pad(batch, padding_side="right", return_tensors="pt").to(self.model.device)
        return self.model(**inputs).logits


class Classifier(ScoringModel):
    """A sequence classifier, read at one label."""

    def __init__(
        self,
        model: str | PreTrainedModel,
        label: str | int | None,
        tokenizer: PreTrainedTokenizerBase | None,
        max_length: int | None,
        batch_size: int,
        **init_kwargs: Any,
    ) -> None:
        loader = AutoModelForSequenceClassification.from_pretrained
        super().__init__(model, loader, tokenizer, max_length, batch_size, **init_kwargs)
        labels = [str(name) for _, name in sorted(self.model.config.id2label.items())]
        indices = {str(index): index for index in range(len(labels))}
        indices |= {name.casefold(): index for index, name in enumerate(labels)}
        wanted = "0" if label is None and len(labels) == 1 else str(label).casefold()
        if (label is None and len(labels) > 1) or wanted not in indices:
            raise UsageError(
                f"{self.name} has the labels {', '.join(labels)}, and was given label={label!r}. Choose one: "
                f'label="{labels[-1]}" in Python, or MODEL:{labels[-1]} on the command line.'
            )
        self.label_index = indices[wanted]

    def encode(self, text: str, pair: str | None = None, **options: Any) -> dict[str, list[int]]:
        encoding = dict(self.tokenizer(text, pair, truncation=True, max_length=self.max_length, **options))
        return encoding if encoding["input_ids"] else {"input_ids": [self.tokenizer.pad_token_id]}

    def logits(self, encodings: Sequence[dict[str, list[int]]]) -> list[float]:
        return self.run(encodings)[:, self.label_index].tolist()

    def probabilities(self, encodings: Sequence[dict[str, list[int]]]) -> list[float]:
        logits = self.run(encodings)
        is_exclusive = logits.shape[1] > 1 and self.model.config.problem_type != "multi_label_classification"
        return (logits.softmax(1) if is_exclusive else logits.sigmoid())[:, self.label_index].tolist()
