"""CPU seconds to sample a batch of episodes of 4 turns and of 16: python benchmarks/episodes.py [EPISODES [MODEL]]

Each turn is 16 tokens, and each observation 20 to 60 words. To time another commit, put its checkout on PYTHONPATH.
"""

import random
import sys
import tempfile
import time
from typing import Any

from trl_ext import PPOConfig, PPOTrainer
from trl_ext.generation.collector import Stream
from trl_ext.ppo import Step

TOKENS = 16
WORDS = ("the", "river", "runs", "past", "an", "old", "mill", "and", "into", "town")


class Pages:
    def reset(self, seed: int, turns_wanted: int, **_: Any) -> str:
        self.draw, self.left = random.Random(seed), turns_wanted
        return self.page()

    def step(self, text: str) -> Step:
        self.left -= 1
        return Step(self.page(), done=not self.left)

    def page(self) -> str:
        return " ".join(self.draw.choices(WORDS, k=self.draw.randint(20, 60)))


if __name__ == "__main__":
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 1
    model = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    limits: dict[str, Any] = {"max_completion_length": TOKENS, "generation_kwargs": {"min_new_tokens": TOKENS}}
    args = PPOConfig(tempfile.mkdtemp(), max_steps=1, report_to="none", **limits)
    collector = PPOTrainer(model, args=args, environment_factory=Pages)._collector

    def seconds(turns: int) -> float:
        rows = [{"prompt": [{"role": "user", "content": "Go on: "}], "turns_wanted": turns}] * count
        start = time.process_time()
        rollout = collector.collect(rows, args.sampling, Stream(0, range(count), range(count)))
        assert all(len(episode.turns) == turns for episode in rollout.episodes)
        return time.process_time() - start

    seconds(1)  # the first rollout checks the model
    short, long = seconds(4), seconds(16)
    print(f"4 turns: {short:.2f} s, 16 turns: {long:.2f} s, ratio {long / short:.2f} (bf16: {args.bf16})")
