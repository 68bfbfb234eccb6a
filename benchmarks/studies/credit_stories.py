"""Ways to pay an instructor that judges each sentence, against paying its mean at the end.

python benchmarks/studies/credit_stories.py --train_file stories.jsonl --eval_file more_stories.jsonl
python benchmarks/studies/credit_stories.py --train_file questions.jsonl --eval_file more.jsonl --process runs/reward
"""

import argparse
from statistics import mean
from typing import Any

from curves import plot
from protocol import (
    Result,
    Run,
    crossing,
    final_reward,
    learning_curve,
    parser_for,
    print_table,
    splits,
    study,
)

from trl_ext.rewards import ClassifierInstructor, ProcessRewardInstructor, split_sentences

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ROLLOUT, UPDATES, EVAL_ROWS = 16, 8, 32
LEARNING_RATES = (1e-4, 2e-4)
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


def describe(evaluations: list[Result]) -> str:
    sentences, loops = (mean(each[name] for each in evaluations) for name in ("sentences", "loops"))
    return f"{sentences:.1f} of {mean(map(sentence_length, evaluations)):.0f} words, {loops:.0%} loop"


def main() -> None:
    parser = parser_for(__doc__, "credit_stories")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--process", help="a step reward from `trl-ext reward`, in place of the sentiment classifier")
    parser.add_argument("--only", nargs="+", choices=ARMS, default=["token mean"], help="arms beside the control")
    args = parser.parse_args()
    task = "step reward" if args.process else "sentiment"
    results = study(train, args, [(task, arm) for arm in (CONTROL, *args.only)], LEARNING_RATES)
    levels, rows = [final_reward(seed) for seed in results[task, CONTROL]], []
    for (_, arm), seeds in results.items():
        curves = [seed["curve"] for seed in seeds]
        needs = (
            [crossing(curve, level, along) for curve, level in zip(curves, levels, strict=True)]
            for along in ("completions", "kl")
        )
        rows.append(
            [
                *(arm, f"{seeds[0]['learning_rate']:g}"),
                *(", ".join(f"{curve[-1][name]:.2f}" for curve in curves) for name in ("reward", "kl")),
                *(", ".join("never" if each is None else f"{each:.3g}" for each in need) for need in needs),
                *(describe([curve[place] for curve in curves]) for place in (0, len(curves[0]) // 2, -1)),
            ]
        )
    header = ["arm", "rate", "last reward", "last KL", "completions to the control's last", "KL there"]
    print_table([*header, "sentences before", "halfway", "after"], rows)
    for along in ("completions", "kl"):
        plot(results, args.output_dir / f"{along}.png", along=along)


if __name__ == "__main__":
    main()
