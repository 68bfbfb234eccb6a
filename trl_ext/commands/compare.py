"""Compare two runs or models on the same rows, with paired intervals and a verdict on the second.

  trl-ext compare runs/summarize-sft-1 runs/summarize-1 --eval_file validation.csv

Each is a run's folder, any model in one, a ranker of samples or a Hub id. Each is prompted and decoded as in its own
run, unless a flag says otherwise. The verdict goes by ROUGE-1, or by --reward_funcs if you name any.
"""

import gc
import itertools
import logging
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trl_ext.commands import evaluate
from trl_ext.errors import UsageError
from trl_ext.evaluation.comparison import Comparison, side_by_side
from trl_ext.evaluation.report import Report, store_report, versions
from trl_ext.evaluation.statistics import Examination
from trl_ext.options.fields import option_names
from trl_ext.scripts.model_options import RewardOptions
from trl_ext.slateq.model.ranker import replies_of
from trl_ext.training.reporting import with_provenance

logger = logging.getLogger(__name__)

OPTIONS, DEFAULTS = evaluate.OPTIONS, evaluate.DEFAULTS
_OF_TRAINING = evaluate.TRAINING_ONLY - option_names(RewardOptions)
TRAINING_ONLY = _OF_TRAINING | {"model_name_or_path"}


def main() -> None:
    names = list(itertools.takewhile(lambda word: not word.startswith("-"), sys.argv[1:]))
    flags = sys.argv[1 + len(names) :]
    if {"-h", "--help"} & {*flags}:
        evaluate.Evaluation(flags, "compare", __doc__, _OF_TRAINING)
    if len(names) != 2 or any(flag.startswith("--model_name_or_path") for flag in flags):
        raise UsageError("Name two models before the flags: `trl-ext compare A B --eval_file FILE`.")
    for name in names:
        if replies_of(name) == {}:
            raise UsageError(f"{name} holds a slate ranker, which writes no text. Score each with `trl-ext evaluate`.")
    first = evaluate.Evaluation([*flags, "--model_name_or_path", names[0]], "compare", __doc__, _OF_TRAINING)
    folder = Path(first.args.output_dir)
    second = evaluate.Evaluation(
        [*flags, "--model_name_or_path", names[1], "--output_dir", str(folder)], None, __doc__, _OF_TRAINING
    )
    if not (first.data.eval_file or first.data.test_file or first.data.train_file or first.data.dataset_name):
        raise UsageError("There are no rows to compare them on. Pass --eval_file.")
    first.share_rows_with(second)
    evaluations, examined = {"A": first, "B": second}, []
    for label, evaluation in evaluations.items():
        examined.append(evaluation.examine(f"-{label}"))
        gc.collect()  # one model at a time
    report, *tests = (compared(examined[0][split], examined[1][split], names, split) for split in examined[0])
    report.add_test(next(iter(tests), None))
    report.reasons += dict.fromkeys(first.notes + second.notes)
    if first.args.process_index == 0:
        configs = {label: with_provenance({}, each.args)["config"] for label, each in evaluations.items()}
        store_report(folder, report.to_dict() | {"models": names, "configs": configs, "versions": versions()})
        print(report, flush=True)
        logger.info("report.json and the predictions are in %s", folder)
    first.args.distributed_state.destroy_process_group()


def compared(first: Examination, second: Examination, names: list[str], split: str) -> Report:
    comparison = Comparison(first, second, places=("for A", "for B"))
    columns: dict[str, Mapping[str, Any]] = {
        "A": first.metrics,
        "B": second.metrics,
        "B - A (95% interval)": comparison.gains,
    }
    table = side_by_side("Test" if split == "test" else "Validation", columns, list(second.metrics))
    shown = [] if split == "test" else [f"A is {names[0]}", f"B is {names[1]}"]
    verdict = comparison.verdict()
    verdict = verdict._replace(advice=["Compare on more rows."] if not verdict.sign else [])  # nothing is trained here
    return Report.of(verdict, comparison.figures, [*shown, table, *comparison.examples(("A", "B"))])
