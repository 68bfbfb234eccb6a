"""A summarizer's defaults against supervised training for the same CPU time, on rows with a document and a summary.

python benchmarks/studies/main_job.py FOLDER ARM --train_file train.jsonl --eval_file eval.jsonl [OPTION=VALUE ...]

ARM is `start` (the supervised stage, which the arms of PPO share), `supervised` (give it max_steps and learning_rate),
`ppo` (from that start), `ppo_alone` (from the untrained model), or `untrained` (measured as that one is).
A value is JSON. Each run adds a line to FOLDER's
results.jsonl, and leaves its model and outputs there. Use one thread, so that CPU seconds compare.
"""

import argparse
import json
import time
from functools import cache
from pathlib import Path
from statistics import mean
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer, PrinterCallback, TrainerState

from trl_ext import PPOConfig, PPOTrainer
from trl_ext.data.files import read_table
from trl_ext.evaluation import Examiner
from trl_ext.models.loading import load_config
from trl_ext.options.run import read_options
from trl_ext.options.text import OF_PROMPTS
from trl_ext.ppo.defaults import supervised_rate
from trl_ext.ppo.supervised import MOST_BATCH, PASSES
from trl_ext.rewards import CoverageInstructor, EntailmentInstructor, RougeInstructor, SupportInstructor
from trl_ext.sft.trainer import WarmStartConfig, WarmStartTrainer
from trl_ext.training.evaluator import load_evaluator

JUDGE = "cross-encoder/nli-deberta-v3-xsmall"
RUN: dict[str, Any] = {
    "max_prompt_length": 256,
    "save_strategy": "no",
    "disable_tqdm": True,
    "overwrite_output_dir": True,
}
SHOWN = ("rouge1", "rouge2", "rougeL", "loops", "invented", "cut_off", "copied", "words")


@cache
def judge() -> EntailmentInstructor:
    return EntailmentInstructor(JUDGE, dtype="bfloat16")


def unsupported(documents: list[str], texts: list[str]) -> list[list[bool]]:
    """For each sentence, whether the judge gives entailment less than a half on every passage that it reads."""
    reader, classifier = judge(), judge()._classifier
    rows = [
        [[(each, sentence.strip()) for each in reader._premises(document, sentence)] for sentence in reader.split(text)]
        for document, text in zip(documents, texts, strict=True)
    ]
    pairs = [pair for row in rows for sentence in row for pair in sentence]
    found = dict(zip(pairs, classifier.probabilities([classifier.encode(*pair) for pair in pairs]), strict=True))
    return [[max(map(found.__getitem__, sentence)) < 0.5 for sentence in row] for row in rows]


def train(arm: str, folder: Path, rows: Dataset, options: dict[str, Any], args: argparse.Namespace) -> Any:
    if arm in ("start", "supervised"):
        stage: dict[str, Any] = {"per_device_train_batch_size": MOST_BATCH, "num_train_epochs": PASSES}
        stage |= {"disable_dropout": True, "learning_rate": supervised_rate(load_config(args.model), False)}
        config = WarmStartConfig(str(folder), **RUN | stage | options)
        trainer = WarmStartTrainer(args.model, config, rows)
    else:
        has_references = "summary" in rows.column_names
        support = SupportInstructor(reference_column="summary" if has_references else None)
        rewards = [RougeInstructor() if has_references else CoverageInstructor(), *[support] * (not args.content_alone)]
        model = str(args.folder / "start") if arm == "ppo" else args.model
        adapter = LoraConfig(r=16, lora_alpha=32, task_type="CAUSAL_LM") if args.use_peft else None
        trainer = PPOTrainer(
            model, rewards, PPOConfig(str(folder), sft_steps=0, **RUN | options), rows, peft_config=adapter
        )
    trainer.remove_callback(PrinterCallback)
    start = time.process_time()
    trainer.train()
    seconds = time.process_time() - start
    trainer.save_model()
    return trainer, seconds


def measure(model: str, folder: Path, settings: dict[str, Any], rows: Dataset, is_judged: bool) -> dict[str, float]:
    """Greedy outputs in bfloat16."""
    config = WarmStartConfig(str(folder), **settings, model_init_kwargs={"dtype": "bfloat16"})
    evaluator = load_evaluator(model, AutoTokenizer.from_pretrained(model), config)
    evaluator.examiner = Examiner("summary", document_column="document")
    found = evaluator.examine(evaluator.checked(rows, "eval"), "eval", TrainerState(), owns_folder=True)
    figures = {name: found.metrics[name] for name in SHOWN}
    if is_judged:
        verdicts = unsupported(list(rows["document"]), [record["prediction"] for record in found.records])
        (folder / "unsupported.json").write_text(json.dumps(verdicts))
        figures["unsupported"] = mean(each for row in verdicts for each in row)
    return figures


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("arm", choices=("untrained", "start", "supervised", "ppo", "ppo_alone"))
    parser.add_argument("options", nargs="*")
    parser.add_argument("--train_file", required=True)
    parser.add_argument("--eval_file", required=True)
    parser.add_argument("--model", default="google-t5/t5-small")
    for switch in ("judge", "content_alone", "no_references", "use_peft", "measure_only"):
        parser.add_argument(f"--{switch}", action="store_true")
    args = parser.parse_intermixed_args(argv)
    options = {name: json.loads(value) for name, value in (each.split("=", 1) for each in args.options)}
    folder = args.folder / "-".join([args.arm, *args.options])
    result: dict[str, Any] = {"run": folder.name, "eval_file": Path(args.eval_file).name}
    if not (args.measure_only or args.arm == "untrained"):
        rows = read_table(args.train_file).select_columns(["document", *["summary"] * (not args.no_references)])
        trainer, result["cpu_seconds"] = train(args.arm, folder, rows, options, args)
        result["steps"] = trainer.state.global_step
        (folder / "log.json").write_text(json.dumps(trainer.state.log_history))
    stored = read_options(
        args.folder / folder.name.replace("untrained", "ppo_alone") if args.arm == "untrained" else folder
    )
    settings = {name: stored[name] for name in (*OF_PROMPTS, "max_completion_length", "eval_generation_kwargs")}
    decodings = (
        [None, {"no_repeat_ngram_size": 3}] if args.arm == "supervised" else [settings["eval_generation_kwargs"]]
    )
    for decoding in [{"no_repeat_ngram_size": 3}] if args.arm == "start" else decodings:
        place = folder / f"{Path(args.eval_file).stem}{'-no_repeat' * bool(decoding)}"
        model, rows = args.model if args.arm == "untrained" else str(folder), read_table(args.eval_file)
        is_judged = args.judge and (bool(decoding) or args.arm != "supervised")
        figures = measure(model, place, settings | {"eval_generation_kwargs": decoding}, rows, is_judged)
        line = json.dumps(result | {"no_repeat": bool(decoding)} | {name: round(x, 4) for name, x in figures.items()})
        print(line, flush=True)
        with (args.folder / "results.jsonl").open("a", encoding="utf-8") as file:
            file.write(line + "\n")


if __name__ == "__main__":
    main()
