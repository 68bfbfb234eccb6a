"""A database small enough to work by hand, and short ways to write acts and goals."""

import json
import re
import runpy
import shutil
import sys
from unittest.mock import patch

from tests.processes import ROOT
from trl_ext.dialogue.acts import Act
from trl_ext.dialogue.database import Database
from trl_ext.dialogue.environment import DialogueEnvironment, play
from trl_ext.dialogue.files import SAMPLE_DIR
from trl_ext.dialogue.goals import Errand, goal_to_json
from trl_ext.dialogue.ontology import MULTIWOZ, Ontology
from trl_ext.dialogue.policy import Rules
from trl_ext.dialogue.sample import sample_dialogues
from trl_ext.dialogue.words import Vocabulary

RECIPE = "recipes/dialogue_ppo.py"
# Rollouts of 16 dialogues, each learned from in two steps.
QUICK = ("--max_steps", 6, "--per_device_train_batch_size", 8, "--steps_per_generation", 2, "--save_steps", 3)
QUICK += ("--eval_strategy", "no", "--max_turns", 12, "--report_to", "none", "--disable_tqdm", "true")
ONTOLOGY, WORDS = Ontology(MULTIWOZ), Vocabulary()
follow_rules = Rules(ONTOLOGY)
SMALL = ("--hidden_size", 32, "--num_layers", 1)


def _hotel(name, area, price, phone):
    kind = {"type": "guesthouse", "stars": "4", "parking": "yes", "internet": "no", "price": {"single": "50"}}
    return {"name": name, "area": area, "pricerange": price, "phone": phone, "postcode": f"p{phone}", **kind}


def _train(number, leave, arrive):
    route = {"departure": "ely", "destination": "kings lynn", "day": "friday", "price": "4 pounds"}
    return {"trainID": number, "leaveAt": leave, "arriveBy": arrive, "duration": "60 minutes", **route}


TABLES = {
    "hotel": [
        _hotel("the alder hotel", "east", "cheap", "111"),
        _hotel("birch & beech", "east", "expensive", "222"),
        _hotel("cedar guest house", "centre", "cheap", "333"),
    ],
    "restaurant": [{"name": "ask restaurant", "area": "centre", "food": "indian", "pricerange": "cheap"}],
    "attraction": [{"name": "the hall", "area": "east", "type": "multiple sports", "entrance fee": "?", "phone": "4"}],
    "train": [_train("TR1", "09:00", "10:00"), _train("TR2", "11:00", "12:00"), _train("TR3", "23:30", "00:30")],
    "police": [{"name": "Parkside", "address": "Park Street", "phone": "999"}],
    "hospital": [{"department": "urology", "phone": "71"}, {"department": "oncology", "phone": "72"}],
    "taxi": {"taxi_colors": ["red", "blue"], "taxi_types": ["van"]},
}
ROOM = {"Day": "friday", "People": "2", "Stay": "3"}
ASKING = Errand("Hotel", {"Area": "east", "Price": "expensive"}, ["Phone", "Post"])
BOOKING = Errand("Hotel", {"Area": "centre"}, booking=ROOM)


def write_database(folder, **changes):
    (folder / "db").mkdir(exist_ok=True)
    for domain, table in (TABLES | changes).items():
        (folder / "db" / f"{domain}_db.json").write_text(json.dumps(table))
    return Database.load(folder)


def acts(text):
    """From the form that transcripts use: `Hotel-Inform(Area=east) Hotel-Request(Phone) general-bye()`."""
    found = re.findall(r"(\w+)-(\w+)\((\w*)=?([^)]*)\)", text)
    return [
        Act(intent, domain, slot or "none", value or ("?" if intent == "Request" else "none"))
        for domain, intent, slot, value in found
    ]


def played(database, goal, write, seed=0, **options):
    return play(DialogueEnvironment(database, **options), write, seed, goal=goal_to_json(goal))


def write_town(folder):
    """The built-in town as a user's files, with fewer dialogues."""
    shutil.copytree(SAMPLE_DIR / "db", folder / "db")
    for split, count in (("val", 120), ("test", 21)):
        dialogues = {each.name: as_multiwoz(each) for each in sample_dialogues(split)[:count]}
        (folder / f"{split}.json").write_text(json.dumps(dialogues))


def as_multiwoz(dialogue):
    goal = {errand.domain.lower(): _stored_errand(errand) for errand in dialogue.goal}
    return {"goal": goal, "log": [_stored_turn(turn) for turn in dialogue.turns]}


def _stored_errand(errand):
    def named(values):
        return {MULTIWOZ[errand.domain].facts.get(slot, slot.lower()): value for slot, value in values.items()}

    parts = {"info": errand.constraints, "fail_info": errand.first_constraints}
    parts |= {"book": errand.booking, "fail_book": errand.first_booking}
    requests = list(named(dict.fromkeys(errand.requests, "")))
    return {name: named(values) for name, values in parts.items()} | {"reqt": requests}


def _stored_turn(turn):
    labels = {}
    for act in turn:
        labels.setdefault(f"{act.domain}-{act.intent}", []).append([act.slot, act.value])
    return {"dialog_act": labels}


def run_recipe(output_dir, *flags):
    """In this process. Returns the report."""
    with patch.object(sys, "argv", [RECIPE, "--output_dir", str(output_dir), *map(str, flags)]):
        runpy.run_path(str(ROOT / RECIPE))["main"]()
    return read_report(output_dir)


def read_report(output_dir):
    return json.loads((output_dir / "report.json").read_text())


def logged(output_dir, name):
    lines = map(json.loads, (output_dir / "metrics.jsonl").read_text().splitlines())
    return {line["step"]: line["metrics"][name] for line in lines if name in line["metrics"]}
