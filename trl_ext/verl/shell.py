"""Following a script's assignments and conditions to the commands that it would start. Nothing is run or opened.

Where only a running shell could decide a condition, both ways are followed, each as a `Branch`.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from tree_sitter import Node

from trl_ext.errors import UsageError
from trl_ext.verl.conditions import holds, matches, negated
from trl_ext.verl.syntax import Script, Word
from trl_ext.verl.words import Expander, Reading, Variables, is_known, shown, unknown, whole_number

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\[[^=]*\])?(\+?)=(.*)", re.DOTALL | re.ASCII)
_DECLARATIONS = ("export", "local", "readonly", "declare", "typeset")
_MOST_BRANCHES = 64


@dataclass
class Branch:
    variables: Variables = field(default_factory=lambda: {"HOME": ["~"], "@": []})
    functions: dict[str, tuple[Script, Node]] = field(default_factory=dict)
    commands: tuple[list[str], ...] = ()
    """The arguments of each command that is wanted."""
    succeeded: bool | None = True
    leaving: str = ""
    """`exit`, `return`, `break` or `continue`, until what it leaves has ended."""
    guesses: frozenset[tuple[str, bool]] = field(default=frozenset(), compare=False)
    """Each undecided condition that led here, with the outcome that was taken."""

    def forget(self, names: Iterable[str], source: str) -> None:
        self.variables |= {name: [unknown(f"${name} of {source}")] for name in names}


class Shell:
    """Keeps the commands that `is_wanted` chooses. Without `obeys_exit`, it reads on past every `exit`."""

    def __init__(self, reading: Reading, is_wanted: Callable[[list[str]], bool], obeys_exit: bool) -> None:
        self._reading, self._is_wanted, self._obeys_exit = reading, is_wanted, obeys_exit
        self._depth = 0

    def follow(self, text: str, branch: Branch) -> list[Branch]:
        self._reading.spend(len(text))
        script = Script(text)
        return self._each(script, script.root.named_children, [branch])

    def _each(self, script: Script, nodes: Iterable[Node], branches: list[Branch]) -> list[Branch]:
        for node in nodes:
            ends = [end for one in branches for end in ([one] if one.leaving else self._run(script, node, one))]
            branches = self._distinct(ends)
        return branches

    def _distinct(self, branches: list[Branch]) -> list[Branch]:
        kept: list[Branch] = []
        for branch in branches:
            self._reading.spend(len(kept))
            if branch in kept:
                kept[kept.index(branch)].guesses &= branch.guesses
            else:
                kept.append(branch)
        if len(kept) > _MOST_BRANCHES:
            raise UsageError(
                "The script has too many conditions that only a shell can decide. Paste the command alone."
            )
        return kept

    def _copy(self, branch: Branch) -> Branch:
        self._reading.spend(len(branch.variables) + len(branch.functions))
        return replace(branch, variables=dict(branch.variables), functions=dict(branch.functions))

    def _split(self, branches: list[Branch], script: Script, condition: Node) -> dict[bool, list[Branch]]:
        """By their last outcome."""
        sides: dict[bool, list[Branch]] = {True: [], False: []}
        for branch in branches:
            if branch.succeeded is not None:
                sides[branch.succeeded].append(branch)
                continue
            for outcome, side in ((True, self._copy(branch)), (False, branch)):
                side.succeeded, side.guesses = outcome, side.guesses | {(script.quote(condition), outcome)}
                sides[outcome].append(side)
        return sides

    def _run(self, script: Script, node: Node, branch: Branch) -> list[Branch]:
        self._reading.spend(10)
        parts = node.named_children
        match node.type:
            case "command":
                return self._command(script.words(node), branch)
            case "list":
                goes_on = node.children[1].type == "&&"
                sides = self._split(self._run(script, parts[0], branch), script, parts[0])
                return self._each(script, parts[1:], sides[goes_on]) + sides[not goes_on]
            case "negated_command":
                return [replace(end, succeeded=negated(end.succeeded)) for end in self._each(script, parts, [branch])]
            case "if_statement":
                return self._if(script, node, branch)
            case "case_statement":
                return self._case(script, parts, branch)
            case "for_statement":
                return self._for(script, node, branch)
            case "while_statement":
                if all(
                    end.succeeded == (node.children[0].type == "until") and end.commands == branch.commands
                    for end in self._each(script, parts[:-1], [self._copy(branch)])
                ):
                    return [replace(branch, succeeded=True)]
                return self._repeat(script, node, parts, branch)
            case "function_definition":
                branch.functions[script.words(parts[0])[0].text] = script, parts[-1]
                return [replace(branch, succeeded=True)]
            case "pipeline":
                branches = [branch]
                for part in parts:
                    branches = [end for one in branches for end in self._apart(one, script, [part])]
                return branches
            case "subshell":
                return self._apart(branch, script, parts)
        return self._each(script, parts, [branch])

    def _apart(self, branch: Branch, script: Script, nodes: list[Node]) -> list[Branch]:
        """In a shell of their own, whose variables end with it."""
        ends = self._each(script, nodes, [self._copy(branch)])
        return [
            replace(self._copy(branch), commands=end.commands, succeeded=end.succeeded, guesses=end.guesses)
            for end in ends
        ]

    def _if(self, script: Script, node: Node, branch: Branch) -> list[Branch]:
        ends, waiting = [], [branch]
        for clause in (node, *(part for part in node.named_children if part.type.endswith("_clause"))):
            then = next((child.start_byte for child in clause.children if child.type == "then"), 0)
            parts = [part for part in clause.named_children if not part.type.endswith("_clause")]
            condition = [part for part in parts if part.start_byte < then]
            sides = {True: waiting, False: []}
            if condition:
                sides = self._split(self._each(script, condition, waiting), script, condition[-1])
            ends += self._each(script, parts[len(condition) :], sides[True])
            waiting = sides[False]
        return ends + [replace(one, succeeded=True) for one in waiting]

    def _case(self, script: Script, parts: list[Node], branch: Branch) -> list[Branch]:
        subject = Expander(branch.variables, self._reading).text(script.words(parts[0])[0].text)
        ends, falling, waiting = list[Branch](), list[Branch](), [branch]
        for item in parts[1:]:
            patterns = item.children_by_field_name("value")
            for one in waiting:
                expander = Expander(one.variables, self._reading)
                outcomes = {matches(subject, expander.pattern(script.words(each)[0].text)) for each in patterns}
                one.succeeded = True if True in outcomes else None if None in outcomes else False
            sides = self._split(waiting, script, parts[0])
            done = self._each(script, item.named_children[len(patterns) :], falling + sides[True])
            end = item.children[-1].type
            falling, waiting = done if end == ";&" else [], sides[False] + (done if end == ";;&" else [])
            ends += [] if end in (";&", ";;&") else done
        return ends + falling + [replace(one, succeeded=True) for one in waiting]

    def _for(self, script: Script, node: Node, branch: Branch) -> list[Branch]:
        name, *words = (script.words(part)[0].text for part in node.named_children[:-1])
        expander, body = Expander(branch.variables, self._reading), node.named_children[-1:]
        if name.startswith("(("):
            expander.number(name)  # forgets the counter
            return self._repeat(script, node, body, branch)
        values = expander.fields(*words or ['"$@"'])
        if not is_known(*values):
            branch.forget([name], script.quote(node.named_children[0]))
            return self._repeat(script, node, body, branch)
        branches = [branch]
        for value in values:
            for one in branches:
                one.variables |= {} if one.leaving else {name: [value]}
            branches = _arrived(self._each(script, body, branches), "continue")
        return _arrived(branches, "break")

    def _repeat(self, script: Script, loop: Node, nodes: list[Node], branch: Branch) -> list[Branch]:
        """A loop whose turns are not counted: whatever a turn can change is unknown, within it and afterwards."""
        forgotten, source = set[str](), f"the loop on {script.quote(loop).partition(' (')[0]}"
        while True:
            ends = self._each(script, nodes, [self._copy(branch)])
            changed = {name for end in ends for name, old in end.variables.items() if old != branch.variables.get(name)}
            if changed <= forgotten:
                break
            forgotten |= changed
            branch.forget(forgotten, source)
        for end in ends:
            end.forget(forgotten, source)
        return [replace(end, succeeded=None) for end in _arrived([*ends, branch], "break", "continue")]

    def _command(self, words: list[Word], branch: Branch) -> list[Branch]:
        expander = Expander(branch.variables, self._reading)
        start = next((place for place, word in enumerate(words) if not _ASSIGNMENT.fullmatch(word.text)), len(words))
        if start == len(words):
            for word in words:
                self._assign(word, branch)
            branch.succeeded = None if re.search(r"\$\((?!\()|`", words[-1].text) else True
        elif words[start].text in _DECLARATIONS:
            self._declare(words[start], words[start + 1 :], branch)
        elif words[start].text == "[[":
            branch.succeeded = holds(words[start].items or (), expander)
        elif words[start].text.startswith("(("):
            number = expander.number(words[start].text)
            branch.succeeded = None if number is None else number != 0
        elif arguments := expander.fields(*(word.text for word in words[start:])):
            if arguments[0] in branch.functions:
                return self._call(arguments, words[:start], branch)
            return self._start(arguments, f"line {words[start].line}", branch)
        return [branch]

    def _assign(self, word: Word, branch: Branch) -> None:
        if not (assignment := _ASSIGNMENT.fullmatch(word.text)):
            return
        name, index, appends, value = assignment.groups()
        expander, old = Expander(branch.variables, self._reading), branch.variables.get(name) or []
        if index or any(item.startswith("[") for item in word.items or ()):
            branch.forget([name], f"line {word.line}")
        elif word.items is None:
            branch.variables[name] = [(old[0] if appends and old else "") + expander.text(value), *old[1:]]
        else:
            branch.variables[name] = (old if appends else []) + expander.fields(*word.items)
        self._reading.spend(sum(len(item) + 1 for item in branch.variables[name] or ()))

    def _declare(self, command: Word, words: list[Word], branch: Branch) -> None:
        flags = "".join(word.text[1:] for word in words if word.text.startswith("-"))
        is_local = self._depth and command.text not in ("export", "readonly") and "g" not in flags
        for word in words:
            if not re.match(r"[-\w]", word.text):  # export "NAME=value"
                text = Expander(branch.variables, self._reading).text(word.text).replace("'", r"'\''")
                word = replace(word, text=text.replace("=", "='", 1) + "'" * ("=" in text))
            if not (name := re.match(r"\w+", word.text)):
                continue
            if is_local:
                branch.variables.setdefault(f"{self._depth} {name[0]}", branch.variables.get(name[0]))
                branch.variables |= {name[0]: []} if word.text == name[0] else {}
            self._assign(word, branch)
            if set(flags) - set("agrx"):  # a number, a table, another's name
                branch.forget([name[0]], f"line {word.line}")
        branch.succeeded = True

    def _call(self, arguments: list[str], assignments: list[Word], branch: Branch) -> list[Branch]:
        self._depth += 1
        self._declare(Word("local", 0), assignments, branch)
        branch.variables |= {f"{self._depth} @": branch.variables["@"], "@": arguments[1:]}
        (script, body), branch.succeeded = branch.functions[arguments[0]], None
        ends = _arrived(self._run(script, body, branch), "return")
        for end in ends:
            for hidden in [name for name in end.variables if name.startswith(f"{self._depth} ")]:
                end.variables[hidden.partition(" ")[2]] = end.variables.pop(hidden)
        self._depth -= 1
        return ends

    def _start(self, arguments: list[str], line: str, branch: Branch) -> list[Branch]:
        last, branch.succeeded = branch.succeeded, True
        match arguments:
            case ["[", *test, "]"] | ["test", *test]:
                branch.succeeded = holds(test)
            case [":" | "true" | "false" | "echo" | "printf" as name, *rest] if rest[:1] != ["-v"]:
                branch.succeeded = name != "false"
            case ["exit" | "return" as name, *status]:
                branch.succeeded = (status[0] == "0" if is_known(*status) else None) if status else last
                branch.leaving = name if self._obeys_exit or name == "return" else ""
            case ["break" | "continue" as name, *levels]:
                if levels not in ([], ["1"]):
                    raise UsageError(f"The {name} on {line} leaves several loops at once. Paste the command alone.")
                branch.leaving = name
            case ["unset", *names] if "-f" not in names:
                branch.variables |= {name: [] for name in names}
                branch.forget([name.partition("[")[0] for name in names if "[" in name], line)
            case ["shift", *count]:
                given, number = branch.variables["@"] or [], whole_number("".join(count) or "1")
                if number is None or not is_known(*given):
                    branch.forget("@", line)
                elif number <= len(given):
                    branch.variables["@"] = given[number:]
                branch.succeeded = None
            case ["set", "--", *values]:
                branch.variables["@"] = values
            case ["read" | "readarray" | "mapfile" | "getopts" | "let", *names] | ["printf", "-v", *names]:
                branch.forget(re.findall(r"\b[A-Za-z_]\w*", " ".join(names)), line)
                branch.succeeded = None
            case ["source" | ".", path, *_]:
                self._reading.note(f"{shown(path)}: the script reads this file, and what it sets is not carried over.")
                branch.succeeded = None
            case ["eval", *texts]:
                return self.follow(" ".join(texts), branch)
            case [*_, "bash" | "sh" | "/bin/bash", "-c" | "-lc", text] if self._is_wanted(text.split()):
                # Only exported variables would reach it, and those are not told apart here.
                ends = self.follow(text, Branch(commands=branch.commands, guesses=branch.guesses))
                return [replace(self._copy(branch), commands=end.commands, guesses=end.guesses) for end in ends]
            case _:
                branch.commands += (arguments,) * self._is_wanted(arguments)
                branch.succeeded = None
        return [branch]


def _arrived(branches: Sequence[Branch], *ways: str) -> list[Branch]:
    """At the place that these ways of leaving lead to."""
    return [replace(branch, leaving="") if branch.leaving in ways else branch for branch in branches]
