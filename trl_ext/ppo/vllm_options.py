"""`generation_kwargs` under vLLM: what is refused, and how the rest is put to it. Checked against vLLM 0.35."""

from collections.abc import Callable
from dataclasses import is_dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, cast

from trl_ext.data.prompts import PromptEncoder
from trl_ext.errors import UsageError, about_option
from trl_ext.generation.decoding import STOPS, Decoding, check_constraints

if TYPE_CHECKING:
    from trl_ext.ppo.config import PPOConfig

_OUR_NAMES = {"stop": "stop_strings", "min_tokens": "min_new_tokens"}
_TRANSLATED = (*STOPS, "min_new_tokens", "suppress_tokens", "bad_words_ids")
_PENALTIES = ("presence_penalty", "frequency_penalty")
_PASSED_ON = (*_PENALTIES, "logit_bias", "allowed_token_ids", "bad_words", "structured_outputs")
# So that vLLM finds stop strings in the text that rewards see.
_TEXT = {"skip_special_tokens": False, "spaces_between_special_tokens": False, "include_stop_str_in_output": True}
_REFUSED = {
    **dict.fromkeys(("no_repeat_ngram_size", "begin_suppress_tokens"), "vLLM has no such limit. Leave it out"),
    **dict.fromkeys(
        ("temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
        "the trainer has to know how tokens were drawn. Set the option of that name",
    ),
    **dict.fromkeys(("max_tokens", "max_new_tokens"), "the length is an option of its own. Set max_completion_length"),
    **dict.fromkeys(_TEXT, "rewards see stop strings and special tags as they were written. Leave it out"),
    "n": "each row gets one completion. Set num_generations",
    "seed": "every completion of a prompt would be the same. Set the option of that name",
    "ignore_eos": "a completion ends at its first stop token. Set min_new_tokens or eos_token_id",
}
_RULED_OUT = -100.0  # the lowest bias that vLLM takes
_MOST_TOKENS = 1024  # in logit_bias, and in allowed_token_ids
_MOST_STOP_STRINGS = 4
_LEAST_CONTEXT = 4096  # room for other prompts than the data's, in `generate`


@about_option("generation_kwargs")
def check_for_vllm(config: "PPOConfig") -> None:
    """It also respells `generation_kwargs` in our names, in which evaluation and `trl-ext predict` read the stops."""
    if isinstance(config.generation_kwargs, dict):
        config.generation_kwargs = _respelled(config.generation_kwargs)
    else:
        check_constraints(config.generation_kwargs, "generation_kwargs")
    given = config.generation_kwargs or {}
    for name in sorted(given.keys() - {*_TRANSLATED, *_PASSED_ON}):
        known = f"it is none of {', '.join((*_TRANSLATED, *_PASSED_ON))}. Leave it out"
        raise UsageError(f"generation_kwargs holds {name}, which use_vllm refuses: {_REFUSED.get(name, known)}.")
    check_constraints({name: given[name] for name in _TRANSLATED if name in given}, "generation_kwargs")
    _check_forms(given)
    if any(len(word) > 1 for word in given.get("bad_words_ids") or ()):
        raise UsageError("vLLM takes bad_words_ids of one token alone. Give longer ones as text, in bad_words.")
    if max(len(_biases(given)), len(given.get("allowed_token_ids") or ())) > _MOST_TOKENS:
        raise UsageError(
            f"vLLM takes {_MOST_TOKENS} tokens in allowed_token_ids, and as many in logit_bias, suppress_tokens and "
            "bad_words_ids together. Give fewer."
        )
    grammars = [each for each in (given.get("structured_outputs"), config.vllm_structured_outputs_regex) if each]
    if len(grammars) > 1:
        raise UsageError(
            "vLLM follows structured_outputs or vllm_structured_outputs_regex. Keep one of them.",
            option="vllm_structured_outputs_regex",
        )
    if grammars and given.get("eos_token_id") is not None:
        raise UsageError(
            "A structured output may end on the model's own stop tokens, which eos_token_id takes away. "
            "Use stop_token_ids."
        )
    if not 0.01 <= config.temperature <= 2:
        raise UsageError(
            f"temperature={config.temperature} is out of vLLM's range. Set it between 0.01 and 2.", option="temperature"
        )
    if given.get("allowed_token_ids") and config.vllm_importance_sampling_correction and not config.top_k:
        raise UsageError(
            "With allowed_token_ids, vLLM's probabilities are far above the policy's, and the correction for that "
            "would stop learning. Set top_k, or set vllm_importance_sampling_correction to false.",
            option="top_k",
        )


def _respelled(given: dict[str, Any]) -> dict[str, Any]:
    for theirs, ours in _OUR_NAMES.items():
        if theirs in given and ours in given:
            raise UsageError(f"generation_kwargs holds {theirs} and {ours}, which mean the same. Keep one of them.")
    return {
        _OUR_NAMES.get(name, name): value
        for name, value in given.items()
        if not (name in _TEXT and value == _TEXT[name])
    }


def _check_forms(given: dict[str, Any]) -> None:
    for name in _PASSED_ON:
        value = given.get(name)
        is_list = isinstance(value, list | tuple) and bool(value)
        if value is None:
            continue
        if name in _PENALTIES:
            is_right, form = _is_within(value, 2), "a number from -2 to 2"
        elif name == "logit_bias":
            is_right = isinstance(value, dict) and all(
                str(token).isdecimal() and _is_within(bias, 100) for token, bias in value.items()
            )
            form = 'token ids with numbers from -100 to 100, as in {"5": -10}'
        elif name == "allowed_token_ids":
            is_right, form = is_list and all(type(each) is int and each >= 0 for each in value), "ids, as in [5, 8]"
        elif name == "bad_words":
            is_right, form = is_list and all(isinstance(each, str) and each for each in value), 'texts, as in ["um"]'
        else:
            is_right, form = isinstance(value, dict) or is_dataclass(value), 'a mapping, as in {"regex": "yes|no"}'
        if not is_right:
            raise UsageError(f"generation_kwargs has {name}={value!r:.60}. Give {form}.")


def _is_within(value: Any, limit: float) -> bool:
    return isinstance(value, Real) and abs(float(value)) <= limit


def _biases(given: dict[str, Any]) -> dict[int, float]:
    ruled_out = [*(given.get("suppress_tokens") or ()), *(word[0] for word in given.get("bad_words_ids") or ())]
    biases = {int(token): float(bias) for token, bias in (given.get("logit_bias") or {}).items()}
    return biases | dict.fromkeys(map(int, ruled_out), _RULED_OUT)


def within_vllms_context(encoder: PromptEncoder, config: "PPOConfig") -> PromptEncoder:
    """With a limit on prompts that leaves a colocated engine room for a whole completion."""
    if not (config.use_vllm and config.vllm_mode == "colocate" and config.vllm_max_model_length):
        return encoder
    room = config.vllm_max_model_length - config.max_completion_length
    if room < (config.max_prompt_length or 1):
        raise UsageError(
            f"vllm_max_model_length={config.vllm_max_model_length} has no room for max_completion_length="
            f"{config.max_completion_length} after a prompt of {config.max_prompt_length or 1}. Raise it.",
            option="vllm_max_model_length",
        )
    return replace(encoder, max_length=min(room, encoder.max_length or room))


def engines_length(config: "PPOConfig", positions: int | None, longest_prompt: Callable[[], int | None]) -> int | None:
    """Untold, a colocated vLLM starts only if its cache holds the model's whole context."""
    if config.vllm_max_model_length or not (config.use_vllm and config.vllm_mode == "colocate"):
        return cast("int | None", config.vllm_max_model_length)
    if not (prompt := longest_prompt()):
        return None
    length = max(prompt + config.max_completion_length, 0 if config.max_prompt_length else _LEAST_CONTEXT)
    return int(min(length, positions or length))


def sampling_params(decoding: Decoding) -> dict[str, Any]:
    """What joins TRL's own arguments, in names that `SamplingParams` and the server's completions both have."""
    given = decoding.constraints
    params: dict[str, Any] = dict.fromkeys(_PENALTIES, 0.0)  # or a server takes them from the generation config
    params |= {name: given[name] for name in _PASSED_ON if given.get(name)}
    params |= {"stop_token_ids": list(map(int, decoding.stop_ids)), "ignore_eos": True}  # these, and no others
    params["min_tokens"] = min(int(given.get("min_new_tokens") or 0), decoding.max_new_tokens)
    if biases := _biases(given):
        params["logit_bias"] = biases
    if decoding.stop_strings:  # we cut at the rest afterwards
        params |= _TEXT | {"stop": decoding.stop_strings[:_MOST_STOP_STRINGS]}
    return params
