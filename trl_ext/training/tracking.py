"""The W&B run: offline without a login, and the same run after a resume."""

import logging
import netrc
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlparse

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
    needs_login = settings.mode == "online" and not _has_login(settings)
    run = wandb.init(
        project=settings.project or ("trl_ext" if args.project == TrainingArguments.project else args.project),
        name=args.run_name,
        dir=os.environ.get("WANDB_DIR", args.output_dir),
        mode="offline" if needs_login else None,
        id=run_id,
        resume="allow" if run_id and settings.mode == "online" and not needs_login else None,
    )
    if needs_login:
        logger.warning(
            "No W&B login was found, so this run is logged offline. To upload it: wandb login && wandb sync %s%s",
            "--append " if run_id else "",
            Path(run.dir).parent,
        )
    return str(run.id)


def log_table(args: TrainingArguments, name: str, rows: Sequence[dict[str, Any]]) -> None:
    """Add a table to the next W&B log entry."""
    if rows and "wandb" in args.report_to and wandb.run is not None:
        table = wandb.Table(columns=list(rows[0]), data=[list(row.values()) for row in rows])
        wandb.log({name: table}, commit=False)


def _has_login(settings: Any) -> bool:
    """Looks only on this machine: asking W&B itself would prompt for a key, or wait on the network."""
    if settings.api_key or settings.identity_token_file:
        return True
    for path in (os.environ.get("NETRC"), Path.home() / ".netrc", Path.home() / "_netrc"):
        if path and Path(path).is_file():
            try:
                return netrc.netrc(path).authenticators(urlparse(settings.base_url).netloc) is not None
            except netrc.NetrcParseError:
                return False
    return False
