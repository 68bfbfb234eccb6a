"""`predict` hands the user's columns back as they came."""

import json

import pytest
from datasets import Dataset

from tests import tiny
from tests.data.test_files import workbook
from tests.scripts.recipes import call
from trl_ext.scripts import trained


class Shouter:
    """Its prediction shows which row it belongs to."""

    def predict(self, prompts, name):
        return (prompt.upper() for prompt in prompts["prompt"])


@pytest.fixture
def predict(tmp_path, monkeypatch):
    monkeypatch.setattr(trained, "load_writer", lambda *_: Shouter())
    model = tiny.saved(tmp_path / "model", tiny.model("t5"))

    def predict(name, content, ending):
        if content:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        files = ("--input_file", tmp_path / name, "--output_file", tmp_path / f"out.{ending}")
        call("trl_ext/commands/predict.py", "--model_name_or_path", model, *files)
        return (tmp_path / f"out.{ending}").read_text(encoding="utf-8-sig").splitlines()

    return predict


@pytest.mark.parametrize("separator", ",;|\t")
def test_a_csv_comes_back_with_one_more_column(predict, separator):
    lines = [",Document ,,change,", "k1,a b,x,-3.5,note", 'k2,"c ""d""",,007,']
    expected = [f"{lines[0]},prediction", f"{lines[1]},A B", f'{lines[2]},"C ""D"""']
    written = predict("in.csv", "\n".join(lines).replace(",", separator), "csv")
    assert written == [line.replace(",", separator) for line in expected]


def test_decimal_commas_stay_and_formulas_do_not_run(predict):
    written = predict("in.csv", "Export of May\ndocument;change\n=a;-3,5\n\nb;@A1\n", "csv")
    assert written == ["document;change;prediction", "'=a;-3,5;'=A", "b;'@A1;B"]


@pytest.mark.parametrize(
    ("name", "content", "ending", "header"),
    [
        ("in.tsv", "document\tn\na\t1", "csv", "document,n,prediction"),
        ("in.csv", "document;n\na;1", "tsv", "document\tn\tprediction"),
        ("in.csv", "document\na", "csv", "document,prediction"),
    ],
)
def test_another_ending_brings_its_own_separator(predict, name, content, ending, header):
    assert predict(name, content, ending)[0] == header


def test_json_keeps_each_rows_keys_and_types(predict):
    rows = [
        {"Document": "a", "n": 1, "id": 7, "meta": {"x": 1}, "format_version": "mine"},
        {"Document": "b", "n": -0.5, "id": "k", "meta": {"y": 2}, "late": [1], "format_version": "mine"},
    ]
    written = predict("in.json", json.dumps(rows), "jsonl")
    assert written == [json.dumps(row | {"prediction": row["Document"].upper()}) for row in rows]


def test_a_late_json_key_gets_a_column(predict):
    written = predict("in.jsonl", '{"document": "a"}\n{"n": -1, "document": "b"}', "csv")
    assert written == ["document,n,prediction", "a,,A", "b,-1,B"]


def test_a_workbooks_numbers_stay_numbers(predict):
    (line,) = predict("in.xlsx", workbook(rows=[[None, "DOCUMENT", "n", "id"], [1, "a", -3.5, "007"]]), "jsonl")
    assert json.loads(line) == {"": 1, "DOCUMENT": "a", "n": -3.5, "id": "007", "prediction": "A", "format_version": 1}


@pytest.mark.parametrize(("name", "save"), [("in.parquet", Dataset.to_parquet), ("folder", Dataset.save_to_disk)])
def test_typed_tables_keep_their_names(predict, tmp_path, name, save):
    save(Dataset.from_dict({"Document": ["a"], "n": [-3.5]}), str(tmp_path / name))
    assert predict(name, None, "csv") == ["Document,n,prediction", "a,-3.5,A"]
