import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trl_ext.data.output import new_file, write_csv
from trl_ext.errors import UsageError


def through_csv(row):
    write_csv([row], list(row), file := io.StringIO(newline=""))
    return list(csv.reader(io.StringIO(file.getvalue(), newline="")))


def test_text_that_a_spreadsheet_would_compute_gets_an_apostrophe():
    row = {"=name": "=1+1", "b": " @SUM(A1)", "c": "- a point", "d": -1.5, "e": "a = b", "f": ["=x"], "g": None}
    assert through_csv(row) == [
        ["'=name", *"bcdefg"],
        ["'=1+1", "' @SUM(A1)", "'- a point", "-1.5", "a = b", '["=x"]', ""],
    ]


@pytest.mark.parametrize("number", ["-3.5", "+12", "-1,5", "-1 234,50 €", "-$3.50", "-.5", "-2e-3", "-12%", "-", "007"])
def test_a_number_stays_as_it_is(number):
    write_csv([{"n": number, "m": "a"}], ["n", "m"], file := io.StringIO(), ";")
    assert file.getvalue() == f"n;m\r\n{number};a\r\n"
    assert through_csv({"n": number})[1] == [number]


@pytest.mark.parametrize(
    "formula", ["-1+1", "-E5", "+1-555", "-1,5+A1", "-2+3+cmd|' /C calc'!A0", "-1\n=1", "=1", "\t1"]
)
def test_a_formula_that_starts_like_a_number_is_none(formula):
    assert through_csv({"n": formula})[1] == [f"'{formula}"]


@given(st.text("=+-@\t\r\n ,;\"'a", max_size=6))
def test_no_cell_starts_a_formula_and_no_text_is_lost(text):
    _, (cell, _) = through_csv({"text": text, "other": ""})
    assert cell in (text, f"'{text}") and (cell == "-" or not cell.lstrip().startswith(tuple("=+-@")))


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
