"""Policies without a model, which show what the simulator rewards."""

from collections.abc import Callable, Iterable, Mapping
from random import Random
from statistics import fmean
from typing import Any

from trl_ext.dialogue import words
from trl_ext.dialogue.environment import DialogueEnvironment, play
from trl_ext.dialogue.rules import follow_rules
from trl_ext.dialogue.user import MOST_ACTS

Writer = Callable[[str], str]

_EVERY_FACT = " ".join(each for each in words.ACT_WORDS if each.startswith("inform_"))


def baselines(seed: int) -> dict[str, Writer]:
    random = Random(seed)
    return {
        "rules": follow_rules,
        "dawdling": lambda state_text: "more" if random.random() < 0.25 else follow_rules(state_text),
        "reciting": lambda state_text: f"{follow_rules(state_text)} {_EVERY_FACT}",
        "random": lambda _: " ".join(random.sample(words.ACT_WORDS, random.randint(1, MOST_ACTS))),
        "random, up to ten acts": lambda _: " ".join(random.sample(words.ACT_WORDS, random.randint(1, 10))),
        "blind reciting": lambda _: f"{_EVERY_FACT} {words.BOOK}",
        "silent": lambda _: "",
        "goodbye": lambda _: "bye",
    }


def measure(environment: DialogueEnvironment, write: Writer, rows: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """Mean metrics over one dialogue for each row. A row's seed is its place."""
    scores = []
    for seed, row in enumerate(rows):
        steps = play(environment, write, seed, **row)
        scores.append({**steps[-1].metrics, "turns": len(steps), "reward": sum(step.reward for step in steps)})
    columns = {name: [value for row in scores if (value := row[name]) is not None] for name in scores[0]}
    return {name: fmean(values) for name, values in columns.items() if values}
