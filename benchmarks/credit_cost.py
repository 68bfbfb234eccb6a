"""The time that the ROUGE instructor and credit assignment take for a rollout, and how it grows.

python benchmarks/credit_cost.py --train_file train.jsonl.gz --speed speed.json
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import mean, median
from typing import Any

from accelerate import Accelerator
from transformers import AutoTokenizer

from trl_ext import PPOConfig
from trl_ext.data.files import read_table
from trl_ext.generation.episodes import Episode, Turn
from trl_ext.generation.rollout import Rollout
from trl_ext.generation.texts import Written
from trl_ext.ppo.credit import CreditAssigner
from trl_ext.ppo.experience import Experience
from trl_ext.rewards import RougeInstructor
from trl_ext.rewards.combined import RewardSet
from trl_ext.rewards.managers import Manager

ROLLOUT, TOKENS, ROUNDS = 32, 48, 5


def timed(
    rows: list[dict[str, Any]], width: int, tokenizer: Any, config: PPOConfig, variant: str
) -> tuple[float, float, float]:
    """CPU seconds from ids to advantages, the instructor's part, and sentences a row. Abstracts are the outputs."""
    texts = [" ".join(rows[(place + step) % len(rows)]["document"] for step in range(6)) for place in range(len(rows))]
    completions = [ids[:width] for ids in tokenizer(texts, verbose=False).input_ids]
    start = time.process_time()
    episodes = [Episode(row | {"prompt": ""}, [tokenizer.eos_token_id]) for row in rows]
    for episode, ids in zip(episodes, completions, strict=True):
        episode.add(Turn(Written(tokenizer.decode, [], ids), has_stopped=True))
    rollout = Rollout(episodes)
    before_scoring = time.process_time()
    grades = RewardSet([RougeInstructor(variant=variant)], None, Manager()).grade(rollout.reward_inputs())
    scoring = time.process_time() - before_scoring
    experience, _ = CreditAssigner(config, Accelerator()).assign(Experience.of(rollout, grades, config, pad_id=0))
    return time.process_time() - start, scoring, experience.sentence_ends.sum().item() / len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train_file", required=True)
    parser.add_argument("--speed", type=Path, help="speed.py's output, to give the time as a share of a rollout")
    parser.add_argument("--variant", default="rouge1")
    args = parser.parse_args()
    table = read_table(args.train_file, ["document", "summary"]).select_columns(["document", "summary"])
    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    with tempfile.TemporaryDirectory() as folder:
        config = PPOConfig(folder, adv_estimator="sentence_rloo", num_generations=4)
    cases = {"one rollout": (ROLLOUT, TOKENS), "10 x rows": (10 * ROLLOUT, TOKENS), "10 x text": (ROLLOUT, 10 * TOKENS)}
    results: dict[str, list[tuple[float, float, float]]] = {name: [] for name in cases}
    for number in range(ROUNDS):  # on other rows each time, so that no cache has seen them
        rows = list(table.shuffle(seed=number, keep_in_memory=True).take(sum(count for count, _ in cases.values())))
        for name, (count, width) in cases.items():
            results[name].append(timed([rows.pop() for _ in range(count)], width, tokenizer, config, args.variant))
    seconds = {name: median(each[0] for each in found) for name, found in results.items()}
    scoring = {name: median(each[1] for each in found) for name, found in results.items()}
    for name, found in results.items():
        growth, sentences = seconds[name] / seconds["one rollout"], mean(each[2] for each in found)
        print(f"{name}: {1000 * seconds[name]:.0f} ms, {growth:.1f} times, {sentences:.1f} sentences a row")
        print(
            f"  the instructor alone: {1000 * scoring[name]:.0f} ms, {scoring[name] / scoring['one rollout']:.1f} times"
        )
    if args.speed:
        rate = json.loads(args.speed.read_text())["rows"]["t5_default_recipe"]["ours"]["completions_per_second"]
        print(f"{seconds['one rollout'] * rate['median'] / ROLLOUT:.1%} of a rollout of the shipped config")


if __name__ == "__main__":
    main()
