"""Write TrecQA's questions as logs: each shows its answer sentences, shuffled, and the right ones are clicked.

python benchmarks/slate_trecqa.py train.csv train.jsonl
"""

import argparse
import csv
import json
import random
from collections import defaultdict
from pathlib import Path

_MOST_SENTENCES = 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="with the columns qtext, atext and label")
    parser.add_argument("target", type=Path)
    options, draw = parser.parse_args(), random.Random(0)
    answers: dict[str, dict[str, int]] = defaultdict(dict)
    with options.source.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            answers[row["qtext"]][row["atext"]] = int(row["label"])
    with options.target.open("w", encoding="utf-8") as file:
        for session, (question, labels) in enumerate(answers.items()):
            for text in draw.sample(list(labels), min(len(labels), _MOST_SENTENCES)):
                row = {"session_id": session, "query": question, "item_text": text, "click": labels[text]}
                file.write(json.dumps(row) + "\n")


if __name__ == "__main__":
    main()
