"""Train on generated news logs with the defaults, then time `rank` for one request and for a file.

python benchmarks/slate_scale.py runs/scale --slates 1000000
"""

import argparse
import os
import subprocess
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from trl_ext.evaluation.report import Table
from trl_ext.slateq import Ranker

WEEK, ITEMS, LIVE_ITEMS, SLATES_OF_A_USER, REQUESTS = 7 * 86_400, 5_000, 400, 20, 20_000


def news_logs(count: int) -> pa.Table:
    """Slates of 5 to 100 of the newest items, 11 on average, in sessions of 2. Items differ, and lose their appeal."""
    random = np.random.default_rng(0)
    session = (random.random(count) < 0.5).cumsum()
    seconds = np.sort(random.uniform(0, WEEK, count))
    sizes = (5 + random.lognormal(1.3, 1.0, count)).clip(max=100).astype(int)
    row, offsets = np.arange(count).repeat(sizes), np.append(0, sizes.cumsum())
    age = (random.integers(LIVE_ITEMS, size=count)[row] + 3 * (np.arange(len(row)) - offsets[row])) % LIVE_ITEMS
    item = (seconds / WEEK * ITEMS).astype(int)[row] + LIVE_ITEMS - age
    utility = random.normal(size=item.max() + 1)[item] - age / 200 + random.gumbel(size=len(row))
    clicks = utility == np.maximum(np.maximum.reduceat(utility, offsets[:-1]), 2 + random.gumbel(size=count))[row]
    users = random.integers(count // SLATES_OF_A_USER, size=count + 1)[session]
    lists = {name: pa.ListArray.from_arrays(offsets, values) for name, values in (("slate", item), ("clicks", clicks))}
    return pa.table({"session_id": session, "user_id": users, "time": seconds} | lists)


def measured(*flags: object) -> list[str]:
    """The CPU seconds and the peak memory of one command."""
    process = subprocess.Popen(["trl-ext", *map(str, flags)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"trl-ext {flags[0]} failed.")
    return [f"{usage.ru_utime + usage.ru_stime:.0f} s", f"{usage.ru_maxrss * 1024 / 1e9:.2f} GB"]


def milliseconds_for_a_request(ranker: Ranker) -> np.ndarray:
    random, times = np.random.default_rng(1), []
    for user in range(301):
        candidates = [(ITEMS + random.permutation(LIVE_ITEMS)[:100]).tolist()]
        start = time.process_time()
        ranker.rank([user], candidates, 10)
        times.append(1000 * (time.process_time() - start))
    return np.array(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--slates", type=int, default=1_000_000)
    options = parser.parse_args()
    options.folder.mkdir(parents=True)
    logs, requests, run, ranked = (
        options.folder / name for name in ("logs.parquet", "new.parquet", "run", "out.jsonl")
    )
    pq.write_table(news_logs(options.slates), logs, row_group_size=50_000)
    pq.write_table(pq.read_table(logs)[-REQUESTS:], requests)
    training = measured("slateq", "--train_file", logs, "--output_dir", run, "--report_to", "none")
    ranking = measured("rank", "--model_name_or_path", run, "--input_file", requests, "--output_file", ranked)
    first, *others = milliseconds_for_a_request(Ranker.from_pretrained(run))
    rows = [
        [f"train on {options.slates} slates", *training],
        [f"rank a file of {REQUESTS} requests", *ranking],
        ["the first request", f"{first:.0f} ms", ""],
        *([f"100 candidates, percentile {level}", f"{np.percentile(others, level):.2f} ms", ""] for level in (50, 99)),
    ]
    print(Table("CPU time and peak memory", ["", "time", "memory"], rows))


if __name__ == "__main__":
    main()
