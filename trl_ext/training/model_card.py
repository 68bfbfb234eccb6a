"""The README of a model that is exported or pushed: what it came from, how to prompt it, and what it scored."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from huggingface_hub import ModelCardData
from peft import PeftModel
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_ext import __version__
from trl_ext.data.templates import split_template
from trl_ext.training.publishing import hub_id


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
    is_ppo, is_ranker, is_adapter = "adv_estimator" in config, "slate_optimizer" in config, isinstance(model, PeftModel)
    task = "summarization" if "summary_column" in config else "text-generation"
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
    if tokenizer is None or is_ranker:
        parts.append(f"```python\nfrom trl_ext.slateq import Ranker\n\nranker = Ranker.from_pretrained({name!r})\n```")
    elif is_adapter and not hub_id(model.active_peft_config.base_model_name_or_path):
        parts.append(
            "This is an adapter for a model that is not on the Hub. Load that model, and then call "
            f"`peft.PeftModel.from_pretrained(model, {name!r})`."
        )
    elif "dialogue_policy" in tokenizer.init_kwargs:
        code = f"from trl_ext.dialogue import DialoguePolicy\n\npolicy = DialoguePolicy.from_pretrained({name!r})"
        parts.append(f"```python\n{code}\n```")
    else:
        parts.append(_example(name, model.config.is_encoder_decoder, bool(tokenizer.chat_template), usage))
    if "steps" in report:
        method = "SlateQ" if is_ranker else "Supervised training"
        if is_ppo:
            method = f"PPO ({_plain(config['adv_estimator'])})"
        rewards = ", ".join(_plain(each) for each in config.get("reward_funcs") or ())
        paid = f", with the rewards {rewards}" if rewards else ""
        parts += ["## Training", f"{method}, in a run of {report['steps']} steps with seed {report['seed']}{paid}."]
    first = "Held-out" if "held_out" in report else "Validation"  # a dialogue's are of its test goals, if it has any
    for heading, scores in ((first, report), ("Test", report.get("test"))):
        if scores and "after" in scores:
            parts += [f"## {heading} scores", _table(scores)]
    return "\n\n".join(parts) + "\n"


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
