"""`PPOTrainer`: the wiring from prompts to a loss."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, IterableDataset
from peft import PeftConfig, PeftModel
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, TrainerCallback
from transformers.trainer_utils import TrainOutput

from trl_ext.data.prompts import Prompt
from trl_ext.errors import UsageError
from trl_ext.evaluation.examiner import Examiner
from trl_ext.evaluation.report import Report
from trl_ext.evaluation.statistics import Examination
from trl_ext.generation.collector import Collector, Stream
from trl_ext.generation.episodes import Row
from trl_ext.generation.generator import Generator
from trl_ext.generation.inputs import build_prompt_encoder, load_model_and_tokenizer
from trl_ext.generation.pool import Factories
from trl_ext.generation.rollout import Rollout
from trl_ext.generation.tools import Tool
from trl_ext.models.loading import Policy
from trl_ext.models.positions import max_tokens
from trl_ext.models.ranks import RunningMeans
from trl_ext.models.scoring import written_tokens
from trl_ext.options.run import read_options
from trl_ext.ppo import own_loop
from trl_ext.ppo.batches import Buffer
from trl_ext.ppo.bridge import GRPOBridge
from trl_ext.ppo.collectors import FunctionCollector, VLLMCollector
from trl_ext.ppo.config import PPOConfig
from trl_ext.ppo.credit import CreditAssigner
from trl_ext.ppo.experience import Experience
from trl_ext.ppo.inputs import (
    Setting,
    build_environments,
    build_rewards,
    check_format,
    check_policy,
    check_train_dataset,
    check_trainable,
    default_examiner,
    fit_steps,
    longest_prompt,
    resolve_options,
)
from trl_ext.ppo.logs import RolloutLog, Throughput
from trl_ext.ppo.loss import PPOLoss
from trl_ext.ppo.models import PPOModels, SyncReference, check_optimizer, give_critic_its_group
from trl_ext.ppo.own_loop import Completion
from trl_ext.ppo.progress import Progress
from trl_ext.ppo.references import check_references, reference_batch, with_references
from trl_ext.ppo.resampling import Draw, replace_flat_groups
from trl_ext.ppo.sizing import fit_to_gpu
from trl_ext.ppo.stalls import StallWatch
from trl_ext.ppo.supervised import SupervisedStage, copy_for_training, plan_stage
from trl_ext.ppo.vllm_engine import VLLMEngine
from trl_ext.ppo.vllm_options import engines_length, within_vllms_context
from trl_ext.ppo.word_credit import word_scores
from trl_ext.rewards.combined import Gradebook
from trl_ext.runs.checkpoints import supervised_stage
from trl_ext.runs.restoring import load_weights
from trl_ext.runs.resuming import keeps_bf16
from trl_ext.training.evaluator import EvalData, Evaluator
from trl_ext.training.reward_faults import SaveOnRewardFault
from trl_ext.training.summarizing import as_prompts, fit_to_references
from trl_ext.training.tracking import log_table


class PPOTrainer(GRPOBridge):
    """PPO (Schulman et al. 2017) and its critic-free relatives, for causal and encoder-decoder models.

    Call `train` with data and rewards; or, with neither, call `generate` and `step` in a loop of your own.

    Args:
        model: A Hub id, a folder, or a loaded model, which may have a PEFT adapter.
        reward_funcs: One or a list of reward functions, instructors, verl's scorers, and reward models or their ids.
        args: The options.
        train_dataset: Rows with a "prompt", as text or as a chat; or with a "document" to summarize.
        eval_dataset: Such rows, or a dictionary of several sets of them.
        processing_class: The tokenizer. By default the model's own.
        reward_processing_classes: For each reward model, its tokenizer. By default its own.
        callbacks: Trainer's callbacks. A `LearnCallback` also sees each batch.
        optimizers: An optimizer and a scheduler, in place of those that `args` describe.
        quantization_config: For `from_pretrained`, where `model` is an id or a folder.
        peft_config: An adapter to train in place of the whole model.
        tools: Functions that the model may call.
        rollout_func: TRL's `rollout_func(prompts, trainer)`, which samples in the trainer's place.
        environment_factory: Makes an `Environment`, or one of TRL's; see docs/environments.md.
        examiner: What evaluation measures beside the rewards. By default, also ROUGE if there are references.
    """

    method, main_metric = "PPO", "reward"
    plotted: tuple[str, ...] = (
        *("completions/mean_length", "completions/clipped_ratio", "clip_ratio/region_mean"),
        *("value_loss", "explained_variance", "loss", "tokens_per_second"),
    )
    paper = {"title": "Proximal Policy Optimization Algorithms", "id": "1707.06347"}  # noqa: RUF012

    def __init__(
        self,
        model: str | Policy,
        reward_funcs: Any = None,
        args: PPOConfig | None = None,
        train_dataset: Dataset | IterableDataset | None = None,
        eval_dataset: EvalData = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        reward_processing_classes: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: PeftConfig | None = None,
        tools: Sequence[Tool] | None = None,
        rollout_func: Any = None,
        environment_factory: Factories = None,
        *,
        examiner: Examiner | None = None,
    ) -> None:
        args, has_environment = PPOConfig() if args is None else args, environment_factory is not None
        environments = build_environments(args, tools, rollout_func, environment_factory)
        loaded_from = str(model) if isinstance(model, str | Path) else ""
        loading = (quantization_config, args, keeps_bf16(loaded_from, peft_config, args))
        policy, tokenizer = load_model_and_tokenizer(loaded_from or model, processing_class, *loading)
        examiner = examiner or default_examiner(reward_funcs, train_dataset, eval_dataset)
        samples_plainly = not (environments.exist or rollout_func)
        has_adapter = peft_config is not None or isinstance(policy, PeftModel)
        setting = Setting(loaded_from, has_adapter, eval_dataset is not None, samples_plainly)
        args = resolve_options(args, policy, reward_funcs, train_dataset, examiner, setting)
        if samples_plainly:
            train_dataset = as_prompts(train_dataset, "train_dataset", tokenizer)
            fit_to_references(args, train_dataset, examiner.reference_column, tokenizer)
        self._supervised = None
        if stage_rows := plan_stage(args, policy, train_dataset, examiner, setting):
            start = loaded_from or copy_for_training(policy)
            self._supervised = SupervisedStage(start, stage_rows, examiner, tokenizer, peft_config, quantization_config)
        check_policy(policy, args, peft_config, environments.exist)
        encoder = replace(build_prompt_encoder(args, policy, tokenizer), may_be_empty=has_environment)
        encoder = within_vllms_context(encoder, args)
        self._rewards = build_rewards(
            reward_funcs, reward_processing_classes, args, environments.have_steps, environments.classes
        )
        self._has_data = train_dataset is not None or has_environment
        environments.require_chat(bool(tokenizer.chat_template), "the tokenizer has no chat template. Use a chat model")
        if train_dataset is not None or environments.have_tools:
            check_trainable(self._has_data, self._rewards)
        if environments.have_tools:
            encoder = replace(encoder, tools_for=environments.tools_for)
        rows = check_train_dataset(train_dataset, encoder, args, environments)
        self._rewards.check_rows(train_dataset)
        if args.sft_coef:
            check_references(train_dataset, examiner, environments.exist, "sft_coef")
        fixed_rows = rows if samples_plainly and train_dataset is not None else None
        longest = cache(partial(longest_prompt, fixed_rows, encoder, args, bool(rollout_func)))
        fit_to_gpu(
            args, policy, setting.has_adapter, len(fixed_rows) if isinstance(fixed_rows, Dataset) else 0, longest
        )
        fit_steps(args, train_dataset)
        super().__init__(
            policy,
            args,
            engines_length(args, max_tokens(policy, "decoder"), longest),
            reward_funcs=[reward.function for reward in self._rewards.rewards],
            train_dataset=rows,
            eval_dataset=eval_dataset,
            processing_class=tokenizer,
            callbacks=callbacks,
            optimizers=optimizers,
            peft_config=peft_config,
            rollout_func=rollout_func,
        )
        self._loaded_from += [loaded_from, args.critic_model_name_or_path]
        self.reward_func_names = self._rewards.names
        self._models = PPOModels(
            self.model, tokenizer, args, self.accelerator, loaded_from=loaded_from, new_adapter=peft_config
        )
        reference = self._models.reference
        self.ref_model = reference.runner if reference and reference.is_separate else None
        if reference and args.sync_ref_model:
            self.add_callback(SyncReference(reference))
        check_optimizer(self._models.critic, self.lr_scheduler, args)

        generator = Generator(self.model, encoder, args, self.accelerator, self._placed_model)
        check_format(generator, environments, self._rewards, next(iter(rows))["prompt"])
        episodes = (environments, args.turn_limit, args.keep_history)
        self._collector = self._local = Collector(generator, *episodes)
        self._single, engine = Collector(generator), None
        if args.use_vllm:
            engine = VLLMEngine(self, generator.fitted(args.sampling, next(iter(rows))["prompt"]))
            self.add_callback(engine)
            self._collector = VLLMCollector(engine, args.group_size, generator, *episodes)
            self._single = VLLMCollector(engine, 1, generator)
        if rollout_func:
            self._collector = FunctionCollector(self, engine, generator)
        evaluator = Evaluator(self._local, args, examiner, self._rewards)
        self._use_evaluator(evaluator, None if train_dataset is None else rows, eval_dataset)

        self._buffer, self._credit = Buffer(args), CreditAssigner(args, self.accelerator)
        self._loss = PPOLoss(args, self.accelerator, self._means)
        self._progress = Progress(args, self._buffer, self._credit, self._loss)
        self._rollout_log, self._throughput = RolloutLog(args, self.accelerator, self._means), Throughput(self._means)
        self._stalls = StallWatch(args, self.accelerator)
        for callback in (self._throughput, self._stalls, SaveOnRewardFault(self._rewards)):
            self.add_callback(callback)
        self._has_looped = False
        self._generations = 0
        """The calls of `generate` since the last rollout."""
        self._generated: dict[str, Completion] = {}

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """Train. `resume_from_checkpoint` defaults to the config's option of that name."""
        if not self._is_opening_loop:
            check_trainable(self._has_data, self._rewards)
            self._close_loop()
            self._has_looped = False
        self._buffer.position = self._buffer.remaining = 0
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._rewards.close()

    # The supervised stage

    @property
    def stage_callbacks(self) -> list[TrainerCallback]:
        """Add to this list the callbacks that should see the supervised stage."""
        return self._supervised.callbacks if self._supervised else []

    def _before_training(self, checkpoint: Path | None, resumes: bool) -> None:
        if not self._supervised:
            return
        if checkpoint:
            self._supervised_folder = supervised_stage(checkpoint.parent)
        elif not self.state.global_step:  # else it is a new run, from weights that have had the stage
            self._supervised_folder = self._supervised.train(self.args, resumes)
            load_weights(self.model, self._supervised_folder)
            for copy in self._models.frozen_copies:
                copy.follow_frozen_weights()
                copy.follow()

    def publish(self, report: Report) -> Report:
        if self._supervised and self.is_world_process_zero():
            log_table(self.args, "supervised_loss", self._supervised.losses)
        return super().publish(report)

    # A loop of the user's own

    def generate(self, prompts: Sequence[Prompt | Row]) -> list[Completion]:
        """Sample with the options of training. Each call draws anew.

        Args:
            prompts: Texts or chats; or rows with a "prompt", where `prompt_template` names other columns.

        Returns:
            One completion for each prompt, with its `text`, `ids` and `sentences`.
        """
        rows = own_loop.as_rows(prompts, self._local.generator.encoder)
        self._resume_loop()
        self._models.after_rollouts(self._progress.num_rollouts)
        stream, nlpo = replace(self._stream(len(rows)), first_turn=self._generations), self._models.nlpo
        self._generations += 1
        with self._signals.busy():
            rollout = self._single.collect(rows, self.args.sampling, stream, restrict=nlpo and nlpo.reader)
        completions = Completion.all_of(rollout, self.args.step_splitter)
        self._generated |= {each.text: each for each in completions}
        return completions

    @torch.enable_grad()
    def step(
        self, prompts: Sequence[Prompt | Row], completions: Sequence[Any], rewards: Sequence[Any]
    ) -> dict[str, float]:
        """Learn from one rollout, just as `train` would. Input that is refused changes nothing.

        Args:
            prompts: As for `generate`.
            completions: For each prompt, what `generate` returned, or text, or token ids.
            rewards: For each completion, a number, or a list with one for each of its sentences.

        Returns:
            The means over this step and all ranks of what training logs, such as `reward`, `kl` and `loss`.
        """
        rollout, grades = own_loop.as_rollout(
            prompts, completions, rewards, self._local.generator, self.args, self._generated
        )
        if not (self._loop or self._has_looped):
            self._start_loop()
        if not self._loop or self.state.global_step >= self.state.max_steps:
            raise UsageError(
                f"The run has ended at step {self.state.global_step}, by max_steps, a callback or finish(). To go on, "
                "make a new trainer with resume_from_checkpoint, and with room under any max_steps."
            )
        with self._signals.busy():
            self._local.generator.check_once([episode.prompt_ids for episode in rollout.episodes])
            self._models.after_rollouts(self._progress.num_rollouts)
            self._means.listener, self._buffer.position = RunningMeans(), 0
            self._learn_from(rollout, grades)
            return self._take_steps(self._buffer.remaining, self._progress.num_rollouts - 1)

    def finish(self) -> None:
        """End a loop of `step`s as `train` ends: a last evaluation and checkpoint, and the model of `keep_model`."""
        self._close_loop()

    def _resume_loop(self) -> None:
        """Before the weights are first used, they become those of `resume_from_checkpoint`."""
        has_begun = self._has_looped or self.is_in_train or self.state.global_step
        if self.args.resume_from_checkpoint and not has_begun:
            self._start_loop()

    def _start_loop(self) -> None:
        own_loop.check_options(self.args, self._local.has_environment or bool(self.rollout_func))
        self._open_loop()
        self._has_looped = True
        if self._buffer.remaining:  # the checkpoint lies inside a step
            with self._signals.busy():
                self._take_steps(self._buffer.remaining, self._progress.num_rollouts - 1)

    # One rollout

    def next_batch(self, rows: list[Row]) -> dict[str, Tensor]:
        if not self._buffer.remaining:
            self._models.after_rollouts(self._progress.num_rollouts)
            self._learn_from(*self._draw(rows))
        batch = self._buffer.next()
        self._throughput.add_tokens(int(written_tokens(batch).sum()) / self.num_iterations)
        return batch

    def _draw(self, rows: list[Row], attempt: int = 0) -> Draw:
        options = self._models.sampling_options(len(rows), self._collector.has_environment)
        rollout = self._collector.collect(rows, self.args.sampling, self._stream(len(rows), attempt), **options)
        inputs = rollout.reward_inputs(trainer_state=self.state, **({} if attempt else self._rollout_log.for_rewards))
        return rollout, self._rewards.grade(inputs)

    def _learn_from(self, rollout: Rollout, grades: Gradebook) -> None:
        args, first, is_new = self.args, (rollout, grades), None
        if args.dynamic_sampling_rounds:
            where = (self.train_dataset, self._progress.num_rollouts, args, self.accelerator)
            (rollout, grades), is_new = replace_flat_groups(first, self._draw, *where)
        experience = Experience.of(rollout, grades, args, self.processing_class.pad_token_id)
        if args.sft_coef:
            experience = with_references(experience, rollout, self._local.generator, self.examiner, args)
        if args.word_credit:
            by_word = word_scores(self._rewards, rollout, experience.mask.shape[1])
            experience = replace(experience, word_scores=by_word.to(args.device))
        if args.estimator.needs_greedy:
            experience = self._with_greedy_baseline(experience, rollout)
        experience, metrics = self._credit.assign(self._models.score(experience))
        self._rollout_log.add(*first, experience, metrics, self.state, is_new)
        self._stalls.see(experience)
        self._buffer.fill(experience.as_batch())
        self._loss.has_drifted = False
        self._progress.num_rollouts += 1
        self._generations, self._generated = 0, {}

    def _stream(self, count: int, attempt: int = 0) -> Stream:
        first = (attempt * self.args.world_size + self.args.process_index) * count
        return Stream.of_groups(
            self.args.seed, self._progress.num_rollouts, range(first, first + count), self.num_generations
        )

    def _with_greedy_baseline(self, experience: Experience, rollout: Rollout) -> Experience:
        rows = [episode.row for episode in rollout.episodes]
        greedy = self._local.collect(rows, replace(self.args.sampling, temperature=0.0), self._stream(len(rows)))
        totals = self._rewards.grade(greedy.reward_inputs(trainer_state=self.state)).totals().nan_to_num()
        cut_off = experience.cut_off.new_tensor([[episode.is_cut_off] for episode in greedy.episodes])
        return replace(experience, greedy_scores=totals[:, None].to(cut_off.device), greedy_cut_off=cut_off)

    # One update

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        self._is_skipping = self._loss.has_drifted and self._buffer.remaining > 0
        if self.args.max_policy_drift:
            self._means.add("skipped_updates", self._is_skipping)
        if self._is_warming_up:  # zero gradients alone would leave weight decay at work
            for group in self.optimizer.param_groups:
                if not group.get("is_critic"):
                    group["lr"] = 0.0
        if not self._is_skipping:
            loss = super().training_step(model, inputs, num_items_in_batch)
            if self._means.listener:
                self._means.listener.add("loss", loss.item(), self.accelerator.sync_gradients)
            return loss
        self.next_batch(inputs)
        self.accelerator.sync_gradients = False  # the optimizer does not step without it
        return torch.zeros((), device=self.args.device)

    def compute_loss(self, model: nn.Module, inputs: dict[str, Tensor], *_: Any, **__: Any) -> Tensor:
        self._learn_on_batch(inputs)
        trains_policy, parts, supervised = not self._is_warming_up, self.current_gradient_accumulation_steps, None
        if self.args.sft_coef:  # first, since DDP expects gradients for what the last pass used
            supervised = self._models.cross_entropy(model, reference_batch(inputs, self.args.pad_to_multiple_of))
        scores = self._models.score_policy(model, inputs, self.aux_loss_enabled, trains_policy)
        loss = self._loss.total(self._policy_loss(scores, inputs), scores, inputs, parts, trains_policy, supervised)
        return self._require_finite(loss)

    @property
    def _is_warming_up(self) -> bool:
        return bool(self.state.global_step < self.args.critic_warmup)

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        return give_critic_its_group(super().create_optimizer(model), self._models.critic, self.args)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self._show_completions(self._rollout_log.completions)
        if ("loss" in logs or "train_loss" in logs) and self.is_world_process_zero():
            self._rollout_log.write_samples(self.state.global_step)
        super().log(logs, start_time)

    # Evaluating

    def evaluate(
        self, eval_dataset: EvalData | str = None, ignore_keys: None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Complete every row once, with the `eval_*` settings, and log the rewards and what the Examiner measures.

        The outputs go to `predictions/<prefix>-step-<N>.jsonl` in `output_dir`. Training is not affected.
        """
        if not self._has_data:
            self._resume_loop()
        return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)

    def _examine(self, rows: Dataset, split: str) -> Examination:
        try:
            return super()._examine(rows, split)
        finally:
            if not self.is_in_train:
                self._rewards.close()

    # Saving and resuming

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        if not self._has_data:  # or the starting weights would replace the trained ones
            self._resume_loop()
        super().save_model(*args, **kwargs)

    def _save_beside_model(self, folder: Path) -> None:
        self._models.save_beside_policy(folder, self.args.should_save)

    def _weights_left_out(self) -> dict[str, Tensor]:
        return self._models.frozen_adapter_weights()

    def _save_run_state(self, folder: Path) -> None:
        super()._save_run_state(folder)
        self._progress.save(folder, self._rewards.names)
        for copy in self._models.frozen_copies:
            copy.save(folder, self.args.should_save)

    def _check_resumable(self, checkpoint: Path) -> None:
        if (began_with := read_options(checkpoint).get("sft_steps") or 0) != self.args.sft_steps:
            raise UsageError(f"{checkpoint} lies after a supervised stage of {began_with} steps. Leave out sft_steps.")
        self._models.check_resumable(checkpoint)
        super()._check_resumable(checkpoint)

    def _load_run_state(self, folder: Path, same_world_size: bool) -> None:
        self._progress.load(folder, self.state.global_step, self._rewards.names)
        for copy in self._models.frozen_copies:
            if self._supervised:
                copy.follow_frozen_weights()
            copy.load(folder)

    def _load_weights(self, folder: Path) -> None:
        super()._load_weights(folder)
        if self._models.critic and folder.parent != self._supervised_folder:
            self._models.critic.load(folder)
