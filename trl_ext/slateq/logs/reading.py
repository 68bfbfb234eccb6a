"""Reading click logs from a file or a dataset."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from trl_ext.errors import UsageError
from trl_ext.models.memory import fitting_in_memory
from trl_ext.slateq.logs.cells import Rows, Table
from trl_ext.slateq.logs.ragged import Ragged
from trl_ext.slateq.logs.records import Catalogue, Record, read_catalogue, read_records
from trl_ext.slateq.logs.slate_logs import SlateLogs
from trl_ext.slateq.model.observations import FEATURE_KEYS, ITEM_KEYS, USER_KEYS, number_names

logger = logging.getLogger(__name__)

_MOST_POSITIONS = 1000
_BLOCK = 4096  # a record is many times the size of its numbers, so few are held at once
_TYPES = {"slate": np.int64, "clicks": bool, "rewards": np.float32, "item_propensities": np.float64}
_TYPES |= dict.fromkeys(FEATURE_KEYS, np.float32) | {"reward": np.float32, "propensity": np.float64, "time": np.float64}
_TYPES |= dict.fromkeys(("number", "num_candidates", "num_positions"), np.int64) | {"truncated": bool}
_FILLERS = {"slate": -1, "clicks": False, "rewards": 0.0, "item_propensities": 1.0}
Columns = dict[str, np.ndarray]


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
        Logs for `SlateQTrainer`, ordered by session and step.
    """
    rows, catalogue = open_tables(table, items, columns, may_only_list=all_candidates)
    return logs_of(rows, catalogue, _all_items(rows, catalogue) if all_candidates else None)


def logs_of(rows: Rows, catalogue: Catalogue | None = None, candidates: list[str] | None = None) -> SlateLogs:
    found = _to_columns(rows, read_records(rows, catalogue, candidates))
    rows.mention_unread()
    has_positions = "slate" in rows or "position" in rows
    if not has_positions:
        logger.warning(
            '%s has no "position", so no position bias is learned. If users saw an order, name its column in '
            "columns (--log_columns), as position=YOURS.",
            rows.source,
        )
    is_lone = "slate" not in rows and "session_id" not in rows and "position" in rows
    if repeats := (found["slate"] < 0).sum():
        logger.info("%s: %d items are shown twice in a slate; each counts at its first position.", rows.source, repeats)
    counts, lengths = found["num_candidates"], found["num_positions"]
    has_unshown = counts.sum() > lengths.sum() - repeats
    has_propensities = _all_or_none(rows, found, np.isnan(found["item_propensities"][lengths.cumsum() - 1]))
    if is_lone:
        _move_to_their_positions(rows, found)
    of_slates: dict[str, Any] = {key: Ragged.of(found[key], found["num_positions"], _FILLERS[key]) for key in _FILLERS}
    observation: dict[str, Any] = {key: found[key] for key in (*USER_KEYS, "time") if key in found}
    for key in (key for key in ITEM_KEYS if key in found):
        observation[key] = Ragged.of(found[key], counts, 0 if key in FEATURE_KEYS else "")
    observation["item_mask"] = Ragged.of(np.ones(counts.sum(), bool), counts, False)

    session, order = _sessions(rows, found)
    next_row = np.full(len(order), -1)
    next_row[order[:-1]] = np.where(np.diff(session[order]) == 0, order[1:], -1)
    return SlateLogs(
        observation=observation,
        **of_slates | ({} if has_propensities else {"item_propensities": None}),
        reward=found["reward"],
        terminated=(next_row < 0) & ~found["truncated"],
        next_row=np.where(found["truncated"], -1, next_row),
        session=session,
        row_number=found["number"],
        propensity=found["propensity"] if _all_or_none(rows, found, np.isnan(found["propensity"])) else None,
        source=rows.source,
        columns=rows.columns,
        has_positions=has_positions,
        has_candidates="candidates" in rows or bool(has_unshown),
        has_lone_impressions=is_lone,
    ).keep(order)


def as_logs(logs: Table | SlateLogs, columns: Mapping[str, str]) -> SlateLogs:
    """`columns` are those of a ranker's training. They apply as far as the table has them."""
    return logs if isinstance(logs, SlateLogs) else logs_of(Rows(logs, columns, optional=columns))


def _to_columns(rows: Rows, records: Iterator[Record]) -> Columns:
    """An entry for each record, or for each of its candidates or positions in turn."""
    blocks, first = defaultdict(list), list[Record]()
    while block := list(islice(records, _BLOCK)):
        first = first or block[:1]
        check_widths(rows, [(record["number"], record) for record in first + block])
        for key in block[0]:
            values = [record[key] for record in block]
            values = list(chain.from_iterable(values)) if key in (*ITEM_KEYS, *_FILLERS) else values
            blocks[key].append(np.array(values, _TYPES.get(key, object)))
    if not first:
        raise UsageError(f"{rows.source} has no rows. Pass logs with data in them.")
    size = max(sum(array.nbytes for array in arrays) for arrays in blocks.values())
    with fitting_in_memory(size, rows.source, "List fewer candidates or features, or pass fewer rows."):
        return {key: np.concatenate(blocks.pop(key)) for key in list(blocks)}


def _all_items(rows: Rows, catalogue: Catalogue | None) -> list[str]:
    for name in (name for name in ("candidates", "item_features", "item_text", "item_texts") if name in rows):
        raise UsageError(
            f'all_candidates makes every item a candidate, and {rows.source} has "{name}" for its own. Leave the '
            "option out, or remove the column and describe the items in an items file.",
            option="all_candidates",
        )
    listed = (row.get("slate", [row.get("item_id")]) for _, row in rows)
    ids = list(catalogue or sorted({name for names in listed for name in names if name is not None}))
    features = next(iter(catalogue.values())).get("item_features", ()) if catalogue else ()
    size = len(rows) * len(ids) * (16 + 8 * len(features))  # in blocks, and again joined
    with fitting_in_memory(size, f"{rows.source} with all_candidates", 'List fewer in "candidates" instead.'):
        return ids


def _move_to_their_positions(rows: Rows, found: Columns) -> None:
    """Positions count from 1, or from 0 if any is 0. Those before a lone impression are empty."""
    lengths = found["position"] + 1 - min(1, found["position"].min())
    for number in found["number"][lengths > _MOST_POSITIONS]:
        raise rows.refuse(number, f"its position is over {_MOST_POSITIONS}. Give its place in its slate")
    lengths = found["num_positions"] = lengths.astype(np.int64)
    for key, filler in _FILLERS.items():
        moved = np.full(lengths.sum(), filler, found[key].dtype)
        moved[lengths.cumsum() - 1], found[key] = found[key], moved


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
    of_items = ("item_id", "item_text", "item_features", "item_categories")
    item_rows = Rows(items, {name: own for name, own in (columns or {}).items() if name in of_items}, optional)
    rows = Rows(table, columns, (*of_items, *optional))
    for name in of_items[1:]:
        if name in item_rows and (name in rows or f"{name}s" in rows):
            raise UsageError(f"{rows.source} and {item_rows.source} both give {name}. Keep it in one of them.")
    if not may_only_list:
        item_rows.require_any("item_features", "item_text", "item_categories")
    item_rows.mention_unread()
    return rows, read_catalogue(item_rows)


def check_widths(rows: Rows, numbered: Sequence[tuple[int, dict[str, Any]]]) -> None:
    first_number, first = numbered[0]
    for key in first.keys() & FEATURE_KEYS:
        width = np.shape(first[key])[-1]
        for number, inputs in numbered:
            if (found := np.shape(inputs[key])[-1]) != width:
                fault = f'"{key}" has {found} numbers, and row {first_number} has {width}. Match them'
                raise rows.refuse(number, fault)


def _sessions(rows: Rows, found: Columns) -> tuple[np.ndarray, np.ndarray]:
    """The number of each record's session, and the order of the records: by session, then by step or else time."""
    if "session_id" not in rows:
        logger.warning(
            '%s has no "session_id", so each row is a whole session, with no future to learn. If rows belong together, '
            "name the column that joins them in columns (--log_columns), as session_id=YOURS.",
            rows.source,
        )
    session = number_names(found["session_id"])[1].astype(np.int64)
    step = np.unique(found["step" if "step" in rows or "time" not in rows else "time"], return_inverse=True)[1]
    order = np.lexsort((step, session))
    if "step" in rows:
        for place in np.flatnonzero((np.diff(session[order]) == 0) & (np.diff(step[order]) == 0)):
            earlier, later = found["number"][order[place : place + 2]]
            raise rows.refuse(later, f"it has the session and step of row {earlier}. Keep one")
    return session, order


def _all_or_none(rows: Rows, found: Columns, lacks: np.ndarray) -> bool:
    """Whether the records have a propensity."""
    if lacks.any() and not lacks.all():
        fault = "it has no propensity, and other rows have. Give one to all, or to none"
        raise rows.refuse(found["number"][lacks.argmax()], fault)
    return not lacks.any()
