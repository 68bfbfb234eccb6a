"""Score a slate ranker on click logs beside its baselines, and write report.json.

  trl-ext evaluate --model_name_or_path runs/slateq-1 --eval_file new_clicks.csv

The names of the columns default to those of the ranker's own run.
"""

import logging
from dataclasses import dataclass
from functools import partial

import torch

from trl_ext.commands.scoring import ScoringOptions
from trl_ext.data.files import FILE_FORMS
from trl_ext.options.fields import option
from trl_ext.runs.output_folder import report_of
from trl_ext.scripts.parsing import Options, parse_options
from trl_ext.slateq import Ranker
from trl_ext.slateq.evaluation.baselines import fit_baselines
from trl_ext.slateq.evaluation.measures import evaluate_on_logs
from trl_ext.slateq.evaluation.reports import report_on_logs
from trl_ext.slateq.evaluation.scored_logs import ScoredLogs
from trl_ext.slateq.logs.cells import parse_columns
from trl_ext.slateq.logs.reading import read_logs

logger = logging.getLogger(__name__)


@dataclass
class RankerEvaluation(ScoringOptions):
    """The ranker, and the logs to score it on."""

    model_name_or_path: str | None = option(None, "The output_dir of a SlateQ run, or its Hub id.")
    eval_file: str | None = option(None, f"Click logs that it has not seen: {FILE_FORMS}.")
    train_file: str | None = option(None, "Logs to fit the baselines on. By default, the ranker's own are used.")
    items_file: str | None = option(None, "A table of item_id with item_features or item_text.")
    log_columns: list[str] = option([], "Your names for columns, each NAME=YOURS.")
    all_candidates: bool = option(False, "Any item could have been shown in any slate.")
    per_device_eval_batch_size: int = option(256, "Logged slates scored at once.", low=1)


def _as_trained(options: Options) -> Options:
    run = report_of(options["model_name_or_path"]).get("config", {})
    return {name: run[name] for name in ("log_columns", "all_candidates") if name in run}


def main() -> None:
    (options,) = parse_options(
        (RankerEvaluation,), {}, description=__doc__, run_name="evaluate", adapt_defaults=_as_trained
    )
    batch_size = options.per_device_eval_batch_size
    ranker = Ranker.from_pretrained(options.model_name_or_path)
    columns = parse_columns(options.log_columns) or ranker.config.log_columns
    read = partial(read_logs, items=options.items_file, columns=columns, all_candidates=options.all_candidates)
    logs, *training = (read(path) for path in (options.eval_file, options.train_file) if path)
    for each in (logs, *training):
        ranker.check_inputs(each.observation)
        ranker.warn_of_missing_ids(each.observation, each.source)
        if ranker.config.time_scales:  # as in service, each slate knows of those before it
            ranker.history = ranker.history.merged(each.history())
    if not options.use_cpu and torch.accelerator.is_available():
        ranker.to(torch.accelerator.current_accelerator())
    baselines = fit_baselines(ranker, training[0], batch_size) if training else ranker.baselines
    if baselines is None:
        logger.warning("This ranker keeps no baselines. For popularity and a linear model, pass --train_file.")
    metrics = evaluate_on_logs(ScoredLogs(ranker, logs, ranker.baselines, batch_size), baselines)
    options.publish(report_on_logs(metrics, ranker.serving, "Held-out logs"))
    logger.info("report.json is in %s", options.output_dir)
