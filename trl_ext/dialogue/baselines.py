"""Policies without a model. They read the same state text as a model, and write the same words."""

from collections.abc import Callable, Iterable, Mapping
from random import Random
from statistics import fmean
from typing import Any

from trl_ext.dialogue import words
from trl_ext.dialogue.environment import DialogueEnvironment, play
from trl_ext.dialogue.user import MOST_ACTS

Writer = Callable[[str], str]


def follow_rules(state_text: str) -> str:
    """Say so if nothing matches; else answer what is asked, and book once the details are there."""
    state = state_text.split()
    if "matches_none" in state:
        return words.NO_OFFER
    reply = [each.replace("asks", "inform") for each in state if each.startswith("asks_") and each != "asks_ref"]
    if "booking_ready" in state or {"booked", "asks_ref"} <= set(state):
        reply.append(words.BOOK)
    elif "booking_begun" in state:
        reply += [f"request_{slot}" for slot in ("day", "people", "stay", "time") if f"lacks_{slot}" in state]
    if not reply and "offered" not in state and {"lacks_area", "told_name", "told_area"} & set(state):
        reply.append("inform_name")
    return " ".join(reply) or "more"


def baselines(seed: int) -> dict[str, Writer]:
    random = Random(seed)
    return {
        "rules": follow_rules,
        "random": lambda _: " ".join(random.sample(words.ACT_WORDS, random.randint(1, MOST_ACTS))),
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
