"""Holding a model that no test has seen to its own plain forward pass: one row at a time, unpadded and uncached."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from trl_ext.errors import UsageError
from trl_ext.generation.decoding import Decoding
from trl_ext.generation.sampling import left_pad, sample, token_logps
from trl_ext.models.fast.caches import TurnCache
from trl_ext.models.fast.shortcuts import Shortcut, switched_off
from trl_ext.models.loading import Policy
from trl_ext.models.positions import decoder_start, rope_threshold
from trl_ext.models.scoring import accepts, score, without_adapter_wrapper

logger = logging.getLogger(__name__)

_TOKENS = 3
_LEAST_PROMPT = 8  # below this, packing gains nothing and would go unchecked
_TOP_K = 50
# Mean gaps in log-probability that rounding alone can make. GPU kernels for float32 may multiply in TF32.
_ROUNDING_ON_CPU, _ROUNDING_ON_DEVICE, _ROUNDING_IN_HALF = 1e-3, 0.05, 0.25


@torch.no_grad()
def check_shortcuts(
    model: Policy,
    prompt_ids: Sequence[Sequence[int]],
    pad_id: int,
    device: torch.device,
    on_any_rank: Callable[[Tensor], bool] | None = None,
    has_turns: bool = False,
) -> None:
    """Switch off each shortcut under which sampling or scoring is wrong, and say so. Stop if none is to blame.

    Pass `on_any_rank` when each forward pass is a collective: then all ranks come to the same verdicts.
    """
    prompts, off = _ragged_prompts(model, prompt_ids), switched_off(model)

    def find_fault() -> str | None:
        try:
            fault = _compare(model, prompts, pad_id, device, on_any_rank, has_turns)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model can fail on a shortcut in any way
            fault = f"{type(error).__name__}: {error}"
        if on_any_rank and on_any_rank(torch.tensor(fault is not None, device=device)):
            return fault or "another rank found a mismatch"
        return fault

    if find_fault() is None:
        return
    name, in_use = type(without_adapter_wrapper(model)).__name__, [each for each in Shortcut if each not in off]
    with _without_shortcuts(model):
        fault = find_fault()
    if fault:
        raise UsageError(
            f"{name} cannot be used: read in a batch or token by token, it does not give what its own forward pass "
            f"gives ({fault}). If it runs in half precision, try float32; or pass a model that docs/models.md lists."
        )
    off.update(in_use)
    for shortcut in in_use:
        off.remove(shortcut)
        fault = find_fault()
        if fault:
            off.add(shortcut)
            logger.warning("%s goes wrong when %s (%s). That shortcut is off, which is slower.", name, shortcut, fault)


def _ragged_prompts(model: Policy, prompt_ids: Sequence[Sequence[int]]) -> list[list[int]]:
    """A group of the longest prompt, less room for a completion, and a much shorter row that is padded beside it."""
    longest = max((list(prompt) for prompt in prompt_ids), key=len)
    long = (longest * _LEAST_PROMPT)[: max(len(longest) - _TOKENS, _LEAST_PROMPT)]
    threshold = rope_threshold(model.config)
    if threshold and threshold - _TOKENS < len(long) <= threshold:
        long = long[: threshold - _TOKENS]  # across it, one pass and sampling rightly differ
    return [long, long, long, long[: _LEAST_PROMPT // 2]]


def _compare(
    model: Policy,
    prompts: list[list[int]],
    pad_id: int,
    device: torch.device,
    on_any_rank: Callable[[Tensor], bool] | None,
    has_turns: bool,
) -> str | None:
    decoding = Decoding(max_new_tokens=_TOKENS, stop_ids=[], pad_id=pad_id, top_k=_TOP_K)
    uniforms = torch.rand(len(prompts), _TOKENS, generator=torch.Generator().manual_seed(0)).to(device)
    shared: dict[str, Any] = {"on_any_rank": on_any_rank, "turn_cache": TurnCache() if has_turns else None}
    if has_turns:  # an earlier turn, since which the rows have grown by different amounts
        earlier = [prompt[: -_TOKENS if len(prompt) < _LEAST_PROMPT else -2] for prompt in prompts]
        sample(model, earlier, decoding, uniforms, **shared)
    samples = sample(model, prompts, decoding, uniforms, with_logps=True, with_candidates=True, **shared)
    assert samples.candidates is not None
    ids = torch.tensor(samples.completion_ids, device=device)
    batch = dict(zip(("prompt_ids", "prompt_mask"), left_pad(prompts, pad_id, device), strict=True))
    batch |= {"completion_ids": ids, "completion_mask": torch.ones_like(ids), "sampling_mask": samples.candidates}
    results = {"sampling": samples.scores["logps"], "scoring": score(model, model, batch, 1.0).logps}
    faults = []
    for row in (-2, -1):  # the last of the group, and the padded one
        with _without_shortcuts(model):
            logits = _plain_logits(model, ids.new_tensor(prompts[row]), ids[row])
        expected = token_logps(logits.float(), ids[row], 1.0, samples.candidates[row])
        for path, logps in results.items():
            gap = (logps[row] - expected).abs().mean().item()
            if not gap <= _rounding(model, logits):
                faults.append(f"log-probabilities from {path} are off by {gap:.2g}")
    return faults[0] if faults else None


def _plain_logits(model: Policy, prompt: Tensor, completion: Tensor) -> Tensor:
    if model.config.is_encoder_decoder:
        read = torch.cat([prompt.new_tensor(decoder_start(model)), completion[:-1]])
        inputs = {
            "input_ids": prompt[None],
            "attention_mask": torch.ones_like(prompt[None]),
            "decoder_input_ids": read[None],
        }
        inputs["decoder_attention_mask"] = torch.ones_like(read[None])
    else:
        inputs = {"input_ids": torch.cat([prompt, completion[:-1]])[None]}
    last_only = {"logits_to_keep": len(completion)} if accepts(model, "logits_to_keep") else {}
    return model(**inputs, **last_only, use_cache=False).logits[0, -len(completion) :]


def _rounding(model: Policy, logits: Tensor) -> float:
    kind = logits.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else model.dtype
    if dtype.itemsize > 2 and not getattr(model, "is_quantized", False):
        least = _ROUNDING_ON_CPU if kind == "cpu" else _ROUNDING_ON_DEVICE
    else:
        least = _ROUNDING_IN_HALF
    # GPT-2's logits lie near -100, where bfloat16 moves in steps of 0.5.
    return least + 2 * torch.finfo(dtype).eps * logits.amax(1).abs().max().item()


@contextmanager
def _without_shortcuts(model: Policy) -> Iterator[None]:
    off = switched_off(model)
    in_use = set(Shortcut) - off
    off |= in_use
    try:
        yield
    finally:
        off -= in_use
