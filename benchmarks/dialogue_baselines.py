"""Is the simulator broken or lenient? Policies without a model, on the goals of one split."""

import argparse
from collections.abc import Callable
from random import Random

from trl_ext.dialogue import words
from trl_ext.dialogue.corpus import read_split
from trl_ext.dialogue.database import Database
from trl_ext.dialogue.environment import DialogueEnvironment, measure
from trl_ext.dialogue.goals import Errand, goal_to_json, is_satisfiable
from trl_ext.dialogue.rules import follow_rules
from trl_ext.dialogue.user import MOST_ACTS
from trl_ext.dialogue.values import UNKNOWN
from trl_ext.scripts.report import print_table

METRICS = ("success_rate", "completion_rate", "booking_rate", "inform_precision", "inform_recall", "turns", "reward")
EVERY_FACT = " ".join(each for each in words.ACT_WORDS if each.startswith("inform_"))


def baselines(seed: int) -> dict[str, Callable[[str], str]]:
    """Policies without a model, which show what the simulator rewards."""
    random = Random(seed)
    return {
        "rules": follow_rules,
        "dawdling": lambda state_text: "more" if random.random() < 0.25 else follow_rules(state_text),
        "reciting": lambda state_text: f"{follow_rules(state_text)} {EVERY_FACT}",
        "random": lambda _: " ".join(random.sample(words.ACT_WORDS, random.randint(1, MOST_ACTS))),
        "random, up to ten acts": lambda _: " ".join(random.sample(words.ACT_WORDS, random.randint(1, 10))),
        "blind reciting": lambda _: f"{EVERY_FACT} {words.BOOK}",
        "silent": lambda _: "",
        "goodbye": lambda _: "bye",
    }


def asks_the_unknown(errand: Errand, database: Database) -> bool:
    entries = database.query(errand.domain, errand.constraints)
    return all(any(entry.facts[slot] == UNKNOWN for slot in errand.requests) for entry in entries)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir")
    parser.add_argument("--split", default="test")
    options = parser.parse_args()
    database = Database.load(options.data_dir)
    dialogues = read_split(options.data_dir, options.split, database)
    rows = [{"goal": goal_to_json(dialogue.goal)} for dialogue in dialogues]
    results = {name: measure(DialogueEnvironment(database), write, rows) for name, write in baselines(seed=0).items()}
    table = [[name, *(result.get(metric) for metric in METRICS)] for name, result in results.items()]
    print_table(f"{len(rows)} {options.split} goals", ["policy", *METRICS], table)
    unsatisfiable = [dialogue.name for dialogue in dialogues if not is_satisfiable(dialogue.goal, database)]
    print(f"The database cannot satisfy {len(unsatisfiable)} goals", *unsatisfiable)
    unknown = sum(any(asks_the_unknown(errand, database) for errand in dialogue.goal) for dialogue in dialogues)
    print(f"In {unknown} goals, no suitable entry knows all that is requested")
