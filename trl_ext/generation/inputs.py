"""The model, tokenizer and prompt encoder that a text trainer's options ask for."""

from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from trl_ext.data.prompts import PromptEncoder
from trl_ext.data.templates import split_template
from trl_ext.errors import UsageError
from trl_ext.models.families import adapt, check_family
from trl_ext.models.fast.encoders import attention_for_cpu_bf16
from trl_ext.models.loading import Policy, load_config, load_policy, load_tokenizer
from trl_ext.models.positions import decoder_start, max_tokens

_OVERFLOW_IN_FP16 = ("t5", "mt5", "umt5", "longt5")


def load_model_and_tokenizer(
    model: str | Policy, tokenizer: Any, quantization_config: Any, args: Any, keeps_bf16: bool = False
) -> tuple[Policy, PreTrainedTokenizerBase]:
    """With `keeps_bf16`, weights that are stored in bfloat16 stay so, unless the options give a `dtype`."""
    init_kwargs = dict(args.model_init_kwargs or {})
    if quantization_config is not None:
        init_kwargs |= {"quantization_config": quantization_config, "device_map": {"": args.device}}
    if isinstance(model, str):
        init_kwargs.setdefault("trust_remote_code", args.trust_remote_code)
        hub_options = {name: init_kwargs.get(name) for name in ("revision", "trust_remote_code")}
        config = load_config(model, **hub_options)
        check_family(config)
        if keeps_bf16 and config.dtype == torch.bfloat16:
            init_kwargs.setdefault("dtype", "bfloat16")
        if args.use_cpu and args.bf16 and config.is_encoder_decoder:
            init_kwargs.setdefault("attn_implementation", attention_for_cpu_bf16(config))
        name, policy = model, load_policy(model, **init_kwargs)
    elif init_kwargs:
        raise UsageError("model_init_kwargs and quantization_config apply to a model id, and this model is loaded.")
    else:
        check_family(model.config)
        name, policy = model.config.name_or_path, model
    if policy.get_output_embeddings() is None:
        raise UsageError(f"{type(policy).__name__} writes no text. Pass a causal or encoder-decoder language model.")
    adapt(policy)
    uses_fp16 = args.mixed_precision == "fp16" or policy.dtype == torch.float16
    if uses_fp16 and policy.config.model_type in _OVERFLOW_IN_FP16:
        raise UsageError(f"{type(policy).__name__} overflows in fp16. Use bf16, or float32.", option="fp16")
    if tokenizer is None:
        tokenizer = load_tokenizer(name, revision=init_kwargs.get("revision"), trust_remote_code=args.trust_remote_code)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise UsageError(
            f"processing_class is a {type(tokenizer).__name__}, and only text is supported. Pass a tokenizer."
        )
    return policy, tokenizer


def prompt_limit(model: Policy, max_prompt_length: int | None, new_tokens: int) -> int | None:
    """The most tokens of a prompt that also leave the model room for the longest completion."""
    positions = max_tokens(model, "decoder")
    room = max_tokens(model) if model.config.is_encoder_decoder else positions and positions - new_tokens
    return min(filter(None, (max_prompt_length, room)), default=None)


def build_prompt_encoder(args: Any, model: Policy, tokenizer: PreTrainedTokenizerBase) -> PromptEncoder:
    if args.max_completion_length is None:  # and there were no references to fit it to
        raise UsageError(
            "max_completion_length=None would let an output run on for ever. Set it to 1 or more.",
            option="max_completion_length",
        )
    new_tokens = max(args.max_completion_length, args.eval_max_completion_length or 0)
    is_encoder_decoder, positions = model.config.is_encoder_decoder, max_tokens(model, "decoder")
    start_length = len(decoder_start(model)) if is_encoder_decoder else 1
    if positions and start_length + new_tokens > positions:
        raise UsageError(
            f"The model has {positions} positions, too few for max_completion_length={new_tokens}. "
            f"Lower it, and eval_max_completion_length, to {positions - start_length} or less.",
            option="max_completion_length",
        )
    limit, frame = prompt_limit(model, args.max_prompt_length, new_tokens), split_template(args.prompt_template)
    return PromptEncoder(tokenizer, limit, args.truncation, frame, args.system_prompt, args.chat_template_kwargs or {})
