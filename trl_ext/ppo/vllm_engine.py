"""TRL's vLLM wrapper, with the policy's present weights, our sampling options and the run's seed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import TrainerCallback

from trl_ext.errors import UsageError
from trl_ext.generation.decoding import Decoding
from trl_ext.options.fields import overridden
from trl_ext.ppo.bridge import GRPOBridge
from trl_ext.ppo.vllm_options import sampling_params


class Draw(NamedTuple):
    token: int
    logp: float | None
    """None where vLLM computed NaN."""
    candidates: list[int]
    """The tokens that it was drawn among, if the engine `gives_candidates`."""


class VLLMEngine(TrainerCallback):
    """Every rank calls each method. As a callback, it learns when the weights change without a step."""

    def __init__(self, trainer: GRPOBridge, decoding: Decoding) -> None:
        self._trainer, self._generation = trainer, trainer.vllm_generation
        self._generation.generation_kwargs = sampling_params(decoding)
        self._step_of_its_weights: int | None = None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        """A checkpoint may have been loaded."""
        self._step_of_its_weights = None

    def on_train_end(self, *_: Any, **__: Any) -> None:
        """The best model may have been loaded."""
        self._step_of_its_weights = None

    @property
    def gives_candidates(self) -> bool:
        return bool(self._generation.return_sampling_mask)

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Inside, vLLM has the policy's weights. Left to TRL, it would sleep and reload them for each turn."""
        generation, step = self._generation, self._trainer.state.global_step
        sleeps = generation.mode == "colocate" and generation.enable_sleep_mode
        if sleeps or step != self._step_of_its_weights:
            self._trainer.send_weights_to_vllm()
            self._step_of_its_weights = step
        if sleeps:  # only now, when gathering the weights has given its memory back
            self._trainer.wake_vllms_cache()
        try:
            with overridden(generation, enable_sleep_mode=False):
                yield
        finally:
            if sleeps:
                self._trainer.put_vllm_to_sleep()

    @contextmanager
    def sampling(self, decoding: Decoding, rollout: int, turn: int) -> Iterator[None]:
        """Inside, vLLM samples by `decoding`, with random numbers of this turn's own.

        A colocated engine draws from the process's generators, on which the ranks that share it have to agree.
        """
        args, generation = self._trainer.args, self._generation
        engine = args.process_index // generation.tensor_parallel_size
        with (
            overridden(generation, generation_kwargs=sampling_params(decoding)),
            _seeded(args.device, args.seed, rollout, turn, engine),
        ):
            yield

    def write(self, contexts: list[list[int]], group_size: int) -> list[list[Draw]]:
        """A completion for each context. Over all ranks, each comes `group_size` times in a row."""
        limit, needed = (
            self._generation.max_model_length,
            max(map(len, contexts)) + self._generation.max_completion_length,
        )
        if limit and needed > limit and self._generation.mode == "colocate":
            raise UsageError(
                f"A prompt and its completion need {needed} tokens, and vLLM was started for {limit}, which the "
                "training data needs. Set vllm_max_model_length.",
                option="vllm_max_model_length",
            )
        _, completions, logps, _, candidates = self._generation.generate(
            prompts=contexts, images=None, num_generations=group_size
        )
        return [
            [
                Draw(token, logps[row][position][0], candidates[row][position] if candidates else [])
                for position, token in enumerate(completions[row])
            ]
            for row in range(len(contexts))
        ]


@contextmanager
def _seeded(device: torch.device, *names: int) -> Iterator[None]:
    """Seeds NumPy and PyTorch, and leaves them as they were."""
    seed, before = int(np.random.SeedSequence(names).generate_state(1)[0]), np.random.get_state()
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        np.random.seed(seed)
        torch.manual_seed(seed)
        try:
            yield
        finally:
            np.random.set_state(before)
