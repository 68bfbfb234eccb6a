"""Minutes of training to a ROUGE-1 gain of 0.03 on SciTLDR: our shipped config against TRL 0.11.4. Run it alone.

python benchmarks/studies/time_to_gain.py --train_file train.jsonl.gz --eval_file validation.jsonl.gz
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from protocol import SEEDS, Result, Run, crossing, interval, parser_for, print_table, splits, study
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from trl_ext.models.decoding import Decoding
from trl_ext.models.sampling import sample
from trl_ext.rewards.rouge import rouge_f1

sys.path.append(str(Path(__file__).parents[1]))
from driver import T5, Loop, write_rows
from peers import DEFAULT_FOLDER, peer_python

GAIN, PEER = 0.03, "trl-0.11.4"
LEARNING_RATES = (3e-5, 1e-4, 3e-4)  # a third, since the peer trains the encoder too and may need a lower one


def greedy_rouge1(model_name: str, rows: list[dict[str, str]]) -> float:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(model_name).to(device), AutoTokenizer.from_pretrained(T5)
    greedy = Decoding(max_new_tokens=48, stop_ids=[tokenizer.eos_token_id], pad_id=0, temperature=0)
    rows, size, scores = sorted(rows, key=lambda row: len(row["document"])), 50 if device == "cpu" else 400, []
    for batch in (rows[start : start + size] for start in range(0, len(rows), size)):
        prompts = tokenizer(["summarize: " + row["document"] for row in batch], truncation=True, max_length=256)
        ids = sample(model, prompts.input_ids, greedy, torch.zeros(len(batch), 48, device=device)).completion_ids
        texts = tokenizer.batch_decode(ids, skip_special_tokens=True)
        scores += [rouge_f1(text, [row["summary"]], "rouge1") for text, row in zip(texts, batch, strict=True)]
    return mean(scores)


def train(run: Run, args: argparse.Namespace) -> Result:
    """The clock stands still during start-up and evaluation. The first rollout is counted as a copy of the second."""
    train_rows, eval_rows = splits(run, args, ["document", "summary"])
    rows = list(eval_rows)[: args.eval_rows]
    curve = [{"completions": 0, "minutes": 0.0, "reward": greedy_rouge1(T5, rows)}]
    side = (sys.executable, "ours.py", "t5_default_recipe")
    if run.arm == PEER:
        side = (str(peer_python(PEER, args.peers)), "trl_0_11.py", "t5_learning")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags: dict[str, Any] = {"model": T5, "rows": write_rows(train_rows, T5, folder / "rows.jsonl")}
        with Loop(*side, folder / "loop", learning_rate=run.learning_rate, seed=run.seed, **flags) as loop:
            seconds = [loop.ask()["seconds"]] * 2
            while curve[-1]["reward"] < curve[0]["reward"] + GAIN and len(seconds) < args.rollouts:
                seconds.append(loop.ask()["seconds"])
                is_out_of_time = sum(seconds) > 60 * args.minutes
                if len(seconds) % args.eval_every == 0 or is_out_of_time:
                    loop.ask(save=str(folder / "policy"))
                    reward = greedy_rouge1(str(folder / "policy"), rows)
                    curve.append({"completions": 32 * len(seconds), "minutes": sum(seconds) / 60, "reward": reward})
                if is_out_of_time:
                    break
    return {"curve": curve}


def needed(result: Result, along: str) -> float | None:
    return crossing(result["curve"], result["curve"][0]["reward"] + GAIN, along)


def merit(result: Result) -> tuple[float, float]:
    """Counted in completions, so that the rates can be chosen on a faster machine."""
    return -(needed(result, "completions") or torch.inf), max(point["reward"] for point in result["curve"][1:])


def main() -> None:
    parser = parser_for(__doc__, "time_to_gain")
    parser.add_argument("--minutes", type=float, default=15, help="the most that a run may train")
    parser.add_argument("--rollouts", type=int, default=96, help="likewise")
    parser.add_argument("--eval_every", type=int, default=8, help="rollouts")
    parser.add_argument("--eval_rows", type=int, default=200)
    parser.add_argument("--peers", type=Path, default=DEFAULT_FOLDER)
    args = parser.parse_args()
    if args.workers > 1 and not args.only_tune:
        parser.error("timed runs need the machine to themselves: --workers is for --only_tune")
    peer_python(PEER, args.peers)
    arms = [("SciTLDR", "trl_ext"), ("SciTLDR", PEER)]
    results = study(train, args, arms, LEARNING_RATES, merit, lambda arm: SEEDS[:1] if arm == PEER else SEEDS)
    rows = []
    for (_, arm), seeds in results.items():
        cells = []
        for along, form in (("minutes", ".1f"), ("completions", ".0f")):
            reached = [found for seed in seeds if (found := needed(seed, along))]
            spent = max(seed["curve"][-1][along] for seed in seeds)
            cells.append(interval(reached, form) if len(reached) == len(seeds) else f"more than {spent:{form}}")
        gains = [seed["curve"][-1]["reward"] - seed["curve"][0]["reward"] for seed in seeds]
        rows.append([arm, f"{seeds[0]['learning_rate']:g}", *cells, ", ".join(f"{gain:+.3f}" for gain in gains)])
    print_table(["", "rate", "minutes", "completions", "gain at the last evaluation"], rows)


if __name__ == "__main__":
    main()
