"""PPO's defaults, for the job that a recipe's flags describe."""

from trl_ext.options.defaults import Options
from trl_ext.ppo.defaults import TO_SUMMARIZE, Job, imitation_defaults, masking_defaults, ppo_defaults
from trl_ext.runs.output_folder import comes_from_a_run
from trl_ext.scripts.model_options import is_encoder_decoder, trains_adapter
from trl_ext.scripts.parsing import pays_rouge


def job_defaults(options: Options, of_documents: bool) -> Options:
    """What `PPOTrainer` would choose in Python."""
    if not (of_documents or pays_rouge(options)):
        return ppo_defaults(Job(), options)
    job = Job(True, is_encoder_decoder(options), trains_adapter(options), _needs_imitation(options))
    return ppo_defaults(job, options)


def estimator_defaults(options: Options) -> Options:
    """Of a summarizer's defaults, how advantages are estimated."""
    return {"adv_estimator": TO_SUMMARIZE["adv_estimator"]} | masking_defaults(options)


def supervision_defaults(options: Options) -> Options:
    """Of a summarizer's defaults, whether it also imitates the references."""
    return imitation_defaults(_needs_imitation(options))


def _needs_imitation(options: Options) -> bool:
    return pays_rouge(options) and not comes_from_a_run(options["model_name_or_path"], options.get("model_revision"))
