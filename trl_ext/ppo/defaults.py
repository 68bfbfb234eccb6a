"""What PPO chooses for the options that are not set. docs/recipes.md gives the reasons."""

import math
from typing import NamedTuple

from transformers import PreTrainedConfig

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
    "sft_steps": None,  # these three follow the data
    "max_steps": -1,
    "max_completion_length": None,
    "temperature": 0.8,
    "top_k": 50,
    "missing_eos_penalty": 0.05,
}
_T5_FAMILY = ("t5", "mt5", "umt5", "longt5")  # their weights are far larger than other models', and so are their rates
_FEWEST_ROLLOUTS, _MOST_ROLLOUTS = 10, 500


class Job(NamedTuple):
    """What the defaults follow. A recipe reads it off its flags, and a trainer off its arguments."""

    model: PreTrainedConfig
    trains_adapter: bool = False
    summarizes: bool = False
    """The rows are documents, or a reward is ROUGE."""


def ppo_defaults(job: Job, given: Options) -> Options:
    has_kl_loss = given.get("use_kl_loss") or given.get("beta")
    uses_kl = given.get("use_kl_in_reward", not has_kl_loss)
    accumulated = given.get("gradient_accumulation_steps") or 1
    fitted = {"use_kl_in_reward": uses_kl} | ({"steps_per_generation": accumulated} if 4 % accumulated else {})
    fitted["learning_rate"] = _ppo_rate(job)
    if not job.summarizes:
        return ON_PROMPTS | fitted | ({"kl_coef": 0.03} if uses_kl else {})
    defaults = TO_SUMMARIZE | fitted | masking_defaults(TO_SUMMARIZE | given)
    return defaults | ({"freeze_encoder": True} if job.model.is_encoder_decoder else {})


def _ppo_rate(job: Job) -> float:
    if job.trains_adapter:
        return 3e-4
    if job.summarizes:
        return 1e-3 if job.model.model_type in _T5_FAMILY else 1e-5
    return 3e-5


def supervised_rate(model: PreTrainedConfig, trains_adapter: bool) -> float:
    return 1e-3 if model.model_type in _T5_FAMILY else 5e-4 if trains_adapter else 5e-5


def masking_defaults(options: Options) -> Options:
    return {"keep_sampling_mask": bool(options.get("top_k")) and not options.get("use_vllm")}


def steps_for(rows: int, prompts_per_rollout: int, steps_per_rollout: float) -> int:
    """Of a summarizer's PPO."""
    rollouts = min(max(rows // 2 // prompts_per_rollout, _FEWEST_ROLLOUTS), _MOST_ROLLOUTS)
    return math.ceil(rollouts * steps_per_rollout)
