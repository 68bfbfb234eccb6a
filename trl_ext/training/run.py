"""The base of every trainer here: a run that can be stopped at any moment without losing work."""

import json
import logging
import math
import os
import shutil
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from transformers import PreTrainedTokenizerBase, Trainer
from transformers.trainer import SCHEDULER_NAME, TRAINING_ARGS_NAME
from transformers.trainer_utils import TrainOutput, rotate_checkpoints

from trl_ext.errors import UsageError
from trl_ext.training import checkpoints, hub, locks, restoring
from trl_ext.training.interrupts import SaveOnSignal
from trl_ext.training.options import CONFIG_FILE, overridden, read_options
from trl_ext.training.ranks import RunningMeans, on_any_rank
from trl_ext.training.tracking import start_wandb

logger = logging.getLogger(__name__)

_SETTINGS = ("initial_lr", "weight_decay", "betas", "eps")
_OF_THE_LAUNCH = ("output_dir", "resume_from_checkpoint", "overwrite_output_dir", "local_rank", "disable_tqdm")


class RunTrainer(Trainer):
    """Adds whole-or-ignored checkpoints, saving on signals, `on_learn_on_batch` and a W&B run that survives a resume.

    List it before the TRL trainer among a trainer's bases; its `args` must be `RunOptions`. A subclass keeps state of
    its own through `_save_run_state` and `_load_run_state`.
    """

    _saves_renamed_weights = True
    """Whether the model's `save_pretrained` gives weights the names that they were published with."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not self.is_fsdp_enabled and os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true":
            raise UsageError("FSDP needs GPUs; accelerate would run without it here. Use multi_gpu.yaml or DeepSpeed.")
        if self.is_fsdp_enabled and not self.accelerator.is_fsdp2:
            raise UsageError("FSDP version 1 is not supported. Set fsdp_version: 2, as in fsdp2.yaml.")
        self._loaded_from: list[str | None] = [getattr(self.model, "name_or_path", None)]
        self._written: set[Path] = set()
        """Results that this trainer wrote before training, which clearing an earlier run must spare."""
        self._optimizer_settings: list[dict[str, Any]] = []
        self._means = RunningMeans()
        self._wandb_id: str | None = None
        self._has_lock = False
        self._save_on_signal = SaveOnSignal(self.accelerator)
        self.add_callback(self._save_on_signal)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """Train. `resume_from_checkpoint` defaults to the config's option of that name."""
        output_dir = Path(self.args.output_dir)
        request = self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        with locks.locked_for_all_ranks(output_dir), overridden(self, _has_lock=True):
            checkpoint = checkpoints.resolve_resume(request, output_dir)
            if checkpoint:
                self._check_resumable(checkpoint)
            self._check_output_dir(checkpoint)
            if not checkpoint:
                self._claim_output_dir(None)
            run_id = checkpoints.read_manifest(checkpoint)["wandb_id"] if checkpoint else None
            self._wandb_id = start_wandb(self.args, run_id)
            with self._save_on_signal.listening():
                return super().train(str(checkpoint) if checkpoint else None, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model, unless the folder is another live run's."""
        needs_lock = self.is_world_process_zero() and not self._has_lock
        lock = locks.locked(Path(output_dir or self.args.output_dir)) if needs_lock else nullcontext()
        with lock, overridden(self, _has_lock=True):  # a push saves again
            super().save_model(output_dir, _internal_call)

    def _is_in_place(self, checkpoint: Path) -> bool:
        return checkpoint.resolve().parent == Path(self.args.output_dir).resolve()

    def _check_output_dir(self, checkpoint: Path | None) -> None:
        if checkpoint and self._is_in_place(checkpoint):
            return
        if self.args.overwrite_output_dir:
            checkpoints.refuse_deleting_inputs(Path(self.args.output_dir), self._loaded_from)
        else:
            checkpoints.refuse_used_folder(Path(self.args.output_dir))

    def _claim_output_dir(self, checkpoint: Path | None) -> None:
        """The first change to the folder. A resumed run makes it once all is loaded, so a refusal costs nothing."""
        output_dir = Path(self.args.output_dir)
        self.accelerator.wait_for_everyone()  # every rank has looked before one writes
        if self.args.should_save:
            if checkpoint and self._is_in_place(checkpoint):
                checkpoints.set_later_ones_aside(checkpoint)
            elif self.args.overwrite_output_dir or (output_dir / CONFIG_FILE).exists():
                checkpoints.clear_run(output_dir, keep=self._written)
            self.args.save(output_dir)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        # Trainer would take one step too many when it resumes from a run's last checkpoint.
        if self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
        else:
            super()._run_epoch(*args, **kwargs)

    # Learning

    def _learn_on_batch(self, batch: dict[str, Any]) -> None:
        """Send `on_learn_on_batch`, and keep its numbers for the next log."""
        result: dict[str, Any] = {}
        for callback in self.callback_handler.callbacks:
            if hasattr(callback, "on_learn_on_batch"):
                callback.on_learn_on_batch(
                    self.args, self.state, self.control, model=self.model, batch=batch, result=result
                )
        for key, value in result.items():
            try:
                self._means.add(f"custom_metrics/{key}", float(value.detach() if torch.is_tensor(value) else value))
            except (TypeError, ValueError, RuntimeError) as error:
                raise UsageError(
                    f'on_learn_on_batch put {value!r:.60} into result["{key}"]. Give one number, such as a mean.'
                ) from error

    def _require_finite(self, loss: Tensor) -> Tensor:
        """Stop every rank before a non-finite loss is backpropagated."""
        if on_any_rank(self.accelerator, ~loss.detach().isfinite()):
            raise self._diverged("loss")
        return loss

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        norm = super()._get_grad_norm(model, grad_norm=grad_norm)
        # fp16 overflows by design, and its scaler skips the step. DeepSpeed has stepped already.
        checked_here = self.accelerator.scaler is None and not self.is_deepspeed_enabled
        if checked_here and norm is not None and not math.isfinite(float(norm)):
            raise self._diverged("gradient")
        return norm

    def _diverged(self, quantity: str) -> FloatingPointError:
        return FloatingPointError(
            f"The {quantity} of step {self.state.global_step + 1} is not finite, so the run stopped before it reached "
            "the weights. Lower the learning rate or the scale of the rewards, and resume from the last checkpoint."
        )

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
        hub.push_checkpoint(self, self._saved_tokenizer(), Path(checkpoint_folder))

    def _saved_tokenizer(self) -> PreTrainedTokenizerBase | None:
        return self.processing_class

    # Saving and resuming

    def _save_run_state(self, folder: Path) -> None:
        """Write what Trainer does not know of into a checkpoint. Called on every rank."""

    def _load_run_state(self, folder: Path, same_world_size: bool) -> None:
        """Read back what `_save_run_state` wrote, once model and optimizer are ready. Called on every rank."""

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None) -> None:
        super()._save(output_dir, state_dict)
        if self.args.should_save:
            folder = Path(output_dir or self.args.output_dir)
            (folder / TRAINING_ARGS_NAME).unlink(missing_ok=True)  # a pickle; the JSON says the same
            self.args.save(folder)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        run = Path(self._get_output_dir(trial))
        folder = run / f"checkpoint-{self.state.global_step}"
        try:
            if self.args.should_save:
                checkpoints.begin(folder)
            self.accelerator.wait_for_everyone()
            with overridden(self.args, save_total_limit=None):  # delete nothing until this one is whole
                super()._save_checkpoint(model, trial)
            self._save_run_state(folder)
            self.accelerator.wait_for_everyone()
            if self.args.should_save:
                self.args.save(folder)
                checkpoints.seal(folder, {**self._placement(), "wandb_id": self._wandb_id})
        except Exception as error:
            error.add_note(
                f"{folder} could not be saved; is the disk full? Earlier checkpoints are untouched, and "
                "--resume_from_checkpoint finds the last whole one."
            )
            raise
        if self.args.should_save:
            for unfinished in filter(checkpoints.is_unfinished, checkpoints.list_checkpoints(run)):
                shutil.rmtree(unfinished)
            rotate_checkpoints(str(run), self.args.save_total_limit, self.state.best_model_checkpoint, use_mtime=True)
        self.accelerator.wait_for_everyone()

    def _placement(self) -> dict[str, Any]:
        """What decides how the optimizer's state is laid out on disk."""
        plugin = self.accelerator.state.deepspeed_plugin
        sharding = f"zero{plugin.zero_stage}" if plugin else "fsdp" if self.is_fsdp_enabled else None
        return {"world_size": self.args.world_size, "sharding": sharding}

    def _changes_since(self, checkpoint: Path) -> dict[str, str]:
        """The options in which this run differs from the one that saved, each with its change in words."""
        then, now = read_options(checkpoint), json.loads(json.dumps(self.args.portable_options(), default=str))
        names = sorted((then.keys() & now.keys()).difference(_OF_THE_LAUNCH))
        return {name: f"{name} from {then[name]} to {now[name]}" for name in names if then[name] != now[name]}

    def _check_resumable(self, checkpoint: Path) -> None:
        """Say how this run differs from the one that saved, and refuse what cannot go on."""
        then, changes = read_options(checkpoint), self._changes_since(checkpoint)
        if "optim" in changes:
            raise UsageError(f'{checkpoint} holds the state of optim="{then["optim"]}". Resume with that optimizer.')
        if changes:
            logger.warning("Resuming with changed options: %s.", ", ".join(changes.values()))
        if then["save_only_model"]:
            logger.warning("%s has no optimizer state (save_only_model): it and the schedule start again.", checkpoint)
        sharding = checkpoints.read_manifest(checkpoint)["sharding"]
        if (sharding == "fsdp") != self.is_fsdp_enabled:
            raise UsageError(
                f"{checkpoint} and this run differ in their use of FSDP. Resume as it was launched, or start a new run "
                "with that folder as the model."
            )
        if restoring.has_weights(checkpoint):
            restoring.check_weights(self.model, checkpoint, self._saves_renamed_weights)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        try:
            scheduler = super().create_scheduler(num_training_steps, optimizer)
        except TypeError as error:
            if not self.args.lr_scheduler_kwargs:
                raise
            raise UsageError(f"lr_scheduler_kwargs do not fit lr_scheduler_type: {error}. Change one.") from error
        groups = (optimizer or self.optimizer).param_groups
        self._optimizer_settings = [{key: group[key] for key in _SETTINGS if key in group} for group in groups]
        return scheduler

    def _restore_optimizer_settings(self) -> None:
        """Loading an optimizer's state brings back its old settings, which would silently beat this run's options."""
        for index, (group, settings) in enumerate(
            zip(self.optimizer.param_groups, self._optimizer_settings, strict=False)
        ):
            old_rate = group.get("initial_lr")
            group.update(settings)
            if group.get("initial_lr") != old_rate and hasattr(self.lr_scheduler, "base_lrs"):
                self.lr_scheduler.base_lrs[index] = group["initial_lr"]
                group["lr"] = group["initial_lr"] * (group["lr"] / old_rate if old_rate else 1)
                self.lr_scheduler._last_lr[index] = group["lr"]
            if isinstance(self.lr_scheduler, LambdaLR):  # the rate of the next step came from the old schedule
                factor = self.lr_scheduler.lr_lambdas[index](self.lr_scheduler.last_epoch)
                group["lr"] = self.lr_scheduler._last_lr[index] = group["initial_lr"] * factor

    def _load_weights(self, folder: Path) -> None:
        """DeepSpeed and FSDP load shards of their own in place of this, by the names in memory."""
        restoring.load_weights(self.model, folder, self._saves_renamed_weights)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if self.is_fsdp_enabled:
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            self._load_weights(Path(resume_from_checkpoint))

    def _load_best_model(self) -> None:
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            super()._load_best_model()
        else:
            self._load_weights(Path(self.state.best_model_checkpoint))

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        try:
            super()._load_optimizer_and_scheduler(checkpoint)
        except (KeyError, ValueError) as error:
            changes = ", ".join(self._changes_since(Path(checkpoint)).values()) or "which weights are trained"
            raise UsageError(
                f"The optimizer and schedule in {checkpoint} do not fit this run, which changes {changes}. Resume as "
                "it was set up, or start a new run with that folder as the model."
            ) from error

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        if resume_from_checkpoint is None:
            return super()._prepare_for_training(max_steps, train_dataloader, None)
        folder = Path(resume_from_checkpoint)
        saved, now = checkpoints.read_manifest(folder), self._placement()
        same_world_size = saved["world_size"] == now["world_size"]
        lacks_shards = now["sharding"] and read_options(folder)["save_only_model"]
        fits = saved["sharding"] == now["sharding"] and (same_world_size or not self.is_deepspeed_enabled)
        if fits and not lacks_shards:
            prepared = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        else:
            prepared = self._prepare_with_fresh_optimizer(max_steps, train_dataloader, folder)
        self._restore_optimizer_settings()
        self._load_run_state(folder, same_world_size)
        self._claim_output_dir(folder)
        return prepared

    def _prepare_with_fresh_optimizer(self, max_steps: int, train_dataloader: Any, folder: Path) -> Any:
        logger.warning(
            "%s has no optimizer state for this launch (world size or sharding differs, or none was saved). The "
            "weights go on; the optimizer's moments start again.",
            folder,
        )
        self._load_weights(folder)
        prepared = super()._prepare_for_training(max_steps, train_dataloader, None)
        if (folder / SCHEDULER_NAME).exists():
            self.lr_scheduler.load_state_dict(torch.load(folder / SCHEDULER_NAME, weights_only=True))
            for group, rate in zip(self.optimizer.param_groups, self.lr_scheduler.get_last_lr(), strict=True):
                group["lr"] = rate
        return prepared
