"""What `SlateQTrainer` refuses before training starts."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import Accelerator, DistributedType

from trl_ext.errors import UsageError
from trl_ext.options.rules import refuse_if_set
from trl_ext.slateq.config import (
    EVAL_ENV_OPTIONS,
    LOG_OPTIONS,
    NETWORK_OPTIONS,
    ONLINE_OPTIONS,
    TEXT_OPTIONS,
    SlateQConfig,
)
from trl_ext.slateq.envs.environments import Users
from trl_ext.slateq.logs.slate_logs import SlateLogs
from trl_ext.slateq.model.observations import Observation, select_rows
from trl_ext.slateq.model.ranker import VOCABULARY_FILE, Ranker, read_vocabularies
from trl_ext.slateq.model.ranker_config import RankerConfig

logger = logging.getLogger(__name__)

_FEWEST_SESSIONS, _FEWEST_IMPRESSIONS = 20, 300
_SHAPE = (
    *("feature_sizes", "vocabulary_sizes", "text_inputs", "hidden_size", "head_layers", "num_positions", "lora"),
    *("reward_scale", "user_gain", "null_value", "choice_model", "learns_choice", "freeze_backbone", "pooling"),
    *("cross_encoder", "time_scales"),
)


def check_arguments(
    args: SlateQConfig, model: Any, env: Any, eval_env: Any, logs: Any, choice_fn: Any, tokenizer: Any, lora: Any
) -> None:
    if not isinstance(args, SlateQConfig):
        raise UsageError(f"args is a {type(args).__name__}. Pass a SlateQConfig.")
    if (env is None) == (logs is None):
        raise UsageError("Pass either env, to learn from an environment, or train_dataset, to learn from logs.")
    if env is None:
        refuse_if_set(args, ONLINE_OPTIONS, "on logs")
        if args.target != "q_learning":
            refuse_if_set(args, ["slate_size"], f"on logs with target={args.target!r}, which chooses no next slate")
        if args.replay != "uniform":
            refuse_if_set(args, ["data_seed"], "with prioritized replay, which draws by seed")
    else:
        refuse_if_set(args, LOG_OPTIONS, "in an environment")
        if args.max_steps < 1:
            raise UsageError("An environment has no epochs. Set max_steps.", option="max_steps")
        if eval_env is env and not callable(env):
            raise UsageError("eval_env is env itself, and evaluating would end its sessions. Pass a second one.")
    if env is None and eval_env is None:
        refuse_if_set(args, EVAL_ENV_OPTIONS, "without an environment")
    elif not (callable(env) or callable(eval_env)):
        count = getattr(eval_env if env is None else env, "num_envs", 1)
        if args.num_envs != count:
            refuse_if_set(args, ["num_envs"], f"on an environment that is already built, for {count} users")
    if isinstance(model, Ranker):
        if model.config.replies:
            raise UsageError("This ranker chooses among a model's samples, and has no clicks. Use RerankTrainer.")
        if model.config.time_scales and (env is not None or eval_env is not None):
            raise UsageError("This ranker reads a history of timed logs, which an environment lacks. Train it on logs.")
        if any(given is not None for given in (choice_fn, tokenizer, lora)):
            raise UsageError("A Ranker brings its own choice_fn, processing_class and peft_config. Leave them out.")
        differing = [name for name in NETWORK_OPTIONS if getattr(model.config, name, None) != getattr(args, name)]
        refuse_if_set(args, differing, "on a Ranker that is already built")
        model.config.slate_optimizer = args.slate_optimizer
    elif model is None and (lora is not None or tokenizer is not None):
        raise UsageError("peft_config and processing_class need a text model. Pass one as the model.")
    if lora is not None:
        refuse_if_set(args, ["freeze_backbone"], "with a LoRA adapter")


def check_data(
    args: SlateQConfig,
    ranker: Ranker,
    sample: Observation,
    all_logs: Iterable[SlateLogs | None],
    all_users: Iterable[Users | None],
) -> None:
    if ranker.text is None:
        refuse_if_set(args, TEXT_OPTIONS, "without a text model")
    if not ranker.vocabularies:
        refuse_if_set(args, ["min_id_count", "id_penalty"], "while no ids are embedded (see use_ids)")
    if ranker.shown_head is None and args.support_threshold:
        refuse_if_set(args, ["support_threshold"], "on logs in which every candidate was shown")
    if ranker.choice_head is None:
        refuse_if_set(args, ["choice_loss_coef"], "with a choice_fn")
    if ranker.trains_backbone:
        refuse_if_set(args, ["text_cache_size"], "while the text model is trained")
    else:
        refuse_if_set(args, ["backbone_learning_rate", "activation_checkpointing"], "unless a text model is trained")
    ranker.score(select_rows(sample, slice(2)))  # tries the inputs and the user's choice_fn
    for logs in filter(None, all_logs):
        ranker.check_inputs(logs.observation)
        logs.require_candidates(args.slate_size or 1)
    for users in filter(None, all_users):
        if args.slate_size not in (None, users.slate_size):
            raise UsageError(
                f"slate_size={args.slate_size}, and the environment takes slates of {users.slate_size}. Leave it out."
            )
        users.reset(args.seed)
        ranker.check_inputs(users.observation)


def holds_sessions_out(args: SlateQConfig, logs: SlateLogs) -> bool:
    """Whether a trainer that is given no held-out logs takes some from `logs`."""
    is_enough = len(set(logs.session)) >= _FEWEST_SESSIONS and len(logs.impressions[0]) >= _FEWEST_IMPRESSIONS
    return args.serve != "value" and bool(is_enough)


def warn_of_equal_slates(logs: SlateLogs) -> None:
    has_click = np.bincount(logs.impressions[0], logs.clicks.at(*logs.impressions)) > 0
    if has_click.all() and (logs.reward == logs.reward[0]).all() and (logs.next_row < 0).all():
        logger.warning(
            "%s: every slate has a click, the same reward and no slate after it, so all slates are worth the same, and "
            "the order by value will be arbitrary. Leave serve at auto, or add the slates that got no click.",
            logs.source,
        )


def check_launch(accelerator: Accelerator) -> None:
    plugin = accelerator.state.deepspeed_plugin
    if accelerator.distributed_type == DistributedType.FSDP or (plugin and plugin.zero_stage == 3):
        raise UsageError("SlateQ's target network needs whole weights. Use DDP or ZeRO-1 or 2, not FSDP or ZeRO-3.")
    if plugin and accelerator.mixed_precision != "no":
        raise UsageError("DeepSpeed would keep the q-values in half precision. Turn off bf16 and fp16, or use DDP.")


def check_same_network(ranker: Ranker, checkpoint: Path) -> None:
    saved = RankerConfig.from_pretrained(checkpoint)
    for name in _SHAPE:
        if getattr(saved, name) != getattr(ranker.config, name):
            raise UsageError(
                f"{checkpoint} has {name}={getattr(saved, name)}, and this run {getattr(ranker.config, name)}. "
                "Resume with the same data, seed and options."
            )
    if read_vocabularies(checkpoint / VOCABULARY_FILE) != ranker.vocabularies:
        raise UsageError(f"{checkpoint} was trained on other ids. Resume with the same logs.")
