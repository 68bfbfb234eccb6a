"""Annotated dialogues, in MultiWOZ's layout or ConvLab-3's unified format."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from trl_ext.dialogue.acts import Act, count_unusable, last_domain, read_acts
from trl_ext.dialogue.database import Database
from trl_ext.dialogue.files import UNIFIED_DIALOGUES, find_json, find_unified, load_json
from trl_ext.dialogue.goals import Goal, goal_parts, read_goal, slots_of
from trl_ext.dialogue.ontology import BOOKING, Ontology
from trl_ext.dialogue.own_domains import Usage
from trl_ext.dialogue.unified import from_unified
from trl_ext.dialogue.values import fold
from trl_ext.errors import UsageError

_LAYOUT = '{"ID": {"goal": {...}, "log": [{"dialog_act": {"Hotel-Inform": [["Area", "east"]]}}, ...]}, ...}'


@dataclass(frozen=True)
class Dialogue:
    name: str
    goal: Goal
    turns: list[list[Act]]
    """The user's and the system's in turn, the user's first."""


def default_train_split(data_dir: str | Path | None) -> str:
    """It opens no file, since the web form asks too."""
    if data_dir is None:
        return "val"
    folder = Path(data_dir).expanduser()
    return "val" if find_json(folder, "val") and not find_json(folder, "train") else "train"


class Corpus:
    """One split. Its `usages` shape the ontology, with which it is then read."""

    def __init__(self, content: Any, source: object) -> None:
        if not isinstance(content, dict) or not content:
            raise UsageError(f"{source} holds no dialogues. Give it MultiWOZ's layout: {_LAYOUT}")
        self._content, self.source = content, source

    @classmethod
    def load(cls, data_dir: str | Path, split: str) -> Self:
        folder = Path(data_dir).expanduser()
        if not (path := find_json(folder, split)):
            if unified := find_unified(folder):
                file = unified / UNIFIED_DIALOGUES
                return cls(from_unified(load_json(file), split, file), f'the split "{split}" of {file}')
            there = ", ".join(sorted(path.name for path in folder.glob("*.json*"))) or "no JSON file"
            raise UsageError(f"{folder} has no {split}.json or {split}.json.zip (it has {there}). Name another split.")
        return cls(load_json(path), path)

    def usages(self) -> dict[str, Usage]:
        """By folded domain."""
        usages: dict[str, Usage] = defaultdict(Usage)
        for name, dialogue in self._content.items():
            with self._naming(name):
                parts = goal_parts(dialogue["goal"])
                for domain, part in parts.items():
                    usage = usages[fold(domain)]
                    usage.constraints |= dict.fromkeys([*slots_of(part, "info"), *slots_of(part, "fail_info")])
                    usage.details |= dict.fromkeys(slots_of(part, "book"))
                    usage.requests |= dict.fromkeys(part.get("reqt") or ())
                for _, domain, slot, _ in (act for turn in _spoken(dialogue) for act in turn):
                    usage = usages[fold(domain)]
                    usage.name = usage.name or domain
                    usage.slots[str(slot)] = None
        return usages

    def read(self, database: Database) -> tuple[list[Dialogue], Counter[str]]:
        """The dialogues that have a usable goal, and what had to be left out of goals and acts."""
        dialogues, unusable = [], Counter[str]()
        for name, dialogue in self._content.items():
            with self._naming(name):
                turns = read_turns(_spoken(dialogue), database.ontology)
                for place, turn in enumerate(turns):
                    unusable += count_unusable(turn, database.ontology, are_users=place % 2 == 0)
                order = [act.domain for turn in turns[::2] for act in turn]
                if goal := read_goal(dialogue["goal"], database, order, unusable):
                    dialogues.append(Dialogue(name, goal, turns))
        return dialogues, unusable

    @contextmanager
    def _naming(self, name: str) -> Iterator[None]:
        where = f"{self.source}, dialogue {name}"
        try:
            yield
        except UsageError as error:
            raise UsageError(f"{where}: {error}. Mend it, or remove it.") from error
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise UsageError(f"{where}: {error!r}. Give it MultiWOZ's layout: {_LAYOUT}") from error


def _spoken(dialogue: Mapping[str, Any]) -> Iterator[list[tuple[Any, ...]]]:
    for turn in dialogue.get("log", ()):
        labels = turn.get("dialog_act") or {}
        if flawed := [label for label in labels if "-" not in label]:
            raise UsageError(f'"{flawed[0]}" is not an act such as "Hotel-Inform"')
        yield [(*label.rsplit("-", 1)[::-1], slot, value) for label, pairs in labels.items() for slot, value in pairs]


def read_turns(spoken: Iterable[Sequence[Sequence[str]]], ontology: Ontology) -> list[list[Act]]:
    turns: list[list[Act]] = []
    domain = None
    for acts in spoken:
        # A turn's labels have no order, and a booking belongs to the domain that the same turn names.
        turns.append(read_acts(sorted(acts, key=lambda act: fold(act[1]) == fold(BOOKING)), ontology, domain))
        domain = last_domain(turns[-1], ontology, domain)
    return turns
