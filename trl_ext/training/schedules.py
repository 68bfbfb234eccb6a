"""Schedules in a run that has no set end."""

from transformers import SchedulerType, TrainingArguments

from trl_ext.errors import UsageError

ENDLESS = {"lr_scheduler_type": SchedulerType.CONSTANT_WITH_WARMUP}


def check_open_ended(args: TrainingArguments) -> None:
    """Refuse the options that are shares of the whole run, unless `max_steps` says how long that is."""
    shares = [
        name
        for name in ("warmup_steps", "logging_steps", "eval_steps", "save_steps")
        if 0 < (getattr(args, name) or 0) < 1
    ]
    if args.lr_scheduler_type not in ("linear", "constant", "constant_with_warmup"):  # the first is the default
        shares.append("lr_scheduler_type")
    if shares and args.max_steps < 0:
        raise UsageError(f"{shares[0]} needs the length of the run, which your own loop decides. Set max_steps too.")
