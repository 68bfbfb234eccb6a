"""Rows of either log layout as one kind of record: a slate, its candidates and what the user did."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from trl_ext.errors import UsageError
from trl_ext.slateq.logs.cells import IF_IDS, CellError, Row, Rows
from trl_ext.slateq.model.observations import ITEM_KEYS, USER_KEYS, last_clicks, tidy_text

# The plural column of a slate's row, and the singular one of an impression's or of a catalogue's.
_ITEM_COLUMNS = {"item_features": "item_features", "item_texts": "item_text", "item_categories": "item_categories"}
_SHARED_BY_A_SLATE = ("session_id", "step", "truncated", *USER_KEYS, "slate_propensity")
_OF_IMPRESSIONS = ("item_id", "item_text", "position", "click", "slate_propensity")
_OF_SLATE_ROWS = ("candidates", "item_texts", "clicks", "clicked", "rewards", "item_propensities")
_FOR_CLICKS = {
    "slate": 'Name it "clicks" if it has a 0 or 1 for each position, or "clicked" if it has ids (--log_columns).',
    "impression": 'If it has a 0 or 1 in each row, name it "click" (--log_columns).',
}
Catalogue = dict[str, Row]
Record = dict[str, Any]
"""A ranker's inputs, and what the user did. "slate" has indices of candidates, and -1 where an item came again."""


def read_catalogue(rows: Rows) -> Catalogue:
    rows.require_any("item_id")
    catalogue: Catalogue = {}
    for number, row in rows:
        for name in ("item_id", *_ITEM_COLUMNS.values()):
            if name in rows and name not in row:
                raise rows.refuse(number, f'"{name}" is empty. Fill it in')
        if catalogue.setdefault(row["item_id"], row) is not row:
            raise rows.refuse(number, f'item "{row["item_id"]}" is listed twice. Keep one row')
    return catalogue


def read_inputs(rows: Rows, row: Row, ids: list[str] | None, catalogue: Catalogue | None) -> dict[str, Any]:
    """What a ranker sees of one row whose candidates are `ids`."""
    inputs = {key: row.get(key, "") for key in ("user_id", "query") if key in rows}
    if "user_features" in rows:
        inputs["user_features"] = _filled(row, "user_features")
        if inputs["user_features"].ndim != 1 or not inputs["user_features"].size:
            raise CellError('"user_features" must be one list of numbers')
    inputs |= {key: _filled(row, key) for key in ("time", "user_categories") if key in rows}
    if "user_clicks" in rows:
        inputs["user_clicks"] = last_clicks([row.get("user_clicks", [])])[0]
    if ids is not None:
        inputs["item_ids"] = ids
    for plural, singular in _ITEM_COLUMNS.items():
        if plural in rows or plural in row:
            inputs[plural] = _filled(row, plural)
        elif catalogue and ids is not None and singular in next(iter(catalogue.values())):
            for missing in set(ids) - catalogue.keys():
                raise CellError(f'item "{missing}" is not in the items file. Add it there')
            inputs[plural] = [catalogue[name][singular] for name in ids]
        if plural == "item_categories" and plural in inputs and np.ndim(inputs[plural]) != 2:
            raise CellError('"item_categories" must list a category for each candidate')
        if ids is not None and len(inputs.get(plural, ids)) != len(ids):
            raise CellError(f'"{plural}" has {len(inputs[plural])} entries for {len(ids)} candidates. Give one each')
    if (features := inputs.get("item_features")) is not None:
        is_ragged = isinstance(features, list) and len({each.shape for each in features}) > 1
        if is_ragged or np.ndim(features) != 2:
            raise CellError('"item_features" must give each candidate a list of numbers, all of one length')
        inputs["item_features"] = np.asarray(features)
    return inputs


def drop_repeats(inputs: dict[str, Any]) -> list[int]:
    """Keep the first of the candidates that share an id, and return where those that are kept stood."""
    keys = [key for key in ITEM_KEYS if key in inputs]
    if len({len(inputs[key]) for key in keys}) > 1:
        raise CellError(f"{' and '.join(keys)} differ in length. Give each candidate one of both")
    firsts: dict[object, int] = {}
    for place, name in enumerate(inputs.get("item_ids", range(len(inputs[keys[0]])))):
        firsts.setdefault(name, place)
    if len(firsts) < len(inputs[keys[0]]):
        inputs |= {key: [inputs[key][place] for place in firsts.values()] for key in keys}
    return list(firsts.values())


def read_records(rows: Rows, catalogue: Catalogue | None, candidates: list[str] | None) -> Iterator[Record]:
    """`candidates` are those of every row, if the rows list none."""
    rows.require_any("slate", "item_id", "item_text")
    layout, foreign = ("slate", _OF_IMPRESSIONS) if "slate" in rows else ("impression", _OF_SLATE_ROWS)
    for name in (name for name in foreign if name in rows):
        way_out = "Rename or remove the column; docs/slateq.md lists both."
        raise UsageError(
            f'{rows.source} has a row for each {layout}, and "{name}" belongs to the other layout. '
            + (_FOR_CLICKS[layout] if name.startswith("click") else way_out)
        )
    if "slate" in rows:
        rows.require_any("clicks", "clicked", "rewards")
    if "clicked" in rows and "clicks" not in rows:
        _refuse_flags_as_ids(rows)
    for number, row in rows if "slate" in rows else _join_impressions(rows):
        try:
            yield _to_record(rows, number, row | {"candidates": candidates} if candidates else row, catalogue)
        except CellError as error:
            raise rows.refuse(number, error) from error


def _refuse_flags_as_ids(rows: Rows) -> None:
    """Where the items 0 and 1 exist, `[0, 0, 1]` would pass for clicks on them. It stops at the first row of ids."""
    misread = None
    for number, row in rows:
        shown, clicked = row.get("slate", []), row.get("clicked", [])
        if not clicked:  # no click, under either reading
            continue
        if len(clicked) != len(shown) or not {"0", "1", "True", "False"}.issuperset(clicked):
            return
        flagged = {name for name, flag in zip(shown, clicked, strict=True) if flag in ("1", "True")}
        if misread is None and flagged != set(clicked):
            misread = number
    if misread is not None:
        fault = '"clicked" lists ids, and here each row has a flag for each position. Name the column "clicks"'
        raise rows.refuse(misread, fault)


def _filled(row: Row, name: str) -> Any:
    if name not in row:
        raise CellError(f'"{name}" is empty. Fill it in, or remove the row')
    return row[name]


def _to_record(rows: Rows, number: int, row: Row, catalogue: Catalogue | None) -> Record:
    if "clicks" in rows and not row.get("clicks") and row.get("slate"):
        raise CellError('"clicks" is empty. For a slate without a click, write a 0 for each position')
    for name in ("session_id", "step", "slate", "rewards", "reward"):
        if name in rows and "slate" in rows:
            _filled(row, name)
    shown: list[str] = row["slate"]
    if not shown:
        raise CellError("the slate is empty. Remove the row")
    listed: list[str] = row.get("candidates", shown)
    if len(set(shown)) > len(listed):
        raise CellError(f"the slate of {len(shown)} is larger than its {len(listed)} candidates. List all of them")
    for stranger in (name for name in shown if name not in listed):
        raise CellError(f'the slate shows "{stranger}", which is not among the candidates. List it there')
    for name in ("clicks", "rewards", "item_propensities"):
        if len(row.get(name, shown)) != len(shown):
            outside = ", so a click lies outside its slate" if name == "clicks" and any(row[name][len(shown) :]) else ""
            hint = f". {IF_IDS}" if name == "clicks" else ""
            raise CellError(
                f'"{name}" has {len(row[name])} entries for a slate of {len(shown)}{outside}. Give one each{hint}'
            )
    clicks = _clicks(row, has_ids="clicked" in rows)
    rewards = row.get("rewards") or [row.get("reward", sum(clicks)) * click / max(sum(clicks), 1) for click in clicks]
    reward = row.get("reward", sum(rewards))

    # An item that is listed again is the same item: its first place takes the clicks and rewards of the others.
    inputs = read_inputs(rows, row, listed, catalogue)
    places = {listed[first]: place for place, first in enumerate(drop_repeats(inputs))}
    slate = [places[name] for name in shown]
    for position, name in enumerate(shown):
        if (first := shown.index(name)) < position:
            clicks[first], rewards[first] = clicks[first] or clicks[position], rewards[first] + rewards[position]
            slate[position], clicks[position], rewards[position] = -1, False, 0.0
    unknown = {"propensity": np.nan, "item_propensities": [np.nan] * len(slate)}
    defaults = {"session_id": number, "step": 0, "position": 0, "truncated": False, **unknown}
    record = inputs | {key: row.get(key, default) for key, default in defaults.items()}
    record |= {"number": number, "num_candidates": len(inputs["item_ids"]), "num_positions": len(slate)}
    return record | {"slate": slate, "clicks": clicks, "rewards": rewards, "reward": reward}


def _clicks(row: Row, has_ids: bool) -> list[bool]:
    shown, clicked = row["slate"], row.get("clicked", [])
    for stranger in (name for name in clicked if name not in shown):
        raise CellError(
            f'the click on "{stranger}" is outside its slate. "clicked" lists ids from "slate", and is empty for no '
            'click. If it has a 0 or 1 for each position, name the column "clicks"'
        )
    if "clicks" in row:
        if has_ids and {name for name, click in zip(shown, row["clicks"], strict=True) if click} != set(clicked):
            raise CellError('"clicks" and "clicked" disagree. Keep one of the two columns')
        return list(row["clicks"])
    if has_ids:
        return [name in clicked and shown.index(name) == position for position, name in enumerate(shown)]
    return [reward != 0 for reward in row["rewards"]]


def _join_impressions(rows: Rows) -> Iterator[tuple[int, Row]]:
    """The impressions of each session and step, or else time, as one slate's row, numbered like the first of them."""
    rows.require_any("click", "reward")
    groups: dict[tuple[object, object], list[tuple[int, Row]]] = {}
    for number, row in rows:
        if "position" not in rows:  # all were shown, in no known order
            row["position"] = number
        if "item_id" not in rows and "item_text" in row:
            row["item_id"] = tidy_text(row["item_text"])
        try:
            _check_impression(rows, row)
        except CellError as error:
            raise rows.refuse(number, error) from error
        step = row.get("step", row.get("time", 0))
        groups.setdefault((row.get("session_id", number), step), []).append((number, row))
    for group in groups.values():
        yield group[0][0], _join(rows, group)


def _check_impression(rows: Rows, row: Row) -> None:
    for name in ("session_id", "step", "time", "item_id", *_ITEM_COLUMNS.values()):
        if name in rows:
            _filled(row, name)
    if "position" not in row and "session_id" not in rows:
        raise CellError('"position" is empty, and no "session_id" joins this candidate to a slate. Add that column')
    if "position" in row:
        if (name := "click" if "click" in rows else "reward") not in row:
            raise CellError(f'"{name}" is empty. Write 0 for an item that was shown and not clicked')
        if row.get("click") and "reward" in rows:  # a gap is 0 only where nothing was clicked
            _filled(row, "reward")
    elif row.get("click") or row.get("reward"):
        raise CellError(f'the click on "{row["item_id"]}" is outside its slate: it has no position. Give it one')


def _join(rows: Rows, group: list[tuple[int, Row]]) -> Row:
    joined: Row = {}
    by_position: dict[int, Row] = {}
    for number, row in group:
        for name in row.keys() & _SHARED_BY_A_SLATE:
            first: Any = joined.setdefault(name, row[name])
            if not np.array_equal(first, row[name]):
                raise rows.refuse(number, f'"{name}" differs within one slate. Give each slate its own "step"')
        if "position" in row and by_position.setdefault(row["position"], row) is not row:
            raise rows.refuse(number, f'position {row["position"]} is taken twice. Give each slate its own "step"')
    shown = [by_position[position] for position in sorted(by_position)]
    joined |= {"slate": [row["item_id"] for row in shown], "candidates": [row["item_id"] for _, row in group]}
    joined |= {plural: [row[name] for _, row in group] for plural, name in _ITEM_COLUMNS.items() if name in rows}
    if "time" in rows:
        joined["time"] = min(row["time"] for _, row in group)
    if "session_id" not in rows:
        joined["position"] = shown[0]["position"]
    if "click" in rows:
        joined["clicks"] = [row["click"] for row in shown]
    if "reward" in rows:
        joined["rewards"] = [row.get("reward", 0.0) for row in shown]
    if "slate_propensity" in joined:
        joined["propensity"] = joined["slate_propensity"]
    if any("propensity" in row for row in shown):
        joined["item_propensities"] = [row["propensity"] for row in shown if "propensity" in row]
    return joined
