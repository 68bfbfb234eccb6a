import pytest
from datasets import Dataset, config

from trl_ext.scripts.data_options import SummaryData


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
