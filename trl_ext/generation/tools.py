"""TRL's tools and environments as episodes: each call is answered, and the first turn that makes none is the last."""

import asyncio
import inspect
import math
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_template_utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from trl_ext.data.messages import Message, well_formed
from trl_ext.data.prompts import PromptEncoder
from trl_ext.data.tokens import abridged, token_starts
from trl_ext.errors import UsageError
from trl_ext.generation.environment import Step
from trl_ext.generation.texts import Written

Tool = Callable[..., Any]

_ROOM_FOR_MARKERS = 64  # tokens that a template puts around a reply


def schemas_of(tools: Sequence[Tool]) -> dict[str, dict[str, Any]]:
    """By name."""
    if not isinstance(tools, Sequence) or not all(map(callable, tools)):
        raise UsageError(f"tools is {tools!r:.60}. Pass a list of functions.")
    try:
        schemas = {schema["function"]["name"]: schema for schema in map(get_json_schema, tools)}
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise UsageError(f"{error}. Give each tool type hints, and a docstring with `Args:`.") from error
    if len(schemas) < len(tools):
        raise UsageError("Two tools have the same name, so the model could call only one. Rename the other.")
    return schemas


def methods_of(environment: object) -> list[Tool]:
    """The tools of one of TRL's environments."""
    names = (name for name, _ in inspect.getmembers(type(environment), inspect.isfunction))
    return [getattr(environment, name) for name in names if name[0] != "_" and name not in ("reset", "get_reward")]


@dataclass(frozen=True)
class ToolLimits:
    seconds: float = 60.0
    reply_tokens: int = 4096
    rounds: int | None = None
    """The most turns whose calls are run."""


class ToolUse:
    """One episode's calls. A failure is a reply like any other: the policy reads it, and may try again."""

    def __init__(self, tools: Mapping[str, Tool], limits: ToolLimits, encoder: PromptEncoder) -> None:
        self._tools, self._limits, self._encoder = tools, limits, encoder
        self._rounds = self._calls = self._failures = 0

    def step(self, written: Written, length: int) -> Awaitable[Step]:
        """Plain tools run now and in this thread, and async ones beside those of the other episodes.

        `length` is the episode's, in tokens.
        """
        calls = [call["function"] for call in written.message.get("tool_calls", ())]
        if written.is_malformed:
            calls = [{"name": "unknown"}]
        if self._rounds == self._limits.rounds:
            calls = []
        self._rounds += 1
        self._calls += len(calls)
        room = ((self._encoder.max_length or math.inf) - length) / max(len(calls), 1) - _ROOM_FOR_MARKERS
        return self._reply(written, calls, [self._start(call) for call in calls], room)

    def _start(self, call: dict[str, Any]) -> Any:
        if "arguments" not in call or call["name"] not in self._tools:
            return ValueError(f'write a whole call, with its "arguments" and a "name" among: {", ".join(self._tools)}')
        try:
            with _time_limit(self._limits.seconds):
                result = self._tools[call["name"]](**call["arguments"])
                return self._finish(result) if inspect.isawaitable(result) else str(result)
        except _TimeIsUp:
            return self._timed_out()
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return error

    async def _finish(self, result: Awaitable[Any]) -> str | BaseException:
        try:
            async with asyncio.timeout(self._limits.seconds) as limit:
                return str(await result)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return self._timed_out() if limit.expired() else error

    def _timed_out(self) -> TimeoutError:
        return TimeoutError(f"no reply within {self._limits.seconds:g} seconds")

    async def _reply(self, written: Written, calls: list[dict[str, Any]], started: list[Any], room: float) -> Step:
        replies: list[Message] = []
        found, results = [], await asyncio.gather(*(_settled(each) for each in started))
        for call, result in zip(calls, results, strict=True):
            text = self._fitted(result if isinstance(result, str) else f"{type(result).__name__}: {result}", room)
            replies.append({"role": "tool", "name": call["name"], "content": text})
            found += [text] * isinstance(result, str)
        self._failures += len(calls) - len(found)
        metrics = {"tool_calls": self._calls, "tool_failures": self._failures}
        details = {"tool_calls": written.message.get("tool_calls", []), "tool_replies": found} if calls else {}
        return Step(replies, done=not calls, metrics=metrics, details=details)

    def _fitted(self, text: str, room: float) -> str:
        """A reply that would not fit leaves half of the `room`, for further turns."""
        tokenizer, most, text = self._encoder.tokenizer, self._limits.reply_tokens, well_formed(text)
        starts = token_starts(tokenizer, abridged(tokenizer, text, most))
        if len(starts) <= min(most, max(room, _ROOM_FOR_MARKERS)):
            return text
        end = starts[int(min(most, max(room / 2, 0)))]
        return f"{text[:end]}\n[{len(text) - end} more characters are cut]"


async def _settled(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


class _TimeIsUp(BaseException):
    """Passes a tool's own `except Exception`."""


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """By a signal. A thread could not be stopped, and tools that hold a database or a browser work in no other."""
    if threading.current_thread() is not threading.main_thread():  # only that one gets signals
        yield
        return

    def interrupt(*_: object) -> None:
        raise _TimeIsUp

    handler = signal.signal(signal.SIGALRM, interrupt)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds, 1.0)  # again, if the tool swallows it
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)
