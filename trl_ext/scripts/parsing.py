"""Flags and YAML into dataclasses. A flag beats the file, and the file beats the recipe's defaults."""

import argparse
import itertools
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn, get_args, get_type_hints

from huggingface_hub.utils import are_progress_bars_disabled, enable_progress_bars
from transformers.integrations import INTEGRATION_TO_CALLBACK, get_available_reporting_integrations
from transformers.utils.logging import disable_progress_bar
from trl import TrlParser

from trl_ext.errors import (
    UsageError,
    as_usage_error,
    declare_flags,
    did_you_mean,
    exit_on_mistake,
    require_extra,
    worded,
)
from trl_ext.options.config_file import read_config
from trl_ext.options.defaults import Options, merge
from trl_ext.options.help import format_help
from trl_ext.options.run import RunOptions
from trl_ext.rewards.named import is_rouge
from trl_ext.runs.checkpoints import began_with
from trl_ext.runs.locks import lock_for_script, script_scope
from trl_ext.scripts.threads import undo_launchers_thread_limit

# Their defaults depend on the data or the release, and a run must go on as it began.
_KEPT_ON_RESUME = (
    *("adv_estimator", "num_generations", "temperature", "keep_sampling_mask"),
    *("max_completion_length", "missing_eos_penalty", "sft_coef"),
)


class _Parser(TrlParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See --help.")


def parse_options(
    classes: Sequence[type],
    defaults: Options,
    argv: Sequence[str] | None = None,
    *,
    description: str | None = None,
    run_name: str | None = None,
    adapt_defaults: Callable[[Options], Options] | None = None,
    training_only: Collection[str] = (),
) -> tuple[Any, ...]:
    """One instance of each dataclass in `classes`.

    `adapt_defaults` gets the options chosen so far, and returns further defaults. With `run_name`, `output_dir` is by
    default a new `runs/<run_name>-N`, and is locked until `run_script` ends. The options in `training_only` are refused
    as flags, and passed over in a file.
    """
    hints = {name: hint for each in classes for name, hint in get_type_hints(each).items()}
    parser = _Parser(classes, allow_abbrev=False, add_help=False)
    parser.add_argument("--config")
    parser.add_argument("-h", "--help", nargs="?", const="")
    actions = {action.dest: action for action in reversed(parser._actions)}
    if "report_to" in actions:
        actions["report_to"].nargs = "+"
    for action in actions.values():
        if action.type in (int, float):
            action.type = _number_reader(action.type, type(None) in get_args(hints[action.dest]))
        elif hints.get(action.dest) == bool | None:  # transformers demands a value of those that default to None
            action.nargs, action.const = "?", True
    flags = _read_flags(parser, sys.argv[1:] if argv is None else argv, actions, training_only)
    if "help" in flags:
        print(format_help(parser.prog, description, classes, defaults, training_only, flags["help"]))
        sys.exit(0)
    from_file = read_config(flags.pop("config"), actions, hints, training_only) if "config" in flags else {}
    # What the file sets is called by its key there.
    declare_flags(hints.keys() - {*training_only} - (from_file.keys() - flags.keys()), (from_file | flags).values())
    given = merge(from_file, flags)
    adapted = adapt_defaults(merge(defaults, given)) if adapt_defaults else {}
    chosen = merge(defaults, adapted, given)
    if run_name and not chosen.get("output_dir"):
        chosen["output_dir"] = _default_output_dir(run_name, chosen.get("resume_from_checkpoint"))
    stored = began_with(chosen.get("resume_from_checkpoint"), Path(chosen["output_dir"])) if run_name else {}
    kept = _settings_to_keep(stored, chosen, {*_KEPT_ON_RESUME, *adapted})
    chosen |= {name: value for name, value in kept.items() if name in hints.keys() - given.keys()}
    if chosen.get("load_best_model_at_end") and chosen.get("eval_steps") and "save_steps" not in given:
        chosen["save_steps"] = chosen["eval_steps"]  # the best can be kept only if each evaluation is saved
    _require_extras(chosen)
    with as_usage_error():
        parsed = tuple(parser.parse_dict(chosen))
    for each in parsed:
        if isinstance(each, RunOptions):
            names = (spec.name for spec in fields(each) if spec.name not in (*given, "output_dir"))
            each.is_resolved, each.chosen = True, {name: chosen[name] for name in names if name in chosen}
        elif stored and "keep_model" not in stored:  # of 0.1.0 or 0.2.0
            each.was_split_by_row = True
    if run_name:
        lock_for_script(Path(chosen["output_dir"]))
    return parsed


def run_script(main: Callable[[], object]) -> None:
    """Run a recipe or command: notices on the terminal, and a user's mistake as one message."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(message)s"))
    handler.addFilter(_word_warning)
    logger = logging.getLogger("trl_ext")
    logger.addHandler(handler)
    logger.propagate = False
    warnings.formatwarning = lambda message, *_, **__: f"warning: {worded(str(message))}\n"
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    if not are_progress_bars_disabled():
        disable_progress_bar()  # transformers draws one for every save
        enable_progress_bars()  # those of downloads went with it
    undo_launchers_thread_limit()
    with exit_on_mistake(), script_scope():
        main()


def _word_warning(record: logging.LogRecord) -> bool:
    """Its template alone, since the arguments may be the user's text."""
    if record.levelno >= logging.WARNING:
        record.msg = worded(str(record.msg))
    return True


def _number_reader(kind: Any, is_optional: bool) -> Callable[[str], Any]:
    """`none` unsets a number that a file or a recipe sets, and `1e4` is a whole number."""

    def read(text: str) -> Any:
        if is_optional and text.lower() in ("none", "null"):
            return None
        return int(float(text)) if kind is int and re.fullmatch(r"\d+[eE]\+?\d", text) else kind(text)

    read.__name__ = kind.__name__  # argparse names it in its message
    return read


def _read_flags(
    parser: _Parser, argv: Sequence[str], actions: dict[str, argparse.Action], training_only: Collection[str]
) -> Options:
    """Only the options that were typed."""
    unset = object()
    namespace, unknown = parser.parse_known_args(argv, argparse.Namespace(**dict.fromkeys(actions, unset)))
    flags = {name: value for name, value in vars(namespace).items() if value is not unset}
    strangers = [flag.split("=")[0] for flag in unknown]
    for name in (*flags, *(flag.removeprefix("--") for flag in strangers)):
        if name in training_only:
            raise UsageError(f"--{name} is an option of training, and has no effect here. Leave it out.")
    if strangers and not strangers[0].startswith("-"):
        raise UsageError(f'"{unknown[0]}" follows no flag. Name its option, and put quotes around text with spaces.')
    if strangers:
        known = (f"--{name}" for name in actions if name not in training_only)
        raise UsageError(f"{strangers[0]} is not an option.{did_you_mean(strangers[0], known)} See --help.")
    return flags


def _require_extras(options: Options) -> None:
    trackers = options.get("report_to") or ()
    if "tensorboard" in trackers:
        require_extra("tensorboard", "tensorboard", "--report_to tensorboard")
    for name in sorted((INTEGRATION_TO_CALLBACK.keys() - {"wandb"}).intersection(trackers)):
        if name not in get_available_reporting_integrations():
            raise UsageError(
                f"--report_to {name} needs that tracker's package. Install it, or leave it out.", option="report_to"
            )
    if options.get("deepspeed"):
        require_extra("deepspeed", "deepspeed", "--deepspeed")


def pays_rouge(options: Options) -> bool:
    return any(is_rouge(name) or name == "content" for name in options.get("reward_funcs", ["rouge1"]))


def _settings_to_keep(stored: Options, options: Options, names: Collection[str]) -> Options:
    """What `names` were in the run that is resumed."""
    began = {name: stored[name] for name in names if name in stored and name in options}
    if dtype := (stored.get("model_init_kwargs") or {}).get("dtype"):
        began["dtype"] = dtype
    if stored and "sft_learning_rate" not in stored and "content" in options.get("reward_funcs", ()):  # of 0.2.0
        began["reward_funcs"] = ["rouge1"]
    if stored and "sft_coef" not in stored:  # of 0.1.0, whose checkpoints do not record these
        began |= {"sft_coef": 0.0, "waste_cost": 4.0, "train_split": "val"}
        if pays_rouge(options):
            began |= {"junk_penalty": 0.0, "allow_new_names": True}
    return began


def _default_output_dir(run_name: str, resume: object) -> str:
    """A new folder; or, to resume, the checkpoint's own or the latest one."""
    keyword = str(resume).lower()
    if keyword not in ("none", "false", "true", "auto"):
        path = Path(str(resume))
        return str(path.parent if path.name.startswith("checkpoint-") else path)
    unused = next(number for number in itertools.count(1) if not Path(f"runs/{run_name}-{number}").exists())
    return f"runs/{run_name}-{max(unused - 1, 1) if keyword in ('true', 'auto') else unused}"
