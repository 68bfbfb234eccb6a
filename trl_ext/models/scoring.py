"""Log-probabilities, entropies and values of completions, for causal and encoder-decoder models alike."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from trl_ext.functional.logits import candidate_columns, logps_and_entropies, pack_bits, unpack_bits
from trl_ext.functional.masked import spread
from trl_ext.models.fast.packing import Packing, plan_packing
from trl_ext.models.fast.shortcuts import Shortcut, uses
from trl_ext.models.head import Head, Reduce, selecting_states
from trl_ext.models.loading import Policy
from trl_ext.models.positions import decoder_start, max_positions, position_ids, rope_threshold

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
    states: Tensor | None = None
    """`(valid tokens, width)`, in row order: what the output head read."""


def written_tokens(batch: Batch) -> Tensor:
    """The `(batch, tokens)` mask of the tokens that are scored."""
    return batch.get("policy_mask", batch["completion_mask"]).bool()


def without_adapter_wrapper(model: Policy) -> PreTrainedModel:
    return model.get_base_model() if isinstance(model, PeftModel) else model


def accepts(model: Policy, argument: str) -> bool:
    return argument in inspect.signature(type(without_adapter_wrapper(model)).forward).parameters


def padded_right(mask: Tensor, *tensors: Tensor) -> list[Tensor]:
    """`tensors` with what `mask` hides moved to the right, where no model's positions or state can feel it."""
    order = mask.argsort(dim=1, descending=True, stable=True)
    return [tensor.gather(1, order) for tensor in tensors]


def teacher_forced_inputs(
    model: Policy, batch: Batch, use_encoder_states: bool = True
) -> tuple[dict[str, Any], Tensor]:
    """Arguments for `model`, and the mask of its last output positions that predict the written tokens, in order."""
    packing = plan_packing(model, batch["prompt_ids"], batch["prompt_mask"], batch["completion_mask"])
    if model.config.is_encoder_decoder:
        inputs, predicts = _encoder_decoder_inputs(model, batch, packing, use_encoder_states)
    elif packing:
        inputs, predicts = _packed_inputs(batch, packing)
    else:
        inputs, predicts = _causal_inputs(model, batch)
    return inputs | {"use_cache": False}, predicts


def _causal_inputs(model: Policy, batch: Batch) -> tuple[dict[str, Any], Tensor]:
    ids = torch.cat([batch["prompt_ids"], batch["completion_ids"][:, :-1]], dim=1)
    mask = torch.cat([batch["prompt_mask"], batch["completion_mask"][:, 1:]], dim=1)
    predicts = pad(written_tokens(batch), (batch["prompt_ids"].shape[1] - 1, 0))
    ids, mask, predicts = padded_right(mask, ids, mask, predicts)
    # One row's long prompt and another's long completion can make a batch wider than the model has positions.
    if ids.shape[1] > (max_positions(model.config) or math.inf):
        longest = int(mask.sum(1).max())
        ids, mask, predicts = ids[:, :longest], mask[:, :longest], predicts[:, :longest]
    return {"input_ids": ids, **causal_mask_and_positions(model, mask)}, predicts


def causal_mask_and_positions(model: Policy, mask: Tensor) -> dict[str, Tensor]:
    """A causal model's arguments for rows that are padded on the right."""
    positions = {"position_ids": position_ids(mask)} if rope_threshold(model.config) else {}
    return {"attention_mask": mask if uses(model, Shortcut.PADDING_MASK) else torch.ones_like(mask), **positions}


def _packed_inputs(batch: Batch, packing: Packing) -> tuple[dict[str, Any], Tensor]:
    """All of a prompt but its last token is shared. That one opens each completion, whose first token it predicts."""
    ids = torch.cat([batch["prompt_ids"], batch["completion_ids"][:, :-1]], dim=1)
    positions = position_ids(torch.cat([batch["prompt_mask"], batch["completion_mask"][:, :-1]], dim=1))
    rows, shared = packing.first_rows, batch["prompt_ids"].shape[1] - 1
    inputs = {
        name: torch.cat([per_token[rows, :shared], packing.lay(per_token[:, shared:])], dim=1)
        for name, per_token in {"input_ids": ids, "position_ids": positions}.items()
    }
    inputs["attention_mask"] = packing.attention_mask(batch["prompt_mask"][rows, :shared])
    return inputs, packing.lay(written_tokens(batch))


def _encoder_decoder_inputs(
    model: Policy, batch: Batch, packing: Packing | None, use_encoder_states: bool
) -> tuple[dict[str, Any], Tensor]:
    completion_ids, predicts = batch["completion_ids"], written_tokens(batch)
    start = completion_ids.new_tensor(decoder_start(model)).repeat(len(completion_ids), 1)
    read_ids = torch.cat([start, completion_ids[:, :-1]], dim=1)
    rows = packing.first_rows if packing else slice(None)
    ids, mask = padded_right(batch["prompt_mask"][rows], batch["prompt_ids"][rows], batch["prompt_mask"][rows])
    inputs: dict[str, Any] = {"attention_mask": mask, "decoder_input_ids": read_ids}
    if use_encoder_states and "encoder_states" in batch:
        inputs["encoder_outputs"] = BaseModelOutput(last_hidden_state=batch["encoder_states"][rows])
    else:
        inputs["input_ids"] = ids
    if not packing:  # without a mask, T5Gemma would skip a pad token that it wrote, which it does not in sampling
        return inputs | {"decoder_attention_mask": torch.ones_like(read_ids)}, predicts
    inputs["decoder_input_ids"] = packing.lay(read_ids)
    inputs["decoder_attention_mask"] = packing.attention_mask(mask[:, :0])
    return inputs, packing.lay(predicts)


def logits_and_states(runner: nn.Module, model: Policy, batch: Batch) -> tuple[Tensor, Tensor]:
    """`(valid tokens, vocabulary)` logits, in row order, and the `(valid tokens, width)` states that they come from."""
    inputs, predicts = teacher_forced_inputs(model, batch)
    states: list[Tensor] = []
    with selecting_states(model, predicts, states):
        return runner(**inputs).logits[0], states[0]


def _has_experts(model: Policy) -> bool:
    """A dense model of a family with experts, such as Granite 4, fails when it is asked for its routers' logits."""
    config = model.config.get_text_config()
    return all(getattr(config, name, None) != 0 for name in ("num_local_experts", "num_experts"))


def score(
    runner: nn.Module,
    model: Policy,
    batch: Batch,
    temperature: float,
    *,
    allowed: Tensor | None = None,
    critic: nn.Module | None = None,
    with_aux_loss: bool = False,
    with_states: bool = False,
) -> Scores:
    """Score a batch in one call of `runner`, which is `model` or the DDP or DeepSpeed wrapper around it.

    `allowed`, a `(valid tokens, vocabulary)` mask after `pack_bits`, limits each distribution to the marked tokens.
    A batch's `sampling_mask` does so in its place.
    """
    valid = written_tokens(batch)
    targets, columns = batch["completion_ids"][valid], None
    if "sampling_mask" in batch:
        columns, is_counted = candidate_columns(targets, batch["sampling_mask"][valid])
        targets, allowed = torch.zeros_like(targets), pack_bits(is_counted)
    inputs, predicts = teacher_forced_inputs(model, batch)
    inputs |= {"output_router_logits": True} if with_aux_loss and _has_experts(model) else {}
    states: list[Tensor] = []

    def of_chunk(logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        among = None if allowed is None else unpack_bits(allowed[rows], logits.shape[1])
        return logps_and_entropies(logits, targets[rows], temperature, among)

    head = Head(model, of_chunk, columns)

    def finish(module: nn.Module, args: Any, output: Any) -> dict[str, Tensor]:
        logps, entropies = head.results(output.logits)
        scores = {"logps": spread(logps, valid), "entropies": spread(entropies, valid)}
        if critic is not None:
            scores["values"] = spread(critic(states[0], batch), valid)
        if with_aux_loss and isinstance(output.get("aux_loss"), Tensor):
            scores["aux_loss"] = output.aux_loss
        return scores | ({"states": states[0]} if with_states else {})

    # As a hook, this runs inside the wrapper's forward pass: DDP, ZeRO-3 and FSDP track only what runs there.
    with selecting_states(model, predicts, states), model.register_forward_hook(finish, prepend=True):
        return Scores(**head.run(lambda: runner(**inputs)))


def reduce_logits(runner: nn.Module, model: Policy, batch: Batch, reduce: Reduce) -> tuple[Tensor, ...]:
    """What `reduce` makes of the valid tokens' logits, in row order."""
    inputs, predicts = teacher_forced_inputs(model, batch)
    head = Head(model, reduce)
    finish = model.register_forward_hook(lambda _, args, output: head.results(output.logits), prepend=True)
    with selecting_states(model, predicts, []), finish:
        return tuple(head.run(lambda: runner(**inputs)))
