"""PPO's defaults, for the job that a recipe's flags describe."""

from trl_ext.options.defaults import Options
from trl_ext.ppo.defaults import TO_SUMMARIZE, Job, critic_defaults, masking_defaults, ppo_defaults
from trl_ext.rewards.named import is_content
from trl_ext.scripts.model_options import model_config, trains_adapter
from trl_ext.scripts.parsing import pays_rouge


def job_defaults(options: Options, of_documents: bool) -> Options:
    """What `PPOTrainer` would choose in Python."""
    kinds = {name.partition(":")[0] for name in options.get("reward_funcs", ())}
    by_sentence = all(map(is_content, kinds - {"support"}))
    summarizes = of_documents or pays_rouge(options)
    job = Job(model_config(options), trains_adapter(options), summarizes, by_sentence, "support" in kinds)
    return ppo_defaults(job, options)


def estimator_defaults(options: Options) -> Options:
    """Of a summarizer's defaults, how advantages are estimated."""
    return {"adv_estimator": TO_SUMMARIZE["adv_estimator"]} | masking_defaults(options) | critic_defaults(options)


def supervision_defaults(options: Options) -> Options:
    """Of a summarizer's defaults, its supervised stage, which a ROUGE reward has the references for."""
    return {"sft_steps": TO_SUMMARIZE["sft_steps"] if pays_rouge(options) else 0}
