"""The environments and tools of a run, and which of them each row of a batch gets."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from datasets import Dataset, IterableDataset

from trl_ext.data.files import ROW_COLUMN
from trl_ext.data.messages import as_tool_list, cleaned, is_message
from trl_ext.data.prompts import PromptEncoder
from trl_ext.errors import UsageError
from trl_ext.generation.awaiting import awaited
from trl_ext.generation.environment import THE_END, Step, checked
from trl_ext.generation.texts import Written
from trl_ext.generation.tools import Tool, ToolLimits, ToolUse, methods_of, schemas_of

Factories = Callable[[], Any] | Mapping[str, Callable[[], Any]] | None
Row = Mapping[str, Any]


class Environments:
    """Ours answer each turn in `step`, and TRL's have methods that the model calls. With neither, nor tools, an episode
    is one turn. Instances are made as batches need them, and used again."""

    def __init__(self, factory: Factories = None, tools: Sequence[Tool] = (), limits: ToolLimits | None = None) -> None:
        self._is_routed, self._tools, self._limits = isinstance(factory, Mapping), tools, limits or ToolLimits()
        self._factories: dict[str | None, Any] = {} if factory is None else {None: factory}
        if isinstance(factory, Mapping):
            self._factories = {name: factory[name] for name in factory}
        self._made = {name: [_made_by(each)] for name, each in self._factories.items()}
        self._schemas: dict[str | None, dict[str, Any]] = {} if self._made or not tools else {None: schemas_of(tools)}
        """Of each environment that the model calls."""
        for name, (first,) in self._made.items():
            if not _answers_turns(first):
                self._schemas[name] = schemas_of([*tools, *methods_of(first)])
            elif tools:
                raise UsageError("tools are an environment of their own. Call them from your environment's step.")
        self.exist, self.have_tools = bool(self._made or tools), bool(self._schemas)
        self.have_steps = bool(self._made.keys() - self._schemas.keys())
        self.classes = list(dict.fromkeys(type(self._made[name][0]) for name in self._made if name in self._schemas))
        """Those of TRL's kind."""
        self.in_use: list[Any] = []
        """Each row's instance in the latest batch."""
        self.uses: dict[int, ToolUse] = {}

    def _name_for(self, row: Row) -> str | None:
        name = row.get("environment") if self._is_routed else None
        if self._is_routed and name not in self._factories:
            known = ", ".join(map(str, self._factories))
            raise UsageError(f'A row has {name!r} as its "environment". Fill that column with one of: {known}.')
        return name

    def tools_for(self, row: Row) -> list[dict[str, Any]]:
        """The schemas that a row's `tools` cell chooses; without one, all."""
        known, cell = self._schemas.get(self._name_for(row), {}), row.get("tools")
        if cell is None or cell == "":
            return list(known.values())
        chosen = [known.get(each, each) if isinstance(each, str) else each for each in as_tool_list(cell)]
        for name in (each if isinstance(each, str) else each["function"]["name"] for each in chosen):
            if name not in known:
                raise UsageError(f'A row has "{name}" among its "tools". Pass it, or choose from: {", ".join(known)}.')
        return chosen

    def require_chat(self, is_chat: bool, problem: str) -> None:
        if self.have_tools and not is_chat:
            why = "".join(f"{kind.__name__} has no step method, so its methods are tools. " for kind in self.classes)
            raise UsageError(f"{why}Tools are called in a chat, and {problem}.")

    def as_rows(self, dataset: Dataset | IterableDataset, name: str) -> Dataset | IterableDataset:
        """Data for episodes, which needs no prompts."""
        columns: Collection[str] = dataset.column_names or next(iter(dataset), {})
        taken = {"turns": True, "seed": self.have_steps, "tool_replies": self.have_tools, "environments": self.classes}
        if clashes := [column for column in columns if taken.get(column)]:
            raise UsageError(f'{name} has a column "{clashes[0]}", a name that episodes need themselves. Rename it.')
        if self._is_routed and isinstance(dataset, Dataset):
            for choice in set(dataset["environment"]) if "environment" in columns else [None]:
                self._name_for({"environment": choice})
        if "prompt" in columns:
            is_chat = not isinstance(next(iter(dataset), {"prompt": None})["prompt"], str)
            self.require_chat(is_chat, f'{name} has text. Give each prompt as [{{"role": "user", "content": ...}}]')
            return dataset
        if not self._made:
            raise UsageError(f'{name} has no column "prompt". Add one, of chats.')
        blank = [{"role": "user", "content": ""}] if self.have_tools else ""
        if isinstance(dataset, Dataset):
            return dataset.add_column("prompt", [blank] * len(dataset))
        return dataset.map(lambda _: {"prompt": blank})

    def reset(self, rows: Sequence[Row], seeds: Sequence[int], encoder: PromptEncoder) -> list[str]:
        """Each row's first observation."""
        names, observations = [self._name_for(row) for row in rows], []
        for name, made in self._made.items():
            made += [self._factories[name]() for _ in range(names.count(name) - len(made))]
        free = {name: iter(made) for name, made in self._made.items()}
        self.in_use, self.uses = [next(free[name]) if free else None for name in names], {}
        hidden = (ROW_COLUMN, "environment") if self._is_routed else (ROW_COLUMN,)
        for index, (row, name, environment) in enumerate(zip(rows, names, self.in_use, strict=True)):
            columns = {column: row[column] for column in row if column not in hidden}
            if name in self._schemas:
                tools = [*self._tools, *methods_of(environment)]
                by_name = dict(zip(self._schemas[name], tools, strict=True))
                chosen = [schema["function"]["name"] for schema in self.tools_for(row)]
                self.uses[index] = ToolUse({each: by_name[each] for each in chosen}, self._limits, encoder)
            else:
                columns["seed"] = seeds[index]
            observations.append(environment.reset(**columns) if free else None)
        return [_as_text(observation) for observation in awaited(observations)]

    def step(self, turns: Mapping[int, Written], lengths: Mapping[int, int]) -> list[Step]:
        """From what the policy wrote, and the tokens of each episode so far, by row."""
        if not self.exist:
            return [THE_END] * len(turns)
        steps = [
            self.uses[row].step(turn, lengths[row]) if row in self.uses else self.in_use[row].step(turn.answer)
            for row, turn in turns.items()
        ]
        return [checked(step, turn.answer) for step, turn in zip(awaited(steps), turns.values(), strict=True)]


def _made_by(factory: Any) -> Any:
    if not callable(factory):
        raise UsageError(
            f"environment_factory is a {type(factory).__name__}. Pass its class, or a function that makes one."
        )
    environment = factory()
    if not hasattr(environment, "reset"):
        raise UsageError(f"{type(environment).__name__} has no reset method. Give it one, to start each episode.")
    return environment


def _answers_turns(environment: Any) -> bool:
    """One of TRL's may have a tool that is called `step`. That has a tool's docstring, and returns some other type."""
    if not hasattr(environment, "step"):
        return False
    if "seed" in inspect.signature(environment.reset).parameters and not hasattr(environment, "get_reward"):
        return True
    returns = str(getattr(environment.step, "__annotations__", {}).get("return", "Step"))
    return "Step" in returns or "Args:" not in (inspect.getdoc(environment.step) or "")


def _as_text(observation: Any) -> str:
    message = {"role": "user", "content": "" if observation is None else observation}
    if not is_message(message):
        raise UsageError(f"The environment's reset returned {observation!r:.60}. Return text, or None.")
    return str(cleaned([message])[0]["content"])
