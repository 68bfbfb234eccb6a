"""ROUGE alone against ROUGE plus entailment: t5-small on SciTLDR, judged by another NLI model than the one that pays.

python benchmarks/studies/faithfulness.py --train_file train.jsonl.gz --eval_file validation.jsonl.gz
"""

import argparse
from functools import cache
from statistics import mean
from typing import Any

from accelerate import PartialState
from curves import plot
from protocol import Result, Run, interval, learning_curve, parser_for, print_table, splits, study

from trl_ext.data.files import read_table
from trl_ext.evaluation import Examiner
from trl_ext.rewards import EntailmentInstructor, RougeInstructor
from trl_ext.rewards.sentences import split_words

LEARNING_RATES = (1e-4, 3e-4)
JUDGE = "facebook/bart-large-mnli"
# The weight of entailment, and the options that differ.
ARMS: dict[str, tuple[float, dict[str, Any]]] = {
    "ROUGE": (0, {}),
    "ROUGE + 0.1 entailment": (0.1, {}),
    "ROUGE + 0.3 entailment": (0.3, {}),
    "ROUGE with GAE": (0, {"adv_estimator": "gae"}),
}
# recipes/configs/summarize_scitldr.yaml, as it stood when it paid ROUGE alone.
OPTIONS = {
    **{"prompt_template": "summarize: {prompt}", "max_prompt_length": 256, "truncation": "right"},
    **{"max_completion_length": 48, "top_k": 50, "missing_eos_penalty": 0.1, "use_kl_in_reward": True},
    **{"generation_batch_size": 32, "per_device_train_batch_size": 8, "num_generations": 4},
    **{"adv_estimator": "sentence_rloo", "freeze_encoder": True, "activation_checkpointing": False},
}


def train(run: Run, args: argparse.Namespace) -> Result:
    train_rows, eval_rows = (
        rows.rename_column("document", "prompt") for rows in splits(run, args, ["document", "summary"])
    )
    weight, changes = ARMS[run.arm]
    rewards = [RougeInstructor(), *([EntailmentInstructor(batch_size=512)] if weight else [])]
    budget = {"max_steps": 4 * args.rollouts, "eval_steps": args.rollouts, "per_device_eval_batch_size": 320}
    chosen = {"learning_rate": run.learning_rate, "seed": run.seed, "reward_weights": [1, weight][: len(rewards)]}
    return learning_curve(
        OPTIONS | budget | chosen | changes,
        model="google-t5/t5-small",
        reward_funcs=rewards,
        train_dataset=train_rows,
        eval_dataset=eval_rows,
        examiner=Examiner("summary"),
    )


def copied_share(text: str, document: str, n: int = 4) -> float:
    """The share of the text's words that lie in a run of `n` words which the document has too."""
    words, source = split_words(text), f" {' '.join(split_words(document))} "
    starts = [start for start in range(len(words) - n + 1) if f" {' '.join(words[start : start + n])} " in source]
    return len({place for start in starts for place in range(start, start + n)}) / max(len(words), 1)


def main() -> None:
    parser = parser_for(__doc__, "faithfulness")
    parser.add_argument("--rollouts", type=int, default=100)
    args = parser.parse_args()
    results = study(train, args, [("SciTLDR", arm) for arm in ARMS], LEARNING_RATES)
    plot(results, args.output_dir / "curves.png", "rouge1")
    documents = list(read_table(args.eval_file, ["document"])["document"])
    PartialState()  # so that the judge finds the GPU
    judge = EntailmentInstructor(JUDGE, batch_size=128)

    @cache
    def judged(texts: tuple[str, ...]) -> dict[str, float]:
        supported: Any = judge(prompts=documents, completions=list(texts))
        return {"faithfulness": mean(supported), "copied": mean(map(copied_share, texts, documents))}

    def row(name: str, rate: str, seeds: list[dict[str, float]]) -> list[str]:
        shares = [interval([seed[key] for seed in seeds]) for key in ("rouge1", "faithfulness", "copied")]
        return [name, rate, *shares, f"{mean(seed['length'] for seed in seeds):.0f}"]

    first = results["SciTLDR", "ROUGE"][0]
    rows = [row("before", "", [first["curve"][0] | judged(tuple(first["before"]))])]
    for (_, arm), seeds in results.items():
        finals = [seed["curve"][-1] | judged(tuple(seed["after"])) for seed in seeds]
        rows.append(row(arm, f"{seeds[0]['learning_rate']:g}", finals))
    print_table(["arm", "rate", "ROUGE-1", "faithfulness", "copied", "tokens"], rows)


if __name__ == "__main__":
    main()
