import csv
import gzip
import json

import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from trl_ext.data.files import read_table
from trl_ext.data.sample import workshop_notes
from trl_ext.rewards import split_sentences

ROWS = [{"document": 'Café, "open";\nlate', "summary": "007"}, {"document": "null", "summary": "NA"}]
CSV = 'document,summary\n"Café, ""open"";\nlate",007\nnull,NA\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FORMS = {
    "plain.csv": CSV.encode(),
    "with bom.csv": CSV.encode("utf-8-sig"),
    "utf16.csv": CSV.encode("utf-16"),
    "windows.csv": CSV.replace("\n", "\r\n").encode("cp1252"),
    "semicolons.csv": b'document;summary\n"Caf\xc3\xa9, ""open"";\nlate";007\nnull;NA\n',
    "tabs.tsv": b'document\tsummary\n"Caf\xc3\xa9, ""open"";\nlate"\t007\nnull\tNA\n',
    "titled.csv": ("My export\n\n" + CSV.replace("document,summary", " Document ,SUMMARY") + ",\n\n").encode(),
    "spaced.csv": CSV.replace("t,s", "t, s").replace(",007", ", 007").replace(",NA", ", NA").encode(),
    "fenced.csv": f"```csv\n{CSV}```\n".encode(),
    "zipped.csv.gz": gzip.compress(CSV.encode()),
    "plain.jsonl": (JSONL + "\n").encode(),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "list.JSON": json.dumps(ROWS, indent=2).encode(),
}


def read(folder, name, content):
    (folder / name).write_bytes(content)
    return read_table(folder / name, ("document", "summary")).to_list()


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_text(tmp_path, name):
    assert read(tmp_path, name, FORMS[name]) == ROWS


def test_parquet_and_saved_folders(tmp_path):
    Dataset.from_list(ROWS).to_parquet(tmp_path / "rows.parquet")
    Dataset.from_list(ROWS).save_to_disk(tmp_path / "folder")
    assert read_table(tmp_path / "rows.parquet").to_list() == read_table(tmp_path / "folder").to_list() == ROWS


def test_a_column_may_be_empty_until_its_last_row_or_mix_one_text_with_several(tmp_path):
    rows = [{"summary": "a", "late": None}] * 2000 + [{"summary": ["b", "c"], "late": "here"}]
    loaded = read(tmp_path, "rows.jsonl", "\n".join(map(json.dumps, rows)).encode())
    assert (loaded[0], loaded[-1]) == ({"summary": ["a"], "late": None}, rows[-1])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"a": 1}\n{"a": \n', "line 2, is not valid JSON"),
        ("a.jsonl", b'{"a": 1}\n"text"\n', "line 2, holds 'text'"),
        ("a.jsonl", b'{"a": 1}\n{"a": {"b": 2}}\n', 'column "a" do not share one type'),
        ("a.csv", b"document,summary\na,b\na,b,c\n", "line 3, has 3 cells"),
        ("a.csv", b'document,summary\n"a,b\n', "not valid CSV"),
        ("a.csv", b"document,document\na,b\n", 'two columns named "document"'),
        ("a.csv", "document\né\n".encode() + b"\xe9\n", "line 3, is not valid text"),
        ("a.csv", b"document,summary\n", "has no rows"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "cannot be read"),
        ("a.parquet", b"text", "cannot be read"),
        ("a.docx", b"text", "unknown ending"),
    ],
)
def test_a_broken_file_is_named_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)


cells = st.text(st.characters(codec="utf-8", exclude_characters="\0\r"), min_size=1, max_size=12).filter(str.strip)


@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_any_text_survives_a_csv(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.mktemp("csv") / "rows.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("document", "summary"), *rows])
    assert [tuple(row.values()) for row in read_table(path, ("document", "summary"))] == rows


def test_the_sample_is_repeatable_and_its_summaries_have_several_sentences():
    notes = workshop_notes(50)
    assert notes.to_list() == workshop_notes(50).to_list()
    assert {len(split_sentences(summary)) for summary in notes["summary"]} == {3}
