import json
import zipfile
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.dialogue.helpers import ROOM, WORDS, acts
from trl_ext.dialogue.corpus import Corpus
from trl_ext.dialogue.goals import Errand, goal_from_json, goal_to_json, is_satisfiable, vary
from trl_ext.dialogue.imitation import encode, examples
from trl_ext.dialogue.manager import DialogueManager
from trl_ext.dialogue.model import small_tokenizer
from trl_ext.dialogue.sample import sample_dialogues
from trl_ext.errors import UsageError

NOTHING = [["none", "none"]]
DIALOGUE = {
    "goal": {
        "message": ["You are planning a trip"],
        "topic": {"taxi": False},
        "police": {},
        "taxi": {"info": {"leaveAt": "08:00"}, "reqt": ["car type", "phone"], "fail_info": {}},
        "train": {"info": {"day": "friday"}, "fail_info": {"day": "friday"}, "reqt": ["price", "duration", "trainID"]},
        "hotel": {
            "info": {"pricerange": "cheap"},
            "fail_info": {"pricerange": "moderate"},
            "book": {"invalid": False, "pre_invalid": True, "day": "friday", "people": "2", "stay": "3"},
            "fail_book": {"stay": "4"},
        },
    },
    "log": [
        {"dialog_act": {"Hotel-Inform": [["Price", "cheap"], ["Area", "do n't care"]]}},
        {"dialog_act": {"Booking-Inform": NOTHING, "Hotel-Recommend": [["Name", "Cedar"], ["Price", "cheap"]]}},
        {"dialog_act": {"Hotel-Inform": [["Day", "friday"], ["People", "2"], ["Stay", "4"]]}},
        {"dialog_act": {"Booking-NoBook": NOTHING, "general-reqmore": NOTHING}},
        {"dialog_act": {"Train-Request": [["Ticket", "?"]]}},
        {"text": "A turn that nobody annotated."},
    ],
}


def read_dialogues(content, database, source):
    return Corpus(content, source).read(database)[0]


def read_split(folder, split, database):
    return Corpus.load(folder, split).read(database)[0]


def test_a_goal_in_multiwozs_spelling(database):
    (dialogue,) = read_dialogues({"A": DIALOGUE}, database, "val.json")
    assert dialogue.goal == [
        Errand("Hotel", {"Price": "cheap"}, [], ROOM, {"Price": "moderate"}, ROOM | {"Stay": "4"}),
        Errand("Train", {"Day": "friday"}, ["Ticket", "Time", "Id"]),  # its first choice does not fail
        Errand("Taxi", {"Leave": "08:00"}, ["Car", "Phone"]),
    ]
    assert dialogue.turns[1] == acts("Hotel-Recommend(Name=Cedar) Hotel-Recommend(Price=cheap) Hotel-OfferBook()")
    assert goal_from_json(goal_to_json(dialogue.goal)) == dialogue.goal


def test_what_is_imitated(database):
    pairs = list(examples(read_dialogues({"A": DIALOGUE}, database, "val.json"), DialogueManager(database)))
    lacking = "lacks_type lacks_stars lacks_parking lacks_internet"
    assert pairs == [
        (
            f"{lacking} lacks_day lacks_people lacks_stay matches_few told_area told_price system:",
            "inform_name confirm offer_book",
        ),
        (
            f"did_inform_name did_confirm did_offer_book {lacking} matches_few offered booking_ready told_day "
            "told_people told_stay system:",
            "book more",
        ),
    ]
    tokenizer = small_tokenizer(WORDS)
    row = encode(pairs, tokenizer)[1]
    assert tokenizer.decode(row["input_ids"]) == f"{pairs[1][0]} book more </s>"
    assert tokenizer.decode([label for label in row["labels"] if label >= 0]) == "book more </s>"


def test_zipped_and_plain_files_read_alike(tmp_path, database):
    text = json.dumps({"A": DIALOGUE})
    (tmp_path / "val.json").write_text(text, encoding="utf-8-sig")
    with zipfile.ZipFile(tmp_path / "test.json.zip", "w") as archive:
        archive.writestr("test.json", text)
    assert read_split(tmp_path, "val", database) == read_split(tmp_path, "test", database)
    with pytest.raises(UsageError, match=r"no train\.json .*it has test\.json\.zip, val\.json"):
        read_split(tmp_path, "train", database)


@pytest.mark.parametrize(("frame", "encoding"), [("```json\n{}\n```\n", "utf-8"), ("{}", "cp1252"), ("{}", "utf-16")])
def test_dialogues_are_read_as_other_data_files_are(tmp_path, database, frame, encoding):
    content = {"Café": DIALOGUE}
    (tmp_path / "val.json").write_text(frame.format(json.dumps(content, ensure_ascii=False)), encoding=encoding)
    assert Corpus.load(tmp_path, "val").read(database) == Corpus(content, "val.json").read(database)


def test_a_dialogue_does_not_replace_another_of_its_name(tmp_path):
    (tmp_path / "val.json").write_text(json.dumps({"A": DIALOGUE, "copy": DIALOGUE}).replace('"copy"', '"A"'))
    with pytest.raises(UsageError, match=r'val\.json .*the key "A" twice'):
        Corpus.load(tmp_path, "val")


def test_an_archive_without_its_split_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "val.json.zip", "w") as archive:
        archive.writestr("other.json", "{}")
    with pytest.raises(UsageError, match=r"val\.json\.zip.val\.json cannot be read"):
        Corpus.load(tmp_path, "val")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([], "holds no dialogues"),
        ({"A": {"log": []}}, "dialogue A: KeyError"),
        ({"A": {"goal": {"hotel": {}}}}, "dialogue A: its goal names no domain"),
        ({"A": {"goal": {"hotel": {"info": {"area": None}}}}}, 'no value for "area"'),
        ({"A": DIALOGUE | {"log": [{"dialog_act": {"Inform": NOTHING}}]}}, "dialogue A: .* is not an act"),
    ],
)
def test_flawed_dialogues_are_named(database, content, message):
    with pytest.raises(UsageError, match=message):
        read_dialogues(content, database, "val.json")


@given(st.integers(0, 199), st.integers())
def test_a_varied_goal_keeps_its_shape_and_can_be_met(town, town_goals, index, seed):
    varied = vary(town_goals[index], town, Random(seed))
    assert is_satisfiable(varied, town)
    for old, new in zip(town_goals[index], varied, strict=True):
        assert (new.domain, new.booking) == (old.domain, old.booking)
        assert new.constraints.keys() <= old.constraints.keys()
        assert len(new.constraints) >= max(len(old.constraints) - 1, 1)
        assert new.requests[: len(old.requests)] == old.requests
        assert not (new.first_constraints and town.query(new.domain, new.first_constraints))


def test_varying_reaches_every_entry(database):
    goal = [Errand("Hotel", {"Name": "x"})]
    names = {vary(goal, database, Random(seed))[0].constraints["Name"] for seed in range(30)}
    assert names == {"the alder hotel", "birch & beech", "cedar guest house"}


def test_the_built_in_dialogues_teach_the_same_as_files_of_them(town, town_dir):
    stored = read_split(town_dir, "val", town)
    built_in = sample_dialogues("val")[: len(stored)]
    assert [each.goal for each in stored] == [each.goal for each in built_in]
    assert list(examples(stored, DialogueManager(town))) == list(examples(built_in, DialogueManager(town)))
