"""Write logs like a news site's that keep only the impressions with a click, as train.jsonl and test.jsonl.

python benchmarks/slate_click_only.py click_only --taste 0
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np

TOPICS = 6
APPEAL = np.array([0.6, -0.4, 0.3, 0.0, 0.0, 0.0])  # of an article's numbers, to everyone


def click_only_rows(sessions: int, taste: float, seed: int) -> list[dict[str, Any]]:
    """`taste` weighs a user's liking for an article's topic, which no linear model of articles can know."""
    random, rows = np.random.default_rng(seed), []
    for session in range(sessions):
        liking = random.normal(size=TOPICS).round(3)
        for _ in range(random.integers(1, 4)):
            count = random.integers(5, 25)
            numbers, topics = random.normal(size=(count, len(APPEAL))).round(3), random.integers(TOPICS, size=count)
            clicked = (numbers @ APPEAL + taste * liking[topics] + random.gumbel(size=count)).argmax()
            ids = random.choice(5000, count, replace=False).tolist()
            features = np.column_stack([numbers, np.eye(TOPICS)[topics]])
            rows.append(
                {"session_id": session, "user_features": liking.tolist(), "item_features": features.tolist()}
                | {"slate": ids, "clicked": [ids[clicked]]}
            )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--taste", type=float, default=0.0)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for seed, (name, sessions) in enumerate({"train": 2000, "test": 1000}.items()):
        lines = map(json.dumps, click_only_rows(sessions, options.taste, seed))
        (options.folder / f"{name}.jsonl").write_text("\n".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
