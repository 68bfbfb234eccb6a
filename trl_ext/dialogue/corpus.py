"""MultiWOZ's annotated dialogues."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trl_ext.dialogue.acts import Act, last_domain, read_acts
from trl_ext.dialogue.database import Database
from trl_ext.dialogue.goals import Goal, read_goal
from trl_ext.dialogue.json_files import find_json, load_json
from trl_ext.errors import UsageError

_LAYOUT = '{"ID": {"goal": {...}, "log": [{"dialog_act": {"Hotel-Inform": [["Area", "east"]]}}, ...]}, ...}'


@dataclass(frozen=True)
class Dialogue:
    name: str
    goal: Goal
    turns: list[list[Act]]
    """The user's and the system's in turn, the user's first."""


def read_split(data_dir: str | Path, split: str, database: Database) -> list[Dialogue]:
    folder = Path(data_dir).expanduser()
    if not (path := find_json(folder, split)):
        there = ", ".join(sorted(path.name for path in folder.glob("*.json*"))) or "no JSON file"
        raise UsageError(f"{folder} has no {split}.json or {split}.json.zip (it has {there}). Name another split.")
    return read_dialogues(load_json(path), database, path)


def read_dialogues(content: Any, database: Database, source: object) -> list[Dialogue]:
    if not isinstance(content, dict) or not content:
        raise UsageError(f"{source} holds no dialogues. Give it MultiWOZ's layout: {_LAYOUT}")
    dialogues = []
    for name, dialogue in content.items():
        try:
            dialogues.append(_read_dialogue(name, dialogue, database))
        except UsageError as error:
            raise UsageError(f"{source}, dialogue {name}: {error}. Mend it, or remove it.") from error
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise UsageError(f"{source}, dialogue {name}: {error!r}. Give it MultiWOZ's layout: {_LAYOUT}") from error
    return dialogues


def _read_dialogue(name: str, dialogue: Mapping[str, Any], database: Database) -> Dialogue:
    spoken = []
    for turn in dialogue.get("log", ()):
        labels = (turn.get("dialog_act") or {}).items()
        spoken.append([(*reversed(label.split("-")), slot, value) for label, pairs in labels for slot, value in pairs])
    turns = read_turns(spoken)
    order = [act.domain for turn in turns[::2] for act in turn]
    return Dialogue(name, read_goal(dialogue["goal"], database, order), turns)


def read_turns(spoken: Iterable[Sequence[Sequence[str]]]) -> list[list[Act]]:
    turns: list[list[Act]] = []
    domain = None
    for acts in spoken:
        # A turn's labels have no order, and a booking belongs to the domain that the same turn names.
        turns.append(read_acts(sorted(acts, key=lambda act: act[1].lower() == "booking"), domain))
        domain = last_domain(turns[-1], domain)
    return turns
