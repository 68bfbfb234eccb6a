"""The dialogue recipe's task and model, from flags."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from random import Random
from typing import Any

from datasets import Dataset

from trl_ext.dialogue.corpus import Dialogue, read_split
from trl_ext.dialogue.database import Database
from trl_ext.dialogue.environment import WASTE_COST, DialogueEnvironment
from trl_ext.dialogue.goals import goal_to_json
from trl_ext.dialogue.manager import DialogueManager
from trl_ext.dialogue.model import HEAD_SIZE
from trl_ext.dialogue.sample import SAMPLE_SIZES, sample_dialogues
from trl_ext.dialogue.tracker import RuleTracker
from trl_ext.dialogue.user import AgendaUser
from trl_ext.errors import UsageError
from trl_ext.rewards.user_code import from_file
from trl_ext.scripts.model_options import ModelOptions, keep_model_option
from trl_ext.training.options import changed_options, check_options, option

_NO_SPLIT = "none"


@dataclass(frozen=True)
class DialogueTask:
    database: Database
    train: list[Dialogue]
    held_out: list[Dialogue]
    """All of them tell imitation when to stop."""
    validation: list[Dialogue]
    """Those of `held_out` whose goals are evaluated."""
    test: list[Dialogue]
    environment: Callable[[], DialogueEnvironment]
    manager: DialogueManager


def goal_rows(dialogues: Sequence[Dialogue]) -> Dataset:
    return Dataset.from_dict({"goal": [goal_to_json(dialogue.goal) for dialogue in dialogues]})


def varied_goal_rows(dialogues: Sequence[Dialogue], at_least: int) -> Dataset:
    """Each episode varies its goal anew, so a few goals can fill a large rollout."""
    rows = goal_rows(list(dialogues) * math.ceil(at_least / len(dialogues)))
    return rows.add_column("vary", [True] * len(rows))


@dataclass
class DialogueData:
    """The dialogues, the database and the simulated user."""

    data_dir: str | None = option(
        None, "A folder with MultiWOZ's db/*_db.json and its splits as NAME.json[.zip]. By default, a built-in town."
    )
    train_split: str = option("val", "The dialogues to imitate, and to draw PPO's goals from.")
    held_out_share: float = option(
        0.15, "The share of train_split that is kept out, to stop imitation and to watch PPO.", above=0, high=0.5
    )
    test_split: str = option("test", "The goals of the report. With `none` it is on the held-out goals, for tuning.")
    max_eval_samples: int | None = option(None, "Evaluate on this many goals of each set at the most.", low=1)
    user: str | None = option(None, "Your own simulated user, as file.py:Class.")
    tracker: str | None = option(None, "Your own state tracker, as file.py:Class.")
    patience: int = option(3, "How often in a row the built-in user repeats itself before it leaves.", low=0)
    waste_cost: float = option(
        WASTE_COST,
        "What an unrequested fact, an unusable act, an empty reply or an early goodbye costs. A turn costs 1.",
        low=0,
    )

    def __post_init__(self) -> None:
        check_options(self)
        if self.train_split == self.test_split:
            raise UsageError(f'train_split and test_split are both "{self.test_split}". Test on other dialogues.')
        if self.user and "patience" in changed_options(self):
            raise UsageError("--patience is the built-in user's, and --user replaces that. Leave one of them out.")

    def load(self, max_turns: int) -> DialogueTask:
        database = Database.load(self.data_dir)
        user = _own(self.user, "user", ("start", "respond")) if self.user else lambda: AgendaUser(self.patience)
        tracker = _own(self.tracker, "tracker", ("reset", "update")) if self.tracker else RuleTracker
        dialogues = sorted(self._read(self.train_split, database), key=lambda dialogue: dialogue.name)
        if len(dialogues) < 2:
            raise UsageError(f'The split "{self.train_split}" has one dialogue, and some must be held out. Add more.')
        Random(0).shuffle(dialogues)  # not the run's seed: all runs hold out the same ones
        count = max(round(self.held_out_share * len(dialogues)), 1)
        test = [] if self.test_split.lower() == _NO_SPLIT else self._read(self.test_split, database)
        if shared := sorted({each.name for each in dialogues} & {each.name for each in test}):
            raise UsageError(f"Dialogue {shared[0]} is in train_split and in test_split. Remove it from one.")
        return DialogueTask(
            database,
            dialogues[count:],
            dialogues[:count],
            dialogues[:count][: self.max_eval_samples],
            test[: self.max_eval_samples],
            lambda: DialogueEnvironment(database, user(), tracker(), max_turns, self.waste_cost),
            DialogueManager(database, tracker()),
        )

    def _read(self, split: str, database: Database) -> list[Dialogue]:
        if self.data_dir is not None:
            return read_split(self.data_dir, split, database)
        if split not in SAMPLE_SIZES:
            raise UsageError(f'The built-in town has no split "{split}". Pass {" or ".join(SAMPLE_SIZES)}.')
        return sample_dialogues(split)


def _own(name: str, role: str, methods: Sequence[str]) -> Callable[[], Any]:
    """A factory for the class that `--user` or `--tracker` names."""
    path, _, attribute = name.rpartition(":")
    if not path.endswith(".py") or not Path(path).expanduser().is_file():
        raise UsageError(f"--{role} {name} names no Python file that exists. Write it as file.py:Class.")
    built = from_file(Path(path), attribute)
    if not all(hasattr(built, method) for method in methods):
        raise UsageError(f"--{role} {name} must be a class with the methods {' and '.join(methods)}.")
    return type(built)


@dataclass
class DialogueModel(ModelOptions):
    """The model, and the stages that it goes through."""

    model_name_or_path: str | None = option(
        None, "A causal model on the Hub, or a folder such as an earlier run's. By default, a small new model."
    )
    hidden_size: int = option(64, f"The width of the new model, a multiple of {HEAD_SIZE}.", low=HEAD_SIZE)
    num_layers: int = option(2, "The depth of the new model.", low=1)
    skip_imitation: bool = option(False, "Start PPO from the model as it is.")
    eval_only: bool = option(False, "Train nothing: evaluate model_name_or_path.")
    keep_model: str = keep_model_option()

    def __post_init__(self) -> None:
        check_options(self)
        super().__post_init__()
        changed = changed_options(self)
        of_new = sorted(changed & {"hidden_size", "num_layers"})
        of_loaded = sorted(changed & {"eval_only", *(spec.name for spec in fields(ModelOptions))})
        if self.model_name_or_path is None and of_loaded:
            raise UsageError(f"--{of_loaded[0]} needs a model to load. Pass --model_name_or_path.")
        if self.model_name_or_path is not None and of_new:
            raise UsageError(f"--{of_new[0]} shapes a new model, and --model_name_or_path loads one. Leave one out.")
        if self.hidden_size % HEAD_SIZE:
            raise UsageError(
                f"hidden_size={self.hidden_size} cannot be split into heads. Use a multiple of {HEAD_SIZE}."
            )

    @property
    def imitates(self) -> bool:
        return not (self.skip_imitation or self.eval_only)
