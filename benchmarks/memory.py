"""Whether memory stays flat over a long run of the summarization recipe, with checkpoints and evaluations.

python benchmarks/memory.py --steps 300
"""

import argparse
import gc
import json
import runpy
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch
from transformers import TrainerCallback, TrainerState, trainer

from tiny_run import recipe_flags

RECIPE = Path(__file__).parents[1] / "recipes" / "summarize_ppo.py"
TENSORS_EVERY = 20  # a multiple of a rollout's steps, so that each count falls at the same point of one


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps
    resident: list[int] = []
    tensors: list[int] = []

    class Watch(TrainerCallback):
        def on_step_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
            resident.append(psutil.Process().memory_info().rss)
            if state.global_step % TENSORS_EVERY == 0:
                gc.collect()
                tensors.append(sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects()))

    trainer.DEFAULT_CALLBACKS.append(Watch)
    with tempfile.TemporaryDirectory() as folder:
        intervals = ["--save_steps", "20", "--eval_strategy", "steps", "--eval_steps", "20", "--disable_tqdm", "false"]
        sys.argv = [str(RECIPE), *recipe_flags(Path(folder), width=256), *intervals, "--max_steps", str(steps)]
        sys.argv += ["--sft_steps", "0", "--reward_funcs", "rouge1", "--output_dir", f"{folder}/run"]
        runpy.run_path(str(RECIPE))["main"]()
    sixth = steps // 6
    early, late = median(resident[sixth : 2 * sixth]), median(resident[-sixth:])
    result = {"resident_ratio": late / early, "early_mib": early / 2**20, "late_mib": late / 2**20}
    print(json.dumps(result | {"live_tensors": {"first": tensors[0], "last": tensors[-1]}}))


if __name__ == "__main__":
    main()
