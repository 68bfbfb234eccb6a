"""What may differ between a run and the checkpoint that it goes on from."""

import json
import logging
import math
from pathlib import Path
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME

from trl_ext.errors import UsageError
from trl_ext.options.run import RunOptions, read_options
from trl_ext.runs.checkpoints import find_flaw, read_manifest

logger = logging.getLogger(__name__)

_SETTINGS = ("initial_lr", "weight_decay", "betas", "eps")
_OF_THE_LAUNCH = ("output_dir", "resume_from_checkpoint", "overwrite_output_dir", "local_rank", "disable_tqdm")


def changes_since(checkpoint: Path, args: RunOptions) -> dict[str, str]:
    """The options in which this run differs from the one that saved, each with its change in words."""
    then, now = read_options(checkpoint), json.loads(json.dumps(args.portable_options(), default=str))
    names = sorted((then.keys() & now.keys()).difference(_OF_THE_LAUNCH))
    return {name: f"{name} from {then[name]} to {now[name]}" for name in names if then[name] != now[name]}


def check_changes(checkpoint: Path, args: RunOptions, uses_fsdp: bool) -> None:
    """Say how this run differs from the one that saved, and refuse what cannot go on."""
    then, changes = read_options(checkpoint), changes_since(checkpoint, args)
    if "optim" in changes:
        raise UsageError(f'{checkpoint} holds the state of optim="{then["optim"]}". Resume with that optimizer.')
    if changes:
        logger.warning("Resuming with changed options: %s.", ", ".join(changes.values()))
    if then["save_only_model"]:
        logger.warning("%s has no optimizer state (save_only_model): it and the schedule start again.", checkpoint)
    if (read_manifest(checkpoint)["sharding"] == "fsdp") != uses_fsdp:
        raise UsageError(
            f"{checkpoint} and this run differ in their use of FSDP. Resume as it was launched, or start a new run "
            "with that folder as the model."
        )


def review_best(trainer: Trainer, checkpoint: Path) -> None:
    """Trainer takes over the best score and checkpoint unseen. Choose anew if they no longer hold."""
    args, state = trainer.args, trainer.state
    if state.best_metric is None and not args.metric_for_best_model:
        return
    metric = "eval_" + (args.metric_for_best_model or "").removeprefix("eval_")
    first_step = trainer.evaluator.first_comparable_step(metric) if hasattr(trainer, "evaluator") else 0
    changes = changes_since(checkpoint, args)
    reasons = [changes[name] for name in ("metric_for_best_model", "greater_is_better") if name in changes]
    if state.best_metric is not None and (state.best_global_step or 0) < first_step:
        reasons.append(f"{metric} now measures something else")
    # Not from `state`, where Trainer has dropped a folder that is gone, and kept its score.
    recorded = json.loads((checkpoint / TRAINER_STATE_NAME).read_text(encoding="utf-8"))["best_model_checkpoint"]
    if recorded:
        beside = checkpoint.parent / Path(recorded).name  # the run may have been moved or copied
        best = beside if beside.exists() else Path(recorded)
        state.best_model_checkpoint = str(best)
        flaw = find_flaw(best)
        if flaw:
            reasons.append(f"{best} is damaged or gone: {flaw}")
    if not reasons:
        return
    logged = {log["step"]: log[metric] for log in state.log_history if not math.isnan(log.get(metric, math.nan))}
    folders = {step: checkpoint.parent / f"checkpoint-{step}" for step in logged if step >= first_step}
    whole = [step for step, folder in folders.items() if not find_flaw(folder)]
    step = (max if args.greater_is_better else min)(whole, key=logged.__getitem__, default=None)
    state.best_global_step, state.best_metric = step, logged.get(step)
    state.best_model_checkpoint = None if step is None else str(folders[step])
    outcome = "Only evaluations from here on count" if step is None else f"Of those that are left, it is step {step}"
    logger.warning("The best checkpoint is chosen anew (%s). %s.", "; ".join(reasons), outcome)


def settings_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [{key: group[key] for key in _SETTINGS if key in group} for group in optimizer.param_groups]


def restore_settings(optimizer: Optimizer, scheduler: Any, settings: list[dict[str, Any]]) -> None:
    """Loading an optimizer's state brings back its old settings, which would silently beat this run's options."""
    for index, (group, own) in enumerate(zip(optimizer.param_groups, settings, strict=False)):
        old_rate = group.get("initial_lr")
        group.update(own)
        if group.get("initial_lr") != old_rate and hasattr(scheduler, "base_lrs"):
            scheduler.base_lrs[index] = group["initial_lr"]
            group["lr"] = scheduler._last_lr[index] = group["initial_lr"] * (group["lr"] / old_rate if old_rate else 1)
        if isinstance(scheduler, LambdaLR):  # the rate of the next step came from the old schedule
            factor = scheduler.lr_lambdas[index](scheduler.last_epoch)
            group["lr"] = scheduler._last_lr[index] = group["initial_lr"] * factor
