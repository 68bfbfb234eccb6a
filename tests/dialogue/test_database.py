import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.dialogue.helpers import TABLES, write_database
from trl_ext.dialogue.database import Database
from trl_ext.dialogue.values import clock, fold_value, minutes
from trl_ext.errors import UsageError


def found(database, domain, **constraints):
    return [int(entry.reference) for entry in database.query(domain, constraints)]


@pytest.mark.parametrize(
    ("domain", "constraints", "places"),
    [
        ("Hotel", {}, [0, 1, 2]),
        ("Hotel", {"Area": "east", "Price": "cheap"}, [0]),
        ("Hotel", {"Area": " EAST "}, [0, 1]),
        ("Hotel", {"Area": "center"}, [2]),
        ("Hotel", {"Area": "ｅａｓｔ", "Name": "the\xa0alder\xa0hotel."}, [0]),
        ("Hotel", {"Area": "do n't care", "Price": "none", "Type": "guest house", "Day": "friday"}, [0, 1, 2]),
        ("Hotel", {"Parking": "free", "Stars": "four star"}, [0, 1, 2]),
        ("Hotel", {"Internet": "yes"}, []),
        ("Hotel", {"Area": "the moon"}, []),
        ("Hotel", {"Name": "Alder"}, [0]),
        ("Hotel", {"Name": "birch and beech"}, [1]),
        ("Restaurant", {"Name": "ask"}, [0]),
        ("Restaurant", {"Food": "north indian"}, []),
        ("Attraction", {"Type": "mutliple sports"}, [0]),
        ("Train", {"Leave": "9:00"}, [0, 1, 2]),
        ("Train", {"Leave": "09:01"}, [1, 2]),
        ("Train", {"Arrive": "12:00"}, [1, 0]),
        ("Train", {"Arrive": "01:00"}, []),
        ("Train", {"Leave": "10am", "Arrive": "24:45"}, [2, 1]),
        ("Train", {"Leave": "after 8am", "Dest": "King's Lynn"}, [0, 1, 2]),
        ("Train", {"Leave": "after lunch"}, []),
        ("Hotel", {"Stars": "4*"}, [0, 1, 2]),
        ("Taxi", {"Dest": "anywhere at all"}, [0, 1]),
    ],
)
def test_queries(database, domain, constraints, places):
    assert found(database, domain, **constraints) == places


@given(st.data())
def test_the_index_agrees_with_a_scan(town, data):
    rows = [entry.facts for entry in town.entries["Hotel"]]
    slots = data.draw(st.sets(st.sampled_from(["Area", "Price", "Stars", "Type", "Parking", "Name"]), max_size=3))
    wanted = {slot: data.draw(st.sampled_from(rows))[slot] for slot in sorted(slots)}
    assert found(town, "Hotel", **wanted) == [i for i, row in enumerate(rows) if wanted.items() <= row.items()]


@given(st.integers(0, 26 * 60))
def test_times_are_read_as_they_are_written(time):
    assert minutes(clock(time)) == time


def test_which_spellings_are_one_value():
    assert {fold_value(each) for each in ("2520", "2,520", "2\xa0520", "2520.0", "２５２０")} == {"2520"}
    distinct = ("15", "1.5", "-15", "$", "$$", "C++", "C#", "कि", "का")
    distinct += ("A", "A-", "A+", "A*", "1-5", "1 5", "1/5", "1:5", ".15", "15%", "1.125", "1125", "1.0.5", "?")
    distinct += ("✓", "✗", "★", "★★")
    for same in (("1-2", "1 – 2"), ("✔", "✔\ufe0f"), ("cb2 1ab", "CB21AB"), ("Wi-Fi®", "wifi"), ("A−", "a-")):
        assert len(set(map(fold_value, same))) == 1
    assert len(set(map(fold_value, distinct))) == len(distinct)


def test_twelve_hour_times():
    assert [minutes(time) for time in ("12am", "12:30 pm", "5:45pm", "soon")] == [0, 750, 1065, None]


def test_a_missing_fact_is_unknown_and_a_hotels_price_is_its_range(database):
    assert database.entries["Restaurant"][0].facts["Phone"] == "?"
    assert database.entries["Hotel"][0].facts["Price"] == "cheap"


def test_numbers_booleans_and_other_casing_in_a_file(tmp_path):
    database = write_database(tmp_path, hotel=[{"Name": "a", "Stars": 4, "Parking": True, "Price Range": "cheap"}])
    assert found(database, "Hotel", Stars="4", Parking="yes", Price="cheap") == [0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hotel": ["a"]}, "hotel_db.json, line 1"),
        ({"hotel": []}, "hotel_db.json must hold a list"),
        ({"hotel": [{"name": "a"}, {"area": "east"}]}, 'hotel_db: entry 1 .* no valid "name"'),
        ({"train": [TABLES["train"][0] | {"leaveAt": "dawn"}]}, 'no valid "leaveAt"'),
        ({"taxi": []}, "taxi_colors"),
    ],
)
def test_flawed_files_are_named(tmp_path, changes, message):
    with pytest.raises(UsageError, match=message):
        write_database(tmp_path, **changes)


def test_a_wrong_folder_and_broken_json_are_named(tmp_path):
    with pytest.raises(UsageError, match="holds no database"):
        Database.load(tmp_path / "nowhere")
    (tmp_path / "hotel_db.json").write_text("[{")
    with pytest.raises(UsageError, match=r"hotel_db\.json, line 1"):
        Database.load(tmp_path)
