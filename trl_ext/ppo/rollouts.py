"""The half of `PPOTrainer` that makes a rollout: prompts → samples → scores → token rewards → advantages."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.functional import pad
from trl import GRPOTrainer

from trl_ext.data.prompts import Prompt, prompt_text
from trl_ext.functional.masked import masked, masked_mean
from trl_ext.generation.decoding import Decoding
from trl_ext.ppo.batches import EpochSampler, by_prompt_length, is_mostly_prompts, take_rows, trim
from trl_ext.ppo.credit import CreditAssigner, ScoredRollout
from trl_ext.ppo.episodes import Episode
from trl_ext.ppo.models import PPOModels
from trl_ext.rewards.combined import Gradebook, RewardSet
from trl_ext.rewards.managers import RewardInputs
from trl_ext.rewards.texts import Answer, Written
from trl_ext.training.examined import ExaminedTrainer
from trl_ext.training.ranks import gather_rows, on_any_rank, own_rows

_ROUNDING = 2e-4  # between float32 log-probabilities from sampling and from one pass


@dataclass
class _Draft:
    """What TRL's steps produce on the way to a rollout, and do not hand back."""

    rows: list[dict[str, Any]] = field(default_factory=list)
    prompt_ids: list[list[int]] = field(default_factory=list)
    completion_ids: list[list[int]] = field(default_factory=list)
    own_positions: list[list[int]] = field(default_factory=list)
    """For each completion, where the tokens stand that the policy wrote, and not an environment."""
    answers: list[Written] = field(default_factory=list)
    cut_off: list[bool] = field(default_factory=list)
    episodes: list[Episode] = field(default_factory=list)
    encoder_states: Tensor | None = None
    sampled_scores: dict[str, Tensor] = field(default_factory=dict)
    candidates: Tensor | None = None
    gradebook: Gradebook = field(default_factory=lambda: Gradebook({}, []))


class RolloutTrainer(ExaminedTrainer, GRPOTrainer):
    """Overrides the steps of TRL's `_generate_and_score_completions`, and adds per-token credit to its result."""

    _models: PPOModels
    _rewards: RewardSet
    _credit: CreditAssigner

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._num_rollouts = 0
        self._sampler: EpochSampler | None = None
        self._draft = _Draft()
        self._new_rollout: dict[str, Any] | None = None
        self._samples: list[dict[str, Any]] = []

    def _get_train_sampler(self, dataset: Dataset | None = None) -> EpochSampler:
        trl = super()._get_train_sampler(dataset)
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        sizes = (trl.mini_repeat_count, trl.batch_size, trl.repeat_count)
        self._sampler = EpochSampler(trl.data_source, *sizes, trl.shuffle, seed)
        return self._sampler

    def _run_epoch(self, model: Any, epoch: int, **kwargs: Any) -> None:
        if self._sampler is not None:  # Trainer's own call does not reach it in a resumed epoch on several ranks
            self._sampler.set_epoch(epoch)
        super()._run_epoch(model=model, epoch=epoch, **kwargs)

    def _prepare_inputs(self, generation_batch: Any) -> dict[str, Any]:
        inputs = super()._prepare_inputs(generation_batch)
        rollout, self._new_rollout = self._new_rollout, None
        # TRL has shuffled the rows and sorted them by completion length, which is the better plan for short prompts.
        if rollout and self.model.training and is_mostly_prompts(rollout):
            parts = by_prompt_length(rollout, len(inputs["prompt_ids"]))
            self._buffered_inputs: Any = [take_rows(rollout, parts[index]) for index in torch.randperm(len(parts))]
            inputs = self._buffered_inputs[self._step % self.args.steps_per_generation]
        return trim(inputs, self.pad_to_multiple_of)

    # Sampling

    def _tokenize_prompts(self, prompts: list[Prompt]) -> tuple[list[list[int]], None, dict[str, Any]]:
        return self._prompt_encoder.encode(prompts), None, {}

    def _generate_single_turn(self, prompt_ids: list[list[int]], *args: Any, **kwargs: Any) -> Any:
        if self.use_vllm:
            return super()._generate_single_turn(prompt_ids, *args, **kwargs)
        rows = own_rows(self.accelerator, len(prompt_ids))
        seeds = [(self._num_rollouts, row) for row in range(rows.start, rows.stop)]
        nlpo = self._models.nlpo
        how = self._models.scores_from_sampling() if self._needs_model_scores else {}
        how["with_candidates"] = bool(self.args.keep_sampling_mask and self.args.top_k)
        with self._writing() as model:
            samples = self._complete(model, prompt_ids, self._sampling(), seeds, restrict=nlpo and nlpo.reader, **how)
        self._draft.sampled_scores, self._draft.candidates = samples.scores, samples.candidates
        if self.args.freeze_encoder:
            self._draft.encoder_states = samples.encoder_states
        return samples.completion_ids, None, None

    def _sampling(self) -> Decoding:
        names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
        settings = {name: getattr(self.args, name) for name in names} | {"top_k": self.args.top_k or 0}
        return self._decoding(self.args.generation_kwargs, max_new_tokens=self.args.max_completion_length, **settings)

    def _steps_are_collective(self) -> bool:
        nlpo = self._models.nlpo
        return super()._steps_are_collective() or bool(self._dist.is_zero3 and nlpo and nlpo.copy.is_separate)

    def _generate(self, prompts: list[Prompt]) -> Any:
        generated = super()._generate(prompts)
        draft = self._draft
        draft.prompt_ids, draft.completion_ids, env_masks = generated[:3]
        if not self._is_model_checked:  # vLLM or a `rollout_func` wrote these, and we still score them
            with self._writing() as model:
                self._check_model(model, draft.prompt_ids)
        for row, ids in enumerate(draft.completion_ids):
            own = [index for index in range(len(ids)) if env_masks is None or env_masks[row][index]]
            draft.own_positions.append(own)
        self._read_completions()
        return generated

    def _read_completions(self) -> None:
        draft = self._draft
        for prompt_ids, ids, own in zip(draft.prompt_ids, draft.completion_ids, draft.own_positions, strict=True):
            draft.answers.append(Answer(self.processing_class, prompt_ids, [ids[index] for index in own]))
        draft.cut_off = self._cut_off(draft.completion_ids)

    # Scoring

    def _rollout_reward_inputs(self, completions: Any, **extra: Any) -> RewardInputs:
        draft = self._draft
        texts = [answer.text for answer in draft.answers]
        extra |= {"completion_ids": draft.completion_ids, "trainer_state": self.state}
        return RewardInputs.of(draft.rows, completions, texts, **extra)

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any) -> Tensor:
        loggers = {"log_metric": self._log_metric, "log_extra": self._log_completion_extra}
        outputs = self._rollout_reward_inputs(completions, **loggers)
        gradebook = self._draft.gradebook = self._rewards.grade(outputs)
        for name, grading in gradebook.gradings.items():
            for key, value in (item for side in grading.side_values for item in side.items()):
                # Failures are counted for a rollout, and other values averaged over rows.
                count = 1 / self.args.generation_batch_size if key == "failures" else 1
                self._means.add(f"rewards/{name}/{key}", value, count)
        self._samples = [
            {"row": outputs.rows[row], "prompt": prompt_text(prompts[row]), "completion": outputs.answers[row]}
            | {"reward": total, "sentences": gradebook.sentence_rows(row)}
            for row, total in enumerate(gradebook.totals()[: self.args.num_logged_samples].tolist())
        ]
        return self.accelerator.gather(gradebook.per_function().to(self.accelerator.device))

    def _score_outputs(self, outputs: RewardInputs) -> list[dict[str, Any]]:
        records, gradebook = super()._score_outputs(outputs), self._rewards.grade(outputs)
        for row, (record, total) in enumerate(zip(records, gradebook.totals(), strict=True)):
            record["scores"]["reward"] = None if total.isnan() else total.item()
            if len(gradebook.gradings) > 1:
                record["scores"] |= {f"rewards/{name}": g.grades[row].total for name, g in gradebook.gradings.items()}
            for name, grading in gradebook.gradings.items():
                record["scores"] |= {f"rewards/{name}/{key}": value for key, value in grading.side_values[row].items()}
            record["sentences"] = gradebook.sentence_rows(row)
        return records

    @property
    def _needs_model_scores(self) -> bool:
        """Not when one optimizer step learns from a whole rollout, and computes the same log-probabilities itself."""
        is_on_policy = self.args.gradient_accumulation_steps % self.args._micro_steps_per_rollout == 0
        return not is_on_policy or bool(self._models.critic or self._models.reference)

    def _model_scores(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        if not self._needs_model_scores:
            return {}
        mask = batch["completion_mask"]

        def fitted(per_token: Tensor) -> Tensor:
            return pad(per_token, (0, mask.shape[1] - per_token.shape[1]))

        known = {name: masked(fitted(each), mask) for name, each in self._draft.sampled_scores.items()}
        parts = by_prompt_length(batch, self.args.per_device_train_batch_size)
        trimmed = (trim(take_rows(batch, rows), self.pad_to_multiple_of) for rows in parts)
        scored = [self._models.score_rollout(part, known) for part in trimmed]
        in_order = torch.cat(parts).argsort()
        scores = known | {name: torch.cat([fitted(part[name]) for part in scored])[in_order] for name in scored[0]}
        if "ref_logps" in scores and torch.allclose(scores["logps"], scores["ref_logps"], atol=_ROUNDING, rtol=0):
            scores["logps"] = scores["ref_logps"]  # or, while nothing is rewarded, Adam would follow the rounding
        return scores

    def _greedy_totals(self) -> tuple[Tensor, list[bool]]:
        """The reward of each prompt's greedy completion, and whether that was cut off."""
        prompt_ids, greedy = self._draft.prompt_ids, replace(self._sampling(), temperature=0.0)
        with self._writing() as model:
            ids = self._complete(model, prompt_ids, greedy, [()] * len(prompt_ids)).completion_ids
        return self._rewards.grade(self._reward_inputs(self._draft.rows, prompt_ids, ids)).totals(), self._cut_off(ids)

    def _cut_off(self, completion_ids: list[list[int]]) -> list[bool]:
        """Unlike TRL, we do not take a pad that was sampled at the limit for a stop."""
        return [ids[-1] not in self._stop_ids for ids in completion_ids]

    # Credit

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        nlpo = self._models.nlpo
        if nlpo and self._num_rollouts and self._num_rollouts % self.args.nlpo_refresh_rollouts == 0:
            nlpo.copy.follow()
        draft = self._draft = _Draft(rows=inputs)
        batch: dict[str, Any] = super()._generate_and_score_completions(inputs)
        del batch["advantages"]  # GRPO's, one a completion
        if "tool_mask" in batch:
            batch["policy_mask"] = batch["completion_mask"] * batch["tool_mask"]
        if draft.encoder_states is not None:
            missing = batch["prompt_ids"].shape[1] - draft.encoder_states.shape[1]
            batch["encoder_states"] = pad(draft.encoder_states, (0, 0, 0, missing))

        device, (count, width) = self.accelerator.device, batch["completion_ids"].shape
        if draft.candidates is not None:
            batch["sampling_mask"] = pad(draft.candidates, (0, 0, 0, width - draft.candidates.shape[1]), value=-1)
        scores, ends = draft.gradebook.on_tokens(draft.answers, draft.own_positions, width, self.args.sentence_credit)
        is_scored = ~draft.gradebook.totals().isnan().to(device)
        mask = batch.get("policy_mask", batch["completion_mask"]) * is_scored[:, None]
        own = {
            "mask": mask,
            "scores": scores,
            "sentence_ends": ends.long(),
            "cut_off": torch.tensor(draft.cut_off).float()[:, None],
        }
        own |= self._model_scores(batch)
        if self.args.estimator.needs_greedy:
            totals, cut_off = self._greedy_totals()
            own["greedy_scores"] = totals.nan_to_num()[:, None]
            own["greedy_cut_off"] = torch.tensor(cut_off).float()[:, None]
        rollout = ScoredRollout(**{name: gather_rows(self.accelerator, x.to(device)) for name, x in own.items()})
        credit, metrics = self._credit.assign(rollout)

        rows = own_rows(self.accelerator, count)
        batch |= {name: tensor[rows, :width] for name, tensor in credit.items()}
        names_in_trl = {"logps": "old_per_token_logps", "ref_logps": "ref_per_token_logps", "values": "values"}
        batch |= {key: own[name] for name, key in names_in_trl.items() if name in own}
        # TRL leaves out of the loss what `tool_mask` does not mark.
        trained = rollout.mask * (rollout.cut_off == 0) if self.args.mask_truncated_completions else rollout.mask
        batch |= {"tool_mask": trained[rows, :width], "num_items_in_batch": trained.sum()}
        self._log_rollout(rollout, credit["advantages"], metrics)
        self._num_rollouts += 1
        self._draft, self._new_rollout = _Draft(), batch
        return batch

    def _log_rollout(self, rollout: ScoredRollout, advantages: Tensor, metrics: dict[str, float]) -> None:
        logged = self._metrics["train"]
        logged["completions/clipped_ratio"][-1] = rollout.cut_off.mean().item()
        if self.num_generations == 1:
            del logged["frac_reward_zero_std"]
        for name, value in metrics.items():
            logged[name].append(value)
        self._logs["advantages"].extend(masked_mean(advantages, rollout.mask, dim=1).tolist())  # pushes GRPO's out
        if not rollout.mask.any():
            warnings.warn(
                "Every reward returned None for a whole rollout, so nothing is learned from it.", stacklevel=1
            )
        elif not on_any_rank(self.accelerator, any(answer.text.strip() for answer in self._draft.answers)):
            warnings.warn(
                "Every completion of a rollout is empty. Check that saying nothing earns less than an answer "
                "(trl-ext check), or set min_new_tokens in generation_kwargs.",
                stacklevel=1,
            )
