"""Our speed on a GPU beside TRL's GRPO, and the shortcuts' accuracy in bf16. It needs no network: see docs/results.md.

python benchmarks/gpu.py --output gpu.json
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import torch
from driver import hardware
from speed import spread

_WORKER = Path(__file__).parent / "loops" / "gpu_job.py"
# Each row's jobs. The rows that matter most come first, since time may run out.
ROWS = {
    "qwen-0.5b/check": ["check"],
    "qwen-0.5b/short": ["ours", "peer", "ours_without_cudnn"],
    "qwen-0.5b/long": ["ours", "peer"],
    "qwen-0.5b/attention": ["attention"],
    "qwen-1.5b/check": ["check"],
    "qwen-1.5b/short": ["ours", "peer"],
    "qwen-1.5b/long": ["ours", "peer"],
    "t5-base/check": ["check"],
    "t5-base/short": ["ours"],
    "t5-base/long": ["ours"],
}
_SHARES_BEFORE_A_KILL = 3
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "USE_HUB_KERNELS": "NO"}


class Job:
    """A process of its own, so that no job meets another's memory, cuDNN plans or CUDA errors.

    It starts on its imports at once, and leaves the GPU alone until `run`.
    """

    def __init__(self, row: str, name: str, folder: Path, flags: list[str]) -> None:
        folder.mkdir()
        self._log, self._result = folder / "log.txt", folder / "result.json"
        one_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, _WORKER, name, *row.split("/"), self._result, *flags],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                text=True,
                env=os.environ | _OFFLINE | one_gpu,
            )

    def run(self, share: float, limit: float) -> dict[str, Any]:
        """What it has measured, with any error. It aims to take `share` seconds, and is killed after `limit`."""
        failure = {}
        try:
            self._process.communicate(f"{time.time() + share}\n", timeout=limit)
            if self._process.returncode:
                lines = self._log.read_text(errors="replace").splitlines()[-30:]
                last = next((line for line in reversed(lines) if "Error" in line), "")
                failure = {"error": f"exit status {self._process.returncode}. {last}", "log": "\n".join(lines)}
        except subprocess.TimeoutExpired:
            self.stop()
            failure = {"error": f"out of time after {limit:.0f} seconds"}
        return (json.loads(self._result.read_text()) if self._result.exists() else {}) | failure

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()


def add_ratios(row: dict[str, Any]) -> None:
    """Above 1, `ours` is the faster. Round by round, both sides have read the same prompts."""
    for other in ("peer", "ours_without_cudnn"):
        pairs = list(zip(row.get(other, {}).get("rounds", []), row.get("ours", {}).get("rounds", []), strict=False))
        if any(theirs["work"] != own["work"] for theirs, own in pairs):
            row[other]["error"] = "it did other work than ours"
        elif pairs:
            row[other]["over_ours"] = spread([theirs["seconds"] / own["seconds"] for theirs, own in pairs])


def describe(result: dict[str, Any]) -> str:
    parts = [f"FAILED: {result['error']}"] if "error" in result else []
    if result.get("rounds"):
        parts.append(f"{median(each['seconds'] for each in result['rounds']):.2f} s a rollout")
        parts.append(f"{result['peak_gib']:.1f} GiB")
        parts += [f"{stage} {share:.0%}" for stage, share in result["shares"].items()]
    if "over_ours" in result:
        parts.append("{median:.2f} ({min:.2f} to {max:.2f}) times as long as ours".format(**result["over_ours"]))
    for name, errors in result.get("errors", {}).items():
        parts.append(f"{name} {errors['shortcuts']:.2g} (plain {errors['plain']:.2g})")
    for name, times in result.get("milliseconds", {}).items():
        parts.append(f"{name} {times['new_length']:.2f} ms at a new length and {times['known_length']:.2f} again")
    return ", ".join(parts)


def main() -> None:
    deadline = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("gpu.json"), help="written anew after each job")
    parser.add_argument("--seconds", type=float, default=450, help="for all jobs; one that outruns it is killed")
    parser.add_argument("--rounds", type=int, default=3, help="the most timed rollouts, after one to warm up")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=ROWS, metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--small", action="store_true", help="tiny models and texts, to rehearse without a GPU")
    args = parser.parse_args()
    if args.rounds < 1 or args.seconds <= 0:
        parser.error("--rounds must be 1 or more, and --seconds above 0")
    if not (args.small or torch.cuda.is_available()):
        parser.error("torch finds no CUDA GPU. Pass --small to rehearse on the CPU.")
    deadline += args.seconds

    rows: dict[str, dict[str, Any]] = {
        row: {name: {"error": "not started"} for name in names} for row, names in ROWS.items() if row in args.only
    }
    versions = {name: version(name) for name in ("trl", "transformers")}
    report = {"format_version": 1, "small": args.small, "hardware": hardware() | versions, "rows": rows}
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text(json.dumps(report, indent=2))
    print(json.dumps(report["hardware"]), flush=True)
    plan = [(row, name) for row in rows for name in rows[row]]
    flags = [f"--rounds={args.rounds}", *["--small"] * args.small]
    jobs: list[Job] = []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for number, (row, name) in enumerate(plan):
                left = deadline - time.monotonic()
                if left <= 0:
                    print(f"Out of time: {len(plan) - number} jobs were not started.")
                    break
                while len(jobs) < min(number + 2, len(plan)):  # the next job's imports overlap this one's warm-up
                    jobs.append(Job(*plan[len(jobs)], Path(folder, str(len(jobs))), flags))
                share = left / (len(plan) - number)
                rows[row][name] = jobs[number].run(share, min(left, _SHARES_BEFORE_A_KILL * share))
                add_ratios(rows[row])
                args.output.write_text(json.dumps(report, indent=2))
                print(f"{row}, {name}: {describe(rows[row][name])}", flush=True)
        finally:
            for job in jobs:
                job.stop()
    sys.exit(any("error" in result for row in rows.values() for result in row.values()))


if __name__ == "__main__":
    main()
