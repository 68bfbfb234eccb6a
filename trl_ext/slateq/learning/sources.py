"""Where training batches come from: an environment played into a replay buffer, or logs."""

import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from trl_ext.errors import UsageError
from trl_ext.models.memory import fitting_in_memory
from trl_ext.slateq.config import SlateQConfig
from trl_ext.slateq.envs.environments import Users, random_slates
from trl_ext.slateq.learning.replay import PrioritizedSampler, ReplayBuffer, UniformSampler
from trl_ext.slateq.learning.state_file import check_storable
from trl_ext.slateq.learning.steps import Batch, Steps
from trl_ext.slateq.model.observations import Observation
from trl_ext.slateq.model.ranker import Ranker

logger = logging.getLogger(__name__)

# Seeds are drawn from separate streams, so that no training user is ever an evaluation user.
_STREAMS = ("training", "probe", "evaluation", "order")


def stream_seed(seed: int, stream: str, number: int = 0) -> int:
    return int(np.random.SeedSequence([seed, _STREAMS.index(stream), number]).generate_state(1)[0] >> 1)


def best_slates(ranker: Ranker, observation: Observation, slate_size: int) -> np.ndarray:
    scores = ranker.served_scores(observation)
    return ranker.choose(scores, scores.mask.new_ones(len(scores.mask), slate_size)).cpu().numpy()


class Source:
    """One rank's supply of batches."""

    steps: Steps
    sampler: UniformSampler
    batches_per_epoch: int

    def __init__(self, args: SlateQConfig) -> None:
        self._args = args
        self._random = np.random.default_rng([args.seed, args.process_index])

    def _new_sampler(self, size: int) -> UniformSampler:
        is_uniform = self._args.replay == "uniform"
        return UniformSampler(size) if is_uniform else PrioritizedSampler(size, self._args.priority_alpha)

    def advance(self, ranker: Ranker, progress: float) -> None:
        """Runs before each optimizer step."""

    def batch(self, epoch: int, number: int, progress: float) -> Batch:
        beta = self._args.priority_beta + (1 - self._args.priority_beta) * progress
        return self._batch_of(*self.sampler.draw(self._args.per_device_train_batch_size, self._random, beta))

    def _batch_of(self, rows: np.ndarray, importance: np.ndarray | None = None) -> Batch:
        return self.steps.batch(rows, importance, self._args.n_step, self._args.discount)

    def state_dict(self) -> dict[str, Any]:
        return {
            "layout": self._layout(),
            "random": self._random.bit_generator.state,
            "sampler": self.sampler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in self._layout().items():
            if state["layout"].get(name) != value:
                raise UsageError(
                    f"The checkpoint was made with {name}={state['layout'].get(name)}, and this run has {value}. "
                    "Resume with the same settings and data."
                )
        self._random.bit_generator.state = state["random"]
        self.sampler.load_state_dict(state["sampler"])

    def _layout(self) -> dict[str, Any]:
        return {"replay": self._args.replay, "rows": len(self.sampler.is_open)}


class LogSource(Source):
    """Each row once an epoch, in an order that all ranks share; or rows drawn by priority."""

    def __init__(self, args: SlateQConfig, steps: Steps) -> None:
        super().__init__(args)
        self.steps, self.sampler = steps, self._new_sampler(len(steps))
        self.sampler.set_open(np.arange(len(steps)), True)
        self.batches_per_epoch = math.ceil(len(steps) / (args.per_device_train_batch_size * args.world_size))
        self._epoch, self._order = -1, np.zeros(0, np.int64)

    def batch(self, epoch: int, number: int, progress: float) -> Batch:
        args = self._args
        if args.replay != "uniform":
            return super().batch(epoch, number, progress)
        if epoch != self._epoch:
            seed = stream_seed(args.seed if args.data_seed is None else args.data_seed, "order", epoch)
            self._epoch, self._order = epoch, np.random.default_rng(seed).permutation(len(self.steps))
        size = args.per_device_train_batch_size
        start = (number * args.world_size + args.process_index) * size
        # The last batch is filled from the first rows, so that every rank's has the same size.
        return self._batch_of(self._order.take(np.arange(start, start + size), mode="wrap"))


class OnlineSource(Source):
    """Shows slates to an environment's users, and replays the recent ones. `report` takes a metric's sum and count."""

    def __init__(self, args: SlateQConfig, users: Users, report: Callable[[str, float, float], None]) -> None:
        super().__init__(args)
        if args.replay_size < max(2 * users.count, args.learning_starts):
            raise UsageError(
                f"replay_size={args.replay_size} cannot hold learning_starts={args.learning_starts} slates and two for "
                f"each of {users.count} users. Raise replay_size.",
                option="replay_size",
            )
        self._users, self._report = users, report
        users.reset(stream_seed(args.seed, "training", args.process_index))
        if hasattr(users.env, "state_dict") and args.save_strategy != "no" and not args.save_only_model:
            check_storable(users.env.state_dict())  # now, and not at the first checkpoint
        size = math.ceil(args.replay_size / users.count) * users.count
        of_a_row = sum(array.nbytes for array in users.observation.values()) // users.count + 9 * users.slate_size + 14
        way_out = "Lower replay_size, or give fewer candidates or features."
        with fitting_in_memory(size * of_a_row, f"A replay buffer of replay_size={args.replay_size}", way_out):
            self.sampler = self._new_sampler(size)
            self._buffer = ReplayBuffer(self.sampler, users.observation, users.slate_size)
        self.steps = self._buffer.steps
        self.batches_per_epoch = args.max_steps * args.gradient_accumulation_steps
        self.slates_shown = 0
        self._returns, self._lengths = np.zeros(users.count), np.zeros(users.count)

    def advance(self, ranker: Ranker, progress: float) -> None:
        users = self._users
        while self.slates_shown < self._args.learning_starts or not self.sampler.is_open.any():
            self._show(random_slates(users.observation, users.slate_size, self._random))
        for _ in range(self._args.env_steps_per_update):
            self._show(self._explore(ranker, progress))
        while not self.sampler.is_open.any():  # in a small buffer, once every session has ended at the same time
            self._show(self._explore(ranker, progress))

    def _explore(self, ranker: Ranker, progress: float) -> np.ndarray:
        args, observation, size = self._args, self._users.observation, self._users.slate_size
        if args.exploration == "softmax":
            scores = ranker.score(observation)
            logits = scores.q_values.masked_fill(~scores.mask, -torch.inf).cpu().numpy()
            # Gumbel noise and a sort draw without replacement.
            noise = self._random.gumbel(size=logits.shape) * args.exploration_temperature * ranker.config.reward_scale
            return np.argsort(-(logits + noise), axis=1)[:, :size]
        share = min(progress / args.exploration_fraction, 1.0)
        epsilon = args.epsilon_start + share * (args.epsilon_end - args.epsilon_start)
        self._report("epsilon", epsilon, 1)
        explores = self._random.random((self._users.count, 1)) < epsilon
        drawn = random_slates(observation, size, self._random)
        return np.where(explores, drawn, best_slates(ranker, observation, size))

    def _show(self, slate: np.ndarray) -> None:
        turn = self._users.show(slate)
        self._buffer.add(turn)
        self.slates_shown += int(turn.was_shown.sum())
        self._returns += turn.reward * turn.was_shown
        self._lengths += turn.was_shown
        ended = self._users.has_ended
        for name, totals in (("episode_return", self._returns), ("episode_length", self._lengths)):
            self._report(name, float(totals[ended].sum()), int(ended.sum()))
            totals[ended] = 0

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict() | {"buffer": self._buffer.state_dict(), "slates_shown": self.slates_shown}
        users = self._users
        if hasattr(users.env, "state_dict"):
            state["sessions"] = users.env.state_dict(), users.observation, users.has_ended, self._returns, self._lengths
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._buffer.load_state_dict(state["buffer"])
        self.slates_shown, users = state["slates_shown"], self._users
        if "sessions" in state and hasattr(users.env, "load_state_dict"):
            env_state, users.observation, users.has_ended, self._returns, self._lengths = state["sessions"]
            users.env.load_state_dict(env_state)
        else:
            logger.warning("The environment has no state_dict(), so new sessions begin. The replay buffer is kept.")
            users.reset(int(self._random.integers(2**31)))
            self._buffer.cut()

    def _layout(self) -> dict[str, Any]:
        shapes = {f"{key} of shape": array.shape[1:] for key, array in self.steps.observation.items()}
        return {"num_envs": self._users.count, "slate_size": self._users.slate_size} | shapes | super()._layout()
