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
    "temperature": 0.7,
    "top_k": 50,
    "missing_eos_penalty": 0.05,
}
_OF_KL_IN_REWARD = ("kl_coef", "kl_penalty", "kl_ctrl", "target_kl", "kl_horizon", "sync_ref_model")
OF_TOTALS = ("grpo", "rloo", "reinforce_plus_plus_baseline")  # one advantage for a whole completion
UNDISCOUNTED = (*OF_TOTALS, "remax")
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
    wants_kl = not job.summarizes or any(name in given for name in _OF_KL_IN_REWARD)
    uses_kl = given.get("use_kl_in_reward", wants_kl and not has_kl_loss)
    defaults = (_to_summarize(job, given) if job.summarizes else ON_PROMPTS) | critic_defaults(job, given)
    accumulated = given.get("gradient_accumulation_steps") or 1
    if defaults["steps_per_generation"] % accumulated:
        defaults["steps_per_generation"] = accumulated
    if uses_kl and not job.summarizes:
        defaults["kl_coef"] = 0.03
    return defaults | {"use_kl_in_reward": uses_kl, "learning_rate": _ppo_rate(job)}


def _to_summarize(job: Job, given: Options) -> Options:
    defaults = TO_SUMMARIZE | masking_defaults(TO_SUMMARIZE | given)
    if not (given.get("per_device_train_batch_size") or given.get("generation_batch_size")):
        defaults |= {"per_device_train_batch_size": 16, "steps_per_generation": 2}
    if given.get("sentence_credit", True):
        defaults["word_credit"] = 0.5
        if (TO_SUMMARIZE | given)["adv_estimator"] not in UNDISCOUNTED:
            defaults["sentence_gamma"] = 0.5
    if job.model.is_encoder_decoder:  # a causal model would be kept from repeating its prompt too
        no_loops = {"no_repeat_ngram_size": 3}
        defaults |= {"freeze_encoder": True, "generation_kwargs": no_loops, "eval_generation_kwargs": no_loops}
    return defaults


def critic_defaults(job: Job, given: Options) -> Options:
    estimator = given.get("adv_estimator", TO_SUMMARIZE["adv_estimator"] if job.summarizes else "gae")
    if estimator != "gae" or given.get("critic_model_name_or_path"):
        return {}
    return {"lam": 1.0, "critic_learning_rate": 3e-5}


def _ppo_rate(job: Job) -> float:
    if job.trains_adapter:
        return 3e-4
    if job.summarizes:
        return 5e-4 if job.model.model_type in _T5_FAMILY else 1e-5
    return 3e-5


def supervised_rate(model: PreTrainedConfig, trains_adapter: bool) -> float:
    return 1e-3 if model.model_type in _T5_FAMILY else 5e-4 if trains_adapter else 5e-5


def masking_defaults(options: Options) -> Options:
    return {"keep_sampling_mask": bool(options.get("top_k")) and not options.get("use_vllm")}


def steps_for(rows: int, prompts_per_rollout: int, steps_per_rollout: float) -> int:
    """Of a summarizer's PPO."""
    rollouts = min(max(rows // 4 // prompts_per_rollout, _FEWEST_ROLLOUTS), _MOST_ROLLOUTS)
    return math.ceil(rollouts * steps_per_rollout)
