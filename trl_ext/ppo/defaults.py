"""What PPO chooses for the options that are not set. docs/recipes.md gives the reasons."""

from typing import NamedTuple

from trl_ext.options.defaults import Options

ON_PROMPTS: Options = {
    "max_steps": 160,
    "steps_per_generation": 4,
    "logging_steps": 4,
    "per_device_eval_batch_size": 32,
    "max_completion_length": 64,
}
TO_SUMMARIZE: Options = ON_PROMPTS | {
    "adv_estimator": "sentence_rloo",
    "num_generations": 4,
    "max_completion_length": None,  # from the references
    "temperature": 0.5,  # at 1, samples seldom loop where greedy outputs do, and the reward never sees it
    "top_k": 50,
    "missing_eos_penalty": 0.3,
}


class Job(NamedTuple):
    """What the defaults follow. A recipe reads it off its flags, and a trainer off its arguments."""

    summarizes: bool = False
    """The rows are documents, or a reward is ROUGE."""
    is_encoder_decoder: bool = False
    trains_adapter: bool = False
    needs_imitation: bool = False
    """The reward asks for text like the references, and the model has had no supervised start."""


def ppo_defaults(job: Job, given: Options) -> Options:
    has_kl_loss = given.get("use_kl_loss") or given.get("beta")
    uses_kl = given.get("use_kl_in_reward", not has_kl_loss)
    accumulated = given.get("gradient_accumulation_steps") or 1
    fitted = {"use_kl_in_reward": uses_kl} | ({"steps_per_generation": accumulated} if 4 % accumulated else {})
    if not job.summarizes:
        return ON_PROMPTS | fitted | {"learning_rate": 3e-5} | ({"kl_coef": 0.03} if uses_kl else {})
    defaults = TO_SUMMARIZE | fitted | masking_defaults(TO_SUMMARIZE | given) | imitation_defaults(job.needs_imitation)
    if job.is_encoder_decoder:
        return defaults | {"freeze_encoder": True, "learning_rate": 3e-4}
    return defaults | {"learning_rate": 1e-4 if job.trains_adapter else 1e-5}


def masking_defaults(options: Options) -> Options:
    return {"keep_sampling_mask": bool(options.get("top_k")) and not options.get("use_vllm")}


def imitation_defaults(is_needed: bool) -> Options:
    """A supervised loss stands in for a supervised start. After one, it brings back the loops that PPO removes."""
    return {"sft_coef": 0.1 if is_needed else 0.0}
