"""Dialogues for the built-in town, in MultiWOZ's format. The town is model-written, and a script plays the clerk."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from random import Random
from typing import Any

from trl_ext.dialogue import words
from trl_ext.dialogue.acts import Act
from trl_ext.dialogue.database import Database
from trl_ext.dialogue.environment import DialogueEnvironment, play
from trl_ext.dialogue.goals import Errand, Goal, goal_to_json, vary
from trl_ext.dialogue.ontology import DOMAINS
from trl_ext.dialogue.rules import follow_rules

SAMPLE_SIZES = {"val": 400, "test": 200}

_TRIP = {"Depart": "", "Dest": "", "Day": ""}
_TABLE, _ROOM = {"Day": "friday", "People": "2", "Time": "19:00"}, {"Day": "saturday", "People": "3", "Stay": "2"}
# `vary` fills the constraints in from the database.
_SHAPES = (
    Errand("Restaurant", {"Food": "", "Area": ""}, ["Phone", "Addr"], first_constraints={"Food": "welsh", "Area": ""}),
    Errand("Restaurant", {"Food": "", "Price": ""}, booking=_TABLE, first_booking=_TABLE | {"Time": "20:00"}),
    Errand("Restaurant", {"Name": ""}, ["Post", "Food"]),
    Errand("Hotel", {"Area": "", "Stars": "", "Type": ""}, booking=_ROOM, first_constraints={"Stars": "1"}),
    Errand("Hotel", {"Price": "", "Parking": ""}, ["Internet", "Post"]),
    Errand("Hotel", {"Name": ""}, booking=_ROOM),
    Errand("Attraction", {"Type": ""}, ["Fee", "Area", "Phone"]),
    Errand("Attraction", {"Area": ""}, ["Type", "Addr"]),
    Errand("Train", _TRIP | {"Leave": ""}, ["Ticket", "Time"]),
    Errand("Train", _TRIP | {"Arrive": ""}, booking={"People": "4"}),
)
_TAXI = Errand("Taxi", {"Leave": "21:30"}, ["Car", "Phone"])


def sample_dialogues(split: str) -> dict[str, Any]:
    """What `<split>.json` would hold."""
    database, random = Database.load(), Random(split)
    environment, dialogues = DialogueEnvironment(database), {}
    for number in range(SAMPLE_SIZES[split]):
        shapes = {errand.domain: errand for errand in random.sample(_SHAPES, random.randint(1, 3))}
        goal = [*vary(list(shapes.values()), database, random), *([_TAXI] * (random.random() < 0.2))]
        steps = play(environment, partial(_clerk, random), random.getrandbits(32), goal=goal_to_json(goal))
        log = [_stored_turn(step.details[speaker]) for step in steps for speaker in ("user", "system")]
        dialogues[f"{split}{number:04d}"] = {"goal": _stored_goal(goal), "log": log}
    return dialogues


def _clerk(random: Random, state_text: str) -> str:
    """The rules, with two faults for PPO to mend: it tells facts unasked, and is slow to admit that nothing matches."""
    state, reply = state_text.split(), follow_rules(state_text)
    if reply == words.NO_OFFER:
        return reply if random.random() < 0.4 else "more"
    lacking = [each.replace("lacks", "request") for each in state if each.startswith("lacks_")]
    if reply == "more" and lacking and "matches_one" not in state:
        return lacking[0]
    return f"{reply} inform_addr" if "inform" in reply and random.random() < 0.6 else reply


def _stored_turn(acts: Sequence[Act]) -> dict[str, Any]:
    labels = defaultdict(list)
    for act in acts:
        labels[f"{act.domain}-{act.intent}"].append([act.slot, act.value])
    return {"dialog_act": dict(labels)}


def _stored_goal(goal: Goal) -> dict[str, Any]:
    def stored(errand: Errand) -> dict[str, Any]:
        def named(values: dict[str, str]) -> dict[str, str]:
            return {DOMAINS[errand.domain].facts.get(slot, slot.lower()): value for slot, value in values.items()}

        parts = {"info": errand.constraints, "fail_info": errand.first_constraints}
        parts |= {"book": errand.booking, "fail_book": errand.first_booking}
        requests = list(named(dict.fromkeys(errand.requests, "")))
        return {name: named(values) for name, values in parts.items()} | {"reqt": requests}

    return {errand.domain.lower(): stored(errand) for errand in goal}
