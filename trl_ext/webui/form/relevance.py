"""Which options can act, given the others. The trainers' own tables say most of it."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields
from typing import Any

from trl_ext.errors import UsageError
from trl_ext.options.rules import Rule
from trl_ext.ppo.idle_options import RULES
from trl_ext.rewards.named import is_rouge
from trl_ext.scripts.data_options import DataOptions
from trl_ext.scripts.dialogue_options import OF_THE_BUILT_IN_USER
from trl_ext.scripts.dialogue_start import CHANGE_THE_PROMPT
from trl_ext.scripts.judge_options import REMOTE_OPTIONS
from trl_ext.scripts.model_options import ModelOptions
from trl_ext.scripts.option_help import refused_options
from trl_ext.scripts.parsing import Options
from trl_ext.slateq import config as slateq
from trl_ext.slateq.replies.config import OF_EPISODES, RerankConfig
from trl_ext.webui.form.recipes import Recipe

_EVERY_RECIPE: list[Rule[Any]] = [
    Rule("use_peft", lambda c: c.use_peft, ("lora_", "use_dora", "use_rslora")),
    Rule("load_in_4bit", lambda c: c.load_in_4bit, ("bnb_4bit_", "use_bnb_nested_quant")),
    Rule("push_to_hub", lambda c: c.push_to_hub, ("hub_strategy", "hub_always_push")),
    Rule("trackio in report_to", lambda c: "trackio" in c.report_to, ("trackio_",)),
    Rule('eval_strategy="steps"', lambda c: c.eval_strategy == "steps", ("eval_steps",)),
    Rule('save_strategy="steps"', lambda c: c.save_strategy == "steps", ("save_steps",)),
]
_TEXT: list[Rule[Any]] = [
    Rule(
        "dataset_name", lambda c: c.dataset_name, ("dataset_config", "dataset_train_", "dataset_eval_", "dataset_test_")
    ),
    Rule(
        "a judge", lambda c: any(each.startswith(("judge:", "remote:")) for each in c.reward_funcs), ("judge_rubric",)
    ),
    Rule("a ROUGE reward", lambda c: any(map(is_rouge, c.reward_funcs)), ("junk_penalty", "allow_new_names")),
    Rule("a remote: reward", lambda c: any(name.startswith("remote:") for name in c.reward_funcs), REMOTE_OPTIONS),
]
_PPO: list[Rule[Any]] = [
    *RULES,
    Rule("an estimator with a critic", lambda c: c.estimator.needs_critic, ("critic_",)),
    Rule("a reference", lambda c: c.uses_reference, ("sync_ref_model", "ref_model_")),
    Rule("eval_temperature", lambda c: c.eval_temperature, ("eval_top_k", "eval_top_p")),
]
_DIALOGUE: list[Rule[Any]] = [
    Rule("model_name_or_path", lambda c: c.model_name_or_path, ("eval_only", *(f.name for f in fields(ModelOptions)))),
    Rule("a new model", lambda c: not c.model_name_or_path, ("hidden_size", "num_layers")),
    Rule("imitation", lambda c: not (c.skip_imitation or (c.eval_only and c.model_name_or_path)), ("imitation_",)),
    Rule("the built-in user", lambda c: not c.user, OF_THE_BUILT_IN_USER),
]
_SLATEQ: list[Rule[Any]] = [
    *slateq.RULES,
    Rule("dataset_name", lambda c: c.dataset_name, ("dataset_config",)),
    Rule(
        "logs",
        lambda c: c.train_file or c.dataset_name,
        (*slateq.LOG_OPTIONS, "eval_file", "items_file", "log_columns", "all_candidates"),
    ),
    Rule(
        "the simulator",
        lambda c: not (c.train_file or c.dataset_name),
        (*slateq.ONLINE_OPTIONS, *slateq.EVAL_ENV_OPTIONS, "num_candidates", "time_limit", "eval_wordings"),
    ),
    Rule("a text model", lambda c: c.model_name_or_path, (*slateq.TEXT_OPTIONS, "use_peft", "lora_", "eval_wordings")),
]
# Other names for options that the form has, and what Trainer accepts but no recipe reads.
_NEEDLESS = (
    *("beta", "gradient_checkpointing", "gradient_checkpointing_kwargs", "vllm_importance_sampling_cap"),
    *("do_train", "do_eval", "do_predict", "local_rank"),
)


def never_offered(recipe: Recipe) -> set[str]:
    """These show only when a loaded file sets one, so that the trainer's message can be mended."""
    return {*_NEEDLESS, *refused_options(recipe.config_class), *foreign_options(recipe)}


def foreign_options(recipe: Recipe) -> tuple[str, ...]:
    """Options of its config that serve another kind of recipe. The run would refuse them once its model is loaded."""
    if recipe.is_dialogue:
        return (*CHANGE_THE_PROMPT, "use_vllm", "keep_sampling_mask")
    if recipe.class_of(RerankConfig):
        return tuple(OF_EPISODES)
    return ("max_turns", "keep_history") if recipe.is_ppo else ()


def idle_options(recipe: Recipe, values: Options) -> dict[str, str]:
    """Each option that would have no effect, with what it waits for."""
    config: Any = object.__new__(recipe.config_class)  # unchecked, since the values may be half typed
    vars(config).update(values, use_kl_loss=values.get("use_kl_loss") or bool(values.get("beta")))
    idle: dict[str, str] = {}
    for rule in _rules(recipe):
        with suppress(UsageError, AttributeError):  # an unknown estimator, or a recipe that has no such switch
            idle = dict.fromkeys(rule.idle(config, recipe.fields.keys() - {rule.needs}), rule.needs) | idle
    return idle


def _rules(recipe: Recipe) -> Iterable[Rule[Any]]:
    if recipe.is_slateq:
        yield from _SLATEQ
    if recipe.is_dialogue:
        yield from _DIALOGUE
    if recipe.class_of(DataOptions):
        yield from _TEXT
    if recipe.is_ppo:
        yield from _PPO
    yield from _EVERY_RECIPE
