"""Reading a turn in a model's chat format: its reasoning, its answer and its tool calls."""

import copy
import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from transformers.utils.chat_parsing.response_templates import load_response_template
from trl.chat_template_utils import add_response_schema

from trl_ext.data import chats
from trl_ext.data.messages import Message, well_formed
from trl_ext.data.prompts import PromptEncoder
from trl_ext.errors import UsageError
from trl_ext.generation.texts import Decode, Written

# For a model without a parser of its own. `chats.render` asks it to call tools in this way.
_TAGS: dict[str, Any] = {
    "start_anchor_pattern": r"(?s)\A.*?(?=(?:<think>\s*)?\Z)",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>"},
        "tool_calls": {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"},
        "content": {"content": "text", "repeats": True, "join": ""},
    },
}
_QUESTION, _ANSWER, _THOUGHT = {"role": "user", "content": "?"}, "So it is.", "Let me see."
_CALL = {"name": "look_up", "arguments": {"word": "yes"}}
_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}}
_TOOLS = [{"type": "function", "function": {"name": "look_up", "description": "Looks.", "parameters": _PARAMETERS}}]
_MALFORMED = (ValueError, TypeError, KeyError, RecursionError)
_WAY_OUT = "Set the tokenizer's response_template, or use another chat template."


class ChatFormat:
    """Parses by the tokenizer's `response_template`, or else by the one that TRL has for its chat template."""

    def __init__(self, encoder: PromptEncoder, decode: Decode, stop_ids: Collection[int]) -> None:
        self._encoder, self._tokenizer, self._decode, self.stop_ids = encoder, encoder.tokenizer, decode, stop_ids
        known = copy.copy(self._tokenizer)  # the user's own is saved with the model, and stays as it is
        if not known.response_template:
            with suppress(ValueError):  # a template that TRL does not know
                add_response_schema(known)
        self._template: dict[str, Any] = known.response_template or _TAGS
        fields = {name: field for name, field in self._template["fields"].items() if name != "tool_calls"}
        self._without_calls = self._template | {"fields": fields}
        self._anchor = load_response_template(self._template).start_anchor_re
        # The parsers take a <think> block that is cut off for the answer, so `Written` reads those blocks itself.
        self._has_channels = any("think>" not in str(field) for name, field in fields.items() if name != "content")

    def read(self, context: Sequence[int], ids: list[int], tools: list[dict[str, Any]] | None = None) -> Written:
        """The turn `ids`, written after `context`. Calls are looked for only if there are `tools`."""
        if not (tools or (self._has_channels and self._anchor.search(self._tokenizer.decode(context)))):
            return Written(self._decode, context, ids, closing=self._closing)
        try:
            message = self._parse(context, ids, tools)
            # A parser completes a call that is cut off, and it would run with half of its arguments.
            if "tool_calls" in message and ids[-1] not in self.stop_ids:
                goes_on = self._parse_text(self._tokenizer.decode(context), self._tokenizer.decode(ids) + "?")
                if not goes_on.get("content", "").endswith("?"):
                    raise ValueError("The last call is not closed.")
        except _MALFORMED:
            return Written(self._decode, context, ids, is_malformed=True)
        if message["content"] not in self._decode(ids):  # the prompt ended in the answer's opening words
            message["content"] = message["content"].removeprefix(self._parse(context, [], tools)["content"])
        return Written(self._decode, context, ids, message)

    def _parse(self, context: Sequence[int], ids: list[int], tools: list[dict[str, Any]] | None) -> Message:
        hidden = {token for token in set(ids) if not self._decode([token]) and self._tokenizer.decode([token]).strip()}
        shown = [token for token in ids[:-1] if token not in hidden] + ids[-1:]  # some calls end only with the stop
        template = self._template if tools else self._without_calls
        parsed = self._tokenizer.parse_response([shown], template, prefix=list(context), tools=tools)[0]
        stop = self._tokenizer.decode([token for token in ids[-1:] if token in hidden])
        message = {"role": "assistant"} | parsed | {"content": (parsed.get("content") or "").removesuffix(stop)}
        if "tool_calls" in message:
            message["tool_calls"] = [_checked(call) for call in message["tool_calls"]]
        return dict(json.loads(well_formed(json.dumps(message, ensure_ascii=False))))

    def _parse_text(self, prefix: str, text: str) -> Message:
        return dict(self._tokenizer.parse_response(text, self._template, prefix=prefix, tools=_TOOLS))

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    # Asking the template how it writes a turn

    @cached_property
    def _closing(self) -> str:
        """The markers that stand between an answer and the stop token."""
        if not self._tokenizer.chat_template:
            return ""
        after = self._encode(self._as_turn({"content": _ANSWER})[1].partition(_ANSWER)[2])
        has_markers = any(
            self._decode([token]).strip() for token in after if token in self._tokenizer.added_tokens_decoder
        )
        return self._decode(after) if has_markers else ""

    def _as_turn(self, said: Message, **options: Any) -> tuple[str, str]:
        """The prompt, and what a model would write after it to say this."""
        prompt = self._encoder.render_chat([_QUESTION], add_generation_prompt=True, **options)
        whole = self._encoder.render_chat([_QUESTION, {"role": "assistant", "content": ""} | said], **options)
        start = next(
            (at for at, pair in enumerate(zip(prompt, whole, strict=False)) if len(set(pair)) > 1), len(prompt)
        )
        stops = "|".join(re.escape(self._tokenizer.decode([token])) for token in self.stop_ids)
        return whole[:start], "".join(re.split(f"({stops})", whole[start:])[:2])

    def fault(self) -> str | None:
        """Why the answer cannot be told from the rest of a turn."""
        prompt, turn = self._as_turn({"content": _ANSWER, "reasoning_content": _THOUGHT, "thinking": _THOUGHT})
        written = self.read(self._encode(prompt), self._encode(turn))
        if written.answer.strip() == self._decode(self._encode(_ANSWER)).strip():
            return None
        return (
            f'The chat template writes the answer "{_ANSWER}" as {written.text[:200]!r}, and neither the tokenizer '
            f"nor TRL can parse that. {_WAY_OUT}"
        )

    def check_calls(self) -> None:
        """Refuse a format in which the model's calls would go unread, or the tools' replies unseen."""
        call = {"type": "function", "function": _CALL}
        prompt, turn = self._as_turn({"tool_calls": [call | {"id": chats.call_id(0)}]}, tools=_TOOLS)
        is_told = self._template is not _TAGS or "<tool_call>" in prompt
        read = []
        with suppress(*_MALFORMED):
            read = list(map(_checked, self._parse_text(prompt, turn)["tool_calls"]))
        if not is_told or read != [call]:
            raise UsageError(f"Neither the tokenizer nor TRL can parse this chat template's tool calls. {_WAY_OUT}")
        self._encoder.encode_reply([], -1, [{"role": "tool", "name": "look_up", "content": "yes"}], self.stop_ids)


def _checked(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError("The call has no name.")
    return {"type": "function", "function": {"name": function["name"], "arguments": function.get("arguments") or {}}}
