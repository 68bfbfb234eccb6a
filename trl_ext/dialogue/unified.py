"""From ConvLab-3's unified format (Zhu et al. 2023) to MultiWOZ's layout."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from trl_ext.dialogue.ontology import GENERAL
from trl_ext.dialogue.values import NONE
from trl_ext.errors import UsageError, warn_once

_DETAIL = "book "


def from_unified(dialogues: Any, split: str, source: object) -> dict[str, Any]:
    """Those of `split` that have a goal, by their ids."""
    try:
        splits = dict.fromkeys(each["data_split"] for each in dialogues)
        chosen = [each for each in dialogues if each["data_split"] == split]
        ids = Counter(each["dialogue_id"] for each in chosen)
        goals = [_goal(each.get("goal") or {}) for each in chosen]
        usable = {
            each["dialogue_id"]: {"goal": goal, "log": _log(each["turns"])}
            for each, goal in zip(chosen, goals, strict=True)
            if goal
        }
    except (KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{source} is not in ConvLab-3's unified format ({error!r}). Fetch it again.") from error
    if not chosen:
        raise UsageError(f'{source} has no split "{split}" (it has: {", ".join(map(str, splits))}). Name another.')
    if twice := [name for name, uses in ids.items() if uses > 1]:
        raise UsageError(f'{source} has two dialogues with the dialogue_id "{twice[0]}". Rename one of them.')
    if not usable:
        raise UsageError(f'No dialogue of {source} has a goal, which the simulated user needs. Fill in their "goal".')
    if lacking := goals.count({}):
        warn_once(f'Left out of the split "{split}" of {source}: dialogues with no goal ({lacking}).')
    return usable


def _goal(goal: Mapping[str, Any]) -> dict[str, Any]:
    """In `3|2`, the first value is a choice that fails, and the last is what the user settles for."""
    parts: dict[str, dict[str, Any]] = defaultdict(lambda: defaultdict(dict))
    for domain, slots in goal.get("inform", {}).items():
        for slot, text in slots.items():
            kind, choices = "book" if slot.startswith(_DETAIL) else "info", str(text).split("|")
            for name, value in ((f"fail_{kind}", choices[0]), (kind, choices[-1])):
                if value:
                    parts[domain][name][slot.removeprefix(_DETAIL)] = value
    for domain, slots in goal.get("request", {}).items():
        if slots:
            parts[domain]["reqt"] = list(slots)
    return {
        domain: {name: slots for name, slots in part.items() if name != "fail_info" or slots != part.get("info")}
        for domain, part in parts.items()
    }


def _log(turns: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The user speaks first, and the two take turns."""
    log: list[dict[str, list[list[str]]]] = [defaultdict(list)]
    for turn in turns:
        if (turn["speaker"] == "user") != (len(log) % 2 == 1):
            log.append(defaultdict(list))
        for act in (act for kind in (turn.get("dialogue_acts") or {}).values() for act in kind):
            label = f"{act['domain'] or GENERAL}-{act['intent'].replace('-', '_')}"
            if label != "taxi-book":  # added to each car that is named, and a taxi takes no booking here
                log[-1][label].append([act["slot"].removeprefix(_DETAIL) or NONE, act.get("value", NONE)])
    return [{"dialog_act": acts} for acts in log]
