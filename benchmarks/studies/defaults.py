"""The summarizing recipe's defaults, and each way to change them, on four data sets.

python benchmarks/studies/defaults.py --data DATA --workers 14
python benchmarks/studies/defaults.py --data DATA --only mts_dialog:defaults --seeds 1 2 --on_validation

DATA has the folders mts_dialog (train.csv, validation.csv), scitldr and cnn_dailymail (the same as .jsonl.gz).
Each run is the recipe itself, and leaves its report and its last outputs. A run whose file is there is not repeated.
"""

import argparse
import json
import runpy
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path
from statistics import mean
from typing import Any

from protocol import print_table

RECIPES = Path(__file__).parents[2] / "recipes"
DATA = {
    "mts_dialog": ("csv", "--document_column dialogue --summary_column section_text"),
    "scitldr": ("jsonl.gz", ""),
    "cnn_dailymail": ("jsonl.gz", "--document_column article --summary_column highlights"),
    "sample": ("", ""),
}
SUPERVISED_STEPS = {"mts_dialog": 30}
_AS_RELEASED = "--adv_estimator gae --keep_sampling_mask false --temperature 1 --max_completion_length 64"
ARMS = {
    "defaults": "",
    "sft_coef": "--sft_coef 0.1",
    "ppo_alone": "--sft_coef 0",
    "temperature_0.7": "--temperature 0.7",
    "temperature_1": "--temperature 1",
    "dynamic_sampling": "--dynamic_sampling_rounds 1",
    "gae": "--adv_estimator gae",
    "gae_critic_lam": "--adv_estimator gae --critic_lam 1",
    "release_0.1": f"{_AS_RELEASED} --sft_coef 0 --missing_eos_penalty 0.1 --junk_penalty 0 --allow_new_names",
    "rate_0": "--learning_rate 0 --max_steps 8",
}
# None of these changes the training. The last model is judged, since the best would be chosen on the same rows.
_QUIET = "--report_to none --save_strategy no --keep_model last --per_device_eval_batch_size 128 --disable_tqdm true"
_JUNK = ("loops", "filler", "empty", "cut_off", "invented")


def run_recipe(name: str, flags: list[str], folder: Path) -> dict[str, Any]:
    sys.argv = [name, *_QUIET.split(), *flags, "--output_dir", str(folder)]
    runpy.run_path(str(RECIPES / name), run_name="__main__")
    return dict(json.loads((folder / "report.json").read_text()))


def train(data: str, arm: str, seed: int, args: argparse.Namespace, path: Path) -> None:
    suffix, columns = DATA[data]
    flags = [*columns.split(), "--seed", str(seed), *args.flags.split()]
    if suffix:
        flags += ["--train_file", str(args.data / data / f"train.{suffix}")]
        flags += ["--eval_file", str(args.data / data / f"validation.{suffix}")] * args.on_validation
    with tempfile.TemporaryDirectory(dir=args.output_dir) as name:
        folder = Path(name, "run")
        if data in SUPERVISED_STEPS:
            start = args.output_dir / f"{data}-start-{'validation' if args.on_validation else 'held_out'}-seed{seed}"
            if not start.exists():
                short = ["--max_steps", str(SUPERVISED_STEPS[data]), "--eval_strategy", "no", "--max_eval_samples", "1"]
                run_recipe("summarize_sft.py", [*short, *flags], Path(name, "start"))
                with suppress(OSError):  # another arm's worker was first
                    Path(name, "start").rename(start)
            flags += ["--model_name_or_path", str(start)]
        report = run_recipe("summarize_ppo.py", [*ARMS.get(arm, arm).split(), *flags], folder)
        report["log"] = _lines(folder / "metrics.jsonl")
        outputs = (_lines(folder / "predictions" / f"eval-step-{step}.jsonl") for step in (0, report["steps"]))
        report["outputs"] = list(zip(*outputs, strict=True))[:20]
    path.write_text(json.dumps(report))


def _lines(path: Path) -> list[Any]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument(
        "--only", nargs="+", default=[f"{data}:{arm}" for data in DATA for arm in ARMS], help="DATA:ARM"
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--on_validation", action="store_true", help="and not on the rows held out of train")
    parser.add_argument("--flags", default="", help="for every run, such as a smaller model")
    parser.add_argument("--output_dir", type=Path, default=Path("outputs/defaults"))
    parser.add_argument("--workers", type=int, default=1, help="runs at a time; a GPU has room for a dozen")
    args = parser.parse_args()
    args.output_dir.mkdir(parents=True, exist_ok=True)
    rows_are = "validation" if args.on_validation else "held_out"
    pairs = [(data, arm) for data, _, arm in (name.partition(":") for name in args.only)]
    files = {
        (*pair, seed): args.output_dir / f"{'-'.join(pair)}-{rows_are}-seed{seed}.json".replace(" ", "_")
        for pair in pairs
        for seed in args.seeds
    }
    with ProcessPoolExecutor(args.workers, get_context("spawn")) as pool:
        for job in [pool.submit(train, *run, args, path) for run, path in files.items() if not path.exists()]:
            job.result()
    rows = []
    for pair in pairs:
        reports = [json.loads(files[*pair, seed].read_text()) for seed in args.seeds]
        gains = ", ".join(f"{each['gain']['rouge1']['gain']:+.3f}" for each in reports)
        junk = (
            " to ".join(f"{mean(each[when].get(name, 0) for each in reports):.0%}" for when in ("before", "after"))
            for name in _JUNK
        )
        before = mean(each["before"]["rouge1"] for each in reports)
        rows.append([*pair, f"{before:.3f}", gains, *junk, ", ".join(each["verdict"] for each in reports)])
    print_table(["data", "arm", "ROUGE-1 before", "gain", *_JUNK, "verdict"], rows)


if __name__ == "__main__":
    main()
