"""What is known of each item, and of each user with it, up to a moment.

Training, evaluation and serving all call `History.features`, which reads only impressions strictly before a row's time.
"""

import warnings
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from trl_ext.errors import UsageError
from trl_ext.slateq.learning.state_file import read_state, write_state
from trl_ext.slateq.model.observations import Observation

HISTORY_FILE = "history.npz"
SUMMARY_SIZE = 12  # the first features, which the heads read too
RECENT_RATE = 0  # its place among them
_NUM_SCALES, _RECENT_SCALE = 6, 3
_GAPS_IN_THE_SHORTEST = 2
_PRIOR_CLICKS = 0.5
_NUM_RANKED = 7
_STRAY_SHARE = 0.05
_YEAR_1973 = 1e8  # later times are dates, not counts from a log's start
_STALE = "The ranker's history ends long before this request. Give it newer logs: Ranker.observe (--history_file)."
_TOO_EARLY = "The ranker's history begins after this request, so it knows nothing of the items. Check the time."
NO_USER = ""


class _Window(NamedTuple):
    """Sums over some impressions."""

    views: np.ndarray
    clicks: np.ndarray
    expected: np.ndarray  # the clicks of an item that gets an even share of each slate's
    reward: np.ndarray

    @property
    def lift(self) -> np.ndarray:
        return np.log((self.clicks + _PRIOR_CLICKS) / (self.expected + _PRIOR_CLICKS))

    @property
    def typical_reward(self) -> np.ndarray:
        return np.arcsinh(self.reward / self.clicks.clip(min=1))


class _Timelines:
    """Impressions in the order of their owner and their time, so that any owner's sums over a period are two look-ups.

    An owner is the number of an item, a user or a pair, or -1 for none. A tick counts the distinct times before one.
    """

    def __init__(self, owners: np.ndarray, ticks: np.ndarray, values: list[np.ndarray], num_ticks: int) -> None:
        self._owners, owners = np.unique(owners, return_inverse=True)
        self._stride = num_ticks + 1
        keys = owners * self._stride + ticks
        order = keys.argsort(kind="stable")
        self._keys, self._totals = keys[order], np.zeros((len(values), len(keys) + 1))
        for totals, each in zip(self._totals, values, strict=True):
            np.cumsum(each[order], dtype=float, out=totals[1:])

    def find(self, owners: np.ndarray, ticks: np.ndarray) -> np.ndarray:
        """Where each owner's impressions from each of `ticks` `(moments, owners)` on begin."""
        order = owners.argsort(kind="stable")  # look-ups in order stay in the processor's cache
        owners, places = owners[order], np.empty_like(ticks)
        first, after = (self._owners.searchsorted(owners, side) for side in ("left", "right"))
        is_known = (after > first) & (owners >= 0)
        places[:, order] = self._keys.searchsorted((first * self._stride + ticks[:, order]).T).T * is_known
        return places

    def between(self, start: np.ndarray, end: np.ndarray) -> _Window:
        # Rounded, so that what earlier owners add to the running totals leaves no trace.
        return _Window(end - start, *(self._totals[:, end] - self._totals[:, start]).round(4))

    def tick_at(self, places: np.ndarray, exists: np.ndarray) -> np.ndarray:
        """-1 where there is no such impression."""
        ticks = np.full(len(places), -1)
        ticks[exists] = self._keys[places[exists]] % self._stride
        return ticks

    def last_click(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        places = self._totals[0].searchsorted(self._totals[0, end]) - 1
        return self.tick_at(places, places >= start)


def _places(features: np.ndarray, row: np.ndarray) -> np.ndarray:
    """For each of `(features, candidates)`, how many candidates of its row have more."""
    keys = row - 1j * features  # complex numbers sort by their real part first
    return np.array([np.sort(each).searchsorted(each) for each in keys]) - row.searchsorted(row)


def _in_words(moment: float) -> str:
    return str(np.datetime64(int(moment), "s")) if _YEAR_1973 < moment < 100 * _YEAR_1973 else f"{moment:.15g}"


@dataclass(frozen=True)
class History:
    """Impressions, with an entry for each in every array. Users and items are places in the two lists of ids."""

    user_ids: list[str]
    item_ids: list[str]
    time: np.ndarray
    user: np.ndarray
    item: np.ndarray
    click: np.ndarray
    expected: np.ndarray
    reward: np.ndarray

    @classmethod
    def empty(cls) -> Self:
        return cls([], [], *(np.zeros(0, dtype) for dtype in (float, np.int32, np.int32, bool, np.float32, np.float32)))

    def _arrays(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)[2:]}

    def merged(self, other: Self) -> "History":
        """An impression of `other` replaces those of the same time, user and item, so logs may overlap."""
        if not len(self.time):
            return other
        ids: dict[str, Any] = {}
        theirs = other._arrays()
        for side in ("user", "item"):
            known = dict(self._numbers[side])
            numbers = [known.setdefault(name, len(known)) for name in getattr(other, f"{side}_ids")]
            ids[f"{side}_ids"], theirs[side] = list(known), np.array(numbers, np.int32)[theirs[side]]
        kept = self.time < other.time.min(initial=np.inf)
        stride = len(ids["item_ids"])
        pairs = [each["user"].astype(np.int64) * stride + each["item"] for each in (self._arrays(), theirs)]
        if not kept.all():  # a complex number holds a time and a pair exactly
            kept[~kept] = ~np.isin(self.time[~kept] + 1j * pairs[0][~kept], other.time + 1j * pairs[1])
        arrays: dict[str, Any] = {name: np.append(own[kept], theirs[name]) for name, own in self._arrays().items()}
        return History(**ids, **arrays)

    def needed_from(self, moment: float, scales: list[float]) -> "History":
        """Without the impressions, and the ids, that no row at or after `moment` reads."""
        last = self.time[self.time < moment].max(initial=-np.inf)
        kept = self.time >= last - scales[-1]
        ids: dict[str, Any] = {}
        arrays = {name: array[kept] for name, array in self._arrays().items()}
        for side in ("user", "item"):
            used, numbers = np.unique(arrays[side], return_inverse=True)
            names = getattr(self, f"{side}_ids")
            ids[f"{side}_ids"], arrays[side] = [names[number] for number in used], numbers.astype(np.int32)
        return History(**ids, **arrays)

    def time_scales(self) -> list[float]:
        """Lengths of windows, from a few showings of an item to a third of the log. Empty if its time stands still."""
        first, last = np.quantile(self.time, [0.001, 0.999], method="nearest")
        if first == last:
            return []
        order = np.lexsort((self.time, self.item))
        gaps = np.diff(self.time[order])[np.diff(self.item[order]) == 0]
        gap = np.median(gaps[gaps > 0] if gaps.any() else np.diff(np.unique(self.time)))
        longest = max((last - first) / 3, 2 * gap)
        return np.geomspace(min(_GAPS_IN_THE_SHORTEST * gap, longest), longest, _NUM_SCALES).tolist()

    @cached_property
    def _numbers(self) -> dict[str, dict[str, int]]:
        sides = {"user": self.user_ids, "item": self.item_ids}
        return {side: {name: number for number, name in enumerate(names)} for side, names in sides.items()}

    def _owners(self, user: np.ndarray, item: np.ndarray) -> list[np.ndarray]:
        pair = np.where((user < 0) | (item < 0), -1, user.astype(np.int64) * len(self.item_ids) + item)
        return [item, user, pair]

    @cached_property
    def _index(self) -> tuple[np.ndarray, list[_Timelines]]:
        times, ticks = np.unique(self.time, return_inverse=True)
        values = [self.click, self.expected, self.reward]
        return times, [_Timelines(each, ticks, values, len(times)) for each in self._owners(self.user, self.item)]

    def refuse_stray_times(self, scales: list[float]) -> None:
        """The history is kept backwards from its last time, so a mistyped year would take the place of all of it."""
        usual = np.quantile(self.time, 1 - _STRAY_SHARE, method="higher")
        later = np.unique(self.time[self.time >= usual])
        if np.diff(later).max(initial=0) > max(usual - self.time.min(), scales[-1]):
            raise UsageError(
                f"A few rows are far later than all others: {_in_words(later[-1])}, against {_in_words(usual)}. "
                "Correct their time, or remove them."
            )

    def require_same_unit(self, moment: float) -> None:
        if len(self.time) and _YEAR_1973 < self.time[-1] < moment / 100:
            raise UsageError(f"The time {moment:.0f} looks like milliseconds. Give seconds, or a date-time.")

    def check_request(self, moment: float, scales: list[float]) -> None:
        """Warn before the first impression, and once the window of the recent click rate has passed since the last."""
        self.require_same_unit(moment)
        times = self._index[0]
        if len(times) and moment - times[-1] > scales[_RECENT_SCALE]:
            warnings.warn(_STALE, stacklevel=1)
        if len(times) and moment < times[0]:
            warnings.warn(_TOO_EARLY, stacklevel=1)

    def features(self, observation: Observation, scales: list[float]) -> np.ndarray:
        """`(candidates, features)`, for the candidates of all rows in turn. A row with no time comes after all.

        Stored trees read them by place, so a change to them needs a new format version of the ranker.
        """
        mask, (times, (items, users, pairs)) = observation["item_mask"], self._index
        row, shortest, longest = mask.nonzero()[0], scales[0], scales[-1]
        asked = observation.get("time", np.full(len(mask), np.inf))
        now, times = times.searchsorted(asked), np.append(times, -np.inf)  # the tick -1 is endlessly long ago
        # Where the logs pause or end, the clock stops: a ranker that is not kept up to date goes by what it last knew.
        moment = np.where(now > 0, np.minimum(asked, times[now - 1] + shortest / 2), 0.0)
        ticks = np.vstack([times[:-1].searchsorted(moment - np.array(scales)[:, None]), now]).clip(max=now)

        names = observation.get("user_id", np.full(len(mask), NO_USER))
        user = np.array([-1 if name == NO_USER else self._numbers["user"].get(name, -1) for name in names])
        item = np.array([self._numbers["item"].get(name, -1) for name in observation["item_ids"][mask]])
        at_item, at_user = items.find(item, ticks[:, row]), users.find(user, ticks)[:, row]
        at_pair = pairs.find(self._owners(user[row], item)[2], ticks[:, row])

        def since(tick: np.ndarray) -> np.ndarray:
            return np.log1p((moment[row] - times[tick]).clip(max=longest) / shortest)

        def last_view(timelines: _Timelines, at: np.ndarray) -> np.ndarray:
            return since(timelines.tick_at(at[-1] - 1, at[-1] > at[-2]))

        of_item = items.between(at_item[:-1], at_item[-1:])
        of_user = users.between(at_user[:-1], at_user[-1:])
        of_pair = pairs.between(at_pair[:-1], at_pair[-1:])
        is_old = at_item[-1] > at_item[-2]
        age = is_old * since(items.tick_at(at_item[-2], is_old))
        lift, views, user_gap = of_item.lift, np.log1p(of_item.views), last_view(users, at_user)
        idle, unseen = since(items.last_click(at_item[-2], at_item[-1])), last_view(pairs, at_pair)
        summary = [lift[_RECENT_SCALE], lift[1], views[1], age, idle, unseen, np.log1p(of_pair.clicks[-1])]
        summary += [of_item.typical_reward[-1], user_gap, of_user.typical_reward[-1]]
        summary += list(np.log1p(of_user.clicks[[1, -1]]))
        compared = np.vstack([lift, views, np.log1p(of_item.clicks), age, idle, unseen, last_view(items, at_item)])
        others = [*of_pair.views, *of_pair.expected[[0, -1]], since(pairs.last_click(at_pair[-2], at_pair[-1]))]
        others += [unseen - user_gap, *(of_item.expected / of_item.views.clip(min=1))[[1, -1]], mask.sum(1)[row]]
        means = np.array([np.bincount(row, each, len(mask))[row] for each in compared]) / mask.sum(1)[row]
        places = _places(np.array([*summary[: _NUM_RANKED - 1], lift[-1]]), row)
        return np.vstack([*summary, compared, compared - means, places, *others]).T.astype(np.float32)

    def save(self, folder: Path) -> None:
        ids = {name: np.array(getattr(self, name), object) for name in ("user_ids", "item_ids")}
        write_state(folder / HISTORY_FILE, ids | self._arrays())

    @classmethod
    def load(cls, path: Path) -> Self:
        stored = read_state(path, "Delete it, and give the ranker recent logs: Ranker.observe (--history_file).")
        return cls(**stored | {name: stored[name].tolist() for name in ("user_ids", "item_ids")})
