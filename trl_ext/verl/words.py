"""What bash makes of a word. What only a running shell could know stays in the text as a mark that names it."""

import ast
import glob
import operator
import re
from collections.abc import Callable
from typing import Any, Literal

from trl_ext.errors import UsageError
from trl_ext.verl.syntax import pieces

Variables = dict[str, list[str] | None]
"""The items of each variable. One that is missing or None may come from the environment. `@` holds the arguments."""
_Use = Literal["fields", "text", "pattern"]

MOST_CHARACTERS = 200_000
_MOST_WORK = 1_000_000
_MARK, _BREAK, _QUOTED = "\0", "\1", "\2"
_REFERENCE = re.compile(r"(#?)(\w+|[@*#])(?:\[([@*]|\d{1,9})\])?(?:(:?)([-=+?])(.*))?", re.DOTALL)
_NPU_PROBE = re.compile(r"\$\(python3? -c .import torch_npu.[ \d>&]*(?:/dev/null[ \d>&]*)? echo npu \|\| echo gpu\)")
_ALL_ITEMS = re.compile(r'"\$\{?(@|\w+\[@\])\}?"')  # may be no word at all
_BRACES = re.compile(r"\{[^{}]*(?:,|\.\.)[^{}]*+\}")
_OPERATIONS: dict[type, Callable[[int, int], Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul},
    ast.Div: lambda a, b: abs(a) // abs(b) * (1 if a * b > 0 else -1),  # toward zero
    ast.Mod: lambda a, b: abs(a) % abs(b) * (1 if a > 0 else -1),
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge},
}


def unknown(source: str) -> str:
    return f"{_MARK}{source[:80].encode(errors='replace').hex()}{_MARK}"  # as hex, it is never split or expanded


def is_known(*texts: str) -> bool:
    return not any(_MARK in text for text in texts)


def shown(text: str) -> str:
    """With each mark as the words that it stands for."""
    return re.sub(r"\x00((?:[0-9a-f]{2})*)\x00", lambda mark: bytes.fromhex(mark[1]).decode(errors="replace"), text)


def whole_number(text: str) -> int | None:
    return int(text) if re.fullmatch(r"\s*[-+]?(0|[1-9][0-9]{0,17})\s*", text) else None


class Reading:
    """What all the branches of one script share."""

    def __init__(self) -> None:
        self.notes: dict[str, None] = {}
        self._work = 0

    def note(self, text: str) -> None:
        self.notes[text] = None

    def spend(self, characters: int) -> None:
        self._work += characters + 1
        if characters > MOST_CHARACTERS:
            raise UsageError(f"The command comes to more than {MOST_CHARACTERS:,} characters. Paste the command alone.")
        if self._work > _MOST_WORK:
            raise UsageError(
                "The script has too many characters, loops or branches to follow. Paste the command alone."
            )


class Expander:
    def __init__(self, variables: Variables, reading: Reading) -> None:
        self._variables, self._reading = variables, reading

    def fields(self, *words: str) -> list[str]:
        """The arguments that the words become."""
        found = []
        for word in words:
            plain = "".join(piece if piece[0] not in "'\"\\$`" else "_" for piece in pieces(word))
            if _BRACES.search(plain[:1000]) or ("*" in plain and "=" not in plain):  # several words, or files
                key, equals, _ = plain.partition("=")
                found.append((key + equals) * bool(equals) + unknown(word.removeprefix(key + equals) or word))
            else:
                found += [part.replace(_QUOTED, "") for part in self._expand(word, "fields").split(_BREAK) if part]
        self._reading.spend(sum(map(len, found)))
        return found

    def text(self, word: str) -> str:
        """Unsplit, as on the right of an assignment."""
        return self._expand(word, "text").replace(_QUOTED, "")

    def pattern(self, word: str) -> str:
        """For `fnmatch`."""
        return self._expand(word, "pattern").replace(_QUOTED, "")

    def number(self, expression: str) -> int | None:
        """Of `$(( ))`: sums, products and comparisons, which Python groups as bash does."""
        text = " ".join(self.text(expression).split()).replace("&&", " and ").replace("||", " or ")
        if assigned := re.findall(r"\b([A-Za-z_]\w*+) ?(?:\+\+|--|[-+*/%]?=(?!=))|(?:\+\+|--) ?([A-Za-z_]\w*)", text):
            self._variables |= {before or after: [unknown(f"(({shown(text)}))")] for before, after in assigned}
        elif re.fullmatch(r"[\w ()+*/%<>=!-]{1,300}", text) and not re.search(r"\b\d+[^\W\d]", text):
            try:
                return self._calculate(ast.parse(text.strip(), mode="eval").body)
            except (SyntaxError, ValueError, ZeroDivisionError):
                pass
        return None

    def _calculate(self, node: ast.expr) -> int:
        value: Any = None
        match node:
            case ast.Constant(int()):
                value = node.value
            case ast.Name(name) if (items := self._variables.get(name)) is not None:
                value = whole_number("".join(items[:1]) or "0")
            case ast.UnaryOp(ast.USub(), operand):
                value = -self._calculate(operand)
            case ast.BoolOp(kind, operands):
                value = (all if isinstance(kind, ast.And) else any)(map(self._calculate, operands))
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]) if type(sign) in _OPERATIONS:
                value = _OPERATIONS[type(sign)](self._calculate(left), self._calculate(right))
        if value is None or abs(value) >= 2**63:
            raise ValueError
        return int(value)

    def _expand(self, word: str, use: _Use, in_quotes: bool = False) -> str:
        self._reading.spend(len(word))
        parts, size = [], 0
        for piece in pieces(word, in_quotes):
            parts.append(self._piece(piece, use, in_quotes))
            size += len(parts[-1])
            if size > MOST_CHARACTERS:
                break
        self._reading.spend(size)
        return "".join(parts)

    def _piece(self, piece: str, use: _Use, in_quotes: bool) -> str:
        def quoted(text: str) -> str:
            return glob.escape(text) if use == "pattern" else text

        if len(piece) == 1 or piece[0] not in "'\"\\$`<>":
            return quoted(piece) if in_quotes else _BREAK if use == "fields" and piece.isspace() else piece
        if piece[0] == "'" or (piece.startswith("$'") and "\\" not in piece):
            return _QUOTED + quoted(piece.removeprefix("$")[1:-1])
        if piece[0] == '"':
            inner = self._expand(piece[1:-1], use, in_quotes=True)
            return inner if _ALL_ITEMS.fullmatch(piece) else _QUOTED + inner
        if piece[0] == "\\":
            return "" if piece[1] == "\n" else quoted(piece if in_quotes and piece[1] not in '$`"\\' else piece[1])
        if piece.startswith("$((") and (number := self.number(piece[2:-1])) is not None:
            return str(number)
        if _NPU_PROBE.fullmatch(piece):  # so verl's examples ask for their hardware, and this package has no other
            self._reading.note("The script asks whether it is on an Ascend NPU. Its settings for GPUs were taken.")
            return "gpu"
        reference = _REFERENCE.fullmatch(piece[2:-1] if piece.startswith("${") else piece[1:])
        value = self._value(reference, use, in_quotes) if piece[0] == "$" and reference else None
        return unknown(piece[2:-1] if piece.startswith("${<") else piece) if value is None else value

    def _value(self, reference: re.Match[str], use: _Use, in_quotes: bool) -> str | None:
        counts, name, index, or_empty, sign, other = reference.groups()
        spread = name if name in "@*" else index if index in ("@", "*") else None
        if name.isdecimal():
            items = (self._variables["@"] or [])[int(name[:9]) - 1 :][:1] or None if int(name[:9]) else [unknown("$0")]
        else:
            items = self._variables.get("@" if name in "@*#" else name)
        self._reading.spend(sum(len(item) + 1 for item in items or ()) // 2)
        if items is not None and (counts or name == "#"):
            return str(len(items)) if is_known(*items) and (spread or name == "#") else None
        if items and not spread:
            items = items[int(index or 0) :][:1] if is_known(*items[: int(index or 0)]) else [unknown(reference[0])]
        joined = "".join(items or [])
        if sign and joined and not re.sub(r"\x00\w*\x00", "", joined):  # it may turn out to be empty
            return joined if sign != "+" else None
        is_set = bool(joined if or_empty else items)
        if sign == "=" and not is_set:
            items = self._variables[name] = [self._expand(other, "text", in_quotes).replace(_QUOTED, "")]
        elif sign == "?" and not is_set:  # the script insists on getting it from the environment
            items = self._variables[name] = [unknown(f"${name}")]
        elif sign in ("-", "+") and is_set == (sign == "+"):
            return self._expand(other, use, in_quotes)
        elif sign == "+":
            return ""
        return None if items is None else self._joined(items, spread, use, in_quotes)

    def _joined(self, items: list[str], spread: str | None, use: _Use, in_quotes: bool) -> str | None:
        separators = "".join(self._variables.get("IFS") or [" \t\n"])
        if not is_known(separators):
            return None
        if use == "fields" and not in_quotes:
            return _BREAK.join(items).translate(dict.fromkeys(map(ord, separators), _BREAK))
        if use == "fields" and spread == "@":
            return _BREAK.join(_QUOTED + item for item in items)
        text = (separators[:1] if spread == "*" else " ").join(items)
        return glob.escape(text) if use == "pattern" and in_quotes else text
