"""What a config comes to, in words: its batch arithmetic, and which models it loads."""

from typing import Any

from trl_ext.webui.form.plan import Plan


def batch_arithmetic(plan: Plan) -> list[tuple[str, str]]:
    """Each line's subject and sum. Where the trainer refuses the sizes, there are none."""
    if (config := plan.config) is None:
        return []
    unit, group_unit = ("dialogue", "goal") if plan.recipe.is_dialogue else ("completion", "prompt")
    if not plan.recipe.is_ppo:
        unit = "slate" if plan.recipe.is_slateq else "row"
    size, ranks = config.per_device_train_batch_size, config.world_size
    micro_batch, accumulation = f"{size:,} × {_count(ranks, 'process')}", config.gradient_accumulation_steps
    step = size * ranks * accumulation
    lines = [("Step", f"{micro_batch} × {_count(accumulation, 'micro-batch')} = {_count(step, unit)}")]
    if not plan.recipe.is_ppo:
        return [*lines, ("Run", _length(config, f" × {step:,} = {_count(config.max_steps * step, unit)}"))]
    rollout, group, passes = config.generation_batch_size, config.num_generations, config.num_iterations
    steps = rollout * passes / step
    length = _length(config, f" ÷ {steps:g} = {_count(config.max_steps / steps, 'rollout')}")
    return [
        ("Rollout", f"{micro_batch} × {_count(config.steps_per_generation, 'micro-batch')} = {_count(rollout, unit)}"),
        ("Groups", f"{rollout:,} ÷ {group:,} per {group_unit} = {_count(rollout // group, group_unit)} per rollout"),
        *lines,
        ("Updates", f"{rollout:,} × {_count(passes, 'pass')} ÷ {step:,} = {_count(steps, 'step')} per rollout"),
        ("Run", "as long as the number of rows calls for" if plan.length_follows_data else length),
    ]


def panel_notes(plan: Plan) -> dict[str, str]:
    if (config := plan.config) is None or not plan.recipe.is_ppo:
        return {}
    places = [place for place, is_on in (("reward", config.use_kl_in_reward), ("loss", config.use_kl_loss)) if is_on]
    reference = "Off: no reference is loaded. Either switch turns it on."
    if places:
        reference = f"On: the policy is held near its start by KL in the {' and in the '.join(places)}."
    critic = "A value head on the policy. Name a model for a separate critic."
    if not config.estimator.needs_critic:
        critic = f"{config.adv_estimator} has no critic. For one, choose gae under Algorithm."
    elif config.critic_model_name_or_path:
        critic = "A separate model. Clear its name for a value head on the policy."
    return {"Reference": reference, "Critic": critic}


def _length(config: Any, total: str) -> str:
    return (
        _count(config.max_steps, "step") + total if config.max_steps > 0 else _count(config.num_train_epochs, "epoch")
    )


def _count(number: float, noun: str) -> str:
    plural = "" if number == 1 else "es" if noun.endswith(("s", "batch")) else "s"
    return f"{int(number) if number % 1 == 0 else round(number, 2):,} {noun}{plural}"
