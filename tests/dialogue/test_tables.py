"""Tables as people save them, and constraints as people give them."""

import re

import openpyxl
import pytest

from tests.dialogue.helpers import acts, follow_rules, write_database
from trl_ext.data.files import read_table
from trl_ext.dialogue import DialoguePolicy
from trl_ext.dialogue.database import Database
from trl_ext.errors import UsageError


def answer(policy, text):
    return [tuple(act) for act in policy.respond(acts(text))]


def names(folder):
    return [next(iter(entry.facts.values())) for entry in Database.load(folder).entries["Flat"]]


@pytest.mark.parametrize(("other", "wanted"), [("A-", "A"), ("12", "1-2"), ("✗", "✓"), ("★", "★★★"), ("5", "<5")])
def test_a_value_finds_its_own_entry_and_is_told_as_written(tmp_path, other, wanted):
    (tmp_path / "flat_db.csv").write_text(f"name,Grade (%)\nOak,{other}\nElm,{wanted}\n", encoding="utf-8")
    policy = DialoguePolicy.from_rules(tmp_path)
    reply = policy.respond([["Inform", "Flat", "grade", wanted], ["Request", "Flat", "grade", "?"]])
    assert [act[-1] for act in reply] == ["Elm", wanted]


@pytest.mark.parametrize(
    ("domain", "slot", "unreadable", "readable", "fact", "told"),
    [
        *(("Train", "Leave", time, "10:30", "Id", "TR2") for time in ("after lunch", "9:75", "9-11", "before 10:00")),
        *(("Train", "Arrive", time, "10:00", "Id", "TR1") for time in ("99", "13pm", "after 9:00")),
        ("Taxi", "Leave", "soon", "9:00", "Car", "red van"),
        ("Hotel", "Stars", "plenty", "four stars", "Phone", "111"),
        *(("Flat", "Rent", rent, "£700", "Name", "Elm") for rent in ("<£800", "£600-£800", "cheap", "700ish")),
        *(("Flat", "Beds", beds, "2", "Name", "Elm") for beds in ("2+", "at least 2", "1 or 2", "2 or more")),
    ],
)
@pytest.mark.parametrize("is_eager", [False, True])
def test_an_unreadable_constraint_is_asked_for_again(
    tmp_path, domain, slot, unreadable, readable, fact, told, is_eager
):
    flats = [{"name": "Oak", "rent": "£900", "beds": "studio"}, {"name": "Elm", "rent": "£700", "beds": 2}]
    database = write_database(tmp_path, flat=flats)
    policy = DialoguePolicy((lambda _: f"inform_{fact} bye") if is_eager else follow_rules, database)
    turn = [["Inform", domain, slot, unreadable], ["Request", domain, fact, "?"]]
    assert policy.respond(turn) == [["Request", domain, slot, "?"]]
    assert ["Inform", domain, fact, told] in policy.respond([["Inform", domain, slot, readable]])
    assert policy.fallback_turns == 0


def test_after_two_questions_nothing_matches(database):
    policy = DialoguePolicy(follow_rules, database)
    replies = [answer(policy, "Train-Inform(Leave=soon) Train-Request(Id)")[0][0] for _ in range(3)]
    assert replies == ["Request", "Request", "NoOffer"]
    assert answer(policy, "Hotel-Inform(Stars=5)") == acts("Hotel-NoOffer()")  # a number that no entry has


@pytest.mark.parametrize(
    ("last", "is_entry"),
    [
        ('Total,,"£1,600.00"', False),
        ("Grand total:,2 areas,1600", False),
        ("TOTAL,,", False),
        (",,1600", False),
        ("Total,east,800", True),
        ("Ash,,1600", True),
    ],
)
def test_a_total_row_is_no_entry(tmp_path, caplog, last, is_entry):
    (tmp_path / "flat_db.csv").write_text(f"name,area,rent\nOak,east,900\nElm,west,700\n{last}\n", encoding="utf-8")
    assert names(tmp_path) == ["Oak", "Elm", *[last.partition(",")[0]] * is_entry]
    assert ("is a total" in caplog.text) != is_entry


@pytest.mark.parametrize("missing", [float("nan"), "NaN", None])
def test_a_missing_number_is_unknown_and_its_column_still_holds_numbers(tmp_path, missing):
    database = write_database(tmp_path, flat=[{"name": "Nan", "beds": missing}, {"name": "Elm", "beds": 2}])
    assert database.entries["Flat"][0].facts == {"Name": "Nan", "Beds": "?"}
    assert database.unreadable("Flat", {"Beds": "plenty"}) == ["Beds"]


@pytest.mark.parametrize("error", ["#DIV/0!", "#N/A", "#NAME?", "#REF!"])
def test_a_failed_formula_is_refused_and_never_told_as_a_fact(tmp_path, error):
    (tmp_path / "flat_db.csv").write_text(f"name,rent\n#1!,900\nElm,{error}\n")
    with pytest.raises(UsageError, match=rf'flat_db: entry 1 .* has the error {re.escape(error)} in "rent"'):
        Database.load(tmp_path)


@pytest.mark.parametrize("header", [["Name", "rent"], ["Flat Name", "rent"], ["block", "rent", "area"]])
def test_a_cover_sheet_is_passed_over(tmp_path, header):
    book = openpyxl.Workbook()
    for row in (["Exported by", "the agency"], ["Month", "March"]):
        book.active.append(row)
    sheet = book.create_sheet("Flats")
    for row in (header, ["Oak", 900], ["Elm", 700]):
        sheet.append(row)
    book.save(tmp_path / "flat_db.xlsx")
    assert names(tmp_path) == ["Oak", "Elm"]
    assert Database.load(tmp_path).ontology.domains["Flat"].key.lower() == header[0].lower()


def test_a_number_keeps_the_zeros_that_its_format_shows(tmp_path):
    with_zero = ("00000 000000", r"00000\ 000000;@", "0#### ######", '"0"#', r"\00", "(00000) 000-000")
    without = ("General", "#,##0", "0.00", '0" kg"', "000-000-0000")
    book = openpyxl.Workbook()
    book.active.append(["phone"])
    for row, number_format in enumerate((*with_zero, *without), start=2):
        book.active.cell(row, 1, 1632960876).number_format = number_format
    book.save(tmp_path / "phones.xlsx")
    assert list(read_table(tmp_path / "phones.xlsx")["phone"]) == ["01632960876"] * 6 + ["1632960876"] * 5
