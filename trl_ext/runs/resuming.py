"""What may differ between a run and the checkpoint that it goes on from."""

import json
import logging
from pathlib import Path
from typing import Any, TypeVar

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from trl_ext.errors import UsageError
from trl_ext.models.loading import base_model_name
from trl_ext.options.defaults import Options
from trl_ext.options.run import RunOptions, read_options
from trl_ext.runs.checkpoints import began_with, read_manifest

logger = logging.getLogger(__name__)

Config = TypeVar("Config", bound=RunOptions)

_SETTINGS = ("initial_lr", "weight_decay", "betas", "eps")
_OF_THE_LAUNCH = ("output_dir", "resume_from_checkpoint", "overwrite_output_dir", "local_rank", "disable_tqdm")


def changes_since(checkpoint: Path, args: RunOptions) -> dict[str, str]:
    """The options in which this run differs from the one that saved, each with its change in words."""
    then, now = read_options(checkpoint), json.loads(json.dumps(args.portable_options(), default=str))
    names = sorted((then.keys() & now.keys()).difference(_OF_THE_LAUNCH))
    if not (then.get("use_vllm") or now.get("use_vllm")):  # their defaults differ by release, and nothing reads them
        names = [name for name in names if not name.startswith("vllm_")]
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


def options_at_start(args: RunOptions) -> Options:
    """Those of the run that is resumed, if any. In a used folder, a run can only be resumed or overwrite."""
    return began_with(args.resume_from_checkpoint or not args.overwrite_output_dir, Path(args.output_dir))


def keeps_bf16(model: Any, new_adapter: Any, args: RunOptions) -> bool:
    """Under bf16: for the base of an adapter, unless the run began in float32; and until FSDP has sharded a model."""
    has_adapter = new_adapter is not None or (isinstance(model, str) and base_model_name(model) != model)
    if not has_adapter:
        return args.asks_for_fsdp and bool(args.bf16)
    return args.mixed_precision == "bf16" and options_at_start(args).get("held_in", "bfloat16") == "bfloat16"


def resolve_defaults(args: Config, defaults: Options) -> Config:
    """A run that is resumed keeps what it began with."""
    began = {} if args.is_resolved else options_at_start(args)
    return args.resolved({name: began.get(name, value) for name, value in defaults.items()})
