import json
import zipfile

import pytest

from tests.dialogue.helpers import TABLES, acts
from trl_ext.dialogue import DialoguePolicy
from trl_ext.dialogue.corpus import Corpus
from trl_ext.dialogue.database import Database
from trl_ext.dialogue.goals import Errand
from trl_ext.errors import UsageError
from trl_ext.scripts.dialogue_options import DialogueData


def turn(speaker, *spoken):
    named = [dict(zip(("intent", "domain", "slot", "value"), act, strict=False)) for act in spoken]
    kinds = {"categorical": [act for act in named if "value" in act], "binary": [a for a in named if "value" not in a]}
    return {"speaker": speaker, "utterance": "", "dialogue_acts": kinds | {"non-categorical": []}}


GOAL = {
    "description": "",
    "inform": {"hotel": {"area": "west|east", "price range": "cheap", "book stay": "3|2", "book day": "friday"}},
    "request": {"hotel": {}, "train": {"train id": "", "price": ""}, "taxi": {"type": ""}, "police": {}},
}
TURNS = [
    turn("system", ("greet", "general", "")),
    turn("user", ("inform", "hotel", "price range", "cheap")),
    turn("user", ("inform", "hotel", "book stay", "2"), ("request", "hotel", "postcode")),
    turn("system", ("inform", "hotel", "ref", "X1"), ("book", "hotel", ""), ("book", "taxi", ""), ("bye", "", "")),
]


def write_set(folder, goal=GOAL):
    splits = ("train", "train", "validation", "test")
    dialogues = [
        {"data_split": split, "dialogue_id": f"town-{place}", "goal": goal, "turns": TURNS}
        for place, split in enumerate(splits)
    ]
    dialogues.append(dialogues[0] | {"dialogue_id": "chat", "goal": {"inform": {}, "request": {}}})
    with zipfile.ZipFile(folder / "data.zip", "w") as archive:
        archive.writestr("data/dialogues.json", json.dumps(dialogues))
        archive.writestr("data/taxi_db.json", """["taxi_colors" : ["red",'blue'], "taxi_types": ['van'] ]""")
        for name in ("hotel", "train", "police"):
            archive.writestr(f"data/{name}_db.json", json.dumps(TABLES[name]))


@pytest.mark.parametrize("unpacked_into", [None, ".", "data"])
def test_goals_acts_and_tables_are_read(tmp_path, caplog, unpacked_into):
    write_set(tmp_path)
    if unpacked_into:
        with zipfile.ZipFile(tmp_path / "data.zip") as archive:
            archive.extractall(tmp_path)
        (tmp_path / "data.zip").unlink()
    task = DialogueData(str(tmp_path / (unpacked_into or "."))).load(max_turns=10)
    (dialogue,) = task.test
    wanted, booking = {"Area": "east", "Price": "cheap"}, {"Stay": "2", "Day": "friday"}
    assert dialogue.goal == [
        Errand("Hotel", wanted, [], booking, wanted | {"Area": "west"}, booking | {"Stay": "3"}),
        Errand("Train", {}, ["Id", "Ticket"]),
        Errand("Taxi", {}, ["Car"]),
    ]
    assert dialogue.turns == [
        [],
        acts("general-greet()"),
        acts("Hotel-Inform(Price=cheap) Hotel-Inform(Stay=2) Hotel-Request(Post)"),
        acts("Hotel-Inform(Ref=X1) Hotel-Book() general-bye()"),
    ]
    assert [entry.facts["Car"] for entry in task.database.entries["Taxi"]] == ["red van", "blue van"]
    assert not any(task.unusable.values()) and "dialogues with no goal (1)" in caplog.text


def test_ones_own_table_replaces_the_sets(tmp_path):
    write_set(tmp_path)
    (tmp_path / "police_db.csv").write_text("name,address,phone\nQuayside,Quay,112\n")
    assert DialoguePolicy.from_rules(tmp_path).respond(acts("Police-Request(Phone)"))[-1][-1] == "112"
    assert len(Database.load(tmp_path).entries["Hotel"]) == 3


@pytest.mark.parametrize(
    ("goal", "split", "message"),
    [
        (GOAL, "val", r'no split "val" \(it has: train, validation, test\)'),
        ({"inform": {}, "request": {}}, "train", "has a goal, which the simulated user needs"),
        ({"inform": ["hotel"]}, "train", "is not in ConvLab-3's unified format"),
    ],
)
def test_a_set_that_cannot_be_used_is_named(tmp_path, goal, split, message):
    write_set(tmp_path, goal)
    with pytest.raises(UsageError, match=message):
        Corpus.load(tmp_path, split)


def test_two_dialogues_with_one_id_are_refused(tmp_path):
    dialogue = {"data_split": "train", "dialogue_id": "d1", "goal": GOAL, "turns": []}
    (tmp_path / "dialogues.json").write_text(json.dumps([dialogue, dialogue]))
    with pytest.raises(UsageError, match='two dialogues with the dialogue_id "d1"'):
        Corpus.load(tmp_path, "train")
