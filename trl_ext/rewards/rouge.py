"""ROUGE in any script, and the instructor that pays it."""

import re
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import chain, pairwise
from typing import Any

from trl_ext.data.prompts import Prompt
from trl_ext.errors import UsageError
from trl_ext.rewards.growing_rouge import Words, rouge_l, rouge_lsum, rouge_n
from trl_ext.rewards.instructor import PrefixInstructor, gains_of, prefixes_of
from trl_ext.rewards.inventions import invented_terms
from trl_ext.rewards.junk import by_piece, junk_spans
from trl_ext.rewards.sentences import find_words, split_sentences, split_words
from trl_ext.rewards.texts import get_column, get_sources

JUNK_PENALTY = 0.03
_MOST_CHARGED = 10


@cache
def _stemmer() -> Callable[[str], str]:
    from nltk.stem.porter import PorterStemmer  # here, since nltk adds a second to the start of every command

    return lru_cache(maxsize=2**16)(PorterStemmer().stem)


class _StemmingTokenizer:
    """On ASCII text, the tokens of rouge-score's own tokenizer, which drops every other character."""

    @staticmethod
    @lru_cache(maxsize=2**10)
    def tokenize(text: str) -> list[str]:
        stem = _stemmer()
        return [stem(word) if len(word) > 3 and word.isascii() else word for word in split_words(text)]


@cache
def _scorer(variant: str) -> Any:
    from rouge_score.rouge_scorer import RougeScorer  # which imports nltk

    return RougeScorer([variant], tokenizer=_StemmingTokenizer())


def as_references(cell: Any) -> list[str]:
    """A reference column's cell, which may hold one text, several or none."""
    cells = cell if isinstance(cell, list | tuple) else [cell]
    return [str(text) for text in cells if text is not None and str(text).strip()]


def rouge_f1(text: str, references: Sequence[str], variant: str) -> float:
    """Stemmed ROUGE F1 against the reference that suits `text` best."""
    if variant == "rougeLsum":
        text, *references = ("\n".join(split_sentences(each)) for each in (text, *references))
    return max(float(_scorer(variant).score(reference, text)[variant].fmeasure) for reference in references)


def _prefix_f1s(pieces: list[str], references: Sequence[str], variant: str) -> list[float]:
    """`rouge_f1` of the text up to the end of each piece, without matching the earlier pieces again."""
    tokenize = _StemmingTokenizer.tokenize
    words = [tokenize(piece) for piece in pieces]
    if variant == "rougeLsum":
        # Each prefix is split anew, since where a sentence ends may depend on what follows it.
        texts = [_words_by_line(prefix) for prefix in prefixes_of(pieces)]
        scores = [rouge_lsum(texts, _words_by_line(reference)) for reference in references]
    elif list(chain(*words)) != tokenize("".join(pieces)):  # a separator has cut a word in two
        return [rouge_f1(prefix, references, variant) for prefix in prefixes_of(pieces)]
    elif variant == "rougeL":
        scores = [rouge_l(words, tokenize(reference)) for reference in references]
    else:
        scores = [rouge_n(words, tokenize(reference), int(variant[-1])) for reference in references]
    return [max(by_reference) for by_reference in zip(*scores, strict=True)]


def _words_by_line(text: str) -> list[Words]:
    lines = (line.strip() for line in "\n".join(split_sentences(text)).split("\n"))
    return [_StemmingTokenizer.tokenize(line) for line in lines if line]


class RougeInstructor(PrefixInstructor):
    """Rewards each sentence with the change that it makes to the stemmed ROUGE F1 of the text so far, less its junk.

    ROUGE is from Lin (2004), "ROUGE: A Package for Automatic Evaluation of Summaries". It sees no punctuation, hardly
    minds a loop, and pays for a lucky guess at a name. On a text without those, this reward is plain ROUGE.

    Args:
        reference_column: The column of reference texts. A cell may hold a list, of which the best match counts. A row
            with no reference is not scored.
        variant: "rouge1" to "rouge9", "rougeL" or "rougeLsum".
        junk_penalty: What a sentence pays for each word of a loop, each mark of filler, each word after its fiftieth,
            and each invented name or number, up to ten of them.
        allow_new_names: If false, a name or number that the document lacks is invented, and matches nothing in the
            reference. Set it where the prompt is a question and no document.
        document_column: The column that holds the document. If None, the prompt and all texts but the reference.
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
        if not junk_penalty >= 0:
            raise UsageError(f"junk_penalty={junk_penalty} would pay for junk. Set it to 0 or more.")
        self.__name__ = type(self).__name__
        self.reference_column, self.variant, self.document_column = reference_column, variant, document_column
        self.junk_penalty, self.allow_new_names = junk_penalty, allow_new_names

    def score_sentences(self, prompts: list[Prompt], sentences: list[list[str]], **columns: Any) -> list[Any]:
        cells = get_column(columns, self.reference_column, self, "reference_column")
        documents = get_sources(prompts, columns, self.document_column, self.reference_column, self)
        return [self._score(*row) for row in zip(sentences, map(as_references, cells), documents, strict=True)]

    def _score(self, pieces: list[str], references: list[str], document: str) -> list[float] | None:
        if not references:
            return None
        text = "".join(pieces)
        junk = junk_spans(text) if self.junk_penalty else []
        if not self.allow_new_names:
            in_text = invented_terms(text, document)
            junk = sorted({*junk, *in_text})
            # The reference's own count too, or they would pay where the policy writes them in lower case.
            sources = [(text, in_text), *((each, invented_terms(each, document)) for each in references)]
            invented = {
                word for each, spans in sources for start, end in spans for word in split_words(each[start:end])
            }
            references = [_unmatchable(invented, reference) for reference in references]
        gains = gains_of(pieces, _prefix_f1s(pieces, references, self.variant)) or []
        charges = (self.junk_penalty * min(len(spans), _MOST_CHARGED) for spans in by_piece(junk, pieces))
        return [gain - charge for gain, charge in zip(gains, charges, strict=True)]


def _unmatchable(words: set[str], reference: str) -> str:
    """The reference with a mark on each of `words`. It stays as long, and has the same sentences."""
    ends = [found.end() for found in find_words(reference) if found[0].lower() in words]
    return "\u01c2".join(reference[start:end] for start, end in pairwise([0, *ends, len(reference)]))
