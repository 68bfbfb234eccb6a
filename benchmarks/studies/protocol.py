"""How every study runs: each arm tries the same learning rates on one seed, and the better one runs on three others.

Tuning sees only rows held out of train, and the report only validation rows. Each run leaves a file, and a run whose
file is there is not repeated, so a study that was stopped goes on when it is started again.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from datasets import Dataset
from scipy.stats import t as student_t
from transformers import PrinterCallback

from trl_ext import PPOConfig, PPOTrainer
from trl_ext.data.files import read_table

TUNING_SEED, SEEDS = 0, (1, 2, 3)
HELD_OUT_ROWS = 200
_RUN_OPTIONS: dict[str, Any] = {
    **{"eval_strategy": "steps", "eval_on_start": True, "save_strategy": "no", "activation_checkpointing": False},
    **{"report_to": "none", "disable_tqdm": True, "num_logged_samples": 0},
}

Result = dict[str, Any]
"""`curve`, a list of evaluations, each with its `completions` and `reward`; and whatever else a study keeps."""


@dataclass(frozen=True)
class Run:
    task: str
    arm: str
    learning_rate: float
    seed: int

    @property
    def is_tuning(self) -> bool:
        return self.seed == TUNING_SEED

    def file(self, folder: Path) -> Path:
        return folder / f"{self.task}-{self.arm}-{self.learning_rate:g}-seed{self.seed}.json".replace(" ", "_")


Train = Callable[[Run, argparse.Namespace], Result]


def parser_for(description: str | None, name: str, takes_data: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if takes_data:
        parser.add_argument("--train_file", required=True)
        parser.add_argument("--eval_file", required=True)
    parser.add_argument("--output_dir", type=Path, default=Path("outputs") / name)
    parser.add_argument("--workers", type=int, default=1, help="runs at a time; a GPU has room for a dozen")
    parser.add_argument("--only_tune", action="store_true", help="stop before anything sees the validation rows")
    return parser


def splits(run: Run, args: argparse.Namespace, columns: Sequence[str]) -> tuple[Dataset, Dataset]:
    """The rows to train on, and those to evaluate on."""
    rows = read_table(args.train_file, columns).shuffle(seed=0, keep_in_memory=True)
    return rows.skip(HELD_OUT_ROWS), rows.take(HELD_OUT_ROWS) if run.is_tuning else read_table(args.eval_file, columns)


def learning_curve(options: dict[str, Any], **arguments: Any) -> Result:
    """Train, and evaluate every `eval_steps`, and at the start unless the options say otherwise."""
    with tempfile.TemporaryDirectory() as folder:
        config = PPOConfig(folder, **_RUN_OPTIONS | options)
        config.keep_model, config.is_resolved = "last", True  # an arm is its options, on the plain defaults
        trainer = PPOTrainer(args=config, **arguments)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        result: Result = {"curve": [], "training": []}
        for entry in trainer.state.log_history:
            point = {name.removeprefix("eval_"): value for name, value in entry.items()}
            point["completions"] = entry["step"] * config.per_device_train_batch_size
            if "eval_reward" in entry:
                with Path(folder, "predictions", f"eval-step-{entry['step']}.jsonl").open(encoding="utf-8") as file:
                    result["curve"].append(point | {"texts": [json.loads(line)["prediction"] for line in file]})
            elif "reward" in entry:
                result["training"].append(point)
    return result


def final_reward(result: Result) -> float:
    return float(result["curve"][-1]["reward"])


def _train_and_keep(train: Train, run: Run, args: argparse.Namespace) -> None:
    start = time.perf_counter()
    result = train(run, args) | {"learning_rate": run.learning_rate, "seconds": time.perf_counter() - start}
    partial = run.file(args.output_dir).with_suffix(".partial")
    partial.write_text(json.dumps(result))
    partial.replace(run.file(args.output_dir))
    print(f"{run}: {final_reward(result):.3f} in {result['seconds']:.0f} s", flush=True)


def _claim_folder(args: argparse.Namespace) -> None:
    """Runs with another budget or other data must not be mistaken for this study's."""
    incidental = ("output_dir", "workers", "only_tune")
    settings = {name: Path(str(value)).name for name, value in vars(args).items() if name not in incidental}
    path = args.output_dir / "settings.json"
    if path.exists() and json.loads(path.read_text()) != settings:
        raise SystemExit(f"{args.output_dir} holds runs with {path.read_text()}. Pass those, or another --output_dir.")
    args.output_dir.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(settings))


def study(
    train: Train,
    args: argparse.Namespace,
    arms: Sequence[tuple[str, str]],
    learning_rates: Sequence[float] | Mapping[str, Sequence[float]],
    merit: Callable[[Result], Any] = final_reward,
    seeds: Callable[[str], Sequence[int]] = lambda arm: SEEDS,
) -> dict[tuple[str, str], list[Result]]:
    """For each (task, arm), the results of the reported seeds. The learning rates may be given by task."""
    rates = {arm: learning_rates[arm[0]] if isinstance(learning_rates, Mapping) else learning_rates for arm in arms}
    _claim_folder(args)
    with ProcessPoolExecutor(args.workers, get_context("spawn")) as pool:

        def results_of(runs: list[Run]) -> dict[Run, Result]:
            missing = [run for run in runs if not run.file(args.output_dir).exists()]
            for job in [pool.submit(_train_and_keep, train, run, args) for run in missing]:
                job.result()
            return {run: json.loads(run.file(args.output_dir).read_text()) for run in runs}

        tuned = results_of([Run(*arm, rate, TUNING_SEED) for arm in arms for rate in rates[arm]])
        if args.only_tune:
            raise SystemExit
        best = {arm: max(rates[arm], key=lambda rate: merit(tuned[Run(*arm, rate, TUNING_SEED)])) for arm in arms}
        final = results_of([Run(*arm, best[arm], seed) for arm in arms for seed in seeds(arm[1])])
    return {arm: [result for run, result in final.items() if (run.task, run.arm) == arm] for arm in arms}


def crossing(curve: list[dict[str, float]], level: float, along: str = "completions") -> float | None:
    """Where the reward first reaches `level`, on a straight line between two evaluations."""
    for earlier, later in zip([curve[0], *curve], curve, strict=False):
        if later["reward"] >= level:
            rise = later["reward"] - earlier["reward"]
            return later[along] - (later[along] - earlier[along]) * ((later["reward"] - level) / rise if rise else 0)
    return None


def interval(values: Sequence[float], form: str = ".3f") -> str:
    """The mean, and half the width of its 95% t-interval."""
    if len(values) < 2:
        return f"{values[0]:{form}}"
    margin = student_t.ppf(0.975, len(values) - 1) * stdev(values) / len(values) ** 0.5
    return f"{mean(values):{form}} ± {margin:{form.lstrip('+')}}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    print("", *("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows)), sep="\n")
