"""The dialogue recipe's task and model, from flags."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, ClassVar

from datasets import Dataset

from trl_ext.dialogue.acts import name_unusable
from trl_ext.dialogue.corpus import Corpus, Dialogue, default_train_split
from trl_ext.dialogue.database import Database
from trl_ext.dialogue.environment import WASTE_COST, DialogueEnvironment, Mishearing
from trl_ext.dialogue.goals import goal_to_json
from trl_ext.dialogue.manager import DialogueManager
from trl_ext.dialogue.model import HEAD_SIZE
from trl_ext.dialogue.ontology import Domain
from trl_ext.dialogue.sample import SAMPLE_SIZES, fruitless_searches, sample_dialogues
from trl_ext.dialogue.tracker import RuleTracker
from trl_ext.dialogue.user import AgendaUser
from trl_ext.errors import UsageError
from trl_ext.options.fields import check_options, option
from trl_ext.options.rules import Reasons, Rule, Rules, refuse_idle
from trl_ext.rewards.user_code import from_file
from trl_ext.scripts.model_options import ModelOptions

logger = logging.getLogger(__name__)

_NO_SPLIT = "none"
_OF_A_LOADED_MODEL = tuple(spec.name for spec in fields(ModelOptions))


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
    unusable: dict[str, Counter[str]]
    """What each split had to leave out."""


def goal_rows(dialogues: Sequence[Dialogue], **switches: bool) -> Dataset:
    """A row for each dialogue's goal, for the task's environment."""
    return Dataset.from_list([{"goal": goal_to_json(dialogue.goal), **switches} for dialogue in dialogues])


def varied_goal_rows(dialogues: Sequence[Dialogue], at_least: int) -> Dataset:
    """Each episode varies its goal anew, so a few goals can fill a large rollout."""
    return goal_rows(list(dialogues) * math.ceil(at_least / len(dialogues)), vary=True)


@dataclass
class DialogueData:
    """The dialogues, the database and the simulated user."""

    data_dir: str | None = option(
        None, "A folder with db/DOMAIN_db.csv and SPLIT.json, or a data.zip. By default, a built-in town."
    )
    train_split: str | None = option(
        None, "The dialogues to imitate, and to draw PPO's goals from. By default `train`, or else `val`."
    )
    held_out_share: float = option(0.15, "The share of train_split that is held out for evaluation.", above=0, high=0.5)
    test_split: str = option("test", "The report's goals. `none` takes the held-out ones, for tuning.")
    max_eval_samples: int | None = option(None, "The most goals to evaluate in each set.", low=1)
    user: str | None = option(None, "Your own simulated user, as file.py:Class.")
    tracker: str | None = option(None, "Your own state tracker, as file.py:Class.")
    patience: int = option(3, "How often in a row the built-in user repeats itself before it leaves.", low=0)
    acts_per_turn: int | None = option(
        None, "The most acts that the built-in user says at once. By default, one to four.", low=1
    )
    change_of_mind: float = option(
        0.0, "The chance, in each domain, that the built-in user first asks for something else.", low=0, high=1
    )
    mishear_rate: float = option(0.0, "The share of the user's acts that are lost or misheard.", low=0, high=1)
    waste_cost: float = option(
        WASTE_COST, "The cost of a wasted act, such as an unrequested fact. A turn costs 1.", low=0
    )

    IDLE_ERRORS: ClassVar[Rules] = [
        Rule(
            "the built-in user, which --user replaces",
            lambda c: not c.user,
            ("patience", "acts_per_turn", "change_of_mind"),
        )
    ]
    UNSUPPORTED: ClassVar[Reasons] = {  # of PPOConfig
        "a dialogue policy reads the state text alone, as it does in imitation and in service": (
            *("keep_history", "prompt_template", "system_prompt", "chat_template_kwargs"),
        ),
        "a dialogue policy may be built in memory": ("use_vllm",),
        "it does not work with an environment": ("keep_sampling_mask",),
    }

    def __post_init__(self) -> None:
        check_options(self)
        if self._train_split == self.test_split:
            raise UsageError(
                f'train_split and test_split are both "{self.test_split}". Test on other dialogues.',
                option="test_split",
            )
        refuse_idle(self)

    @property
    def _train_split(self) -> str:
        return self.train_split or default_train_split(self.data_dir)

    def load(self, max_turns: int, trained_domains: Mapping[str, Domain] | None = None) -> DialogueTask:
        """A policy that is already trained keeps its `trained_domains`. Otherwise the files give the ontology."""
        corpus = None if self.data_dir is None else Corpus.load(self.data_dir, self._train_split)
        if trained_domains is None:
            database = Database.load(self.data_dir, corpus.usages() if corpus else None)
        else:
            database = Database.load_for_policy(self.data_dir, trained_domains)
        built_in_user = partial(AgendaUser, self.patience, self.acts_per_turn, self.change_of_mind, database)
        user = _own(self.user, "user", ("start", "respond")) if self.user else built_in_user
        tracker = _own(self.tracker, "tracker", ("reset", "update")) if self.tracker else RuleTracker
        unusable: dict[str, Counter[str]] = {}
        dialogues = sorted(self._read(self._train_split, database, unusable, corpus), key=lambda each: each.name)
        if len(dialogues) < 2:
            raise UsageError(
                f'The split "{self._train_split}" has one dialogue, and some must be held out. Add more.',
                option="train_split",
            )
        Random(0).shuffle(dialogues)  # not the run's seed: all runs hold out the same ones
        count = max(round(self.held_out_share * len(dialogues)), 1)
        test = [] if self.test_split.lower() == _NO_SPLIT else self._read(self.test_split, database, unusable)
        if shared := sorted({each.name for each in dialogues} & {each.name for each in test}):
            raise UsageError(
                f"Dialogue {shared[0]} is in train_split and in test_split. Remove it from one.", option="test_split"
            )
        goals = [dialogue.goal for dialogue in dialogues]
        mishearing = Mishearing(self.mishear_rate, database, goals) if self.mishear_rate else None
        for name, spec in database.ontology.own.items():
            slots, details = ", ".join(spec.facts), ", ".join(spec.details) or "nothing"
            logger.info(
                "%s: entries are called by %s, and have %s. A booking takes %s.", name, spec.key, slots, details
            )
        if added := fruitless_searches(dialogues[count:], database):
            logger.info("No goal has a first choice that fails, so %d are added, played by the rules.", len(added))
        return DialogueTask(
            database,
            dialogues[count:] + added,
            dialogues[:count],
            dialogues[:count][: self.max_eval_samples],
            test[: self.max_eval_samples],
            lambda: DialogueEnvironment(database, user(), tracker(), max_turns, self.waste_cost, mishearing),
            DialogueManager(database, tracker()),
            unusable,
        )

    def _read(
        self, split: str, database: Database, unusable: dict[str, Counter[str]], corpus: Corpus | None = None
    ) -> list[Dialogue]:
        if self.data_dir is not None:
            corpus = corpus or Corpus.load(self.data_dir, split)
            dialogues, unusable[split] = corpus.read(database)
            if not dialogues:
                raise UsageError(f"No goal of {corpus.source} can be used: {name_unusable(unusable[split])}")
            if unusable[split]:
                logger.warning("Left out of %s: %s", corpus.source, name_unusable(unusable[split]))
            return dialogues
        if split not in SAMPLE_SIZES:
            raise UsageError(f'The built-in town has no split "{split}". Pass {" or ".join(SAMPLE_SIZES)}.')
        return sample_dialogues(split)


def _own(name: str, role: str, methods: Sequence[str]) -> Callable[[], Any]:
    """A factory for the class that `--user` or `--tracker` names."""
    path, _, attribute = name.rpartition(":")
    if not path.endswith(".py") or not Path(path).expanduser().is_file():
        raise UsageError(f"--{role} {name} names no Python file that exists. Write it as file.py:Class.", option=role)
    built = from_file(Path(path), attribute)
    if not all(hasattr(built, method) for method in methods):
        raise UsageError(f"--{role} {name} must be a class with the methods {' and '.join(methods)}.", option=role)
    return type(built)


@dataclass
class DialogueModel(ModelOptions):
    """The model, and the stages that it goes through."""

    model_name_or_path: str | None = option(
        None, "A causal model, such as an earlier run's. By default, a small new one."
    )
    hidden_size: int = option(64, f"The width of the new model, a multiple of {HEAD_SIZE}.", low=HEAD_SIZE)
    num_layers: int = option(2, "The depth of the new model.", low=1)
    skip_imitation: bool = option(False, "Start PPO from the model as it is.")
    eval_only: bool = option(False, "Train nothing: evaluate model_name_or_path.")

    IDLE_ERRORS: ClassVar[Rules] = [
        Rule("model_name_or_path", lambda c: c.model_name_or_path, ("eval_only", *_OF_A_LOADED_MODEL)),
        Rule(
            "a new model, which model_name_or_path replaces",
            lambda c: not c.model_name_or_path,
            ("hidden_size", "num_layers"),
        ),
        Rule(
            "imitation, which skip_imitation and eval_only turn off",
            lambda c: not (c.skip_imitation or (c.eval_only and c.model_name_or_path)),
            ("imitation_",),
        ),
    ]

    def __post_init__(self) -> None:
        check_options(self)
        super().__post_init__()
        if self.hidden_size % HEAD_SIZE:
            raise UsageError(
                f"hidden_size={self.hidden_size} cannot be split into heads. Use a multiple of {HEAD_SIZE}.",
                option="hidden_size",
            )

    @property
    def imitates(self) -> bool:
        return not (self.skip_imitation or self.eval_only)
