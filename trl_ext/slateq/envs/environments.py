"""Gymnasium environments as the trainer needs them: vectorised, checked, and with their clicks."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from trl_ext.errors import UsageError, name_rows
from trl_ext.slateq.model.observations import Observation, to_observation

Environment = VectorEnv | gym.Env | Callable[[], gym.Env]
# From an observation to slates `(users, slate_size)` of indices into each user's candidates.
Policy = Callable[[Observation], np.ndarray]

_LONGEST_SESSION = 100_000


class Turn(NamedTuple):
    """One slate for each user. `was_shown` is False where a session had just ended, and the step only reset it."""

    observation: Observation
    slate: np.ndarray
    clicks: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    was_shown: np.ndarray


def random_slates(observation: Observation, slate_size: int, random: np.random.Generator) -> np.ndarray:
    mask = observation["item_mask"]
    return np.argsort(random.random(mask.shape) + ~mask, axis=1)[:, :slate_size]


class Users:
    """The users of a vector environment, each in the middle of a session."""

    def __init__(self, env: Environment, num_envs: int = 1) -> None:
        self.env = _vectorize(env, num_envs)
        space = self.env.single_action_space
        if not isinstance(space, gym.spaces.MultiDiscrete) or space.nvec.ndim != 1:
            raise UsageError(
                f"The environment's action space is {space}. Use MultiDiscrete([num_candidates] * slate_size)."
            )
        self.count, self.slate_size = self.env.num_envs, len(space.nvec)
        self.observation: Observation = {}
        self.has_ended = np.zeros(self.count, bool)

    def reset(self, seed: int) -> None:
        self.has_ended = np.zeros(self.count, bool)
        self.observation = self._read(self.env.reset(seed=seed)[0])

    def show(self, slate: np.ndarray) -> Turn:
        observation, was_shown = self.observation, ~self.has_ended
        following, reward, terminated, truncated, info = self.env.step(slate)
        reward = np.array(reward, np.float32)
        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        _refuse_users(~np.isfinite(reward), "a reward that is not finite. Return a number at every step")
        self.has_ended = terminated | truncated
        self.observation = self._read(following)
        return Turn(observation, slate, self._read_clicks(info, was_shown), reward, terminated, truncated, was_shown)

    def _read(self, given: Any) -> Observation:
        if not isinstance(given, Mapping):
            raise UsageError(
                "The environment's observation must be a dict, with keys such as user_features and item_features."
            )
        # Gymnasium batches a Tuple space candidate by candidate, not user by user. Copy, as it may reuse its arrays.
        arrays = {
            key: np.array(value, object).T if isinstance(value, tuple) else np.array(value)
            for key, value in given.items()
        }
        try:
            observation = to_observation(arrays)
        except UsageError as error:
            raise UsageError(f"The environment's observation, with a row for each user, is refused. {error}") from error
        too_few = observation["item_mask"].sum(1) < self.slate_size
        fault = f"fewer candidates than the slate's {self.slate_size}. Offer at least that many"
        _refuse_users(too_few & ~self.has_ended, fault)
        observation["item_mask"][too_few] = True  # a last observation needs no real slate
        return observation

    def _read_clicks(self, info: Mapping[str, Any], was_shown: np.ndarray) -> np.ndarray:
        wanted = f'Set info["clicks"] to a 0 or 1 for each of the slate\'s {self.slate_size} positions'
        clicks = np.zeros((self.count, self.slate_size))
        if was_shown.any():
            has_clicks = info.get("_clicks", np.full(self.count, "clicks" in info))
            _refuse_users(was_shown & ~has_clicks, f"no clicks. {wanted}")
            given = np.asarray(info["clicks"])
            if given.shape != clicks.shape:
                shapes = np.array([np.shape(row) != clicks.shape[1:] for row in given])
                _refuse_users(was_shown & shapes, f"a click outside the slate. {wanted}")
            clicks[was_shown] = list(given[was_shown]) if given.dtype == object else given[was_shown]
            _refuse_users(((clicks != 0) & (clicks != 1)).any(1), f"clicks that are not 0 or 1. {wanted}")
        return clicks.astype(bool)

    def play(self, policy: Policy, sessions: int, seed: int) -> Iterator[tuple[Turn, np.ndarray]]:
        """Every turn of `sessions` whole sessions, with each user's session number, or -1 where a turn is no part.

        Each user plays a fixed share. Taking the first sessions to end would favour the short ones.
        """
        self.reset(seed)
        session, length = np.arange(self.count), np.zeros(self.count)
        while (session < sessions).any():
            turn = self.show(policy(self.observation))
            yield turn, np.where(turn.was_shown & (session < sessions), session, -1)
            session, length = session + self.count * self.has_ended, (length + 1) * ~self.has_ended
            _refuse_users(length > _LONGEST_SESSION, "a session that does not end. Wrap it in gymnasium's TimeLimit")

    def returns(self, policy: Policy, sessions: int, seed: int) -> np.ndarray:
        """The undiscounted return of each of `sessions` sessions."""
        totals = np.zeros(sessions)
        for turn, session in self.play(policy, sessions, seed):
            totals[session[session >= 0]] += turn.reward[session >= 0]
        return totals


def _vectorize(env: Environment, num_envs: int) -> VectorEnv:
    if isinstance(env, gym.Env):
        return SyncVectorEnv([lambda: env])
    if not isinstance(env, VectorEnv):
        if not callable(env):
            raise UsageError(f"env is {env!r:.60}. Pass a Gymnasium environment, or a function that makes one.")
        return SyncVectorEnv([env] * num_envs)
    mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
    if mode != AutoresetMode.NEXT_STEP:
        raise UsageError(f"The environment resets with {mode}. Use Gymnasium's default, AutoresetMode.NEXT_STEP.")
    return env


def _refuse_users(faulty: np.ndarray, fault: str) -> None:
    if faulty.any():
        raise UsageError(f"In {name_rows(np.flatnonzero(faulty).tolist())} of its users, the environment gave {fault}.")
