"""A prompt and its steps as tokens, and the places where a token classifier's score of each step is read."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from trl_ext.data.prompts import Prompt
from trl_ext.errors import UsageError
from trl_ext.rewards.text_formats import as_literal, as_plain_text, read_mark

TRL_SEPARATOR = "\n"
_LEAST_ROOM = 2


@dataclass
class Window:
    """What the model reads in one pass: the prompt, and as many steps as fit."""

    input_ids: list[int]
    spans: list[tuple[int, int]] = field(default_factory=list)
    """The tokens on which each step is read."""
    steps: list[int] = field(default_factory=list)
    """The step of each span. One that is longer than a window has a span in several."""
    is_cut: bool = False
    """Whether it lacks some of the prompt or of the steps."""


class StepEncoder:
    """Training on steps and `ProcessRewardInstructor` both read through this.

    The format is that of TRL's `PRMTrainer`: the start token, the prompt, and each step with a separator, on whose last
    token it is read. An encoder that was trained here reads `[CLS] prompt [SEP] steps [SEP]` instead, and each step on
    all of its tokens.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, max_length: int, separator: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._is_framed = bool(read_mark(tokenizer).get("is_framed"))
        if read_mark(tokenizer) and separator is not None:
            raise UsageError("step_end is for models made elsewhere. This one knows its own: leave it out.")
        if self._is_framed:
            self._start, self._end, self._separator = [tokenizer.cls_token_id], [tokenizer.sep_token_id], []
        else:
            self._start, self._end = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id], []
            self._separator = self._ids(TRL_SEPARATOR if separator is None else separator)
        self._marker = (separator or "").strip()  # a step that the policy ended with it must not get it twice
        self._room = max_length - len(self._start) - 2 * len(self._end)
        if self._room < _LEAST_ROOM * (1 + len(self._separator)):
            raise UsageError(
                f"A max_length (--reward_max_length) of {max_length} has no room for a step. Raise it.",
                option="reward_max_length",
            )

    def encode(self, prompt: Prompt, steps: Sequence[str]) -> list[Window]:
        """One window if all fits. Else the prompt loses its end, down to half the room, and the steps take turns.

        Every token of every step is in a window. A step without tokens is in none.
        """
        prompt_ids = self._ids(as_literal(self._tokenizer, as_plain_text(prompt)))
        texts = [as_literal(self._tokenizer, step.strip().removesuffix(self._marker).rstrip()) for step in steps]
        steps_ids = [self._ids(" " * self._is_framed + text) if text else [] for text in texts]
        needed = sum(len(ids) + len(self._separator) for ids in steps_ids if ids)
        kept = prompt_ids[: max(self._room - needed, self._room // 2)]
        head, limit = self._start + kept + self._end, len(self._start) + len(self._end) + self._room
        longest = limit - len(head) - len(self._separator)
        windows: list[Window] = []
        for step, ids in enumerate(steps_ids):
            for at in range(0, len(ids), max(longest, 1)):
                part = ids[at : at + longest] + self._separator
                if not windows or len(windows[-1].input_ids) + len(part) > limit:
                    windows.append(Window(list(head), is_cut=len(prompt_ids) + needed > self._room))
                window = windows[-1]
                window.input_ids += part
                end = len(window.input_ids)
                window.spans.append((end - (len(part) if self._is_framed else 1), end))
                window.steps.append(step)
        for window in windows:
            window.input_ids += self._end
        return windows

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


def pad_spans(spans: Sequence[Sequence[Sequence[int]]]) -> Tensor:
    """`(windows, spans, 2)`, filled up with empty spans."""
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(each) for each in spans], batch_first=True)


def span_logits(logits: Tensor, spans: Tensor) -> Tensor:
    """The mean of `(windows, tokens, labels)` over each of `(windows, spans, 2)`, as `(windows, spans, labels)`."""
    places = torch.arange(logits.shape[1], device=logits.device)
    is_inside = ((places >= spans[..., :1]) & (places < spans[..., 1:])).float()
    return is_inside @ logits.float() / is_inside.sum(-1, keepdim=True).clamp(min=1)
