"""Sentence credit against the same total paid at the end, as the text grows from 1 to 16 sentences.

A sentence is two words. Each place in the text has a secret word, one of eight, and a sentence earns its share of those
that it got right. A small model starts from random weights.

python benchmarks/studies/credit_synthetic.py
"""

import argparse
import gc
import random
import re
from typing import Any

import torch
from curves import plot
from datasets import Dataset
from protocol import Result, Run, crossing, interval, learning_curve, parser_for, print_table, study
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from trl_ext.rewards import Instructor

LEARNING_RATES = (1e-3, 3e-3)
SENTENCE_COUNTS, WORDS, LEVEL = (1, 2, 4, 8, 16), list("abcdefgh"), 0.8
ROLLOUT = 32
ARMS: dict[str, dict[str, Any]] = {
    "paid at the end": {"sentence_credit": False},
    "sentence_gamma 1": {},
    "sentence_gamma 0": {"sentence_gamma": 0.0},
}


class SecretWords(Instructor):
    def __init__(self, count: int, seed: int) -> None:
        draw = random.Random(seed)
        self._secrets = [draw.choices(WORDS, k=2) for _ in range(count)]

    def split(self, text: str) -> list[str]:
        return re.findall(r"\w \w ?", text)

    def score_sentences(self, prompts: list[Any], sentences: list[list[str]], **_: Any) -> list[list[float]]:
        return [
            [
                sum(map(str.__eq__, sentence.split(), secret)) / (2 * len(row))
                for sentence, secret in zip(row, self._secrets, strict=True)
            ]
            for row in sentences
        ]


def train(run: Run, args: argparse.Namespace) -> Result:
    gc.freeze()  # Trainer collects garbage at each start, which would take longer than these runs
    count = int(run.task.split()[0])
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate([*WORDS, "<end>"])}))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    torch.manual_seed(run.seed)
    # The model has no output for "<end>". Suppressing it would bias GAE: see docs/ppo.md.
    sizes = {"n_embd": 64, "n_layer": 1, "n_head": 2, "n_positions": 40, "vocab_size": len(WORDS)}
    options = {
        "max_completion_length": 2 * count,
        **{"per_device_train_batch_size": ROLLOUT, "num_generations": 8, "max_steps": args.rollouts},
        **{"eval_steps": 4, "eval_temperature": 1.0, "per_device_eval_batch_size": 64, "use_cpu": True, "bf16": False},
        **{"learning_rate": run.learning_rate, "lr_scheduler_type": "constant", "seed": run.seed},
        "adv_estimator": "sentence_rloo",
    }
    prompts = Dataset.from_dict({"prompt": WORDS * 8})
    result = learning_curve(
        options | ARMS[run.arm],
        model=GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=None, eos_token_id=None, tie_word_embeddings=False)),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<end>"),
        reward_funcs=SecretWords(count, run.seed),
        train_dataset=prompts,
        eval_dataset=prompts,
    )
    return {"curve": [{name: point[name] for name in ("completions", "reward")} for point in result["curve"]]}


def merit(result: Result) -> float:
    """The area under the curve, since most arms end near 1."""
    return float(sum(point["reward"] for point in result["curve"]))


def completions_needed(seeds: list[Result]) -> str:
    reached = [found for each in seeds if (found := crossing(each["curve"], LEVEL)) is not None]
    if len(reached) == len(seeds):
        return interval(reached, ".0f")
    return f"{len(reached)} of {len(seeds)} seeds; ends at {interval([e['curve'][-1]['reward'] for e in seeds], '.2f')}"


def main() -> None:
    parser = parser_for(__doc__, "credit_synthetic", takes_data=False)
    parser.add_argument("--rollouts", type=int, default=80)
    args = parser.parse_args()
    tasks = [f"{count} sentence{'s' * (count > 1)}" for count in SENTENCE_COUNTS]
    results = study(train, args, [(task, arm) for task in tasks for arm in ARMS], LEARNING_RATES, merit)
    print(f"\nCompletions to a reward of {LEVEL}:")
    print_table(["", *ARMS], [[task, *(completions_needed(results[task, arm]) for arm in ARMS)] for task in tasks])
    plot(results, args.output_dir / "curves.png")


if __name__ == "__main__":
    main()
