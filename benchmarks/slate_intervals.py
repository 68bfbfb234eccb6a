"""How often the off-policy intervals hold the truth, in simulated logs whose click rate is 0.4%.

python benchmarks/slate_intervals.py

Like Open Bandit's, each row is one of 34 items at one of three positions. A ranker is trained once for each logging
policy, and is then measured on fresh logs.
"""

import tempfile
from collections import defaultdict
from dataclasses import replace

import numpy as np
from datasets import Dataset

from trl_ext import SlateQConfig, SlateQTrainer
from trl_ext.evaluation.report import Table
from trl_ext.slateq import read_logs
from trl_ext.slateq.evaluation.off_policy import has_too_little_data, off_policy_metrics
from trl_ext.slateq.evaluation.scored_logs import ScoredLogs
from trl_ext.slateq.logs.slate_logs import PaddedLogs, SlateLogs

ITEMS, CLICK_RATE, TRIALS = 34, 0.004, 100
SEEN = np.array([1.2, 1.0, 0.8])


class Site:
    """`skew` is the spread of the logging policy's log-probabilities, which lean to the better items."""

    def __init__(self, skew: float, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        appeal, error = self._random.normal(size=(2, ITEMS))
        self.policy = np.exp(skew * (0.6 * appeal + 0.8 * error))
        self.policy /= self.policy.sum()
        self.rates = np.exp(0.5 * appeal) * CLICK_RATE / (self.policy @ np.exp(0.5 * appeal))

    def read(self, rows: int) -> SlateLogs:
        items, positions = self._random.choice(ITEMS, rows, p=self.policy), self._random.integers(len(SEEN), size=rows)
        clicks = self._random.random(rows) < self.rates[items] * SEEN[positions]
        table = {"item_id": items, "position": positions, "click": clicks, "propensity": self.policy[items]}
        return read_logs(Dataset.from_dict(table), Dataset.from_dict({"item_id": range(ITEMS)}), all_candidates=True)

    def redraw(self, logs: PaddedLogs) -> PaddedLogs:
        """New items and clicks at the same positions, which is quicker than reading new logs."""
        shown = logs.slate >= 0
        items = self._random.choice(ITEMS, shown.shape, p=self.policy)
        clicks = shown & (self._random.random(shown.shape) < self.rates[items] * SEEN)
        paid = {"clicks": clicks, "rewards": 1.0 * clicks, "reward": 1.0 * clicks.sum(1)}
        return replace(logs, slate=np.where(shown, items, -1), item_propensities=self.policy[items], **paid)


def coverage(skew: float, sizes: tuple[int, ...]) -> list[list[object]]:
    site = Site(skew, seed=0)
    with tempfile.TemporaryDirectory() as folder:
        args = SlateQConfig(output_dir=folder, report_to="none", save_strategy="no", disable_tqdm=True)
        trainer = SlateQTrainer(args=args, train_dataset=site.read(10_000))
        trainer.train()
    ranker = trainer.model
    own = site.rates[ranker.rank(None, [list(range(ITEMS))], len(SEEN))[0]] * SEEN
    lines: list[list[object]] = []
    for size in sizes:
        logs, counts = site.read(size), defaultdict[str, int](int)
        share = (logs.slate[:] >= 0).mean(0)
        truths = {"item_": own @ share, "random_item_": site.rates.mean() * SEEN @ share}
        scored = ScoredLogs(ranker, logs, ranker.baselines, 1024)  # what it says is the same in every trial
        scores = scored.served(ranker.serving)
        slates = scored.slates(ranker.serving, scores)
        for _ in range(TRIALS):
            metrics = off_policy_metrics(site.redraw(scored.logs), scores, slates, ranker.config.reward_scale)
            for policy, truth in truths.items():
                for name in (f"{policy}snips_reward", f"{policy}dr_reward"):
                    counts[name] += int(metrics[f"{name}_low"] <= truth <= metrics[f"{name}_high"])
                counts[f"{policy}too little"] += int(has_too_little_data(metrics, policy))
        lines.append([skew, size, *counts.values()])
    return lines


def main() -> None:
    lines = [line for skew in (0.0, 1.5) for line in coverage(skew, (2_000, 10_000, 30_000))]
    kinds = ("self-normalised", "doubly robust", "too little data")
    header = ["skew", "rows", *(f"{policy}: {kind}" for policy in ("ranker", "random") for kind in kinds)]
    print(Table(f"Of {TRIALS} trials, the intervals that hold the truth", header, lines))


if __name__ == "__main__":
    main()
