"""TRL's `tools` as an environment: it answers each call, and ends at the first turn that makes none."""

import inspect
import json
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import DocstringParsingException, TypeHintParsingException, get_json_schema
from trl.chat_template_utils import add_response_schema, parse_response

from trl_ext.data.chats import render
from trl_ext.data.messages import Message
from trl_ext.data.prompts import PromptEncoder
from trl_ext.errors import UsageError
from trl_ext.generation.awaiting import gathered
from trl_ext.generation.environment import Step

Tool = Callable[..., Any]

_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


class Toolbox:
    """The tools, and how one model's calls of them are read. Calling it makes an environment."""

    def __init__(self, tools: Sequence[Tool], tokenizer: PreTrainedTokenizerBase) -> None:
        if not isinstance(tools, Sequence) or not all(map(callable, tools)):
            raise UsageError(f"tools is {tools!r:.60}. Pass a list of functions.")
        if not tokenizer.chat_template:
            raise UsageError("Tools are called in a chat, and the tokenizer has no chat template. Use a chat model.")
        try:
            self.schemas = [get_json_schema(tool) for tool in tools]
        except (DocstringParsingException, TypeHintParsingException) as error:
            raise UsageError(f"{error}. Give each tool type hints, and a docstring with `Args:`.") from error
        self.by_name = {schema["function"]["name"]: tool for schema, tool in zip(self.schemas, tools, strict=True)}
        if len(self.by_name) < len(tools):
            raise UsageError("Two tools have the same name, so the model could call only one. Rename the other.")
        self._tokenizer = tokenizer
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "Yes."}]
        self._end_of_turn = render(tokenizer, exchange).rpartition("Yes.")[2]  # some calls end only with it
        if not getattr(tokenizer, "response_template", None):
            with suppress(ValueError):  # a template that TRL does not know
                add_response_schema(tokenizer)

    def __call__(self) -> "ToolUse":
        return ToolUse(self)

    def check(self, encoder: PromptEncoder) -> None:
        """Refuse a chat template under which the policy would not see the tools' replies."""
        encoder.encode_reply([], self._tokenizer.eos_token_id, [{"role": "tool", "name": "tool", "content": "yes"}])

    def calls_in(self, text: str) -> list[Any]:
        """Each is a dictionary with "name" and "arguments", unless the policy wrote it wrongly."""
        if getattr(self._tokenizer, "response_template", None):
            ids = self._tokenizer.encode(text + self._end_of_turn, add_special_tokens=False)
            calls = parse_response(self._tokenizer, ids, prefix=[], tools=self.schemas).get("tool_calls")
            if calls:
                return [call["function"] for call in calls]
        return [_from_json(call) for call in _TAGGED_CALL.findall(text)]


class ToolUse:
    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self._calls = self._failures = 0

    def reset(self, seed: int, **row: Any) -> None:
        self._calls = self._failures = 0

    def step(self, text: str) -> Awaitable[Step]:
        """Plain tools run now and in this thread. Async ones run beside those of the other episodes."""
        calls = self._toolbox.calls_in(text)
        return self._reply(calls, [self._start(call) for call in calls])

    def _start(self, call: Any) -> Any:
        self._calls += 1
        try:
            if not isinstance(call, dict) or call.get("name") not in self._toolbox.by_name:
                raise ValueError(f'write JSON with "arguments", and a "name" among: {", ".join(self._toolbox.by_name)}')
            result = self._toolbox.by_name[call["name"]](**call.get("arguments", {}))
        except Exception as error:  # the policy reads it, and may try again
            return self._failed(error)
        return self._finish(result) if inspect.isawaitable(result) else result

    async def _finish(self, result: Awaitable[Any]) -> Any:
        try:
            return await result
        except Exception as error:
            return self._failed(error)

    def _failed(self, error: Exception) -> str:
        self._failures += 1
        return f"{type(error).__name__}: {error}"

    async def _reply(self, calls: list[Any], started: list[Any]) -> Step:
        replies: list[Message] = [
            {"role": "tool", "name": str(call.get("name")) if isinstance(call, dict) else "", "content": str(result)}
            for call, result in zip(calls, await gathered(started), strict=True)
        ]
        metrics = {"tool_calls": self._calls, "tool_failures": self._failures}
        made = [{"type": "function", "function": call} for call in calls if isinstance(call, dict)]
        return Step(replies, done=not calls, metrics=metrics, details={"tool_calls": made} if made else {})


def _from_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
