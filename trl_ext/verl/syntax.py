"""A shell script as a tree of statements.

tree-sitter gives the statements. It cuts some words wrongly (`$a/$b.c`, `$(((a + b) / 2))`, a continued line), so it
gets each word as a number, and the words are kept beside the tree.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from trl_ext.errors import UsageError

_KEYWORDS = {
    *("if", "then", "elif", "else", "fi", "case", "in", "esac", "for", "while", "until", "do", "done"),
    *("function", "{", "}", "!"),
}
_MOST_WORDS = 20_000
_CLOSERS = {'"': '"', "$(": ")", "<(": ")", ">(": ")", "(": ")", "${": "}"}
_OPENER = re.compile(r'"|[$<>]?\(|\$\{')
_FLAT = r"\\.|`[^`]*+`|\$(?:[A-Za-z_]\w*+|[\d@*#?$!])|[\w./:=,+-]++"
_FLAT_IN_QUOTES = re.compile(_FLAT, re.DOTALL | re.ASCII)
_FLAT_OUTSIDE = re.compile(rf"'[^']*+'|\$'(?:\\.|[^'\\])*+'|{_FLAT}", re.DOTALL | re.ASCII)
# Spaces after the backslash, and PowerShell's backtick, are what pasting brings.
_CONTINUATION = re.compile(r"\\\n|(?<=\s)\\[ \t]*+(?:\n|\Z)|(?<= )`\n")
_GAP = re.compile(rf"(?:[^\S\n]++|#[^\n]*+|{_CONTINUATION.pattern})*+")
_OPERATOR = re.compile(r"\d?(?:<<<|<<-?|&?>>|&>|[<>][&|]?(?!\())|;;&|;;|;&|&&|\|\||\|&|[\n;|&)]|\((?!\()")
_WORD_END = re.compile(r"[\s;|&()]|[<>](?!\()|\Z")
_PLACEHOLDER = re.compile(r"(?<=[=/])<[\w ./-]{1,80}>")


@dataclass(frozen=True)
class Word:
    text: str
    """With its quotes."""
    line: int
    items: tuple[str, ...] | None = None
    """The words within `NAME=( ... )` or `[[ ... ]]`."""


class Script:
    def __init__(self, text: str) -> None:
        self._words: list[Word] = []
        outline = []
        for token in _statement_tokens(text):
            if isinstance(token, str) or token.text in _KEYWORDS:
                outline.append(token if isinstance(token, str) else token.text)
            else:
                outline.append(f"w{len(self._words)}")
                self._words.append(token)
        if len(outline) > _MOST_WORDS:
            raise UsageError(f"The script has more than {_MOST_WORDS:,} words. Paste the command alone.")
        self._outline = f"{' '.join(outline)}\n".encode()
        self.root = node = Parser(Language(tree_sitter_bash.language())).parse(self._outline).root_node
        if node.has_error:
            while faulty := [child for child in node.children if child.has_error]:
                node = faulty[0]
            near = re.search(rb"w(\d+)", self._outline[node.start_byte :])
            line = self._words[int(near[1])].line if near else text.rstrip().count("\n") + 1
            raise UsageError(f"The text is no whole bash script near line {line}. Mend it, or paste the command alone.")

    def words(self, node: Node) -> list[Word]:
        tokens = self._outline[node.start_byte : node.end_byte].decode().split()
        return [self._words[int(token[1:])] if re.fullmatch(r"w\d+", token) else Word(token, 0) for token in tokens]

    def quote(self, node: Node) -> str:
        """Its beginning, for a message."""
        words = self.words(node)
        line = next((word.line for word in words if word.line), 1)
        return f"line {line} ({' '.join(' '.join([word.text, *(word.items or ())]) for word in words)[:80]})"


def pieces(text: str, in_quotes: bool = False) -> Iterator[str]:
    """A word's quoted parts, expansions, escapes and plain text, in turn."""
    start = 0
    while start < len(text):
        end = _piece_end(text, start, in_quotes)
        yield text[start:end]
        start = end


def _piece_end(text: str, start: int, in_quotes: bool, counts_brackets: bool = False) -> int:
    if flat := (_FLAT_IN_QUOTES if in_quotes else _FLAT_OUTSIDE).match(text, start):
        return flat.end()
    opener = _OPENER.match(text, start)
    if opener and (counts_brackets or opener[0][0] in '"$' or (opener[0] != "(" and not in_quotes)):
        closer, end = _CLOSERS[opener[0]], opener.end()
        while end < len(text) and text[end] != closer:
            end = _piece_end(text, end, closer == '"' or (in_quotes and closer == "}"), closer == ")")
        if end < len(text):
            return end + 1
    elif text[start] != "`" and (in_quotes or text[start] != "'"):
        return start + 1
    raise _never_closed(text[start:])


def _never_closed(rest: str) -> UsageError:
    return UsageError(f"What opens at {rest.splitlines()[0][:60]} is never closed. Paste the whole command.")


def _statement_tokens(text: str) -> Iterator[Word | str]:
    """Words and operators, without redirections. An array or a `[[` test is one word."""
    tokens = _tokens(text)
    ahead = next(tokens, None)
    while (token := ahead) is not None:
        ahead = next(tokens, None)
        if isinstance(token, str) and set(token) & set("<>"):
            ahead = next(tokens, None) if isinstance(ahead, Word) else ahead
        elif isinstance(token, Word) and (token.text == "[[" or (token.text.endswith("=") and ahead == "(")):
            closer, items = "]]" if token.text == "[[" else ")", []
            ahead = next(tokens, None) if closer == ")" else ahead
            while (item := ahead.text if isinstance(ahead, Word) else ahead) != closer:
                if item is None:
                    raise _never_closed(token.text)
                items += [item] * (item != "\n")
                ahead = next(tokens, None)
            yield Word(token.text, token.line, tuple(items))
            ahead = next(tokens, None)
        else:
            yield token


def _tokens(text: str) -> Iterator[Word | str]:
    """Without comments and the bodies of here-documents."""
    position, counted, line, previous = 0, 0, 1, ""
    delimiters: list[str] = []
    while (gap := _GAP.match(text, position)) and (position := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        if operator := _OPERATOR.match(text, position):
            position, previous = operator.end(), operator[0]
            yield previous
            while previous == "\n" and delimiters:
                end = re.compile(rf"(?m)^\t*{re.escape(delimiters.pop(0))}$").search(text, position)
                position = end.end() if end else len(text)
        else:
            word, position = _word_at(text, position)
            delimiters += [re.sub(r"['\"\\]", "", word)] * (previous in ("<<", "<<-"))
            previous = ""
            yield Word(word, line)


def _word_at(text: str, start: int) -> tuple[str, int]:
    parts: list[str] = []
    while True:
        if joint := _CONTINUATION.match(text, start):
            start = joint.end()
        elif blank := _PLACEHOLDER.match(text, start):  # data.train_files=<your file> is no redirection
            parts.append(f"${{{blank[0]}}}")
            start = blank.end()
        elif parts and _WORD_END.match(text, start):
            return "".join(parts), start
        else:
            end = _piece_end(text, start, in_quotes=False, counts_brackets=True)
            parts.append(text[start:end])
            start = end
