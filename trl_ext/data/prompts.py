"""Prompts as tokens: the template, the chat format, and cutting content that is too long."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from trl_ext.data import chats, templates
from trl_ext.data.files import require_column
from trl_ext.data.messages import Message, cleaned, is_chat, schemas_in
from trl_ext.data.tokens import abridged, token_starts
from trl_ext.errors import UsageError, name_rows, warn_once, worded

logger = logging.getLogger(__name__)

Prompt = str | list[Message]

_CHECK_BATCH = 64
_SHAPING = ("prompt", "tools", "environment")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_MARK = "zqxjvk"  # a word that no template holds


def prompt_text(prompt: Prompt) -> str:
    """A plain prompt, or the last thing that the user says in a chat."""
    return prompt if isinstance(prompt, str) else str(cleaned(prompt)[_last_user_turn(prompt)]["content"])


def whole_text(prompt: Prompt) -> str:
    """A plain prompt, or all that is said in a chat."""
    return prompt if isinstance(prompt, str) else "\n".join(str(each.get("content") or "") for each in cleaned(prompt))


def with_prompt_text(messages: list[Message], text: str) -> list[Message]:
    """A chat in which `text` is the last thing that the user says."""
    return _with_content(cleaned(messages), _last_user_turn(messages), text)


def _last_user_turn(messages: list[Message]) -> int:
    return max((index for index, message in enumerate(messages) if message["role"] == "user"), default=-1)


@dataclass(frozen=True)
class _Content:
    """What one row brings, all of which may be cut."""

    prompt: Prompt
    values: dict[str, str]
    """The columns that the template names."""
    columns: frozenset[str]
    tools: list[dict[str, Any]]


@dataclass(frozen=True)
class PromptEncoder:
    tokenizer: PreTrainedTokenizerBase
    max_length: int | None = None
    truncation: str = "error"
    frame: tuple[str, ...] = ("", "")
    """The template's text around the prompt. It is never cut."""
    system_prompt: str | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    may_be_empty: bool = False
    """Whether an environment adds to the prompts."""
    tools_for: Callable[[Mapping[str, Any]], list[dict[str, Any]]] = schemas_in
    """The schemas that a row's chat shows."""

    def encode(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        """Token ids, within `max_length`."""
        return self.encode_rows([{"prompt": prompt} for prompt in prompts])

    def encode_rows(self, rows: Sequence[Mapping[str, Any]]) -> list[list[int]]:
        """As `encode`, with the template filled from each row's other columns."""
        contents = [self._abridged(self._content(row)) for row in rows]
        encoded = self._encode_whole(contents)
        for index, content in enumerate(contents):
            if self._excess(encoded[index]) > 0:
                repeats_last = index > 0 and content == contents[index - 1]
                encoded[index] = encoded[index - 1] if repeats_last else self._cut(content, encoded[index])
        return encoded

    def encode_reply(
        self, prompt: Prompt, last_id: int, reply: str | list[Message], stop_ids: Collection[int]
    ) -> list[int]:
        """The tokens between the policy's turn that ended in `last_id` and its next. In a chat, text is the user's.

        Earlier turns are never rendered again, since a template may rewrite them and a tokenizer split them otherwise.
        """
        if isinstance(prompt, str):
            return list(self.tokenizer(reply, add_special_tokens=False, verbose=False)["input_ids"])
        heard: list[Message] = [{"role": "user", "content": reply}] if isinstance(reply, str) else reply
        said: Message = {"role": "assistant", "content": _MARK}
        answers_calls = bool(heard) and heard[0]["role"] == "tool"
        if answers_calls:  # some templates write a reply only after a call, and take the tool's name from that
            name = heard[0].get("name", "")
            function = {
                "name": name if name.isidentifier() and _MARK not in name else "tool",
                "arguments": {"a": _MARK},
            }
            said |= {"content": "", "tool_calls": [{"id": chats.call_id(0), "type": "function", "function": function}]}
            heard = [{"tool_call_id": chats.call_id(index)} | each for index, each in enumerate(heard)]
        options = self.chat_template_kwargs | {"tools": None, "continue_final_message": False}
        chat = [{"role": "user", "content": "?"}, said, *heard]
        ids = chats.encode_after(self.tokenizer, chat, _MARK, **options | {"add_generation_prompt": True})
        start = next((index for index, token in enumerate(ids) if token in stop_ids), len(ids))
        if answers_calls and start == len(ids):
            raise UsageError(
                "The model would not stop after a tool call: none of its stop tokens follows one in this chat "
                "template. Add the token that does to the eos_token_id of its generation config."
            )
        if not answers_calls and self.tokenizer.decode(ids[:start]).strip():
            start = 0
        return ids[start + (ids[start : start + 1] == [last_id]) :]  # the policy has closed its turn itself

    # Checking

    def check(self, dataset: Dataset, name: str) -> Dataset:
        """Refuse, count or drop the rows whose prompt is too long. Rows count from 0, as `dataset[row]` does."""
        require_column(dataset, "prompt", name, "Add one, of texts or chats.")
        lengths = self.lengths(dataset, name)
        empty = [row for row, length in enumerate(lengths) if length == 0 and not self.may_be_empty]
        if empty:
            raise UsageError(f"{name}: the prompt of {name_rows(empty)} has no tokens. Fill it in, or remove the row.")
        oversized = [row for row, length in enumerate(lengths) if self.max_length and length > self.max_length]
        if not oversized:
            return dataset
        if self.truncation == "error" or (self.truncation == "drop" and len(oversized) == len(dataset)):
            rows = f"{name_rows(oversized)} (counting from 0)"
            raise self._too_long(f"{name}: the prompt of {rows} has up to about {max(lengths)} tokens")
        name = worded(name)  # a warning's arguments are left alone
        over_limit = f"which are over {self.max_length} tokens (truncation={self.truncation})."
        if self.truncation == "drop":
            logger.warning("%s: dropped %d of %d rows, %s", name, len(oversized), len(dataset), over_limit)
            return dataset.select(sorted(set(range(len(dataset))) - set(oversized)))
        self.encode_rows([dataset[oversized[0]]])  # fails now if the template alone is too long
        logger.warning(
            "%s: truncating %d of %d prompts, %s That cuts about %d%% of all the text.",
            *(name, len(oversized), len(dataset), over_limit, self.percent_cut(lengths)),
        )
        return dataset

    def lengths(self, dataset: Dataset, name: str) -> list[int]:
        """Each prompt's tokens before any cut. Those of one far over `max_length` are estimated from its two ends."""
        columns = [column for column in dataset.column_names if column in _SHAPING or self._mentions(column)]
        lengths: list[int] = []
        for batch in dataset.select_columns(columns).iter(_CHECK_BATCH):
            rows = [dict(zip(batch, cells, strict=True)) for cells in zip(*batch.values(), strict=True)]
            self.check_rows(rows, name, len(lengths))
            wholes = [self._content(row) for row in rows]
            parts = [self._abridged(whole) for whole in wholes]
            for whole, part, ids in zip(wholes, parts, self._encode_whole(parts), strict=True):
                scale = 1 if part == whole else len(self._render(whole)) / len(self._render(part))
                lengths.append(round(len(ids) * scale))
        return lengths

    def percent_cut(self, lengths: Sequence[int]) -> int:
        """How much of prompts of these `lengths` is over `max_length`. It is 0 only if nothing is, and never 100."""
        cut = sum(max(length - self.max_length, 0) for length in lengths) if self.max_length else 0
        return min(max(round(100 * cut / sum(lengths)), 1), 99) if cut else 0

    def check_rows(self, rows: Sequence[Mapping[str, Any]], name: str, first_row: int = 0) -> None:
        """Refuse a prompt that is neither text nor a chat, and a template that takes nothing from the rows."""
        for row, prompt in enumerate((each.get("prompt") for each in rows), start=first_row):
            if not isinstance(prompt, str) and not is_chat(prompt):
                raise UsageError(
                    f"{name}: the prompt of row {row} is {prompt!r:.60}. Give text, or a list of messages that each "
                    'have a "role" and text as "content".'
                )
            if isinstance(prompt, str) != isinstance(rows[0]["prompt"], str):
                raise UsageError(f"{name} mixes texts and chats, from row {row} on. Give all prompts in one form.")
            for role in (str(message["role"]) for message in prompt) if isinstance(prompt, list) else ():
                meant = role.strip().lower()
                if role != meant and meant in _ROLES:
                    raise UsageError(f'{name}: row {row} has the role "{role}", unknown to templates. Write "{meant}".')
            if isinstance(prompt, list) and not self.tokenizer.chat_template:
                raise UsageError(f"{name} holds chats, and the tokenizer has no chat template. Give prompts as text.")
        unfilled = [each for each in self._names if each not in rows[0]]
        if len(self.frame) == 1 and unfilled == self._names:
            raise UsageError(
                f"prompt_template must hold {{prompt}}, or name a column of {name} in braces.", option="prompt_template"
            )
        for each in filter(str.isidentifier, unfilled):
            warn_once(f'{name} has no column "{each}", so {{{each}}} stays in the prompts as text.')

    def _too_long(self, problem: str) -> UsageError:
        ways = "left, right or middle" if self.truncation == "drop" else "left, right, middle or drop"
        return UsageError(
            f"{problem}, and the limit is {self.max_length}. Raise max_prompt_length if the model has room, or set "
            f"truncation to {ways}.",
            option="max_prompt_length",
        )

    # Rendering

    @property
    def _names(self) -> list[str]:
        return [name for part in self.frame for name in templates.names_in(part)]

    def _mentions(self, column: str) -> bool:
        return any(f"{{{column}}}" in part for part in self.frame)

    def _content(self, row: Mapping[str, Any]) -> _Content:
        prompt = row["prompt"] if isinstance(row["prompt"], str) else cleaned(row["prompt"])
        values = {name: "" if row[name] is None else str(row[name]) for name in self._names if name in row}
        tools = [] if isinstance(prompt, str) else self.tools_for(row)
        return _Content(prompt, values, frozenset(filter(self._mentions, row)), tools)

    def _render(self, content: _Content) -> str:
        prompt = content.prompt
        text = prompt_text(prompt).join(templates.fill(part, content.values, content.columns) for part in self.frame)
        if isinstance(prompt, str):
            return f"{self.system_prompt}\n\n{text}" if self.system_prompt else text
        messages = with_prompt_text(prompt, text)
        if self.system_prompt:
            if messages[0]["role"] in ("system", "developer"):
                raise UsageError(
                    "system_prompt is set, and the chats have a system message already. Keep one of them.",
                    option="system_prompt",
                )
            messages = [{"role": "system", "content": self.system_prompt}, *messages]
        continues = self.chat_template_kwargs.get("continue_final_message", True) and chats.is_continued(messages)
        if continues and not messages[-1]["content"].strip():
            messages, continues = messages[:-1], False
        tools = {"tools": content.tools} if content.tools else {}
        return self.render_chat(
            messages, add_generation_prompt=not continues, continue_final_message=continues, **tools
        )

    def render_chat(self, messages: list[Message], **options: Any) -> str:
        """With `chat_template_kwargs`. Unless `options` say otherwise, it ends with its last message."""
        ending = {"add_generation_prompt": False, "continue_final_message": False}
        return chats.render(self.tokenizer, messages, **self.chat_template_kwargs | ending | options)

    def _encode_whole(self, contents: Sequence[_Content]) -> list[list[int]]:
        texts, is_plain = [self._render(content) for content in contents], isinstance(contents[0].prompt, str)
        # A chat template writes its own special tokens.
        encoded = self.tokenizer(texts, add_special_tokens=is_plain, verbose=False)["input_ids"]
        twice = [self.tokenizer.bos_token_id] * 2  # the text began with BOS, and the tokenizer added its own
        return [ids[1:] if ids[:2] == twice else ids for ids in encoded]

    # Cutting

    def _abridged(self, content: _Content) -> _Content:
        """Without what no cut could keep. It is too long if and only if `content` is."""

        def ends(text: str) -> str:
            return abridged(self.tokenizer, text, self.max_length) if self.max_length else text

        prompt, values = content.prompt, {name: ends(text) for name, text in content.values.items()}
        if isinstance(prompt, str):
            return replace(content, prompt=ends(prompt), values=values)
        return replace(content, prompt=[each | {"content": ends(each["content"])} for each in prompt], values=values)

    def _excess(self, ids: list[int]) -> int:
        return len(ids) - self.max_length if self.max_length else 0

    def _cut(self, content: _Content, ids: list[int]) -> list[int]:
        """Shorten the longest of the texts, messages and columns, and encode again until it fits."""
        if self.truncation in ("error", "drop"):
            raise self._too_long(f"The prompt {prompt_text(content.prompt)[:40]!r}… has at least {len(ids)} tokens")
        while self._excess(ids) > 0:
            shorter = self._with_longest_shortened(content, self._excess(ids))
            if shorter == content or not (prompt_text(shorter.prompt) or any(shorter.values.values())):
                raise UsageError(
                    f"The prompt template and system prompt leave no room for content in {self.max_length} tokens. "
                    "Raise max_prompt_length, or shorten them.",
                    option="max_prompt_length",
                )
            content, ids = shorter, self._encode_whole([shorter])[0]
        return ids

    def _with_longest_shortened(self, content: _Content, excess: int) -> _Content:
        prompt, values = content.prompt, content.values
        if isinstance(prompt, str):
            longest, text = 0, prompt
        else:
            history = prompt[:-1] if chats.is_continued(prompt) else prompt  # the opening words stay whole
            turns = [index for index, message in enumerate(history) if message["role"] not in ("system", "developer")]
            _, longest = max((len(prompt[index]["content"]), index) for index in turns or [0])
            text = prompt[longest]["content"]
        name = max(values, key=lambda each: len(values[each]), default=None)
        is_left_out = len(self.frame) == 1 and text == prompt_text(prompt)
        if name is not None and (is_left_out or len(values[name]) > len(text)):
            return replace(content, values=values | {name: self._shorten(values[name], excess)})
        shorter = self._shorten(text, excess)
        return replace(content, prompt=shorter if isinstance(prompt, str) else _with_content(prompt, longest, shorter))

    def _shorten(self, text: str, excess: int) -> str:
        starts = [*token_starts(self.tokenizer, text), len(text)]
        # Cutting a message to nothing would end the search while other messages could still give way.
        keep = max(len(starts) - 1 - excess, (len(starts) - 1) // 2 if excess >= len(starts) - 1 else 0)
        head = {"right": keep, "left": 0, "middle": (keep + 1) // 2}[self.truncation]
        shorter = text[: starts[head] if head else 0].rstrip() + (" " if 0 < head < keep else "")
        shorter += text[starts[-1 - (keep - head)] :].lstrip()
        return shorter if len(shorter) < len(text) else text[1:] if self.truncation == "left" else text[:-1]


def _with_content(messages: list[Message], index: int, content: str) -> list[Message]:
    changed = list(messages)
    changed[index] = {**messages[index], "content": content}
    return changed
