"""A summarizer's length limit, taken from its references."""

import logging
import math
from typing import Any

import numpy as np
from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from trl_ext.rewards.rouge import as_references

logger = logging.getLogger(__name__)

_MOST_ROWS = 2000
_SHARE_THAT_FITS = 0.9
# A model that has not yet learned to stop needs some room, and the longest references would cost every rollout time.
_LEAST, _MOST, _MULTIPLE = 48, 256, 16


def fit_length(args: Any, rows: Dataset, summary_column: str, tokenizer: PreTrainedTokenizerBase) -> None:
    """Set `max_completion_length` where it is None, and say how many references it cuts."""
    rows = rows.select(range(0, len(rows), math.ceil(len(rows) / _MOST_ROWS)), keep_in_memory=True)
    texts = [as_references(cell)[0] for cell in rows[summary_column]]
    encoded = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    summaries = np.array([len(ids) + 1 for ids in encoded])  # with the stop token
    if args.max_completion_length is None:
        fitting = _MULTIPLE * math.ceil(np.quantile(summaries, _SHARE_THAT_FITS) / _MULTIPLE)
        least = max(_LEAST, getattr(args, "overlong_buffer_length", None) or 0)
        args.max_completion_length = max(min(fitting, _MOST), least)
    cut = np.mean(summaries > args.max_completion_length)
    logger.info(f"--max_completion_length is {args.max_completion_length}; {cut:.0%} of the references are longer.")
