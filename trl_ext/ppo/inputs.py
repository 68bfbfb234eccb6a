"""Checking and loading what `PPOTrainer` is given."""

from typing import Any

from datasets import Dataset, IterableDataset
from transformers import PreTrainedModel

from trl_ext.data.files import ROW_COLUMN, with_row_numbers
from trl_ext.data.prompts import PromptEncoder
from trl_ext.errors import UsageError
from trl_ext.ppo.config import PPOConfig
from trl_ext.rewards.combined import RewardSet
from trl_ext.rewards.managers import Manager, overlong_penalty
from trl_ext.rewards.reward_model import RewardModel


def check_arguments(args: Any, tools_or_environment: Any, rollout_func: Any) -> None:
    if not isinstance(args, PPOConfig):
        raise UsageError(f"args is a {type(args).__name__}. Pass a trl_ext.PPOConfig.")
    if tools_or_environment:
        raise UsageError(
            "PPOTrainer does not support `tools` or `environment_factory`. Use rollout_func with env_mask."
        )
    if rollout_func and (args.estimator.needs_greedy or args.nlpo_top_p):
        raise UsageError("A rollout_func does its own sampling, so it cannot serve remax or NLPO. Drop one of them.")


def build_rewards(reward_funcs: Any, tokenizers: Any, args: PPOConfig) -> RewardSet:
    given = list(reward_funcs) if isinstance(reward_funcs, list | tuple) else [reward_funcs]
    if reward_funcs is None or not given:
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
    weights = args.reward_weights
    if weights is not None and len(weights) != len(functions):
        raise UsageError(f"reward_weights has {len(weights)} entries for {len(functions)} rewards. Give one each.")
    if args.reward_manager == "dapo":
        limit = args.max_completion_length
        buffer_length = args.overlong_buffer_length or max(limit // 5, 1)
        functions.append(overlong_penalty(limit, buffer_length, args.overlong_penalty_factor))
        weights = weights and [*weights, 1.0]
    manager = Manager(
        name=args.reward_manager, workers=args.reward_workers, timeout=args.reward_timeout, default=args.reward_on_error
    )
    return RewardSet(functions, weights, manager)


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
            f"train_dataset has {count} rows, and one rollout needs {prompts} prompts "
            f"({args.generation_batch_size} completions / {args.num_generations} num_generations). "
            "Add rows, lower the batch size, or raise num_generations."
        )
    return dataset
