"""Is the simulator broken or lenient? Policies without a model, on the goals of one split."""

import argparse
from collections.abc import Callable
from random import Random

from trl_ext.dialogue import words
from trl_ext.dialogue.corpus import Corpus
from trl_ext.dialogue.database import Database
from trl_ext.dialogue.environment import DialogueEnvironment, Mishearing, measure
from trl_ext.dialogue.goals import Errand, goal_to_json, is_satisfiable
from trl_ext.dialogue.policy import Rules
from trl_ext.dialogue.values import UNKNOWN
from trl_ext.evaluation.report import Table

METRICS = ("success_rate", "completion_rate", "booking_rate", "inform_precision", "inform_recall", "turns", "reward")


def baselines(database: Database, seed: int) -> dict[str, Callable[[str], str]]:
    """Policies without a model, which show what the simulator rewards."""
    random, rules, acts = Random(seed), Rules(database.ontology), words.vocabulary_of(database.ontology).acts
    every_fact = " ".join(each for each in acts if each.startswith("inform_"))

    def careful(state_text: str) -> str:
        """Rules written for a noisy channel: read everything back, and ask for what may have been lost."""
        state, reply = state_text.split(), rules(state_text).split()
        if "matches_none" in state:
            is_asked = any(each.startswith("did_request") for each in state)
            again = [each.replace("told_", "request_") for each in state if each.startswith("told_")]
            return words.NO_OFFER if is_asked or not again else " ".join(again)
        if "booking_ready" in state and "asks_ref" not in state and any("told_" in each for each in state):
            reply.remove(words.BOOK)
        lacking = [each.replace("lacks_", "request_") for each in state if each.startswith("lacks_")]
        return " ".join(dict.fromkeys([*reply, words.CONFIRM, *lacking]))

    return {
        "rules": rules,
        "careful rules": careful,
        "dawdling": lambda state_text: "more" if random.random() < 0.25 else rules(state_text),
        "reciting": lambda state_text: f"{rules(state_text)} {every_fact}",
        "random": lambda _: " ".join(random.sample(acts, random.randint(1, 4))),
        "random, up to ten acts": lambda _: " ".join(random.sample(acts, random.randint(1, 10))),
        "blind reciting": lambda _: f"{every_fact} {words.BOOK}",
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
    parser.add_argument("--mishear_rate", type=float, default=0.0)
    options = parser.parse_args()
    corpus = Corpus.load(options.data_dir, options.split)
    database = Database.load(options.data_dir, corpus.usages())
    dialogues, _ = corpus.read(database)
    rows = [{"goal": goal_to_json(dialogue.goal)} for dialogue in dialogues]
    noise = Mishearing(options.mishear_rate, database, [each.goal for each in dialogues])
    environment = DialogueEnvironment(database, mishearing=noise)
    results = {name: measure(environment, write, rows) for name, write in baselines(database, 0).items()}
    table = [[name, *(result.get(metric) for metric in METRICS)] for name, result in results.items()]
    print(Table(f"{len(rows)} {options.split} goals", ["policy", *METRICS], table))
    unsatisfiable = [dialogue.name for dialogue in dialogues if not is_satisfiable(dialogue.goal, database)]
    print(f"The database cannot satisfy {len(unsatisfiable)} goals", *unsatisfiable)
    unknown = sum(any(asks_the_unknown(errand, database) for errand in dialogue.goal) for dialogue in dialogues)
    print(f"In {unknown} goals, no suitable entry knows all that is requested")
