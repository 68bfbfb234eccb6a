"""What goes into and comes out of `PPOTrainer.generate` and `step`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Self

from accelerate.utils import gather_object

from trl_ext.data.prompts import PromptEncoder
from trl_ext.errors import UsageError, warn_once
from trl_ext.generation.decoding import Decoding
from trl_ext.generation.episodes import Episode, Row, Turn
from trl_ext.generation.generator import Generator
from trl_ext.generation.rollout import Rollout
from trl_ext.generation.sampling import Samples
from trl_ext.models.loading import Policy
from trl_ext.models.positions import decoder_start
from trl_ext.ppo.collectors import padded_candidates, padded_logps
from trl_ext.ppo.config import PPOConfig
from trl_ext.rewards.combined import Gradebook
from trl_ext.rewards.instructor import Grade
from trl_ext.rewards.managers import Grading
from trl_ext.rewards.steps import Steps


@dataclass(frozen=True)
class Completion:
    """What `PPOTrainer.generate` wrote for one prompt.

    Args:
        text: All that it wrote, as reward functions see it.
        ids: Its tokens, with the stop token if it wrote one.
        sentences: The pieces that `step` takes a reward for, by `step_unit` or `step_separator`. They join to `text`,
            after any reasoning block.
        is_cut_off: Whether it ran into `max_completion_length`.
        sampler_logps: Each token's log-probability under vLLM, if that wrote it.
        candidates: Under vLLM with `top_k`, the tokens that each one was drawn among, padded with -1.
    """

    text: str
    ids: list[int]
    sentences: list[str]
    is_cut_off: bool
    sampler_logps: list[float] | None = None
    candidates: list[list[int]] | None = field(default=None, repr=False)

    @classmethod
    def all_of(cls, rollout: Rollout, steps: Steps) -> list[Self]:
        completions, of_vllm = [], (rollout.samples.sampler_logps, rollout.samples.candidates)
        for index, episode in enumerate(rollout.episodes):
            ids = episode.completion_ids
            own = [None if each is None else each[index, : len(ids)].tolist() for each in of_vllm]
            completions.append(cls(episode.text, ids, steps.split(episode.answer), episode.is_cut_off, *own))
        return completions


def check_options(args: PPOConfig, has_own_collector: bool) -> None:
    """Refuse what needs the trainer to sample and score by itself."""
    spans_rollouts = args.gradient_accumulation_steps > args.steps_per_generation * args.num_iterations
    conflicts = {
        "environment_factory, tools or rollout_func": has_own_collector,
        'adv_estimator="remax", which scores greedy completions too': args.estimator.needs_greedy,
        "keep_sampling_mask": args.keep_sampling_mask,
        "sft_coef": args.sft_coef,
        "dynamic_sampling_rounds": args.dynamic_sampling_rounds,
        f'reward_manager="{args.reward_manager}"': args.reward_manager != "naive",
        "gradient_accumulation_steps above a rollout's micro-batches": spans_rollouts,
    }
    for name, is_set in conflicts.items():
        if is_set:
            raise UsageError(f"generate and step do not work with {name}. Leave that out, or call train.")


def as_rows(prompts: Any, encoder: PromptEncoder) -> list[Row]:
    rows = [dict(each) if isinstance(each, Mapping) else {"prompt": each} for each in _as_list(prompts, "prompts")]
    gaps = dict.fromkeys(name for row in rows for name in row)  # as a table would fill them
    rows = [gaps | row for row in rows]
    encoder.check_rows(rows, "prompts")
    return rows


def as_rollout(
    prompts: Any, completions: Any, rewards: Any, generator: Generator, args: PPOConfig, known: Mapping[str, Completion]
) -> tuple[Rollout, Gradebook]:
    """Every rank calls this, and all of them refuse what is wrong on one.

    `known` holds what was just generated, by its text, which might be split into other tokens a second time.
    """
    with _refusing_on_all_ranks():
        rows = as_rows(prompts, generator.encoder)
        args.note_prompts(rows)
        completions, rewards = _as_list(completions, "completions"), _as_list(rewards, "rewards")
        if not len(rows) == len(completions) == len(rewards):
            raise UsageError(
                f"step got {len(rows)} prompts, {len(completions)} completions and {len(rewards)} rewards. "
                "Pass one completion and one reward for each prompt."
            )
        completions = [known.get(each, each) if isinstance(each, str) else _plain(each) for each in completions]
        completions = _without_decoder_start(completions, generator.policy)
        decoding = generator.fitted(args.sampling, rows[0]["prompt"])
        episodes = [Episode(row, ids) for row, ids in zip(rows, generator.encoder.encode_rows(rows), strict=True)]
        for index, (episode, completion) in enumerate(zip(episodes, completions, strict=True)):
            if not episode.prompt_ids:
                raise UsageError(f"prompts[{index}] has no tokens. Fill it in.")
            ids = _as_ids(completion, f"completions[{index}]", generator, decoding)
            episode.add(Turn(generator.format.read(episode.prompt_ids, ids), decoding.has_stopped(ids)))
        if all(getattr(each, "shape", None) == (1,) for each in rewards):  # a reward model's logits
            rewards = [each.item() for each in rewards]
        grades = [
            _as_grade(reward, f"rewards[{index}]", episodes[index], args.step_splitter)
            for index, reward in enumerate(rewards)
        ]
    _check_groups(episodes, args)
    samples = _from_vllm(completions, episodes) if args.use_vllm else Samples([])
    return Rollout(episodes, samples=samples), Gradebook({"given": Grading(grades, [{}] * len(grades))}, [1.0])


def _from_vllm(completions: list[Any], episodes: list[Episode]) -> Samples:
    """What vLLM did not write has no probabilities to correct. Candidates count only if every row has them."""
    has_candidates = all(getattr(each, "candidates", None) for each in completions)
    logps = []
    for completion, episode in zip(completions, episodes, strict=True):
        is_comparable = isinstance(completion, Completion) and (has_candidates or not completion.candidates)
        logps.append((is_comparable and completion.sampler_logps) or [None] * len(episode.completion_ids))
    candidates = padded_candidates([each.candidates for each in completions]) if has_candidates else None
    return Samples([], candidates=candidates, sampler_logps=padded_logps(logps))


@contextmanager
def _refusing_on_all_ranks() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        gather_object([str(error)])
        raise
    for rank, refusal in enumerate(gather_object([None])):
        if refusal:
            raise UsageError(f"On rank {rank}: {refusal}")


def _as_list(values: Any, name: str) -> list[Any]:
    if isinstance(values, str | Mapping) or not hasattr(values, "__len__") or len(values) == 0:
        raise UsageError(f"{name} is {values!r:.60}. Pass a list, with an entry for each prompt.")
    return list(values)


def _plain(value: Any) -> Any:
    """Tensors and arrays as numbers or lists."""
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _without_decoder_start(completions: list[Any], policy: Policy) -> list[Any]:
    """transformers' `generate` puts an encoder-decoder's start before every row."""
    start = decoder_start(policy) if policy.config.is_encoder_decoder else []
    if all(isinstance(each, list) and each[: len(start)] == start and each != start for each in completions):
        return [each[len(start) :] for each in completions]
    return completions


def _as_ids(completion: Any, name: str, generator: Generator, decoding: Decoding) -> list[int]:
    """Text counts as finished, so it gets the stop token if there is room. What follows a stop is padding."""
    limit, size = decoding.max_new_tokens, generator.vocabulary_size
    if isinstance(completion, str):
        ids = generator.tokenizer.encode(completion, add_special_tokens=False, verbose=False)
        ids += decoding.stop_ids[:1] if len(ids) < limit else []
    else:
        ids = completion.ids if isinstance(completion, Completion) else completion
    if not (isinstance(ids, list) and ids and all(type(each) is int and 0 <= each < size for each in ids)):
        raise UsageError(
            f"{name} is {completion!r:.60}. Pass what generate returned, text, or token ids from 0 to {size - 1}."
        )
    ids = decoding.up_to_stop(ids)
    if len(ids) > limit:
        raise UsageError(f"{name} has {len(ids)} tokens, and max_completion_length is {limit}. Raise that, or cut it.")
    return ids


def _as_grade(reward: Any, name: str, episode: Episode, steps: Steps) -> Grade:
    value = _plain(reward)
    numbers = value if isinstance(value, list) else [value]
    if not all(isinstance(each, Real) and abs(float(each)) < 3e38 for each in numbers):  # finite in float32
        raise UsageError(f"{name} is {reward!r:.60}. Pass a finite number, or a list with one for each sentence.")
    scores = [float(each) for each in numbers]
    if not isinstance(value, list):
        return Grade(scores[0])
    sentences = steps.split(episode.answer)
    if len(scores) != len(sentences):
        raise UsageError(
            f"{name} has {len(scores)} numbers, and its completion has {len(sentences)} sentences: {sentences!r:.120}. "
            "Pass one for each, or a single number."
        )
    return Grade(math.fsum(scores), sentences, scores)


def _check_groups(episodes: Sequence[Episode], args: PPOConfig) -> None:
    by_rank = gather_object([[hash(tuple(episode.prompt_ids)) for episode in episodes]])
    if len({len(each) for each in by_rank}) > 1:
        raise UsageError(f"The ranks passed {[len(each) for each in by_rank]} completions to step. Pass equally many.")
    prompts, size = [prompt for each in by_rank for prompt in each], args.group_size
    if len(prompts) % size or any(
        len(set(prompts[start : start + size])) > 1 for start in range(0, len(prompts), size)
    ):
        raise UsageError(
            f"num_generations is {size}, so step compares groups of {size} completions of one prompt. Repeat each "
            f"prompt {size} times in a row, or use an estimator without groups."
        )
    if len(prompts) != args.generation_batch_size:
        warn_once(
            f"A step learns from the {len(prompts)} completions that it gets, whatever generation_batch_size says."
        )
