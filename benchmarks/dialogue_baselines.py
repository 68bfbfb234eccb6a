"""Is the simulator broken or lenient? Policies without a model, on the goals of one split."""

import argparse

from trl_ext.dialogue.baselines import baselines, measure
from trl_ext.dialogue.corpus import read_split
from trl_ext.dialogue.database import Database
from trl_ext.dialogue.environment import DialogueEnvironment
from trl_ext.dialogue.goals import Errand, goal_to_json, is_satisfiable
from trl_ext.dialogue.values import UNKNOWN
from trl_ext.scripts.report import print_table

METRICS = ("success_rate", "completion_rate", "booking_rate", "inform_precision", "inform_recall", "turns", "reward")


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
