"""The interest-evolution simulator of Ie et al. (2019), with RecSim's constants, for many users at once."""

from pathlib import Path
from typing import Any

import numpy as np
import yaml
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from trl_ext.errors import UsageError, name_rows

_NUM_TOPICS = 20
TOPIC_QUALITY = np.concatenate([np.linspace(-3, 0, 14), np.linspace(0, 3, 6)])
_QUALITY_SPREAD = 0.1
_BUDGET = 200.0
_DURATION = 4.0
_REFUND = 0.9 / 3.4  # of the time watched, for each unit of quality
_NO_CLICK_COST = 0.5
_NO_CLICK_WEIGHT = 2.0
_DRIFT = 0.3
_STATE = ("interests", "topics", "budget", "_age", "_has_ended")

# Model-written titles for the topics. The three splits share no subject and no template.
_SUBJECTS: dict[str, list[str]] = yaml.safe_load(Path(__file__).with_name("subjects.yaml").read_bytes())
_SUBJECTS_OF_SPLITS = {"train": slice(0, 12), "validation": slice(12, 15), "test": slice(15, 20)}
_TEMPLATES = {
    "train": ("{}", "All about {}", "A video on {}", "{}, explained", "Ten facts about {}", "Today: {}"),
    "validation": ("Let's discuss {}", "{} for beginners"),
    "test": ("A closer look at {}", "What you should know of {}", "{}: the full story"),
}
# What a user says, by favourite and second favourite topic.
_PROFILES = np.array([[f"I like {first} and {second}" for second in _SUBJECTS] for first in _SUBJECTS], object)


def item_wordings(split: str) -> np.ndarray:
    """The titles of a split, `(topics, titles)`."""
    if split not in _TEMPLATES:
        raise UsageError(f"wordings={split!r} is not one of: {', '.join(_TEMPLATES)}.")
    subjects = [listed[_SUBJECTS_OF_SPLITS[split]] for listed in _SUBJECTS.values()]
    titles = [[template.format(subject) for subject in row for template in _TEMPLATES[split]] for row in subjects]
    return np.array(titles, object)


class InterestEvolution(VectorEnv):
    """Simulated users who watch items until their time is spent. Good items give time back, and lengthen a session.

    The reward is the time watched. Users are observed as interests in 20 topics, and items as one-hot topics; budgets
    and qualities stay hidden. The constants are RecSim's (Ie et al. 2019, "RecSim: A Configurable Simulation Platform
    for Recommender Systems").

    Args:
        num_envs: The number of users simulated at once.
        num_candidates: The items drawn for each user at each step.
        slate_size: How many of them are shown.
        wordings: "train", "validation" or "test", to describe users and items in words, with that split's titles.
        time_limit: Truncate a session after this many slates.
    """

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(
        self,
        num_envs: int = 256,
        num_candidates: int = 10,
        slate_size: int = 3,
        wordings: str | None = None,
        time_limit: int | None = None,
    ) -> None:
        if not 1 <= slate_size <= num_candidates:
            raise UsageError(
                f"A slate of {slate_size} cannot be filled from {num_candidates} candidates. "
                "Lower slate_size, or raise num_candidates.",
                option="num_candidates",
            )
        self.num_envs, self._num_candidates, self.time_limit = num_envs, num_candidates, time_limit
        self._slate_size = slate_size
        self._titles = None if wordings is None else item_wordings(wordings)
        text = spaces.Text(200, charset="".join(map(chr, range(32, 127))))
        as_texts = {"query": text, "item_texts": spaces.Tuple([text] * num_candidates)}
        users, items = spaces.Box(-1, 1, (_NUM_TOPICS,)), spaces.Box(0, 1, (num_candidates, _NUM_TOPICS))
        inputs: dict[str, Any] = as_texts if wordings else {"user_features": users, "item_features": items}
        self.single_observation_space = spaces.Dict(inputs)
        self.single_action_space = spaces.MultiDiscrete([num_candidates] * slate_size)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.interests, self.budget = np.zeros((num_envs, _NUM_TOPICS)), np.zeros(num_envs)
        self._age, self._has_ended = np.zeros(num_envs, int), np.zeros(num_envs, bool)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._has_ended = np.zeros(self.num_envs, bool)
        self._replace_users(~self._has_ended)
        return self._offer(), {}

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        slate, random = self._check(np.asarray(actions)), self.np_random
        topics = np.take_along_axis(self.topics, slate, 1)
        cumulative = (np.take_along_axis(self.interests, topics, 1) + 1).cumsum(1)
        draw = random.random(self.num_envs) * (cumulative[:, -1] + _NO_CLICK_WEIGHT)
        position = (draw[:, None] >= cumulative).sum(1)  # past the slate: no click
        clicks = (position[:, None] == np.arange(slate.shape[1])) & ~self._has_ended[:, None]
        users, topic = np.flatnonzero(clicks.any(1)), topics[clicks]

        reward, cost = np.zeros(self.num_envs), np.full(self.num_envs, _NO_CLICK_COST)
        reward[users] = np.minimum(self.budget[users], _DURATION)
        cost[users] = reward[users] * (1 - _REFUND * random.normal(TOPIC_QUALITY[topic], _QUALITY_SPREAD))
        self.budget -= cost
        interest = self.interests[users, topic]
        direction = np.where(random.random(len(users)) < (interest + 1) / 2, 1, -1)
        drift = direction * _DRIFT * (1 - abs(interest)) * (1 - interest)
        self.interests[users, topic] = np.clip(interest + drift, -1, 1)

        self._age += 1
        self._replace_users(self._has_ended)
        terminated = self.budget <= 0
        truncated = ~terminated & (self._age >= (self.time_limit or np.inf))
        self._has_ended = terminated | truncated
        return self._offer(), reward, terminated, truncated, {"clicks": clicks}

    def _check(self, slate: np.ndarray) -> np.ndarray:
        if slate.shape != self.action_space.shape:
            raise UsageError(
                f"The slates have shape {slate.shape}. Pass {self.action_space.shape}: a row for each user."
            )
        ordered = np.sort(slate, 1)
        faulty = (ordered[:, 0] < 0) | (ordered[:, -1] >= self._num_candidates) | (np.diff(ordered) == 0).any(1)
        if (faulty & ~self._has_ended).any():
            raise UsageError(
                f"The slate of {name_rows(np.flatnonzero(faulty & ~self._has_ended).tolist())} is not valid. "
                f"Pass different candidates from 0 to {self._num_candidates - 1}."
            )
        return slate.clip(0, self._num_candidates - 1)

    def _replace_users(self, leaving: np.ndarray) -> None:
        self.interests[leaving] = self.np_random.uniform(-1, 1, (leaving.sum(), _NUM_TOPICS))
        self.budget[leaving], self._age[leaving] = _BUDGET, 0

    def _offer(self) -> dict[str, Any]:
        """Draw new candidates, and describe them and the users."""
        self.topics = self.np_random.integers(_NUM_TOPICS, size=(self.num_envs, self._num_candidates))
        if self._titles is None:
            one_hot = np.eye(_NUM_TOPICS, dtype=np.float32)[self.topics]
            return {"user_features": self.interests.astype(np.float32), "item_features": one_hot}
        titles = self._titles[self.topics, self.np_random.integers(self._titles.shape[1], size=self.topics.shape)]
        first, second = np.argsort(-self.interests, axis=1)[:, :2].T
        return {"query": tuple(_PROFILES[first, second]), "item_texts": tuple(map(tuple, titles.T))}

    def myopic_slates(self) -> np.ndarray:
        """The candidates that each user is most interested in: the most clicks now."""
        return self._highest(np.take_along_axis(self.interests, self.topics, 1))

    def quality_slates(self) -> np.ndarray:
        """The candidates with the best hidden topic quality. It cheats, and is a yardstick only."""
        return self._highest(TOPIC_QUALITY[self.topics])

    def _highest(self, scores: np.ndarray) -> np.ndarray:
        return np.argsort(-scores, axis=1, kind="stable")[:, : self._slate_size]

    def state_dict(self) -> dict[str, Any]:
        """A copy of the users, their candidates and the random state, for a checkpoint."""
        return {name: getattr(self, name).copy() for name in _STATE} | {"random": self.np_random.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue the sessions of a checkpoint.

        Args:
            state: The result of `state_dict`.
        """
        for name in _STATE:
            setattr(self, name, state[name].copy())
        self.np_random.bit_generator.state = state["random"]
