import json
import shutil

import pytest

from tests.dialogue.helpers import QUICK, SMALL, TABLES, acts, run_recipe, write_database
from tests.processes import ROOT
from trl_ext.dialogue import DialoguePolicy
from trl_ext.dialogue.corpus import Corpus
from trl_ext.dialogue.database import Database
from trl_ext.dialogue.goals import Errand
from trl_ext.dialogue.model import own_domains
from trl_ext.dialogue.ontology import Domain
from trl_ext.dialogue.sample import fruitless_searches
from trl_ext.errors import UsageError
from trl_ext.models.loading import load_tokenizer

RENTALS = ROOT / "examples" / "rentals"
CARS = [
    {
        "id": 1,
        "plate": "AB1",
        "seats": 5.0,
        "Tow bar": True,
        "address": "Quayside Road I",
        "fee": "1.5",
        "extras": ["gps"],
    },
    {"id": 2, "plate": "AB2", "seats": 7, "Tow bar": False, "address": "Mill", "fee": "15", "extras": []},
]
HIRE = {
    "goal": {
        "car-hire": {"info": {"seats": 7, "colour": "red"}, "reqt": ["address", "extras"], "book": {"weeks": 2}},
        "bus": {"info": {"day": "friday"}},
    },
    "log": [
        {"dialog_act": {"CarHire-Inform": [["SEATS", "7"], ["Colour", "red"]], "CarHire-Haggle": [["Fee", "9"]]}},
        {"dialog_act": {"CarHire-Inform": [["Addr", "Mill"]]}},
    ],
}


def answer(policy, text):
    return [tuple(act) for act in policy.respond(acts(text))]


@pytest.fixture
def hire(tmp_path):
    (tmp_path / "car_hire_db.json").write_text(json.dumps(CARS))
    (tmp_path / "train.json").write_text(json.dumps({"A": HIRE}))
    return tmp_path


def test_the_ontology_comes_from_columns_and_goals_and_is_spelled_as_the_acts_are(hire):
    corpus = Corpus.load(hire, "train")
    database = Database.load(hire, corpus.usages())
    facts = {"Plate": "plate", "Id": "id", "SEATS": "seats", "Tow bar": "Tow bar", "Addr": "address", "Fee": "fee"}
    assert database.ontology.domains == {
        "CarHire": Domain(("SEATS",), facts, ("Weeks",), "Plate", filters=("Id", "Tow bar", "Addr", "Fee"))
    }
    (dialogue,), unusable = corpus.read(database)
    assert dialogue.goal == [Errand("CarHire", {"SEATS": "7"}, ["Addr"], {"Weeks": "2"})]
    of_the_goal = ["the goal bus", "the goal CarHire(extras)", "the goal CarHire(colour)"]
    assert unusable == dict.fromkeys(["the slot CarHire-Inform(Colour)", "the act CarHire-Haggle", *of_the_goal], 1)


@pytest.mark.parametrize(
    ("slot", "value", "plate"),
    [
        ("seats", 5, "AB1"),
        ("tow_bar", False, "AB2"),
        ("Fee", "15", "AB2"),
        ("fee", "1,5", "AB1"),
        ("plate", "AB3", None),
        ("fee", "1.50", "AB1"),
        ("seats", "6", None),
        ("address", "Quayside Road II", None),
    ],
)
def test_any_column_narrows_the_search(hire, slot, value, plate):
    expected = ["Inform", "CarHire", "Plate", plate] if plate else ["NoOffer", "CarHire", "none", "none"]
    assert DialoguePolicy.from_rules(hire).respond([["inform", "car hire", slot, value]]) == [expected]


def test_a_further_column_of_a_multiwoz_domain_is_a_slot(tmp_path):
    hotels = [
        hotel | {"pets": pets, "id": "7"} for hotel, pets in zip(TABLES["hotel"], ("no", "yes", "no"), strict=True)
    ]
    assert write_database(tmp_path).ontology.own == {}
    assert write_database(tmp_path, hotel=hotels).ontology.own["Hotel"].filters == ("Pets",)
    assert answer(DialoguePolicy.from_rules(tmp_path), "Hotel-Inform(Pets=yes)") == acts(
        "Hotel-Inform(Name=birch & beech)"
    )


def test_a_table_that_only_resembles_multiwozs_has_its_own_slots(tmp_path):
    (tmp_path / "restaurant_db.csv").write_text("name,cuisine,price\nAda,thai,$\nBea,thai,$$\n")
    spec = Database.load(tmp_path).ontology.domains["Restaurant"]
    assert (spec.facts, spec.constraints) == ({"Name": "name", "Price": "price", "Cuisine": "cuisine"}, ("Price",))
    assert answer(DialoguePolicy.from_rules(tmp_path), "Restaurant-Inform(Price=$$)")[0][-1] == "Bea"


def test_a_corpus_in_which_every_search_succeeds_gets_some_that_fail():
    database = Database.load(RENTALS, (corpus := Corpus.load(RENTALS, "train")).usages())
    dialogues, _ = corpus.read(database)
    lucky = [each for each in dialogues if not any(errand.first_constraints for errand in each.goal)]
    added = fruitless_searches(lucky, database)
    assert len(added) > len(lucky) / 5 and not fruitless_searches(dialogues, database)
    assert all(any(act.intent == "NoOffer" for turn in each.turns for act in turn) for each in added)


def test_serving_warns_of_reserved_cells_and_misses_no_column(tmp_path, caplog):
    table = tmp_path / "room_db.csv"
    table.write_text("Room ID,Room Name,seats,catering\n1,Oak,8,None\n2,Elm,9,lunch\n")
    policy, trained = DialoguePolicy.from_rules(tmp_path), Database.load(tmp_path).ontology.own
    assert policy.respond([["Inform", "Room", "seats", 9]]) == [["Inform", "Room", "Room Name", "Elm"]]
    assert answer(policy, "Pizza-Request(Phone)") == acts("general-reqmore()")
    assert 'In "catering" of room_db' in caplog.text
    table.write_text("Room ID,Room Name,catering\n1,Oak,no\n")
    with pytest.raises(UsageError, match='the column "seats" of room_db'):
        Database.load_for_policy(tmp_path, trained)


def test_a_table_with_both_times_is_a_timetable(tmp_path):
    (tmp_path / "ferry_db.csv").write_text("boat;leaveAt;arriveBy\nAda;09:00;10:00\nBea;11:00;12:00\n")
    assert answer(DialoguePolicy.from_rules(tmp_path), "Ferry-Inform(leaveAt=9:30)") == acts("Ferry-Inform(Boat=Bea)")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"x_db.csv": "a,b\n1,2\n1,2\n"}, "No column of x_db tells its entries apart"),
        ({"x_db.csv": "name,ref\na,1\n"}, 'The column "ref" of x_db'),
        ({"booking_db.csv": "name\na\n"}, '"booking" cannot be a domain'),
        ({"x_db.csv": "name\na\n", "x_db.json": '[{"name": "b"}]'}, "tables of one domain"),
    ],
)
def test_flawed_tables_are_named(tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=message):
        Database.load(tmp_path)


@pytest.mark.slow
def test_the_example_trains_and_serves_with_its_database_alone(tmp_path, caplog):
    data, run = shutil.copytree(RENTALS, tmp_path / "data"), tmp_path / "run"
    tests = json.loads((data / "test.json").read_text())
    tests["test000"]["goal"]["boat"] = {"reqt": ["name"]}
    (data / "test.json").write_text(json.dumps(tests))
    harder = ("--mishear_rate", 0.1, "--change_of_mind", 0.3, "--acts_per_turn", 2, "--max_eval_samples", 12)
    brief = ("--imitation_batch_size", 16, "--imitation_max_epochs", 6, "--max_steps", 1)
    report = run_recipe(run, "--data_dir", data, *QUICK, *SMALL, *harder, *brief)
    assert report["unusable"] == {"train": {}, "test": {"the goal boat": 1}} and "the goal boat (1)" in caplog.text
    assert "\nheard " in (run / "transcripts-after.txt").read_text()
    trained = Database.load(data, Corpus.load(data, "train").usages()).ontology.own
    assert repr(own_domains(load_tokenizer(str(run)))) == repr(trained)  # in order too

    (data / "train.json").unlink()
    policy = DialoguePolicy.from_pretrained(run, data, fallback=False)
    assert answer(policy, "Bike-Inform(model=Wren) Bike-Request(Gears)")[0] == ("Inform", "Bike", "Model", "Wren")
    with pytest.raises(UsageError, match="your own bike_db, which the built-in town lacks"):
        DialoguePolicy.from_pretrained(run)


@pytest.mark.slow
def test_a_policy_of_format_1_keeps_multiwozs_slots_whatever_columns_the_files_have(
    tmp_path, finished, town_dir, flags
):
    run, data = shutil.copytree(finished, tmp_path / "run"), shutil.copytree(town_dir, tmp_path / "data")
    config, table = run / "tokenizer_config.json", data / "db" / "hotel_db.json"
    old = {"dialogue_policy": {"format_version": 1, "max_new_tokens": 10}}
    config.write_text(json.dumps(json.loads(config.read_text()) | old))
    table.write_text(json.dumps([hotel | {"pets": "no"} for hotel in json.loads(table.read_text())]))
    policy, turn = DialoguePolicy.from_pretrained(run, data), "Hotel-Inform(Pets=yes) Hotel-Request(Post)"
    assert answer(policy, turn) == answer(DialoguePolicy.from_pretrained(finished, town_dir), turn)
    assert policy.unusable == {"the slot Hotel-Inform(Pets)": 1}
