"""A recipe's rewards, tools and environments, from flags."""

import inspect
from dataclasses import dataclass
from functools import partial
from typing import Any

from trl_ext.errors import UsageError, about_option
from trl_ext.generation.pool import Factories
from trl_ext.options.fields import option
from trl_ext.ppo.inputs import blank_rows
from trl_ext.rewards.named import load_code
from trl_ext.scripts.data_options import PromptData, Splits
from trl_ext.scripts.model_options import RewardOptions

_EPISODES, _EVALUATED = 1024, 64  # rows of an epoch and of an evaluation, where there is no data


@dataclass
class AgentOptions(RewardOptions):
    """Rewards; and tools and environments, for episodes of several turns."""

    tools: list[str] = option([], "Functions that the model may call, as file.py:name or module.name.")
    environment: list[str] = option(
        [],
        "An environment's class, as file.py:Name or module.Name. Data and rewards are then optional. With several, "
        'each row gives the Name of its own in the column "environment".',
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self._by_name) < len(self.environment):
            raise UsageError(
                "--environment names two classes alike, so a row could choose only one. Rename the other.",
                option="environment",
            )

    @property
    def _has_other_rewards(self) -> bool:
        return bool(self.environment)

    @property
    def _by_name(self) -> dict[str, str]:
        return {each.replace(":", ".").rpartition(".")[2]: each for each in self.environment}

    def splits(self, data: PromptData, has_chat_template: bool) -> Splits:
        """As `data.load`, but an environment needs neither data nor prompts."""
        if self.environment and not (data.train_file or data.dataset_name):
            return Splits(
                blank_rows(data.max_train_samples or _EPISODES), blank_rows(data.max_eval_samples or _EVALUATED)
            )
        return data.load(has_chat_template, needs_prompts=not self.environment)

    @about_option("tools")
    def load_tools(self) -> list[Any]:
        """The trainer's `tools`."""
        return [_load(name, "--tools") for name in self.tools]

    def factory(self) -> Factories:
        """The trainer's `environment_factory`."""
        factories = {name: partial(_make, each) for name, each in self._by_name.items()}
        return factories if len(factories) > 1 else next(iter(factories.values()), None)


def _load(name: str, flag: str) -> Any:
    if name.endswith(".py") or (found := load_code(name)) is None:
        raise UsageError(f'{flag} has "{name}", which names no code. Write file.py:name, or package.module.name.')
    return found


@about_option("environment")
def _make(name: str) -> Any:
    """Loading a class builds it, and a function is yet to be called."""
    found = _load(name, "--environment")
    if not (inspect.isroutine(found) or isinstance(found, partial)):
        return found
    try:
        inspect.signature(found).bind()
    except TypeError as error:
        raise UsageError(f'--environment has "{name}", which needs arguments. Pass a tool in --tools.') from error
    return found()
