"""What a summary earns beside ROUGE: for being supported by its document and, without references, for covering it."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from typing import Any

from scipy.special import pdtrc

from trl_ext.data.prompts import Prompt, prompt_text
from trl_ext.errors import UsageError
from trl_ext.rewards.copying import copied_share
from trl_ext.rewards.instructor import Instructor, gains_of, prefixes_of
from trl_ext.rewards.reference_free import EntailmentInstructor, ModelInstructor
from trl_ext.rewards.rouge import ContentInstructor, WordScores, as_references, is_function_word, stems
from trl_ext.rewards.sentences import find_words, split_words
from trl_ext.rewards.texts import get_documents

SUPPORT_WEIGHT = 1.5
# Where no reference shows them: a summary's length as a share of its document's, and how much of it may be copied.
_USUAL_LENGTH, _FEWEST_WORDS, _MOST_WORDS = 0.2, 10, 60
_USUAL_COPYING, _USUAL_VARIETY = 0.4, 0.85
# So a copy earns about what a fair paraphrase does. At 0, a policy learns to misspell a word in each copied run.
_KEPT_BY_A_COPY = 0.3
_SPREAD = 0.1  # of the copied share, between good summaries of one document


def usual_length(document: str) -> float:
    """In words."""
    return min(max(_USUAL_LENGTH * len(stems(document)), _FEWEST_WORDS), _MOST_WORDS)


class SupportInstructor(Instructor):
    """Rewards each sentence for being supported by the document, unless it is copied from there.

    docs/invent_less.md says what is paid.

    Args:
        checker: A checker's folder, an NLI model's id, or an instructor of that kind. By default an
            `EntailmentInstructor` that reads one passage.
        reference_column: The references' column. They show how long a summary is, and how much it copies.
        weight: The most that a text can earn. The default suits ROUGE or coverage as the other reward.
    """

    can_fork = False

    def __init__(
        self,
        checker: str | ModelInstructor | None = None,
        reference_column: str | None = "summary",
        *,
        weight: float = SUPPORT_WEIGHT,
    ) -> None:
        if not weight > 0:
            raise UsageError(f"weight={weight} would not pay for support. Set it above 0.")
        self.checker = checker if isinstance(checker, ModelInstructor) else EntailmentInstructor.quick(checker)
        self.reference_column, self.weight = reference_column, weight

    def _read(self, prompts: list[Prompt], columns: dict[str, Any]) -> tuple[Iterator[str], Iterator[list[str]]]:
        documents = map(prompt_text, get_documents(prompts, columns, self.checker.document_column, self))
        return documents, map(as_references, columns.get(self.reference_column or "", [None] * len(prompts)))

    def score_words(self, prompts: list[Prompt], texts: list[str], **columns: Any) -> list[WordScores]:
        """A word is in its place if the document or a reference has it after the same word; but only once."""
        scores = []
        for text, document, references in zip(texts, *self._read(prompts, columns), strict=True):
            has_room = copied_share(text, document) < _allowed_copying(document, references) + _SPREAD
            known = {pair for source in (document, *references) for pair in pairwise(stems(source))}
            words = ["", *("".join(stems(word[0])) for word in find_words(text))]
            said: set[tuple[str, str]] = set()
            own: WordScores = []
            for pair in pairwise(words):
                place = -1 if pair in said else has_room and pair in known
                is_neutral = place >= 0 and all(map(is_function_word, pair))
                own.append(None if is_neutral else self.weight * place / (len(words) - 1))
                said.add(pair)
            scores.append(own)
        return scores

    def score_sentences(self, prompts: list[Prompt], sentences: list[list[str]], **columns: Any) -> list[list[float]]:
        documents, references = self._read(prompts, columns)
        others = {name: cells for name, cells in columns.items() if name != self.reference_column}
        shares = self.checker.score_sentences(prompts, sentences, **others)
        return [self._gains(*row) for row in zip(sentences, shares, documents, references, strict=True)]

    def _gains(self, pieces: list[str], shares: list[float], document: str, references: list[str]) -> list[float]:
        length = min((len(split_words(each)) for each in references), default=usual_length(document))
        copying = _allowed_copying(document, references)
        words = [len(split_words(piece)) for piece in pieces]
        supported = accumulate(share * len(pieces) * count for share, count in zip(shares, words, strict=True))
        variety = min(map(_variety, references), default=_USUAL_VARIETY)
        totals = []
        for prefix, good, said in zip(prefixes_of(pieces), supported, accumulate(words), strict=True):
            kept = _originality(copied_share(prefix, document), copying) * min(_variety(prefix) / variety, 1) ** 2
            totals.append(self.weight * kept * good / max(said, length, 1))
        return gains_of(pieces, totals)


def _allowed_copying(document: str, references: list[str]) -> float:
    return max((copied_share(each, document) for each in references), default=_USUAL_COPYING)


def _variety(text: str) -> float:
    """The share of its longer words that it has not used before."""
    words = [word for word in stems(text) if len(word) > 3]
    return len(set(words)) / len(words) if words else 1.0


def _originality(copied: float, allowed: float) -> float:
    excess = 0.0 if copied <= allowed else (copied - allowed) / (1 - allowed)
    return 1 - (1 - _KEPT_BY_A_COPY) * excess


class CoverageInstructor(ContentInstructor):
    """Rewards each sentence with how much more of the document the text covers. It needs no reference, and no model.

    The score is the ROUGE-1 F1 to be expected against a random fifth of the document's words (10 to 60). Each word is
    weighed by its length, since short words say little in any language.

    Args:
        junk_penalty: As for `RougeInstructor`.
        allow_new_names: Do not charge for invented names and numbers.
        document_column: The document's column. If None, the prompt.
    """

    def score_sentences(
        self, prompts: list[Prompt], sentences: list[list[str]], **columns: Any
    ) -> list[list[float] | None]:
        documents = map(prompt_text, get_documents(prompts, columns, self.document_column, self))
        return list(map(self._score, sentences, documents))

    def _score(self, pieces: list[str], document: str) -> list[float]:
        gains = gains_of(pieces, [_coverage(prefix, document) for prefix in prefixes_of(pieces)])
        return self._less_junk(gains, pieces, self._junk("".join(pieces), [document], []))

    def score_words(self, prompts: list[Prompt], texts: list[str], **columns: Any) -> list[WordScores]:
        documents = map(prompt_text, get_documents(prompts, columns, self.document_column, self))
        return [
            self._by_word(text, partial(_chance, document), usual_length(document), self._junk(text, [document], []))
            for text, document in zip(texts, documents, strict=True)
        ]


def _coverage(text: str, document: str) -> float:
    said, matched, words = Counter[str](), 0.0, stems(text)
    for word in words:
        matched += len(word) * _chance(document, word, said[word])
        said[word] += 1
    drawn = sum(len(word) * rate for word, rate in _rates(document).items())
    return 2 * matched / (sum(map(len, words)) + drawn) if words else 0.0


def _chance(document: str, word: str, earlier: int) -> float:
    """That the draw has the word more than `earlier` times."""
    return float(pdtrc(earlier, _rates(document).get(word, 0.0)))


@lru_cache(maxsize=64)
def _rates(document: str) -> dict[str, float]:
    """How often each word comes up in such a draw."""
    words = stems(document)
    return {word: count * usual_length(document) / len(words) for word, count in Counter(words).items()}
