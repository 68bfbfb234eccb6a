"""Sentence credit against the same total paid at the end: distilgpt2 learns to summarize CNN/DailyMail.

python benchmarks/studies/credit_news.py --train_file train.jsonl.gz --eval_file validation.jsonl.gz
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
    interval,
    learning_curve,
    parser_for,
    print_table,
    splits,
    study,
)

from trl_ext.rewards import EntailmentInstructor, RougeInstructor

LEARNING_RATES = (2e-5, 6e-5)
SENTENCES, ROLLOUT, MINIBATCH = 4, 64, 16
KL_BY_TASK = {"ROUGE-1": 0.001, "entailment": 0.005}  # in step with how far each reward can move
ARMS: dict[str, dict[str, Any]] = {
    "paid at the end": {"sentence_credit": False},
    "sentence_gamma 1": {},
    "sentence_gamma 0.5": {"sentence_gamma": 0.5},
    "sentence_gamma 0": {"sentence_gamma": 0.0},
}


class SeveralEntailed(EntailmentInstructor):
    """A missing sentence counts as an unsupported one. The plain mean is best served by a single safe sentence."""

    def score_sentences(self, *args: Any, **columns: Any) -> list[list[float]]:
        rows = super().score_sentences(*args, **columns)
        return [[score * min(len(row) / SENTENCES, 1) for score in row] for row in rows]


def train(run: Run, args: argparse.Namespace) -> Result:
    train_rows, eval_rows = (
        rows.rename_column("article", "prompt") for rows in splits(run, args, ["article", "highlights"])
    )
    steps = args.rollouts * ROLLOUT // MINIBATCH
    options = {
        **{"prompt_template": "{prompt}\nTL;DR:", "max_prompt_length": 256, "truncation": "right"},
        **{"max_completion_length": 80, "top_k": 50, "eval_temperature": 1.0, "eval_top_k": 50},
        **{"generation_batch_size": ROLLOUT, "per_device_train_batch_size": MINIBATCH, "num_generations": 8},
        **{"max_steps": steps, "eval_steps": max(steps // 6, 1), "per_device_eval_batch_size": 128},
        # In the loss, KL is the same for every arm. In the reward, it would be discounted along with the scores.
        **{"adv_estimator": "sentence_rloo", "use_kl_loss": True, "kl_loss_coef": KL_BY_TASK[run.task]},
        **{"learning_rate": run.learning_rate, "lr_scheduler_type": "constant", "seed": run.seed},
        "activation_checkpointing": False,
    }
    return learning_curve(
        options | ARMS[run.arm],
        model="distilbert/distilgpt2",
        reward_funcs=RougeInstructor("highlights") if run.task == "ROUGE-1" else SeveralEntailed(batch_size=512),
        train_dataset=train_rows,
        eval_dataset=eval_rows.take(min(args.eval_rows, len(eval_rows))),
    )


def main() -> None:
    parser = parser_for(__doc__, "credit_news")
    parser.add_argument("--rollouts", type=int, default=48)
    parser.add_argument("--eval_rows", type=int, default=256)
    args = parser.parse_args()
    results = study(train, args, [(task, arm) for task in KL_BY_TASK for arm in ARMS], LEARNING_RATES)
    rows = []
    for (task, arm), seeds in results.items():
        control = [final_reward(each) for each in results[task, "paid at the end"]]
        finals = [final_reward(each) for each in seeds]
        curve = [
            {"completions": points[0]["completions"], "reward": mean(point["reward"] for point in points)}
            for points in zip(*(each["curve"] for each in seeds), strict=True)
        ]
        needed = crossing(curve, mean(control) - 1e-9)
        rows.append(
            [
                *(task, arm, f"{seeds[0]['learning_rate']:g}", f"{curve[0]['reward']:.3f}", interval(finals)),
                interval([own - other for own, other in zip(finals, control, strict=True)], "+.3f"),
                "never" if needed is None else f"{needed:.0f}",
                f"{mean(each['curve'][-1]['sentences'] for each in seeds):.1f}",
            ]
        )
    print_table(["reward", "arm", "rate", "before", "after", "over the end", "completions to match", "sentences"], rows)
    plot(results, args.output_dir / "curves.png")


if __name__ == "__main__":
    main()
