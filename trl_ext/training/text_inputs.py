"""The model, tokenizer and prompt encoder that a text trainer's options ask for."""

from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from trl_ext.data.prompts import PromptEncoder, split_template
from trl_ext.errors import UsageError
from trl_ext.models.loading import Policy, load_config, load_policy, load_tokenizer, max_positions

_OVERFLOW_IN_FP16 = ("t5", "mt5", "umt5", "longt5")


def load_model_and_tokenizer(
    model: str | Policy, tokenizer: Any, quantization_config: Any, args: Any
) -> tuple[Policy, PreTrainedTokenizerBase]:
    init_kwargs = dict(args.model_init_kwargs or {})
    if quantization_config is not None:
        init_kwargs |= {"quantization_config": quantization_config, "device_map": {"": args.device}}
    if isinstance(model, str):
        init_kwargs.setdefault("trust_remote_code", args.trust_remote_code)
        hub_options = {name: init_kwargs.get(name) for name in ("revision", "trust_remote_code")}
        if args.use_cpu and args.bf16 and load_config(model, **hub_options).is_encoder_decoder:
            init_kwargs.setdefault("attn_implementation", "eager")  # it samples almost twice as fast as SDPA there
        name, policy = model, load_policy(model, **init_kwargs)
    elif init_kwargs:
        raise UsageError("model_init_kwargs and quantization_config apply to a model id, and this model is loaded.")
    else:
        name, policy = model.config.name_or_path, model
    uses_fp16 = args.mixed_precision == "fp16" or policy.dtype == torch.float16
    if uses_fp16 and policy.config.model_type in _OVERFLOW_IN_FP16:
        raise UsageError(f"{type(policy).__name__} overflows in fp16. Use bf16, or float32.")
    if tokenizer is None:
        tokenizer = load_tokenizer(name, revision=init_kwargs.get("revision"), trust_remote_code=args.trust_remote_code)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise UsageError(
            f"processing_class is a {type(tokenizer).__name__}, and only text is supported. Pass a tokenizer."
        )
    return policy, tokenizer


def build_prompt_encoder(args: Any, model: Policy, tokenizer: PreTrainedTokenizerBase) -> PromptEncoder:
    """An encoder whose limit also leaves the model room for the longest completion."""
    limit, positions = args.max_prompt_length, max_positions(model.config)
    new_tokens = max(args.max_completion_length, args.eval_max_completion_length or 0)
    if positions:
        if new_tokens >= positions:
            raise UsageError(f"The model has {positions} positions, too few for max_completion_length={new_tokens}.")
        room = positions if model.config.is_encoder_decoder else positions - new_tokens
        limit = min(limit or room, room)
    frame = split_template(args.prompt_template)
    return PromptEncoder(tokenizer, limit, args.truncation, frame, args.system_prompt, args.chat_template_kwargs or {})
