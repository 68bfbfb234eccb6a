"""Two finished runs as `trl-ext compare` judges them, from the outputs that they stored, with no model loaded."""

import re
import shlex
from collections import Counter
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset

from trl_ext.commands.compare import compared
from trl_ext.data.documents import documents_of, numbered
from trl_ext.evaluation import Examiner
from trl_ext.evaluation.report import Table
from trl_ext.evaluation.statistics import Examination
from trl_ext.webui.monitor.run import Run, changed_at
from trl_ext.webui.monitor.samples import Record, evaluated

# What decides an output's reward, beside the output.
_OF_THE_REWARD = re.compile(
    r"(reward|judge|overlong)_\w+|step_(unit|separator)|support_weight|junk_penalty|allow_new_names|"
    r"environment|tools|max_turns|data_dir|waste_cost|patience|acts_per_turn|change_of_mind|mishear_rate|user|tracker"
)


def comparisons(run: Run, others: list[Run]) -> list[dict[str, Any]]:
    """`run` against each of `others`. Those that are unfinished, or write no outputs, are left out."""
    stamps = {
        each.name: (each.folder, changed_at(each.report_file))
        for each in (run, *others)
        if each.report and any(each.folder.glob("predictions/*"))
    }
    return [
        {"names": (other.name, run.name)} | _comparison(stamps[other.name], stamps[run.name])
        for other in others
        if {other.name, run.name} <= stamps.keys()
    ]


@lru_cache(maxsize=32)
def _comparison(*folders_and_times: tuple[Path, int | None]) -> dict[str, Any]:
    runs = [Run(folder) for folder, _ in folders_and_times]
    command = shlex.join(["trl-ext", "compare", *(str(run.folder) for run in runs), "--eval_file", "FILE"])
    for split in ("test", "eval"):  # test rows had no part in choosing either model
        first, second = (_by_row(evaluated(run, split, run.kept_step or 0)) for run in runs)
        if len(shared := [row for row in first if row in second]) > 1:
            examined = (_examination([each[row] for row in shared], runs) for each in (first, second))
            report = compared(next(examined), next(examined), [run.name for run in runs], split)
            if report.after.keys() & {"rouge1", "reward"}:
                table = next(part for part in report.shown if isinstance(part, Table))
                return {"report": report, "table": table, "rows": len(shared), "split": split, "command": command}
    return {"command": command}


def _by_row(records: list[Record]) -> dict[tuple[Any, ...], Record]:
    """By what a row holds, since its number depends on how the data was split."""
    rows, repeats = {}, Counter[tuple[str, ...]]()
    for record in records:
        if "prompt" in record:  # 0.2.0 did not store it
            repeats[row := (record["prompt"], *record["references"])] += 1
            rows[*row, repeats[row]] = record
    return rows


def _examination(records: list[Record], runs: list[Run]) -> Examination:
    """Without the scores that the two runs measure differently. As in the command, ROUGE-1 decides where it can."""
    first, second = (run.report.get("config", {}) for run in runs)
    differing = {name for name in first.keys() | second.keys() if first.get(name) != second.get(name)}
    has_references = any(record["references"] for record in records)
    is_paid_alike = first.keys() & {"reward_funcs", "data_dir"} and not any(map(_OF_THE_REWARD.fullmatch, differing))
    is_unlike = {"reward": has_references or not is_paid_alike, "faithfulness": "faithfulness_model" in differing}
    unlike = tuple(name for name in is_unlike if is_unlike[name])
    alike = [
        record | {"scores": {name: score for name, score in record["scores"].items() if not name.startswith(unlike)}}
        for record in records
    ]
    documents = numbered(documents_of(Dataset.from_dict({"prompt": [record["prompt"] for record in records]})))
    if "turns" in records[0] or not documents.any():  # an environment or a template makes each row differ
        documents = np.array([record["row"] for record in records])
    examination = Examiner("summary" if has_references else None).summarize(alike, step=0)
    return replace(examination, documents=documents.tolist(), records=alike)
