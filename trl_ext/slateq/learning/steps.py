"""A table of shown slates, each pointing at the row that followed it. Logs and the replay buffer are both one."""

from dataclasses import dataclass

import numpy as np

from trl_ext.slateq.model.observations import Observation, select_rows


@dataclass
class Batch:
    """Rows of a `Steps` table beside the rows that followed them."""

    rows: np.ndarray
    observation: Observation
    slate: np.ndarray
    clicks: np.ndarray
    reward: np.ndarray
    gains: np.ndarray  # the discounted rewards from this row up to the next observation
    discount: np.ndarray  # of the next observation's value
    terminated: np.ndarray  # before the next observation
    has_next: np.ndarray
    next_observation: Observation
    next_slate: np.ndarray
    importance: np.ndarray


@dataclass
class Steps:
    observation: Observation
    slate: np.ndarray  # (rows, positions): indices of candidates, and -1 at an empty position
    clicks: np.ndarray  # (rows, positions)
    reward: np.ndarray
    terminated: np.ndarray
    next_row: np.ndarray  # -1 where the session ended, or where what followed is not known

    def __len__(self) -> int:
        return len(self.slate)

    def look_ahead(self, rows: np.ndarray, n_step: int, gamma: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Over `n_step` slates, or as far as the session is known: the last row, the gains, and the discount after."""
        last, gains, discount = rows, self.reward[rows], np.full(len(rows), gamma, np.float32)
        for _ in range(n_step - 1):
            ahead = self.next_row[last]
            moves = (ahead >= 0) & ((self.next_row[ahead] >= 0) | self.terminated[ahead])
            gains = gains + moves * discount * self.reward[ahead]
            last, discount = np.where(moves, ahead, last), np.where(moves, discount * gamma, discount)
        return last, gains, discount

    def batch(
        self, rows: np.ndarray, importance: np.ndarray | None = None, n_step: int = 1, gamma: float = 1.0
    ) -> Batch:
        last, gains, discount = self.look_ahead(rows, n_step, gamma)
        has_next = self.next_row[last] >= 0
        following = np.where(has_next, self.next_row[last], rows)  # a row with none stands in for it, and is ignored
        return Batch(
            rows=rows,
            observation=select_rows(self.observation, rows),
            slate=self.slate[rows],
            clicks=self.clicks[rows],
            reward=self.reward[rows],
            gains=gains,
            discount=discount,
            terminated=self.terminated[last],
            has_next=has_next,
            next_observation=select_rows(self.observation, following),
            next_slate=self.slate[following],
            importance=np.ones(len(rows), np.float32) if importance is None else importance.astype(np.float32),
        )
