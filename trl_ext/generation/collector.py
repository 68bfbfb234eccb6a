"""From rows of data to a rollout. The episodes are played side by side: the policy writes one turn of all at once."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from trl_ext.data.prompts import Prompt, prompt_text, with_prompt_text
from trl_ext.errors import UsageError
from trl_ext.generation.decoding import Decoding
from trl_ext.generation.environment import Observation
from trl_ext.generation.episodes import Episode, Row, Turn
from trl_ext.generation.generator import Generator
from trl_ext.generation.pool import Environments
from trl_ext.generation.rollout import Rollout
from trl_ext.generation.sampling import Samples
from trl_ext.models.fast.caches import TurnCache


@dataclass(frozen=True)
class Stream:
    """Names the random numbers of a batch."""

    number: int
    """The rollout's."""
    places: Sequence[int]
    """Where each row stands among those of all ranks."""
    seeds: Sequence[int]
    """For each row's environment."""
    first_turn: int = 0

    @staticmethod
    def of_groups(seed: int, number: int, places: range, group_size: int) -> "Stream":
        """A group's episodes share their environment's seed."""
        groups = [np.random.SeedSequence([seed, number, place // group_size]) for place in places]
        return Stream(number, places, [int(group.generate_state(1)[0]) for group in groups])


@dataclass(frozen=True)
class _Cue:
    """What the policy reads for its next turn of one episode."""

    observation: Observation
    context: list[int]
    unread: list[int]
    """The part of `context` that the episode does not hold yet."""


class Collector:
    """Samples from the policy in this process."""

    def __init__(
        self,
        generator: Generator,
        environments: Environments | None = None,
        max_turns: int = 1,
        keep_history: bool = True,
    ) -> None:
        self.generator, self.environments = generator, environments or Environments()
        self.has_environment = self.environments.exist
        self._max_turns, self._keep_history = max_turns, keep_history

    def collect(self, rows: Sequence[Row], decoding: Decoding, stream: Stream, **options: Any) -> Rollout:
        """An episode for each row. `options` are those of `sample`."""
        generator, environments = self.generator, self.environments
        decoding = generator.fitted(decoding, rows[0]["prompt"])
        observations = environments.reset(rows, stream.seeds, generator.encoder)
        prompt_ids = self._encode(rows, observations)
        episodes = [
            Episode(row, prompt_ids[index], has_tools=index in environments.uses) for index, row in enumerate(rows)
        ]
        cues = {index: _Cue(observations[index], ids, []) for index, ids in enumerate(prompt_ids)}
        turn_cache = TurnCache()
        if self.has_environment and self._max_turns > 1 and self._keep_history:
            options["turn_cache"] = turn_cache
        with self._ready():
            for turn in range(self._max_turns):
                if not self._on_any_rank(bool(cues)):
                    break
                # A rank whose episodes have ended writes on, for the sake of the others.
                contexts = {index: cue.context for index, cue in cues.items()} or {0: prompt_ids[0]}
                streams = [(stream.number, stream.places[index], stream.first_turn + turn) for index in contexts]
                samples = self._complete(list(contexts.values()), decoding, streams, **options)
                playing = list(cues)
                cues = self._take_turns(episodes, cues, samples.completion_ids, decoding, turn + 1 == self._max_turns)
                turn_cache.keep([row for row, index in enumerate(playing) if index in cues])
        if not self.has_environment:
            return Rollout(episodes, samples=samples)
        return Rollout(episodes, True, environments=environments.in_use if environments.classes else None)

    def _take_turns(
        self, episodes: list[Episode], cues: dict[int, _Cue], ids: list[list[int]], decoding: Decoding, is_last: bool
    ) -> dict[int, _Cue]:
        """Add what the policy wrote, and the environments' replies. Gives the cues of the episodes that go on."""
        read, tools_for = self.generator.format.read, self.environments.tools_for
        written = {
            index: read(cue.context, own, tools_for(episodes[index].row) if episodes[index].has_tools else None)
            for (index, cue), own in zip(cues.items(), ids, strict=False)
        }
        steps = self.environments.step(written, {row: len(cues[row].context) + len(written[row].ids) for row in cues})
        next_cues = {}
        for (index, cue), step in zip(cues.items(), steps, strict=True):
            turn = Turn(written[index], decoding.has_stopped(written[index].ids), cue.observation, step)
            episodes[index].add(turn, cue.unread)
            next_cue = None if step.done or is_last else self._cue(episodes[index], step.observation)
            if next_cue:
                next_cues[index] = next_cue
        return next_cues

    def _cue(self, episode: Episode, observation: Observation) -> _Cue | None:
        """None for an episode that has outgrown the limit on prompts."""
        encoder, prompt = self.generator.encoder, episode.row["prompt"]
        if isinstance(observation, list) and (isinstance(prompt, str) or not self._keep_history):
            raise UsageError("Messages as an observation need a chat as the prompt, and keep_history. Return text.")
        if not self._keep_history:
            (context,) = self._encode([episode.row], [str(observation)])
            return _Cue(observation, context, context)
        unread = encoder.encode_reply(prompt, episode.completion_ids[-1], observation, self.generator.format.stop_ids)
        context = episode.prompt_ids + episode.completion_ids + unread
        return _Cue(observation, context, unread) if len(context) <= (encoder.max_length or math.inf) else None

    def _encode(self, rows: Sequence[Row], observations: Sequence[str]) -> list[list[int]]:
        told = [
            row | {"prompt": _with_observation(row["prompt"], each)}
            for row, each in zip(rows, observations, strict=True)
        ]
        encoded = self.generator.encoder.encode_rows(told)
        if not all(encoded):
            raise UsageError('The policy has nothing to read. Give it a "prompt", or an environment\'s observation.')
        return encoded

    # What another way of sampling replaces

    def _ready(self) -> AbstractContextManager[None]:
        return self.generator.ready()

    def _on_any_rank(self, flag: bool) -> bool:
        return self.generator.on_any_rank(flag)

    def _complete(
        self, contexts: list[list[int]], decoding: Decoding, streams: Sequence[Sequence[int]], **options: Any
    ) -> Samples:
        return self.generator.complete(contexts, decoding, streams, **options)


def _with_observation(prompt: Prompt, observation: str) -> Prompt:
    if isinstance(prompt, str):
        return prompt + observation
    if not observation:
        return prompt
    if prompt[-1]["role"] == "user":
        return with_prompt_text(prompt, prompt_text(prompt) + observation)
    return [*prompt, {"role": "user", "content": observation}]
