"""The Examiner: what is measured on a model's outputs."""

from collections.abc import Mapping, Sequence
from statistics import median_low
from typing import Any

from datasets import Dataset

from trl_ext.data.files import require_column
from trl_ext.data.prompts import prompt_text
from trl_ext.errors import UsageError
from trl_ext.evaluation.comparison import JUNK
from trl_ext.evaluation.statistics import Examination, corpus_bleu, distinct_ngrams, mean_of
from trl_ext.generation.rollout import RewardInputs
from trl_ext.rewards.combined import distinct_names
from trl_ext.rewards.copying import copied_share
from trl_ext.rewards.inventions import invented_terms
from trl_ext.rewards.junk import beyond_references, filler_marks, looping_words
from trl_ext.rewards.managers import ManagedReward, Manager, grade_together
from trl_ext.rewards.reference_free import EntailmentInstructor
from trl_ext.rewards.rouge import as_references, rouge_f1
from trl_ext.rewards.sentences import split_sentences, split_words
from trl_ext.rewards.texts import RewardFunction, get_sources

_ROUGE_VARIANTS = ("rouge1", "rouge2", "rougeL", "rougeLsum")
_LEAD_CHARACTERS = 20_000  # splitting all of a long document would cost memory for nothing
_NGRAM_ORDERS = (1, 2, 3)
_ALWAYS = ("length", "sentences", *JUNK, "copied", "words", *(f"distinct_{n}" for n in _NGRAM_ORDERS))


def _is_empty(text: str) -> bool:
    return not text.replace(".", "").strip()


def _is_summary(reference: str, sources: Sequence[str]) -> bool:
    """An answer, a story or a translation is longer than its prompt, or has none of its words."""
    words, known = split_words(reference), max(map(split_words, sources), key=len)
    return len(words) < len(known) and not set(words).isdisjoint(known)


def _are_summaries(references: list[list[str]], sources: list[list[str]]) -> list[bool]:
    """Where most rows are summaries, so is one whose reference, such as "None.", does not show it."""
    found = [any(_is_summary(each, own) for each in cell) for cell, own in zip(references, sources, strict=True)]
    return [True] * len(found) if 2 * sum(found) > len(found) else found


class Examiner:
    """Measures a trainer's outputs on its evaluation data, by the metrics of docs/recipes.md.

    ROUGE follows Lin (2004), and BLEU is sacreBLEU (Post 2018).

    Args:
        reference_column: The column of reference texts, for ROUGE and BLEU.
        document_column: The column of source texts, for inventions, faithfulness and the lead baseline. If None, the
            prompt.
        faithfulness_model: For `faithfulness`: an NLI model's id or folder, or an `EntailmentInstructor`, which keeps
            its own `document_column`.
        metrics: Your own, by name or as a list. Each is written like a reward function, and its mean is reported.
    """

    def __init__(
        self,
        reference_column: str | None = None,
        *,
        document_column: str | None = None,
        faithfulness_model: str | EntailmentInstructor | None = None,
        metrics: Mapping[str, RewardFunction] | Sequence[RewardFunction] = (),
    ) -> None:
        self.reference_column, self.document_column = reference_column, document_column
        named = dict(metrics if isinstance(metrics, Mapping) else zip(distinct_names(metrics), metrics, strict=True))
        self._built_in = [*((*_ROUGE_VARIANTS, "bleu") if reference_column else ()), *_ALWAYS]
        own = {*self._built_in, "reward", "verdict", *(["faithfulness"] if faithfulness_model else [])}
        if taken := named.keys() & own:
            raise UsageError(f'The Examiner reports "{taken.pop()}" itself. Give your metric another name.')
        if isinstance(faithfulness_model, str):
            faithfulness_model = EntailmentInstructor(faithfulness_model, document_column=document_column)
        if faithfulness_model:
            named["faithfulness"] = faithfulness_model
        self.checker = faithfulness_model or None
        self._has_documents = bool(document_column or faithfulness_model)
        self._metrics = [ManagedReward(function, name, Manager()) for name, function in named.items()]

    @property
    def metric_names(self) -> list[str]:
        return [*self._built_in, *(metric.name for metric in self._metrics)]

    def check(self, dataset: Dataset, name: str) -> None:
        """Refuse rows that lack a column which it reads.

        Args:
            dataset: The rows.
            name: What a message calls them.
        """
        for column, argument in (
            (self.reference_column, "reference_column"),
            (self.document_column, "document_column"),
        ):
            if column:
                require_column(dataset, column, name, f"Pass the Examiner another {argument}.")

    def score_rows(self, outputs: RewardInputs) -> list[dict[str, Any]]:
        """A record for each output: its texts, and its "scores". Each rank scores its own rows."""
        cells = outputs.columns[self.reference_column] if self.reference_column else [None] * len(outputs.rows)
        documents = get_sources(outputs.prompts, outputs.columns, self.document_column, self.reference_column, self)
        records = self._records(outputs.rows, outputs.answers, list(map(as_references, cells)), documents)
        for metric, grading in zip(self._metrics, grade_together(self._metrics, outputs), strict=True):
            for record, grade in zip(records, grading.grades, strict=True):
                # To say nothing invents nothing. Scored as 0, blank outputs would pass for unfaithful ones.
                is_moot = metric.function is self.checker and record["scores"]["empty"]
                record["scores"][metric.name] = None if is_moot else grade.total
        return records

    def _records(
        self, rows: Sequence[int], texts: Sequence[str], references: list[list[str]], sources: list[list[str]]
    ) -> list[dict[str, Any]]:
        has_document = [True] * len(texts) if self._has_documents else _are_summaries(references, sources)
        return list(map(self._record, rows, texts, references, sources, has_document))

    def _record(
        self, row: int, text: str, references: list[str], sources: list[str], has_document: bool
    ) -> dict[str, Any]:
        scores: dict[str, float | None] = {}
        if self.reference_column:
            scores = {name: rouge_f1(text, references, name) if references else None for name in _ROUGE_VARIANTS}
        scores["sentences"] = len(split_sentences(text.strip()))
        scores["loops"] = float(bool(looping_words(text, sources, references)))
        scores["filler"] = float(bool(beyond_references(filler_marks, text, sources, references)))
        scores["empty"] = float(_is_empty(text))
        if has_document:
            scores["invented"] = float(bool(beyond_references(invented_terms, text, sources, references)))
            scores["copied"] = copied_share(text, sources[0])
            scores["words"] = len(split_words(text))
        return {"row": row, "prediction": text, "references": references, "scores": scores}

    def summarize(self, records: Sequence[dict[str, Any]], step: int, data: str | None = None) -> Examination:
        """Aggregate the records of all ranks."""
        texts = [record["prediction"] for record in records]
        names = dict.fromkeys(name for record in records for name in record["scores"])
        measured = {name: mean_of([record["scores"].get(name) for record in records]) for name in names}
        if self.reference_column:
            measured["bleu"] = corpus_bleu(texts, [record["references"] for record in records])
        measured |= {f"distinct_{n}": distinct_ngrams(texts, n) for n in _NGRAM_ORDERS}
        return Examination(step, data, {name: measured[name] for name in self._built_in if name in measured} | measured)

    def of_references(self, dataset: Dataset) -> dict[str, float]:
        """How long the references are, and how much they copy. Empty if they are no summaries."""
        cells = dataset[self.reference_column] if self.reference_column else ()
        rows = zip(map(as_references, cells), map(prompt_text, dataset[self.document_column or "prompt"]), strict=False)
        known = [(own, document) for own, document in rows if own]
        references, sources = [own for own, _ in known], [[document] for _, document in known]
        records = self._records(range(len(known)), [own[0] for own in references], references, sources)
        scores = [record["scores"] for record in records]
        means = {name: mean_of([each.get(name) for each in scores]).value for name in ("sentences", "copied", "words")}
        return {name: mean for name, mean in means.items() if mean is not None and means["copied"] is not None}

    def lead_baseline(self, dataset: Dataset, sentences: int | None = None) -> dict[str, float]:
        """The scores of each document's first sentences; by default as many as the median reference has."""
        if not self.reference_column:
            raise UsageError("The lead baseline needs references. Pass the Examiner a reference_column.")
        references = [as_references(cell) for cell in dataset[self.reference_column]]
        sentences = sentences or median_low([len(split_sentences(row[0])) for row in references if row] or [1])
        documents = map(prompt_text, dataset[self.document_column or "prompt"])
        leads = ["".join(split_sentences(document[:_LEAD_CHARACTERS])[:sentences]).strip() for document in documents]
        records = self._records(range(len(leads)), leads, references, [[lead] for lead in leads])
        return self.summarize(records, step=0).metrics
