import csv
import json

import numpy as np
import openpyxl
import pytest
from datasets import Dataset

from trl_ext.errors import UsageError
from trl_ext.slateq import read_logs

SLATES = [
    {"session_id": "007", "step": 1, "query": "null", "candidates": ["b", "c"], "slate": ["c"], "clicks": [0]}
    | {"rewards": [0.0], "item_features": [[2.0], [3.0]]},
    {"session_id": "7", "step": 0, "query": "NA", "candidates": ["a"], "slate": ["a"], "clicks": [1]}
    | {"rewards": [4.0], "item_features": [[1.0]]},
    {
        "session_id": "007",
        "step": 0,
        "query": "007",
        "candidates": ["a", "b", "c"],
        "slate": ["b", "a"],
        "clicks": [1, 1],
    }
    | {"rewards": [1.5, 2.0], "item_features": [[1.0], [2.0], [3.0]]},
]


def as_impressions(slates):
    rows = []
    for slate in slates:
        for item, features in zip(slate["candidates"], slate["item_features"], strict=True):
            at = slate["slate"].index(item) if item in slate["slate"] else None
            shown = {"position": None, "click": None, "reward": None}
            if at is not None:
                shown = {"position": at + 1, "click": slate["clicks"][at], "reward": slate["rewards"][at]}
            shared = {name: slate[name] for name in ("session_id", "step", "query")}
            rows.append(shared | {"item_id": item, "item_features": features} | shown)
    return rows


def write(rows, path):
    if path.suffix == ".parquet":
        Dataset.from_list(rows).to_parquet(path)
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for cells in (rows[0], *(row.values() for row in rows)):
            book.active.append([json.dumps(cell) if isinstance(cell, list) else cell for cell in cells])
        book.save(path)
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    else:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows({k: json.dumps(v) if isinstance(v, list) else v for k, v in row.items()} for row in rows)
    return path


def read(*rows, **options):
    return read_logs(Dataset.from_list(list(rows)), **options).padded()


@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet", "xlsx"])
@pytest.mark.parametrize("layout", [list, as_impressions])
def test_every_format_and_layout_gives_the_same_sessions(tmp_path, ending, layout):
    logs = read_logs(write(layout(SLATES), tmp_path / f"logs.{ending}")).padded()
    assert logs.observation["query"].tolist() == ["007", "null", "NA"]
    assert logs.observation["item_ids"].tolist() == [["a", "b", "c"], ["b", "c", ""], ["a", "", ""]]
    assert logs.observation["item_features"][..., 0].tolist() == [[1, 2, 3], [2, 3, 0], [1, 0, 0]]
    assert logs.observation["item_mask"].sum(1).tolist() == [3, 2, 1]
    assert logs.slate.tolist() == [[1, 0], [1, -1], [0, -1]]
    assert logs.clicks.tolist() == [[True, True], [False, False], [True, False]]
    assert logs.reward.tolist() == [3.5, 0, 4]
    assert (logs.next_row.tolist(), logs.terminated.tolist()) == ([1, -1, -1], [False, True, True])


def test_a_repeated_item_counts_once_and_later_ones_keep_their_positions():
    logs = read({"slate": [5, 6, 5, 7], "clicks": [0, 0, 1, 1]})
    assert logs.observation["item_ids"].tolist() == [["5", "6", "7"]]
    assert logs.slate.tolist() == [[0, 1, -1, 2]]
    assert logs.clicks.tolist() == [[True, False, False, True]]
    assert logs.reward.tolist() == [2]


@pytest.mark.parametrize(
    ("cells", "clicks", "reward"),
    [
        ({"clicked": "b"}, [False, True], 1),
        ({"clicked": ["a", "b"]}, [True, True], 2),
        ({"clicked": None}, [False, False], 0),
        ({"rewards": [0, 30.5]}, [False, True], 30.5),
        ({"clicks": [True, False], "reward": -2}, [True, False], -2),
    ],
)
def test_clicks_come_as_flags_ids_or_rewards(cells, clicks, reward):
    logs = read({"slate": ["a", "b"]} | cells)
    assert (logs.clicks.tolist(), logs.reward.tolist()) == ([clicks], [reward])


def test_a_session_that_was_cut_short_has_not_ended():
    logs = read({"session_id": 1, "slate": [1], "clicks": [0], "truncated": True})
    assert (logs.terminated.tolist(), logs.next_row.tolist()) == ([False], [-1])


def test_an_items_table_and_own_column_names():
    items = Dataset.from_list([{"sku": 1, "title": "one"}, {"sku": 2, "title": "two"}])
    columns = {"slate": "shown", "item_id": "sku", "item_text": "title"}
    logs = read({"shown": [2, 1], "clicks": [0, 1]}, items=items, columns=columns)
    assert logs.observation["item_texts"].tolist() == [["two", "one"]]
    with pytest.raises(UsageError, match='item "3" is not in the items file'):
        read({"shown": [3], "clicks": [0]}, items=items, columns=columns)


def test_a_split_keeps_sessions_whole_and_linked():
    rows = [{"session_id": s, "user_features": [s, t], "slate": [1], "clicks": [0]} for t in range(3) for s in range(8)]
    parts = read_logs(Dataset.from_list(rows)).split(0.25)
    assert [len(part) for part in parts] == [18, 6]
    assert not set(parts[0].session) & set(parts[1].session)
    for part in parts:
        batch = part.batch(np.arange(len(part)))
        moved = batch.next_observation["user_features"] - batch.observation["user_features"]
        assert moved[batch.has_next].tolist() == [[0, 1]] * (len(part) * 2 // 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"clicked": "z"}, 'the click on "z" is outside its slate'),
        ({"clicks": [0, 1]}, "a click lies outside its slate"),
        ({"clicks": [2]}, 'Give 0 or 1. If these are the ids .* "clicked"'),
        ({"clicks": []}, "write a 0 for each position"),
        ({"clicked": "-1"}, "is empty for no click"),
        ({"slate": ["a", "b"], "clicks": [0, 0]}, "slate of 2 is larger than its 1 candidates"),
        ({"slate": ["z"]}, "not among the candidates"),
        ({"slate": []}, "the slate is empty"),
        ({"item_features": [[float("nan")]]}, '"item_features" holds NaN'),
        ({"item_features": [[None]]}, '"item_features" holds NaN, infinity or a gap'),
        ({"item_features": [[1.0, 2.0]]}, "has 2 numbers, and row 0 has 1"),
        ({"item_features": [[1.0], [2.0]]}, "2 entries for 1 candidates"),
        ({"rewards": [float("inf")]}, "infinity"),
        ({"propensity": 0}, "above 0"),
        ({"session_id": "007", "step": 1}, "session and step of row 0"),
    ],
)
def test_a_bad_slate_is_refused_with_its_row(tmp_path, change, message):
    path = write([SLATES[0], SLATES[1] | change], tmp_path / "logs.jsonl")
    if "clicked" in change:
        path = write([{"slate": ["a"], "clicked": "a"}, {"slate": ["a"]} | change], path)
    with pytest.raises(UsageError, match=rf"logs.jsonl, row 1 .*{message}"):
        read_logs(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"position": None, "click": 1}, "outside its slate: it has no position"),
        ({"position": 2}, "position 2 is taken twice"),
        ({"query": "other"}, '"query" differs within one slate'),
        ({"reward": "1,5 s"}, "no number"),
        ({"reward": None}, '"reward" is empty'),
    ],
)
def test_a_bad_impression_is_refused_with_its_row(tmp_path, change, message):
    rows = as_impressions(SLATES[2:])
    rows[1] |= change
    with pytest.raises(UsageError, match=rf"row 1 .*{message}"):
        read_logs(write(rows, tmp_path / "logs.csv"))


def test_stray_spaces_make_no_new_id_or_query(tmp_path):
    path = tmp_path / "logs.csv"
    path.write_text(
        "session_id; query; item_id; position; click\n1; red\xa0shoes; a; 1; 0\n1 ;red shoes ;b;2;TRUE", "utf-8"
    )
    logs = read_logs(path).padded()
    assert (logs.observation["query"].tolist(), logs.observation["item_ids"].tolist()) == (["red shoes"], [["a", "b"]])


def test_a_european_spreadsheet_with_its_own_names(tmp_path):
    path = tmp_path / "logs.csv"
    path.write_text("Export\nSession ID;Query;ItemId;Position;Dauer\n1;1,5;a;1;1.200\n1;1,5;b;2;0,25\n")
    logs = read_logs(path, columns={"reward": "dauer"}).padded()
    assert (logs.rewards.tolist(), logs.observation["query"].tolist()) == ([[1200, 0.25]], ["1,5"])


def test_an_id_that_pandas_wrote_as_a_float_is_that_id(tmp_path):
    path = tmp_path / "logs.csv"
    path.write_text('query,slate,clicked\n2.0,"[4, 5]",5.0\n2.0,"[4, 5]",\n')
    logs = read_logs(path).padded()
    assert (logs.clicks.tolist(), logs.observation["query"][0]) == ([[False, True], [False, False]], "2.0")


def test_flags_are_not_taken_for_the_ids_0_and_1():
    flags = {"slate": [0, 1, 2], "clicked": [0, 0, 1]}
    with pytest.raises(UsageError, match=r'row 0 .* Name the column "clicks"'):
        read(flags)
    with pytest.raises(UsageError, match=r'row 1 .* Name the column "clicks"'):
        read(flags | {"clicked": []}, flags)
    assert read(flags, columns={"clicks": "clicked"}).clicks.tolist() == [[False, False, True]]
    ids = read({"slate": [1, 0], "clicked": [0, 1]}, {"slate": [1, 0], "clicked": [0]})
    assert ids.clicks.tolist() == [[True, True], [False, True]]


def test_a_column_of_the_other_layout_is_not_passed_over():
    with pytest.raises(UsageError, match='"slate_propensity" belongs to the other layout'):
        read({"slate": [1], "clicks": [1], "slate_propensity": 0.5})


def test_a_missing_column_is_named_beside_those_that_exist():
    with pytest.raises(UsageError, match=r'no column "clicks" or "clicked" or "rewards" \(it has: slate, taps\)'):
        read({"slate": [1], "taps": [1]})


def test_nan_is_an_empty_click_on_an_item_that_was_not_shown():
    shown, gap = {"session_id": 1, "item_id": 1, "position": 1.0, "click": 1.0}, float("nan")
    assert read(shown, shown | {"item_id": 2, "position": gap, "click": gap}).slate.tolist() == [[0]]
    with pytest.raises(UsageError, match='"click" is empty'):
        read(shown | {"click": gap})


def test_rows_that_are_no_dataset_are_refused():
    with pytest.raises(UsageError, match=r"is a list\. .*Dataset\.from_list"):
        read_logs(SLATES)


def test_labelled_texts_need_no_id_and_no_position(tmp_path, caplog):
    path = tmp_path / "answers.csv"
    path.write_text("question,label,answer\nwho,1,Ann\nwho,0,Rome\nwhere,1,Rome\n")
    logs = read_logs(
        path, columns={"session_id": "question", "query": "question", "item_text": "answer", "click": "label"}
    ).padded()
    assert logs.observation["item_texts"].tolist() == [["Ann", "Rome"], ["Rome", ""]]
    assert (logs.clicks.tolist(), logs.has_positions) == ([[True, False], [True, False]], False)
    assert "position=YOURS" in caplog.text


def test_lone_impressions_keep_their_positions_among_all_items():
    rows = (
        {"item_id": "b", "position": 3, "click": 1, "propensity": 0.2},
        {"item_id": "a", "position": 1, "click": 0, "propensity": 0.5},
    )
    assert not read(*rows).has_candidates
    logs = read(*rows, items=Dataset.from_dict({"item_id": list("abc")}), all_candidates=True)
    assert logs.observation["item_ids"].tolist() == [list("abc")] * 2
    assert (logs.slate.tolist(), logs.rewards.tolist()) == ([[-1, -1, 1], [0, -1, -1]], [[0, 0, 1], [0, 0, 0]])
    assert logs.item_propensities.tolist() == [[1, 1, 0.2], [0.5, 1, 1]]
    with pytest.raises(UsageError, match='has "candidates" for its own'):
        read(SLATES[0], all_candidates=True)


def test_a_flag_for_each_impression_under_another_name_is_explained():
    with pytest.raises(UsageError, match='name it "click"'):
        read({"item_id": 1, "clicked": 1})
