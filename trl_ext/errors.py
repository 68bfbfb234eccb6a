"""Errors that a user can mend, worded for Python, the command line or the web form.

A message that Python callers can meet names the argument: `kl_coef`, or `base_url (--judge_base_url)` where the flag
differs. Any other remark for the command line alone stands in parentheses that open with its flag.
"""

import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import lru_cache
from importlib.util import find_spec

logger = logging.getLogger(__name__)

# Where messages cite the user or a command: in quotes, in a template's braces, and in a list of columns.
_CITED = r"""".*?"|(?<!\w)'.*?'(?!\w)|`.*?`|\{.*?\}|\((it has:|its columns|with the keys) (\([^()]*\)|[^()])*\)"""
_NOT_IN_A_PATH = r"(?<![\w/\\.:-]){}(?![\w/\\(-]|\.\w)"
_WHAT_COMMANDS_BUILD = {"train_dataset": "the training data", "eval_dataset": "the evaluation data"}


@dataclass
class _Command:
    flags: set[str] = field(default_factory=set)
    typed: list[str] = field(default_factory=list)


_command: ContextVar[_Command | None] = ContextVar("command", default=None)


class UsageError(ValueError):
    """Bad input. The message names the thing, the cause and the way out.

    Attributes:
        option: The option that is at fault, where it is one.
    """

    def __init__(self, message: str, *, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option

    def __str__(self) -> str:
        message, cause = super().__str__(), self.__cause__
        while isinstance(cause, UsageError):
            cause = cause.__cause__
        cited = str(cause or "").rstrip(".")  # what a user's reward raised, say
        return worded(message, "" if cited == message.rstrip(".") else cited, self.option)


class RewardError(UsageError):
    """A reward function failed, or returned something that is no reward."""


@contextmanager
def in_a_command() -> Iterator[None]:
    """Within it, messages are worded for the command line."""
    token = _command.set(_Command())
    try:
        yield
    finally:
        _command.reset(token)


def declare_flags(flags: Iterable[str], values: Iterable[object]) -> None:
    """The running command's flags, and the values that the user gave it, which messages repeat unchanged."""
    if command := _command.get():
        command.flags.update(flags)
        for value in values:
            items = value if isinstance(value, list | Mapping) else [value]
            command.typed += [item for item in items if isinstance(item, str) and re.search("[_=]", item)]


def worded(message: str, cited: str = "", option: str | None = None) -> str:
    """`message` with flags inside a command, and else with arguments. The text `cited` stays as it is."""
    command = _command.get()
    if command is None:
        return _replace(r" \(--\w[^()]*\)", lambda _: "", message, [cited])

    def as_flag(found: re.Match[str]) -> str:
        before, name, after = message[: found.start()], found["name"], message[found.end() :]
        # Without an underscore it may be a plain word, as "target" is.
        is_option = name == option or "_" in name or after.startswith("=") or before.lower().endswith("set ")
        if not before and name in _WHAT_COMMANDS_BUILD:
            return _WHAT_COMMANDS_BUILD[name]
        return found["flag"] or (f"--{name}" if is_option and name in command.flags else name)

    pattern = _NOT_IN_A_PATH.format(r"(?P<name>\w+)") + r"(?: \((?P<flag>--\w+)\))?"
    return _replace(pattern, as_flag, message, [cited, *command.typed])


def worded_for_form(message: str) -> str:
    """A command's message for the web form, whose labels are the flags' names."""
    pattern = r" See --help\.|(?P<verb>Pass (?=(another )?--\w))|" + _NOT_IN_A_PATH.format(r"--(?P<name>\w+)")
    return _replace(pattern, lambda found: "Set " if found["verb"] else found["name"] or "", message, [])


def _replace(pattern: str, replacement: Callable[[re.Match[str]], str], message: str, cited: list[str]) -> str:
    texts = (rf"(?<!\w){re.escape(text)}(?!\w)" for text in sorted(cited, key=len, reverse=True) if text)
    either = f"(?P<cited>{'|'.join([*texts, _CITED])})|{pattern}"
    return re.sub(either, lambda found: found["cited"] or replacement(found), message)


@contextmanager
def as_usage_error() -> Iterator[None]:
    """Around a call in which TRL, transformers or PEFT check the user's options."""
    try:
        yield
    except UsageError:
        raise
    except ValueError as error:
        raise UsageError(str(error).replace("`", "")) from error  # TRL's names then read as flags, like ours


@contextmanager
def about_option(name: str) -> Iterator[None]:
    """Around code that is handed an option's value, and not its name."""
    try:
        yield
    except UsageError as error:
        error.option = error.option or name
        raise


@contextmanager
def exit_on_mistake() -> Iterator[None]:
    """Around a whole command: a user's mistake becomes one message and a non-zero exit."""
    with in_a_command():
        try:
            yield
        except UsageError as error:
            sys.exit(f"error: {error}")
        except FloatingPointError as error:
            sys.exit(f"error: {worded(str(error))}")
        except (PermissionError, FileExistsError, IsADirectoryError, NotADirectoryError) as error:
            sys.exit(f"error: {error}. Check that path, or pass another.")
        except ImportError as error:
            if "pip install" in str(error):  # how transformers and PEFT ask for an optional package
                sys.exit(f"error: {' '.join(str(error).split())}")
            raise
        except KeyboardInterrupt:
            sys.exit(130)


def require_extra(extra: str, module: str, needed_by: str) -> None:
    """Refuse to go on without an optional package."""
    if find_spec(module) is None:
        raise UsageError(
            f"{needed_by} needs {module}, which is not installed. Run `pip install {module}`, or install trl_ext with "
            f"its extra: `pip install '.[{extra}]'` in a checkout."
        )


@lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    """For what is found in a file that is read in several passes."""
    logger.warning("%s", message)


def require_flags(options: object, *names: str) -> None:
    for name in names:
        if not getattr(options, name):
            raise UsageError(f"--{name} is missing. See --help.", option=name)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing."""
    nearest = get_close_matches(name, list(known), n=1)
    return f' Did you mean "{nearest[0]}"?' if nearest else ""


def name_rows(rows: Sequence[int], most: int = 5) -> str:
    """`row 3`, or `rows 3, 7 and 12 more`."""
    listed = ", ".join(map(str, rows[:most]))
    more = f" and {len(rows) - most} more" if len(rows) > most else ""
    return f"row{'s' if len(rows) > 1 else ''} {listed}{more}"


def check_format_version(found: object, newest: int, source: object) -> None:
    """Refuse a stored file that a later release wrote, or that has no version."""
    if not isinstance(found, int) or not 1 <= found <= newest:
        raise UsageError(
            f"{source} has format version {found!r}, and this release reads up to version {newest}. "
            "Upgrade trl_ext, or pass a file that it wrote."
        )
