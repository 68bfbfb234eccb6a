"""Errors that a user can mend. The command line prints them without a traceback."""

import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from functools import lru_cache
from importlib.util import find_spec

logger = logging.getLogger(__name__)


class UsageError(ValueError):
    """Bad input. The message names the thing, the cause and the way out."""


class RewardError(UsageError):
    """A reward function failed, or returned something that is no reward."""


@contextmanager
def as_usage_error() -> Iterator[None]:
    """Around a call in which TRL, transformers or PEFT check the user's options."""
    try:
        yield
    except UsageError:
        raise
    except ValueError as error:
        raise UsageError(str(error)) from error


@contextmanager
def exit_on_mistake() -> Iterator[None]:
    """Around a whole command: a user's mistake becomes one message and a non-zero exit."""
    try:
        yield
    except (UsageError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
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
            raise UsageError(f"--{name} is missing. See --help.")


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
