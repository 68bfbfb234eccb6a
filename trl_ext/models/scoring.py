"""Log-probabilities, entropies and values of completions, for causal and encoder-decoder models alike."""

import inspect
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from trl_ext.functional.logits import candidate_columns, logps_and_entropies
from trl_ext.functional.masked import spread
from trl_ext.models.loading import Policy
from trl_ext.models.packing import plan_packing
from trl_ext.models.vocabulary import can_narrow, narrowed

Batch = Mapping[str, Tensor]
"""`prompt_ids` and `prompt_mask` padded on the left, `completion_ids` and `completion_mask` on the right, and
optionally a frozen encoder's output as `encoder_states`, as `policy_mask` the tokens that no environment wrote, and
as `sampling_mask` the `(batch, tokens, k)` tokens that each one was drawn among, padded with -1."""


@dataclass(frozen=True)
class Scores:
    """All `(batch, tokens)` and 0 on padding, but for the scalar load-balancing loss of a mixture of experts."""

    logps: Tensor
    entropies: Tensor
    values: Tensor | None = None
    aux_loss: Tensor | None = None


def written_tokens(batch: Batch) -> Tensor:
    """The `(batch, tokens)` mask of the tokens that are scored."""
    return batch.get("policy_mask", batch["completion_mask"]).bool()


def without_adapter_wrapper(model: Policy) -> PreTrainedModel:
    return model.get_base_model() if isinstance(model, PeftModel) else model


def accepts(model: Policy, argument: str) -> bool:
    return argument in inspect.signature(type(without_adapter_wrapper(model)).forward).parameters


def decoder_start_id(model: Policy) -> int:
    candidates = (getattr(model, "generation_config", None), model.config)
    starts = [getattr(config, "decoder_start_token_id", None) for config in candidates]
    return next((start for start in starts if start is not None), model.config.pad_token_id)


def position_ids(mask: Tensor) -> Tensor:
    """Positions that do not count left padding."""
    return (mask.cumsum(1) - 1).clamp(min=0)


def encoder_inputs(prompt_ids: Tensor, prompt_mask: Tensor) -> dict[str, Tensor]:
    """Prompts with their padding moved to the right, where it shifts no absolute position."""
    order = prompt_mask.argsort(dim=1, descending=True, stable=True)
    return {"input_ids": prompt_ids.gather(1, order), "attention_mask": prompt_mask.gather(1, order)}


def teacher_forced_inputs(
    model: Policy, batch: Batch, use_encoder_states: bool = True
) -> tuple[dict[str, Any], Tensor]:
    """Arguments for `model`, and the mask of its last output positions that predict the written tokens, in order."""
    prompt_ids, prompt_mask, completion_ids = batch["prompt_ids"], batch["prompt_mask"], batch["completion_ids"]
    is_encoder_decoder = model.config.is_encoder_decoder
    start = prompt_ids[:, -1:]
    if is_encoder_decoder:
        start = torch.full_like(start, decoder_start_id(model))
    read_ids, predicts = torch.cat([start, completion_ids[:, :-1]], dim=1), written_tokens(batch)
    packing = plan_packing(model.config, prompt_ids, prompt_mask, batch["completion_mask"])
    rows = packing.first_rows if packing else slice(None)
    if packing:
        read_ids, predicts = packing.lay(read_ids), packing.lay(predicts)

    inputs: dict[str, Any]
    if is_encoder_decoder:
        inputs = encoder_inputs(prompt_ids[rows], prompt_mask[rows]) | {"decoder_input_ids": read_ids}
        if use_encoder_states and "encoder_states" in batch:
            del inputs["input_ids"]
            inputs["encoder_outputs"] = BaseModelOutput(last_hidden_state=batch["encoder_states"][rows])
        if packing:
            inputs["decoder_attention_mask"] = packing.attention_mask(prompt_mask[rows, :0])
    else:
        mask = torch.cat([prompt_mask, batch["completion_mask"][:, :-1]], dim=1)
        positions, shared = position_ids(mask), prompt_ids.shape[1] - 1
        if packing:
            mask = packing.attention_mask(prompt_mask[rows, :shared])
            positions = torch.cat([positions[rows, :shared], packing.lay(positions[:, shared:])], dim=1)
        inputs = {"input_ids": torch.cat([prompt_ids[rows, :shared], read_ids], dim=1), "attention_mask": mask}
        if accepts(model, "position_ids"):
            inputs["position_ids"] = positions
    return inputs | {"use_cache": False}, predicts


def completion_logits(runner: nn.Module, model: Policy, batch: Batch) -> Tensor:
    """`(valid tokens, vocabulary)` logits, in row order."""
    inputs, predicts = teacher_forced_inputs(model, batch)
    with _project_only(model, predicts, []):
        return runner(**inputs).logits[0]


def score(
    runner: nn.Module,
    model: Policy,
    batch: Batch,
    temperature: float,
    *,
    allowed: Tensor | None = None,
    critic: nn.Module | None = None,
    with_aux_loss: bool = False,
) -> Scores:
    """Score a batch in one call of `runner`, which is `model` or the DDP or DeepSpeed wrapper around it.

    `allowed`, `(valid tokens, vocabulary)`, limits each position's distribution to the tokens that it marks.
    A batch's `sampling_mask` does so in its place.
    """
    valid = written_tokens(batch)
    targets, columns = batch["completion_ids"][valid], None
    if "sampling_mask" in batch:
        columns, allowed = candidate_columns(targets, batch["sampling_mask"][valid])
        targets = torch.zeros_like(targets)
    narrowing = narrowed(model, columns) if columns is not None and can_narrow(model) else None
    hidden_states: list[Tensor] = []

    def finish(module: nn.Module, args: Any, output: Any) -> dict[str, Tensor]:
        logits = output.logits[0] if columns is None or narrowing else output.logits[0].gather(1, columns)
        logps, entropies = logps_and_entropies(logits, targets, temperature, allowed)
        scores = {"logps": spread(logps, valid), "entropies": spread(entropies, valid)}
        if critic is not None:
            scores["values"] = spread(critic(hidden_states[0], batch), valid)
        if with_aux_loss:
            scores["aux_loss"] = output.aux_loss
        return scores

    inputs, predicts = teacher_forced_inputs(model, batch)
    inputs |= {"output_router_logits": True} if with_aux_loss else {}
    # As a hook, the critic runs inside the wrapper's forward pass: DDP, ZeRO-3 and FSDP track only what runs there.
    with (
        narrowing or nullcontext(),
        _project_only(model, predicts, hidden_states),
        model.register_forward_hook(finish, prepend=True),
    ):
        return Scores(**runner(**inputs))


def _project_only(model: Policy, valid: Tensor, hidden_states: list[Tensor]) -> RemovableHandle:
    """Send only the valid completion positions through the vocabulary, and keep their hidden states.

    Narrowing the head's input leaves whatever the model does to its logits (a scale, a cap, a bias) in force.
    """

    def narrow(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
        hidden_states.append(args[0][:, -valid.shape[1] :][valid])
        return (hidden_states[0][None],)

    return model.get_output_embeddings().register_forward_pre_hook(narrow)
