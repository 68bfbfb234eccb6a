"""Score a summarizer on held-out rows, and write report.json and its outputs.

  trl-ext evaluate --model_name_or_path runs/summarize-1 --eval_file validation.csv

The columns, the prompt and the decoding default to those of the model's own run. With --train_file alone, the rows are
those that training holds out of it.

A folder of `trl-ext summarize-rank` is scored by its picks. A slate ranker is scored on click logs, with flags of
its own: add --help after its --model_name_or_path.
"""

import argparse
import logging
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from transformers import TrainerState

from trl_ext.commands import evaluate_ranker
from trl_ext.errors import UsageError
from trl_ext.evaluation.report_file import REPORT_FILE, report_of
from trl_ext.options.run import CONFIG_FILE
from trl_ext.scripts import trained
from trl_ext.scripts.data_options import EvaluationData
from trl_ext.scripts.model_options import MetricOptions, ModelOptions
from trl_ext.scripts.parsing import Options, parse_options
from trl_ext.scripts.report import print_table, write_report
from trl_ext.scripts.text_run import RUN_DEFAULTS, SUMMARY_DEFAULTS
from trl_ext.sft.trainer import WarmStartConfig
from trl_ext.slateq.model.ranker import replies_of

logger = logging.getLogger(__name__)

_COLUMNS = {
    **dict.fromkeys(("document_column", "prompt_column"), "document_column"),
    **dict.fromkeys(("summary_column", "reference_column"), "summary_column"),
}
OPTIONS = (EvaluationData, ModelOptions, MetricOptions, WarmStartConfig)
DEFAULTS = SUMMARY_DEFAULTS | {key: RUN_DEFAULTS[key] for key in ("model_name_or_path", "per_device_eval_batch_size")}
TRAINING_ONLY = trained.TRAINING_ONLY - {"output_dir"}


def _model_flag() -> str | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--model_name_or_path", "--model-name-or-path", nargs="?")
    return parser.parse_known_args()[0].model_name_or_path


def main() -> None:
    replies = cache(replies_of)
    if (flagged := _model_flag()) and replies(flagged) == {}:  # a ranker of clicks has other flags
        evaluate_ranker.main()
        return
    of_the_run: dict[str, str] = {}

    def adapt_defaults(options: Options) -> Options:
        name = options["model_name_or_path"]
        defaults = trained.as_ranked(drawn) if (drawn := replies(name)) else trained.as_trained(options)
        run = report_of(name, options.get("model_revision")).get("config", {})
        of_the_run.update({own: run[name] for name, own in _COLUMNS.items() if name in run and own not in options})
        return defaults

    data, model, metrics, args = parse_options(
        OPTIONS,
        DEFAULTS,
        description=__doc__,
        run_name="evaluate",
        adapt_defaults=adapt_defaults,
        training_only=TRAINING_ONLY,
    )
    if any((Path(args.output_dir) / name).exists() for name in (REPORT_FILE, CONFIG_FILE)):
        raise UsageError(f"{args.output_dir} holds a run or a report already. Pass another --output_dir.")
    ranker = model.model_name_or_path if replies(model.model_name_or_path) else None
    tokenizer = None if ranker else model.tokenizer(args.trust_remote_code)
    splits = data.load_held_out(bool(tokenizer and tokenizer.chat_template), of_the_run)
    writer = replace(model, model_name_or_path=None) if ranker else model
    evaluator = trained.load_writer(writer, tokenizer, ranker, args)
    evaluator.examiner = examiner = metrics.examiner(data.summary_column)
    results: dict[str, dict[str, Any]] = {
        split: {"after": evaluator.examine(evaluator.checked(rows, split), split, TrainerState())}
        for split, rows in splits.items()
    }
    if args.process_index == 0:
        for split, result in results.items():
            result["lead"] = lead = examiner.lead_baseline(splits[split])
            lines = [[name, value, lead.get(name)] for name, value in result["after"].items()]
            print_table("Validation" if split == "eval" else "Test", ["metric", "model", "lead"], lines)
        write_report(args, (data, model, metrics), next(iter(results.values())) | {"test": results.get("test")})
        logger.info("report.json and the predictions are in %s", args.output_dir)
    args.distributed_state.destroy_process_group()
