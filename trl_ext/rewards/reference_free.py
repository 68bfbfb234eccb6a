"""Instructors that need no reference summary: a model gives each sentence a probability."""

import math
from collections.abc import Mapping
from functools import lru_cache, partial
from itertools import islice
from typing import Any, Self

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, PreTrainedModel, PreTrainedTokenizerBase

from trl_ext.data.prompts import Prompt, PromptEncoder, prompt_text
from trl_ext.errors import UsageError
from trl_ext.generation.readers import open_reader
from trl_ext.generation.sampling import left_pad
from trl_ext.models.classifiers import hub_options
from trl_ext.models.loading import load_config, load_tokenizer
from trl_ext.models.precision import bf16_is_fast
from trl_ext.rewards.checker import PASSAGE_TOKENS, Checker, novelty
from trl_ext.rewards.instructor import Instructor
from trl_ext.rewards.junk import kept_shares
from trl_ext.rewards.passages import Passages, document_text, passage_picker, short_pieces
from trl_ext.rewards.scoring_models import Classifier, ScoringModel
from trl_ext.rewards.sentences import find_payable, split_sentences, split_words, visible_spans
from trl_ext.rewards.text_formats import as_literal, read_mark
from trl_ext.rewards.texts import get_documents, get_sources

NLI_MODEL = "cross-encoder/nli-MiniLM2-L6-H768"
_WINDOW_SENTENCES, _MAX_WINDOWS = 2, 1
_NOVELTY_COST = 0.25


class ModelInstructor(Instructor):
    """Pays each sentence its probability over the number of sentences, so a completion earns their mean.

    Adding a sentence helps only if it is better than the others, and an empty text earns the least there is, 0.
    A repeat, or a sentence without a word, earns 0 and still counts. So does one of which half is junk.
    """

    averages = True
    can_fork = False
    document_column: str | None = None
    _latest: Mapping[tuple[str, str], float] = {}
    """By document and sentence, the probabilities of the last batch."""

    def score_sentences(self, prompts: list[Prompt], sentences: list[list[str]], **columns: Any) -> list[list[float]]:
        sources = get_sources(prompts, columns, None, None, self)
        return list(map(_shares_of_mean, sentences, self.score_steps(prompts, sentences, columns), sources))

    def probabilities(self, documents: list[str], sentences: list[str]) -> list[float]:
        """How good each sentence is, from 0 to 1, for the document beside it."""
        raise NotImplementedError

    def score_steps(self, prompts: list[Prompt], steps: list[list[str]], columns: dict[str, Any]) -> list[list[float]]:
        """Each sentence's probability. A model that reads a completion whole overrides this, not `probabilities`."""
        documents = map(prompt_text, get_documents(prompts, columns, self.document_column, self))
        questions = [
            [
                (document, sentence.strip()) if is_payable else None
                for sentence, is_payable in zip(pieces, find_payable(pieces), strict=True)
            ]
            for document, pieces in zip(documents, steps, strict=True)
        ]
        distinct = list(dict.fromkeys(question for row in questions for question in row if question))
        found = self.probabilities([each[0] for each in distinct], [each[1] for each in distinct]) if distinct else []
        self._latest = answers = dict(zip(distinct, found, strict=True))
        return [[answers[question] if question else 0.0 for question in row] for row in questions]


def _shares_of_mean(pieces: list[str], probabilities: list[float], sources: list[str]) -> list[float]:
    """What each of a completion's sentences earns, after what it loses for junk."""
    rows = zip(probabilities, kept_shares(pieces, sources), find_payable(pieces), strict=True)
    return [probability * kept / len(pieces) if is_payable else 0.0 for probability, kept, is_payable in rows]


class ClassifierInstructor(ModelInstructor):
    """Rewards each sentence, read alone, with the probability that a sequence classifier gives to `label`.

    Args:
        model: A model id, a folder, or a loaded sequence classifier.
        label: The output to read, by name or index. A model with one output needs none.
        tokenizer: If None, the model's own.
        max_length: Longer sentences are truncated to this many tokens. If None, the model's own limit.
        batch_size: Sentences in one forward pass.
        **init_kwargs: For `from_pretrained`, such as `dtype`.
    """

    def __init__(
        self,
        model: str | PreTrainedModel,
        label: str | int | None = None,
        *,
        tokenizer: PreTrainedTokenizerBase | None = None,
        max_length: int | None = None,
        batch_size: int = 32,
        **init_kwargs: Any,
    ) -> None:
        self._classifier = Classifier(model, label, tokenizer, max_length, batch_size, **init_kwargs)

    def probabilities(self, documents: list[str], sentences: list[str]) -> list[float]:
        return self._classifier.probabilities([self._classifier.encode(sentence) for sentence in sentences])


class EntailmentInstructor(ModelInstructor):
    """Rewards each sentence with how well the document supports it, from 0 to 1.

    A natural language inference (NLI) model reads windows of neighbouring sentences, as in SummaC (Laban et al. 2022),
    and a passage of about 130 tokens gathered from the whole document. The score is the square root of its best
    probability, less 22% for each word that the document lacks, and more for a name or a number.

    Args:
        model: A model id, a folder, or a loaded classifier: an NLI model, or a checker (docs/reward_models.md).
        document_column: The column of the document: a text, a list of texts, or a record. If None, the prompt.
        label: The output that means entailment, by name or index.
        window_sentences: Windows have from 1 to this many sentences. At 0 it reads the passage alone, in half the time.
        max_windows: Of each size, it reads this many windows: those that share the most words with the sentence. None
            reads all.
        tokenizer: If None, the model's own.
        batch_size: Windows in one forward pass.
        **init_kwargs: For `from_pretrained`, such as `dtype`.
    """

    def __init__(
        self,
        model: str | PreTrainedModel = NLI_MODEL,
        *,
        document_column: str | None = None,
        label: str | int = "entailment",
        window_sentences: int = _WINDOW_SENTENCES,
        max_windows: int | None = _MAX_WINDOWS,
        tokenizer: PreTrainedTokenizerBase | None = None,
        batch_size: int = 16,
        **init_kwargs: Any,
    ) -> None:
        name = model if isinstance(model, str) else model.name_or_path
        tokenizer = tokenizer or load_tokenizer(name, **hub_options(init_kwargs))
        saved = read_mark(tokenizer).get("checker")
        self._checker = Checker(**saved) if saved else None
        if self._checker:
            if (label, max_windows) != ("entailment", _MAX_WINDOWS) or window_sentences not in (0, _WINDOW_SENTENCES):
                raise UsageError(f"{name} reads as it was trained. Leave out label, window_sentences and max_windows.")
            label = self._checker.label  # an adapter does not save the labels' names
        self._classifier = Classifier(model, label, tokenizer, None, batch_size, **init_kwargs)
        room = self._checker.passage_tokens if self._checker else PASSAGE_TOKENS
        self._passage = passage_picker(tokenizer, min(room, self._classifier.max_length // 2))
        self.document_column = document_column
        if window_sentences < 0 or (max_windows is not None and max_windows < 1):
            raise UsageError("Set window_sentences to 0 or more, and max_windows to 1 or more.")
        self._window_sentences, self._max_windows = window_sentences, max_windows
        self._longest_piece = max(self._classifier.max_length // (window_sentences + 2), 1)  # leaves the claim room
        self._windows = lru_cache(maxsize=64)(self._split_document)

    @classmethod
    def quick(cls, model: str | None = None, **init_kwargs: Any) -> Self:
        """For training: it reads the passage alone, in bfloat16 where the hardware has that."""
        dtype = "bfloat16" if bf16_is_fast(on_cpu=not torch.accelerator.is_available()) else "float32"
        init_kwargs.setdefault("dtype", dtype)
        return cls(model or NLI_MODEL, window_sentences=0, **init_kwargs)

    def probabilities(self, documents: list[str], sentences: list[str]) -> list[float]:
        pairs = list(zip(map(document_text, documents), sentences, strict=True))
        novelties = [novelty(*pair) for pair in pairs]
        if self._checker:
            logits = self._classifier.run([self._classifier.encode(self._passage(*pair), pair[1]) for pair in pairs])
            return self._checker.calibrated(self._checker.log_odds(logits), torch.tensor(novelties)).tolist()
        premises = [[self._classifier.encode(each, pair[1]) for each in self._premises(*pair)] for pair in pairs]
        found = iter(self._classifier.probabilities([each for own in premises for each in own]))
        best = [max(0.0, *islice(found, len(own))) for own in premises]
        # NLI models call many true paraphrases neutral, with more certainty than they have a right to.
        return [math.sqrt(each) * math.exp(-_NOVELTY_COST * new) for each, new in zip(best, novelties, strict=True)]

    @property
    def is_calibrated(self) -> bool:
        """Whether it is a checker from `trl-ext reward`. An NLI model scores most sentences below 0.5."""
        return self._checker is not None

    def unsupported(self, document: str, text: str, min_support: float = 0.5) -> list[dict[str, Any]]:
        """Find the sentences of a text that its document does not support.

        Args:
            document: What the text should be true to.
            text: A summary or an answer.
            min_support: A sentence that scores less is returned.

        Returns:
            For each, its "start", "end", "text" and "support", and the "passage" that was read beside it.
        """
        spans: list[dict[str, Any]] = [
            {"start": start, "end": end, "text": text[start:end]}
            for start, end in visible_spans(split_sentences(text))
            if split_words(text[start:end])
        ]
        support = {span["text"]: self._latest.get((document, span["text"])) for span in spans}
        if unread := [sentence for sentence, known in support.items() if known is None]:
            support.update(zip(unread, self.probabilities([document] * len(unread), unread), strict=True))
        return [
            span | {"support": score, "passage": self._passage(document_text(document), span["text"])}
            for span in spans
            if (score := support[span["text"]] or 0.0) < min_support
        ]

    def _premises(self, document: str, sentence: str) -> list[str]:
        words, premises = set(split_words(sentence)), [self._passage(document, sentence).strip()]
        for windows in self._windows(document):
            ranked = sorted(windows, key=lambda window: (-len(words & window[1]), len(window[0])))
            premises += [window for window, _ in ranked[: self._max_windows]]
        return list(dict.fromkeys(premises))

    def _split_document(self, document: str) -> list[list[tuple[str, set[str]]]]:
        """For each size, every window with its words."""
        pieces = short_pieces(document, self._classifier.tokenizer, self._longest_piece) or [""]
        by_size = [
            ["".join(pieces[start : start + size]).strip() for start in range(len(pieces) - size + 1)]
            for size in range(1, self._window_sentences + 1)
        ]
        return [[(window, set(split_words(window))) for window in windows] for windows in by_size]


class _NextTokenModel(ScoringModel):
    """Gives the logits of a few chosen tokens as the first of a reply."""

    token_ids: list[int]

    def _load(self, name: str, **init_kwargs: Any) -> tuple[PreTrainedModel, set[str]]:
        is_encoder_decoder = load_config(name, **hub_options(init_kwargs)).is_encoder_decoder
        auto_class = AutoModelForSeq2SeqLM if is_encoder_decoder else AutoModelForCausalLM
        model, report = auto_class.from_pretrained(name, output_loading_info=True, **init_kwargs)
        return model, set(report["missing_keys"])

    def _forward(self, batch: list[dict[str, list[int]]]) -> Tensor:
        ids, mask = left_pad([row["input_ids"] for row in batch], self.tokenizer.pad_token_id, self.model.device)
        return open_reader(self.model, ids, mask).step(None)[:, self.token_ids]


class JudgeInstructor(ModelInstructor):
    """Asks a local instruction model a yes/no question about each sentence, and rewards P(yes) / (P(yes) + P(no)).

    Args:
        model: A model id, a folder, or a loaded causal or encoder-decoder language model.
        rubric: The question, worded so that "yes" is good.
        document_column: The document's column. If None, the prompt.
        with_document: Whether the judge reads the document too.
        tokenizer: If None, the model's own.
        max_length: The most tokens that it reads, by default its own limit. The sentence gets up to a quarter, and a
            long document is cut to the sentences that share the rarest words with it.
        batch_size: Questions in one forward pass.
        **init_kwargs: For `from_pretrained`, such as `dtype`.
    """

    def __init__(
        self,
        model: str | PreTrainedModel,
        rubric: str = "Is the sentence supported by the document?",
        *,
        document_column: str | None = None,
        with_document: bool = True,
        tokenizer: PreTrainedTokenizerBase | None = None,
        max_length: int | None = None,
        batch_size: int = 4,
        **init_kwargs: Any,
    ) -> None:
        self._judge = _NextTokenModel(model, tokenizer, max_length, batch_size, **init_kwargs)
        yes, no = self._first_tokens("yes"), self._first_tokens("no")
        yes, no = yes - no, no - yes
        if not yes or not no:
            raise UsageError(f'The tokenizer of {self._judge.name} cannot tell "yes" from "no". Pass another judge.')
        self._judge.token_ids, self._num_yes = sorted(yes) + sorted(no), len(yes)
        self.document_column, self._rubric, self._with_document = document_column, rubric, with_document
        index = partial(Passages, tokenizer=self._judge.tokenizer, longest_piece=max(self._judge.max_length // 4, 1))
        self._passages = lru_cache(maxsize=64)(index)

    def _first_tokens(self, word: str) -> set[int]:
        spellings = [space + form for form in (word, word.title()) for space in ("", " ")]
        encoded = self._judge.tokenizer(spellings, add_special_tokens=False)["input_ids"]
        return {ids[0] for ids in encoded if ids} - {self._judge.tokenizer.unk_token_id}

    def probabilities(self, documents: list[str], sentences: list[str]) -> list[float]:
        logits = self._judge.run([{"input_ids": self._ask(*pair)} for pair in zip(documents, sentences, strict=True)])
        yes, no = logits[:, : self._num_yes], logits[:, self._num_yes :]
        return torch.sigmoid(yes.logsumexp(1) - no.logsumexp(1)).tolist()

    def _ask(self, document: str, sentence: str) -> list[int]:
        tokenizer, limit = self._judge.tokenizer, self._judge.max_length
        document, sentence = as_literal(tokenizer, document), as_literal(tokenizer, sentence)
        question = f"\n\n{self._rubric} Answer yes or no."
        if not self._with_document:
            return self._encode("Sentence: ", sentence, question)
        # A runaway sentence must leave room for the document.
        sentence = tokenizer.decode(tokenizer.encode(sentence, add_special_tokens=False)[: limit // 4])
        question = f"\n\nSentence: {sentence}{question}"
        room = limit - len(self._encode("Document: ", "", question))
        return self._encode("Document: ", self._passages(document).about(sentence, room), question)

    def _encode(self, lead: str, content: str, question: str) -> list[int]:
        tokenizer = self._judge.tokenizer
        encoder = PromptEncoder(tokenizer, self._judge.max_length, "right", frame=(lead, question))
        return encoder.encode([[{"role": "user", "content": content}] if tokenizer.chat_template else content])[0]
