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
    "adv_estimator": "gae",
    "num_generations": 4,
    "sft_steps": None,  # these three follow the data
    "max_steps": -1,
    "max_completion_length": None,
    "temperature": 0.7,
    "top_k": 50,
    "sft_coef": 0.0,  # listed, so that a resumed run keeps its own
    "missing_eos_penalty": 0.05,
}
_OF_KL_IN_REWARD = ("kl_coef", "kl_penalty", "kl_ctrl", "target_kl", "kl_horizon", "sync_ref_model")
OF_TOTALS = ("grpo", "rloo", "reinforce_plus_plus_baseline")  # one advantage for a whole completion
UNDISCOUNTED = (*OF_TOTALS, "remax")
_OF_UNIT_SIZE = ("gae", "grpo", "reinforce_plus_plus", "reinforce_plus_plus_baseline")  # they scale their advantages
_T5_FAMILY = ("t5", "mt5", "umt5", "longt5")  # their weights are far larger than other models', and so are their rates
_FEWEST_ROLLOUTS, _MOST_ROLLOUTS = 20, 500
_SMALL_WIDTH = 768


class Job(NamedTuple):
    """What the defaults follow. A recipe reads it off its flags, and a trainer off its arguments."""

    model: PreTrainedConfig
    trains_adapter: bool = False
    summarizes: bool = False
    """The rows are documents, or a reward is ROUGE."""
    pays_each_sentence: bool = False
    """Every reward is ROUGE, coverage or support. A reward for the whole text must not be discounted."""
    pays_support: bool = False


def ppo_defaults(job: Job, given: Options) -> Options:
    has_kl_loss = given.get("use_kl_loss") or given.get("beta")
    wants_kl = not job.summarizes or any(name in given for name in _OF_KL_IN_REWARD)
    uses_kl = given.get("use_kl_in_reward", wants_kl and not has_kl_loss)
    defaults = (_to_summarize(job, given) if job.summarizes else ON_PROMPTS) | critic_defaults(given)
    accumulated = given.get("gradient_accumulation_steps") or 1
    if defaults["steps_per_generation"] % accumulated:
        defaults["steps_per_generation"] = accumulated
    rollout = given.get("generation_batch_size") or given.get("steps_per_generation", 4)
    if "lam" in defaults and not (rollout % 4 or defaults["steps_per_generation"] % 4):  # whole groups fit
        defaults["num_generations"] = 4
    if uses_kl and not job.summarizes:
        defaults["kl_coef"] = 0.03
    if job.summarizes and job.pays_support and not uses_kl:
        defaults |= _anchor_defaults(defaults | given)
    return defaults | {"use_kl_in_reward": uses_kl, "learning_rate": _ppo_rate(job)}


def _anchor_defaults(options: Options) -> Options:
    """A checker is pleased by scraps of the document in any order. KL keeps the grammar that the start had."""
    if options.get("beta") or not options.get("use_kl_loss", True):
        return {}
    estimator = options["adv_estimator"]
    is_plain_grpo = estimator == "grpo" and options.get("scale_rewards") in ("none", False)
    is_scaled = estimator in _OF_UNIT_SIZE and not is_plain_grpo
    return {"use_kl_loss": True, "kl_loss_coef": 0.25 if is_scaled else 0.04}


def _to_summarize(job: Job, given: Options) -> Options:
    defaults = TO_SUMMARIZE | masking_defaults(TO_SUMMARIZE | given)
    if not (given.get("per_device_train_batch_size") or given.get("generation_batch_size")):
        defaults |= {"per_device_train_batch_size": 16, "steps_per_generation": 2}
    if job.pays_each_sentence and given.get("sentence_credit", True):
        defaults["word_credit"] = 0.15
        if (TO_SUMMARIZE | given)["adv_estimator"] not in UNDISCOUNTED:
            defaults["sentence_gamma"] = 0.5
    if job.model.is_encoder_decoder:  # a causal model would be kept from repeating its prompt too
        no_loops = {"no_repeat_ngram_size": 3}
        defaults |= {"freeze_encoder": True, "generation_kwargs": no_loops, "eval_generation_kwargs": no_loops}
    return defaults


def critic_defaults(given: Options) -> Options:
    if given.get("adv_estimator", "gae") != "gae" or given.get("critic_model_name_or_path"):
        return {}
    # A lower lam relies on a head that knows little, and at a higher rate one step moves it more than rewards vary.
    return {"critic_uses_group": True, "lam": 1.0, "critic_learning_rate": 3e-5}


def _ppo_rate(job: Job) -> float:
    if job.summarizes and job.model.model_type in _T5_FAMILY:
        return _for_width(7e-4, job.model)
    return _for_width(3e-4 if job.trains_adapter else 3e-5, job.model)


def supervised_rate(model: PreTrainedConfig, trains_adapter: bool) -> float:
    return _for_width(1e-3 if model.model_type in _T5_FAMILY else 5e-4 if trains_adapter else 1e-4, model)


def _for_width(rate: float, model: PreTrainedConfig) -> float:
    """One step of Adam changes a layer's output in proportion to its width."""
    width = getattr(model.get_text_config(decoder=True), "hidden_size", None) or _SMALL_WIDTH
    return float(f"{rate * min(_SMALL_WIDTH / width, 1):.2g}")


def masking_defaults(options: Options) -> Options:
    return {"keep_sampling_mask": bool(options.get("top_k")) and not options.get("use_vllm")}


def steps_for(rows: int, prompts_per_rollout: int, steps_per_rollout: float) -> int:
    """A summarizer's PPO writes about as many completions as there are rows."""
    rollouts = min(max(rows // 4 // prompts_per_rollout, _FEWEST_ROLLOUTS), _MOST_ROLLOUTS)
    return math.ceil(rollouts * steps_per_rollout)
