"""Flags and YAML into dataclasses. A flag beats the file, and the file beats the recipe's defaults."""

import argparse
import functools
import itertools
import logging
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn, get_args, get_type_hints

import yaml
from trl import TrlParser

from trl_ext.errors import UsageError, as_usage_error, check_format_version, did_you_mean
from trl_ext.scripts.threads import undo_launchers_thread_limit

Options = dict[str, Any]

_CONFIG_VERSION = 1
# Two ways to say one thing: setting one drops the other from the weaker sources.
_RIVALS = {
    "generation_batch_size": "steps_per_generation",
    "steps_per_generation": "generation_batch_size",
    "num_train_epochs": "max_steps",
}


class _HelpFormatter(argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter):
    """Shows the defaults, and keeps the lines of a recipe's examples."""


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
) -> tuple[Any, ...]:
    """One instance of each dataclass in `classes`.

    `adapt_defaults` gets the options chosen so far and returns further defaults, such as those that depend on the
    model. With `run_name`, `output_dir` defaults to the first unused `runs/<run_name>-N`.
    """
    hints = {name: hint for each in classes for name, hint in get_type_hints(each).items()}
    optional = {name for name, hint in hints.items() if type(None) in get_args(hint)}
    usage = "%(prog)s [--config FILE] [options]"
    parser = _Parser(classes, description=description, allow_abbrev=False, usage=usage, formatter_class=_HelpFormatter)
    parser.add_argument("--config", help="A YAML file of these options.")
    parser.set_defaults(**defaults)
    actions = {action.dest: action for action in reversed(parser._actions)}
    if "report_to" in actions:
        actions["report_to"].nargs = "+"
    for action in actions.values():
        if action.dest in optional and action.type in (int, float):
            action.type = _or_none(action.type)
    flags = _read_flags(parser, sys.argv[1:] if argv is None else argv, actions)
    from_file = _read_config(Path(flags.pop("config")), actions) if "config" in flags else {}
    if empty := [name for name, value in from_file.items() if value is None and name not in optional]:
        raise UsageError(f"In the --config file, {empty[0]} has no value. Give it one, or remove the line.")
    chosen = _merge(defaults, from_file, flags)
    if adapt_defaults:
        chosen = _merge(defaults, adapt_defaults(chosen), from_file, flags)
    if run_name and not chosen.get("output_dir"):
        chosen["output_dir"] = _default_output_dir(run_name, chosen.get("resume_from_checkpoint"))
    if chosen.get("load_best_model_at_end") and chosen.get("eval_steps") and "save_steps" not in from_file | flags:
        chosen["save_steps"] = chosen["eval_steps"]  # the best can be kept only if each evaluation is saved
    with as_usage_error():
        return tuple(parser.parse_dict(chosen))


def run_script(main: Callable[[], object]) -> None:
    """Run a recipe or command: notices on the terminal, and a user's mistake as one message."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(message)s"))
    logger = logging.getLogger("trl_ext")
    logger.addHandler(handler)
    logger.propagate = False
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    undo_launchers_thread_limit()
    try:
        main()
    except (UsageError, FloatingPointError) as error:
        sys.exit(f"error: {error}")


def _or_none(convert: Callable[[str], Any]) -> Callable[[str], Any]:
    """So that a flag can unset a number that a file or a recipe sets."""

    @functools.wraps(convert, assigned=("__name__",), updated=())
    def convert_or_none(text: str) -> Any:
        return None if text.lower() in ("none", "null") else convert(text)

    return convert_or_none


def _read_flags(parser: _Parser, argv: Sequence[str], actions: dict[str, argparse.Action]) -> Options:
    """Only the options that were typed."""
    unset = object()
    namespace, unknown = parser.parse_known_args(argv, argparse.Namespace(**dict.fromkeys(actions, unset)))
    if unknown:
        name = unknown[0].split("=")[0]
        raise UsageError(f"{name} is not an option.{did_you_mean(name, (f'--{key}' for key in actions))} See --help.")
    return {name: value for name, value in vars(namespace).items() if value is not unset}


def _read_config(path: Path, actions: dict[str, argparse.Action]) -> Options:
    try:
        text = path.read_bytes()
        options, layout = yaml.safe_load(text), yaml.compose(text)
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"--config {path} cannot be read: {error}") from error
    if not isinstance(options, dict) or layout is None:
        raise UsageError(f"--config {path} must hold lines of `option: value`.")
    names = [key.value for key, _ in layout.value]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UsageError(f'{path} sets "{twice[0]}" twice. Keep one of the lines.')
    check_format_version(options.pop("format_version", 1), _CONFIG_VERSION, path)
    os.environ.update({name: str(value) for name, value in (options.pop("env", None) or {}).items()})
    for name in options:
        if name not in actions or name in ("config", "help"):
            raise UsageError(f'{path}: "{name}" is not an option.{did_you_mean(str(name), actions)} See --help.')
    return {name: _convert(value, actions[name], path) for name, value in options.items()}


def _convert(value: Any, action: argparse.Action, path: Path) -> Any:
    """Read a YAML value as its flag would be read: to YAML, `1e-5` is text and `no` is False."""
    if value is None or isinstance(value, dict) or not callable(action.type):
        return value
    if value is False and action.dest.endswith("_strategy"):
        return "no"
    try:
        if action.nargs == "+":
            return [action.type(str(item)) for item in (value if isinstance(value, list) else [value])]
        keeps_type = action.type is str and isinstance(value, bool | list)  # options that take text or something else
        return value if keeps_type else action.type(str(value))
    except (ValueError, TypeError, argparse.ArgumentTypeError) as error:
        raise UsageError(f"{path}: {value!r} is not a valid value for {action.dest} ({error}).") from error


def _merge(*sources: Options) -> Options:
    merged: Options = {}
    for source in sources:
        for name in source.keys() & _RIVALS.keys():
            merged.pop(_RIVALS[name], None)
        merged |= source
    return merged


def _default_output_dir(run_name: str, resume: object) -> str:
    """A new folder; or, to resume, the checkpoint's own or the latest one."""
    keyword = str(resume).lower()
    if keyword not in ("none", "false", "true", "auto"):
        path = Path(str(resume))
        return str(path.parent if path.name.startswith("checkpoint-") else path)
    unused = next(number for number in itertools.count(1) if not Path(f"runs/{run_name}-{number}").exists())
    return f"runs/{run_name}-{max(unused - 1, 1) if keyword in ('true', 'auto') else unused}"
