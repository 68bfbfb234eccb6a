import pytest
from datasets import Dataset, config

from trl_ext.errors import UsageError
from trl_ext.scripts.data_options import EvaluationData, SummaryData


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
