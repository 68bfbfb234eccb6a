"""The models behind rewards: whole on each rank, in evaluation mode, and run on batches of similar length."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from accelerate import PartialState
from peft import PeftModel
from torch import Tensor
from transformers import AutoModelForSequenceClassification, PreTrainedModel, PreTrainedTokenizerBase

from trl_ext.errors import UsageError
from trl_ext.models.adapters import merge_adapter
from trl_ext.models.classifiers import head_of, hub_options, load_classifier, saved_head
from trl_ext.models.files import find_file
from trl_ext.models.internals import unpartitioned_loading
from trl_ext.models.loading import load_tokenizer, naming_failure
from trl_ext.models.positions import max_tokens
from trl_ext.models.weights import copy_model, is_partitioned
from trl_ext.rewards.text_formats import as_literal

_DEFAULT_MAX_LENGTH = 512
_UNSET_TOKENIZER_LIMIT = 10**9
_WRAP_IT = "Call it as its model card shows, in a reward function or an Instructor of your own (file.py:name)."
_HOW_TO_USE = {
    "tokens": "scores steps, not whole texts. Use ProcessRewardInstructor(model), or process:MODEL",
    "texts": "scores whole texts, not steps. To pay each sentence the change that it makes to that score, use "
    "PrefixInstructor(RewardModel(model)), or prefix:MODEL",
}


def length_limit(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, asked: int | None, name: str) -> int:
    """The most tokens that it is given at a time."""
    positions = max_tokens(model)
    limits = (each for each in (positions, tokenizer.model_max_length) if each and each < _UNSET_TOKENIZER_LIMIT)
    if asked and positions and asked > positions:
        raise UsageError(
            f"{name} reads at most {positions} tokens. Lower max_length (--reward_max_length).",
            option="reward_max_length",
        )
    return asked or min(limits, default=_DEFAULT_MAX_LENGTH)


class ScoringModel:
    """A frozen model and its own tokenizer."""

    def __init__(
        self,
        model: str | PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase | None,
        max_length: int | None,
        batch_size: int,
        **init_kwargs: Any,
    ) -> None:
        with unpartitioned_loading():
            if isinstance(model, str):
                with naming_failure("reward model", model):
                    loaded, missing = self._load(model, **{"dtype": "float32"} | init_kwargs)
                if missing:
                    raise UsageError(
                        f'"{model}" has no weights for {min(missing)}, so its scores would be random. Pass a model '
                        "that was trained for this task."
                    )
            else:
                loaded = copy_model(model) if is_partitioned(model) else model
        self.model: PreTrainedModel = loaded.eval()
        self.tokenizer = tokenizer or load_tokenizer(self.model.name_or_path, **hub_options(init_kwargs))
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        # Causal classifiers find the last token by it.
        self.model.config.get_text_config().pad_token_id = self.tokenizer.pad_token_id
        self.max_length = length_limit(self.model, self.tokenizer, max_length, self.name)
        self.batch_size = batch_size

    def _load(self, name: str, **init_kwargs: Any) -> tuple[PreTrainedModel, set[str]]:
        """The model, and the names of the weights that were not saved."""
        raise NotImplementedError

    @property
    def name(self) -> str:
        return str(self.model.name_or_path).rstrip("/").rpartition("/")[2] or type(self.model).__name__

    def batches(self, lengths: Sequence[int]) -> Iterator[list[int]]:
        """The indices of each batch, once the model is on its device."""
        if PartialState._shared_state and self.model.device.type == "cpu":
            self.model.to(PartialState().device)
        order = sorted(range(len(lengths)), key=lengths.__getitem__)
        for start in range(0, len(order), self.batch_size):
            yield order[start : start + self.batch_size]

    @torch.no_grad()
    def run(self, encodings: Sequence[dict[str, list[int]]]) -> Tensor:
        """One float32 row for each encoding, in order, on the CPU."""
        order, outputs = [], []
        for batch in self.batches([len(each["input_ids"]) for each in encodings]):
            order += batch
            outputs.append(self._forward([encodings[index] for index in batch]).float().cpu())
        return torch.cat(outputs)[torch.tensor(order).argsort()]

    def _forward(self, batch: list[dict[str, list[int]]]) -> Tensor:
        inputs = self.tokenizer.pad(batch, padding_side="right", return_tensors="pt").to(self.model.device)
        logits: Tensor = self.model(**inputs).logits
        return logits[:, None] if logits.ndim == 1 else logits  # as some models with code of their own give them


class Classifier(ScoringModel):
    """A sequence classifier, read at one label."""

    auto_class: Any = AutoModelForSequenceClassification
    head = "texts"
    default_labels: tuple[str, ...] = ()

    def __init__(
        self,
        model: str | PreTrainedModel,
        label: str | int | None,
        tokenizer: PreTrainedTokenizerBase | None,
        max_length: int | None,
        batch_size: int,
        **init_kwargs: Any,
    ) -> None:
        if not isinstance(model, str):
            inner = model.get_base_model() if isinstance(model, PeftModel) else model
            self._check_head(type(inner).__name__, head_of(type(inner).__name__))
        super().__init__(model, tokenizer, max_length, batch_size, **init_kwargs)
        self._check_use()
        labels = [str(name) for _, name in sorted(self.model.config.id2label.items())]
        indices = {str(index): index for index in range(len(labels))}
        indices |= {name.casefold(): index for index, name in enumerate(labels)}
        if label is None and len(labels) == 2:
            label = next((name for name in self.default_labels if name in indices), None)
        wanted = "0" if label is None and len(labels) == 1 else str(label).casefold()
        if (label is None and len(labels) > 1) or wanted not in indices:
            raise UsageError(
                f"{self.name} has the labels {', '.join(labels)}, and was given label={label!r}. Choose one: "
                f'label="{labels[-1]}" in Python, or MODEL:{labels[-1]} on the command line.'
            )
        self.label_index = indices[wanted]

    def _load(self, name: str, **init_kwargs: Any) -> tuple[PreTrainedModel, set[str]]:
        config_file = find_file(name, "config.json", init_kwargs.get("revision"))  # an adapter has none
        saved = json.loads(config_file.read_bytes()) if config_file else {}
        own_class = next((each for each in saved.get("architectures") or () if not hasattr(transformers, each)), None)
        if own_class and saved.get("auto_map"):
            self._check_own_code(name, own_class, saved["auto_map"], bool(init_kwargs.get("trust_remote_code")))
        self._check_head(f'"{name}"', saved_head(name, **init_kwargs))
        init_kwargs = {"ignore_mismatched_sizes": True} | init_kwargs  # such weights are reported as missing
        model, missing = load_classifier(self.auto_class, name, **init_kwargs)
        if missing and "id2label" not in saved:  # transformers then assumes two outputs, and reward models have one
            del model
            model, missing = load_classifier(self.auto_class, name, **{"num_labels": 1} | init_kwargs)
        if missing and own_class:
            raise UsageError(f'"{name}" is a {own_class}, whose head transformers cannot build. {_WRAP_IT}')
        if isinstance(model, PeftModel):
            model = merge_adapter(model)
            model.name_or_path = name
        return model, missing

    def _check_own_code(self, name: str, own_class: str, auto_map: dict[str, Any], is_trusted: bool) -> None:
        """Without its code, transformers would load the model's family with another head, and say nothing."""
        if self.auto_class.__name__ not in auto_map:
            raise UsageError(
                f'"{name}" is a {own_class}, with code of its own that offers no {self.auto_class.__name__}. So its '
                f"input and output are unknown. {_WRAP_IT}"
            )
        if not is_trusted:
            raise UsageError(
                f'"{name}" is a {own_class}, which needs the code that comes with it. If you trust that code, set '
                "trust_remote_code (--trust_remote_code)."
            )

    def _check_use(self) -> None:
        """Refuse a model that was trained to read other texts than this class writes."""

    def _check_head(self, name: str, head: str | None) -> None:
        """BERT's two heads have the same weights by name, so either would load as the other without a word."""
        if head not in (None, self.head):
            raise UsageError(f"{name} {_HOW_TO_USE[str(head)]} on the command line.")

    def encode(self, text: str, pair: str | None = None) -> dict[str, list[int]]:
        text, pair = as_literal(self.tokenizer, text), pair and as_literal(self.tokenizer, pair)
        encoding = dict(self.tokenizer(text, pair, truncation=True, max_length=self.max_length))
        return encoding if encoding["input_ids"] else {"input_ids": [self.tokenizer.pad_token_id]}

    def logits(self, encodings: Sequence[dict[str, list[int]]]) -> list[float]:
        return self.run(encodings)[:, self.label_index].tolist()

    def probabilities(self, encodings: Sequence[dict[str, list[int]]]) -> list[float]:
        return self.probability_of_label(self.run(encodings)).tolist()

    def probability_of_label(self, logits: Tensor) -> Tensor:
        is_exclusive = logits.shape[-1] > 1 and self.model.config.problem_type != "multi_label_classification"
        return (logits.softmax(-1) if is_exclusive else logits.sigmoid())[..., self.label_index]
