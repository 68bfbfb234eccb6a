"""What is logged of each rollout: lengths, rewards, and samples with each sentence's score. Also the speed."""

import json
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor
from transformers import TrainerCallback, TrainerState, TrainingArguments
from trl.trainer.utils import nanstd, redact_secrets

from trl_ext.data.files import ROW_COLUMN
from trl_ext.data.prompts import prompt_text
from trl_ext.functional.masked import masked_mean
from trl_ext.generation.rollout import Rollout
from trl_ext.models.ranks import RunningMeans
from trl_ext.ppo.config import PPOConfig
from trl_ext.ppo.experience import Experience
from trl_ext.rewards.combined import Gradebook
from trl_ext.training.tracking import log_table

_SAMPLES_VERSION = 1
_PROMPT_CHARACTERS = 2000


class Throughput(TrainerCallback):
    """Completion tokens a second, over all ranks and the whole loop but for evaluating and saving."""

    def __init__(self, means: RunningMeans) -> None:
        self._means, self._start = means, 0.0

    def add_tokens(self, count: float) -> None:
        self._means.add("tokens_per_second", count, 0)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._start = time.perf_counter()

    def on_step_end(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        self._means.add("tokens_per_second", 0, (time.perf_counter() - self._start) / args.world_size)


class RolloutLog:
    def __init__(self, args: PPOConfig, accelerator: Accelerator, means: RunningMeans) -> None:
        self._args, self._accelerator, self._means = args, accelerator, means
        self._samples: list[dict[str, Any]] = []
        self._extra_columns: dict[str, list[Any]] = defaultdict(list)
        self.for_rewards: dict[str, Callable[..., None]] = {
            "log_metric": lambda name, value: means.add(name, float(value)),
            "log_extra": lambda column, values: self._extra_columns[column].extend(values),
        }
        self.completions: dict[str, Any] = {}
        """The latest rollout as TRL's table for `log_completions`."""

    def add(
        self,
        rollout: Rollout,
        grades: Gradebook,
        experience: Experience,
        metrics: dict[str, float],
        state: TrainerState,
        is_replaced: Tensor | None,
    ) -> None:
        """`rollout` is the first draw, whose scores no choice has biased. In `experience`, rows may be replaced."""
        if is_replaced is not None and experience.advantages is not None:
            self._means.add("replaced_groups", is_replaced.float().mean().item())
            is_replaced = is_replaced.to(experience.advantages.device)[:, None]
            experience = replace(experience, advantages=experience.advantages.masked_fill(is_replaced, 0))
        for name, value in metrics.items():
            self._means.add_unless_nan(name, value)
        self._add_lengths(rollout, state)
        self._add_rewards(grades)
        for episode in rollout.episodes if rollout.has_environment else ():
            self._means.add("turns", len(episode.turns))
            for name, reported in episode.metrics.items():
                self._means.add_unless_nan(f"env/{name}", reported)
        totals = grades.totals()[: self._args.num_logged_samples].tolist()
        self._samples = [
            {
                "row": episode.row.get(ROW_COLUMN, index),
                "prompt": prompt_text(episode.row["prompt"])[:_PROMPT_CHARACTERS],
            }
            | {"completion": episode.answer, "reward": total, "sentences": grades.sentence_rows(index)}
            for index, (episode, total) in enumerate(zip(rollout.episodes, totals, strict=False))
        ]
        if self._args.log_completions:
            self._tabulate(rollout, grades, experience)
        self._extra_columns.clear()

    def _gathered(self, rows: Sequence[Sequence[float]] | Tensor) -> Tensor:
        return self._accelerator.gather(torch.as_tensor(rows, device=self._accelerator.device)).float()

    def _add_lengths(self, rollout: Rollout, state: TrainerState) -> None:
        facts = [
            [len(each.prompt_ids), sum(each.own_mask), each.is_cut_off, bool(each.answer.strip())]
            for each in rollout.episodes
        ]
        prompt_lengths, lengths, is_cut_off, says_something = self._gathered(facts).T
        state.num_input_tokens_seen += int((prompt_lengths + lengths).long().sum())
        self._means.replace("num_tokens", state.num_input_tokens_seen)
        self._means.add("completions/clipped_ratio", is_cut_off.mean().item())
        ended = lengths.new_zeros(1) if is_cut_off.all() else lengths[is_cut_off == 0]
        for name, reduce in (("mean", torch.mean), ("min", torch.min), ("max", torch.max)):
            self._means.add(f"completions/{name}_length", reduce(lengths).item())
            self._means.add(f"completions/{name}_terminated_length", reduce(ended).item())
        if not says_something.any():
            warnings.warn(
                "Every completion of a rollout is empty. Check that saying nothing earns less than an answer "
                "(trl-ext check), or set min_new_tokens in generation_kwargs.",
                stacklevel=1,
            )

    def _add_rewards(self, grades: Gradebook) -> None:
        args, add = self._args, self._means.add_unless_nan
        *by_function, totals = self._gathered(torch.cat([grades.per_function(), grades.totals()[:, None]], dim=1)).T
        for (name, grading), rewards in zip(grades.gradings.items(), by_function, strict=True):
            add(f"rewards/{name}/mean", rewards.nanmean().item())
            add(f"rewards/{name}/std", nanstd(rewards).item())
            for key, value in (item for side in grading.side_values for item in side.items()):
                # Failures are counted for a rollout, and other values averaged over rows.
                self._means.add(f"rewards/{name}/{key}", value, 1 / len(totals) if key == "failures" else 1)
        add("reward", totals.nanmean().item())
        add("reward_std", nanstd(totals).item())
        if args.group_size > 1:
            spreads = nanstd(totals.view(-1, args.group_size), dim=1)
            add("frac_reward_zero_std", (spreads < 1e-8).float().mean().item())
        if totals.isnan().all():
            warnings.warn(
                "Every reward returned None for a whole rollout, so nothing is learned from it.", stacklevel=1
            )

    def _tabulate(self, rollout: Rollout, grades: Gradebook, experience: Experience) -> None:
        def of_all_ranks(values: list[Any]) -> list[Any]:
            return list(gather_object(redact_secrets(values)))

        assert experience.advantages is not None
        prompts = [episode.row["prompt"] for episode in rollout.episodes]
        extra_names = sorted(set(gather_object(list(self._extra_columns))))
        self.completions = {
            "prompt": of_all_ranks(prompts),
            "completion": of_all_ranks([each.completion for each in rollout.episodes]),
            "advantages": of_all_ranks(masked_mean(experience.advantages, experience.mask, dim=1).tolist()),
            "rewards": dict(zip(grades.gradings, self._gathered(grades.per_function()).T.tolist(), strict=True)),
            "extra": {name: of_all_ranks(self._extra_columns.get(name, [None] * len(prompts))) for name in extra_names},
        }

    def write_samples(self, step: int) -> None:
        """Append the latest to `sentence_scores.jsonl`, and send W&B a table with a row for each sentence."""
        samples, self._samples = [{"step": step, **sample} for sample in self._samples], []
        if not samples:
            return
        with (Path(self._args.output_dir) / "sentence_scores.jsonl").open("a", encoding="utf-8") as file:
            for sample in samples:
                file.write(json.dumps(sample | {"format_version": _SAMPLES_VERSION}, ensure_ascii=False) + "\n")
        whole_text = {"instructor": None, "sentence": None, "score": None}
        rows = [
            {key: value for key, value in sample.items() if key != "sentences"} | sentence
            for sample in samples
            for sentence in sample["sentences"] or [whole_text]
        ]
        log_table(self._args, "sentence_scores", rows)
