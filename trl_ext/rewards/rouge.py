"""ROUGE in any script, and the instructor that pays it."""

import re
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

from trl_ext.errors import UsageError
from trl_ext.generation.texts import Completion
from trl_ext.rewards.instructor import PrefixInstructor
from trl_ext.rewards.sentences import split_sentences, split_words
from trl_ext.rewards.texts import completion_text, get_column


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


class RougeInstructor(PrefixInstructor):
    """Rewards each sentence with the change that it makes to the stemmed ROUGE F1 of the text so far.

    ROUGE is from Lin (2004), "ROUGE: A Package for Automatic Evaluation of Summaries".

    Args:
        reference_column: The column of reference texts. A cell may hold a list, of which the best match counts. A row
            with no reference is not scored.
        variant: "rouge1" to "rouge9", "rougeL" or "rougeLsum".
    """

    def __init__(self, reference_column: str = "summary", variant: str = "rouge1") -> None:
        if not re.fullmatch(r"rouge([1-9]|L|Lsum)", variant):
            raise UsageError(f'"{variant}" is not a ROUGE variant. Choose rouge1 to rouge9, rougeL or rougeLsum.')
        super().__init__(self._score_texts)
        self.reference_column = reference_column
        self.variant = variant

    def _score_texts(self, completions: list[Completion], **columns: Any) -> list[float | None]:
        cells = get_column(columns, self.reference_column, self, "reference_column")
        return [
            rouge_f1(completion_text(completion), references, self.variant) if references else None
            for completion, references in zip(completions, map(as_references, cells), strict=True)
        ]
