"""What an evaluation measures, as plain values that a checkpoint stores and another process can compare."""

import hashlib
import inspect
import json
import re
import sysconfig
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType
from typing import Any

from trl_ext.evaluation.examiner import Examiner
from trl_ext.options.secrets import without_secrets
from trl_ext.options.text import evaluation_limits
from trl_ext.rewards.scoring_models import ScoringModel
from trl_ext.rewards.steps import Steps

Setup = dict[str, Any]
"""Its keys name what may change, as messages do."""

REWARDS, ENVIRONMENT, METRICS = "the rewards", "the environment", "the Examiner's added metrics"
_OF_REWARDS = (
    *("reward_weights", "reward_on_error", "overlong_buffer_length", "overlong_penalty_factor"),
    *("step_unit", "step_separator"),
)
_OF_OUTPUTS = (
    *("prompt_template", "system_prompt", "chat_template_kwargs", "max_prompt_length", "truncation"),
    *("eval_temperature", "eval_top_k", "eval_top_p", "eval_num_beams", "max_turns", "keep_history"),
)
_OF_THE_MACHINE = ("batch_size", "device")
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def setup_of(options: Mapping[str, Any]) -> Setup:
    """The part that stored options decide."""
    setup = {name: options[name] for name in (*_OF_OUTPUTS, *_OF_REWARDS) if name in options}
    setup["eval_max_completion_length"], setup["eval_generation_kwargs"] = evaluation_limits(options)
    if options.get("eval_temperature"):
        setup["seed"] = options["seed"]
    return dict(json.loads(json.dumps(setup, default=str)))


def differences(then: Setup, now: Setup) -> list[str]:
    """What only one of them records is not known to differ."""
    return [name for name in now if name in then and then[name] != now[name]]


def affects(change: str, metric: str) -> bool:
    is_reward = metric == "reward" or metric.startswith("rewards/")
    if change == METRICS:
        return not is_reward and metric not in Examiner("references").metric_names
    return is_reward or change not in (REWARDS, *_OF_REWARDS)


def digest(scorer: object) -> str:
    """Of its code and settings. Its file, its comments and what it has cached or counted do not matter."""
    return _hashed(_described(scorer, {}))


def _hashed(plain: object) -> str:
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:8]


def _described(value: Any, seen: dict[int, tuple[object, str]]) -> str:
    """`seen` ends cycles, and holds on to each object so that its id stays its own."""
    if value is None or isinstance(value, str | bytes | Number | Enum | PurePath | re.Pattern):
        return str(without_secrets(str(value)))
    if id(value) not in seen:
        seen[id(value)] = value, ""
        if isinstance(value, Mapping):
            items = without_secrets(dict(value)).items()
            parts = [(key, item) for key, item in items if key not in _OF_THE_MACHINE]
        else:
            parts = list(value) if isinstance(value, list | tuple | set | frozenset) else _parts(value)
        texts = [_described(part, seen) for part in parts]
        seen[id(value)] = value, _hashed(sorted(texts) if isinstance(value, Mapping | set | frozenset) else texts)
    return seen[id(value)][1]


def _parts(value: Any) -> list[Any]:
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType):
        code = _code(value.__code__, value) if _is_users(value) else []
        parameters = inspect.signature(value).parameters.values()
        defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
        return [value.__name__, defaults, _enclosed(value), *code]
    if isinstance(value, type):
        members = [member for base in value.__mro__ for member in vars(base).values()]
        return [value.__name__, *(each for each in members if isinstance(each, FunctionType) and _is_users(each))]
    if isinstance(value, ScoringModel):
        return [value.model, value.max_length, getattr(value, "label_index", None)]
    if hasattr(value, "name_or_path"):  # a model or a tokenizer
        return [value.name_or_path]
    attributes = getattr(value, "__dict__", {})
    if "__wrapped__" in attributes:
        return [attributes["__wrapped__"]]
    constructor = type(value).__init__
    given = inspect.signature(constructor).parameters if isinstance(constructor, FunctionType) else {}
    named = {name.lstrip("_"): item for name, item in attributes.items()}
    settings = {name: item for name, item in named.items() if name in given or isinstance(item, ScoringModel | Steps)}
    return [type(value), settings]


def _enclosed(function: FunctionType) -> dict[str, Any]:
    """The settings in its closure. A list, dict or set there is mostly a log or a cache."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            found[name] = cell.cell_contents
    return {name: item for name, item in found.items() if not isinstance(item, list | dict | set | type)}


def _is_users(function: FunctionType) -> bool:
    """An upgrade of a library is no change of rewards."""
    return not (function.__code__.co_filename.startswith(_LIBRARIES) or str(function.__module__).startswith("trl_ext."))


def _code(code: CodeType, function: FunctionType) -> list[Any]:
    """Bytecode, since a lambda or a notebook's function has no source of its own; and the helpers that it calls."""
    parts: list[Any] = [code.co_code, code.co_names]
    for each in code.co_consts:
        parts += _code(each, function) if isinstance(each, CodeType) else [None if each == function.__doc__ else each]
    helpers = (function.__globals__.get(name) for name in code.co_names)
    return [*parts, *(each for each in helpers if isinstance(each, FunctionType) and _is_users(each))]
