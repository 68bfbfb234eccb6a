import json

import pytest
from datasets import Dataset, config
from hypothesis import given, settings
from hypothesis import strategies as st

from trl_ext.errors import UsageError
from trl_ext.scripts.data_options import EvaluationData, PromptData, SummaryData


@pytest.mark.parametrize("as_chat", [False, True])
@pytest.mark.parametrize("name", ["rows.csv", "saved"])
def test_a_mapped_table_is_split_as_one_in_memory_and_nothing_is_written_beside_it(
    tmp_path, monkeypatch, name, as_chat
):
    monkeypatch.setattr(config, "HF_DATASETS_CACHE", tmp_path / "cache")
    table = Dataset.from_list([{"Document": f"{row} " + "x" * 3000, "summary": str(row)} for row in range(100)])
    (mine := tmp_path / "mine").mkdir()
    (table.to_csv if name == "rows.csv" else table.save_to_disk)(mine / name)
    files = set(mine.rglob("*"))
    splits = SummaryData(train_file=str(mine / name)).load(has_chat_template=as_chat)
    expected = table.train_test_split(test_size=10, seed=0)
    for found, wanted in ((splits.train, expected["train"]), (splits.eval, expected["test"])):
        prompts = [[{"role": "user", "content": text}] if as_chat else text for text in wanted["Document"]]
        assert (found["prompt"], found["summary"]) == (prompts, list(wanted["summary"]))
    assert splits.train.cache_files and set(mine.rglob("*")) == files


def test_objects_are_no_summaries(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"document": "a", "summary": [{"text": "b"}]}\n' * 2)
    with pytest.raises(UsageError, match=r'"summary" holds objects \(with the keys text\)'):
        SummaryData(train_file=str(tmp_path / "rows.jsonl")).load(has_chat_template=False)


@pytest.mark.parametrize("column", ["document", "summary"])
def test_bytes_are_no_texts(tmp_path, column):
    Dataset.from_list([{"document": "a", "summary": "b", column: b"c"}] * 2).to_parquet(tmp_path / "rows.parquet")
    with pytest.raises(UsageError, match=f'"{column}" holds bytes'):
        SummaryData(train_file=str(tmp_path / "rows.parquet")).load(has_chat_template=False)


def test_evaluation_says_that_it_reads_no_training_file(tmp_path, caplog):
    (tmp_path / "rows.csv").write_text("document,summary\na,b\n")
    data = EvaluationData(train_file="absent.csv", eval_file=str(tmp_path / "rows.csv"))
    assert list(data.load_held_out(has_chat_template=False, of_the_run={})) == ["eval"]
    assert "no effect here: --train_file" in caplog.text


@given(st.lists(st.integers(0, 30), min_size=2, max_size=60).filter(lambda each: len(set(each)) > 1), st.booleans())
@settings(max_examples=25)
def test_no_document_is_on_both_sides_and_no_row_is_lost(tmp_path_factory, numbers, has_questions):
    path = tmp_path_factory.mktemp("rows") / "rows.jsonl"
    spellings = ("Text {}", "text  {}\n")
    rows = [
        {"document": spellings[row % 2].format(each), "summary": "a", "prompt": f"q{row}", "id": each}
        for row, each in enumerate(numbers)
    ]
    path.write_text("\n".join(map(json.dumps, rows)))
    splits = (PromptData if has_questions else SummaryData)(train_file=str(path)).load(has_chat_template=False)
    assert sorted([*splits.train["id"], *splits.eval["id"]]) == sorted(numbers)
    assert set(splits.train["id"]).isdisjoint(splits.eval["id"])
    assert len(set(splits.eval["id"])) == max(round(len(set(numbers)) / 10), 1)


def test_a_run_that_was_split_by_row_keeps_its_training_rows_and_is_judged_on_unseen_documents(tmp_path):
    table = Dataset.from_dict(
        {"document": [f"d{min(row, row // 2 + 25)}" for row in range(100)], "summary": ["a"] * 100}
    )
    table.to_json(tmp_path / "rows.jsonl")
    data, then = SummaryData(train_file=str(tmp_path / "rows.jsonl")), table.train_test_split(test_size=10, seed=0)
    data.was_split_by_row = True
    splits = data.load(has_chat_template=False)
    assert list(splits.train["document"]) == list(then["train"]["document"])
    assert set(splits.eval["document"]) == set(then["test"]["document"]) - set(then["train"]["document"])
    assert 0 < len(splits.eval) < 10
