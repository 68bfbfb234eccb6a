import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trl_ext.data.output import new_file, write_csv
from trl_ext.errors import UsageError


def through_csv(row):
    write_csv([row], file := io.StringIO(newline=""))
    return list(csv.reader(io.StringIO(file.getvalue(), newline="")))


def test_text_that_a_spreadsheet_would_compute_gets_an_apostrophe():
    row = {"=name": "=1+1", "b": " @SUM(A1)", "c": "- a point", "d": -1.5, "e": "a = b", "f": ["=x"], "g": None}
    assert through_csv(row) == [
        ["'=name", *"bcdefg"],
        ["'=1+1", "' @SUM(A1)", "'- a point", "-1.5", "a = b", '["=x"]', ""],
    ]


@given(st.text("=+-@\t\r\n ,;\"'a", max_size=6))
def test_no_cell_starts_a_formula_and_no_text_is_lost(text):
    _, (cell,) = through_csv({"text": text})
    assert cell in (text, f"'{text}") and not cell.lstrip().startswith(tuple("=+-@"))


def test_a_new_file_is_whole_or_absent_and_replaces_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), new_file(tmp_path / "a.txt") as file:
        file.write("half")
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
    with new_file(tmp_path / "a.txt") as file:
        file.write("whole")
    with pytest.raises(UsageError, match="exists"), new_file(tmp_path / "a.txt"):
        pass
    assert (tmp_path / "a.txt").read_text() == "whole"
