"""How a recipe estimates advantages, and whether it also imitates the references, unless it is told."""

from trl_ext.models.files import find_file
from trl_ext.options.run import CONFIG_FILE
from trl_ext.scripts.parsing import Options, pays_rouge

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


def supervision_defaults(options: Options) -> Options:
    """A supervised loss stands in for a supervised start, where the reward asks for text like the references.

    Without either, samples at a low temperature seldom stray far enough to find the references' form. After a start,
    the loss brings back the loops that PPO is there to remove.
    """
    has_start = find_file(options["model_name_or_path"], CONFIG_FILE, options.get("model_revision"))
    return {"sft_coef": 0.1 if pays_rouge(options) and not has_start else 0.0}
