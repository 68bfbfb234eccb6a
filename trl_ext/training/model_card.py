"""The README of a model that is exported or pushed: what it came from, how to prompt it, and what it scored."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from huggingface_hub import ModelCardData
from peft import PeftModel
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_ext import __version__
from trl_ext.data.chats import end_of_turn_id
from trl_ext.data.templates import names_in, split_template
from trl_ext.generation.texts import text_decoder
from trl_ext.models.positions import decoder_start
from trl_ext.rewards.text_formats import read_mark
from trl_ext.training.publishing import hub_id
from trl_ext.training.setups import evaluation_limits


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
    elif is_adapter and not hub_id(model.active_peft_config.base_model_name_or_path):
        parts.append(
            "This is an adapter for a model that is not on the Hub. Load that model, and then call "
            f"`peft.PeftModel.from_pretrained(model, {name!r})`."
        )
    elif is_reward:
        reward = "ProcessRewardInstructor" if scores_steps else "RewardModel"
        parts.append(f"```python\nfrom trl_ext.rewards import {reward}\n\nreward = {reward}({name!r})\n```")
    elif "dialogue_policy" in tokenizer.init_kwargs:
        code = f"from trl_ext.dialogue import DialoguePolicy\n\npolicy = DialoguePolicy.from_pretrained({name!r})"
        parts.append(f"```python\n{code}\n```")
    else:
        parts.append(_example(name, model, tokenizer, usage))
    if "steps" in report:
        method = "SlateQ" if is_ranker else "Supervised training"
        if is_ppo:
            method = f"PPO ({_plain(config['adv_estimator'])})"
        rewards = ", ".join(_plain(each) for each in config.get("reward_funcs") or ())
        paid = f", with the rewards {rewards}" if rewards else ""
        parts += ["## Training", f"{method}, in a run of {report['steps']} steps with seed {report['seed']}{paid}."]
    if "verdict" in report:
        kept = f" This is {_plain(report['kept'])}." if "kept" in report else ""
        parts.append(f"**Verdict on the training: {_plain(report['verdict'])}.**{kept}")
        notes = [*report["reasons"], *(f"To try: {advice}" for advice in report.get("advice", ()))]
        parts.append("\n".join(f"- {_plain(note)}" for note in notes))
    first = "Held-out" if "held_out" in report else "Validation"  # a dialogue's are of its test goals, if it has any
    for heading, scores in ((first, report), ("Test", report.get("test"))):
        if scores and "after" in scores:
            parts += [f"## {heading} scores", _table(scores)]
            if "not_compared" in scores:
                parts.append(_plain(scores["not_compared"]))
    return "\n\n".join(parts) + "\n"


def _plain(text: str) -> str:
    """Users' names stay text in Markdown."""
    return re.sub(r"[\\`*\[\]<>|&$~!#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _example(
    name: str, model: PreTrainedModel | PeftModel, tokenizer: PreTrainedTokenizerBase, usage: Mapping[str, Any]
) -> str:
    is_encoder_decoder = model.config.is_encoder_decoder
    auto_class = "AutoModelForSeq2SeqLM" if is_encoder_decoder else "AutoModelForCausalLM"
    as_chat = bool(tokenizer.chat_template) and usage.get("use_chat_template") is not False
    texts = list(split_template(usage.get("prompt_template")))
    settings = _generation_settings(model, tokenizer, usage, as_chat)
    arguments = "".join(f"    {key}={value!r},\n" for key, value in settings.items())
    start = len(decoder_start(model)) if is_encoder_decoder else "inputs['input_ids'].shape[1]"
    decode = text_decoder(tokenizer, settings["eos_token_id"])
    special = (token for token, added in tokenizer.added_tokens_decoder.items() if added.special)
    hidden = sorted(token for token in special if not decode([token]))
    answer = ".rpartition('</think>')[2]" * ("</think>" in tokenizer.get_added_vocab())
    code = (
        f"from transformers import {auto_class}, AutoTokenizer, GenerationConfig\n\n"
        f"tokenizer = AutoTokenizer.from_pretrained({name!r})\n"
        f"model = {auto_class}.from_pretrained({name!r}, dtype='float32')\n"
        "# As in evaluation. Replaced whole, since `generate` fills any gap from the base model's settings.\n"
        f"model.generation_config = GenerationConfig(\n{arguments})\n"
        "document = 'Your text.'\n"
        f"inputs = {_encoding(texts, usage, as_chat)}\n"
        f"output = model.generate(**inputs{', tokenizer=tokenizer' * ('stop_strings' in settings)})\n"
        f"ids = [token for token in output[0, {start} :].tolist() if token not in {hidden}]\n"
        f"print(tokenizer.decode(ids){answer}.strip())"
    )
    notes = []
    columns = dict.fromkeys(f"{{{name}}}" for text in texts for name in names_in(text) if name.isidentifier())
    if columns:
        notes.append(f"Where {_plain(', '.join(columns))} in the prompt names a column, put in your row's value.")
    if usage.get("max_prompt_length"):
        notes.append(f"Prompts were held to {usage['max_prompt_length']} tokens, and this code cuts none.")
    return "\n\n".join([f"```python\n{code}\n```", *notes])


def _encoding(texts: list[str], usage: Mapping[str, Any], as_chat: bool) -> str:
    """Code for the prompt's tokens. `texts` stand around the document."""
    system = usage.get("system_prompt")
    if system and not as_chat:
        texts = [f"{system}\n\n{texts[0]}", *texts[1:]]
    terms = [term for text in texts for term in ("document", text and repr(text))]
    prompt = " + ".join(filter(None, terms[1:]))
    if not as_chat:
        return f"tokenizer({prompt}, return_tensors='pt', return_token_type_ids=False)"
    first = f"{{'role': 'system', 'content': {system!r}}}, " if system else ""
    settings = {"add_generation_prompt": True, "return_tensors": "pt"} | (usage.get("chat_template_kwargs") or {})
    return f"tokenizer.apply_chat_template([{first}{{'role': 'user', 'content': {prompt}}}], **{settings!r})"


def _generation_settings(
    model: PreTrainedModel | PeftModel, tokenizer: PreTrainedTokenizerBase, usage: Mapping[str, Any], as_chat: bool
) -> dict[str, Any]:
    """Evaluation's decoding, in the terms of `generate`."""
    length, constraints = evaluation_limits(usage)
    settings = {"max_new_tokens": length, "num_beams": usage.get("eval_num_beams", 1), "do_sample": False}
    if usage.get("eval_temperature"):
        settings |= {"do_sample": True, "temperature": float(usage["eval_temperature"])}
        settings |= {"top_k": usage.get("eval_top_k", 0), "top_p": usage.get("eval_top_p", 1.0)}
    settings |= {name: value for name, value in constraints.items() if value}
    stops: list[Any] = [constraints.get("eos_token_id")]
    if stops == [None]:
        end_of_turn = end_of_turn_id(tokenizer) if as_chat else None
        stops = [end_of_turn, tokenizer.eos_token_id, model.generation_config.eos_token_id]
    stops.append(settings.pop("stop_token_ids", None))
    stop_ids = {token for each in stops for token in (each if isinstance(each, list | tuple) else [each])}
    settings |= {"eos_token_id": sorted(stop_ids - {None}), "pad_token_id": tokenizer.pad_token_id}
    if model.config.is_encoder_decoder:
        settings["decoder_start_token_id"], *forced = decoder_start(model)
        if forced:  # `generate` counts it among the new tokens
            settings["forced_bos_token_id"] = forced[0]
            settings |= {name: settings[name] + 1 for name in ("max_new_tokens", "min_new_tokens") if name in settings}
    return settings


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
