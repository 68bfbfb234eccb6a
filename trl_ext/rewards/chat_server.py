"""An OpenAI-compatible server. Nothing that leaves this file holds the key."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from trl_ext.errors import UsageError, require_extra

KEY_VARIABLE = "OPENAI_API_KEY"
_SHOWN_CHARACTERS = 200
_PASSING_STATUSES = (408, 409, 429)


class NoReply(Exception):
    """A request gave no text. `is_lasting` if that looks like a mistake in the set-up, and not like a busy server."""

    def __init__(self, cause: str, is_lasting: bool = False) -> None:
        super().__init__(cause)
        self.is_lasting = is_lasting


class ChatServer:
    """Several threads may ask at once."""

    def __init__(self, base_url: str | None, key_variable: str, timeout: float, max_retries: int) -> None:
        self.url, self._key_variable = _checked_url(base_url or os.environ.get("OPENAI_BASE_URL")), key_variable
        key = _key_in(key_variable)
        require_extra("judge", "openai", "A remote judge")
        import openai

        self._has_key = bool(key)
        # A local server needs no key, but the client does.
        self._client = openai.OpenAI(base_url=self.url, api_key=key or "none", timeout=timeout, max_retries=max_retries)

    def ask(self, model: str, messages: list[Any], fields: Mapping[str, Any]) -> str:
        import openai

        try:
            reply = self._client.chat.completions.create(model=model, messages=messages, extra_body=dict(fields))
            choice = reply.choices[0]
            if isinstance(choice.message.content, str) and choice.finish_reason != "length":
                return choice.message.content
            failure = NoReply(f"the reply has no finished text (finish_reason {self.shown(choice.finish_reason)})")
        except openai.APITimeoutError:
            failure = NoReply(f"no answer within {self._client.timeout} seconds")
        except openai.APIConnectionError as error:
            failure = NoReply(f"no connection: {self.shown(error.__cause__)}", is_lasting=True)
        except (openai.AuthenticationError, openai.PermissionDeniedError) as error:  # these replies quote part of a key
            state = "was refused" if self._has_key else "is missing"
            failure = NoReply(f"status {error.status_code}, the key in {self._key_variable} {state}", is_lasting=True)
        except openai.APIStatusError as error:
            is_lasting = error.status_code < 500 and error.status_code not in _PASSING_STATUSES
            failure = NoReply(f"status {error.status_code}, {self.shown(error.response.text)}", is_lasting)
        except (openai.OpenAIError, AttributeError, LookupError, TypeError, ValueError):  # the client checks no shapes
            failure = NoReply("the reply is no chat completion", is_lasting=True)
        raise failure  # outside the handlers, so that the client's error, which has the request, is not chained to it

    def shown(self, text: object) -> str:
        """The start of what the server said, fit for a log."""
        said = str(text).replace(self._client.api_key, "[key]") if self._has_key else str(text)
        return repr(said[:_SHOWN_CHARACTERS])


def _checked_url(url: str | None) -> str:
    """There is no default host, since every prompt and completion goes there."""
    example = "such as http://localhost:8000/v1 or https://api.openai.com/v1"
    if not url:
        raise UsageError(
            f"A remote judge needs its server's address, {example}. Pass base_url (--judge_base_url), or set "
            "OPENAI_BASE_URL."
        )
    if re.search("[@?#]", url):
        raise UsageError(f"The judge's address has a login or a query. Remove it, and put the key in {KEY_VARIABLE}.")
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        is_valid = False
    if not is_valid:
        raise UsageError(f"The judge's address is no URL. Pass one {example}.")
    return url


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
