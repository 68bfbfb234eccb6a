"""A run's saved samples, with each sentence's score as a strength of colour."""

import math
import re
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from trl_ext.scripts.run_files import read_lines
from trl_ext.webui.monitor.run import Run, stored

Record = dict[str, Any]

_SPLITS = {"validation": "eval", "test": "test"}
SOURCES = (*_SPLITS, "training")
_SIGNS = {"as in the data": 0, "most improved": -1, "most worsened": 1}
ORDERS = tuple(_SIGNS)
_PAGE_SIZE = 5
_TRAINING_SAMPLES, _SAMPLES_VERSION = "sentence_scores.jsonl", 1


def before_and_after(run: Run, source: str, order: str, page: int) -> dict[str, Any]:
    """A page of the earliest samples beside the latest. Those of an evaluation are of the same rows."""
    has = {name: bool(_evaluations(run, split)) for name, split in _SPLITS.items()}
    sources = [name for name in SOURCES if has.get(name, (run.folder / _TRAINING_SAMPLES).exists())]
    source = source if source in sources or not sources else sources[0]
    is_paired = source in _SPLITS
    sides = _evaluated(run, _SPLITS[source]) if is_paired else _sampled(run)
    rows = list(zip_longest(*sides.values()))
    if is_paired and len(sides) == 2:
        rows.sort(key=lambda pair: _SIGNS[order] * (_worth(pair[1]) - _worth(pair[0])))
    pages = max(math.ceil(len(rows) / _PAGE_SIZE), 1)
    page = min(max(page, 1), pages)
    rows = rows[(page - 1) * _PAGE_SIZE : page * _PAGE_SIZE]
    samples = iter(painted([record for row in rows for record in row if record]))
    return {
        "rows": [[next(samples) if record else None for record in row] for row in rows],
        "steps": list(sides),
        "kept_step": run.kept_step,
        "is_scored": any(record.get("sentences") for row in rows for record in row if record),
        **{"page": page, "pages": pages, "is_paired": is_paired},
        **{"source": source, "sources": sources, "order": order, "orders": ORDERS},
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
    text = record.get("prediction", record.get("completion", ""))
    return record | {"text": text, "instructors": instructors, "total": _total(record)}


def _total(record: Record) -> tuple[str, float] | None:
    scores = record.get("scores", record)
    return next(((name, scores[name]) for name in ("reward", "rouge1") if scores.get(name) is not None), None)


def _worth(record: Record | None) -> float:
    return total[1] if record and (total := _total(record)) else 0.0


def _evaluations(run: Run, split: str) -> dict[int, Path]:
    names = (re.fullmatch(rf"{split}-step-(\d+)\.jsonl", path.name) for path in run.folder.glob("predictions/*"))
    return {int(name[1]): run.folder / "predictions" / name[0] for name in names if name}


def _evaluated(run: Run, split: str) -> dict[int, list[Record]]:
    files = _evaluations(run, split)
    steps = [step for step in files if step <= (run.kept_step or step)]  # up to the model that the verdict is about
    return {step: stored(files[step], read_lines, _SAMPLES_VERSION) or [] for step in _ends(steps)}


def _sampled(run: Run) -> dict[int, list[Record]]:
    records = stored(run.folder / _TRAINING_SAMPLES, read_lines, _SAMPLES_VERSION) or []
    steps = _ends([record["step"] for record in records])
    return {step: [record for record in records if record["step"] == step] for step in steps}


def _ends(steps: list[int]) -> list[int]:
    return sorted({min(steps), max(steps)}) if steps else []
