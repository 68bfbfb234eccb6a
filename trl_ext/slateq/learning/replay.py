"""Drawing rows to learn from, uniformly or by priority, and the ring of recent slates."""

from typing import Any

import numpy as np

from trl_ext.slateq.envs.environments import Turn
from trl_ext.slateq.learning.steps import Steps
from trl_ext.slateq.model.observations import Observation

_SMALLEST_ERROR = 1e-3


class UniformSampler:
    """Draws, with replacement, from the rows that are open."""

    def __init__(self, size: int) -> None:
        self.is_open = np.zeros(size, bool)

    def set_open(self, rows: np.ndarray, is_open: np.ndarray | bool) -> None:
        self.is_open[rows] = is_open

    def draw(self, count: int, random: np.random.Generator, beta: float) -> tuple[np.ndarray, np.ndarray]:
        """Rows, and the weight of each in the loss."""
        return random.choice(np.flatnonzero(self.is_open), count), np.ones(count)

    def update(self, rows: np.ndarray, errors: np.ndarray) -> None:
        """Hear the TD errors of rows that were drawn."""

    def state_dict(self) -> dict[str, Any]:
        return {"is_open": self.is_open}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.is_open = state["is_open"]


class PrioritizedSampler(UniformSampler):
    """Proportional prioritised replay (Schaul et al. 2016) on a sum tree. A new row gets the highest priority yet."""

    def __init__(self, size: int, alpha: float) -> None:
        super().__init__(size)
        self._alpha, self._highest = alpha, 1.0
        self._depth = max(size - 1, 1).bit_length()
        self._sums = np.zeros(2 << self._depth)  # node n has the children 2n and 2n + 1; the rows are the leaves

    def set_open(self, rows: np.ndarray, is_open: np.ndarray | bool) -> None:
        super().set_open(rows, is_open)
        self._write(rows, self._highest * self.is_open[rows])

    def draw(self, count: int, random: np.random.Generator, beta: float) -> tuple[np.ndarray, np.ndarray]:
        nodes, mass = np.ones(count, np.int64), random.random(count) * self._sums[1]
        for _ in range(self._depth):
            left = self._sums[2 * nodes]
            goes_right = (mass >= left) & (self._sums[2 * nodes + 1] > 0)  # rounding must not lead to a closed row
            nodes, mass = 2 * nodes + goes_right, mass - left * goes_right
        importance = (self._sums[nodes] / self._sums[1] * self.is_open.sum()) ** -beta
        return nodes - (1 << self._depth), importance / importance.mean()

    def update(self, rows: np.ndarray, errors: np.ndarray) -> None:
        priorities = (np.abs(errors) + _SMALLEST_ERROR) ** self._alpha
        self._highest = max(self._highest, float(priorities.max()))
        self._write(rows, priorities * self.is_open[rows])

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"highest": self._highest, "sums": self._sums}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._highest, self._sums = state["highest"], state["sums"]

    def _write(self, rows: np.ndarray, priorities: np.ndarray) -> None:
        nodes = rows + (1 << self._depth)
        self._sums[nodes] = priorities
        for _ in range(self._depth):
            nodes = nodes // 2
            self._sums[nodes] = self._sums[2 * nodes] + self._sums[2 * nodes + 1]


class ReplayBuffer:
    """The last slates shown to `width` users at once. Each observation is stored once, for its row and the one before.

    `sampler` must cover a whole number of such blocks, and at least two.
    """

    def __init__(self, sampler: UniformSampler, example: Observation, slate_size: int) -> None:
        size, self._width = len(sampler.is_open), len(example["item_mask"])
        self.sampler = sampler
        self.steps = Steps(
            observation={key: np.zeros((size, *array.shape[1:]), array.dtype) for key, array in example.items()},
            slate=np.zeros((size, slate_size), np.int64),
            clicks=np.zeros((size, slate_size), bool),
            reward=np.zeros(size, np.float32),
            terminated=np.zeros(size, bool),
            next_row=np.full(size, -1),
        )
        self._start = 0
        self._waiting, self._ended = np.zeros(0, np.int64), np.zeros(self._width, bool)

    def add(self, turn: Turn) -> None:
        """Where `was_shown` is False, the row is a session's last observation, kept only as a next state."""
        steps, rows = self.steps, np.arange(self._start, self._start + self._width)
        for key, array in turn.observation.items():
            steps.observation[key][rows] = array
        steps.slate[rows], steps.clicks[rows], steps.reward[rows] = turn.slate, turn.clicks, turn.reward
        steps.terminated[rows], steps.next_row[rows] = False, -1
        self.sampler.set_open(rows, False)
        # A row can be learned from once the slate after it is known.
        steps.terminated[self._waiting] = self._ended[self._waiting % self._width]
        going_on = self._waiting[~steps.terminated[self._waiting]]
        steps.next_row[going_on] = rows[going_on % self._width]
        self.sampler.set_open(self._waiting, True)
        self._waiting, self._ended = rows[turn.was_shown], turn.terminated
        self._start = (self._start + self._width) % len(steps)

    def cut(self) -> None:
        """The next rows belong to other sessions than the last ones."""
        self._waiting = self._waiting[:0]

    def state_dict(self) -> dict[str, Any]:
        return {"steps": vars(self.steps), "start": self._start, "waiting": self._waiting, "ended": self._ended}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self.steps).update(state["steps"])
        self._start, self._waiting, self._ended = state["start"], state["waiting"], state["ended"]
