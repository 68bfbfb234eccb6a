"""Rows of unequal length, stored without padding."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np


@dataclass(frozen=True)
class Ragged:
    """Indexing it gives an array that is padded to the longest of those rows."""

    values: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    filler: Any

    @classmethod
    def of(cls, values: np.ndarray, lengths: np.ndarray, filler: Any) -> Self:
        return cls(values, lengths.cumsum() - lengths, lengths, filler)

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), int(self.lengths.max()), *self.values.shape[1:]

    def keep(self, rows: np.ndarray | slice) -> Self:
        """Those rows, with no copy of their values."""
        return replace(self, starts=self.starts[rows], lengths=self.lengths[rows])

    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and the column of each entry."""
        row = np.arange(len(self)).repeat(self.lengths)
        return row, np.arange(len(row)) - (self.lengths.cumsum() - self.lengths)[row]

    def at(self, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        return self.values[self.starts[row] + column]

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        kept = self.keep(rows)
        padded, places = np.full(kept.shape, self.filler, self.values.dtype), kept.places()
        padded[places] = kept.at(*places)
        return padded
