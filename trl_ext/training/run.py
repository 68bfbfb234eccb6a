"""The base of every trainer here: a run that can be stopped at any moment without losing work.

Every private name of `Trainer` that we use stands in this file.
"""

import logging
import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import PreTrainedTokenizerBase, PrinterCallback, ProgressCallback, TrainerControl, TrainingArguments
from transformers.trainer import SCHEDULER_NAME, TRAINING_ARGS_NAME
from transformers.trainer_utils import SaveStrategy, TrainOutput
from trl.trainer.base_trainer import _BaseTrainer

from trl_ext.callbacks import ask_callbacks
from trl_ext.errors import UsageError, worded
from trl_ext.models.precision import keep_master_weights, match_partitioned_weights
from trl_ext.models.ranks import RunningMeans, on_any_rank
from trl_ext.models.weights import embeddings_hidden, is_partitioned
from trl_ext.options.defaults import describe_defaults
from trl_ext.options.fields import overridden
from trl_ext.options.run import read_options
from trl_ext.publishing import hub
from trl_ext.runs import checkpoints, locks, restoring, resuming
from trl_ext.runs.interrupts import SaveOnSignal
from trl_ext.runs.output_folder import OutputFolder
from trl_ext.training.divergence import diverged, guard_steps
from trl_ext.training.fsdp import set_up_fsdp, upcasting_shards
from trl_ext.training.loops import ENDLESS, Loop, LoopIsOpen, check_open_ended
from trl_ext.training.memory import memory_advice
from trl_ext.training.tracking import start_wandb

logger = logging.getLogger(__name__)

_ON_ONE_GPU = (
    "Training on one GPU of %d. To use them all, start the run with `trl-ext launch`, or with `accelerate launch "
    "--multi_gpu --num_processes %d`."
)


class RunTrainer(_BaseTrainer):
    """Adds whole-or-ignored checkpoints, saving on signals, `on_learn_on_batch` and a W&B run that survives a resume.

    List it before the TRL trainer among a trainer's bases; its `args` must be `RunOptions`. A subclass keeps state of
    its own through `_save_run_state` and `_load_run_state`.
    """

    control: TrainerControl
    method: str
    """Its name in model cards, as is `paper`."""
    paper: Mapping[str, str] = MappingProxyType({})
    _taken_step: int | None = None
    _saves_renamed_weights = True
    """Whether the model's `save_pretrained` gives weights the names that they were published with."""

    def __init__(self, model: nn.Module, args: TrainingArguments, **arguments: Any) -> None:
        if args.n_gpu > 1:  # Trainer would use DataParallel
            logger.warning(_ON_ONE_GPU, args.n_gpu, args.n_gpu)
            args._n_gpu = 1
        self._name, self._paper = self.method, dict(self.paper)
        self._tag_names = ["trl", "trl_ext", self.method.lower()]
        super().__init__(model=model, args=args, **arguments)
        set_up_fsdp(self.accelerator, self.is_fsdp_enabled, args.asks_for_fsdp)
        self._upcasts_shards = self.is_fsdp_enabled and args.bf16 and not isinstance(self.model, PeftModel)
        if not self._upcasts_shards:
            keep_master_weights(self.model, args)
        if getattr(self.model, "dtype", None) == torch.bfloat16:  # for a resume, and for `predict`
            args.of_the_data |= {"dtype": "bfloat16", "bf16": args.mixed_precision == "bf16"}
        self._loaded_from: list[str | None] = [getattr(self.model, "name_or_path", None)]
        self._written: set[Path] = set()
        """Results that this trainer wrote before training, which clearing an earlier run must spare."""
        self._optimizer_settings: list[dict[str, Any]] = []
        self._means = RunningMeans()
        self._wandb_id: str | None = None
        self._has_lock = self._is_opening_loop = self._is_named = False
        self._loop: Loop | None = None
        self._is_skipping = False
        """Whether the present optimizer step has no gradient, and is left out."""
        self.folder, self._signals = OutputFolder(args), SaveOnSignal(self.accelerator, self._ensure_checkpoint)
        self.add_callback(self._signals)
        self._reports: dict[tuple[int, int], dict[str, Any]] = {}
        """By the step of the weights, and the step that the run had come to."""
        if args.chosen and self.is_world_process_zero():
            print(describe_defaults(args.chosen), flush=True)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """Train. `resume_from_checkpoint` defaults to the config's option of that name."""
        request = self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        with locks.locked_for_all_ranks(self.folder.path), overridden(self, _has_lock=True):
            checkpoint = checkpoints.resolve_resume(request, self.folder.path)
            if checkpoint:
                self._check_resumable(checkpoint)
            self.folder.check(checkpoint, self._loaded_from)
            self._begin_run(checkpoint)
            self._is_named, self._taken_step, self._reports = checkpoints.is_named(request, checkpoint), None, {}
            if not checkpoint:
                self._claim_output_dir(None)
            self._before_training(checkpoint, str(request).lower() not in ("none", "false"))
            run_id = checkpoints.read_manifest(checkpoint)["wandb_id"] if checkpoint else None
            self._wandb_id = start_wandb(self.args, run_id)
            with self._signals.listening(), self._signals.busy(), memory_advice(self.args):
                return super().train(str(checkpoint) if checkpoint else None, *args, **kwargs)

    def _begin_run(self, checkpoint: Path | None) -> None:
        """Called on every rank once the run is accepted, before anything changes."""

    def _before_training(self, checkpoint: Path | None, resumes: bool) -> None:
        """Called on every rank. Without a checkpoint, the folder is this run's by now."""

    def _end_run(self) -> None:
        """Called on every rank after the last step, before the trackers hear of the end."""
        if self.args.save_strategy != "no":  # or a job that is started again would go back to an earlier step
            self._ensure_checkpoint()
        self._signals.stop_if_asked()

    def _finalize_training(self, *args: Any, **kwargs: Any) -> TrainOutput:
        self._end_run()
        # Trainer would choose a best model of its own, and delete the last checkpoint in favour of that one's.
        with (
            overridden(self.args, load_best_model_at_end=False, save_total_limit=None),
            hub.without_final_artifact(self),
        ):
            return super()._finalize_training(*args, **kwargs)

    def _validate_args(self) -> None:
        # Trainer would ask for a metric_for_best_model. Without one, the keeper goes by the task's main metric.
        with overridden(self.args, metric_for_best_model=self.args.metric_for_best_model or "main"):
            super()._validate_args()

    def _determine_best_metric(self, *_: Any, **__: Any) -> bool:
        return bool(self.state.best_global_step == self.state.global_step)  # as the keeper has set it

    @contextmanager
    def _writing_to(self, folder: Path) -> Iterator[None]:
        """Unless it is the folder of another live run. One rank may call this alone."""
        needs_lock = self.is_world_process_zero() and not self._has_lock
        with (
            locks.locked(folder) if needs_lock else nullcontext(),
            overridden(self, _has_lock=True),
            self._signals.busy(),
        ):
            yield

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model, with its report if it has one. It never takes the place of another run's, or a later one."""
        folder, steps = Path(output_dir or self.args.output_dir), self.state.global_step
        report = self._reports.get((self.weights_step, steps))
        with self._writing_to(folder):
            with self.folder.replacing_model(folder, self.weights_step, steps, report, not self.is_in_train) as draft:
                self.write_model(draft)
            if self.args.push_to_hub and not _internal_call:
                self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def save_without_push(self) -> None:
        self.save_model(_internal_call=True)

    def write_model(self, folder: str | Path, **_: Any) -> None:
        """Into a folder that is still unfinished."""
        super().save_model(str(folder), _internal_call=True)

    @property
    def weights_step(self) -> int:
        """The step that the weights come from."""
        return int(self.state.global_step if self._taken_step is None else self._taken_step)

    def _placed_model(self) -> nn.Module:
        """The model in its wrapper, and on its device: DeepSpeed and FSDP move it only in `train`."""
        if not (self.is_in_train or self.state.global_step or self.is_model_parallel or is_partitioned(self.model)):
            self._move_model_to_device(self.model, self.args.device)
        return self.model_wrapped

    def _claim_output_dir(self, checkpoint: Path | None) -> None:
        """The first change to the folder. A resumed run makes it once all is loaded, so a refusal costs nothing."""
        self.accelerator.wait_for_everyone()  # every rank has looked before one writes
        self.folder.claim(checkpoint, self._is_named, keep=self._written)
        self.accelerator.wait_for_everyone()

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if self._is_opening_loop:
            raise LoopIsOpen(kwargs)
        # Trainer would take one step too many when it resumes from a run's last checkpoint.
        if self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
        else:
            super()._run_epoch(*args, **kwargs)

    # A loop of the user's own

    def _open_loop(self) -> None:
        """Start or resume a run just as `train` does, and stop before its first batch."""
        check_open_ended(self.args)
        lock = locks.lock_while_referenced(Path(self.args.output_dir))
        if self.args.max_steps < 0 and self.pop_callback(ProgressCallback):  # a bar needs an end
            self.add_callback(PrinterCallback)
        try:
            with overridden(self, _is_opening_loop=True):
                self.train()
        except LoopIsOpen as opened:
            signals = ExitStack()
            signals.enter_context(self._signals.listening())
            self._loop = Loop(opened.args[0], lock, signals)
            iter(DataLoader(TensorDataset(torch.zeros(1))))  # takes a random number, as in `train`: both shuffle alike
            if self._loop.arguments["resume_from_checkpoint"]:
                self._load_rng_state(self._loop.arguments["resume_from_checkpoint"])

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> tuple[Any, ...]:
        if not self._is_opening_loop:
            return tuple(super().set_initial_training_values(args, dataloader))
        steps = args.max_steps if args.max_steps > 0 else sys.maxsize
        return 1, sys.maxsize, 0, 0, self.get_total_train_batch_size(args), sys.maxsize, steps

    def _take_steps(self, micro_batches: int, epoch: int) -> dict[str, float]:
        """One epoch of Trainer's own loop, which ends with an optimizer step. Gives the means of what it logs."""
        loop, state = self._loop, self.state
        assert loop is not None
        if not loop.is_in_epoch:
            self.control = self.callback_handler.on_epoch_begin(self.args, state, self.control)
        loop.is_in_epoch = False
        steps = -(-micro_batches // self.args.gradient_accumulation_steps)
        sizes = {"steps_in_epoch": micro_batches, "num_update_steps_per_epoch": steps}
        loader = {"train_dataloader": [[]] * micro_batches, "epoch": epoch, "resume_from_checkpoint": None}
        with memory_advice(self.args):
            self._run_epoch(**loop.arguments | sizes | loader)
        metrics = self._means.listener.flush() if self._means.listener else {}
        if self.control.should_training_stop:
            self._close_loop()
        return metrics

    def _close_loop(self) -> None:
        loop, self._loop, self._means.listener = self._loop, None, None
        if loop is not None:
            samples = self.get_total_train_batch_size(self.args) * self.state.max_steps
            try:
                with self._signals.busy():
                    self._finalize_training(None, samples, loop.arguments["start_time"])
            finally:
                loop.stop_listening()

    # Learning

    def _learn_on_batch(self, batch: dict[str, Any]) -> None:
        """Send `on_learn_on_batch`, and keep its numbers for the next log."""
        for key, value in ask_callbacks(self, batch).items():
            self._means.add(f"custom_metrics/{key}", value)

    def _require_finite(self, loss: Tensor) -> Tensor:
        """Stop every rank before a non-finite loss is backpropagated."""
        if on_any_rank(self.accelerator, ~loss.detach().isfinite()):
            raise diverged("loss", self.state.global_step + 1)
        return loss

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        return 0.0 if self._is_skipping else super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        if self._is_skipping:
            return None
        norm = super()._get_grad_norm(model, grad_norm=grad_norm)
        is_finite = self.deepspeed.was_step_applied() if self.is_deepspeed_enabled else math.isfinite(float(norm))
        if not is_finite and self.accelerator.mixed_precision != "fp16":  # whose scaler skips such steps, by design
            raise diverged("gradient", self.state.global_step + 1)
        if self._means.listener and norm is not None:
            self._means.listener.add("grad_norm", float(norm))
            self._means.listener.add("learning_rate", self._get_learning_rate())
        return norm

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs or "train_loss" in logs:
            logs.update(self._means.flush())
        super().log(logs, start_time)

    # The Hub

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        with hub.creating_repository(self):
            super().init_hf_repo(token, private)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        """Save, and upload the model, its tokenizer, a card and the report. The arguments are Trainer's."""
        return hub.save_and_push(self, self._saved_tokenizer(), *args, **kwargs)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        hub.push_checkpoint(self, self._saved_tokenizer(), self._model_to_push(Path(checkpoint_folder)))

    def _model_to_push(self, checkpoint: Path) -> Path:
        return checkpoint

    def _saved_tokenizer(self) -> PreTrainedTokenizerBase | None:
        return self.processing_class

    # Saving and resuming

    def _save_run_state(self, folder: Path) -> None:
        """Write what Trainer does not know of into a checkpoint. Called on every rank."""

    def _load_run_state(self, folder: Path, same_world_size: bool) -> None:
        """Read back what `_save_run_state` wrote, once model and optimizer are ready. Called on every rank."""

    def _weights_left_out(self) -> dict[str, Tensor]:
        """What a sharded model's gathered weights lack. Called on every rank that saves."""
        return {}

    def _save_beside_model(self, folder: Path) -> None:
        """Write what goes with every saved model, and not with checkpoints alone."""

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None) -> None:
        folder, left_out = Path(output_dir or self.args.output_dir), self._weights_left_out()
        super()._save(output_dir, state_dict and state_dict | left_out)
        self._save_beside_model(folder)
        if self.args.should_save:
            (folder / TRAINING_ARGS_NAME).unlink(missing_ok=True)  # a pickle; the JSON says the same
            self.args.save(folder)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        run = Path(self._get_output_dir(trial))
        folder = run / f"checkpoint-{self.state.global_step}"
        try:
            if self.args.should_save:
                checkpoints.begin(folder)
            self.accelerator.wait_for_everyone()
            # Delete nothing until this one is whole. TRL's card has code for a chat model; export writes the true one.
            plain = {"create_model_card": lambda **_: None, "save_model": self.write_model}
            # Nor may Trainer take a checkpoint that will be deleted for the place of the best model.
            strategy = self.args.save_strategy if self._spares_best_checkpoint else SaveStrategy.NO
            with overridden(self.args, save_total_limit=None, save_strategy=strategy), overridden(self, **plain):
                super()._save_checkpoint(model, trial)
            self._save_run_state(folder)
            self.accelerator.wait_for_everyone()
            if self.args.should_save:
                self.args.save(folder)
                checkpoints.seal(folder, {**self._placement(), "wandb_id": self._wandb_id})
        except Exception as error:
            way_out = worded("Earlier checkpoints are untouched, and resume_from_checkpoint finds the last whole one.")
            error.add_note(f"{folder} could not be saved; is the disk full? {way_out}")
            raise
        self.folder.rotate_checkpoints(spared=self._spared_checkpoint())
        self.accelerator.wait_for_everyone()

    @property
    def _spares_best_checkpoint(self) -> bool:
        return bool(self.args.load_best_model_at_end or self.args.save_strategy == "best")

    def _spared_checkpoint(self) -> Path | None:
        """One that `save_total_limit` must not delete."""
        return None

    def _ensure_checkpoint(self) -> int:
        """Between two steps, on every rank."""
        step = int(self.state.global_step)
        is_missing = step and checkpoints.find_flaw(self.folder.path / f"checkpoint-{step}")
        if on_any_rank(self.accelerator, bool(is_missing)):
            self._save_checkpoint(self.model_wrapped, None)
            self.control = self.callback_handler.on_save(self.args, self.state, self.control)
        return step

    def _placement(self) -> dict[str, Any]:
        """What decides how the optimizer's state is laid out on disk."""
        plugin = self.accelerator.state.deepspeed_plugin
        sharding = f"zero{plugin.zero_stage}" if plugin else "fsdp" if self.is_fsdp_enabled else None
        return {"world_size": self.args.world_size, "sharding": sharding}

    def _check_resumable(self, checkpoint: Path) -> None:
        resuming.check_changes(checkpoint, self.args, self.is_fsdp_enabled)
        if restoring.has_weights(checkpoint):
            restoring.check_weights(self.model, checkpoint, self._saves_renamed_weights)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        is_endless = self._is_opening_loop and self.args.max_steps < 0
        try:
            with overridden(self.args, **(ENDLESS if is_endless else {})):
                scheduler = super().create_scheduler(num_training_steps, optimizer)
        except TypeError as error:
            if not self.args.lr_scheduler_kwargs:
                raise
            raise UsageError(
                f"lr_scheduler_kwargs do not fit lr_scheduler_type: {error}. Change one.", option="lr_scheduler_kwargs"
            ) from error
        self._optimizer_settings = resuming.settings_of(optimizer or self.optimizer)
        return scheduler

    def _load_weights(self, folder: Path) -> None:
        """DeepSpeed and FSDP load shards of their own in place of this, by the names in memory."""
        restoring.load_weights(self.model, folder, self._saves_renamed_weights)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if self.is_fsdp_enabled:
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            self._load_weights(Path(resume_from_checkpoint))

    def take_weights(self, folder: Path, step: int) -> None:
        """Those of a checkpoint or a candidate. The caller sees to it that the present ones are on disk."""
        if restoring.has_weights(folder):
            self._load_weights(folder)
        else:  # DeepSpeed's or FSDP's own shards
            with overridden(self.state, best_model_checkpoint=str(folder)):
                self._load_best_model()
        self._taken_step = None if step == self.state.global_step else step

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        try:
            super()._load_optimizer_and_scheduler(checkpoint)
        except (KeyError, ValueError) as error:
            changes = (
                ", ".join(resuming.changes_since(Path(checkpoint), self.args).values()) or "which weights are trained"
            )
            raise UsageError(
                f"The optimizer and schedule in {checkpoint} do not fit this run, which changes {changes}. Resume as "
                "it was set up, or start a new run with that folder as the model."
            ) from error

    def _init_training_state(self, max_steps: int, *args: Any, **kwargs: Any) -> Any:
        # Trainer would keep a checkpoint's intervals, and warn that a share such as 0.25 is not its count of steps.
        with overridden(self.args, logging_steps=None, eval_steps=None, save_steps=None):
            position = super()._init_training_state(max_steps, *args, **kwargs)
        self.state.compute_steps(self.args, max_steps)
        return position

    def _before_wrapping(self) -> None:
        """Called as each training starts, before the model is wrapped or sharded."""

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        self._before_wrapping()
        match_partitioned_weights(self.model)
        with (
            embeddings_hidden(self.model) if self.is_fsdp_enabled else nullcontext(),
            upcasting_shards() if self._upcasts_shards else nullcontext(),
        ):
            if resume_from_checkpoint is None:
                prepared = super()._prepare_for_training(max_steps, train_dataloader, None)
            else:
                prepared = self._prepare_to_resume(max_steps, train_dataloader, Path(resume_from_checkpoint))
        if self.is_deepspeed_enabled:
            guard_steps(self.deepspeed.basic_optimizer, lambda: self.state.global_step + 1)
        return prepared

    def _prepare_to_resume(self, max_steps: int, train_dataloader: Any, folder: Path) -> Any:
        saved, now = checkpoints.read_manifest(folder), self._placement()
        same_world_size = saved["world_size"] == now["world_size"]
        lacks_shards = now["sharding"] and read_options(folder)["save_only_model"]
        fits = saved["sharding"] == now["sharding"] and (same_world_size or not self.is_deepspeed_enabled)
        if fits and not lacks_shards:
            prepared = super()._prepare_for_training(max_steps, train_dataloader, str(folder))
        else:
            prepared = self._prepare_with_fresh_optimizer(max_steps, train_dataloader, folder)
        resuming.restore_settings(self.optimizer, self.lr_scheduler, self._optimizer_settings)
        self._load_run_state(folder, same_world_size)
        self._claim_output_dir(folder)
        return prepared

    def _prepare_with_fresh_optimizer(self, max_steps: int, train_dataloader: Any, folder: Path) -> Any:
        logger.warning(
            "%s has no optimizer state for this launch (world size or sharding differs, or none was saved). The "
            "weights go on; the optimizer's moments start again.",
            folder,
        )
        keep_master_weights(self.model, self.args)  # or the trained weights would be rounded as they load
        self._load_weights(folder)
        prepared = super()._prepare_for_training(max_steps, train_dataloader, None)
        if (folder / SCHEDULER_NAME).exists():
            self.lr_scheduler.load_state_dict(torch.load(folder / SCHEDULER_NAME, weights_only=True))
            for group, rate in zip(self.optimizer.param_groups, self.lr_scheduler.get_last_lr(), strict=True):
                group["lr"] = rate
        return prepared
