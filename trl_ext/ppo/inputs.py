"""Checking and loading what `PPOTrainer` is given."""

import warnings
from typing import Any

from datasets import Dataset, IterableDataset
from transformers import PreTrainedModel

from trl_ext.data.files import ROW_COLUMN, with_row_numbers
from trl_ext.data.prompts import PromptEncoder
from trl_ext.errors import UsageError
from trl_ext.ppo.config import PPOConfig
from trl_ext.ppo.episodes import environment
from trl_ext.rewards.combined import RewardSet
from trl_ext.rewards.instructor import Instructor
from trl_ext.rewards.managers import Manager, overlong_penalty
from trl_ext.rewards.reward_model import RewardModel
from trl_ext.training.options import changed_options

_BLANK_ROLLOUTS = 100


def check_arguments(args: Any, tools: Any, rollout_func: Any, environment_factory: Any) -> None:
    if not isinstance(args, PPOConfig):
        raise UsageError(f"args is a {type(args).__name__}. Pass a trl_ext.PPOConfig.")
    if tools:
        raise UsageError("PPOTrainer does not support `tools`. Call them from an environment's step method.")
    if environment_factory is not None and (rollout_func or args.use_vllm):
        raise UsageError("An environment's turns are sampled by PPOTrainer itself. Drop rollout_func and use_vllm.")
    if environment_factory is None and (idle := sorted(changed_options(args) & {"max_turns", "keep_history"})):
        raise UsageError(f"{idle[0]} applies to episodes. Pass an environment_factory, or leave it unset.")
    if environment_factory is not None and args.truncation == "drop" and not args.keep_history:
        raise UsageError('An observation that is too long cannot be dropped. Set truncation to "left", say.')
    if environment_factory is not None and args.reward_manager == "dapo":
        raise UsageError('reward_manager="dapo" penalizes one long completion. Let the environment charge for length.')
    if rollout_func and (args.estimator.needs_greedy or args.nlpo_top_p):
        raise UsageError("A rollout_func does its own sampling, so it cannot serve remax or NLPO. Drop one of them.")
    if args.keep_sampling_mask and (rollout_func or environment_factory is not None):
        raise UsageError(
            "keep_sampling_mask works neither with an environment nor with a rollout_func. Set it to false."
        )
    if not args.ds3_gather_for_generation and not (args.deepspeed_plugin and args.deepspeed_plugin.zero_stage == 3):
        warnings.warn("ds3_gather_for_generation: no effect without DeepSpeed ZeRO-3.", stacklevel=3)


def build_rewards(reward_funcs: Any, tokenizers: Any, args: PPOConfig, has_environment: bool) -> RewardSet:
    given = list(reward_funcs) if isinstance(reward_funcs, list | tuple) else [reward_funcs]
    given = [] if reward_funcs is None else given
    if not given and not has_environment:
        raise UsageError("There is no reward. Pass reward_funcs: functions, instructors, reward models or their ids.")
    tokenizers = (
        tokenizers if isinstance(tokenizers, list) else [tokenizers] * (len(given) if tokenizers is None else 1)
    )
    if len(tokenizers) != len(given):
        raise UsageError(
            f"reward_processing_classes has {len(tokenizers)} entries for {len(given)} rewards. Give one each."
        )
    functions = [
        RewardModel(each, tokenizer=tokenizer, trust_remote_code=args.trust_remote_code)
        if isinstance(each, str | PreTrainedModel)
        else each
        for each, tokenizer in zip(given, tokenizers, strict=True)
    ]
    if not has_environment and not any(isinstance(function, Instructor) for function in functions):
        for name in sorted(changed_options(args) & {"sentence_credit", "sentence_gamma"}):
            warnings.warn(f"{name}: no effect without an instructor or an environment.", stacklevel=3)
    weights = args.reward_weights
    if weights is not None and len(weights) != len(functions):
        raise UsageError(f"reward_weights has {len(weights)} entries for {len(functions)} rewards. Give one each.")
    if args.reward_manager == "dapo":
        limit = args.max_completion_length
        buffer_length = args.overlong_buffer_length or max(limit // 5, 1)
        functions.append(overlong_penalty(limit, buffer_length, args.overlong_penalty_factor))
        weights = weights and [*weights, 1.0]
    if has_environment:
        functions.append(environment)
        weights = [*weights, 1.0] if weights else None
    manager = Manager(
        name=args.reward_manager, workers=args.reward_workers, timeout=args.reward_timeout, default=args.reward_on_error
    )
    return RewardSet(functions, weights, manager)


def as_episode_rows(dataset: Any, name: str) -> Any:
    """Data for an environment, which needs no prompts."""
    if isinstance(dataset, dict):
        return {key: as_episode_rows(each, key) for key, each in dataset.items()}
    if not isinstance(dataset, Dataset | IterableDataset):
        return dataset
    columns: Any = dataset.column_names or next(iter(dataset), {})
    if taken := [column for column in ("seed", "turns") if column in columns]:
        raise UsageError(f'{name} has a column "{taken[0]}", a name that episodes need for themselves. Rename it.')
    if "prompt" in columns:
        return dataset
    if isinstance(dataset, Dataset):
        return dataset.add_column("prompt", [""] * len(dataset))
    return dataset.map(lambda _: {"prompt": ""})


def blank_rows(args: PPOConfig) -> Dataset:
    """For an environment that draws its episodes from the seed alone."""
    if args.max_steps < 0:
        raise UsageError("Without a train_dataset there are no epochs. Set max_steps.")
    return Dataset.from_dict({"prompt": [""] * args.generation_batch_size * _BLANK_ROLLOUTS})


def check_train_dataset(dataset: Any, encoder: PromptEncoder, args: PPOConfig) -> Dataset | IterableDataset:
    if not isinstance(dataset, Dataset | IterableDataset):
        raise UsageError(f'train_dataset is {type(dataset).__name__}. Pass a datasets.Dataset with a "prompt" column.')
    if {"image", "images"} & set(dataset.column_names or ()):
        raise UsageError("train_dataset has images, and PPOTrainer reads text alone. Remove that column.")
    prompts = args.generation_batch_size // args.num_generations
    if isinstance(dataset, IterableDataset):
        if args.truncation == "drop":
            raise UsageError('truncation="drop" needs a Dataset, not a stream. Filter the stream, or cut its prompts.')
        dataset = dataset.map(lambda _, row: {ROW_COLUMN: row}, with_indices=True)
        count = len(encoder.check(Dataset.from_list(list(dataset.take(prompts))), "train_dataset"))
    else:
        dataset = encoder.check(with_row_numbers(dataset), "train_dataset")
        count = len(dataset)
    if count < prompts:
        raise UsageError(
            f"train_dataset has {count} row{'s' * (count != 1)}, and one rollout needs {prompts} prompts "
            f"({args.generation_batch_size} completions / {args.num_generations} num_generations). "
            "Add rows, lower the batch size, or raise num_generations."
        )
    return dataset
