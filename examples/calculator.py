"""A small chat model learns to call a calculator: python examples/calculator.py [MODEL [STEPS]]

It is paid for the right product alone, which it cannot work out by itself. One solved question in the prompt makes it
try the tool now and then, so that there is something to learn from.
"""

import random
import re
import sys
from typing import Any

from datasets import Dataset

from trl_ext import PPOConfig, PPOTrainer

SOLVED = [
    {"role": "user", "content": "What is 12 times 34?"},
    {"role": "assistant", "tool_calls": [{"function": {"name": "multiply", "arguments": '{"a": 12, "b": 34}'}}]},
    {"role": "tool", "content": "408"},
    {"role": "assistant", "content": "It is 408."},
]


def multiply(a: int, b: int) -> int:
    """Multiply two numbers.

    Args:
        a: A number.
        b: A number.
    """
    return int(a) * int(b)


def is_right(completions: list[list[dict[str, Any]]], product: list[int], **_: Any) -> list[float]:
    """Whether the last number in the model's last message is the product."""
    numbers = [re.findall(r"\d+", messages[-1]["content"].replace(",", "")) for messages in completions]
    return [float(found[-1:] == [str(right)]) for found, right in zip(numbers, product, strict=True)]


def questions(count: int, seed: int) -> Dataset:
    draw = random.Random(seed)
    pairs = [(draw.randint(100, 999), draw.randint(100, 999)) for _ in range(count)]
    chats = [[*SOLVED, {"role": "user", "content": f"What is {a} times {b}?"}] for a, b in pairs]
    return Dataset.from_dict({"prompt": chats, "product": [a * b for a, b in pairs]})


if __name__ == "__main__":
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    args = PPOConfig(
        "runs/calculator",
        max_steps=int(sys.argv[2]) if len(sys.argv) > 2 else 12,
        adv_estimator="grpo",
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        learning_rate=1e-5,
        max_completion_length=48,
        max_turns=2,
        eval_temperature=1.0,
        per_device_eval_batch_size=16,
        logging_steps=1,
    )
    trainer = PPOTrainer(model, is_right, args, questions(256, seed=0), questions(32, seed=1), tools=[multiply])
    trainer.evaluate()
    trainer.train()
    trainer.evaluate()
    scores = trainer.comparison()
    print({name: [scores[when][name] for when in ("before", "after")] for name in ("reward", "tool_calls")})
