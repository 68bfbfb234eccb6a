"""The W&B run: offline without a login, and the same run after a resume."""

import logging
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import wandb
from transformers import TrainingArguments

from trl_ext.options.secrets import secrets_in

logger = logging.getLogger(__name__)


def start_wandb(args: TrainingArguments, run_id: str | None) -> str | None:
    """Start or continue the run that Trainer's W&B callback will log to, and return its id."""
    if "wandb" not in args.report_to or args.process_index != 0:
        return run_id
    if wandb.run is not None:
        return str(wandb.run.id)
    with patch.object(sys, "argv", _command_line(args)):  # W&B records it
        return _start(args, run_id)


def _command_line(args: TrainingArguments) -> list[str]:
    words = sys.argv
    for secret in filter(None, secrets_in(vars(args))):
        words = [word.replace(secret, "<hidden>") for word in words]
    return words


def _start(args: TrainingArguments, run_id: str | None) -> str:
    settings = wandb.setup().settings
    needs_login = settings.mode == "online" and not wandb.login(prompt=False, verify=False)
    run = wandb.init(
        project=settings.project or ("trl_ext" if args.project == TrainingArguments.project else args.project),
        name=args.run_name,
        dir=os.environ.get("WANDB_DIR", args.output_dir),
        mode="offline" if needs_login else None,
        id=run_id,
        resume="allow" if run_id and settings.mode == "online" and not needs_login else None,
    )
    if needs_login:
        latest = Path(run.dir).parent
        parts = sorted({latest, *latest.parent.glob(f"offline-run-*-{run.id}")})  # each resume has a folder
        logger.warning(
            "No W&B login was found, so this run is logged offline. To upload it: wandb login && wandb sync %s",
            shlex.join(map(str, parts)),
        )
    return str(run.id)


def log_table(args: TrainingArguments, name: str, rows: Sequence[dict[str, Any]]) -> None:
    """Add a table to the next W&B log entry."""
    if rows and "wandb" in args.report_to and wandb.run is not None:
        table = wandb.Table(columns=list(rows[0]), data=[list(row.values()) for row in rows])
        wandb.log({name: table}, commit=False)
