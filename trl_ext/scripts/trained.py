"""Using a model as it was trained: the prompt, the limits and the decoding that its folder records."""

import logging
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

from transformers.utils import cached_file

from trl_ext.errors import UsageError
from trl_ext.generation.decoding import STOPS
from trl_ext.ppo import PPOConfig
from trl_ext.scripts.model_options import ModelOptions, RewardOptions
from trl_ext.scripts.parsing import Options
from trl_ext.scripts.text_run import summary_template
from trl_ext.sft.trainer import WarmStartConfig
from trl_ext.training.options import CONFIG_FILE, read_options
from trl_ext.training.report_file import REPORT_FILE, read_report

logger = logging.getLogger(__name__)

_OF_PROMPTS = ("prompt_template", "system_prompt", "chat_template_kwargs", "max_prompt_length", "truncation")
_OF_DECODING = (
    *("max_completion_length", "eval_max_completion_length", "eval_generation_kwargs"),
    *("eval_temperature", "eval_top_k", "eval_top_p", "eval_num_beams"),
)
_OF_LOADING = (
    *("model_name_or_path", "model_revision", "dtype", "attn_implementation", "trust_remote_code", "model_init_kwargs"),
    *("per_device_eval_batch_size", "bf16", "use_cpu", "seed"),
)
TRAINING_ONLY = frozenset(
    spec.name for each in (ModelOptions, RewardOptions, PPOConfig, WarmStartConfig) for spec in fields(each)
) - {*_OF_PROMPTS, *_OF_DECODING, *_OF_LOADING}


def as_trained(options: Options) -> Options:
    """Defaults for the model that `options` name: those of its run, or else the ones that a run would start from."""
    name = options.get("model_name_or_path")
    if not name:
        raise UsageError("--model_name_or_path is missing. Pass a run's output folder, or a Hub id.")
    config = find_file(name, CONFIG_FILE, options.get("model_revision"))
    if config is None:
        return summary_template(options)
    stored = read_options(config.parent)
    if "slate_optimizer" in stored:
        raise UsageError(f"{name} holds a slate ranker, which writes no text. Use `trl-ext rank`.")
    if "center_rewards_coefficient" in stored:
        raise UsageError(f"{name} holds a reward model, which writes no text. Name it in --reward_funcs.")
    flags = report_of(name, options.get("model_revision")).get("config", {})
    if "data_dir" in flags:
        raise UsageError(f"{name} holds a dialogue policy, which writes acts. Use `trl-ext dialogue --eval_only`.")
    logger.info("The prompt and the decoding default to those of the run that %s comes from.", name)
    defaults = {key: stored[key] for key in (*_OF_PROMPTS, *_OF_DECODING) if key in stored}
    stops = {key: value for key, value in (stored.get("generation_kwargs") or {}).items() if key in STOPS}
    if stops:
        defaults["eval_generation_kwargs"] = stops | (stored["eval_generation_kwargs"] or {})
    if "use_chat_template" in flags:
        defaults["use_chat_template"] = flags["use_chat_template"]
    return defaults


def find_file(model: str, name: str, revision: str | None = None) -> Path | None:
    """A file beside a model's weights, in a folder or on the Hub."""
    with suppress(OSError, ValueError):  # loading the model will say what is wrong with its name
        return Path(found) if (found := cached_file(model, name, revision=revision)) else None
    return None


def report_of(model: str, revision: str | None = None) -> Options:
    """The report of a model's run, or nothing. A checkpoint has its run's settings, and not the scores at its end."""
    is_checkpoint = Path(model).is_dir() and Path(model).name.startswith("checkpoint-")
    path = find_file(str(Path(model).parent) if is_checkpoint else model, REPORT_FILE, revision)
    report = read_report(path) if path else {}
    settings: Options = {key: report[key] for key in ("config", "versions", "local_names") if key in report}
    return settings if is_checkpoint else report
