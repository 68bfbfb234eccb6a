"""Splitting text into sentences and words, in any script."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import regex
import sentencex

Span = tuple[int, int]

# These scripts put no spaces between words, so each character counts as one.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(
    rf"[[{UNSPACED}]&&[\p{{L}}\p{{N}}]]\p{{M}}*|(?:[[\p{{L}}\p{{N}}]--[{UNSPACED}]]\p{{M}}*)+", regex.V1
)


def split_sentences(text: str, language: str = "en") -> list[str]:
    """Split text into sentences, in any script. A blank line ends a sentence; a single line break need not.

    Args:
        text: Any text. An empty one has no sentences.
        language: The code of the language whose abbreviations apply. The full stops of other scripts are known under
            every language.

    Returns:
        Pieces that join to exactly `text`. The space after a sentence stays with it.
    """
    return split_at(text, {boundary["end_index"] for boundary in sentencex.get_sentence_boundaries(language, text)})


def split_at(text: str, ends: set[int]) -> list[str]:
    """Cut before each of these characters. A blank piece joins the one before it, or at the start the one after it."""
    pieces: list[str] = []
    start = 0
    for end in sorted(ends | {len(text)}):
        piece, start = text[start:end], end
        if pieces and not (piece.strip() and pieces[-1].strip()):
            pieces[-1] += piece
        elif piece:
            pieces.append(piece)
    return pieces


def visible_spans(pieces: Sequence[str]) -> Iterator[Span]:
    """Where each piece lies in their text, without the space around it."""
    start = 0
    for piece in pieces:
        yield start + len(piece) - len(piece.lstrip()), start + len(piece.rstrip())
        start += len(piece)


def split_words(text: str) -> list[str]:
    """Lower-case words and numbers, without punctuation."""
    return _WORD.findall(unicodedata.normalize("NFC", text.lower()))


def find_words(text: str) -> list[regex.Match[str]]:
    """The words of `split_words` as they are written, with their places."""
    return list(_WORD.finditer(text))


def ngrams(words: Sequence[str], n: int) -> Iterator[tuple[str, ...]]:
    return zip(*(words[start:] for start in range(n)), strict=False)


def find_repeats(sentences: list[str], references: Iterable[list[str]] = ()) -> list[bool]:
    """Whether each sentence has the same words as an earlier one, and by now more often than any reference has it."""
    held = [Counter(map(_wording, reference)) for reference in references]
    said: Counter[tuple[str, ...]] = Counter()
    repeats = []
    for wording in map(_wording, sentences):
        said[wording] += 1
        repeats.append(said[wording] > max([1, *(counts[wording] for counts in held)]))
    return repeats


def _wording(sentence: str) -> tuple[str, ...]:
    return tuple(split_words(sentence)) or (sentence.strip(),)


def find_payable(sentences: list[str]) -> list[bool]:
    """Whether each sentence has a word, and repeats no earlier one."""
    pairs = zip(sentences, find_repeats(sentences), strict=True)
    return [bool(split_words(sentence)) and not is_repeat for sentence, is_repeat in pairs]
