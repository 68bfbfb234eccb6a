"""Evaluated dialogues as text for people to read."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trl_ext.dialogue.acts import Act
from trl_ext.dialogue.corpus import Dialogue
from trl_ext.dialogue.goals import Errand


def transcripts(dialogues: Sequence[Dialogue], predictions: Path) -> str:
    """The failures come first. `predictions` is the trainer's file for the goals of `dialogues`."""
    with predictions.open(encoding="utf-8") as lines:
        records = [json.loads(line) for line in lines]
    pairs = sorted(zip(dialogues, records, strict=True), key=lambda pair: pair[1]["scores"]["success_rate"])
    return "\n".join("\n".join(_lines(dialogue, record["turns"])) + "\n" for dialogue, record in pairs)


def _lines(dialogue: Dialogue, turns: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    ending = turns[-1]["details"]
    yield f"== {dialogue.name}: {'FAILURE' if ending['failures'] else 'success'} after {len(turns)} turns"
    yield from (f"goal    {_describe(errand)}" for errand in dialogue.goal)
    for turn in turns:
        user, system = (" ".join(str(Act(*act)) for act in turn["details"][side]) for side in ("user", "system"))
        if user:
            yield f"user    {user}"
        if (heard := turn["details"].get("heard")) is not None:
            yield f"heard   {' '.join(str(Act(*act)) for act in heard) or '(nothing)'}"
        yield f"          [{turn['observation']} {turn['text'].strip()}]"
        yield f"system  {system or '(nothing)'}"
    if ending["gave_up"]:
        yield f"ending  {ending['gave_up']}"
    yield from (f"reason  {failure}" for failure in ending["failures"])


def _describe(errand: Errand) -> str:
    def listed(values: Mapping[str, str]) -> str:
        return ", ".join(f"{slot}={value}" for slot, value in values.items())

    parts = {
        "first try": listed(errand.first_constraints),
        "find": listed(errand.constraints),
        "ask for": ", ".join(errand.requests),
        "first try to book": listed(errand.first_booking),
        "book": listed(errand.booking),
    }
    return f"{errand.domain}: " + "; ".join(f"{name} {text}" for name, text in parts.items() if text)
