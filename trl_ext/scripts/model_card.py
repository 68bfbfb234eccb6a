"""The README of an exported model: what it came from, how to prompt it, and what it scored."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_ext import __version__
from trl_ext.data.prompts import split_template


def model_card(
    name: str,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    usage: Mapping[str, Any],
    report: Mapping[str, Any],
    license: str | None,
) -> str:
    """`usage` holds the options of prompts and decoding, and `report` is the run's, or empty."""
    config = report.get("config", {})
    base, dataset = _hub_id(config.get("model_name_or_path") or model.name_or_path), _hub_id(config.get("dataset_name"))
    is_ppo = "adv_estimator" in config
    header = ModelCardData(
        library_name="transformers",
        pipeline_tag="summarization" if "summary_column" in config else "text-generation",
        tags=["trl", "trl_ext", *(["ppo"] if is_ppo else [])],
        base_model=base,
        datasets=dataset and [dataset],
        license=license,
    )
    parts = [f"---\n{header.to_yaml()}\n---", f"# {_plain(name)}"]
    parts.append(f"Exported with trl_ext {__version__}" + (f", from a run on {_plain(base)}." if base else "."))
    parts += ["## Use", _example(name, model.config.is_encoder_decoder, bool(tokenizer.chat_template), usage)]
    if "steps" in report:
        method = f"PPO ({_plain(config['adv_estimator'])})" if is_ppo else "Supervised training"
        rewards = ", ".join(_plain(Path(each).name) for each in config.get("reward_funcs") or ())
        paid = f", with the rewards {rewards}" if rewards else ""
        parts += ["## Training", f"{method}, in a run of {report['steps']} steps with seed {report['seed']}{paid}."]
    for heading, scores in (("Validation", report), ("Test", report.get("test"))):
        if scores and "after" in scores:
            parts += [f"## {heading} scores", _table(scores)]
    return "\n\n".join(parts) + "\n"


def _hub_id(name: str | None) -> str | None:
    """A path on this machine means nothing to a reader, and may say more than its owner wants."""
    return name if name and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and not Path(name).exists() else None


def _plain(text: str) -> str:
    """Users' names stay text in Markdown."""
    return re.sub(r"[\\`*\[\]<>|&$~!#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _example(name: str, is_encoder_decoder: bool, has_chat_template: bool, usage: Mapping[str, Any]) -> str:
    auto_class = "AutoModelForSeq2SeqLM" if is_encoder_decoder else "AutoModelForCausalLM"
    before, after = split_template(usage.get("prompt_template"))
    system, as_chat = usage.get("system_prompt"), has_chat_template and usage.get("use_chat_template") is not False
    if system and not as_chat:
        before = f"{system}\n\n{before}"
    prompt = " + ".join(filter(None, [before and repr(before), "document", after and repr(after)]))
    if as_chat:
        first = f"{{'role': 'system', 'content': {system!r}}}, " if system else ""
        settings = {"add_generation_prompt": True, "return_tensors": "pt"} | (usage.get("chat_template_kwargs") or {})
        encode = f"tokenizer.apply_chat_template([{first}{{'role': 'user', 'content': {prompt}}}], **{settings!r})"
    else:
        encode = f"tokenizer({prompt}, return_tensors='pt')"
    limit = usage.get("eval_max_completion_length") or usage["max_completion_length"]
    new_tokens = "output[0]" if is_encoder_decoder else "output[0, inputs['input_ids'].shape[1] :]"
    code = (
        f"from transformers import {auto_class}, AutoTokenizer\n\n"
        f"tokenizer, model = AutoTokenizer.from_pretrained({name!r}), {auto_class}.from_pretrained({name!r})\n"
        "document = 'Your text.'\n"
        f"inputs = {encode}\n"
        f"output = model.generate(**inputs, max_new_tokens={limit}, do_sample=False)\n"
        f"print(tokenizer.decode({new_tokens}, skip_special_tokens=True))"
    )
    return f"```python\n{code}\n```"


def _table(scores: Mapping[str, Any]) -> str:
    def number(value: float | None) -> str:
        return "" if value is None else f"{value:.4f}"

    lines = ["| metric | before training | after | 95% interval of the gain |", "|---|---|---|---|"]
    for name, after in scores["after"].items():
        gain = scores.get("gain", {}).get(name, {})
        interval = "" if gain.get("low") is None else f"{gain['low']:+.4f} to {gain['high']:+.4f}"
        lines.append(
            f"| {_plain(name)} | {number(scores.get('before', {}).get(name))} | {number(after)} | {interval} |"
        )
    return "\n".join(lines)
