"""Click logs in memory, and their split into earlier and later."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from trl_ext.errors import UsageError
from trl_ext.models.memory import fitting_in_memory
from trl_ext.slateq.learning.steps import Steps
from trl_ext.slateq.logs.cells import row_error
from trl_ext.slateq.logs.ragged import Ragged
from trl_ext.slateq.model.history import NO_USER, SUMMARY_SIZE, History
from trl_ext.slateq.model.observations import number_names, select_rows

HELD_OUT_SHARE = 0.1
_ENOUGH_IMPRESSIONS = 1_000_000


@dataclass
class PaddedLogs(Steps):
    """Logged slates, session by session and in order."""

    rewards: np.ndarray  # (rows, positions)
    session: np.ndarray  # numbered in the order of the source
    row_number: np.ndarray  # in the source
    propensity: np.ndarray | None
    item_propensities: np.ndarray | None
    source: str
    columns: dict[str, str]  # the source's own names
    has_positions: bool  # else the order within a slate means nothing
    has_candidates: bool  # else it is not known what else could have been shown
    has_lone_impressions: bool  # each row is one position of a slate whose others are not known


@dataclass
class SlateLogs(PaddedLogs):
    """What `read_logs` returns. All that has an entry for each candidate or position is `Ragged`."""

    observation: dict[str, Any]
    slate: Any
    clicks: Any
    rewards: Any

    def _parts(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def padded(self) -> PaddedLogs:
        size = sum(each.values[:1].nbytes for each in self.observation.values() if isinstance(each, Ragged))
        rows, width = self.observation["item_mask"].shape
        way_out = f"To be evaluated on, every row is padded to {width} candidates: pass fewer rows."
        with fitting_in_memory(rows * width * (size + 16), self.source, way_out):
            parts: dict[str, Any] = self._parts() | {"observation": select_rows(self.observation, slice(None))}
            parts |= {name: part[:] for name, part in parts.items() if isinstance(part, Ragged)}
            return PaddedLogs(**parts)

    def blocks(self, size: int = 2048) -> Iterator[slice]:
        return (slice(start, start + size) for start in range(0, len(self), size))

    def keep(self, rows: np.ndarray) -> Self:
        """Those rows, in that order. A session that loses its end counts as cut short."""

        def of(part: Any) -> Any:
            return part.keep(rows) if isinstance(part, Ragged) else part[rows] if isinstance(part, np.ndarray) else part

        places = np.full(len(self) + 1, -1)
        places[rows] = np.arange(len(rows))
        parts = {name: of(part) for name, part in self._parts().items()}
        parts["observation"] = {key: of(part) for key, part in self.observation.items()}
        return type(self)(**parts | {"next_row": places[parts["next_row"]]})

    def split(self, share: float) -> tuple[Self, Self]:
        """The earlier logs, and about the last `share` of them: by time, or else by the order of the sessions."""
        is_later = self._times >= np.quantile(self._times, 1 - share, method="higher")
        if not share / 2 <= is_later.mean() <= min(2 * share, (1 + share) / 2):  # no times, or too coarse ones
            sessions, firsts = np.unique(self.session, return_index=True)
            if len(sessions) < 2:
                raise UsageError(
                    f"{self.source} has one session, so none can be held out. Pass eval_dataset (--eval_file)."
                )
            count = min(max(round(share * len(sessions)), 1), len(sessions) - 1)
            is_later = np.isin(self.session, sessions[self._times[firsts].argsort(kind="stable")[-count:]])
        return self.keep(np.flatnonzero(~is_later)), self.keep(np.flatnonzero(is_later))

    @property
    def _times(self) -> np.ndarray:
        return np.asarray(self.observation.get("time", np.zeros(len(self))))

    def latest(self) -> Self:
        """As many as it takes to fit a simple model of clicks."""
        count = -(-len(self) * _ENOUGH_IMPRESSIONS // self.slate.lengths.sum())
        return self.keep(np.sort(self._times.argsort(kind="stable")[-count:]))

    @cached_property
    def impressions(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and the position of each item that was shown."""
        row, position = self.slate.places()
        is_shown = self.slate.at(row, position) >= 0
        return row[is_shown].astype(np.int32), position[is_shown].astype(np.int32)

    def of_impressions(self, key: str) -> np.ndarray:
        """That input, for each of `impressions`."""
        part, row = self.observation[key], self.impressions[0]
        return part.at(row, self.slate.at(*self.impressions)) if isinstance(part, Ragged) else part[row]

    def require_times(self) -> None:
        if "time" not in self.observation:
            raise UsageError(
                f'{self.source} has no "time", which a ranker\'s history needs. Name its column in columns '
                "(--log_columns), as time=YOURS.",
                option="log_columns",
            )

    def without_repeats(self) -> Self:
        """A slate is repeated if its time, items and clicks are, for the same user or else in the same session."""
        users = self.observation.get("user_id", np.full(len(self), NO_USER))
        owners = [int(session) if user == NO_USER else user for user, session in zip(users, self.session, strict=True)]
        starts = np.flatnonzero(np.diff(self.impressions[0])) + 1
        shown = (self.of_impressions("item_ids"), self.clicks.at(*self.impressions))
        slates = zip(self._times, owners, *(map(tuple, np.split(each, starts)) for each in shown), strict=True)
        return self.keep(np.sort(list({slate: row for row, slate in enumerate(slates)}.values())))

    def history(self) -> History:
        self.require_times()
        row, clicks = self.impressions[0], self.clicks.at(*self.impressions)
        user_ids, user = number_names(self.observation.get("user_id", np.full(len(self), NO_USER, object)))
        item_ids, item = number_names(self.of_impressions("item_ids"))
        expected = (np.bincount(row, clicks) / np.bincount(row)).astype(np.float32)[row]
        reward = self.rewards.at(*self.impressions)
        return History(user_ids, item_ids, self._times[row], user[row], item, clicks, expected, reward)

    def with_history(self, history: History, scales: list[float]) -> Self:
        """With what the heads read of `history`, worked out once for all epochs."""
        lengths, start = self.observation["item_mask"].lengths, 0
        summaries = np.empty((lengths.sum(), SUMMARY_SIZE), np.float32)
        for rows in self.blocks():
            features = history.features(select_rows(self.observation, rows), scales)
            summaries[start : (start := start + len(features))] = features[:, :SUMMARY_SIZE]
        return replace(self, observation=self.observation | {"item_history": Ragged.of(summaries, lengths, 0)})

    def require_candidates(self, slate_size: int) -> None:
        counts = self.observation["item_mask"].lengths
        if (short := np.flatnonzero(counts < slate_size)).size:
            fault = f"slate_size={slate_size} is larger than its {counts[short[0]]} candidates"
            way_out = "Lower slate_size, or leave it out to follow each logged slate"
            raise row_error(self.source, self.row_number[short[0]], f"{fault}. {way_out}")
