"""Rollouts that vLLM or a user's `rollout_func` writes."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import Any

import torch
from trl import GRPOTrainer
from trl.trainer.utils import pad

from trl_ext.errors import UsageError
from trl_ext.generation.collector import Collector, Stream
from trl_ext.generation.decoding import Decoding
from trl_ext.generation.episodes import Episode, Row, Turn
from trl_ext.generation.generator import Generator
from trl_ext.generation.rollout import Rollout
from trl_ext.generation.sampling import Samples
from trl_ext.models.ranks import on_any_rank
from trl_ext.ppo.vllm_engine import Draw, VLLMEngine

_REQUIRED = ("prompt_ids", "completion_ids", "logprobs")


class VLLMCollector(Collector):
    """Has vLLM write each turn. Rows come in groups of `group_size` that share a prompt."""

    def __init__(self, engine: VLLMEngine, group_size: int, generator: Generator, *episodes: Any) -> None:
        super().__init__(generator, *episodes)
        self._engine = engine
        self._group_size = 1 if self.has_environment else group_size  # an environment tells each row something else

    def collect(self, rows: Sequence[Row], decoding: Decoding, stream: Stream, **_: Any) -> Rollout:
        drawn: dict[int, list[Draw]] = {place: [] for place in stream.places}
        rollout = super().collect(rows, decoding, stream, drawn=drawn)
        in_place = [_in_place(draws, episode) for draws, episode in zip(drawn.values(), rollout.episodes, strict=True)]
        logps, candidates = padded_logps([[draw.logp for draw in row] for row in in_place]), None
        if self._engine.gives_candidates:
            candidates = padded_candidates([[draw.candidates for draw in row] for row in in_place])
        return replace(rollout, samples=Samples([], candidates=candidates, sampler_logps=logps))

    def _ready(self) -> AbstractContextManager[None]:
        return self._engine.awake()

    def _on_any_rank(self, flag: bool) -> bool:
        """A server, and an engine that spans several GPUs, take the prompts of their ranks together."""
        return on_any_rank(self.generator.accelerator, flag)

    def _complete(
        self, contexts: list[list[int]], decoding: Decoding, streams: Sequence[Sequence[int]], **options: Any
    ) -> Samples:
        self.generator.check_once(contexts)  # we still score what vLLM writes
        number, _, turn = streams[0]
        with self._engine.sampling(decoding, number, turn):
            written = self._engine.write(contexts, self._group_size)
        completions = [decoding.up_to_stop([draw.token for draw in draws]) for draws in written]
        for (_, place, _), ids, draws in zip(streams, completions, written, strict=True):
            options["drawn"][place] += draws[: len(ids)]
        return Samples(completions)


def _in_place(draws: list[Draw], episode: Episode) -> list[Draw]:
    """One for each of the episode's tokens. What its rank wrote after its end, to keep step, is left over."""
    own = iter(draws)
    tokens = zip(episode.completion_ids, episode.own_mask, strict=True)
    return [next(own) if is_own else Draw(token, 0.0, [token]) for token, is_own in tokens]


class FunctionCollector(Collector):
    """Calls TRL's `rollout_func(prompts, trainer)`, which may use vLLM. Its further results become columns."""

    def __init__(self, trainer: GRPOTrainer, engine: VLLMEngine | None, generator: Generator) -> None:
        super().__init__(generator)
        self._trainer, self._engine = trainer, engine

    def collect(self, rows: Sequence[Row], decoding: Decoding, stream: Stream, **options: Any) -> Rollout:
        function: Callable[..., dict[str, Any]] = self._trainer.rollout_func
        decoding, episodes = self.generator.fitted(decoding, rows[0]["prompt"]), []
        with ExitStack() as stack:
            if self._engine:
                stack.enter_context(self._engine.awake())
                stack.enter_context(self._engine.sampling(decoding, stream.number, 0))
            result = dict(function(copy.deepcopy([row["prompt"] for row in rows]), self._trainer))
        if not all(name in result for name in _REQUIRED) or len(result["completion_ids"]) != len(rows):
            raise UsageError(f"rollout_func must return {', '.join(_REQUIRED)}, with an entry for each prompt.")
        prompt_ids, completion_ids, logps = (result.pop(name) for name in _REQUIRED)
        masks = result.pop("env_mask", None) or [[1] * len(ids) for ids in completion_ids]
        self.generator.check_once(prompt_ids)
        if logps is None and self._engine:  # nothing to correct
            logps = [[None] * len(ids) for ids in completion_ids]
        for index, (row, prompt, ids, mask) in enumerate(zip(rows, prompt_ids, completion_ids, masks, strict=True)):
            columns = {name: value[index] if isinstance(value, list) else value for name, value in result.items()}
            own = [token for token, is_own in zip(ids, mask, strict=True) if is_own]
            turn = Turn(self.generator.format.read(prompt, own), decoding.has_stopped(ids))
            episodes.append(Episode(row | columns, prompt, ids, mask, [turn]))
        return Rollout(
            episodes, samples=Samples(completion_ids, sampler_logps=None if logps is None else padded_logps(logps))
        )


def padded_logps(logps: Sequence[Sequence[float | None]]) -> torch.Tensor:
    return pad([torch.tensor([torch.nan if logp is None else logp for logp in row]) for row in logps], 0.0)


def padded_candidates(candidates: Sequence[Sequence[Sequence[int]]]) -> torch.Tensor:
    """`(batch, tokens, candidates)`, padded with -1."""
    return pad([pad([torch.tensor(each) for each in row], -1) for row in candidates], -1)
