"""The forms in which TRL hands completions and columns to a reward function."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from transformers import PreTrainedTokenizerBase

from trl_ext.data.prompts import Prompt
from trl_ext.errors import RewardError

Completion = str | list[dict[str, Any]]
RewardFunction = Callable[..., Any]

_THINK, _END_THINK = "<think>", "</think>"


def completion_text(completion: Completion) -> str:
    return completion if isinstance(completion, str) else str(completion[-1].get("content") or "")


def as_completion(text: str, prompt: Prompt) -> Completion:
    """`text` as TRL would pass it for this prompt: plain, or as the assistant's message."""
    return text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]


def without_reasoning(text: str) -> str:
    """What follows a reasoning block; nothing, if the block never closes."""
    if _END_THINK in text:
        return text.rpartition(_END_THINK)[2].lstrip()
    return "" if text.lstrip().startswith(_THINK) else text


class Written(Protocol):
    """What the policy wrote, as instructors read it."""

    @property
    def text(self) -> str: ...

    def decode_first(self, count: int) -> str:
        """The part of `text` that the policy's first `count` tokens write."""


class Answer:
    """A completion's tokens after any reasoning block, and their text."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, prompt_ids: Sequence[int], ids: Sequence[int]) -> None:
        self._tokenizer, self._ids = tokenizer, list(ids)
        self._start = 0
        raw = tokenizer.decode(self._ids)
        if _END_THINK in raw:
            # As a special token, the marker would vanish from the decoded text, and leave the reasoning in it.
            marker = tokenizer.added_tokens_encoder.get(_END_THINK)
            if marker in self._ids:
                self._start = len(self._ids) - self._ids[::-1].index(marker)
        elif raw.lstrip().startswith(_THINK) or tokenizer.decode(prompt_ids[-8:]).rstrip().endswith(_THINK):
            self._start = len(self._ids)
        whole = self._decode(len(self._ids))
        self.text = without_reasoning(whole).lstrip() if self._start else without_reasoning(whole)
        self._skipped_characters = len(whole) - len(self.text)

    def _decode(self, count: int) -> str:
        return str(self._tokenizer.decode(self._ids[self._start : count], skip_special_tokens=True))

    def decode_first(self, count: int) -> str:
        return self._decode(count)[self._skipped_characters :]


def select_rows(columns: dict[str, Any], rows: Sequence[int], num_rows: int) -> dict[str, Any]:
    """The named rows of each column; what is no column, such as `trainer_state`, passes whole."""
    return {
        name: [value[row] for row in rows] if isinstance(value, list) and len(value) == num_rows else value
        for name, value in columns.items()
    }


def get_column(columns: dict[str, Any], name: str, reader: object, option: str) -> list[Any]:
    if name not in columns:
        known = [key for key, value in columns.items() if isinstance(value, list) and key != "prompts"]
        raise RewardError(
            f'{type(reader).__name__} reads the column "{name}", which the data lacks '
            f"(it has: {', '.join(['prompt', *known])}). Pass {option}."
        )
    return list(columns[name])
