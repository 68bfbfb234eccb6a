import pytest
from datasets import Dataset

from tests.reward_training.helpers import rows, written
from trl_ext.errors import UsageError
from trl_ext.reward_training.labels import read_labels
from trl_ext.reward_training.quality import Cases, compare
from trl_ext.scripts.reward_run import LabelData

TEXT = "One is 10.  Two is 10. Six is 10."  # three sentences of ten characters
PAIR, STEPS, SPANS = (rows(kind, 1)[0] for kind in ("pairs", "steps", "spans"))


def say(role, text):
    return {"role": role, "content": text}


def load(tmp_path, table, has_chat_template=False, **options):
    return LabelData(train_file=written(tmp_path / "labels.jsonl", table), **options).load(has_chat_template)


@pytest.mark.parametrize(
    ("spans", "labels"),
    [
        ([], [True, True, True]),
        ([(0, 1)], [False, True, True]),
        ([(10, 12), (15, 15)], [True, True, True]),
        ([(0, 12)], [False, True, True]),
        ([(12, 15), (19, 22)], [True, False, True]),
        ([(5, 18), (23, 33)], [False, False, False]),
    ],
)
def test_a_sentence_is_flawed_when_a_span_touches_it(spans, labels):
    row = {"prompt": "a", "completion": TEXT, "spans": [{"start": start, "end": end} for start, end in spans]}
    (read,) = read_labels(Dataset.from_list([row]), "rows")
    assert read["labels"] == labels and "".join(read["completions"]) == TEXT


def test_a_csv_holds_its_spans_as_json(tmp_path):
    marked = '"[{""start"": 0, ""end"": 10, ""text"": ""One is 10."", ""labels"": [""wrong""]}]"'
    (path := tmp_path / "labels.csv").write_text(f"prompt,completion,spans\n007,{TEXT},{marked}\nb,{TEXT},\n")
    train = LabelData(train_file=str(path), eval_file=str(path)).load(False).train
    assert train["prompt"] == ["007", "b"] and train["labels"] == [[False, True, True], [True] * 3]


def test_in_a_csv_a_space_an_emoji_and_a_line_break_each_count_once(tmp_path):
    row = 'a,"  Zoë 😀 is 1.\r\n\r\nTwo.","[{""start"": 15, ""end"": 19, ""text"": ""Two.""}]"'
    (path := tmp_path / "labels.csv").write_bytes(f"prompt,completion,spans\r\n{row}\r\n".encode())
    assert LabelData(train_file=str(path), eval_file=str(path)).load(False).train["labels"] == [[True, False]]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ([SPANS, SPANS | {"spans": [{"start": 3, "end": 20}]}], "row 1 .*from 3 to 20 is not inside.* has 19 char"),
        ([SPANS | {"spans": [{"start": -1, "end": 2}]}], "row 0 .*not inside"),
        ([SPANS | {"spans": [{"start": 4, "end": 2}]}], "row 0 .*not inside"),
        ([SPANS | {"spans": [{"start_offset": 0, "end_offset": 2}]}], 'row 0 .*a "start" and an "end"'),
        ([SPANS | {"spans": [{"start": 0, "end": 2, "text": "cow"}]}], "row 0 .*quotes 'cow'"),
        ([SPANS | {"spans": "[{'start': 0}]"}], "row 0 .*Write one, in JSON"),
        ([PAIR, PAIR, SPANS], "row 2 .*holds error spans, and row 0 a preference pair"),
        ([STEPS, STEPS | PAIR], "row 1 .*holds both"),
        ([PAIR, PAIR | {"rejected": None}], 'row 1 .*"rejected" is missing'),
        ([PAIR | {"margin": "wide"}], 'row 0 .*"margin"'),
        ([PAIR | {"rejected": PAIR["chosen"]}], "same text in row 0"),
        ([STEPS, STEPS | {"labels": [True]}], "row 1 .*3 completions and 1 labels"),
        ([STEPS | {"labels": [1, 0, -1]}], 'row 0 .*"labels" holds -1'),
        ([STEPS | {"labels": [False] * 3}] * 2, "every step of rows 0, 1 is flawed"),
        ([SPANS | {"spans": []}] * 2, "every step of rows 0, 1 is sound"),
        ([{"prompt": "a", "answer": "b"}], "no labels .*prompt, answer"),
        ([SPANS | {"spans": [["wrong", 0, 2]]}], 'row 0 .*a "start" and an "end"'),
        ([SPANS | {"document": "a"}, SPANS], 'row 1 .*"document" is'),
        ([{"question": "a", "chosen": "cat", "rejected": "cow"}], 'row 0 .*no "prompt"'),
        ([{"prompt": "a", "completion": "b", "label": True}], "no labels .*completion, label"),
        ([{"data": {"prompt": "a", "completion": "b"}, "annotations": []}], "no task with a finished annotation"),
        ([PAIR | {"prompt": [{"from": "narrator", "value": "a"}]}], 'row 0 .*"prompt" is .*narrator'),
        ([PAIR, PAIR], "One document cannot be both"),
    ],
)
def test_bad_labels_are_refused_by_row(tmp_path, table, message):
    with pytest.raises(UsageError, match=message):
        load(tmp_path, table)


def test_pairs_are_read_in_each_of_trls_forms():
    question, good, bad = [say("user", "a")], [say("assistant", "cat")], [say("assistant", "dog")]
    whole = {"chosen": question + good, "rejected": question + bad}
    for row in (whole, whole | {"prompt": "a"}, {"prompt": question, "chosen": good, "rejected": bad}):
        (read,) = read_labels(Dataset.from_list([row]), "rows")
        assert (read["prompt"], read["chosen"], read["rejected"]) == (question, "cat", "dog")


def test_rows_are_held_out_by_prompt(tmp_path):
    table = rows("pairs", 30)
    splits = load(tmp_path, table + [row | {"prompt": f" {row['prompt'].upper()}"} for row in table])
    train, held_out = ({prompt.lower().strip() for prompt in part["prompt"]} for part in (splits.train, splits.eval))
    assert (len(splits.train), len(splits.eval), len(held_out), train & held_out) == (54, 6, 3, set())


def test_a_model_that_has_only_learned_position_is_not_called_better():
    table = [
        {"prompt": str(row), "completions": ["a", "b"], "labels": [row % 5 > 0, row % 5 == 0]} for row in range(50)
    ]
    cases = Cases.of(Dataset.from_list(table))
    by_position = compare(-cases.features["position"], cases, cases).to_dict()
    assert by_position["after"]["auc"] == by_position["baselines"]["position"]["auc"] == pytest.approx(0.8)
    # Resampling prompts gives the binomial's interval for 40 of 50; resampling steps would give a narrower one.
    assert list(by_position["interval"].values()) == pytest.approx([0.68, 0.9], abs=0.021)
    assert by_position["verdict"] == "unclear" and "than position alone" in by_position["reasons"][0]
    assert compare(cases.is_sound * 1.0, cases, cases).verdict == "better"
    assert compare(cases.features["position"], cases, cases).verdict == "worse"
    few = Cases.of(Dataset.from_list(table[:4]))
    assert compare(few.is_sound * 1.0, few, cases).verdict == "unclear"
