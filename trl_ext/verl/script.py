"""Finding the `key=value` overrides of a verl command in a pasted shell script, without running it."""

import re
from dataclasses import dataclass, field
from itertools import combinations

from trl_ext.errors import UsageError
from trl_ext.verl.shell import Branch, Shell
from trl_ext.verl.words import Reading, is_known, shown

_OVERRIDE = re.compile(r"\+{0,2}([\w@/.]+)=(.*)", re.DOTALL)
_PROGRAM = re.compile(r"(?:[^\s=]*[./])?(main_\w+|\w+_main|\w*sft_trainer\w*)(?:\.py)?")
_NOT_PPO = re.compile(r"main_(generation|eval)\w*|\w*sft_trainer\w*")
_PASTE = "Paste a command: python3 -m verl.trainer.main_ppo key=value ..."


@dataclass
class Overrides:
    values: dict[str, str] = field(default_factory=dict)
    unread: list[str] = field(default_factory=list)
    """What could not be read, each with the reason."""


def read_overrides(script: str) -> Overrides:
    """As bash would pass them, given no arguments and none of the variables that have defaults. `$HOME` becomes `~`."""
    reading = Reading()
    reading.spend(len(script))
    text = re.sub(r"(?m)^```.*$|^\$ |[\x00-\x02\ufeff]", "", re.sub(r"\r\n?", "\n", script))
    branches = _branches(text, reading, obeys_exit=True)
    if not branches and (branches := _branches(text, reading, obeys_exit=False)):
        reading.note("As it stands, the script exits before it starts verl. It was read as if it went on.")
    ways = [_overrides(branch, reading) for branch in branches]
    found = Overrides()
    for key in {key: None for way in ways for key in way}:
        value = ways[0].get(key)
        if any(way.get(key) != value for way in ways):
            reading.spend(len(ways) ** 2 // 10)
            found.unread.append(_undecided(key, ways, branches))
        elif not is_known(key, value or ""):
            spelled = shown(f"{key}={value}" if value else key)
            found.unread.append(
                f"{spelled}: it needs a shell, or a variable that the text does not set. Write its value."
            )
        elif value is not None:
            found.values[key] = value
        else:
            found.unread.append(f"{key}: only key=value overrides are read, and no config file.")
    if not found.values:
        raise UsageError(" ".join(["No verl option was found.", *found.unread[:3], _PASTE]))
    found.unread += reading.notes
    return found


def _branches(text: str, reading: Reading, obeys_exit: bool) -> list[Branch]:
    """Those that start verl."""
    shell = Shell(reading, lambda words: _is_override(words[0] if words else "") or bool(_program(words)), obeys_exit)
    try:
        return [branch for branch in shell.follow(text, Branch()) if branch.commands]
    except RecursionError:
        raise UsageError("The script is nested too deeply to follow. Paste the command alone.") from None


def _is_override(word: str) -> bool:
    return bool((override := _OVERRIDE.fullmatch(word)) and "." in override[1])


def _program(words: list[str]) -> tuple[str, list[str]] | None:
    """The name of the program of verl's that a command starts, and its arguments."""
    for place, word in enumerate(words[:200]):
        if len(word) < 500 and (program := _PROGRAM.fullmatch(word)):
            arguments = words[place + 1 :]
            if ("verl" in word and words[place - 1] == "-m") or any(map(_is_override, arguments[:1000])):
                return program[1], arguments
    return None


def _overrides(branch: Branch, reading: Reading) -> dict[str, str | None]:
    """A word that is no override is a key with None."""
    programs = [None if _is_override(words[0]) else _program(words) for words in branch.commands]
    names = [program[0] for program in programs if program]
    trainers = [name for name in names if not _NOT_PPO.fullmatch(name)]
    if len(trainers) > 1:
        raise UsageError(f"The text holds {len(trainers)} verl commands. Paste one of them.")
    if names and not trainers:
        raise UsageError(f"The text starts verl's {names[0]}, which is no PPO run. {_PASTE}")
    if trainers and trainers[0] != "main_ppo":
        reading.note(f"{trainers[0]}: it was read as main_ppo, whose defaults may differ.")
    found: dict[str, str | None] = {}
    for words, program in zip(branch.commands, programs, strict=True):
        if trainers and not program:
            reading.note(
                f"No \\ joins {shown(words[0])} to the command, so bash would not pass it. It was read anyway."
            )
        for word in filter(None, words if not program else program[1] if program[0] in trainers else []):
            override = _OVERRIDE.fullmatch(word)
            found[override[1] if override else word] = override[2] if override else None
    return found


def _undecided(key: str, ways: list[dict[str, str | None]], branches: list[Branch]) -> str:
    """Names the conditions that part the two nearest branches that disagree."""
    pairs = combinations(zip(ways, branches, strict=True), 2)
    parting = min((a.guesses ^ b.guesses for (one, a), (other, b) in pairs if one.get(key) != other.get(key)), key=len)
    conditions = " and ".join(sorted({condition for condition, _ in parting})) or "a condition"
    values = " or ".join(dict.fromkeys("not given" if way.get(key) is None else str(way[key]) for way in ways))
    return shown(f"{key}: it is {values}, by {conditions}, which only a shell can decide. Write its value.")
