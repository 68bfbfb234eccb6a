"""Dialogues that a script plays: those of the built-in, model-written town, and those that a corpus lacks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from random import Random

from trl_ext.dialogue import words
from trl_ext.dialogue.corpus import Dialogue, read_turns
from trl_ext.dialogue.database import Database
from trl_ext.dialogue.environment import DialogueEnvironment, play
from trl_ext.dialogue.goals import Errand, Goal, goal_to_json, vary
from trl_ext.dialogue.policy import Rules

SAMPLE_SIZES = {"val": 400, "test": 200}

_EVERY = 4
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


def sample_dialogues(split: str) -> list[Dialogue]:
    database, random = Database.load(), Random(split)
    clerk, dialogues = partial(_clerk, Rules(database.ontology), random), []
    for number in range(SAMPLE_SIZES[split]):
        shapes = {errand.domain: errand for errand in random.sample(_SHAPES, random.randint(1, 3))}
        goal = [*vary(list(shapes.values()), database, random), *([_TAXI] * (random.random() < 0.2))]
        dialogues.append(_played(f"{split}{number:04d}", goal, clerk, database, random))
    return dialogues


def fruitless_searches(dialogues: Sequence[Dialogue], database: Database) -> list[Dialogue]:
    """For a corpus in which every search succeeds: goals like its own whose first choice fails, played by the rules."""
    if any(errand.first_constraints for dialogue in dialogues for errand in dialogue.goal):
        return []
    random, rules, added = Random(0), Rules(database.ontology), []
    for dialogue in dialogues[::_EVERY]:
        shapes = [replace(each, first_constraints=dict.fromkeys(each.constraints, "other")) for each in dialogue.goal]
        goal = vary([each for each in shapes if database.ontology.domains[each.domain].key], database, random)
        if any(errand.first_constraints for errand in goal):
            added.append(_played(f"{dialogue.name}-fruitless", goal, rules, database, random))
    return added


def _played(name: str, goal: Goal, write: Callable[[str], str], database: Database, random: Random) -> Dialogue:
    steps = play(DialogueEnvironment(database), write, random.getrandbits(32), goal=goal_to_json(goal))
    spoken = (step.details[who] for step in steps for who in ("user", "system"))
    return Dialogue(name, goal, read_turns(spoken, database.ontology))


def _clerk(rules: Rules, random: Random, state_text: str) -> str:
    """The rules, with two faults for PPO to mend: it tells facts unasked, and is slow to admit that nothing matches."""
    state, reply = state_text.split(), rules(state_text)
    if reply == words.NO_OFFER:
        return reply if random.random() < 0.4 else "more"
    lacking = [each.replace("lacks", "request") for each in state if each.startswith("lacks_")]
    if reply == "more" and lacking and "matches_one" not in state:
        return lacking[0]
    return f"{reply} inform_addr" if "inform" in reply and random.random() < 0.6 else reply
