"""The model card's code for a model that writes text: it prompts and decodes as evaluation did, without trl_ext."""

from collections.abc import Mapping
from typing import Any

from peft import PeftModel
from transformers import PreTrainedTokenizerBase

from trl_ext.data.chats import end_of_turn_id
from trl_ext.data.templates import names_in, split_template
from trl_ext.generation.inputs import prompt_limit
from trl_ext.generation.texts import text_decoder
from trl_ext.models.loading import Policy
from trl_ext.models.positions import decoder_start
from trl_ext.options.text import evaluation_limits
from trl_ext.publishing.cleaning import hub_id

# `PromptEncoder`'s ways to keep `keep` tokens. A character of several tokens may leave a cut no shorter, hence `min`.
_CUTS = {
    "right": "document = document[: starts[keep]].rstrip()",
    "left": "document = min(document[starts[-keep] :].lstrip(), document[1:], key=len)",
    "middle": (
        "head, tail = document[: starts[(keep + 1) // 2]], document[starts[-(keep // 2)] :]\n"
        "    document = min(head.rstrip() + ' ' + tail.lstrip(), document[:-1], key=len)"
    ),
}


def usage_example(
    name: str, model: Policy, tokenizer: PreTrainedTokenizerBase, usage: Mapping[str, Any]
) -> tuple[str, list[str]]:
    """The code, and notes on where it can differ from evaluation."""
    as_chat = bool(tokenizer.chat_template) and usage.get("use_chat_template") is not False
    settings = _generation_settings(model, tokenizer, usage, as_chat)
    arguments = "".join(f"    {key}={value!r},\n" for key, value in settings.items())
    configuring = (
        "# As in evaluation. Replaced whole, since `generate` fills any gap from the base model's settings.\n"
        f"model.generation_config = GenerationConfig(\n{arguments})"
    )
    prompting, notes = _prompting(model, tokenizer, usage, as_chat)
    start = len(decoder_start(model)) if model.config.is_encoder_decoder else "inputs['input_ids'].shape[1]"
    decode = text_decoder(tokenizer, settings["eos_token_id"])
    special = (token for token, added in tokenizer.added_tokens_decoder.items() if added.special)
    hidden = sorted(token for token in special if not decode([token]))
    answer = ".rpartition('</think>')[2]" * ("</think>" in tokenizer.get_added_vocab())
    code = (
        f"{_loading(name, model, usage)}\n{configuring}\n\n{prompting}\n"
        f"output = model.generate(**inputs{', tokenizer=tokenizer' * ('stop_strings' in settings)})\n"
        f"ids = [token for token in output[0, {start} :].tolist() if token not in {hidden}]\n"
        f"print(tokenizer.decode(ids){answer}.strip())"
    )
    if settings["do_sample"]:
        notes.append("Evaluation sampled its outputs, as this code does, so each call gives another.")
    if usage.get("dtype") in ("bfloat16", "float16"):
        notes.append("Evaluation ran in half precision and this code runs in float32, so an output may differ.")
    return code, notes


def _loading(name: str, model: Policy, usage: Mapping[str, Any]) -> str:
    auto_class = "AutoModelForSeq2SeqLM" if model.config.is_encoder_decoder else "AutoModelForCausalLM"
    opening = (
        f"from transformers import {auto_class}, AutoTokenizer, GenerationConfig\n\n"
        f"tokenizer = AutoTokenizer.from_pretrained({name!r})\n"
    )
    if not isinstance(model, PeftModel):
        return f"{opening}model = {auto_class}.from_pretrained({name!r}, dtype='float32')"
    base = hub_id(model.active_peft_config.base_model_name_or_path) or "path/to/base_model"
    revision = f", revision={usage['model_revision']!r}" if usage.get("model_revision") not in (None, "main") else ""
    subfolder = f", subfolder={model.active_adapter!r}" * (model.active_adapter != "default")
    return (
        f"from peft import PeftModel\n{opening}"
        f"base = {auto_class}.from_pretrained({base!r}{revision}, dtype='float32')\n"
        f"model = PeftModel.from_pretrained(base, {name!r}{subfolder})"
    )


def _prompting(
    model: Policy, tokenizer: PreTrainedTokenizerBase, usage: Mapping[str, Any], as_chat: bool
) -> tuple[str, list[str]]:
    """Code that ends with the prompt's tokens in `inputs`, and its notes."""
    texts, notes = list(split_template(usage.get("prompt_template"))), []
    columns = dict.fromkeys(f"{{{name}}}" for text in texts for name in names_in(text) if name.isidentifier())
    if columns:
        notes.append(f"Where {', '.join(columns)} in the prompt names a column, put in your row's value.")
    encoding = f"inputs = {_encoding(tokenizer, texts, usage, as_chat)}"
    code = f"document = 'Your text.'\n{encoding}"
    new_tokens = max(usage["max_completion_length"], usage.get("eval_max_completion_length") or 0)
    limit, cut = prompt_limit(model, usage.get("max_prompt_length"), new_tokens), _CUTS.get(usage.get("truncation", ""))
    if limit and cut and tokenizer.is_fast and not columns:  # else evaluation may have cut a column, or by words
        code += (
            f"\nwhile (excess := inputs['input_ids'].shape[1] - {limit}) > 0:  # cut the document, not its template\n"
            "    tokens = tokenizer(document, add_special_tokens=False, return_offsets_mapping=True)\n"
            "    starts = [start for start, _ in tokens['offset_mapping']]\n"
            "    keep = len(starts) - excess if excess < len(starts) else len(starts) // 2\n"
            f"    {cut}\n    {encoding}"
        )
    elif limit:
        notes.append(f"Prompts were held to {limit} tokens, and this code cuts none.")
    return code, notes


def _encoding(tokenizer: PreTrainedTokenizerBase, texts: list[str], usage: Mapping[str, Any], as_chat: bool) -> str:
    """Code for the prompt's tokens. `texts` stand around the document."""
    system = usage.get("system_prompt")
    if system and not as_chat:
        texts = [f"{system}\n\n{texts[0]}", *texts[1:]]
    terms = [term for text in texts for term in ("document", text and repr(text))]
    prompt = " + ".join(filter(None, terms[1:]))
    if not as_chat:
        has_own_start = tokenizer.encode(texts[0])[:2] == [tokenizer.bos_token_id] * 2
        special = ", add_special_tokens=False" * has_own_start
        return f"tokenizer({prompt}{special}, return_tensors='pt', return_token_type_ids=False)"
    first = f"{{'role': 'system', 'content': {system!r}}}, " if system else ""
    settings = {"add_generation_prompt": True, "return_tensors": "pt"} | (usage.get("chat_template_kwargs") or {})
    return f"tokenizer.apply_chat_template([{first}{{'role': 'user', 'content': {prompt}}}], **{settings!r})"


def _generation_settings(
    model: Policy, tokenizer: PreTrainedTokenizerBase, usage: Mapping[str, Any], as_chat: bool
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
