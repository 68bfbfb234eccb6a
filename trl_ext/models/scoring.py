"""Log-probabilities, entropies and values of completions, for causal and encoder-decoder models alike."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from trl_ext.functional.logits import logps_and_entropies
from trl_ext.models.loading import Policy

Batch = Mapping[str, Tensor]
"""`prompt_ids` and `prompt_mask` padded on the left, `completion_ids` and `completion_mask` on the right, and
optionally a frozen encoder's output as `encoder_states`, and as `policy_mask` the tokens that no environment wrote."""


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


def teacher_forced_inputs(model: Policy, batch: Batch, use_encoder_states: bool = True) -> dict[str, Any]:
    """Arguments for `model` whose last `tokens` output positions each predict one completion token."""
    completion_ids = batch["completion_ids"]
    if not model.config.is_encoder_decoder:
        mask = torch.cat([batch["prompt_mask"], batch["completion_mask"][:, :-1]], dim=1)
        input_ids = torch.cat([batch["prompt_ids"], completion_ids[:, :-1]], dim=1)
        positions = {"position_ids": position_ids(mask)} if accepts(model, "position_ids") else {}
        return {"input_ids": input_ids, "attention_mask": mask, "use_cache": False, **positions}
    inputs: dict[str, Any] = encoder_inputs(batch["prompt_ids"], batch["prompt_mask"])
    if use_encoder_states and "encoder_states" in batch:
        del inputs["input_ids"]
        inputs["encoder_outputs"] = BaseModelOutput(last_hidden_state=batch["encoder_states"])
    start = torch.full_like(completion_ids[:, :1], decoder_start_id(model))
    return inputs | {"decoder_input_ids": torch.cat([start, completion_ids[:, :-1]], dim=1), "use_cache": False}


def completion_logits(runner: nn.Module, model: Policy, batch: Batch) -> Tensor:
    """`(valid tokens, vocabulary)` logits, in row order."""
    with _project_only(model, written_tokens(batch), []):
        return runner(**teacher_forced_inputs(model, batch)).logits[0]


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
    """
    valid = written_tokens(batch)
    hidden_states: list[Tensor] = []

    def spread(per_token: Tensor) -> Tensor:
        return per_token.new_zeros(valid.shape).masked_scatter(valid, per_token)

    def finish(module: nn.Module, args: Any, output: Any) -> dict[str, Tensor]:
        targets = batch["completion_ids"][valid]
        logps, entropies = logps_and_entropies(output.logits[0], targets, temperature, allowed)
        scores = {"logps": spread(logps), "entropies": spread(entropies)}
        if critic is not None:
            scores["values"] = spread(critic(hidden_states[0], batch))
        if with_aux_loss:
            scores["aux_loss"] = output.aux_loss
        return scores

    inputs = teacher_forced_inputs(model, batch) | ({"output_router_logits": True} if with_aux_loss else {})
    # As a hook, the critic runs inside the wrapper's forward pass: DDP, ZeRO-3 and FSDP track only what runs there.
    with _project_only(model, valid, hidden_states), model.register_forward_hook(finish, prepend=True):
        return Scores(**runner(**inputs))


def _project_only(model: Policy, valid: Tensor, hidden_states: list[Tensor]) -> RemovableHandle:
    """Send only the valid completion positions through the vocabulary, and keep their hidden states.

    Narrowing the head's input leaves whatever the model does to its logits (a scale, a cap, a bias) in force.
    """

    def narrow(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
        hidden_states.append(args[0][:, -valid.shape[1] :][valid])
        return (hidden_states[0][None],)

    return model.get_output_embeddings().register_forward_pre_hook(narrow)
