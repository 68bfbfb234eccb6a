"""Score a reward model, a checker or an NLI model on labelled rows beside its baselines, and write report.json.

  trl-ext evaluate --model_name_or_path runs/reward-1 --eval_file labels.jsonl

The rows are of a kind that `trl-ext reward` takes. scores.jsonl gets the score of each pair or sentence.
"""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import PartialState
from datasets import Dataset

from trl_ext.commands.scoring import ScoringOptions
from trl_ext.data.documents import documents_of, overlap_notes
from trl_ext.data.files import FILE_FORMS, ROW_COLUMN, read_table
from trl_ext.data.output import new_file, write_jsonl
from trl_ext.errors import UsageError
from trl_ext.options.fields import option
from trl_ext.reward_training.labels import (
    COLUMNS,
    holds_documents,
    holds_pairs,
    only_class,
    read_labels,
    sentences_with_documents,
)
from trl_ext.reward_training.quality import Cases, Floats, compare
from trl_ext.rewards import EntailmentInstructor, ProcessRewardInstructor, RewardModel
from trl_ext.runs.output_folder import trained_documents
from trl_ext.scripts.parsing import parse_options

logger = logging.getLogger(__name__)

_SCORES_VERSION = 1


@dataclass
class RewardEvaluation(ScoringOptions):
    """The model, and the labels to score it on."""

    model_name_or_path: str | None = option(None, "The output_dir of `trl-ext reward`, or a classifier's Hub id.")
    eval_file: str | None = option(None, f"Labelled rows that it has not seen: {FILE_FORMS}.")
    per_device_eval_batch_size: int = option(16, "Texts scored at once.", low=1)
    dtype: str = option("float32", "The model's precision.", choices=("float32", "bfloat16", "float16"))
    trust_remote_code: bool = option(False, "Run the code that a Hub model brings with it.")


def main() -> None:
    (options,) = parse_options([RewardEvaluation], {}, description=__doc__, run_name="evaluate")
    labels = read_labels(read_table(options.eval_file, COLUMNS), options.eval_file)
    if found := only_class(labels):
        raise UsageError(f"{options.eval_file}: {found} (counting from 0). Give both sound and flawed steps.")
    PartialState(cpu=options.use_cpu)  # the rewards move to its device
    scores, cases = _scores(labels, options), Cases.of(labels)
    report = compare(scores, cases, cases, options.eval_file)
    report.reasons += overlap_notes(documents_of(labels), trained_documents(options.model_name_or_path), "validation")
    with new_file(Path(options.output_dir, "scores.jsonl")) as file:
        rows = zip(_described(labels), scores.tolist(), strict=True)
        write_jsonl((case | {"score": score, "format_version": _SCORES_VERSION} for case, score in rows), file)
    options.publish(report)
    logger.info("report.json and scores.jsonl are in %s", options.output_dir)


def _scores(labels: Dataset, options: RewardEvaluation) -> Floats:
    """From the very reward that a run would use, before any charge for junk."""
    name, prompts = str(options.model_name_or_path), list(labels["prompt"])
    loading: dict[str, Any] = {"dtype": options.dtype, "trust_remote_code": options.trust_remote_code}
    loading["batch_size"] = options.per_device_eval_batch_size
    if holds_pairs(labels):
        reward = RewardModel(name, **loading)
        return np.subtract(reward(prompts, list(labels["chosen"])), reward(prompts, list(labels["rejected"])))
    if holds_documents(labels):
        return np.array(EntailmentInstructor(name, **loading).probabilities(*sentences_with_documents(labels)))
    steps = list(labels["completions"])
    return np.concatenate(ProcessRewardInstructor(name, **loading).score_steps(prompts, steps, {}))


def _described(labels: Dataset) -> list[dict[str, Any]]:
    if holds_pairs(labels):
        return [{"row": row[ROW_COLUMN], "chosen": row["chosen"], "rejected": row["rejected"]} for row in labels]
    return [
        {"row": row[ROW_COLUMN], "sentence": step.strip(), "is_sound": label}
        for row in labels
        for step, label in zip(row["completions"], row["labels"], strict=True)
    ]
