"""A summarizer's length limit, for a recipe that wants it before its trainer is built."""

from typing import Any

from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from trl_ext.training.summarizing import fit_to_references


def fit_length(args: Any, rows: Dataset, summary_column: str, tokenizer: PreTrainedTokenizerBase) -> None:
    """Set `max_completion_length` from the references, where it is None."""
    if args.max_completion_length is None:
        fit_to_references(args, rows, summary_column, tokenizer)
