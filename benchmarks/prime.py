"""How much faster the `prime` reward manager is than `naive`, on a scorer that keeps a CPU busy.

python benchmarks/prime.py
"""

import argparse
import json
import multiprocessing
import time
from statistics import median
from typing import Any

from trl_ext.data.sample import workshop_notes
from trl_ext.generation.rollout import RewardInputs
from trl_ext.rewards.managers import ManagedReward, Manager


def edit_similarity(solution_str: str, ground_truth: str, **_: Any) -> float:
    """Levenshtein's distance in plain Python."""
    previous = list(range(len(ground_truth) + 1))
    for row, ours in enumerate(solution_str, start=1):
        current = [row]
        for column, theirs in enumerate(ground_truth):
            current.append(min(previous[column] + (ours != theirs), previous[column + 1] + 1, current[-1] + 1))
        previous = current
    return 1 - previous[-1] / max(len(solution_str), len(ground_truth))


def bare_processes_seconds(pairs: list[tuple[str, str]], workers: int) -> float:
    """The same work split evenly beforehand, with no pool and no results: what this machine allows."""

    def score(share: list[tuple[str, str]]) -> None:
        for pair in share:
            edit_similarity(*pair)

    start, fork = time.perf_counter(), multiprocessing.get_context("fork")
    processes = [fork.Process(target=score, args=(pairs[first::workers],)) for first in range(workers)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    texts = list(workshop_notes(args.rows)["document"])
    rows = [{"prompt": "", "ground_truth": text} for text in reversed(texts)]
    inputs = RewardInputs.of(rows, [*texts], texts)
    naive = ManagedReward(edit_similarity, "naive", Manager())
    prime = ManagedReward(edit_similarity, "prime", Manager(name="prime", workers=args.workers))

    def timed(reward: ManagedReward) -> tuple[float, object]:
        start = time.perf_counter()
        grades = reward.grade(inputs).grades
        return time.perf_counter() - start, grades

    pairs = list(zip(texts, reversed(texts), strict=True))
    # The first round includes starting the workers.
    rounds = [(timed(naive), timed(prime), bare_processes_seconds(pairs, args.workers)) for _ in range(args.rounds)]
    prime.close()
    ratios = [slow[0] / fast[0] for slow, fast, _ in rounds]
    result = {"speedup": median(ratios), "least": min(ratios), "most": max(ratios)}
    result["bare_processes_speedup"] = median(slow[0] / bare for slow, _, bare in rounds)
    print(json.dumps(result | {"same_scores": all(slow[1] == fast[1] for slow, fast, _ in rounds)}))


if __name__ == "__main__":
    main()
