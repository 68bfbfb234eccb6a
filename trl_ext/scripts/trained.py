"""Using a model as it was trained: the prompt, the limits and the decoding that its folder records."""

import logging

import torch
from transformers import PreTrainedTokenizerBase

from trl_ext.errors import UsageError
from trl_ext.generation.inputs import load_model_and_tokenizer
from trl_ext.models.files import find_file
from trl_ext.models.precision import bf16_is_fast
from trl_ext.options.fields import changed_options, option_names
from trl_ext.options.run import CONFIG_FILE, read_options, read_stored
from trl_ext.options.text import OF_PROMPTS, stops_in
from trl_ext.ppo import PPOConfig
from trl_ext.runs.output_folder import comes_from_a_run, report_of
from trl_ext.scripts.model_options import ModelOptions, RewardOptions
from trl_ext.scripts.parsing import Options
from trl_ext.scripts.text_run import summary_template
from trl_ext.sft.trainer import WarmStartConfig
from trl_ext.slateq.replies.reranker import load_reply_ranker, picking_evaluator
from trl_ext.training.evaluator import Evaluator, load_evaluator

logger = logging.getLogger(__name__)

_OF_DECODING = (
    *("max_completion_length", "eval_max_completion_length", "eval_generation_kwargs"),
    *("eval_temperature", "eval_top_k", "eval_top_p", "eval_num_beams"),
)
_OF_LOADING = (
    *("model_name_or_path", "model_revision", "dtype", "attn_implementation", "trust_remote_code", "model_init_kwargs"),
    *("per_device_eval_batch_size", "bf16", "use_cpu", "seed"),
)
_AS_SAVED: Options = {"bf16": False}  # as in a run's evaluation
_OF_A_RUN = frozenset(option_names(ModelOptions, RewardOptions, PPOConfig, WarmStartConfig))
TRAINING_ONLY = _OF_A_RUN - {*OF_PROMPTS, *_OF_DECODING, *_OF_LOADING}


def as_trained(options: Options) -> Options:
    """Defaults for the model that `options` name: those of its run, or else the ones that a run would start from."""
    name = options.get("model_name_or_path")
    if not name:
        raise UsageError("--model_name_or_path is missing. Pass a run's output folder, or a Hub id.")
    config = find_file(name, CONFIG_FILE, options.get("model_revision"))
    if config is None:
        return _AS_SAVED | summary_template(options)
    stored = read_options(config.parent)
    if "slate_optimizer" in stored:
        raise UsageError(f"{name} holds a slate ranker, which writes no text. Use `trl-ext rank`.")
    if "head_penalty" in stored:
        raise UsageError(f"{name} holds a ranker of samples. Use `trl-ext predict --ranker {name}`.")
    if "center_rewards_coefficient" in stored:
        raise UsageError(
            f"{name} holds a reward model, which writes no text. Name it in --reward_funcs; "
            "or, if it is a checker, in --faithfulness_model beside a model that writes."
        )
    flags = report_of(name, options.get("model_revision")).get("config", {})
    if "data_dir" in flags:
        raise UsageError(f"{name} holds a dialogue policy, which writes acts. Use `trl-ext dialogue --eval_only`.")
    logger.info("The prompt and the decoding default to those of the run that %s comes from.", name)
    defaults = {key: stored[key] for key in (*OF_PROMPTS, *_OF_DECODING) if key in stored}
    if stops := stops_in(stored.get("generation_kwargs")):
        defaults["eval_generation_kwargs"] = stops | (stored["eval_generation_kwargs"] or {})
    if "use_chat_template" in flags:
        defaults["use_chat_template"] = flags["use_chat_template"]
    data = read_stored(config.parent).get("data", {})
    on_cpu = bool(options.get("use_cpu")) or not torch.accelerator.is_available()
    if data.get("dtype") == "bfloat16" and not bf16_is_fast(on_cpu):
        data |= {"dtype": "float32", "bf16": False}
    return _AS_SAVED | defaults | data


def of_its_run(options: Options) -> Options:
    """As defaults, the prompt, the length and the stops of the run that the model comes from, if any."""
    if not comes_from_a_run(options["model_name_or_path"], options.get("model_revision")):
        return {}
    run, kept = as_trained(options), (*OF_PROMPTS, "max_completion_length", "use_chat_template")
    stops = stops_in(run.get("eval_generation_kwargs"))
    return {name: value for name, value in run.items() if name in kept} | {"generation_kwargs": stops or None}


def as_ranked(replies: Options) -> Options:
    """Defaults under which a model samples as a ranker with these `replies` was trained to choose."""
    return _AS_SAVED | dict(replies["usage"], use_chat_template=replies["as_chat"])


def load_writer(
    model: ModelOptions, tokenizer: PreTrainedTokenizerBase | None, ranker: str | None, args: WarmStartConfig
) -> Evaluator:
    """A model with its tokenizer, a ranker of samples with its own, or both."""
    model.apply_to(args)
    if not model.model_name_or_path:
        if idle := sorted(changed_options(model)):
            raise UsageError(f"--{idle[0]} has no effect on the ranker's own model. Leave it out.")
        return picking_evaluator(load_reply_ranker(str(ranker)), args)
    if not ranker:
        return load_evaluator(model.model_name_or_path, tokenizer, args)
    other = load_model_and_tokenizer(model.model_name_or_path, tokenizer, None, args)
    return picking_evaluator(load_reply_ranker(ranker), args, other)
