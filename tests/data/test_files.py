import csv
import gzip
import io
import json
from datetime import datetime
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, DatasetDict, config
from hypothesis import given
from hypothesis import strategies as st

from trl_ext.data import arrow, json_rows, text
from trl_ext.data.files import read_table
from trl_ext.data.hub import NamedDataset
from trl_ext.data.limits import MAX_DEPTH, MAX_FIELDS, MAX_ROW_BYTES
from trl_ext.errors import UsageError


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(list(row))
    book.save(content := io.BytesIO())
    return content.getvalue()


def parquet(columns, names):
    pq.write_table(pa.table(columns, names=names), content := io.BytesIO())
    return content.getvalue()


COLUMNS = ("document", "summary")
ROWS = [{"document": 'Café, "open";\nlate', "summary": "007"}, {"document": "null", "summary": "NA"}]
CSV = 'document,summary\n"Café, ""open"";\nlate",007\nnull,NA\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CELLS = [list(row.values()) for row in ROWS]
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
    "unmarked utf16.txt": CSV.encode("utf-16-be"),
    "old mac.csv": CSV.replace("\n", "\r").encode(),
    "excel hint.csv": f"sep=,\n{CSV}".encode(),
    "quoted title.csv": f'"Best" notes, 2024\n,\n{CSV}'.encode(),
    "pandas index.csv": CSV.replace("doc", ",doc").replace('"Caf', '0,"Caf').replace("null", "1,null").encode(),
    "joined.csv": CSV.replace("null", "\ufeffdocument,summary\nnull").encode(),
    "plain.xlsx": workbook(rows=[COLUMNS, *CELLS]),
    "titled.xlsx": workbook(
        notes=[["Read me"]], rows=[["Export"], [], ["Document ", "SUMMARY"], CELLS[0], [], CELLS[1]]
    ),
    "bom and crlf.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "utf16.jsonl": JSONL.replace("document", "Document").encode("utf-16"),
    "windows.json": json.dumps(ROWS, ensure_ascii=False).encode("cp1252"),
    "plain.jsonl": (JSONL + "\n").encode(),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "list.JSON": json.dumps(ROWS, indent=2).encode(),
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return tmp_path / "cache" / "trl_ext"


def read(folder, name, content, **options):
    (folder / name).write_bytes(content)
    return read_table(folder / name, COLUMNS, **options).to_list()


@pytest.mark.parametrize("mapped", [False, True], ids=["in memory", "mapped"])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_text(tmp_path, monkeypatch, name, mapped):
    if mapped:
        monkeypatch.setattr(arrow, "_LARGEST_IN_MEMORY", 0)
    assert read(tmp_path, name, FORMS[name]) == ROWS


def test_parquet_and_saved_folders(tmp_path):
    Dataset.from_list(ROWS).to_parquet(tmp_path / "rows.parquet")
    Dataset.from_list(ROWS).save_to_disk(tmp_path / "folder")
    assert read_table(tmp_path / "rows.parquet").to_list() == read_table(tmp_path / "folder").to_list() == ROWS


@pytest.mark.parametrize("layout", ["csv", "json", "parquet", "saved"])
def test_a_data_set_by_name_gives_the_same_text(tmp_path, layout):
    rows = [row | {"day": "2024-03-01"} for row in ROWS]
    folder, table = tmp_path / "my data", Dataset.from_list(rows).rename_column("summary", "Summary")
    if layout == "saved":
        DatasetDict(train=table).save_to_disk(folder)
    else:
        folder.mkdir()
        getattr(table, f"to_{layout}")(folder / f"train.{layout}")
    found = NamedDataset(str(folder), None, COLUMNS)
    assert found.split("train", "")[0].to_list() == rows
    with pytest.raises(UsageError, match=r'no split "test" \(it has: train\). Pass another'):
        found.split("test", "Pass another.")


@pytest.mark.parametrize("ending", ["csv", "jsonl", "parquet"])
def test_a_large_file_is_mapped_and_converted_once(tmp_path, cache, ending):
    path = tmp_path / f"rows.{ending}"
    table = Dataset.from_dict({"document": [str(7**row % 10**150) for row in range(200, 4200)]})
    {"csv": table.to_csv, "jsonl": table.to_json, "parquet": table.to_parquet}[ending](path)
    before = pa.total_allocated_bytes()
    loaded = read_table(path, COLUMNS)
    assert pa.total_allocated_bytes() - before < table.data.nbytes / 10
    assert loaded.to_dict() == table.to_dict()
    (stored,) = cache.glob("*.arrow")
    written = stored.stat().st_mtime_ns
    assert Path(read_table(path, COLUMNS).cache_files[0]["filename"]).stat().st_mtime_ns == written


def test_a_changed_file_is_read_anew_and_a_broken_one_leaves_nothing(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(arrow, "_LARGEST_IN_MEMORY", 0)
    assert [read(tmp_path, "a.csv", b"document\n" + cell)[0]["document"] for cell in (b"x", b"y")] == ["x", "y"]
    with pytest.raises(UsageError):
        read(tmp_path, "a.csv", b'document\n"z')
    assert len([path for path in cache.iterdir() if path.suffix != ".lock"]) == 2


def test_what_is_passed_over_or_guessed_is_said(tmp_path, caplog):
    caplog.set_level("INFO", "trl_ext")
    read(tmp_path, "a.csv", f"My export\n{CSV}document,summary\n".encode("cp1252"))
    for notice in ("line 1, stands above the header", "line 6, repeats the header", "Windows-1252"):
        assert caplog.text.count(notice) == 1


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
@pytest.mark.parametrize("texts", [["„groß“ für"], ["JOSÉ’S", "café"], ["café", "«\xa0été\xa0»", "JOSÉ’S"]])
def test_windows_text_that_is_partly_utf8_by_chance(tmp_path, texts, encoding):
    rows = read(tmp_path, "a.csv", "\n".join(["document", *texts]).encode(encoding))
    assert [row["document"] for row in rows] == texts


def test_utf8_that_could_be_windows_text_is_utf8(tmp_path):
    assert read(tmp_path, "a.csv", "document\nɒ".encode()) == [{"document": "ɒ"}]


def test_quotes_that_join_whole_rows_of_a_tsv_are_named(tmp_path, caplog):
    read(tmp_path, "tabs.tsv", FORMS["tabs.tsv"])
    assert not caplog.text
    read(tmp_path, "a.tsv", b'document\tsummary\n"Stop\ta\nb\tc\nIt is 5"\td\n')
    assert "line 2, opens a quote that joins several lines" in caplog.text


def test_a_workbooks_styled_blank_row_is_blank(tmp_path):
    book = openpyxl.load_workbook(io.BytesIO(FORMS["plain.xlsx"]))
    book["rows"]["A9"].number_format = "000"
    book.save(tmp_path / "a.xlsx")
    assert read_table(tmp_path / "a.xlsx").to_list() == ROWS


@pytest.mark.parametrize("state", ["{", "{}"])
def test_a_damaged_folder_is_named(tmp_path, state):
    Dataset.from_list(ROWS).save_to_disk(tmp_path / "folder")
    (tmp_path / "folder" / "state.json").write_text(state)
    with pytest.raises(UsageError, match="folder is damaged"):
        read_table(tmp_path / "folder")


def test_a_title_is_passed_over_though_no_name_is_known(tmp_path):
    assert read(tmp_path, "a.csv", b"My export\n\ntext;abstract\na, b;c\n") == [{"text": "a, b", "abstract": "c"}]
    assert read(tmp_path, "b.csv", b"My export,\n,\ntext,abstract\na,b\n") == [{"text": "a", "abstract": "b"}]


def test_commas_in_a_single_column_and_bare_quotes_between_tabs_are_text(tmp_path):
    assert read(tmp_path, "a.csv", b'document\na, b; c\n"d, e"\n') == [{"document": "a, b; c"}, {"document": "d, e"}]
    rows = read(tmp_path, "a.tsv", b'document\tsummary\n"Stop," she said\t"Open\nb\tc\n')
    assert rows == [{"document": '"Stop," she said', "summary": '"Open'}, {"document": "b", "summary": "c"}]


def test_a_workbooks_cells_are_the_text_that_it_shows(tmp_path):
    book = openpyxl.load_workbook(io.BytesIO(workbook(rows=[[*"abcde"], [7, 2024.0, 1.5, True, datetime(2024, 3, 1)]])))
    book["rows"]["A2"].number_format = "000"
    book.save(tmp_path / "a.xlsx")
    assert list(read_table(tmp_path / "a.xlsx")[0].values()) == ["007", "2024", "1.5", "TRUE", "2024-03-01"]


@pytest.mark.parametrize(
    ("delimiter", "cells", "expected"),
    [
        (";", ["1,5", "1.234,5", "-2", "1.000", "1,250"], ["1.5", "1234.5", "-2", "1000", "1.250"]),
        (";", ["1.250", "0.5"], ["1.250", "0.5"]),
        (",", ['"1,234"', "0.5", "1e-3", "n/a"], ["1234", "0.5", "1e-3", "n/a"]),
        ("\t", ["1\xa0234,5", "1,5E-3"], ["1234.5", "1.5E-3"]),
        (",", ["1.250"], ["1.250"]),
    ],
)
def test_decimal_commas_are_read_in_columns_of_numbers_alone(tmp_path, delimiter, cells, expected):
    content = f"Watch Time{delimiter}document\n" + "".join(f"{cell}{delimiter}{cell}\n" for cell in cells)
    rows = read(tmp_path, "a.csv", content.encode(), number_columns=["watch_time"])
    assert [row["Watch Time"] for row in rows] == expected
    assert [row["document"] for row in rows] == [cell.strip('"') for cell in cells]


def test_a_workbooks_decimal_commas_do_not_change_its_real_numbers(tmp_path):
    rows = read(tmp_path, "a.xlsx", workbook(rows=[["n"], ["2,5"], [1.234], ["1.234"]]), number_columns=["n"])
    assert [row["n"] for row in rows] == ["2.5", "1.234", "1234"]


@pytest.mark.parametrize(
    "content", [b'n,summary\n7,a\n"1,234",b', b"n;summary\n7;a\n1.234;b", b"n;summary\n7;a\n1,234;b"]
)
def test_a_number_with_two_readings_is_refused(tmp_path, content):
    with pytest.raises(UsageError, match=r'a.csv, line 3: "n" holds 1.234, which could be 1.?234 or 1.?234'):
        read(tmp_path, "a.csv", content, number_columns=["n"])


def test_late_rows_widen_a_columns_type(tmp_path):
    early = {"id": 1, "score": 1, "meta": {"a": 1}, "tags": [], "summary": float("nan")}
    late = {"id": 2**70, "score": 0.5, "meta": {"b": "x"}, "tags": ["t"], "summary": "s"}
    loaded = read(tmp_path, "a.json", json.dumps([early] * arrow.BATCH_ROWS + [late]).encode())
    assert loaded[0] == {"id": "1", "score": 1.0, "meta": {"a": 1, "b": None}, "tags": [], "summary": None}
    assert loaded[-1] == late | {"id": "1180591620717411303424", "meta": {"a": None, "b": "x"}}


def test_a_column_may_be_empty_until_its_last_row_or_mix_one_text_with_several(tmp_path):
    rows = [{"summary": "a", "late": None}] * 2000 + [{"summary": ["b", "c"], "late": "here"}]
    loaded = read(tmp_path, "rows.jsonl", "\n".join(map(json.dumps, rows)).encode())
    assert (loaded[0], loaded[-1]) == ({"summary": ["a"], "late": None}, rows[-1])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"a": 1}\n{"a": \n', "line 2, is not valid JSON"),
        ("a.jsonl", b'{"a": 1}\n"text"\n', "line 2, holds 'text'"),
        ("a.jsonl", b'{"a": 1}\n{"a": {"b": 2}}\n', 'line 2: .*column "a" do not share one type'),
        ("a.jsonl", b'{"a": 1}\n{"a": 1, "a": 2}\n', 'line 2, .*the key "a" twice'),
        ("a.jsonl", b'{"a": "b"}\n{"a": "\\ud83d"}\n', "line 2: .*half of a character"),
        ("a.json", b'[{"a": 1},\n{"a": 2}', "line 2, ends before its list does"),
        ("a.json", b"[]", "has no rows"),
        ("a.csv", b"", "has no rows"),
        ("a.csv", b"Summary,SUMMARY\na,b\n", 'both "Summary" and "SUMMARY" could be "summary"'),
        ("a.csv", "document\nпривет\n".encode("cp1251"), "is not text in UTF-8, UTF-16, UTF-32 or Windows-1252"),
        ("a.csv", workbook(rows=[COLUMNS]), "is not text in UTF-8"),
        ("a.csv", b"document\nsome words\nand a \0 among them\n", "line 3, holds binary data"),
        ("a.xlsx", b"text", "cannot be read"),
        ("a.xlsx", workbook(rows=[COLUMNS, ["a", "#NAME?"]]), r'row 2: "summary" holds the error #NAME\?'),
        ("a.xlsx", workbook(one=[COLUMNS, "ab"], two=[COLUMNS, "cd"]), 'both the sheets "one" and "two"'),
        ("a.csv", b"document,summary\na,b\na,b,c\n", "line 3, has 3 cells"),
        ("a.csv", b'document,summary\n"a,b\nc,d\n', "line 2, is not valid CSV"),
        ("a.csv", b"document,document\na,b\n", 'two columns named "document"'),
        ("a.csv", ("document\n" + "é\n" * 9000).encode() + b"\xe9\n", "line 9002, is not valid text"),
        ("a.csv", b"document,summary\n", "has no rows"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "cannot be read"),
        ("a.jsonl", b'{"a": "b"}\n{"\\ud83d": 1}\n', "line 2: .*half of a character"),
        ("a.xlsx", workbook(rows=[COLUMNS, ["=1", "=2"], "cd"]), "row 2, holds formulas with no saved value"),
        ("a.parquet", parquet([["a"], ["b"]], ["x", "x"]), 'two columns named "x"'),
        ("a.parquet", parquet([pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8()))], ["x"]), '"x" has the type'),
        ("a.parquet", b"text", "cannot be read"),
        ("a.docx", b"text", "unknown ending"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)


def nested(depth):
    return b'{"a": ' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}\n"


def test_nesting_has_a_limit(tmp_path):
    assert read(tmp_path, "a.jsonl", nested(MAX_DEPTH - 1))
    for depth in (MAX_DEPTH + 1, 10**5):
        with pytest.raises(UsageError, match=f"a.jsonl, line 2, nests .* over {MAX_DEPTH} deep"):
            read(tmp_path, "a.jsonl", b"{}\n" + nested(depth))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [("a.jsonl", b'{}\n{"a": "', b"x"), ("a.csv", b"document\n", b"x"), ("a.csv", b'document\n"', b"x" * 1023 + b"\n")],
    ids=["string", "line", "quote"],
)
def test_an_endless_row_is_refused_before_its_end(tmp_path, name, start, filler):
    block = gzip.compress(filler * (2**20 // len(filler)))
    damage = b"reading this far would be another error"
    with pytest.raises(UsageError, match="line 2, starts a row of over 32 MiB"):
        read(tmp_path, f"{name}.gz", gzip.compress(start) + block * (3 * MAX_ROW_BYTES // 2**20) + damage)


def test_the_limits_hold_for_parquet_and_for_keys(tmp_path):
    Dataset.from_dict({"document": ["a", "b", "x" * (MAX_ROW_BYTES + 1), "c"]}).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(UsageError, match=r"a.parquet, row 2 .* over 32 MiB"):
        read_table(tmp_path / "a.parquet")
    with pytest.raises(UsageError, match="over 10,000 columns and keys"):
        read(tmp_path, "a.json", json.dumps({"a": dict.fromkeys(range(MAX_FIELDS), 1)}).encode())


cells = st.text(st.characters(codec="utf-8", exclude_characters="\0\r"), min_size=1, max_size=12).filter(str.strip)
tables = st.lists(st.tuples(cells, cells), min_size=1, max_size=4)


@given(tables, st.sampled_from(",;\t|"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_any_text_survives_a_csv(tmp_path_factory, rows, delimiter, encoding):
    path = tmp_path_factory.mktemp("csv") / "rows.csv"
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("document", "summary"), *rows])
    assert [tuple(row.values()) for row in read_table(path, ("document", "summary"))] == rows


@given(tables, st.sampled_from([None, 1]), st.booleans(), st.booleans(), st.integers(1, 9))
def test_any_text_survives_json_wherever_its_pieces_end(tmp_path_factory, pairs, indent, as_list, as_ascii, piece):
    rows = [{"document": first, "summary": [second], "flag": True, "score": -1.5e-9} for first, second in pairs]
    parts = [json.dumps(part, indent=indent, ensure_ascii=as_ascii) for part in ([rows] if as_list else rows)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_PIECE", piece)
        patch.setattr(json_rows, "_READ_AHEAD", piece)
        assert read(tmp_path_factory.mktemp("json"), "a.json", "\n".join(parts).encode()) == rows


@given(st.sampled_from(sorted(FORMS)), st.floats(0, 1), st.binary(max_size=3), st.integers(0, 3))
def test_a_damaged_file_is_read_or_refused_by_name(tmp_path_factory, name, share, added, removed):
    at = int(share * len(FORMS[name]))
    try:
        assert read(tmp_path_factory.mktemp("damaged"), name, FORMS[name][:at] + added + FORMS[name][at + removed :])
    except UsageError as error:
        assert name in str(error)
