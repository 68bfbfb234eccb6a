"""How a recipe estimates advantages, unless it is told."""

from trl_ext.scripts.parsing import Options

_OF_A_CRITIC = (
    *("critic_model_name_or_path", "critic_learning_rate", "critic_warmup", "critic_lam"),
    *("lam", "vf_coef", "cliprange_value"),
)


def estimator_defaults(options: Options) -> Options:
    """A group's baseline, unless the options ask for a critic or leave no group.

    Prompts differ far more in their rewards than one prompt's samples do, and a new critic knows none of that.
    """
    has_critic = any(options.get(name) is not None for name in _OF_A_CRITIC)
    return {
        "adv_estimator": "gae" if has_critic or options.get("num_generations") == 1 else "sentence_rloo",
        "keep_sampling_mask": bool(options.get("top_k")) and not options.get("use_vllm"),
    }
