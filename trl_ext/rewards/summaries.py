"""What a summary earns beside ROUGE: for being supported by its document and, without references, for covering it."""

from collections import Counter
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

from scipy.special import pdtrc

from trl_ext.data.prompts import Prompt, prompt_text
from trl_ext.errors import UsageError
from trl_ext.rewards.copying import copied_share
from trl_ext.rewards.instructor import Instructor, gains_of, prefixes_of
from trl_ext.rewards.reference_free import EntailmentInstructor, ModelInstructor
from trl_ext.rewards.rouge import JUNK_PENALTY, ContentInstructor, as_references, stems
from trl_ext.rewards.sentences import split_words
from trl_ext.rewards.texts import get_documents

SUPPORT_WEIGHT = 0.6
# Where no reference shows them: a summary's length as a share of its document's, and how much of it may be copied.
_USUAL_LENGTH, _FEWEST_WORDS, _MOST_WORDS = 0.2, 10, 60
_USUAL_COPYING = 0.2
_SPARE_COPYING = 0.25  # one text's share varies by about this much


def usual_length(document: str) -> float:
    """In words."""
    return min(max(_USUAL_LENGTH * len(stems(document)), _FEWEST_WORDS), _MOST_WORDS)


class SupportInstructor(Instructor):
    """Rewards each sentence for being supported by the document, unless it is copied from there.

    A text earns `weight` times the mean support of its words. Two easy ways to be supported do not pay. A text that is
    shorter than the reference is scored as if the words it lacks were unsupported. One that copies more than the
    reference keeps a part of its score that falls to 0 for a plain copy. Each sentence gets the change that it makes.

    Args:
        checker: What judges a sentence against its document. By default an `EntailmentInstructor` that reads one
            passage. The folder of a checker from `trl-ext reward`, an NLI model's id, or an instructor of that kind.
        reference_column: The references, which show how long a summary is and how much it copies. Without them, a fifth
            of the document (10 to 60 words) and 40%.
        weight: The most that a text can earn. The default suits ROUGE or coverage as the other reward.
    """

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
        self.__name__ = type(self).__name__
        self.reference_column, self.weight = reference_column, weight

    def score_sentences(self, prompts: list[Prompt], sentences: list[list[str]], **columns: Any) -> list[Any]:
        documents = map(prompt_text, get_documents(prompts, columns, self.checker.document_column, self))
        references = map(as_references, columns.get(self.reference_column or "", [None] * len(prompts)))
        others = {name: cells for name, cells in columns.items() if name != self.reference_column}
        shares = self.checker.score_sentences(prompts, sentences, **others)
        return [self._gains(*row) for row in zip(sentences, shares, documents, references, strict=True)]

    def _gains(self, pieces: list[str], shares: list[float], document: str, references: list[str]) -> Any:
        length = min((len(split_words(each)) for each in references), default=usual_length(document))
        copying = max((copied_share(each, document) for each in references), default=_USUAL_COPYING) + _SPARE_COPYING
        words = [len(split_words(piece)) for piece in pieces]
        supported = accumulate(share * len(pieces) * count for share, count in zip(shares, words, strict=True))
        totals = [
            self.weight * good / max(said, length, 1) * _originality(copied_share(prefix, document), copying)
            for prefix, good, said in zip(prefixes_of(pieces), supported, accumulate(words), strict=True)
        ]
        return gains_of(pieces, totals)


def _originality(copied: float, allowed: float) -> float:
    """Squared, since support rises faster with copying than a straight line would take back."""
    return 1.0 if copied <= allowed else ((1 - copied) / (1 - allowed)) ** 2


class CoverageInstructor(ContentInstructor):
    """Rewards each sentence with how much more of the document the text covers. It needs no reference, and no model.

    The score is the ROUGE-1 F1 to be expected against words drawn from the document at random, as many as a summary
    usually has: a fifth of the document, from 10 to 60. So the words that the document keeps coming back to count most.
    Each word is weighed by its length, since short words say little in any language.

    Args:
        junk_penalty: As for `RougeInstructor`.
        allow_new_names: If false, a name or number that the document lacks is invented.
        document_column: The column that holds the document. If None, the prompt.
    """

    def __init__(
        self, *, junk_penalty: float = JUNK_PENALTY, allow_new_names: bool = False, document_column: str | None = None
    ) -> None:
        super().__init__(junk_penalty, allow_new_names, document_column)

    def score_sentences(self, prompts: list[Prompt], sentences: list[list[str]], **columns: Any) -> list[Any]:
        documents = map(prompt_text, get_documents(prompts, columns, self.document_column, self))
        return list(map(self._score, sentences, documents))

    def _score(self, pieces: list[str], document: str) -> Any:
        gains = gains_of(pieces, [_coverage(prefix, document) for prefix in prefixes_of(pieces)]) or []
        return self._less_junk(gains, pieces, self._junk("".join(pieces), [document], []))

    def score_words(self, prompts: list[Prompt], texts: list[str], **columns: Any) -> list[list[float]]:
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
