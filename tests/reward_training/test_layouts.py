import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.reward_training.helpers import written
from trl_ext.data.files import ROW_COLUMN, read_table
from trl_ext.reward_training.labels import COLUMNS, read_labels
from trl_ext.reward_training.layouts import shared_prompt

TEXT = "The cat sat. The dog ran."
QUESTION = [{"role": "user", "content": "Who sat?"}]
ASKED, CAT, DOG = (
    {"from": who, "value": text} for who, text in [("human", "Who sat?"), ("gpt", "cat"), ("gpt", "dog")]
)


@pytest.fixture(params=["jsonl", "csv"])
def read(request, tmp_path):
    """Reads rows as they are, and from a table with each list as JSON."""

    def through_file(*rows):
        path = tmp_path / f"labels.{request.param}"
        if request.param == "jsonl":
            written(path, rows)
        else:
            cells = [[each if isinstance(each, str) else json.dumps(each) for each in row.values()] for row in rows]
            with path.open("w", newline="") as file:
                csv.writer(file).writerows([rows[0], *cells])
        return read_labels(read_table(path, COLUMNS), "rows").remove_columns(ROW_COLUMN).to_list()

    return through_file


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected"),
    [
        ("\n\nHuman: Hi.\n\nAssistant: Yes?\n\nHuman: Who?\n\nAssistant:", " Well. The cat.", " Well. The car."),
        ("\n\nHuman: Who?\n\nAssistant:", "", " The cat."),
        ("Who sat?", " The cat.", " The car."),
        ("Who sat?", " A cat.", " The cat."),
        ("The sky is", " grey.", " green."),
        ("谁坐下了？", "是猫。", "是狗。"),
    ],
)
def test_whole_transcripts_are_parted_where_the_reply_starts(read, prompt, chosen, rejected):
    (pair,) = read({"chosen": prompt + chosen, "rejected": prompt + rejected})
    assert pair == {"prompt": prompt, "chosen": chosen, "rejected": rejected}


@given(*[st.text("ab .:\n", max_size=8)] * 3)
def test_the_shared_prompt_starts_both_texts(start, chosen, rejected):
    prompt = shared_prompt(start + chosen, start + rejected)
    assert (start + chosen).startswith(prompt) and (start + rejected).startswith(prompt)


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [ASKED], "chosen": CAT, "rejected": DOG},
        {"Conversations": [ASKED | {"from": "Human"}], "chosen": CAT, "rejected": DOG},
        {"chosen": [ASKED, CAT], "rejected": [ASKED, DOG]},
        {"prompt": QUESTION, "chosen": "cat", "rejected": "dog"},
    ],
)
def test_chats_are_read_from_sharegpt_and_from_json_text(read, row):
    assert read(row) == [{"prompt": QUESTION, "chosen": "cat", "rejected": "dog"}]


def test_a_reply_that_is_json_stays_text(read):
    row = {"prompt": "[1, 2]", "chosen": '{"from": "Paris", "value": "3"}', "rejected": "[]"}
    assert read(row) == [row]


@pytest.mark.parametrize(
    ("text", "column", "span"),
    [
        ("completion", "spans", [17, 20, "wrong"]),
        ("completion", "spans", [17, 20]),
        ("text", "label", [17, 20, "wrong"]),
        ("completion", "label", {"start": 17, "end": 20, "text": "dog", "labels": ["wrong"]}),
    ],
)
def test_spans_are_read_as_labelling_tools_write_them(read, text, column, span):
    found = read({"prompt": "a", text: TEXT, column: []}, {"prompt": "b", text: TEXT, column: [span]})
    assert [row["labels"] for row in found] == [[True, True], [True, False]]


def test_label_studios_export_joins_annotators_and_leaves_out_unfinished_tasks(tmp_path, caplog):
    def annotation(*values, was_cancelled=False):
        return {"result": [{"value": value, "to_name": "text"} for value in values], "was_cancelled": was_cancelled}

    cat, dog = ({"start": at, "end": at + 3, "text": TEXT[at : at + 3], "labels": ["wrong"]} for at in (4, 17))
    tasks = [
        [annotation(dog, {"choices": ["bad"]}), annotation(cat, was_cancelled=True)],
        [],
        [annotation()],
        [annotation(was_cancelled=True)],
        [annotation(cat), annotation(dog)],
    ]
    export = [{"data": {"Document": "a", "text": TEXT}, "annotations": each, "meta": {}} for each in tasks]
    (path := tmp_path / "export.json").write_text(json.dumps(export))
    labels = read_labels(read_table(path), "export")
    assert labels["labels"] == [[True, False], [True, True], [False, False]] and labels[ROW_COLUMN] == [0, 2, 4]
    assert labels["document"] == ["a"] * 3 and "nobody annotated rows 1, 3" in caplog.text


def test_a_document_may_be_a_record(read):
    (row,) = read({"document": {"name": "Zoe", "stars": 4}, "prompt": "Sum up.", "completion": TEXT, "spans": []})
    assert row["document"] == row["prompt"] == "name: Zoe\n\nstars: 4"
