"""How often an instructor ranks a document's own sentence above a copy with a name or a number swapped.

python benchmarks/swapped_facts.py --file articles.jsonl --column article --reward entailment

From each document one sentence is drawn, from anywhere in it, and one name or number in it. A name is replaced by one
from another document, and a number by another number; neither replacement occurs in the document. A tie is a miss.
"""

import argparse
import json
import random
import re
import time

from scipy.stats import binomtest

from trl_ext.data.files import read_table
from trl_ext.rewards import split_sentences
from trl_ext.rewards.named import RewardLoader

NAME = re.compile(r"(?<=[a-z,] )[A-Z][a-z]{2,}(?: [A-Z][a-z]{2,})*\b")
NUMBER = re.compile(r"(?<= )\d+(?= )")


def draw_pair(document: str, names: list[str], rng: random.Random) -> tuple[str, str] | None:
    sentences = [sentence.strip() for sentence in split_sentences(document) if 6 <= len(sentence.split()) <= 50]
    usable = [sentence for sentence in sentences if NAME.search(sentence) or NUMBER.search(sentence)]
    if not usable:
        return None
    sentence = rng.choice(usable)
    fact = rng.choice([*NAME.finditer(sentence), *NUMBER.finditer(sentence)])
    others = [str(int(fact[0]) + step) for step in range(2, 40)] if fact[0].isdigit() else names
    other = rng.choice([each for each in others if each not in document])
    return sentence, sentence[: fact.start()] + other + sentence[fact.end() :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--file", required=True)
    parser.add_argument("--column", default="document")
    parser.add_argument("--reward", default="entailment", help="As --reward_funcs takes it.")
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--max_length", type=int)
    parser.add_argument("--dtype", default="float32")
    args = parser.parse_args()
    documents, rng = list(read_table(args.file)[args.column]), random.Random(0)
    names = sorted({name for document in documents[:50] for name in NAME.findall(document)})
    reward = RewardLoader(reference_column="", max_length=args.max_length, dtype=args.dtype).load(args.reward)
    wins: list[bool] = []
    start = time.perf_counter()
    for document in documents:
        if len(wins) < args.rows and (pair := draw_pair(document, names, rng)):
            own, swapped = reward(prompts=[document] * 2, completions=list(pair))
            wins.append(own > swapped)
    interval = binomtest(sum(wins), len(wins)).proportion_ci()
    result = {"rows": len(wins), "ranked_above": sum(wins) / len(wins), "low": interval.low, "high": interval.high}
    print(json.dumps(result | {"seconds": time.perf_counter() - start}))


if __name__ == "__main__":
    main()
