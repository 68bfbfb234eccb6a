"""Which rows share a document. They are held out together, and count as one in an interval."""

import hashlib
import json
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray

from trl_ext.data.prompts import whole_text

logger = logging.getLogger(__name__)

Documents = NDArray[np.int64]
"""A digest of each row's document."""

_BATCH = 256


def documents_of(rows: Dataset, told_apart_by: Sequence[str] = ()) -> Documents:
    """A row's document is its "document", or else its prompt, whatever the case and the spacing.

    Where all rows share that, as an instruction that a template fills in, the columns `told_apart_by` decide.
    """
    texts = rows.select_columns([name for name in ("document", "prompt") if name in rows.column_names])
    digests = []
    for batch in texts.iter(_BATCH):
        digests += [_digest(next(filter(None, cells), "")) for cells in zip(*batch.values(), strict=True)]
    if told_apart_by and len(set(digests)) == 1:
        digests = list(map(_digest, rows.select_columns(list(told_apart_by))))
    return np.array(digests, dtype=np.int64)


def _digest(cell: Any) -> int:
    is_chat = isinstance(cell, list) and all(isinstance(each, dict) and "role" in each for each in cell)
    text = whole_text(cell) if is_chat or isinstance(cell, str) else json.dumps(cell, sort_keys=True, default=str)
    plain = " ".join(text.casefold().split())
    return int.from_bytes(hashlib.blake2b(plain.encode(), digest_size=8).digest(), signed=True)


def numbered(documents: Documents) -> NDArray[np.intp]:
    """0 for the rows of the first document, 1 for those of the next, and so on."""
    _, first_rows, places = np.unique(documents, return_index=True, return_inverse=True)
    return first_rows.argsort().argsort()[places]


def overlap_notes(held_out: Documents, trained_on: Documents, name: str) -> list[str]:
    """Warn if any of the `name` rows has a document that is trained on, and give that in words."""
    return _if_shared(
        held_out, trained_on, f"{name} rows have a document that is trained on, so their score is too kind"
    )


def repeated_test_notes(test: Documents, validation: Documents) -> list[str]:
    """The validation rows choose the model, so a test on their documents only repeats that choice."""
    fault = "test rows have a document of the validation rows, so the test is no independent check"
    return _if_shared(test, validation, fault)


def _if_shared(documents: Documents, others: Documents, fault: str) -> list[str]:
    if not (shared := int(np.isin(documents, others).sum())):
        return []
    note = f"{shared} of the {len(documents)} {fault}."
    logger.warning("%s Remove those documents from one side.", note)
    return [note]
