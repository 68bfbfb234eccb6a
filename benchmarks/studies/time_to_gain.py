"""Minutes of training to a ROUGE-1 gain of 0.03 on SciTLDR: our shipped config against TRL 0.11.4. Run it alone.

python benchmarks/studies/time_to_gain.py --train_file train.jsonl.gz --eval_file validation.jsonl.gz
"""

import argparse
import sys
import tempfile
from functools import cache
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from curves import plot
from protocol import SEEDS, TUNING_SEED, Result, Run, crossing, interval, parser_for, print_table, splits, study
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from trl_ext.data.files import read_table
from trl_ext.generation.decoding import Decoding
from trl_ext.generation.sampling import sample
from trl_ext.rewards.rouge import rouge_f1

sys.path.append(str(Path(__file__).parents[1]))
from driver import T5, Loop, write_rows
from peers import DEFAULT_FOLDER, peer_python

GAIN, PEER, COLUMNS = 0.03, "trl-0.11.4", ["document", "summary"]
LEARNING_RATES = (1e-4, 3e-4)
LAST_ROLLOUT = 100  # the shipped config ends there
Pairs = tuple[tuple[str, str], ...]


def greedy_rouge1(model_name: str, pairs: Pairs) -> float:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(model_name).to(device), AutoTokenizer.from_pretrained(T5)
    greedy = Decoding(max_new_tokens=48, stop_ids=[tokenizer.eos_token_id], pad_id=0, temperature=0)
    ordered, size, scores = sorted(pairs, key=lambda pair: len(pair[0])), 50 if device == "cpu" else 400, []
    for batch in (ordered[start : start + size] for start in range(0, len(ordered), size)):
        prompts = tokenizer(["summarize: " + document for document, _ in batch], truncation=True, max_length=256)
        ids = sample(model, prompts.input_ids, greedy, torch.zeros(len(batch), 48, device=device)).completion_ids
        texts = tokenizer.batch_decode(ids, skip_special_tokens=True)
        scores += [rouge_f1(text, [summary], "rouge1") for text, (_, summary) in zip(texts, batch, strict=True)]
    return mean(scores)


@cache
def starting_rouge1(pairs: Pairs) -> float:
    return greedy_rouge1(T5, pairs)


def train(run: Run, args: argparse.Namespace) -> Result:
    """The clock stands still during start-up and evaluation. The first rollout is counted as a copy of the second."""
    train_rows, eval_rows = splits(run, args, COLUMNS)
    examined = {"curve": eval_rows}
    side, eval_every = (sys.executable, "ours.py", "t5_default_recipe"), args.eval_every
    if run.arm == PEER:
        side, eval_every = (str(peer_python(PEER, args.peers)), "trl_0_11.py", "t5_learning"), args.peer_eval_every
        # The peer's one seed is its tuning seed, which saves a long run. Its rate is still chosen on "curve".
        examined["validation"] = read_table(args.eval_file, COLUMNS)
    pairs = {
        name: tuple(zip(rows["document"], rows["summary"], strict=True))[: args.eval_rows]
        for name, rows in examined.items()
    }
    curves = {name: [{"completions": 0, "minutes": 0.0, "reward": starting_rouge1(pairs[name])}] for name in pairs}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        flags: dict[str, Any] = {"model": T5, "rows": write_rows(train_rows, T5, folder / "rows.jsonl")}
        with Loop(*side, folder / "loop", learning_rate=run.learning_rate, seed=run.seed, **flags) as loop:
            seconds, is_out_of_time = [loop.ask()["seconds"]] * 2, False
            while not is_out_of_time and not all(needed(curve, "minutes") for curve in curves.values()):
                seconds.append(loop.ask()["seconds"])
                is_out_of_time = sum(seconds) + mean(seconds) > 60 * args.minutes or len(seconds) == LAST_ROLLOUT
                if len(seconds) % eval_every == 0 or is_out_of_time:
                    loop.ask(save=str(folder / "policy"))
                    spent = {"completions": 32 * len(seconds), "minutes": sum(seconds) / 60}
                    for name, curve in curves.items():
                        curve.append(spent | {"reward": greedy_rouge1(str(folder / "policy"), pairs[name])})
                        print(name, curve[-1], flush=True)
    return curves


def needed(curve: list[dict[str, float]], along: str) -> float | None:
    return crossing(curve, curve[0]["reward"] + GAIN, along)


def merit(result: Result) -> tuple[float, float]:
    curve = result["curve"]
    return -(needed(curve, "completions") or torch.inf), max(point["reward"] for point in curve[1:])


def summary_of(curves: list[list[dict[str, float]]], along: str, form: str) -> str:
    """An interval if every seed reached the gain, and else each seed's own figure."""
    reached = [needed(curve, along) for curve in curves]
    if all(reached):
        return interval([found for found in reached if found], form)
    pairs = zip(reached, curves, strict=True)
    return ", ".join(f"{found:{form}}" if found else f"more than {curve[-1][along]:{form}}" for found, curve in pairs)


def main() -> None:
    parser = parser_for(__doc__, "time_to_gain")
    parser.add_argument("--minutes", type=float, default=12, help="the most that a run may train")
    parser.add_argument("--eval_every", type=int, default=8, help="rollouts")
    parser.add_argument("--peer_eval_every", type=int, default=7, help="likewise")
    parser.add_argument("--eval_rows", type=int, default=200)
    parser.add_argument("--peers", type=Path, default=DEFAULT_FOLDER)
    args = parser.parse_args()
    if args.workers > 1:
        parser.error("timed runs need the machine to themselves: leave --workers at 1")
    peer_python(PEER, args.peers)
    arms = [("SciTLDR", "trl_ext"), ("SciTLDR", PEER)]
    results = study(train, args, arms, LEARNING_RATES, merit, lambda arm: [TUNING_SEED] if arm == PEER else SEEDS)
    results["SciTLDR", PEER] = [seed | {"curve": seed["validation"]} for seed in results["SciTLDR", PEER]]
    rows = []
    for (_, arm), seeds in results.items():
        curves, cells = [seed["curve"] for seed in seeds], []
        for along, form in (("minutes", ".1f"), ("completions", ".0f")):
            cells.append(summary_of(curves, along, form))
        gains = [curve[-1]["reward"] - curve[0]["reward"] for curve in curves]
        rows.append([arm, f"{seeds[0]['learning_rate']:g}", *cells, ", ".join(f"{gain:+.3f}" for gain in gains)])
    print_table(["", "rate", "minutes", "completions", "gain at the last evaluation"], rows)
    plot(results, args.output_dir / "curves.png", "greedy validation ROUGE-1", along="minutes")


if __name__ == "__main__":
    main()
