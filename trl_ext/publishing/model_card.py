"""The README of a model that is exported or pushed: what it came from, how to prompt it, and what it scored."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from huggingface_hub import ModelCardData
from peft import PeftModel
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_ext import __version__
from trl_ext.publishing.cleaning import hub_id
from trl_ext.publishing.usage_example import usage_example
from trl_ext.rewards.text_formats import read_mark


def model_card(
    name: str,
    model: PreTrainedModel | PeftModel,
    tokenizer: PreTrainedTokenizerBase | None,
    usage: Mapping[str, Any],
    report: Mapping[str, Any],
    *,
    model_name: str | None = None,
    dataset_name: str | None = None,
    tags: str | Sequence[str] | None = None,
    **metadata: Any,
) -> str:
    """`usage` holds the options of prompts and decoding, and `report` is the run's public one, or empty.

    The keywords are those of `Trainer.push_to_hub`. `metadata` goes into the header: `license`, say.
    """
    config = report.get("config", {})
    base = hub_id(config.get("model_name_or_path", model.name_or_path))
    dataset = hub_id(dataset_name or config.get("dataset_name"))
    is_ppo, is_adapter = "adv_estimator" in config, isinstance(model, PeftModel)
    is_ranker = model.config.model_type == "slateq_ranker"
    task = "summarization" if "summary_column" in config else "text-generation"
    is_reward = tokenizer is not None and bool(read_mark(tokenizer))
    scores_steps = is_reward and "is_framed" in read_mark(tokenizer)
    if is_reward:
        task = "token-classification" if scores_steps else "text-classification"
    header: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": None if is_ranker else task,
        "tags": ["trl", "trl_ext", *["ppo"] * is_ppo, *["slateq"] * is_ranker],
        "base_model": base,
        "datasets": dataset and [dataset],
    }
    header["tags"] += [tags] if isinstance(tags, str) else tags or []
    parts = [f"---\n{ModelCardData(**header | metadata).to_yaml()}\n---", f"# {_plain(model_name or name)}"]
    parts.append(f"Made with trl_ext {__version__}" + (f", from {_plain(base)}." if base else "."))
    parts.append("## Use")
    if getattr(model.config, "replies", None):
        code = f"from trl_ext.slateq import Reranker\n\nprint(Reranker({name!r}).generate(['Your text.'])[0])"
        parts.append(f"```python\n{code}\n```")
    elif tokenizer is None or is_ranker:
        parts.append(f"```python\nfrom trl_ext.slateq import Ranker\n\nranker = Ranker.from_pretrained({name!r})\n```")
    elif is_reward and is_adapter and not hub_id(model.active_peft_config.base_model_name_or_path):
        parts.append(
            "This is an adapter for a model that is not on the Hub. Load that model, and then call "
            f"`peft.PeftModel.from_pretrained(model, {name!r})`."
        )
    elif is_reward:
        reward = "ProcessRewardInstructor" if scores_steps else "RewardModel"
        if "checker" in read_mark(tokenizer):
            reward = "EntailmentInstructor"
        parts.append(f"```python\nfrom trl_ext.rewards import {reward}\n\nreward = {reward}({name!r})\n```")
    elif "dialogue_policy" in tokenizer.init_kwargs:
        is_of_the_town = "data_dir" in usage and not usage["data_dir"]  # a push before the report does not know
        arguments = repr(name) if is_of_the_town else f"{name!r}, 'path/to/data'"
        code = f"from trl_ext.dialogue import DialoguePolicy\n\npolicy = DialoguePolicy.from_pretrained({arguments})"
        parts.append(f"```python\n{code}\n```")
        if not is_of_the_town:
            parts.append("The second argument is the data folder that the policy was trained with.")
    else:
        code, remarks = usage_example(name, model, tokenizer, usage)
        parts += [f"```python\n{code}\n```", *map(_plain, remarks)]
    if "steps" in report:
        method = "SlateQ" if is_ranker else "Supervised training"
        if is_ppo:
            method = f"PPO ({_plain(config['adv_estimator'])})"
        rewards = ", ".join(_plain(each) for each in config.get("reward_funcs") or ())
        paid = f", with the rewards {rewards}" if rewards else ""
        parts += ["## Training", f"{method}, in a run of {report['steps']} steps with seed {report['seed']}{paid}."]
    if "verdict" in report:
        kept = f" This is {_plain(report['kept'])}." if "kept" in report else ""
        parts.append(f"**Verdict: {_plain(report['verdict'])}.**{kept}")
        notes = [*report["reasons"], *(f"To try: {advice}" for advice in report.get("advice", ()))]
        parts.append("\n".join(f"- {_plain(note)}" for note in notes))
    first = "Held-out" if "held_out" in report else "Validation"  # a dialogue's are of its test goals, if it has any
    for heading, scores in ((first, report), ("Test", report.get("test"))):
        if scores and "after" in scores:
            parts += [f"## {heading} scores", _table(scores, report.get("best_step"))]
            if "not_compared" in scores:
                parts.append(_plain(scores["not_compared"]))
    return "\n\n".join(parts) + "\n"


def _plain(text: str) -> str:
    """Users' names stay text in Markdown."""
    return re.sub(r"[\\`*\[\]<>|&$~!#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _table(scores: Mapping[str, Any], step: int | None) -> str:
    def number(value: float | None) -> str:
        return "" if value is None else f"{value:.4f}"

    if step == 0:  # the start, which has nothing to be compared with
        rows = (f"| {_plain(name)} | {number(value)} |" for name, value in scores["after"].items())
        return "\n".join(["| metric | step 0 |", "|---|---|", *rows])
    kept = "after" if step is None else f"step {step}"
    lines = [f"| metric | before training | {kept} | 95% interval of the gain |", "|---|---|---|---|"]
    for name, after in scores["after"].items():
        gain = scores.get("gain", {}).get(name, {})
        interval = "" if gain.get("low") is None else f"{gain['low']:+.4f} to {gain['high']:+.4f}"
        lines.append(
            f"| {_plain(name)} | {number(scores.get('before', {}).get(name))} | {number(after)} | {interval} |"
        )
    return "\n".join(lines)
