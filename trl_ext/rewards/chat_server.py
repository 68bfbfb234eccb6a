"""An OpenAI-compatible server. Nothing that leaves this file holds the key."""

import asyncio
import os
import re
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from trl.trainer.utils import start_event_loop_in_daemon

from trl_ext.errors import UsageError, about_option, require_extra

KEY_VARIABLE, _URL_VARIABLE = "OPENAI_API_KEY", "OPENAI_BASE_URL"
_OPENAI_URL = "https://api.openai.com/v1"
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_SHOWN_CHARACTERS = 200
_PASSING_STATUSES = (408, 409, 429)
_REFUSING_STATUSES = (400, 422, 500)  # some servers report a chat template's refusal as their own fault


@dataclass(frozen=True)
class NoReply:
    """A request gave no text. `is_lasting` if that looks like a mistake in the set-up, and not like a busy server."""

    cause: str
    is_lasting: bool = False
    may_be_refusal: bool = False
    """The server might answer the same question, were it asked in a plainer way."""


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Not that of users' async rewards, which could then not wait for a judge."""
    _, loop, ready = start_event_loop_in_daemon(name="trl_ext judge")
    ready.wait()
    return loop


class ChatServer:
    """Requests run on an event loop, since a thread cannot be stopped while a server trickles its reply."""

    def __init__(self, base_url: str | None, key_variable: str, timeout: float, retries: int, concurrency: int) -> None:
        self.url = _checked_url(base_url or os.environ.get(_URL_VARIABLE))
        self._key = _key_in(key_variable)
        self._key_state = f"the key in {key_variable} {'was refused' if self._key else 'is missing'}"
        if key_variable == KEY_VARIABLE and not _owns_default_key(self.url):
            self._key = ""
            self._key_state = (
                f"{KEY_VARIABLE} goes only to the host of {_URL_VARIABLE} or else to OpenAI, and over HTTPS or "
                "loopback. Export this server's key under another name, and pass key_variable (--judge_key_variable)"
            )
        require_extra("judge", "openai", "A remote judge")
        import openai

        # A local server needs no key, but the client does.
        self._client = openai.AsyncOpenAI(
            base_url=self.url, api_key=self._key or "none", timeout=None, max_retries=retries
        )
        self._timeout, self._retries, self._slots = timeout, retries, asyncio.Semaphore(concurrency)
        self._deadlines: set[asyncio.Timeout] = set()

    def ask(self, model: str, messages: list[Any], fields: Mapping[str, Any]) -> Future[str | NoReply]:
        """Cancel the future to give the request up."""
        return asyncio.run_coroutine_threadsafe(self._ask_in_time(model, messages, fields), _event_loop())

    async def _ask_in_time(self, model: str, messages: list[Any], fields: Mapping[str, Any]) -> str | NoReply:
        async with self._slots:
            for _ in range(self._retries + 1):
                deadline = asyncio.timeout(self._timeout)
                try:
                    async with deadline:
                        self._deadlines.add(deadline)
                        return await self._ask(model, messages, fields)
                except TimeoutError:
                    continue
                finally:
                    self._deadlines.discard(deadline)
        return NoReply(
            f"no answer within {self._timeout:g} seconds; if the server is only slow, raise timeout (--judge_timeout) "
            "or lower concurrency (--judge_concurrency)"
        )

    def _restart_clocks(self) -> None:
        """A server that has just answered is at work, so the other requests may only be waiting in its queue."""
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(asyncio.get_running_loop().time() + self._timeout)

    async def _ask(self, model: str, messages: list[Any], fields: Mapping[str, Any]) -> str | NoReply:
        """The client's errors hold the request, and so the key. None of them is passed on."""
        import openai

        try:
            reply = await self._client.chat.completions.create(model=model, messages=messages, extra_body=dict(fields))
            self._restart_clocks()
            choice = reply.choices[0]
            text, is_cut = choice.message.content, choice.finish_reason == "length"
            if isinstance(text, str) and text and not is_cut:
                return text
            # Under a schema, a server may take a reasoning model's whole reply for its reasoning.
            cause = f"the reply has no finished text (finish_reason {self.shown(choice.finish_reason)})"
            return NoReply(cause, may_be_refusal=not is_cut)
        except openai.APIConnectionError as error:
            return NoReply(f"no connection: {self.shown(error.__cause__)}", is_lasting=True)
        except (openai.AuthenticationError, openai.PermissionDeniedError) as error:  # these replies quote part of a key
            return NoReply(f"status {error.status_code}, {self._key_state}", is_lasting=True)
        except openai.APIStatusError as error:
            status = error.status_code
            is_lasting = status < 500 and status not in _PASSING_STATUSES
            said = self.shown(error.response.text)
            return NoReply(f"status {status}, {said}", is_lasting, may_be_refusal=status in _REFUSING_STATUSES)
        except (openai.OpenAIError, AttributeError, LookupError, TypeError, ValueError):  # the client checks no shapes
            return NoReply("the reply is no chat completion", is_lasting=True)

    def shown(self, text: object) -> str:
        """The start of what the server said, fit for a log."""
        said = str(text).replace(self._key, "[key]") if self._key else str(text)
        return repr(said[:_SHOWN_CHARACTERS])


@about_option("judge_base_url")
def _checked_url(url: str | None) -> str:
    """There is no default host, since every prompt and completion goes there."""
    example = "such as http://localhost:8000/v1 or https://api.openai.com/v1"
    if not url:
        raise UsageError(
            f"A remote judge needs its server's address, {example}. Pass base_url (--judge_base_url), or set "
            "OPENAI_BASE_URL."
        )
    if re.search("[@?#]", url):
        raise UsageError(
            "The judge's address has a login or a query. Remove it, export the key, and pass the variable's name as "
            "key_variable (--judge_key_variable)."
        )
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        is_valid = False
    if not is_valid:
        raise UsageError(f"The judge's address is no URL. Pass one {example}.")
    return url


def _owns_default_key(url: str) -> bool:
    """That key is in many environments for other programs' sake, and is meant for the server that they would ask."""
    asked, owner = urlsplit(url), urlsplit(os.environ.get(_URL_VARIABLE) or _OPENAI_URL)
    is_private = asked.scheme == "https" or asked.hostname in _LOOPBACK
    return is_private and asked.netloc.lower() == owner.netloc.lower()


@about_option("judge_key_variable")
def _key_in(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not key and variable != KEY_VARIABLE:  # not quoted, since it may be the key itself
        raise UsageError(
            "The environment has no variable of the name in key_variable (--judge_key_variable). Export the key, and "
            "pass the variable's name."
        )
    if not re.fullmatch(r"[!-~]*", key):
        raise UsageError(f"The key in {variable} has a space or a character that no header can carry. Copy it again.")
    return key
