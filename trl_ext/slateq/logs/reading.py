"""Click logs in memory: read from a file or a dataset, and split by session."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any

import numpy as np

from trl_ext.errors import UsageError
from trl_ext.models.memory import fitting_in_memory
from trl_ext.slateq.learning.steps import Steps
from trl_ext.slateq.logs.cells import Rows, Table, row_error
from trl_ext.slateq.logs.records import Catalogue, Record, read_catalogue, read_records
from trl_ext.slateq.model.observations import FEATURE_KEYS, Observation, select_rows, to_observation

logger = logging.getLogger(__name__)

HELD_OUT_SHARE = 0.1
_MOST_POSITIONS = 1000


@dataclass
class SlateLogs(Steps):
    """Logged slates, session by session and in order. `read_logs` makes them."""

    rewards: np.ndarray  # (rows, positions)
    session: np.ndarray
    row_number: np.ndarray  # in the source
    propensity: np.ndarray | None
    item_propensities: np.ndarray | None
    source: str
    has_positions: bool  # else the order within a slate means nothing
    has_candidates: bool  # else it is not known what else could have been shown
    has_lone_impressions: bool  # each row is one position of a slate whose others are not known

    def split(self, share: float) -> tuple["SlateLogs", "SlateLogs"]:
        """Logs to train on, and `share` of the sessions held out."""
        sessions = np.unique(self.session)
        if len(sessions) < 2:
            raise UsageError(
                f"{self.source} has one session, so none can be held out. Pass eval_dataset (--eval_file)."
            )
        count = min(max(round(share * len(sessions)), 1), len(sessions) - 1)
        is_held_out = np.isin(self.session, np.random.default_rng(0).permutation(sessions)[:count])
        return self._keep(~is_held_out), self._keep(is_held_out)

    def _keep(self, kept: np.ndarray) -> "SlateLogs":
        parts: dict[str, Any] = {field.name: getattr(self, field.name) for field in fields(self)}
        parts |= {name: value[kept] for name, value in parts.items() if isinstance(value, np.ndarray)}
        parts["observation"] = select_rows(self.observation, kept)
        parts["next_row"] = np.where(parts["next_row"] >= 0, (kept.cumsum() - 1)[parts["next_row"]], -1)
        return SlateLogs(**parts)

    def require_candidates(self, slate_size: int) -> None:
        counts = self.observation["item_mask"].sum(1)
        if (short := np.flatnonzero(counts < slate_size)).size:
            fault = f"slate_size={slate_size} is larger than its {counts[short[0]]} candidates"
            way_out = "Lower slate_size, or leave it out to follow each logged slate"
            raise row_error(self.source, self.row_number[short[0]], f"{fault}. {way_out}")


def read_logs(
    table: Table, items: Table | None = None, columns: Mapping[str, str] | None = None, *, all_candidates: bool = False
) -> SlateLogs:
    """Read click logs into memory. docs/slateq.md has the schema.

    Args:
        table: A file or a dataset, with one row for each slate or for each impression.
        items: A file or a dataset that gives `item_features` or `item_text` once for each `item_id`.
        columns: Maps the schema's column names to your own, such as `{"click": "was_clicked"}`.
        all_candidates: Whether any item could have been shown in any slate: those of `items`, or else all in the logs.

    Returns:
        The logs, ordered by session and step, for `SlateQTrainer`'s `train_dataset` or `eval_dataset`.
    """
    rows, catalogue = open_tables(table, items, columns, may_only_list=all_candidates)
    records = list(read_records(rows, catalogue, _all_items(rows, catalogue) if all_candidates else None))
    if not records:
        raise UsageError(f"{rows.source} has no rows. Pass logs with data in them.")
    rows.mention_unread()
    check_widths(rows, [(record.number, record.inputs) for record in records])
    sessions = _sessions(rows, records)
    records = [record for session in sessions for record in session]
    session = np.repeat(np.arange(len(sessions)), [len(session) for session in sessions])
    is_last = np.append(session[1:] != session[:-1], True)
    is_cut = np.array([record.cells.get("truncated", False) for record in records])
    has_positions = "slate" in rows or "position" in rows
    if not has_positions:
        logger.warning(
            '%s has no "position", so no position bias is learned. If users saw an order, name its column in '
            "columns (--log_columns), as position=YOURS.",
            rows.source,
        )
    is_lone = "slate" not in rows and "session_id" not in rows and "position" in rows
    if repeats := sum(-1 in record.slate for record in records):
        logger.info("%s: %d slates show an item twice; it counts once, at its first position.", rows.source, repeats)
    if is_lone:
        _move_to_their_positions(rows, records)
    has_unshown = any(len(record.inputs["item_ids"]) > len(record.slate) - record.slate.count(-1) for record in records)
    item_propensities = _all_or_none(rows, records, "item_propensities")
    propensity = _all_or_none(rows, records, "propensity")
    return SlateLogs(
        observation=_observation(rows, records),
        slate=_pad([record.slate for record in records], -1, np.int64),
        clicks=_pad([record.clicks for record in records], False, bool),
        reward=np.array([record.reward for record in records], np.float32),
        terminated=is_last & ~is_cut,
        next_row=np.where(is_last | is_cut, -1, np.arange(len(records)) + 1),
        rewards=_pad([record.rewards for record in records], 0.0, np.float32),
        session=session,
        row_number=np.array([record.number for record in records]),
        propensity=None if propensity is None else np.array(propensity),
        item_propensities=None if item_propensities is None else _pad(item_propensities, 1.0, np.float64),
        source=rows.source,
        has_positions=has_positions,
        has_candidates="candidates" in rows or has_unshown,
        has_lone_impressions=is_lone,
    )


def _all_items(rows: Rows, catalogue: Catalogue | None) -> list[str]:
    for name in (name for name in ("candidates", "item_features", "item_text", "item_texts") if name in rows):
        raise UsageError(
            f'all_candidates makes every item a candidate, and {rows.source} has "{name}" for its own. Leave the '
            "option out, or remove the column and describe the items in an items file."
        )
    listed = (row.get("slate", [row.get("item_id")]) for _, row in rows)
    ids = list(catalogue or sorted({name for names in listed for name in names if name is not None}))
    features = next(iter(catalogue.values())).get("item_features", ()) if catalogue else ()
    size = len(rows) * len(ids) * (32 + 8 * len(features))  # as records, and again as arrays
    with fitting_in_memory(size, f"{rows.source} with all_candidates", 'List fewer in "candidates" instead.'):
        return ids


def _move_to_their_positions(rows: Rows, records: list[Record]) -> None:
    """Positions count from 1, or from 0 if any is 0. Those before a lone impression are empty."""
    first = min(1, *(record.cells["position"] for record in records))
    for record in records:
        if (before := record.cells["position"] - first) >= _MOST_POSITIONS:
            raise rows.refuse(record.number, f"its position is over {_MOST_POSITIONS}. Give its place in its slate")
        record.slate[:0], record.clicks[:0], record.rewards[:0] = [-1] * before, [False] * before, [0.0] * before
        record.cells.get("item_propensities", [])[:0] = [1.0] * before


def _observation(rows: Rows, records: list[Record]) -> Observation:
    longest = max(records, key=lambda record: len(record.inputs["item_ids"]))
    count = len(longest.inputs["item_ids"])
    size = len(records) * (16 * count + 4 * np.size(longest.inputs.get("item_features", ())))
    way_out = f"Every row is padded to the {count} candidates of row {longest.number}: list fewer, or pass fewer rows."
    with fitting_in_memory(size, rows.source, way_out):
        return to_observation({key: [record.inputs[key] for record in records] for key in records[0].inputs})


def open_tables(
    table: Table,
    items: Table | None,
    columns: Mapping[str, str] | None,
    may_only_list: bool = False,
    optional: Collection[str] = (),
) -> tuple[Rows, Catalogue | None]:
    """The rows of `table`, and the catalogue of `items`. Each takes the names in `columns` that are its own."""
    if items is None:
        return Rows(table, columns, optional), None
    of_items = ("item_id", "item_text", "item_features")
    item_rows = Rows(items, {name: own for name, own in (columns or {}).items() if name in of_items}, optional)
    rows = Rows(table, columns, (*of_items, *optional))
    for name in ("item_features", "item_text"):
        if name in item_rows and (name in rows or f"{name}s" in rows):
            raise UsageError(f"{rows.source} and {item_rows.source} both give {name}. Keep it in one of them.")
    if not may_only_list:
        item_rows.require_any("item_features", "item_text")
    item_rows.mention_unread()
    return rows, read_catalogue(item_rows)


def check_widths(rows: Rows, numbered: Sequence[tuple[int, dict[str, Any]]]) -> None:
    first_number, first = numbered[0]
    for key in first.keys() & FEATURE_KEYS:
        width = np.shape(first[key])[-1]
        for number, inputs in numbered:
            if (found := np.shape(inputs[key])[-1]) != width:
                raise rows.refuse(
                    number, f'"{key}" has {found} numbers, and row {first_number} has {width}. Match them'
                )


def _sessions(rows: Rows, records: list[Record]) -> list[list[Record]]:
    by_id: dict[object, list[Record]] = {}
    for record in records:
        by_id.setdefault(record.cells.get("session_id", record.number), []).append(record)
    if "session_id" not in rows:
        logger.warning(
            '%s has no "session_id", so each row is a whole session, with no future to learn. If rows belong together, '
            "name the column that joins them in columns (--log_columns), as session_id=YOURS.",
            rows.source,
        )
    if "step" in rows:
        for session in by_id.values():
            session.sort(key=lambda record: record.cells["step"])
            for earlier, later in pairwise(session):
                if earlier.cells["step"] == later.cells["step"]:
                    raise rows.refuse(later.number, f"it has the session and step of row {earlier.number}. Keep one")
    return list(by_id.values())


def _all_or_none(rows: Rows, records: list[Record], name: str) -> list[Any] | None:
    lacking = [record for record in records if name not in record.cells]
    if len(lacking) == len(records):
        return None
    if lacking:
        raise rows.refuse(lacking[0].number, "it has no propensity, and other rows have. Give one to all, or to none")
    return [record.cells[name] for record in records]


def _pad(lists: list[list[Any]], filler: Any, dtype: type) -> np.ndarray:
    width = max(map(len, lists))
    return np.array([row + [filler] * (width - len(row)) for row in lists], dtype)
