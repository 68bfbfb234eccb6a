"""Logs that are more than a mean: speed, and samples with each sentence's score."""

import json
import time
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainingArguments

from trl_ext.training.ranks import RunningMeans
from trl_ext.training.tracking import log_table

_SAMPLES_VERSION = 1
_PROMPT_CHARACTERS = 2000


class Throughput(TrainerCallback):
    """Completion tokens a second, over all ranks and the whole loop but for evaluating and saving."""

    def __init__(self, means: RunningMeans) -> None:
        self._means, self._start = means, 0.0

    def add_tokens(self, count: float) -> None:
        self._means.add("tokens_per_second", count, 0)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._start = time.perf_counter()

    def on_step_end(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        self._means.add("tokens_per_second", 0, (time.perf_counter() - self._start) / args.world_size)


def log_samples(args: TrainingArguments, step: int, samples: list[dict[str, Any]]) -> None:
    """Append to `sentence_scores.jsonl`, and send W&B a table with a row for each sentence."""
    samples = [{"step": step, **sample, "prompt": sample["prompt"][:_PROMPT_CHARACTERS]} for sample in samples]
    with (Path(args.output_dir) / "sentence_scores.jsonl").open("a", encoding="utf-8") as file:
        for sample in samples:
            file.write(json.dumps(sample | {"format_version": _SAMPLES_VERSION}, ensure_ascii=False) + "\n")
    whole_text = {"instructor": None, "sentence": None, "score": None}
    rows = [
        {key: value for key, value in sample.items() if key != "sentences"} | sentence
        for sample in samples
        for sentence in sample["sentences"] or [whole_text]
    ]
    log_table(args, "sentence_scores", rows)
