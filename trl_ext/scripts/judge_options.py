"""The flags of `remote:MODEL`."""

import json
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

from trl_ext.errors import UsageError
from trl_ext.options.fields import option
from trl_ext.rewards.chat_server import KEY_VARIABLE
from trl_ext.rewards.remote_judge import SCOPES


@dataclass(kw_only=True)
class RemoteJudgeOptions:
    """Each is an argument of `RemoteJudgeInstructor`, after "judge_"."""

    judge_base_url: str | None = option(
        None, "The address of remote:MODEL's server, such as http://localhost:8000/v1. By default, OPENAI_BASE_URL."
    )
    judge_rubric_column: str | None = option(
        None, "The column of each row's own rubric for remote:MODEL: a text, or a list of criteria with weights."
    )
    judge_scope: str = option("sentence", "What remote:MODEL grades: each sentence, or the whole text.", choices=SCOPES)
    judge_max_score: float = option(10.0, "remote:MODEL scores from 0 to this.", above=0)
    judge_columns: list[str] = option([], "Columns that remote:MODEL reads beside the prompt.")
    judge_request_kwargs: dict[str, Any] | str | None = option(
        None, "Further fields of each request to remote:MODEL, such as max_tokens. A null leaves one out."
    )
    judge_key_variable: str = option(
        KEY_VARIABLE,
        f"The variable that holds remote:MODEL's key. {KEY_VARIABLE} goes only to OpenAI or OPENAI_BASE_URL.",
    )
    judge_concurrency: int = option(32, "The most requests to remote:MODEL at once, from each rank.", low=1)
    judge_timeout: float = option(
        60.0, "Seconds for each try of remote:MODEL, counted from its latest answer to any request.", above=0
    )
    judge_retries: int = option(3, "Further tries of a request to remote:MODEL that fails.", low=0)
    judge_max_unreadable: float = option(
        0.2, "Past this share of requests to remote:MODEL that give no score, the run saves and stops.", low=0, high=1
    )

    def remote_arguments(self) -> dict[str, Any]:
        given = {name.removeprefix("judge_"): getattr(self, name) for name in REMOTE_OPTIONS}
        extra = self.judge_request_kwargs or {}
        with suppress(ValueError):  # text that is no JSON is refused below
            extra = json.loads(extra) if isinstance(extra, str) else extra
        if not isinstance(extra, dict):
            raise UsageError(
                """--judge_request_kwargs is no JSON object. Write it like '{"max_tokens": 200}'.""",
                option="judge_request_kwargs",
            )
        return given | {"request_kwargs": extra}


REMOTE_OPTIONS = tuple(spec.name for spec in fields(RemoteJudgeOptions))
