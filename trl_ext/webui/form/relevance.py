"""Which of a recipe's options can act, given the others. Its dataclasses declare that."""

from contextlib import suppress
from typing import Any

from trl_ext.errors import UsageError
from trl_ext.options.rules import Rule, rules_of, unsupported_options
from trl_ext.scripts.parsing import Options
from trl_ext.webui.form.recipes import Recipe

# Trainer passes over these in silence.
_OF_TRAINER = [
    Rule("push_to_hub", lambda c: c.push_to_hub, ("hub_strategy", "hub_always_push")),
    Rule("trackio in report_to", lambda c: "trackio" in c.report_to, ("trackio_",)),
    Rule('eval_strategy="steps"', lambda c: c.eval_strategy == "steps", ("eval_steps",)),
    Rule('save_strategy="steps"', lambda c: c.save_strategy == "steps", ("save_steps",)),
]
# Other names for options that the form has, and what Trainer accepts but no recipe reads.
_NEEDLESS = (
    *("beta", "gradient_checkpointing", "gradient_checkpointing_kwargs", "vllm_importance_sampling_cap"),
    *("do_train", "do_eval", "do_predict", "local_rank"),
)


def never_offered(recipe: Recipe) -> set[str]:
    """These show only when a loaded file sets one, so that the trainer's message can be mended."""
    return {*_NEEDLESS, *unsupported_options(recipe.config_class), *foreign_options(recipe)}


def foreign_options(recipe: Recipe) -> dict[str, str]:
    """Options of its config that serve another kind of recipe, with the reason. The run would refuse them late."""
    others = [each for each in recipe.classes if each is not recipe.config_class]
    of_episodes, of_tools = (getattr(recipe.config_class, name, ()) for name in ("OF_EPISODES", "OF_TOOLS"))
    declared = {name: reason for each in others for name, reason in unsupported_options(each).items()}
    if "tools" in recipe.fields:
        return declared
    declared |= dict.fromkeys(of_tools, "this recipe has no tools")
    return declared if recipe.is_dialogue else declared | dict.fromkeys(of_episodes, "this recipe has no episodes")


def hidden_options(recipe: Recipe, chosen: Options) -> dict[str, str]:
    """Each option that would have no effect, with what it waits for."""
    values = {name: chosen.get(name, field.default) for name, field in recipe.fields.items()}
    config: Any = object.__new__(recipe.config_class)  # unchecked, since the values may be half typed
    vars(config).update(values, use_kl_loss=values.get("use_kl_loss") or bool(values.get("beta")))
    declared = [rule for each in recipe.classes for rule in rules_of(each, "IDLE_ERRORS", "IDLE_WARNINGS")]
    idle: dict[str, str] = {}
    for rule in (rule for rule in (*declared, *_OF_TRAINER) if rule.hides):
        with suppress(UsageError):  # an unknown estimator
            idle = dict.fromkeys(rule.idle(config, recipe.fields), rule.needs) | idle
    return idle
