"""What a child process printed, made fit to read."""

import re
from pathlib import Path

from trl_ext.errors import worded_for_form

_TAIL_BYTES = 64_000
_TAIL_LINES = 200
_ESCAPES = re.compile(r"\x1b(\[[0-9;?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))")
# accelerate reports any exit but 0 with a traceback of its own, which hides the recipe's last words.
_LAUNCHERS_TRACEBACK = re.compile(
    r"^Traceback \(most recent call last\):\n(  .*\n)+"
    r"(subprocess\.CalledProcessError: .*'--config'.*"
    r"|torch\.distributed\.\S+ChildFailedError: *\n=+\n(.*\n)*?=+$)"
    r"|^E\d+ .* failed \(exitcode: 143\) .*",  # how a stop that was asked for ends
    re.MULTILINE,
)
_MESSAGE = re.compile(r"^(?:\[rank\d+\]: )?(?:error: (.+)|([\w.]+(?:Error|Exception): .+))", re.MULTILINE)


def as_on_terminal(printed: bytes) -> str:
    """Without colours, and with only the last state of a line that was redrawn."""
    lines = _ESCAPES.sub("", printed.decode("utf-8", errors="replace")).split("\n")
    return "\n".join(next(filter(str.strip, reversed(line.split("\r"))), "").rstrip() for line in lines)


def read_tail(path: Path, start: int = 0) -> str:
    """The last lines of a log, from no earlier than the byte `start`."""
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TAIL_BYTES, start))
        text = _LAUNCHERS_TRACEBACK.sub("", as_on_terminal(file.read(_TAIL_BYTES)))
    return "\n".join([line for line in text.split("\n") if line][-_TAIL_LINES:])


def last_error(text: str) -> str | None:
    """A recipe's `error:` message in the form's words, or else the last exception."""
    found = _MESSAGE.findall(text)
    messages = [worded_for_form(own) for own, _ in found if own] or [exception for _, exception in found]
    return messages[-1] if messages else None
