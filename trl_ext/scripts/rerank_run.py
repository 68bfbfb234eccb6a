"""The reranking recipe's model, and its run."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from datasets import Dataset

from trl_ext.options.fields import option
from trl_ext.scripts.text_run import train_and_report
from trl_ext.slateq.replies.trainer import RerankTrainer

logger = logging.getLogger(__name__)


@dataclass
class SamplingModel:
    """The model that samples. It is not trained."""

    model_name_or_path: str | None = option(None, "A Hub id, or a folder such as another run's. An adapter is merged.")
    model_revision: str | None = option(None, "A branch, tag or commit of a model on the Hub.")


def train_and_compare(trainer: RerankTrainer, test_dataset: Dataset | None, options: Sequence[Any]) -> None:
    """`train_and_report`, and a line on how to use the ranker."""
    train_and_report(trainer, test_dataset, options)
    logger.info("To use it: trl-ext predict --ranker %s", trainer.args.output_dir)
