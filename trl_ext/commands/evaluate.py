"""Score a summarizer on held-out rows, and write report.json and its outputs.

  trl-ext evaluate --model_name_or_path runs/summarize-1 --eval_file validation.csv

The columns, the prompt and the decoding default to those of the model's own run. With --train_file alone, the rows are
those that training holds out of it, less any whose document the run has trained on.

A folder of `trl-ext summarize-rank` is scored by its picks. A slate ranker is scored on click logs, and a reward
model on labels, with flags of their own: add --help after the --model_name_or_path.
"""

import argparse
import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from transformers import TrainerState

from trl_ext.commands import evaluate_ranker, evaluate_reward
from trl_ext.commands.scoring import refuse_earlier_results
from trl_ext.data.documents import documents_of, overlap_notes, repeated_test_notes
from trl_ext.evaluation.comparison import side_by_side
from trl_ext.evaluation.report import store_report
from trl_ext.evaluation.statistics import Examination
from trl_ext.models.classifiers import is_classifier
from trl_ext.options.fields import option_names
from trl_ext.rewards.combined import RewardSet
from trl_ext.rewards.managers import Manager
from trl_ext.runs.output_folder import report_of, trained_documents
from trl_ext.scripts import trained
from trl_ext.scripts.data_options import EvaluationData
from trl_ext.scripts.model_options import MetricOptions, ModelOptions, RewardOptions
from trl_ext.scripts.parsing import Options, parse_options
from trl_ext.scripts.text_run import RUN_DEFAULTS, SUMMARY_DEFAULTS
from trl_ext.sft.trainer import WarmStartConfig
from trl_ext.slateq.model.ranker import replies_of
from trl_ext.training.reporting import with_provenance

logger = logging.getLogger(__name__)

_COLUMNS = {
    **dict.fromkeys(("document_column", "prompt_column"), "document_column"),
    **dict.fromkeys(("summary_column", "reference_column"), "summary_column"),
}
OPTIONS = (EvaluationData, ModelOptions, RewardOptions, MetricOptions, WarmStartConfig)
DEFAULTS = SUMMARY_DEFAULTS | {"model_name_or_path": RUN_DEFAULTS["model_name_or_path"]}
TRAINING_ONLY = trained.TRAINING_ONLY - {"output_dir"}


class Evaluation:
    """One model, with its flags and its rows."""

    def __init__(
        self, argv: Sequence[str] | None, run_name: str | None, description: str | None, left_out: Collection[str]
    ) -> None:
        self.columns: dict[str, str] = {}
        self.data, self.model, self.rewards, self.metrics, self.args = parse_options(
            OPTIONS,
            DEFAULTS,
            argv,
            description=description,
            run_name=run_name,
            adapt_defaults=self._as_trained,
            training_only=left_out,
        )
        refuse_earlier_results(self.args.output_dir)
        self.trained_on, self.notes = trained_documents(self.model.model_name_or_path), list[str]()
        self.data.was_split_by_row = self._is_of_earlier_release

    def _as_trained(self, options: Options) -> Options:
        name, revision = options["model_name_or_path"], options.get("model_revision")
        self._replies, report = replies_of(name), report_of(name, revision)
        run = report.get("config", {})
        self.columns = {own: run[name] for name, own in _COLUMNS.items() if name in run and own not in options}
        self._is_of_earlier_release = bool(run) and not len(trained_documents(name))
        self._is_paid = bool(option_names(RewardOptions) & options.keys())
        is_of_prompts = self._is_paid or options.get("metrics") or "prompt_column" in run
        had_none = bool(report.get("after")) and "rouge1" not in report["after"]
        of_the_run = not had_none and ("summary_column" in run or not is_of_prompts)
        self._needs_references = "summary_column" in options or of_the_run
        return trained.as_ranked(self._replies) if self._replies else trained.as_trained(options)

    def share_rows_with(self, other: "Evaluation") -> None:
        """Both read the same columns, and leave out what either has trained on."""
        self.columns = other.columns = other.columns | self.columns
        self._needs_references = other._needs_references = self._needs_references and other._needs_references
        self.trained_on = other.trained_on = np.union1d(self.trained_on, other.trained_on)
        self.data.was_split_by_row = other.data.was_split_by_row = (
            self.data.was_split_by_row or other.data.was_split_by_row
        )

    def examine(self, suffix: str = "") -> dict[str, Examination]:
        """By split. `suffix` goes into the names of the prediction files."""
        model, args = self.model, self.args
        ranker = model.model_name_or_path if self._replies else None
        tokenizer = None if ranker else model.tokenizer(args.trust_remote_code)
        has_chat_template = bool(tokenizer and tokenizer.chat_template)
        self.splits = self.data.load_held_out(has_chat_template, self.columns, self.trained_on, self._needs_references)
        documents = {split: documents_of(rows) for split, rows in self.splits.items()}
        for split, own in documents.items():
            self.notes += overlap_notes(own, self.trained_on, "test" if split == "test" else "validation")
        if {"eval", "test"} <= documents.keys():
            self.notes += repeated_test_notes(documents["test"], documents["eval"])
        column = self.data.summary_column
        has_references = all(column in rows.column_names for rows in self.splits.values())
        self.examiner = self.metrics.examiner(column if has_references else None, args.trust_remote_code)
        evaluator = trained.load_writer(
            replace(model, model_name_or_path=None) if ranker else model, tokenizer, ranker, args
        )
        evaluator.examiner = self.examiner
        evaluator.rewards = (
            RewardSet(self.rewards.load(column, args.trust_remote_code), None, Manager()) if self._is_paid else None
        )
        examined = {
            split: evaluator.examine(evaluator.checked(rows, split), split + suffix, TrainerState())
            for split, rows in self.splits.items()
        }
        args.note_recipe((self.data, model, self.metrics, *[self.rewards] * self._is_paid))
        return examined


def main() -> None:
    """A ranker of clicks and a reward model have flags of their own."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--model_name_or_path", "--model-name-or-path", nargs="?")
    name = parser.parse_known_args()[0].model_name_or_path
    if name and replies_of(name) == {}:
        evaluate_ranker.main()
    elif name and not replies_of(name) and is_classifier(name):
        evaluate_reward.main()
    else:
        _evaluate_writer()


def _evaluate_writer() -> None:
    evaluation = Evaluation(None, "evaluate", __doc__, TRAINING_ONLY)
    examined, args, results = evaluation.examine(), evaluation.args, {}
    if args.process_index == 0:
        for split, examination in examined.items():
            after, examiner = examination.metrics, evaluation.examiner
            lead = {"lead": examiner.lead_baseline(evaluation.splits[split])} if examiner.reference_column else {}
            results[split] = {"after": after, **lead}
            print(side_by_side("Validation" if split == "eval" else "Test", {"model": after, **lead}, list(after)))
        figures = next(iter(results.values())) | {"test": results.get("test")}
        store_report(Path(args.output_dir), with_provenance(figures, args))
        logger.info("report.json and the predictions are in %s", args.output_dir)
    args.distributed_state.destroy_process_group()
