"""A judge behind an HTTP endpoint."""

import logging
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, as_completed
from itertools import combinations, compress
from typing import Any

from trl_ext.data.prompts import Prompt
from trl_ext.errors import RewardError, UsageError, worded
from trl_ext.generation.texts import Completion
from trl_ext.rewards.chat_server import KEY_VARIABLE, ChatServer, NoReply
from trl_ext.rewards.instructor import Instructor
from trl_ext.rewards.judge_messages import judge_messages, read_score, reply_format
from trl_ext.rewards.rubrics import Criterion, read_rubric, weighted_grade
from trl_ext.rewards.sentences import find_payable
from trl_ext.rewards.texts import get_column

logger = logging.getLogger(__name__)

SCOPES = ("sentence", "text")
_FEWEST_COUNTED = 50  # among fewer requests, bad luck alone would pass the share
_OWN_KEYS = ("prompt", "response", "response_so_far", "sentence")
_OWN_FIELDS = ("model", "messages", "stream")
_SYSTEM_ROLE = "a system message"

Material = dict[str, Any]
Question = tuple[str, Material]
"""A rubric, and what is graded by it."""
Place = tuple[int, int, int]
"""Of a question: its row, its step and its criterion."""


class RemoteJudgeInstructor(Instructor):
    """Asks a model on any OpenAI-compatible server to grade each sentence, or the whole text, by a rubric.

    Args:
        model: The model's name on the server.
        rubric: What makes a high score, for rows without a rubric of their own.
        rubric_column: The column of each row's own rubric (docs/instructors.md). Without `rubric`, it is "rubric".
        base_url: The server's address, such as "http://localhost:8000/v1". If None, `OPENAI_BASE_URL`.
        scope: "sentence" sends a request for each sentence, and "text" one for each completion.
        max_score: The judge scores from 0 to this.
        columns: Columns that the judge reads beside the prompt, such as a reference answer.
        request_kwargs: Fields to add to each request, or to replace. None leaves a field out.
        key_variable: The environment variable that holds the key.
        concurrency: The most requests at once, on each rank.
        timeout: Seconds for each try, up to its reply's last byte. They start anew whenever the server answers this
            rank, so a wait in its queue does not count.
        retries: Further tries after a timeout, a lost connection, or a status of 429 or 5xx.
        max_unreadable: The share of requests, over at least 50, that may give no score. Past it, `PPOTrainer` saves and
            stops, and a direct call raises.
    """

    averages = True
    can_fork = False

    def __init__(
        self,
        model: str,
        rubric: str | None = None,
        *,
        rubric_column: str | None = None,
        base_url: str | None = None,
        scope: str = "sentence",
        max_score: float = 10,
        columns: Sequence[str] = (),
        request_kwargs: Mapping[str, Any] | None = None,
        key_variable: str = KEY_VARIABLE,
        concurrency: int = 32,
        timeout: float = 60.0,
        retries: int = 3,
        max_unreadable: float = 0.2,
    ) -> None:
        self.rubric_column = rubric_column or ("rubric" if rubric is None else None)
        self.model, self.rubric, self.scope, self.max_score = model, rubric, scope, float(max_score)
        self.columns = [columns] if isinstance(columns, str) else list(columns)
        self.request_kwargs = dict(request_kwargs or {})
        needs = {
            "a rubric that is a text": rubric is None or (isinstance(rubric, str) and rubric.strip()),
            'scope to be "sentence" or "text"': scope in SCOPES,
            "max_score and timeout above 0": 0 < max_score < math.inf and 0 < timeout < math.inf,
            "a whole concurrency of 1 or more": isinstance(concurrency, int) and concurrency >= 1,
            "whole retries of 0 or more": isinstance(retries, int) and retries >= 0,
            "max_unreadable from 0 to 1": 0 <= max_unreadable <= 1,
            f"columns that are not named {', '.join(_OWN_KEYS)}": not set(self.columns).intersection(_OWN_KEYS),
            f"request_kwargs without {', '.join(_OWN_FIELDS)}": not self.request_kwargs.keys() & set(_OWN_FIELDS),
        }
        for need, is_met in needs.items():
            if not is_met:
                raise UsageError(f"A remote judge needs {need}. Change that argument.")
        self._server = ChatServer(base_url, key_variable, timeout, retries, concurrency)
        self._allowed_share = max_unreadable
        self._default_fields = {"temperature": 0, "response_format": reply_format(self.max_score)}
        self._refused: tuple[str, ...] = ()
        self._asked = self._unreadable = 0
        self._fault: str | None = None
        self.has_given_up = False
        """Whether the latest batch passed `max_unreadable`, so that none of it was scored."""
        self._try_once()

    def split(self, text: str) -> list[str]:
        return [text] if self.scope == "text" else super().split(text)

    def score_sentences(
        self, prompts: list[Prompt], sentences: list[list[str]], **columns: Any
    ) -> list[list[float] | None]:
        cells = {name: get_column(columns, name, self, "other columns (--judge_columns)") for name in self.columns}
        rubrics = self._rubrics(columns, len(prompts))
        questions: dict[Place, Question] = {}
        for row, (prompt, pieces) in enumerate(zip(prompts, sentences, strict=True)):
            given = {"prompt": prompt} | {name: column[row] for name, column in cells.items()}
            for step in compress(range(len(pieces)), find_payable(pieces)):
                material = given | self._graded("".join(pieces[:step]), pieces[step])
                questions |= {(row, step, index): (each.text, material) for index, each in enumerate(rubrics[row])}
        grades = self._grade_all(questions)
        lost = {place[0] for place in questions.keys() - grades.keys()}
        results: list[list[float] | None] = []
        for row, (pieces, rubric) in enumerate(zip(sentences, rubrics, strict=True)):
            by_step = (
                [grades.get((row, step, index), 0.0) for index in range(len(rubric))] for step in range(len(pieces))
            )
            shares = [weighted_grade(rubric, each) / len(pieces) for each in by_step]
            results.append(None if row in lost or self.has_given_up else shares)
        return results

    def _rubrics(self, columns: dict[str, Any], count: int) -> list[list[Criterion]]:
        if not self.rubric_column:
            return [[Criterion(str(self.rubric))]] * count
        cells = get_column(columns, self.rubric_column, self, "a rubric (--judge_rubric), or another rubric_column")
        return [read_rubric(cell, self.rubric_column, self.rubric) for cell in cells]

    def __call__(self, prompts: list[Prompt], completions: list[Completion], **columns: Any) -> list[float | None]:
        totals = super().__call__(prompts, completions, **columns)
        if fault := self.take_fault():
            raise RewardError(fault)
        return totals

    def take_fault(self) -> str | None:
        """Why the run should stop, if it should. It is told once."""
        fault, self._fault = self._fault, None
        return fault

    def _graded(self, before: str, piece: str) -> Material:
        return {"response": piece} if self.scope == "text" else {"response_so_far": before, "sentence": piece.strip()}

    def _try_once(self) -> None:
        """Leave out as few of our own choices as the server demands. Its refusal may be worded in any way."""
        question = self.rubric or "High if it is polite.", {"prompt": "Say hello."} | self._graded("", "Hello.")
        optional = [*(name for name in self._default_fields if name not in self.request_kwargs), _SYSTEM_ROLE]
        for refused in (each for size in range(len(optional) + 1) for each in combinations(optional, size)):
            self._refused = refused
            reply = self._ask(question).result()
            if not (isinstance(reply, NoReply) and reply.may_be_refusal):
                break
        else:
            self._refused = ()
        if self._refused:
            logger.info('The judge "%s" is asked without %s, which it refuses.', self.model, " or ".join(self._refused))
        outcome = self._read(reply, question[1])
        if isinstance(outcome, NoReply) and outcome.is_lasting:
            raise UsageError(
                f'The judge "{self.model}" at {self._server.url} failed a trial request: {outcome.cause}. Check '
                "that the server runs, and its address (most end in /v1), the model's name, the key and request_kwargs."
            )
        if isinstance(outcome, NoReply):
            logger.warning('The judge "%s" gave no score in a trial request: %s.', self.model, outcome.cause)

    def _ask(self, question: Question) -> Future[str | NoReply]:
        rubric, material = question
        messages = judge_messages(rubric, self.scope, self.max_score, material, _SYSTEM_ROLE not in self._refused)
        fields = self._default_fields | dict.fromkeys(self._refused) | self.request_kwargs
        return self._server.ask(self.model, messages, {name: each for name, each in fields.items() if each is not None})

    def _read(self, reply: str | NoReply, material: Material) -> float | NoReply:
        if isinstance(reply, NoReply):
            return reply
        written = "".join(material.get(key, "") for key in _OWN_KEYS[1:])
        score = read_score(reply, self.max_score, written)
        if score is None:
            return NoReply(f"no score from 0 to {self.max_score:g} in {self._server.shown(reply)}")
        return score

    def _grade_all(self, questions: dict[Place, Question]) -> dict[Place, float]:
        """Once too many are unreadable, the rest are not sent: a dead server would cost each of them its timeouts."""
        if self._asked >= _FEWEST_COUNTED or self.has_given_up:
            self._asked = self._unreadable = 0
        self._asked += len(questions)
        allowed = self._allowed_share * max(self._asked, _FEWEST_COUNTED)
        grades: dict[Place, float] = {}
        failures: list[str] = []
        places = {self._ask(question): place for place, question in questions.items()}
        try:
            for future in as_completed(places):
                outcome = self._read(future.result(), questions[places[future]][1])
                if not isinstance(outcome, NoReply):
                    grades[places[future]] = outcome
                    continue
                failures.append(outcome.cause)
                self._unreadable += 1
                if self._unreadable > allowed:
                    break
        finally:
            for future in reversed(places):  # else a request's end would let one that waits begin
                future.cancel()
        self.has_given_up = self._unreadable > allowed
        judge = f'The judge "{self.model}"'
        if self.has_given_up:
            self._fault = (
                f"{judge} gave no score in at least {self._unreadable} of {self._asked} requests, which is over "
                f"max_unreadable={self._allowed_share:g}. The last: {failures[-1]}. Mend the server or the rubric, or "
                "raise max_unreadable (--judge_max_unreadable)."
            )
            logger.warning("%s Nothing of this batch is scored.", worded(self._fault))
        elif failures:
            message = "%s gave no score in %d of %d requests. The last: %s."
            logger.warning(message, judge, len(failures), len(questions), failures[-1])
        return grades
