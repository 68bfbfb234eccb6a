"""Kill the summarization recipe with SIGKILL at seeded moments, resume it, and compare with a run that was left alone.

python benchmarks/kill_and_resume.py --kills 20

A moment is a seeded delay after a seeded step's save begins, so it falls within that save or the steps that follow.
Each trial is a run of its own. Its processes are forked from this one, which saves importing torch forty times.
"""

import argparse
import json
import multiprocessing
import os
import random
import runpy
import sys
import tempfile
import time
from multiprocessing.process import BaseProcess
from pathlib import Path

from trl_ext.runs import checkpoints

from tiny_run import recipe_flags

RECIPE = Path(__file__).parents[1] / "recipes" / "summarize_ppo.py"
STEPS = 12
COMPARED = ("model.safetensors", "critic.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", HF_HUB_DISABLE_TELEMETRY="1")
    recipe = runpy.run_path(str(RECIPE))["main"]
    rng, trials = random.Random(args.seed), []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags = [*recipe_flags(folder), "--max_steps", str(STEPS), "--save_steps", "1", "--save_total_limit", "1"]
        flags += ["--sft_steps", "0", "--reward_funcs", "rouge1"]
        flags += ["--adv_estimator", "gae"]  # so that there is a critic to resume

        def train(output: Path) -> None:
            log = os.open(folder / "log.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            os.dup2(log, 1)
            os.dup2(log, 2)
            sys.argv = [str(RECIPE), *flags, "--output_dir", str(output), "--resume_from_checkpoint", "auto"]
            recipe()

        def start(output: Path) -> BaseProcess:
            process = multiprocessing.get_context("fork").Process(target=train, args=(output,))
            process.start()
            return process

        def finish(output: Path) -> list[object]:
            process = start(output)
            process.join()
            if process.exitcode:
                sys.exit((folder / "log.txt").read_text())
            report = json.loads((output / "report.json").read_text())
            return [*((output / file).read_bytes() for file in COMPARED), report["before"], report["after"]]

        expected = finish(folder / "whole")
        for trial in range(args.kills):
            output, step, delay = folder / f"run-{trial}", rng.randint(1, STEPS), 0.3 * rng.random() ** 2
            process = start(output)
            while process.is_alive() and not (output / f"checkpoint-{step}").exists():
                time.sleep(0.001)
            time.sleep(delay)
            process.kill()
            process.join()
            in_save = any(map(checkpoints.find_flaw, checkpoints.list_checkpoints(output)))
            trials.append({"killed": process.exitcode == -9, "in_a_save": in_save, "equal": finish(output) == expected})
            print(f"step {step}, {delay * 1000:.0f} ms later: {trials[-1]}", flush=True)
    totals = {key: sum(trial[key] for trial in trials) for key in trials[0]}
    print(json.dumps({"trials": len(trials), **totals}))
    sys.exit(totals["equal"] != len(trials))


if __name__ == "__main__":
    main()
