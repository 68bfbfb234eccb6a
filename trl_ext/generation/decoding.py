"""Decoding settings. They are complete: nothing is inherited from a checkpoint's generation config."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import LogitsProcessorList

from trl_ext.errors import UsageError
from trl_ext.functional.logits import draw

# The `generation_kwargs` that limit which tokens may come next.
_CONSTRAINTS = ("min_new_tokens", "no_repeat_ngram_size", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids")
STOPS = ("eos_token_id", "stop_token_ids", "stop_strings")
_OF_TOKENS = (
    *("eos_token_id", "stop_token_ids", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids"),
    *("logit_bias", "allowed_token_ids"),  # vLLM's
)
# How deep in lists each one's numbers may lie, and an example.
_FORMS: dict[str, tuple[tuple[int, ...], str]] = {
    **dict.fromkeys(("min_new_tokens", "no_repeat_ngram_size"), ((0,), "3")),
    **dict.fromkeys(("stop_token_ids", "suppress_tokens", "begin_suppress_tokens"), ((1,), "[5, 8]")),
    "bad_words_ids": ((2,), "[[5], [8, 9]]"),
    "eos_token_id": ((0, 1), "2 or [2, 5]"),
}


def check_constraints(constraints: dict[str, Any] | str | None, option: str) -> None:
    if not isinstance(constraints, dict | None):
        raise UsageError(
            f"""{option}={constraints!r} is not a mapping. Write it as JSON: {{"min_new_tokens": 5}}.""", option=option
        )
    if unknown := sorted((constraints or {}).keys() - {*_CONSTRAINTS, *STOPS}):
        raise UsageError(
            f"{option} holds {', '.join(unknown)}, which is not supported. It takes "
            f"{', '.join((*STOPS, *_CONSTRAINTS))}; length, temperature, top_k and top_p are options of their own.",
            option=option,
        )
    given = constraints or {}
    for name, (depths, example) in _FORMS.items():
        value = given.get(name)
        if value is not None and not any(_is_numbers(value, depth) for depth in depths):
            raise UsageError(
                f"{option} has {name}={value!r:.60}. Give whole numbers from 0, in the form {example}.", option=option
            )
    stops = given.get("stop_strings")
    if isinstance(stops, dict) or not all(isinstance(each, str) and each for each in _flat(stops)):
        raise UsageError(
            f"""{option} has stop_strings={stops!r:.60}. Give texts, as in ["</answer>"].""", option=option
        )
    if given.get("eos_token_id") in ([], ()) or not all(given.get("bad_words_ids") or ()):
        raise UsageError(
            f"{option} has an empty list in eos_token_id or bad_words_ids. Fill it, or leave it out.", option=option
        )


def check_token_ids(constraints: dict[str, Any] | None, option: str, vocabulary_size: int) -> None:
    """Refuse a token that the model cannot write, and limits that leave it none."""
    given = constraints or {}
    for name in _OF_TOKENS:
        if strays := [token for token in _flat(given.get(name)) if int(token) >= vocabulary_size]:
            raise UsageError(
                f"{option} has the token {strays[0]} in {name}, and the model's ids end at {vocabulary_size - 1}. "
                "Take the ids from this model's tokenizer.",
                option=option,
            )
    single_words = [word for word in given.get("bad_words_ids") or () if len(word) == 1]
    ruled_out = _flat([given.get("suppress_tokens"), given.get("begin_suppress_tokens"), single_words])
    if len(set(ruled_out)) == vocabulary_size:
        raise UsageError(f"{option} rules out every token of the model. Leave some that it may write.", option=option)


def _flat(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | dict):
        return [token for each in value for token in _flat(each)]
    return [] if value is None else [value]


def _is_numbers(value: Any, depth: int) -> bool:
    if depth == 0:
        return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0
    return isinstance(value, list | tuple) and all(_is_numbers(each, depth - 1) for each in value)


@dataclass(frozen=True, kw_only=True)
class Decoding:
    max_new_tokens: int
    stop_ids: list[int] = field(default_factory=list)
    pad_id: int = 0
    temperature: float = 1.0
    """0 is greedy."""
    top_k: int = 0
    top_p: float = 1.0
    min_p: float | None = None
    repetition_penalty: float = 1.0
    num_beams: int = 1
    constraints: dict[str, Any] = field(default_factory=dict)
    decode: Callable[[Sequence[int]], str] | None = None
    """The text in which stop strings are looked for."""

    @property
    def stop_strings(self) -> list[str]:
        return _flat(self.constraints.get("stop_strings"))

    def has_stop_string(self, ids: Sequence[int]) -> bool:
        text = self.decode(ids) if self.decode and self.stop_strings else ""
        return any(each in text for each in self.stop_strings)

    def has_just_stopped(self, completions: Tensor, new_tokens: int) -> Tensor:
        """Whether each row wrote a stop string in its last `new_tokens`. Only a hit has all of its text decoded."""
        tail = new_tokens + max(len(each.encode()) for each in self.stop_strings) + 1
        found = [self.has_stop_string(row[-tail:]) and self.has_stop_string(row) for row in completions.tolist()]
        return torch.tensor(found, device=completions.device)

    def up_to_stop(self, ids: list[int]) -> list[int]:
        """With the stop token, or the token that completes a stop string."""
        ids = ids[: next((index + 1 for index, token in enumerate(ids) if token in self.stop_ids), len(ids))]
        return ids[: bisect_left(range(len(ids)), True, key=lambda count: self.has_stop_string(ids[:count]))]

    def has_stopped(self, ids: list[int]) -> bool:
        """Unlike TRL, we do not take a pad that was sampled at the limit for a stop."""
        return ids[-1] in self.stop_ids or self.has_stop_string(ids)

    def limits(self, start_length: int, device: torch.device) -> LogitsProcessorList:
        """The processors that rule tokens out, for sequences that hold `start_length` tokens before the first step."""
        builders = {
            "min_new_tokens": lambda count: transformers.MinNewTokensLengthLogitsProcessor(
                start_length, int(count), self.stop_ids, device
            ),
            "no_repeat_ngram_size": lambda size: transformers.NoRepeatNGramLogitsProcessor(int(size)),
            "suppress_tokens": lambda ids: transformers.SuppressTokensLogitsProcessor(ids, device),
            "begin_suppress_tokens": lambda ids: transformers.SuppressTokensAtBeginLogitsProcessor(
                ids, start_length, device
            ),
            "bad_words_ids": lambda words: transformers.NoBadWordsLogitsProcessor([list(word) for word in words]),
        }
        processors = [build(self.constraints[name]) for name, build in builders.items() if self.constraints.get(name)]
        if self.repetition_penalty != 1:
            processors.append(transformers.RepetitionPenaltyLogitsProcessor(float(self.repetition_penalty)))
        return LogitsProcessorList(processors)

    def choose(self, logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor | None]:
        """The next token of each row, from `(batch, vocabulary)` logits and `(batch,)` numbers in [0, 1).

        Under top-k, also the `(batch, k)` tokens that it was drawn among, with -1 for those that were ruled out.
        """
        if self.temperature == 0:
            return logits.argmax(1), None
        candidates = None
        if self.top_k >= logits.shape[1]:  # unsorted, so that a seed draws what it would without top-k
            candidates = torch.arange(logits.shape[1], device=logits.device).expand_as(logits)
        elif self.top_k:  # all later work is on k numbers, not the vocabulary
            logits, candidates = logits.topk(self.top_k)
        if self.temperature != 1:
            logits = logits / self.temperature
        if self.top_p < 1:
            logits = transformers.TopPLogitsWarper(self.top_p)(None, logits)
        if self.min_p:
            logits = transformers.MinPLogitsWarper(self.min_p)(None, logits)
        chosen = draw(logits, uniforms)
        if candidates is None:
            return chosen, None
        return candidates.gather(1, chosen[:, None])[:, 0], candidates.masked_fill(logits.isneginf(), -1)
