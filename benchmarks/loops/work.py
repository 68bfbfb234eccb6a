"""What every timed loop shares. It runs in the peers' environments too, so it imports nothing of ours."""

import argparse
import json
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers

NEW_TOKENS, ROLLOUT, MINIBATCH, GROUP = 48, 32, 8, 8
RATE = 1e-6  # when a loop is only timed
STEPS = ROLLOUT // MINIBATCH
ROLLOUTS = 10_000  # never reached: the driver ends a loop by closing its input
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("job")
    parser.add_argument("--model", required=True)
    parser.add_argument("--rows", type=Path, required=True, help="JSON lines of prompt, document and summary")
    parser.add_argument("--output_dir", required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bf16", action="store_true")
    return parser.parse_args()


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def load_tokenizer(name: str) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if tokenizer.pad_token is None:
        tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    return tokenizer


@cache
def _scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(["rouge1"], use_stemmer=True)


def rouge1(completions: list[Any], summary: list[str], **_: Any) -> list[float]:
    texts = [each if isinstance(each, str) else each[0]["content"] for each in completions]
    return [_scorer().score(*pair)["rouge1"].fmeasure for pair in zip(summary, texts, strict=True)]


def adapter(given: argparse.Namespace) -> Any:
    """That of `--use_peft`, for the job that has one."""
    if given.job != "chat_lora":
        return None
    from peft import LoraConfig

    return LoraConfig(r=16, lora_alpha=32, task_type="CAUSAL_LM")


def small_reward_model(tokenizer: Any) -> Any:
    """TRL 1.12 takes only a model as its reward. This one costs next to nothing, so the loop itself is timed."""
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 1, "num_labels": 1, "pad_token_id": tokenizer.pad_token_id}
    return transformers.GPT2ForSequenceClassification(transformers.GPT2Config(**sizes))


def trainer_options(given: argparse.Namespace) -> dict[str, Any]:
    """The same for every loop that is built on Trainer."""
    return {
        **{"output_dir": given.output_dir, "seed": given.seed, "learning_rate": RATE},
        **{"bf16": given.bf16, "use_cpu": DEVICE == "cpu", "activation_checkpointing": False, "temperature": 1.0},
        **{"per_device_train_batch_size": MINIBATCH, "save_strategy": "no", "report_to": "none", "disable_tqdm": True},
    }


def grpo_options(given: argparse.Namespace) -> dict[str, Any]:
    """Those of GRPOConfig, for completions of a fixed length."""
    dtype = "bfloat16" if given.bf16 and given.job == "chat_lora" else "float32"  # a frozen base needs no more
    return trainer_options(given) | {
        **{"generation_batch_size": ROLLOUT, "max_steps": ROLLOUTS * STEPS, "logging_steps": STEPS},
        **{"max_completion_length": NEW_TOKENS, "generation_kwargs": {"min_new_tokens": NEW_TOKENS}},
        **{"shuffle_dataset": False, "disable_dropout": True, "model_init_kwargs": {"dtype": dtype}},
    }
