"""`PPOTrainer`: the wiring from prompts to a loss."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset, IterableDataset
from peft import PeftConfig
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, TrainerCallback
from transformers.trainer_utils import TrainOutput

from trl_ext.data.files import fingerprint
from trl_ext.evaluation.examiner import Examiner
from trl_ext.generation.collector import Collector, Stream
from trl_ext.generation.environment import Environment
from trl_ext.generation.episodes import Row
from trl_ext.generation.generator import Generator
from trl_ext.generation.rollout import Rollout
from trl_ext.models.loading import Policy
from trl_ext.models.ranks import own_rows
from trl_ext.models.scoring import written_tokens
from trl_ext.ppo.batches import Buffer
from trl_ext.ppo.bridge import GRPOBridge
from trl_ext.ppo.collectors import FunctionCollector, VLLMCollector
from trl_ext.ppo.config import PPOConfig
from trl_ext.ppo.credit import CreditAssigner
from trl_ext.ppo.experience import Experience
from trl_ext.ppo.inputs import build_rewards, check_arguments, check_policy, check_train_dataset
from trl_ext.ppo.logs import RolloutLog, Throughput
from trl_ext.ppo.loss import PPOLoss
from trl_ext.ppo.models import PPOModels, SyncReference
from trl_ext.ppo.optimizer import check_optimizer, give_critic_its_group
from trl_ext.ppo.progress import Progress
from trl_ext.rewards.combined import Gradebook
from trl_ext.training.evaluator import EvalData, Evaluator
from trl_ext.training.text_inputs import build_prompt_encoder, load_model_and_tokenizer


class PPOTrainer(GRPOBridge):
    """PPO and its critic-free relatives, for causal and encoder-decoder models.

    The arguments are `trl.GRPOTrainer`'s, but for `tools`. Among `reward_funcs`, an `Instructor` is paid sentence by
    sentence, and a verl `compute_score` function is called as verl calls it. `environment_factory` makes an
    `Environment`, for episodes of several turns; then `reward_funcs` and the data's prompts are optional.
    `examiner` chooses what evaluation measures beside the reward.
    """

    method = "PPO"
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
        tools: Any = None,
        rollout_func: Any = None,
        environment_factory: Callable[[], Environment] | None = None,
        *,
        examiner: Examiner | None = None,
    ) -> None:
        args, has_environment = PPOConfig() if args is None else args, environment_factory is not None
        check_arguments(args, tools, rollout_func, environment_factory)
        self._rewards = build_rewards(reward_funcs, reward_processing_classes, args, has_environment)
        loaded_from = str(model) if isinstance(model, str | Path) else ""
        policy, tokenizer = load_model_and_tokenizer(loaded_from or model, processing_class, quantization_config, args)
        check_policy(policy, args, peft_config, has_environment)
        encoder = replace(build_prompt_encoder(args, policy, tokenizer), may_be_empty=has_environment)
        rows = check_train_dataset(train_dataset, encoder, args, has_environment)
        super().__init__(
            policy,
            args,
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
        generator.steps_are_collective |= self._models.sampling_gathers_weights
        self.eos_token_ids[:] = generator.fitted(args.sampling, next(iter(rows))["prompt"]).stop_ids  # for vLLM
        self._collector = self._local = Collector(generator, environment_factory, args.max_turns, args.keep_history)
        if rollout_func or args.use_vllm:
            self._collector = (FunctionCollector if rollout_func else VLLMCollector)(generator, self, args.group_size)
        train_data = None if train_dataset is None else fingerprint(rows)
        self.evaluator = Evaluator(self._local, args, examiner, self._rewards, train_data)
        self.eval_dataset, self._written = self.evaluator.for_trainer(eval_dataset), self.evaluator.written
        self.examiner = self.evaluator.examiner

        self._buffer, self._credit = Buffer(args), CreditAssigner(args, self.accelerator)
        self._loss = PPOLoss(args, self.accelerator, self._means)
        self._progress = Progress(args, self._buffer, self._credit, self._loss)
        self._rollout_log, self._throughput = RolloutLog(args, self.accelerator, self._means), Throughput(self._means)
        self.add_callback(self._throughput)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """Train. `resume_from_checkpoint` defaults to the config's option of that name."""
        self._buffer.position = self._buffer.remaining = 0
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._rewards.close()

    # One rollout

    def next_batch(self, rows: list[Row]) -> dict[str, Tensor]:
        if not self._buffer.remaining:
            self._models.after_rollouts(self._progress.num_rollouts)
            options = self._models.sampling_options(self._collector.has_environment)
            rollout = self._collector.collect(rows, self.args.sampling, self._stream(len(rows)), **options)
            inputs = rollout.reward_inputs(trainer_state=self.state, **self._rollout_log.for_rewards)
            self._learn_from(rollout, self._rewards.grade(inputs))
        batch = self._buffer.next()
        self._throughput.add_tokens(int(written_tokens(batch).sum()) / self.num_iterations)
        return batch

    def _learn_from(self, rollout: Rollout, grades: Gradebook) -> None:
        experience = Experience.of(rollout, grades, self.args, self.processing_class.pad_token_id)
        experience = self._models.score(experience)
        if self.args.estimator.needs_greedy:
            experience = self._with_greedy_baseline(experience, rollout)
        experience, metrics = self._credit.assign(experience)
        self._rollout_log.add(rollout, grades, experience, metrics, self.state)
        self._buffer.fill(experience.as_batch())
        self._loss.has_drifted = False
        self._progress.num_rollouts += 1

    def _stream(self, count: int) -> Stream:
        """A group's episodes share their environment's seed."""
        number, own = self._progress.num_rollouts, own_rows(self.accelerator, count)
        places = range(own.start, own.stop)
        groups = [np.random.SeedSequence([self.args.seed, number, place // self.num_generations]) for place in places]
        return Stream(number, places, [int(group.generate_state(1)[0]) for group in groups])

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
            return super().training_step(model, inputs, num_items_in_batch)
        self.next_batch(inputs)
        self.accelerator.sync_gradients = False  # the optimizer does not step without it
        return torch.zeros((), device=self.args.device)

    def compute_loss(self, model: nn.Module, inputs: dict[str, Tensor], *_: Any, **__: Any) -> Tensor:
        self._learn_on_batch(inputs)
        trains_policy, parts = not self._is_warming_up, self.current_gradient_accumulation_steps
        scores = self._models.score_policy(model, inputs, self.aux_loss_enabled, trains_policy)
        loss = self._loss.total(self._policy_loss(scores, inputs), scores, inputs, parts, trains_policy)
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
        try:
            return self.evaluator.evaluate(self, eval_dataset, metric_key_prefix)
        finally:
            if not self.is_in_train:
                self._rewards.close()

    def comparison(self, split: str = "eval") -> dict[str, Any]:
        """The metrics of step 0 as "before", the latest as "after", and each paired 95% interval under "gain"."""
        return self.evaluator.comparison(split)

    # Saving and resuming

    def _save_beside_model(self, folder: Path) -> None:
        self._models.save_beside_policy(folder, self.args.should_save)

    def _weights_left_out(self) -> dict[str, Tensor]:
        return self._models.frozen_adapter_weights()

    def _save_run_state(self, folder: Path) -> None:
        self.evaluator.save(folder)
        self._progress.save(folder)
        for copy in self._models.frozen_copies:
            copy.save(folder, self.args.should_save)

    def _check_resumable(self, checkpoint: Path) -> None:
        self._models.check_resumable(checkpoint)
        super()._check_resumable(checkpoint)
        self.evaluator.check_resumable(checkpoint)

    def _load_run_state(self, folder: Path, same_world_size: bool) -> None:
        self.evaluator.load(folder)
        self._progress.load(folder, self.state.global_step)
        for copy in self._models.frozen_copies:
            copy.load(folder)

    def _load_weights(self, folder: Path) -> None:
        super()._load_weights(folder)
        if self._models.critic:
            self._models.critic.load(folder)
