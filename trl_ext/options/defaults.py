"""Options that are left unset are chosen for the job, once. Python and the recipes ask the same functions."""

import json
import textwrap
from collections.abc import Mapping
from typing import Any

Options = dict[str, Any]

# Two ways to say one thing: setting one drops the other from the weaker sources.
ALTERNATIVES = {
    "generation_batch_size": "steps_per_generation",
    "steps_per_generation": "generation_batch_size",
    "num_train_epochs": "max_steps",
}
EVALUATING: Options = {"eval_strategy": "steps", "eval_steps": 0.25}
SAVING: Options = {"save_steps": 0.25, "save_total_limit": 2}


def merge(*sources: Options) -> Options:
    """The later sources beat the earlier."""
    merged: Options = {}
    for source in sources:
        for name in source.keys() & ALTERNATIVES.keys():
            merged.pop(ALTERNATIVES[name], None)
        merged |= source
    return merged


def intervals(given: Options, has_eval_data: bool) -> Options:
    """When to evaluate and save. Whoever asks for checkpoints of their own has none of them deleted."""
    evaluates = has_eval_data and given.get("eval_strategy", "steps") == "steps"
    return (EVALUATING if evaluates else {}) | ({} if given.keys() & {"save_steps", "save_strategy"} else SAVING)


def describe_defaults(chosen: Mapping[str, Any]) -> str:
    listed = ", ".join(f"{name}={json.dumps(value, default=str)}" for name, value in sorted(chosen.items()))
    return textwrap.fill(f"Chosen for the options that were not set: {listed}.", 120, subsequent_indent="  ")
