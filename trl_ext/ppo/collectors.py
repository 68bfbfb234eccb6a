"""Rollouts that vLLM or a user's `rollout_func` writes."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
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
from trl_ext.generation.texts import Written

_REQUIRED = ("prompt_ids", "completion_ids", "logprobs")


class VLLMCollector(Collector):
    """Asks vLLM for `group_size` completions of each distinct prompt."""

    def __init__(self, generator: Generator, trainer: GRPOTrainer, group_size: int) -> None:
        super().__init__(generator)
        self._trainer, self._group_size = trainer, group_size
        self._step_of_its_weights = -1

    def _ready(self) -> AbstractContextManager[None]:
        trainer = self._trainer
        if trainer.use_vllm and trainer.state.global_step != self._step_of_its_weights:
            trainer.vllm_generation.sync_weights()
            self._step_of_its_weights = trainer.state.global_step
        return nullcontext()

    def _complete(self, contexts: list[list[int]], decoding: Decoding, *_: object, **__: object) -> Samples:
        self.generator.check_once(contexts)  # we still score what vLLM writes
        _, completions, logps, _, candidates = self._trainer.vllm_generation.generate(
            prompts=contexts, images=None, num_generations=self._group_size
        )
        if candidates is not None:
            candidates = pad([pad([torch.tensor(each) for each in row], -1) for row in candidates], -1)
        of_the_chosen = padded_logps([[top[0] for top in row] for row in logps])
        return Samples(
            [decoding.up_to_stop(ids) for ids in completions], candidates=candidates, sampler_logps=of_the_chosen
        )


class FunctionCollector(VLLMCollector):
    """Calls TRL's `rollout_func(prompts, trainer)`, which may use vLLM. Its further results become columns."""

    def collect(self, rows: Sequence[Row], decoding: Decoding, stream: Stream, **options: Any) -> Rollout:
        function: Callable[..., dict[str, Any]] = self._trainer.rollout_func
        with self._ready():
            result = dict(function(copy.deepcopy([row["prompt"] for row in rows]), self._trainer))
        if not all(name in result for name in _REQUIRED) or len(result["completion_ids"]) != len(rows):
            raise UsageError(f"rollout_func must return {', '.join(_REQUIRED)}, with an entry for each prompt.")
        prompt_ids, completion_ids, logps = (result.pop(name) for name in _REQUIRED)
        masks = result.pop("env_mask", None) or [[1] * len(ids) for ids in completion_ids]
        self.generator.check_once(prompt_ids)
        decoding, episodes = self.generator.fitted(decoding, rows[0]["prompt"]), []
        for index, (row, prompt, ids, mask) in enumerate(zip(rows, prompt_ids, completion_ids, masks, strict=True)):
            columns = {name: value[index] if isinstance(value, list) else value for name, value in result.items()}
            own = [token for token, is_own in zip(ids, mask, strict=True) if is_own]
            turn = Turn(Written(self.generator.decode, prompt, own), decoding.has_stopped(ids))
            episodes.append(Episode(row | columns, prompt, ids, mask, [turn]))
        return Rollout(
            episodes, samples=Samples(completion_ids, sampler_logps=None if logps is None else padded_logps(logps))
        )


def padded_logps(logps: Sequence[Sequence[float | None]]) -> torch.Tensor:
    return pad([torch.tensor([torch.nan if logp is None else logp for logp in row]) for row in logps], 0.0)
