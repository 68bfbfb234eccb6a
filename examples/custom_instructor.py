"""An instructor and a metric of your own.

python examples/custom_instructor.py
trl-ext summarize --reward_funcs rouge1 examples/custom_instructor.py:ShortSentences \\
    --metrics examples/custom_instructor.py:words_per_sentence
"""

import sys
from typing import Any

from datasets import Dataset

from trl_ext import PPOConfig, PPOTrainer
from trl_ext.evaluation import Examiner
from trl_ext.rewards import Instructor, split_sentences


class ShortSentences(Instructor):
    """Pays for sentences of about eight words. They share one point, so that more of them is not free reward."""

    def score_sentences(self, prompts: list[Any], sentences: list[list[str]], **columns: Any) -> list[list[float]]:
        return [[1 / (1 + abs(len(each.split()) - 8)) / len(row) for each in row] for row in sentences]


def words_per_sentence(completions: list[Any], **columns: Any) -> list[float | None]:
    """A metric is written like a reward function. None leaves a row out of the mean."""
    texts = [each if isinstance(each, str) else each[-1]["content"] for each in completions]
    return [len(text.split()) / len(split_sentences(text)) if text.strip() else None for text in texts]


if __name__ == "__main__":
    topics = ["rain", "a train", "the harbour", "an old map", "the kitchen", "a letter", "winter", "the market"]
    topics += ["a bridge", "the night shift", "a garden", "two sisters"]
    prompts = Dataset.from_dict({"prompt": [f"A story about {topic}." for topic in topics]})
    trainer = PPOTrainer(
        model=sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2",
        reward_funcs=[ShortSentences()],
        args=PPOConfig("runs/example", max_steps=10, max_completion_length=24, learning_rate=5e-5, save_strategy="no"),
        train_dataset=prompts.select(range(8)),
        eval_dataset=prompts.select(range(8, 12)),
        examiner=Examiner(metrics=[words_per_sentence]),
    )
    trainer.train()
    print(trainer.report())
    print(trainer.comparison()["gain"]["words_per_sentence"])
