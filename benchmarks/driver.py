"""Running the training loops of `loops/` one rollout at a time, each in a process of its own."""

import json
import os
import platform
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import torch
from transformers import AutoTokenizer

T5, GPT2, CHAT = "google-t5/t5-small", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT_TOKENS = 256
_LOOPS = Path(__file__).parent / "loops"


def write_rows(rows: Iterable[dict[str, str]], model: str, path: Path) -> Path:
    """The rows with their prompts already cut, so that every side reads the same tokens."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    lead, tail = ("summarize: ", "") if model == T5 else ("", "\nTL;DR:")
    room = _PROMPT_TOKENS - len(tokenizer(lead + tail).input_ids)
    with path.open("w", encoding="utf-8") as file:
        for row in rows:
            spans = tokenizer(row["document"], add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            prompt = lead + row["document"][: spans["offset_mapping"][:room][-1][1]] + tail
            asked = [{"role": "user", "content": prompt}] if model == CHAT else prompt
            file.write(json.dumps({"prompt": asked, "document": row["document"], "summary": row["summary"]}) + "\n")
    return path


class Loop:
    """A loop that has finished its first rollout, and waits."""

    def __init__(self, python: Path | str, script: str, job: str, folder: Path, **flags: Any) -> None:
        folder.mkdir(parents=True)
        self._log = folder / "log.txt"
        given = [f"--{name}" if value is True else f"--{name}={value}" for name, value in flags.items() if value]
        with self._log.open("w") as log:
            self._process: Any = subprocess.Popen(
                [python, _LOOPS / script, job, f"--output_dir={folder / 'run'}", *given],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=os.environ | {"WANDB_MODE": "offline", "TRL_EXPERIMENTAL_SILENCE": "1"},
            )
        self._report()

    def ask(self, **request: Any) -> dict[str, Any]:
        """With no request, run one more rollout."""
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._report()

    def _report(self) -> dict[str, Any]:
        for line in self._process.stdout:
            if line.startswith("@rollout "):
                return dict(json.loads(line.partition(" ")[2]))
        sys.exit(f"{self._process.args[1]} ended early:\n{self._log.read_text()[-3000:]}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()


def hardware() -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "cpu": names[0] if names else platform.processor(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "torch": str(torch.__version__),
    }
