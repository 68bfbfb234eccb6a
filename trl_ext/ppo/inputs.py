"""Checking and loading what `PPOTrainer` is given."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from datasets import Dataset, IterableDataset
from peft import PeftConfig, PeftModel
from trl.trainer.utils import get_callable_name

from trl_ext.data.files import ROW_COLUMN, with_row_numbers
from trl_ext.data.prompts import Prompt, PromptEncoder
from trl_ext.errors import UsageError
from trl_ext.evaluation.examiner import Examiner
from trl_ext.generation.awaiting import awaited
from trl_ext.generation.decoding import check_token_ids
from trl_ext.generation.environment import check_history
from trl_ext.generation.generator import Generator
from trl_ext.generation.pool import Environments, Factories
from trl_ext.models.loading import Policy
from trl_ext.options.defaults import intervals
from trl_ext.options.rules import idle_warnings, refuse_if_set, warn_if_set, warn_of_idle
from trl_ext.ppo.config import PPOConfig
from trl_ext.ppo.defaults import ON_PROMPTS, Job, ppo_defaults, steps_for
from trl_ext.rewards.combined import RewardSet, environment
from trl_ext.rewards.instructor import Instructor, split_texts
from trl_ext.rewards.managers import Manager, overlong_penalty
from trl_ext.rewards.rouge import ContentInstructor, RougeInstructor
from trl_ext.rewards.steps import Steps
from trl_ext.rewards.summaries import SupportInstructor
from trl_ext.rewards.texts import RewardFunction
from trl_ext.runs.resuming import resolve_defaults
from trl_ext.slateq.replies.reward import RankerReward, as_reward, weighted_rewards
from trl_ext.training.summarizing import document_defaults, holds_documents

_BLANK_ROLLOUTS = 100


class Setting(NamedTuple):
    """What else a trainer was given."""

    loaded_from: str
    has_adapter: bool
    has_eval_data: bool
    samples_plainly: bool
    """Without an environment, tools or a rollout_func."""


def _listed(reward_funcs: Any) -> list[Any]:
    return (
        list(reward_funcs) if isinstance(reward_funcs, list | tuple) else [] if reward_funcs is None else [reward_funcs]
    )


def build_environments(args: Any, tools: Any, rollout_func: Any, factory: Factories) -> Environments:
    """Refuses the options that do not go with them."""
    if not isinstance(args, PPOConfig):
        raise UsageError(f"args is a {type(args).__name__}. Pass a trl_ext.PPOConfig.")
    environments = Environments(factory, tools or (), args.tool_limits)
    check_arguments(args, rollout_func, environments.exist, environments.have_tools)
    return environments


def check_arguments(args: PPOConfig, rollout_func: Any, has_episodes: bool, has_tools: bool) -> None:
    if not has_tools:
        refuse_if_set(args, args.OF_TOOLS, "without tools", "Pass tools or an environment that has some, or unset it.")
    elif not args.keep_history:
        raise UsageError(
            "A tool's reply means nothing without the call before it. Leave keep_history on.", option="keep_history"
        )
    if has_episodes and rollout_func:
        raise UsageError("The turns with an environment or tools are sampled by PPOTrainer itself. Drop rollout_func.")
    if not has_episodes:
        refuse_if_set(args, args.OF_EPISODES, "without episodes", "Pass an environment_factory or tools, or unset it.")
    if has_episodes and args.truncation == "drop" and not args.keep_history:
        raise UsageError(
            'An observation that is too long cannot be dropped. Set truncation to "left", say.', option="truncation"
        )
    if has_episodes and args.reward_manager == "dapo":
        raise UsageError(
            'reward_manager="dapo" penalizes one long completion. Let the environment charge for length.',
            option="reward_manager",
        )
    if rollout_func and (args.estimator.needs_greedy or args.nlpo_top_p):
        raise UsageError("A rollout_func does its own sampling, so it cannot serve remax or NLPO. Drop one of them.")
    if args.keep_sampling_mask and (rollout_func or has_episodes):
        raise UsageError(
            "keep_sampling_mask works neither with an environment nor with a rollout_func. Set it to false.",
            option="keep_sampling_mask",
        )
    if not (args.deepspeed_plugin and args.deepspeed_plugin.zero_stage == 3):
        warn_if_set(args, ["ds3_gather_for_generation"], "without DeepSpeed ZeRO-3")


def check_policy(model: Policy, args: PPOConfig, peft_config: PeftConfig | None, has_environment: bool) -> None:
    """Refuse the options that this model cannot serve."""
    config, name = model.config, type(model).__name__
    adapter = model.active_peft_config if isinstance(model, PeftModel) else peft_config
    if args.freeze_encoder and not config.is_encoder_decoder:
        raise UsageError(
            f"freeze_encoder is set, and {name} has no encoder. Set freeze_encoder to false.", option="freeze_encoder"
        )
    if args.use_vllm and config.is_encoder_decoder:
        raise UsageError(
            f"use_vllm does not support encoder-decoder models such as {name}. Set use_vllm to false.",
            option="use_vllm",
        )
    if args.use_vllm:
        check_token_ids(args.generation_kwargs, "generation_kwargs", config.get_text_config(decoder=True).vocab_size)
    check_history(has_environment and args.keep_history, config.is_encoder_decoder)
    if getattr(adapter, "is_prompt_learning", False):
        raise UsageError("Prompt tuning and prefix tuning are not supported. Use LoRA.")


def build_rewards(
    reward_funcs: Any, tokenizers: Any, args: PPOConfig, has_environment: bool, classes: Sequence[type] = ()
) -> RewardSet:
    """`has_environment` is for one that pays by turn, and `classes` are those of TRL's environments."""
    given = _listed(reward_funcs)
    tokenizers = (
        tokenizers if isinstance(tokenizers, list) else [tokenizers] * (len(given) if tokenizers is None else 1)
    )
    if len(tokenizers) != len(given):
        raise UsageError(
            f"reward_processing_classes has {len(tokenizers)} entries for {len(given)} rewards. Give one each."
        )
    functions = [
        as_reward(each, tokenizer, trust_remote_code=args.trust_remote_code)
        for each, tokenizer in zip(given, tokenizers, strict=True)
    ]
    if has_environment and any(isinstance(function, RankerReward) for function in functions):
        raise UsageError("A ranker scores one reply, and not an episode. Call it from your environment's step method.")
    if functions and not has_environment and not any(isinstance(function, Instructor) for function in functions):
        warn_if_set(args, ["sentence_credit", "sentence_gamma"], "without an instructor or an environment")
    if not any(hasattr(function, "score_words") for function in functions) and "word_credit" not in args.chosen:
        warn_if_set(args, ["word_credit"], "without a reward that scores words, such as ROUGE")
    _warn_of_idle_steps(functions, args.step_splitter)
    built_in: list[RewardFunction] = []
    if args.reward_manager == "dapo":
        limit = args.max_completion_length
        buffer_length = args.overlong_buffer_length or max(limit // 5, 1)
        built_in.append(overlong_penalty(limit, buffer_length, args.overlong_penalty_factor))
    if has_environment:
        built_in.append(environment)
    built_in += [_own_reward(each) for each in classes if hasattr(each, "get_reward")]
    manager = Manager(
        name=args.reward_manager,
        workers=args.reward_workers,
        timeout=args.reward_timeout,
        default=args.reward_on_error,
        steps=args.step_splitter,
    )
    return weighted_rewards(functions, args.reward_weights, built_in, manager)


def _own_reward(kind: Any) -> RewardFunction:
    def reward(environments: list[Any], **_: Any) -> list[Any]:
        return awaited([each.get_reward() if type(each) is kind else None for each in environments])

    reward.__name__ = kind.__name__
    return reward


def check_format(generator: Generator, environments: Environments, rewards: RewardSet, prompt: Prompt) -> None:
    """Refuse a chat format that cannot be parsed, where training depends on that. Elsewhere only evaluation does."""
    if environments.have_tools:
        generator.format.check_calls()
    if not isinstance(prompt, str) and (fault := generator.format.fault()):
        if environments.exist or any(isinstance(each.function, Instructor) for each in rewards.rewards):
            raise UsageError(fault)
        warnings.warn(f"Rewards and evaluation get each whole turn as the answer. {fault}", stacklevel=3)


def _warn_of_idle_steps(functions: list[Any], steps: Steps) -> None:
    """With no rewards at all, the steps are those of `generate` and `step`."""
    if steps == Steps() or not functions:
        return
    option = "step_separator" if steps.separator else "step_unit"
    instructors = [function for function in functions if isinstance(function, Instructor)]
    if not instructors:
        warnings.warn(f"{option}: no effect without an instructor, or a loop of your own.", stacklevel=4)
    sample = f"It rains. We stay{steps.separator or ''} in.\nIt stops.\n\nWe go."
    for instructor in instructors:
        if split_texts(instructor, [sample], steps) != [steps.split(sample)]:
            warnings.warn(f"{get_callable_name(instructor)} splits in its own way, not by {option}.", stacklevel=4)


def check_trainable(has_data: bool, rewards: RewardSet) -> None:
    own_loop = "; or call generate and step in a loop of your own."
    if not rewards:
        raise UsageError(
            f"There is no reward. Pass reward_funcs: functions, instructors, reward models or their ids{own_loop}"
        )
    if not has_data:
        raise UsageError(f'There is no train_dataset. Pass a datasets.Dataset with a "prompt" column{own_loop}')


def blank_rows(count: int) -> Dataset:
    """For an environment that draws its episodes by itself."""
    return Dataset.from_dict({ROW_COLUMN: range(count)})


def check_train_dataset(
    dataset: Any, encoder: PromptEncoder, args: PPOConfig, environments: Environments
) -> Dataset | IterableDataset:
    if dataset is None and not environments.exist:  # TRL asks for rows, and the user's own loop reads none
        return Dataset.from_dict({"prompt": [""]})
    if dataset is None:  # the environment draws its episodes from the seed alone
        if args.max_steps < 0:
            raise UsageError("Without a train_dataset there are no epochs. Set max_steps.")
        dataset = blank_rows(args.generation_batch_size * _BLANK_ROLLOUTS)
    if not isinstance(dataset, Dataset | IterableDataset):
        raise UsageError(f'train_dataset is {type(dataset).__name__}. Pass a datasets.Dataset with a "prompt" column.')
    if environments.exist:
        dataset = environments.as_rows(dataset, "train_dataset")
    args.note_prompts(dataset)
    if {"image", "images"} & set(dataset.column_names or ()):
        raise UsageError("train_dataset has images, and PPOTrainer reads text alone. Remove that column.")
    prompts = args.generation_batch_size // args.num_generations
    if isinstance(dataset, IterableDataset):
        if args.truncation == "drop":
            raise UsageError('truncation="drop" needs a Dataset, not a stream. Filter the stream, or cut its prompts.')
        if args.dynamic_sampling_rounds:
            raise UsageError("dynamic_sampling_rounds draws rows at random, and a stream has no such access. Unset it.")
        dataset = dataset.map(lambda _, row: {ROW_COLUMN: row}, with_indices=True)
        count = len(encoder.check(Dataset.from_list(list(dataset.take(prompts))), "train_dataset"))
    else:
        dataset = encoder.check(with_row_numbers(dataset), "train_dataset")
        count = len(dataset)
    if isinstance(next(iter(dataset))["prompt"], str) and not environments.exist:
        warn_if_set(args, ["chat_template_kwargs"], "without prompts that are chats")
    if count < prompts:
        raise UsageError(
            f"train_dataset has {count} row{'s' * (count != 1)}, and one rollout needs {prompts} prompts "
            f"({args.generation_batch_size} completions / {args.num_generations} num_generations). "
            "Add rows, lower the batch size, or raise num_generations.",
            option="num_generations",
        )
    return dataset


def longest_prompt(rows: Any, encoder: PromptEncoder, args: PPOConfig, has_rollout_func: bool) -> int | None:
    """In tokens, where that is known. `rows` are those of training, unless the prompts come from elsewhere."""
    if has_rollout_func or args.max_prompt_length or not isinstance(rows, Dataset):
        return None if has_rollout_func else args.max_prompt_length
    longest = max(encoder.lengths(rows, "train_dataset"))
    return min(longest, encoder.max_length or longest)


def default_examiner(reward_funcs: Any, *tables: Any) -> Examiner:
    """By default, outputs are measured against the references that ROUGE pays for, or else against any "summary"."""
    columns = [each.reference_column for each in _listed(reward_funcs) if isinstance(each, RougeInstructor)]
    sets = [
        each
        for table in tables
        for each in (table.values() if isinstance(table, dict) else [table])
        if each is not None
    ]
    for name in (*columns, "summary"):
        if sets and all(name in (getattr(rows, "column_names", None) or ()) for rows in sets):
            return Examiner(name)
    return Examiner(document_column="prompt" if sets and all(map(holds_documents, sets)) else None)


def resolve_options(
    args: PPOConfig, policy: Policy, reward_funcs: Any, rows: Any, examiner: Examiner, setting: Setting
) -> PPOConfig:
    """Choose the options that are not set. A loop of the user's own gets none, and episodes only the intervals."""
    given, warned_of = args.given, args.warned_of
    defaults = intervals(given, setting.has_eval_data) if rows is not None else {}
    if rows is not None and setting.samples_plainly:
        pays_rouge = any(isinstance(each, RougeInstructor) for each in _listed(reward_funcs))
        has_references = isinstance(rows, Dataset) and examiner.reference_column in rows.column_names
        is_encoder_decoder = policy.config.is_encoder_decoder
        by_sentence = all(isinstance(each, ContentInstructor | SupportInstructor) for each in _listed(reward_funcs))
        pays_support = any(isinstance(each, SupportInstructor) for each in _listed(reward_funcs))
        job = Job(policy.config, setting.has_adapter, pays_rouge or holds_documents(rows), by_sentence, pays_support)
        defaults |= ppo_defaults(job, given) | (document_defaults(is_encoder_decoder) if holds_documents(rows) else {})
        if not (has_references or holds_documents(rows)):
            defaults["max_completion_length"] = ON_PROMPTS["max_completion_length"]
        prompts = (
            defaults.get("per_device_train_batch_size", args.per_device_train_batch_size)
            * args.world_size
            * defaults["steps_per_generation"]
        )
        prompts //= given.get("num_generations") or defaults.get("num_generations") or args.group_size
        if isinstance(rows, Dataset) and len(rows) < prompts:  # too few for a rollout of that size
            del defaults["steps_per_generation"]
            if not job.summarizes:
                defaults.pop("num_generations", None)
    args = resolve_defaults(args, defaults)
    warn_of_idle(args, idle_warnings(args).keys() - warned_of - args.chosen.keys())
    return args


def fit_steps(args: PPOConfig, rows: Any) -> None:
    """Set a summarizer's `max_steps`, which its defaults leave to the data."""
    if args.max_steps < 0 and "max_steps" in args.chosen:
        per_rollout = args.steps_per_generation * args.num_iterations / args.gradient_accumulation_steps
        prompts = args.generation_batch_size // args.group_size
        is_known = isinstance(rows, Dataset)
        args.choose(max_steps=steps_for(len(rows), prompts, per_rollout) if is_known else ON_PROMPTS["max_steps"])
