"""What every trainer of summarizers takes from the model and the data: the prompt, and the length limit."""

import logging
import math
from typing import Any

import numpy as np
from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from trl_ext.data.columns import with_prompts
from trl_ext.options.defaults import Options
from trl_ext.rewards.rouge import as_references

logger = logging.getLogger(__name__)

OF_DOCUMENTS: Options = {"max_prompt_length": 512, "truncation": "right"}
_WITHOUT_REFERENCES = 96
_MOST_ROWS = 2000
_SHARE_THAT_FITS = 0.9
# A model that has not yet learned to stop needs some room, and the longest references would cost every rollout time.
_LEAST, _MOST, _MULTIPLE = 48, 256, 16


def holds_documents(rows: Any) -> bool:
    """Rows with a "document" and no "prompt" are there to be summarized."""
    return isinstance(rows, Dataset) and "document" in rows.column_names and "prompt" not in rows.column_names


def document_defaults(is_encoder_decoder: bool) -> Options:
    """T5's prefix, or an instruction."""
    template = "summarize: {document}" if is_encoder_decoder else "Summarize this text.\n\n{document}\n\nSummary:"
    return OF_DOCUMENTS | {"prompt_template": template}


def as_prompts(rows: Any, name: str, tokenizer: PreTrainedTokenizerBase) -> Any:
    return with_prompts(rows, "document", name, bool(tokenizer.chat_template)) if holds_documents(rows) else rows


def fit_to_references(args: Any, rows: Any, column: str | None, tokenizer: PreTrainedTokenizerBase) -> None:
    """Set `max_completion_length` where it is None, and say how many references it cuts."""
    if not (isinstance(rows, Dataset) and len(rows) and column in rows.column_names):
        if args.max_completion_length is None and "max_completion_length" in args.chosen:
            args.choose(max_completion_length=_WITHOUT_REFERENCES)
        return
    rows = rows.select(range(0, len(rows), math.ceil(len(rows) / _MOST_ROWS)), keep_in_memory=True)
    texts = [next(iter(as_references(cell)), "") for cell in rows[column]]
    encoded = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    summaries = np.array([len(ids) + 1 for ids in encoded])  # with the stop token
    if args.max_completion_length is None:
        fitting = _MULTIPLE * math.ceil(np.quantile(summaries, _SHARE_THAT_FITS) / _MULTIPLE)
        least = max(_LEAST, getattr(args, "overlong_buffer_length", None) or 0)
        args.choose(max_completion_length=max(min(fitting, _MOST), least))
    cut = np.mean(summaries > args.max_completion_length)
    logger.info(f"--max_completion_length is {args.max_completion_length}; {cut:.0%} of the references are longer.")
