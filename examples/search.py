"""A small chat model learns to search documents, and to answer from them: python examples/search.py [MODEL [STEPS]]

The documents are about made-up people, so it can know no answer without looking it up. It is paid for a right answer
alone, and is tested on people that it was never asked about. Two solved questions in the prompt show it the tool.
"""

import itertools
import random
import re
import sys
from typing import Any

from datasets import Dataset

from trl_ext import PPOConfig, PPOTrainer

FIRST_NAMES = ("Anna", "Boris", "Clara", "David", "Elena", "Felix", "Greta", "Hugo", "Irene", "Jonas", "Karen", "Leo")
LAST_NAMES = ("Abbott", "Becker", "Costa", "Dunn", "Evans", "Fischer", "Grant", "Holt", "Ito", "Jensen", "Klein")
CITIES = ("Oslo", "Lima", "Cairo", "Dublin", "Tokyo", "Madrid", "Vienna", "Boston", "Delhi", "Sydney", "Prague", "Rome")
FACTS = {
    "Where was {} born?": "was born in {}",
    "Where did {} study?": "studied in {}",
    "Where does {} work?": "works in {}",
}

draw = random.Random(0)
NAMES = draw.sample([" ".join(name) for name in itertools.product(FIRST_NAMES, LAST_NAMES)], k=120)
PLACES = {name: dict(zip(FACTS, draw.sample(CITIES, k=len(FACTS)), strict=True)) for name in NAMES}
DOCUMENTS = [
    f"{name} {', '.join(FACTS[question].format(city) for question, city in draw.sample(list(places.items()), k=3))}."
    for name, places in PLACES.items()
]


def words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.title()))


def search(query: str) -> str:
    """Find a document.

    Args:
        query: Words in it.
    """
    return max(DOCUMENTS, key=lambda document: len(words(query) & words(document)))


def is_right(completions: list[list[dict[str, Any]]], city: list[str], **_: Any) -> list[float]:
    """Whether the last message names the right city and no other, so that to copy the document earns nothing."""
    named = [words(messages[-1]["content"]).intersection(CITIES) for messages in completions]
    return [float(cities == {right}) for cities, right in zip(named, city, strict=True)]


def solved(name: str, question: str) -> list[dict[str, Any]]:
    return [
        {"role": "user", "content": question.format(name)},
        {"role": "assistant", "tool_calls": [{"function": {"name": "search", "arguments": {"query": name}}}]},
        {"role": "tool", "content": search(name)},
        {"role": "assistant", "content": f"{name} {FACTS[question].format(PLACES[name][question])}."},
    ]


def questions(names: list[str]) -> Dataset:
    shown = [*solved(NAMES[0], "Where does {} work?"), *solved(NAMES[1], "Where was {} born?")]
    return Dataset.from_list(
        [
            {"prompt": [*shown, {"role": "user", "content": question.format(name)}], "city": city}
            for name in names
            for question, city in PLACES[name].items()
        ]
    )


if __name__ == "__main__":
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    args = PPOConfig(
        "runs/search",
        max_steps=int(sys.argv[2]) if len(sys.argv) > 2 else 30,
        adv_estimator="grpo",
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        learning_rate=2e-5,
        activation_checkpointing=False,
        max_completion_length=40,
        max_turns=2,
        per_device_eval_batch_size=30,
        logging_steps=1,
        eval_steps=10,
    )
    trainer = PPOTrainer(model, is_right, args, questions(NAMES[2:80]), questions(NAMES[80:90]), tools=[search])
    trainer.train()
    print(trainer.report(questions(NAMES[90:])))
