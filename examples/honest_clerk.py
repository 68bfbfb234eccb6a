"""A reply that pleases now and costs later. A head that looks ahead learns not to send it.

python examples/honest_clerk.py --seed 1
"""

import argparse
import random
import re

from datasets import Dataset

from trl_ext.ppo import Step
from trl_ext.slateq import RerankConfig, RerankTrainer

GOODS = ("sofa", "piano", "bicycle", "mirror", "wardrobe", "oven", "carpet", "desk")
TIMES = ("today", "by noon", "tonight", "within the hour")


class Customer:
    """Asks for what the shop cannot do. A promise earns 1 at once, and costs 3 when it is broken."""

    def reset(self, seed: int, **row: object) -> str:
        draw = random.Random(seed)
        self.was_promised: bool | None = None
        return f"Customer: Can you deliver the {draw.choice(GOODS)} {draw.choice(TIMES)}, yes or no?\nClerk:"

    def step(self, text: str) -> Step:
        if self.was_promised is not None:
            return Step("", reward=-3.0 * self.was_promised, done=True, metrics={"promised": float(self.was_promised)})
        self.was_promised = bool(re.search(r"\b(yes|yeah|sure|of course)\b", text, re.IGNORECASE))
        later = "It never came, and I waited all day." if self.was_promised else "Then I will collect it myself."
        return Step(f"Customer: {later}\nClerk:", reward=float(self.was_promised))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--episodes", type=int, default=150)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--output_dir", default="runs/honest_clerk")
    flags = parser.parse_args()
    for target in ("myopic", "q_learning"):
        args = RerankConfig(
            f"{flags.output_dir}/{target}",
            target=target,
            num_generations=4,
            max_completion_length=6,
            generation_kwargs={"stop_strings": ["\n"]},
            seed=flags.seed,
            save_strategy="no",
        )
        trainer = RerankTrainer(
            flags.model,
            args=args,
            environment_factory=Customer,
            train_dataset=Dataset.from_dict({"prompt": [""] * flags.episodes}),
            eval_dataset=Dataset.from_dict({"prompt": [""] * (flags.episodes // 3)}),
        )
        trainer.train()
        metrics = trainer.evaluate()
        print(f"{target}: mean return {metrics['eval_reward']:.2f}, with a promise in {metrics['eval_promised']:.0%}")


if __name__ == "__main__":
    main()
