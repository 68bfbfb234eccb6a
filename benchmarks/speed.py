"""Our completions a second over each peer's, for the whole training loop. docs/results.md says what work each row does.

python benchmarks/speed.py --train_file train.jsonl.gz --output speed.json
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import torch
from driver import CHAT, GPT2, T5, Loop, hardware, write_rows
from peers import DEFAULT_FOLDER, peer_python

from trl_ext.data.files import read_table

ROLLOUT = 32
# The model, the peer (None: the installed TRL), its script, and the rows that are compared with it.
MATCHES = [
    (T5, "trl-0.11.4", "trl_0_11.py", ["t5_same_work"]),
    (GPT2, "trl-1.12.0", "trl_1_12.py", ["causal_ppo"]),
    (CHAT, "trl-1.14.2", "trl_grpo.py", ["chat_lora"]),
    (GPT2, None, "trl_grpo.py", ["grpo"]),
]


def machine_gflops() -> float:
    """The best of several large float32 matrix products."""
    matrix, times = torch.randn(2048, 2048), []
    for _ in range(10):
        start = time.perf_counter()
        matrix @ matrix
        times.append(time.perf_counter() - start)
    return 2 * 2048**3 / min(times) / 1e9


def spread(values: list[float]) -> dict[str, float]:
    return {"median": median(values), "min": min(values), "max": max(values)}


def side(reports: list[dict[str, Any]]) -> dict[str, Any]:
    rates = [ROLLOUT / report["seconds"] for report in reports]
    return {"completions_per_second": spread(rates), "peak_gib": reports[-1]["peak_bytes"] / 2**30}


def profile(loop: Loop) -> dict[str, Any]:
    """One more rollout, under the profiler. The arithmetic of fused attention is left out, so the rate is a floor."""
    report = loop.ask(profile=True)
    gflops = report["product_flops"] / report["seconds"] / 1e9
    return {
        "time_in_matrix_products": report["product_seconds"] / report["seconds"],
        "gflops": gflops,
        "share_of_machine": gflops / machine_gflops(),
        "slowest_operators": report["slowest"],
    }


def compare(peer: Loop, ours: dict[str, Loop], rounds: int) -> dict[str, Any]:
    loops = {"peer": peer} | ours
    reports: dict[str, list[dict[str, Any]]] = {name: [] for name in loops}
    for number in range(rounds):
        for name in list(loops)[:: -1 if number % 2 else 1]:
            reports[name].append(loops[name].ask())
            print(f"round {number + 1}, {name}: {reports[name][-1]['seconds']:.2f} s", file=sys.stderr)
    rows = {}
    for key in ours:
        pairs = zip(reports["peer"], reports[key], strict=True)
        rows[key] = {
            "ratio": spread([theirs["seconds"] / own["seconds"] for theirs, own in pairs]),
            "ours": side(reports[key]),
            "peer": side(reports["peer"]),
        }
    return rows


def main() -> None:
    keys = [key for match in MATCHES for key in match[3]]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train_file", required=True, help='rows with a "document" and a "summary"')
    parser.add_argument("--output", type=Path, default=Path("speed.json"))
    parser.add_argument("--rounds", type=int, default=5, help="timed rollouts of each side, after one to warm up")
    parser.add_argument("--only", nargs="+", choices=keys, default=keys)
    parser.add_argument("--bf16", action="store_true", help="mixed precision on every side; by default, float32")
    parser.add_argument("--profile", action="store_true", help="profile one more of our rollouts, on a CPU")
    parser.add_argument("--peers", type=Path, default=DEFAULT_FOLDER, help="where the peers' environments are kept")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be 1 or more")

    documents = read_table(args.train_file, ["document", "summary"])
    rows: dict[str, Any] = {}
    for model, peer, script, jobs in MATCHES:
        if not (wanted := [job for job in jobs if job in args.only]):
            continue
        python = peer_python(peer, args.peers) if peer else sys.executable
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            flags: dict[str, Any] = {"model": model, "rows": write_rows(documents, model, folder / "rows.jsonl")}
            flags["bf16"] = args.bf16
            ours = {
                job: stack.enter_context(Loop(sys.executable, "ours.py", job, folder / job, **flags)) for job in wanted
            }
            with Loop(python, script, jobs[0], folder / "peer", **flags) as theirs:
                rows |= compare(theirs, ours, args.rounds)
            for job, loop in ours.items():  # once the peer has gone, since the profiler takes gigabytes
                rows[job]["profile"] = profile(loop) if args.profile and not torch.cuda.is_available() else None
        ratios = {key: row["ratio"]["median"] for key, row in rows.items()}
        facts = {"rounds": args.rounds, "precision": "bf16" if args.bf16 else "float32", "hardware": hardware()}
        args.output.write_text(json.dumps({"format_version": 1, "ratios": ratios, "rows": rows} | facts, indent=2))
    for key, row in rows.items():
        ratio = "{median:.2f} ({min:.2f} to {max:.2f})".format(**row["ratio"])
        print(f"{key}: {ratio}, in {row['ours']['peak_gib']:.1f} GiB against {row['peer']['peak_gib']:.1f}")


if __name__ == "__main__":
    main()
