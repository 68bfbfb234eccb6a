"""Write a file of QA-Feedback (Wu et al. 2023) as error spans, as preference pairs, and as bare questions.

python benchmarks/qa_feedback.py train.jsonl.gz train

That gives train_spans.jsonl, train_pairs.jsonl and train_questions.jsonl. The prompt is the question alone.
"""

import argparse
import itertools
import json
from pathlib import Path
from typing import Any

from trl_ext.data.files import read_table

COMPARED = list(itertools.combinations(range(1, 5), 2))


def spans(row: dict[str, Any]) -> list[dict[str, Any]]:
    errors = [
        {"start": one["start"], "end": one["end"], "label": one["error type"]} for one in row["feedback"]["errors"]
    ]
    return [{"prompt": row["question"], "completion": row["prediction 1"], "spans": errors}]


def pairs(row: dict[str, Any]) -> list[dict[str, Any]]:
    """A preference is 0 for a tie, and else says whether the first or the second answer won."""
    orders = [pair if won == 1 else pair[::-1] for pair, won in zip(COMPARED, row["preference"], strict=True) if won]
    return [
        {"prompt": row["question"], "chosen": row[f"prediction {winner}"], "rejected": row[f"prediction {loser}"]}
        for winner, loser in orders
    ]


def questions(row: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"prompt": row["question"]}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("prefix")
    args = parser.parse_args()
    table = read_table(args.file)
    for convert in (spans, pairs, questions):
        lines = [json.dumps(each) + "\n" for row in table for each in convert(row)]
        Path(f"{args.prefix}_{convert.__name__}.jsonl").write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
