"""The jobs of benchmarks/gpu.py that train nothing: the shortcuts' accuracy in bf16, and the backends of SDPA."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from shapes import PAD, Lengths, random_prompts
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from work import DEVICE, ROLLOUT

from trl_ext.generation.decoding import Decoding
from trl_ext.generation.sampling import left_pad, sample
from trl_ext.models.families import adapt
from trl_ext.models.fast.shortcuts import Shortcut, switched_off
from trl_ext.models.scoring import score

_PROMPTS, _GROUP, _TOKENS, _TOP_K = 2, 3, 20, 50
_TIMES_THE_PLAIN_ERROR = 3
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_ATTENTION_LENGTHS = 16


def now() -> float:
    """The time, once the device has done all that it was given."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def check_shortcuts(model: Any, lengths: Lengths) -> dict[str, Any]:
    """In bf16 neither path is exact. So both are held to the plain one in float32, and ours must be about as near."""
    adapt(model)
    prompts = [
        each for each in random_prompts(_PROMPTS, lengths.prompt, model.config.vocab_size) for _ in range(_GROUP)
    ]
    errors = _errors(model, prompts, 0)
    errors |= {f"top_k_{name}": each for name, each in _errors(model, prompts, _TOP_K).items()}
    wrong = [name for name, each in errors.items() if not each["shortcuts"] <= _TIMES_THE_PLAIN_ERROR * each["plain"]]
    return {"errors": errors} | ({"error": f"the shortcuts are off in {', '.join(wrong)}"} if wrong else {})


def _errors(model: Any, prompts: list[list[int]], top_k: int) -> dict[str, dict[str, float]]:
    """The mean gap in log-probability, and the gradient's error over its norm."""
    decoding = Decoding(max_new_tokens=_TOKENS, pad_id=PAD, top_k=top_k)
    uniforms = torch.rand(len(prompts), _TOKENS, device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        samples = sample(model, prompts, decoding, uniforms, with_logps=True, with_candidates=bool(top_k))
    ids = torch.tensor(samples.completion_ids, device=DEVICE)
    prompt_ids, prompt_mask = left_pad(prompts, PAD, torch.device(DEVICE))
    batch = {"prompt_ids": prompt_ids, "prompt_mask": prompt_mask, "completion_ids": ids}
    batch["completion_mask"] = torch.ones_like(ids)
    if samples.candidates is not None:
        batch["sampling_mask"] = samples.candidates

    def run(is_plain: bool, in_bf16: bool) -> tuple[Tensor, tuple[Tensor, ...]]:
        switched_off(model).update(Shortcut if is_plain else ())
        with torch.autocast(DEVICE, torch.bfloat16, enabled=in_bf16):
            if is_plain:
                logps = torch.stack(list(_plain_logps(model, prompts, ids, samples.candidates)))
            else:
                logps = score(model, model, batch, 1.0).logps
        gradient = torch.autograd.grad(logps.sum(), list(model.parameters()))
        switched_off(model).clear()
        return logps.detach(), gradient

    exact, exact_gradient = run(is_plain=True, in_bf16=False)
    errors: dict[str, dict[str, float]] = {"scoring": {}, "gradient": {}}
    for path in ("plain", "shortcuts"):
        logps, gradient = run(is_plain=path == "plain", in_bf16=True)
        errors["scoring"][path] = (logps - exact).abs().mean().item()
        gaps = (ours - theirs for ours, theirs in zip(gradient, exact_gradient, strict=True))
        errors["gradient"][path] = _norm(gaps) / _norm(exact_gradient)
    return errors | {
        "sampling": errors["scoring"] | {"shortcuts": (samples.scores["logps"] - exact).abs().mean().item()}
    }


def _norm(tensors: Iterable[Tensor]) -> float:
    return float(torch.stack([each.norm() for each in tensors]).norm())


def _plain_logps(model: Any, prompts: list[list[int]], ids: Tensor, candidates: Tensor | None) -> Iterator[Tensor]:
    """One row at a time, with no padding and no cache."""
    for row, completion in enumerate(ids):
        prompt = ids.new_tensor(prompts[row])
        if model.config.is_encoder_decoder:
            read = torch.cat([ids.new_tensor([PAD]), completion[:-1]])
            inputs = {"input_ids": prompt[None], "decoder_input_ids": read[None]}
        else:
            inputs = {"input_ids": torch.cat([prompt, completion[:-1]])[None]}
        logits = model(**inputs, use_cache=False).logits[0, -len(completion) :].float()
        among = logits if candidates is None else logits.gather(1, candidates[row])
        yield logits.gather(1, completion[:, None])[:, 0] - among.logsumexp(1)


def time_attention(config: Any, lengths: Lengths) -> dict[str, Any]:
    """A masked call at each of several lengths, twice over: cuDNN makes a plan for each length that is new to it."""
    heads, width = config.num_attention_heads, config.hidden_size // config.num_attention_heads

    def milliseconds(is_update: bool, length: int) -> float:
        rows, queries = (1, length) if is_update else (ROLLOUT, 1)
        query, key, value = (
            torch.randn(rows, heads, size, width, dtype=torch.bfloat16, device=DEVICE, requires_grad=is_update)
            for size in (queries, length, length)
        )
        mask = torch.ones(rows, 1, queries, length, dtype=torch.bool, device=DEVICE).tril(length - queries)
        start = now()
        result = scaled_dot_product_attention(query, key, value, mask)
        if is_update:
            result.sum().backward()
        return 1000 * (now() - start)

    times = {}
    for name, backends in (("without_cudnn", _WITHOUT_CUDNN), ("cudnn", [SDPBackend.CUDNN_ATTENTION, *_WITHOUT_CUDNN])):
        for stage in ("sampling", "update"):
            sizes = range(lengths.prompt + 1, lengths.prompt + 1 + _ATTENTION_LENGTHS)
            with sdpa_kernel(backends, set_priority=True):
                milliseconds(stage == "update", lengths.prompt)  # loads the kernels
                new, known = (sum(milliseconds(stage == "update", size) for size in sizes) for _ in range(2))
                with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                    milliseconds(stage == "update", sizes[0])
            taken = {event.name for event in profile.events() if event.name.startswith("aten::_scaled_dot_product")}
            means = {"new_length": new / len(sizes), "known_length": known / len(sizes)}
            times[f"{stage}_{name}"] = means | {"operators": sorted(taken)}
    return {"milliseconds": times}
