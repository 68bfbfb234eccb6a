"""Whether a change leaves training as it was: small seeded runs, recorded in one checkout and compared in another.

    python benchmarks/same_runs.py record ../recorded     # in the earlier checkout
    python benchmarks/same_runs.py compare ../recorded    # in the later one

It holds every batch (samples, rewards, advantages), every logged number and the final weights. Run both on one machine.
"""

import argparse
import json
import math
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path.cwd()))

import torch
import transformers

from tests import tiny
from trl_ext.evaluation import Examiner
from trl_ext.ppo import Step
from trl_ext.rewards import Instructor

_TIMED = ("runtime", "second", "step_time", "flos")
_TOLERANCE = 1e-6


class SentenceLengths(Instructor):
    def score_sentences(self, prompts: list[Any], sentences: list[list[str]], **columns: Any) -> list[list[float]]:
        return [[len(sentence) % 5 / 4 for sentence in row] for row in sentences]


class Echo:
    def reset(self, seed: int, **row: Any) -> str:
        self.turns_left = 1 + seed % 3
        return " cat"

    def step(self, text: str) -> Step:
        self.turns_left -= 1
        return Step(" dog a", len(text) % 3, self.turns_left == 0, {"characters": len(text)})


def _set_ups() -> dict[str, dict[str, Any]]:
    estimators = (
        "gae",
        "grpo",
        "rloo",
        "reinforce_plus_plus",
        "reinforce_plus_plus_baseline",
        "remax",
        "sentence_rloo",
    )
    episodes = {"given": {"environment_factory": Echo}, "keep_history": False}
    variants: dict[str, dict[str, Any]] = {name: {"adv_estimator": name} for name in estimators}
    variants |= {
        "kl_in_reward": {"use_kl_in_reward": True, "kl_ctrl": "adaptive", "kl_horizon": 20},
        "kl_in_loss": {"use_kl_loss": True, "kl_loss_coef": 0.1, "entropy_coef": 0.01},
        "reused": {"num_iterations": 2, "gradient_accumulation_steps": 3},
        "drift": {"max_policy_drift": 1e-3},
        "long_prompts": {"prompt_template": "a b c d a b c d {prompt}", "pad_to_multiple_of": 4},
        "masks": {"top_k": 5, "keep_sampling_mask": True, "nlpo_top_p": 0.7, "nlpo_min_tokens": 3},
        "shaping": {"standardize_rewards": True, "missing_eos_penalty": 0.5, "mask_truncated_completions": True},
        "rollout_func": {"given": tiny.scripted("cat sat. a </s>", "dog b", env_masks=[[1, 1, 0, 1], [1, 1]])},
        "episodes": episodes,
        "episodes_remax": episodes | {"adv_estimator": "remax"},
    }
    set_ups = {f"{kind}-{name}": {"policy": kind} | each for kind in ("t5", "gpt2") for name, each in variants.items()}
    set_ups["gpt2-history"] = episodes | {"policy": "gpt2", "keep_history": True, "use_kl_loss": True}
    set_ups["t5-frozen_encoder"] = {"policy": "t5", "freeze_encoder": True, "use_kl_in_reward": True}
    return set_ups


def _run(folder: Path, set_up: dict[str, Any], resume_from: Path | None = None) -> dict[str, Any]:
    options: dict[str, Any] = {
        "max_steps": 6,
        "num_generations": 4,
        "per_device_train_batch_size": 4,
        "steps_per_generation": 4,
    }
    options |= {"max_completion_length": 8, "save_strategy": "steps", "save_steps": 1, "overwrite_output_dir": True}
    options |= {"eval_strategy": "steps", "eval_steps": 3, "eval_temperature": 1, "per_device_eval_batch_size": 4}
    held_out = {"eval_dataset": tiny.prompts(22).select(range(16, 22)), "examiner": Examiner()}
    options |= set_up | {"eval_on_start": not resume_from, "given": set_up.get("given", {}) | held_out}
    trainer = tiny.trainer(folder, rewards=[tiny.cat_share, SentenceLengths()], **options)
    trainer.args.keep_model = "last"  # not as an argument, which an earlier checkout may not take
    trainer.train(resume_from and str(resume_from))
    logs = [
        {name: value for name, value in entry.items() if not any(word in name for word in _TIMED)}
        for entry in trainer.state.log_history
    ]
    lines = (folder / "predictions" / "eval-step-6.jsonl").read_text().splitlines()
    predictions = [json.loads(line)["prediction"] for line in lines]
    return {"batches": trainer.batches, "logs": logs, "weights": tiny.weights(trainer.model), "text": predictions}


def _differences(then: Any, now: Any, path: str) -> list[str]:
    if isinstance(then, dict):
        apart = [
            f"{path}: {key} is on one side alone" for key in then.keys() ^ now.keys() if (then | now)[key] is not None
        ]
        return apart + [
            line for key in then.keys() & now.keys() for line in _differences(then[key], now[key], f"{path}.{key}")
        ]
    if isinstance(then, list) and len(then) == len(now):
        return [line for pair in zip(then, now, strict=True) for line in _differences(*pair, path)]
    if isinstance(then, torch.Tensor):  # bit for bit
        return [] if torch.equal(then, now) else [f"{path} differs"]
    is_close = isinstance(then, float) and math.isclose(then, now, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    return [] if is_close or then == now else [f"{path} differs"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("record", "compare"))
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    failures = 0
    for name, set_up in _set_ups().items():
        recorded = args.folder / name
        with tempfile.TemporaryDirectory() as scratch:
            runs = {"whole": _run(recorded if args.action == "record" else Path(scratch, "whole"), set_up)}
            runs["resumed"] = _run(Path(scratch, "resumed"), set_up, recorded / "checkpoint-1")  # inside a rollout
        if args.action == "record":
            torch.save(runs, recorded / "recorded.pt")
        else:
            found = sorted(set(_differences(torch.load(recorded / "recorded.pt", weights_only=True), runs, name)))
            failures += bool(found)
            print("\n".join(found) or f"{name}: the same")
    sys.exit(failures)


if __name__ == "__main__":
    main()
