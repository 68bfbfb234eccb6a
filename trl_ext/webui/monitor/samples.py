"""A run's saved samples, with each sentence's score as a strength of colour."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise, zip_longest
from typing import Any

from trl_ext.scripts.run_files import read_lines
from trl_ext.webui.monitor.run import Run, stored
from trl_ext.webui.monitor.stages import judged_stages

Record = dict[str, Any]

_SPLITS = {"validation": "eval", "test": "test"}
_UNSUPPORTED_FIRST = "unsupported first"
_ORDERS: dict[str, Callable[[Record, Record], float]] = {
    "as in the data": lambda first, last: 0,
    "most improved": lambda first, last: -_change(first, last),
    "most worsened": lambda first, last: _change(first, last),
    _UNSUPPORTED_FIRST: lambda first, last: -len(last.get("unsupported", ())) - bool(first.get("unsupported")) / 2,
}
_PAGE_SIZE = 5
_TRAINING_SAMPLES, _SAMPLES_VERSION = "sentence_scores.jsonl", 1


def before_and_after(run: Run, source: str, order: str, page: int) -> dict[str, Any]:
    """A page of the outputs of each stage, on the same rows; or of the earliest training samples beside the latest."""
    by_source = {name: _by_stage(run, split) for name, split in _SPLITS.items()}
    sources = [
        name for name in (*_SPLITS, "training") if by_source.get(name, (run.folder / _TRAINING_SAMPLES).exists())
    ]
    source = source if source in sources or not sources else sources[0]
    order = order if order in _ORDERS else next(iter(_ORDERS))
    is_paired = source in _SPLITS
    sides = by_source[source] if is_paired else _sampled(run)
    rows = list(zip_longest(*sides.values()))
    if is_paired:
        rows.sort(key=lambda row: _ORDERS[order](row[0] or {}, row[-1] or {}))
    is_checked = any("unsupported" in records[0] for records in sides.values())
    pages = max(math.ceil(len(rows) / _PAGE_SIZE), 1)
    page = min(max(page, 1), pages)
    rows = rows[(page - 1) * _PAGE_SIZE : page * _PAGE_SIZE]
    samples = iter(painted([record for row in rows for record in row if record]))
    return {
        "rows": [[next(samples) if record else None for record in row] for row in rows],
        "titles": list(sides),
        "is_checked": is_checked,
        "is_scored": any(record.get("sentences") for row in rows for record in row if record),
        **{"page": page, "pages": pages, "is_paired": is_paired},
        **{"source": source, "sources": sources, "order": order},
        "orders": [each for each in _ORDERS if is_checked or each != _UNSUPPORTED_FIRST],
    }


def painted(records: Sequence[Record]) -> list[Record]:
    """Each instructor has one scale for all of `records`, so that their colours can be compared."""
    largest: dict[str, float] = {}
    for sentence in (sentence for record in records for sentence in record.get("sentences", [])):
        largest[sentence["instructor"]] = max(largest.get(sentence["instructor"], 0), abs(sentence["score"]))
    return [_painted(record, largest) for record in records]


def _painted(record: Record, largest: dict[str, float]) -> Record:
    instructors: dict[str, list[Record]] = {}
    for sentence in record.get("sentences", []):
        share = abs(sentence["score"]) / (largest[sentence["instructor"]] or 1)
        # The root keeps a small score visible beside a large one.
        instructors.setdefault(sentence["instructor"], []).append(sentence | {"strength": round(100 * share**0.5)})
    for sentence, turn in zip(instructors.get("environment", []), record.get("turns", []), strict=False):
        sentence["observation"] = turn["observation"]
    text = record.get("prediction") or record.get("completion") or ""
    spans = record.get("unsupported", [])
    cuts = [0, *(span[end] for span in spans for end in ("start", "end")), len(text)]
    pieces = [text[start:end] for start, end in pairwise(cuts)]
    shown = {"text": text, "pieces": pieces, "unsupported": spans, "instructors": instructors}
    return record | shown | {"total": _total(record)}


def _total(record: Record) -> tuple[str, float] | None:
    scores = record.get("scores", record)
    return next(((name, scores[name]) for name in ("reward", "rouge1") if scores.get(name) is not None), None)


def _change(first: Record, last: Record) -> float:
    """In the reward, or else in ROUGE-1."""
    before, after = first.get("scores", {}), last.get("scores", {})
    known = (name for name in ("reward", "rouge1") if None not in (before.get(name), after.get(name)))
    return next((after[name] - before[name] for name in known), 0.0)


def evaluated(run: Run, split: str, step: int) -> list[Record]:
    return stored(run.folder / "predictions" / f"{split}-step-{step}.jsonl", read_lines, _SAMPLES_VERSION) or []


def _by_stage(run: Run, split: str) -> dict[str, list[Record]]:
    shown = judged_stages(run)
    outputs = {each.label: evaluated(run, split + "-untrained" * each.is_untrained, each.step) for each in shown}
    return {label: records for label, records in outputs.items() if records}


def _sampled(run: Run) -> dict[str, list[Record]]:
    records = stored(run.folder / _TRAINING_SAMPLES, read_lines, _SAMPLES_VERSION) or []
    steps = [record["step"] for record in records]
    ends = sorted({min(steps), max(steps)}) if steps else []
    return {f"Step {step}": [record for record in records if record["step"] == step] for step in ends}
