"""Ways to pay an instructor that judges each sentence, against paying its mean at the end.

python benchmarks/studies/credit_stories.py --train_file stories.jsonl --eval_file more_stories.jsonl
python benchmarks/studies/credit_stories.py --train_file questions.jsonl --eval_file more.jsonl --process runs/reward
"""

import argparse
from statistics import mean
from typing import Any

import numpy as np
from curves import plot
from protocol import (
    Result,
    Run,
    crossing,
    final_reward,
    interval,
    learning_curve,
    parser_for,
    print_table,
    splits,
    study,
)

from trl_ext.rewards import ClassifierInstructor, ProcessRewardInstructor, split_sentences

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ROLLOUT, UPDATES, EVAL_ROWS = 16, 8, 32
LEARNING_RATES = (5e-5, 1e-4, 2e-4)
CONTROL = "paid at the end"
ARMS: dict[str, dict[str, Any]] = {
    CONTROL: {"sentence_credit": False},
    "token mean": {"sentence_gamma": 0.0, "adv_estimator": "token_mean"},
    "sentence_gamma 0": {"sentence_gamma": 0.0},
    "sentence_gamma 1": {},
}
OPTIONS: dict[str, Any] = {
    **{"max_completion_length": 128, "eval_temperature": 1.0, "per_device_eval_batch_size": EVAL_ROWS},
    **{"per_device_train_batch_size": ROLLOUT, "num_generations": 4, "adv_estimator": "sentence_rloo"},
    **{"lr_scheduler_type": "constant", "logging_steps": 1},
}
TUNING = {"max_steps": UPDATES, "eval_steps": UPDATES}
# KL is measured and not charged. A rollout gives that of the update before it, hence one more.
REPORTED = {"max_steps": UPDATES + 1, "eval_steps": 2, "use_kl_in_reward": True, "kl_coef": 0.0}


def train(run: Run, args: argparse.Namespace) -> Result:
    train_rows, eval_rows = splits(run, args, ["prompt"])
    options: dict[str, Any] = {"learning_rate": run.learning_rate, "seed": run.seed}
    options |= TUNING if run.is_tuning else REPORTED
    options |= {"prompt_template": "Question: {prompt}\nAnswer:"} if args.process else {}
    result = learning_curve(
        OPTIONS | options | ARMS[run.arm],
        model=args.model,
        reward_funcs=ProcessRewardInstructor(args.process) if args.process else ClassifierInstructor(SENTIMENT, 1),
        train_dataset=train_rows,
        eval_dataset=eval_rows.take(EVAL_ROWS),
    )
    kl_after = {point["step"] - 1: point.get("kl") for point in result["training"]}
    curve = [point | {"kl": kl_after.get(point["step"])} for point in result["curve"] if point["step"] <= UPDATES]
    return result | {"curve": curve}


def sentence_length(evaluation: Result) -> float:
    return mean(len(sentence.split()) for text in evaluation["texts"] for sentence in split_sentences(text) or [""])


def is_intact(result: Result) -> bool:
    """Neither the number nor the length of its sentences has halved or doubled, and under a tenth more texts loop."""
    first, last = result["curve"][0], result["curve"][-1]
    ratios = (last["sentences"] / first["sentences"], sentence_length(last) / sentence_length(first))
    return all(0.5 < ratio < 2 for ratio in ratios) and last["loops"] < first["loops"] + 0.1


def main() -> None:
    parser = parser_for(__doc__, "credit_stories")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--process", help="a step reward from `trl-ext reward`, in place of the sentiment classifier")
    args = parser.parse_args()
    task = "step reward" if args.process else "sentiment"
    arms = [(task, arm) for arm in ARMS]
    results = study(train, args, arms, LEARNING_RATES, merit=lambda result: (is_intact(result), final_reward(result)))
    rows = []
    for (_, arm), seeds in results.items():
        ends = [seed["curve"][-1] for seed in seeds]
        levels = [final_reward(seed) for seed in results[task, CONTROL]]
        needs = (
            [crossing(seed["curve"], level, along) for seed, level in zip(seeds, levels, strict=True)]
            for along in ("completions", "kl")
        )
        rows.append(
            [
                *(arm, f"{seeds[0]['learning_rate']:g}", interval([end["reward"] for end in ends])),
                f"{np.mean([end['kl'] for end in ends]):.2f}",
                *(", ".join("never" if each is None else f"{each:.3g}" for each in need) for need in needs),
                *(f"{mean(end[name] for end in ends):.2f}" for name in ("sentences", "loops")),
                f"{mean(map(sentence_length, ends)):.1f}",
            ]
        )
    header = ["arm", "rate", "last reward", "last KL", "completions to the control's last", "KL there"]
    print_table([*header, "sentences", "loops", "words a sentence"], rows)
    for along in ("completions", "kl"):
        plot(results, args.output_dir / f"{along}.png", along=along)


if __name__ == "__main__":
    main()
