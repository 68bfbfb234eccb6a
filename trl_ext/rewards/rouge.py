"""ROUGE in any script, and the instructor that pays it."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import accumulate, chain
from typing import Any

from trl_ext.data.messages import is_chat
from trl_ext.data.prompts import Prompt
from trl_ext.errors import UsageError
from trl_ext.rewards.growing_rouge import Words, rouge_l, rouge_lsum, rouge_n
from trl_ext.rewards.instructor import PrefixInstructor, gains_of, prefixes_of
from trl_ext.rewards.inventions import invented_terms
from trl_ext.rewards.junk import beyond_references, by_piece, junk_spans
from trl_ext.rewards.sentences import Span, find_words, split_sentences, split_words
from trl_ext.rewards.texts import get_column, get_sources

WordScores = list[float | None]
"""For each word of a text; None where it counts neither way."""

JUNK_PENALTY = 0.03
_MOST_CHARGED = 10


@cache
def _stemmer() -> Callable[[str], str]:
    from nltk.stem.porter import PorterStemmer  # here, since nltk adds a second to the start of every command

    return lru_cache(maxsize=2**16)(PorterStemmer().stem)


@lru_cache(maxsize=2**10)
def stems(text: str) -> list[str]:
    """On ASCII text, the tokens of rouge-score's own tokenizer, which drops every other character."""
    stem = _stemmer()
    return [stem(word) if len(word) > 3 and word.isascii() else word for word in split_words(text)]


def is_function_word(word: str) -> bool:
    """By its length. Such words match most often, and credit for them would fill a text with "to be the"."""
    return len(word) <= 3 and word.isascii() and not word.isdecimal()


def as_references(cell: Any) -> list[str]:
    """A reference column's cell, which may hold one text, several or none."""
    cells = cell if isinstance(cell, list | tuple) else [cell]
    if is_chat(cells):
        cells = [cells[-1].get("content")]
    texts = (str(text) for text in cells if text is not None and text == text)  # pandas has NaN for an empty cell
    return [text for text in texts if text.strip()]


def rouge_f1(text: str, references: Sequence[str], variant: str) -> float:
    """Stemmed ROUGE F1 against the reference that suits `text` best."""
    return _prefix_f1s([text], references, variant)[0]


def _prefix_f1s(pieces: list[str], references: Sequence[str], variant: str) -> list[float]:
    """`rouge_f1` of the text up to the end of each piece, without matching the earlier pieces again."""
    words, text = list(map(stems, pieces)), "".join(pieces)
    if list(chain(*words)) != stems(text):  # a separator has cut a word in two
        return [rouge_f1(prefix, references, variant) for prefix in prefixes_of(pieces)]
    if variant == "rougeLsum":
        lines = _stems_by_line(text)
        lengths = [*accumulate(map(len, words[:-1])), sum(map(len, lines))]
        scores = [rouge_lsum(lines, lengths, _stems_by_line(reference)) for reference in references]
    elif variant == "rougeL":
        scores = [rouge_l(words, stems(reference)) for reference in references]
    else:
        scores = [rouge_n(words, stems(reference), int(variant[-1])) for reference in references]
    return [max(by_reference) for by_reference in zip(*scores, strict=True)]


def _stems_by_line(text: str) -> list[Words]:
    return [stems(line) for sentence in split_sentences(text) for line in sentence.split("\n")]


class ContentInstructor(PrefixInstructor):
    """A score by words sees no punctuation, and hardly minds a loop or an invented name. So it charges for them."""

    def __init__(
        self, *, junk_penalty: float = JUNK_PENALTY, allow_new_names: bool = False, document_column: str | None = None
    ) -> None:
        if not junk_penalty >= 0:
            raise UsageError(f"junk_penalty={junk_penalty} would pay for junk. Set it to 0 or more.")
        self.junk_penalty, self.allow_new_names, self.document_column = junk_penalty, allow_new_names, document_column

    def _junk(self, text: str, documents: list[str], references: list[str]) -> list[Span]:
        junk = junk_spans(text, documents, references) if self.junk_penalty else []
        if self.junk_penalty and not self.allow_new_names:
            junk = sorted({*junk, *beyond_references(invented_terms, text, documents, references)})
        return junk

    def _less_junk(self, gains: list[float], pieces: list[str], junk: list[Span]) -> list[float]:
        charges = (self.junk_penalty * min(len(spans), _MOST_CHARGED) for spans in by_piece(junk, pieces))
        return [gain - charge for gain, charge in zip(gains, charges, strict=True)]

    def _by_word(self, text: str, chance: Callable[[str, int], float], wanted: float, junk: list[Span]) -> WordScores:
        """`chance` is that of a match for a stem that was said so often before, among `wanted` words to match."""
        words, said, scores = find_words(text), Counter[str](), list[float | None]()
        is_junk = {place for span in junk for place in range(*span)}
        for word in words:
            stem = "".join(stems(word[0]))
            match = -1.0 if word.start() in is_junk else chance(stem, said[stem])
            is_neutral = is_function_word(word[0]) and match >= 0
            scores.append(None if is_neutral else 2 * match / (len(words) + wanted))
            said[stem] += 1
        return scores


class RougeInstructor(ContentInstructor):
    """Rewards each sentence with the change that it makes to the text's stemmed ROUGE F1 (Lin 2004), less its junk.

    Args:
        reference_column: The references' column. Of a list, the best match counts. A row with none is not scored.
        variant: "rouge1" to "rouge9", "rougeL" or "rougeLsum".
        junk_penalty: The charge for each word or mark of junk (docs/instructors.md), up to ten a sentence.
        allow_new_names: Do not charge for invented names and numbers.
        document_column: The document's column. If None, the prompt and all texts but the reference.
    """

    def __init__(
        self,
        reference_column: str = "summary",
        variant: str = "rouge1",
        *,
        junk_penalty: float = JUNK_PENALTY,
        allow_new_names: bool = False,
        document_column: str | None = None,
    ) -> None:
        if not re.fullmatch(r"rouge([1-9]|L|Lsum)", variant):
            raise UsageError(f'"{variant}" is not a ROUGE variant. Choose rouge1 to rouge9, rougeL or rougeLsum.')
        super().__init__(junk_penalty=junk_penalty, allow_new_names=allow_new_names, document_column=document_column)
        self.reference_column, self.variant = reference_column, variant

    def _read(self, prompts: list[Prompt], columns: dict[str, Any]) -> tuple[Iterator[list[str]], list[list[str]]]:
        """Each row's references, and its documents."""
        references = map(as_references, get_column(columns, self.reference_column, self, "reference_column"))
        return references, get_sources(prompts, columns, self.document_column, self.reference_column, self)

    def score_sentences(
        self, prompts: list[Prompt], sentences: list[list[str]], **columns: Any
    ) -> list[list[float] | None]:
        return [self._score(*row) for row in zip(sentences, *self._read(prompts, columns), strict=True)]

    def _score(self, pieces: list[str], references: list[str], documents: list[str]) -> list[float] | None:
        if not references:
            return None
        totals = _prefix_f1s(pieces, references, self.variant)
        gains = gains_of(pieces, totals, list(map(self.split, references)))
        return self._less_junk(gains, pieces, self._junk("".join(pieces), documents, references))

    def score_words(self, prompts: list[Prompt], texts: list[str], **columns: Any) -> list[WordScores]:
        return list(map(self._score_words, texts, *self._read(prompts, columns)))

    def _score_words(self, text: str, references: list[str], documents: list[str]) -> WordScores:
        if not references:
            return []
        held = Counter(stems(max(references, key=lambda each: rouge_f1(text, [each], "rouge1"))))
        junk = self._junk(text, documents, references)
        return self._by_word(text, lambda stem, earlier: float(earlier < held[stem]), held.total(), junk)
