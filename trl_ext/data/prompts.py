"""Prompts as tokens: the template, the chat format, and cutting content that is too long."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from trl_ext.data.files import require_column
from trl_ext.data.tokens import token_starts
from trl_ext.errors import UsageError, name_rows

logger = logging.getLogger(__name__)

Prompt = str | list[dict[str, Any]]

_CHECK_BATCH = 256
_ROLES = ("system", "user", "assistant", "tool")
_PLACEHOLDER = "\ue000"  # a private-use character, which no template holds


def split_template(template: str | None) -> tuple[str, str]:
    """The text before and after a template's placeholder. No `format` is involved, so other braces stay text."""
    parts = re.split(r"\{(?:prompt|document)\}", "{prompt}" if template is None else template)
    if len(parts) != 2:
        raise UsageError(
            f"prompt_template={template!r} must hold {{prompt}} or {{document}} once, where the row's text goes."
        )
    return parts[0], parts[1]


def prompt_text(prompt: Prompt) -> str:
    """A plain prompt, or the last thing that the user says in a chat."""
    return prompt if isinstance(prompt, str) else str(prompt[_last_user_turn(prompt)]["content"])


def with_prompt_text(messages: list[dict[str, Any]], text: str) -> list[dict[str, Any]]:
    """A chat in which `text` is the last thing that the user says."""
    return _with_content(messages, _last_user_turn(messages), text)


def _last_user_turn(messages: list[dict[str, Any]]) -> int:
    return max((index for index, message in enumerate(messages) if message["role"] == "user"), default=-1)


@dataclass(frozen=True)
class PromptEncoder:
    tokenizer: PreTrainedTokenizerBase
    max_length: int | None = None
    truncation: str = "error"
    frame: tuple[str, str] = ("", "")
    """The text before and after the content. It is never cut."""
    system_prompt: str | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    may_be_empty: bool = False
    """Whether an environment adds to the prompts."""

    def encode(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        """Token ids, within `max_length`."""
        encoded = self._encode_whole(prompts)
        for index, prompt in enumerate(prompts):
            if self._excess(encoded[index]) > 0:
                repeats_last = index > 0 and prompt == prompts[index - 1]
                encoded[index] = encoded[index - 1] if repeats_last else self._cut(prompt, encoded[index])
        return encoded

    def encode_reply(self, prompt: Prompt, last_id: int, text: str) -> list[int]:
        """The tokens between the policy's turn that ended in `last_id` and its next: `text`, in a chat the user's.

        Earlier turns are never rendered again, since a template may rewrite them and a tokenizer split them otherwise.
        """
        if isinstance(prompt, str):
            return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
        said = (("user", "?"), ("assistant", _PLACEHOLDER), ("user", text))
        rendered = self._render_chat([{"role": role, "content": content} for role, content in said])
        between, last = rendered.partition(_PLACEHOLDER)[2], self.tokenizer.decode([last_id])
        if last.strip() and between.lstrip().startswith(last):
            between = between.lstrip()  # some templates put a space before their end of turn
        ids = self.tokenizer(between, add_special_tokens=False, verbose=False)["input_ids"]
        return list(ids[1:] if ids[:1] == [last_id] else ids)  # the policy has closed its turn itself

    def check(self, dataset: Dataset, name: str) -> Dataset:
        """Refuse, count or drop the rows whose prompt is too long. Rows count from 0, as `dataset[row]` does."""
        require_column(dataset, "prompt", name, "Add one, of texts or chats.")
        lengths: list[int] = []
        for batch in dataset.select_columns("prompt").iter(_CHECK_BATCH):
            self._check_form(batch["prompt"], name, len(lengths))
            lengths += map(len, self._encode_whole(batch["prompt"]))
        if empty := [row for row, length in enumerate(lengths) if length == 0 and not self.may_be_empty]:
            raise UsageError(f"{name}: the prompt of {name_rows(empty)} has no tokens. Fill it in, or remove the row.")
        oversized = [row for row, length in enumerate(lengths) if self.max_length and length > self.max_length]
        if not oversized:
            return dataset
        if self.truncation == "error" or (self.truncation == "drop" and len(oversized) == len(dataset)):
            raise self._too_long(f"{name}: the prompt of {name_rows(oversized)} (counting from 0)", max(lengths))
        if self.truncation == "drop":
            logger.warning("%s: dropped %d of %d rows, %s", name, len(oversized), len(dataset), self._over_limit)
            return dataset.select(sorted(set(range(len(dataset))) - set(oversized)))
        self.encode([dataset[oversized[0]]["prompt"]])  # fails now if the template alone is too long
        logger.warning("%s: truncating %d of %d prompts, %s", name, len(oversized), len(dataset), self._over_limit)
        return dataset

    @property
    def _over_limit(self) -> str:
        return f"which are over {self.max_length} tokens (truncation={self.truncation})."

    def _too_long(self, subject: str, length: int) -> UsageError:
        return UsageError(
            f"{subject} has up to {length} tokens, and the limit is {self.max_length}. Raise max_prompt_length if the "
            "model has room, or set truncation to left, right, middle or drop."
        )

    def _check_form(self, prompts: Sequence[Any], name: str, first_row: int) -> None:
        for row, prompt in enumerate(prompts, start=first_row):
            is_chat = isinstance(prompt, list) and prompt and all(_is_text_message(message) for message in prompt)
            if not is_chat and not isinstance(prompt, str):
                raise UsageError(
                    f"{name}: the prompt of row {row} is {prompt!r:.60}. Give text, or a list of messages that each "
                    'have a "role" and text as "content".'
                )
            for role in (str(message["role"]) for message in prompt) if is_chat else ():
                if role not in _ROLES and (meant := role.strip().lower()) in _ROLES:
                    raise UsageError(f'{name}: row {row} has the role "{role}", unknown to templates. Write "{meant}".')
            if is_chat and not self.tokenizer.chat_template:
                raise UsageError(f"{name} holds chats, and the tokenizer has no chat template. Give prompts as text.")

    def _excess(self, ids: list[int]) -> int:
        return len(ids) - self.max_length if self.max_length else 0

    def _fill(self, content: str) -> str:
        return content.join(self.frame)

    def _render(self, prompt: Prompt) -> str:
        if isinstance(prompt, str):
            return f"{self.system_prompt}\n\n{self._fill(prompt)}" if self.system_prompt else self._fill(prompt)
        messages = with_prompt_text(prompt, self._fill(prompt_text(prompt)))
        if self.system_prompt:
            if messages[0]["role"] == "system":
                raise UsageError("system_prompt is set, and the chats have a system message already. Keep one of them.")
            messages = [{"role": "system", "content": self.system_prompt}, *messages]
        return self._render_chat(messages)

    def _render_chat(self, messages: list[dict[str, Any]]) -> str:
        return str(
            self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **self.chat_template_kwargs
            )
        )

    def _encode_whole(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        texts = [self._render(prompt) for prompt in prompts]
        # A chat template writes its own special tokens.
        encoded = self.tokenizer(texts, add_special_tokens=isinstance(prompts[0], str), verbose=False)["input_ids"]
        twice = [self.tokenizer.bos_token_id] * 2  # the text began with BOS, and the tokenizer added its own
        return [ids[1:] if ids[:2] == twice else ids for ids in encoded]

    def _cut(self, prompt: Prompt, ids: list[int]) -> list[int]:
        """Shorten the text, or a chat's longest message, and encode again until it fits."""
        if self.truncation in ("error", "drop"):
            raise self._too_long(f"The prompt {prompt_text(prompt)[:40]!r}…", len(ids))
        while (excess := self._excess(ids)) > 0:
            if isinstance(prompt, str):
                shorter: Prompt = self._shorten(prompt, excess)
            else:
                turns = [index for index, message in enumerate(prompt) if message["role"] != "system"] or [0]
                _, longest = max((len(prompt[index]["content"]), index) for index in turns)
                shorter = _with_content(prompt, longest, self._shorten(prompt[longest]["content"], excess))
            if shorter == prompt or not prompt_text(shorter):
                raise UsageError(
                    f"The prompt template and system prompt leave no room for content in {self.max_length} tokens. "
                    "Raise max_prompt_length, or shorten them."
                )
            prompt, ids = shorter, self._encode_whole([shorter])[0]
        return ids

    def _shorten(self, text: str, excess: int) -> str:
        starts = [*token_starts(self.tokenizer, text), len(text)]
        # Cutting a message to nothing would end the search while other messages could still give way.
        keep = max(len(starts) - 1 - excess, (len(starts) - 1) // 2 if excess >= len(starts) - 1 else 0)
        head = {"right": keep, "left": 0, "middle": (keep + 1) // 2}[self.truncation]
        shorter = text[: starts[head] if head else 0].rstrip() + (" " if 0 < head < keep else "")
        shorter += text[starts[-1 - (keep - head)] :].lstrip()
        return shorter if len(shorter) < len(text) else text[1:] if self.truncation == "left" else text[:-1]


def _is_text_message(message: Any) -> bool:
    return isinstance(message, dict) and "role" in message and isinstance(message.get("content"), str)


def _with_content(messages: list[dict[str, Any]], index: int, content: str) -> list[dict[str, Any]]:
    changed = list(messages)
    changed[index] = {**messages[index], "content": content}
    return changed
