"""The trainers' own checks, made for the machine that will run the config and not for this one."""

import threading
import warnings
from dataclasses import fields
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from trl_ext.options.rules import not_supported, warn_of_idle
from trl_ext.options.run import RunOptions
from trl_ext.ppo.config import PPOConfig
from trl_ext.scripts.model_options import ModelOptions
from trl_ext.scripts.parsing import Options
from trl_ext.webui.form.defaults import STAND_INS
from trl_ext.webui.form.recipes import Recipe
from trl_ext.webui.form.relevance import foreign_options

# Checking these would read a file, or ask for this machine's GPUs.
CHECKED_AT_LAUNCH = ("deepspeed", "fsdp", "fsdp_config", "accelerator_config", "tf32", "ddp_backend")
_ONE_AT_A_TIME = threading.Lock()  # warnings are caught for the whole process


Errors = dict[str, str | None]
"""Each message, with the option that its error names as the cause."""


def errors_of(error: Exception) -> Errors:
    return {str(error): getattr(error, "option", None)}


class Findings(NamedTuple):
    config: Any
    """The trainer's config, with all that it derives; None if it was refused."""
    errors: Errors
    warnings: list[str]


def validate(recipe: Recipe, chosen: Options, num_processes: int) -> Findings:
    checked = {name: value for name, value in chosen.items() if name not in CHECKED_AT_LAUNCH}
    config, errors = None, _between_classes(recipe, chosen)
    if recipe.class_of(ModelOptions) and chosen.get("model_name_or_path"):
        checked["model_name_or_path"] = STAND_INS["causal"]
    with _ONE_AT_A_TIME, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for each in recipe.classes:
            try:
                if each is recipe.config_class:
                    config = build(_planned(each, num_processes), checked)
                else:
                    build(each, checked)
            except (ValueError, TypeError, ArithmeticError, ImportError, AttributeError) as error:
                errors |= errors_of(error)
        if config:  # as the trainer will, once it has chosen what is not set
            warn_of_idle(config)
    notices = [str(each.message) for each in caught if issubclass(each.category, UserWarning | FutureWarning)]
    return Findings(config, errors, list(dict.fromkeys(notices)))


def build(options_class: type, chosen: Options) -> Any:
    names = {spec.name for spec in fields(options_class)}
    return options_class(**{name: value for name, value in chosen.items() if name in names})


def _between_classes(recipe: Recipe, chosen: Options) -> Errors:
    """What a recipe finds only once it loads its models."""
    errors: Errors = {}
    if recipe.defaults.get("model_name_or_path") and not chosen.get("model_name_or_path"):
        errors["model_name_or_path is empty. Give a Hub id or a folder."] = "model_name_or_path"
    for name, reason in foreign_options(recipe).items():
        if name in chosen and chosen[name] != recipe.defaults.get(name, recipe.fields[name].default):
            errors |= errors_of(not_supported(name, reason))
    if "tools" in recipe.fields and not (chosen.get("tools") or chosen.get("environment")):
        for name in (*PPOConfig.OF_EPISODES, *PPOConfig.OF_TOOLS):
            if name in chosen and chosen[name] != recipe.fields[name].default:
                errors[f"{name} has no effect without tools or an environment. Name some, or unset it."] = name
    weights, field = chosen.get("reward_weights"), recipe.fields.get("reward_funcs")
    rewards = chosen.get("reward_funcs", field.default) if field else None
    if weights and rewards and len(weights) != len(rewards):
        message = f"reward_weights has {len(weights)} entries for {len(rewards)} reward_funcs. Give one each."
        errors[message] = "reward_weights"
    return errors


@lru_cache(maxsize=64)
def _planned(config_class: type[RunOptions], num_processes: int) -> type:
    """The config as it would be built on `num_processes` ranks. It touches no device."""

    def fit_to_any_hardware(config: RunOptions) -> None:
        config.use_cpu, config.bf16 = True, bool(config.bf16)

    members = {"world_size": num_processes, "device": torch.device("cpu"), "_fit_to_hardware": fit_to_any_hardware}
    return type(config_class.__name__, (config_class,), members)
