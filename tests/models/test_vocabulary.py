from unittest.mock import Mock

import pytest
import torch
from peft import get_peft_model

from tests import tiny
from tests.models.test_packing import COMPLETIONS, PROMPTS, model_of
from tests.models.test_scoring import batch_of
from trl_ext.models import head
from trl_ext.models.scoring import logits_and_states, score

TEMPERATURE = 0.7


def masked_batch():
    """Five candidates a token, some of them -1, and with or without the token itself."""
    batch, generator = batch_of(PROMPTS, COMPLETIONS), torch.Generator().manual_seed(0)
    shuffled = torch.rand(*batch["completion_ids"].shape, len(tiny.WORDS), generator=generator).argsort(2)[..., :5]
    return batch | {"sampling_mask": shuffled.masked_fill(shuffled % 4 == 3, -1)}


def plain_scores(model, batch):
    valid = batch["completion_mask"].bool()
    rows = (logits_and_states(model, model, batch)[0], batch["completion_ids"][valid], batch["sampling_mask"][valid])
    scores = []
    for logits, token, candidates in zip(*rows, strict=True):
        among = sorted({int(token), *candidates.tolist()} - {-1})
        distribution = torch.distributions.Categorical(logits=logits[among] / TEMPERATURE)
        scores.append(torch.stack([distribution.logits[among.index(token)], distribution.entropy()]))
    return torch.stack(scores).T


def assert_scores_among_the_candidates(model):
    batch, trained = masked_batch(), [each for each in model.parameters() if each.requires_grad]
    scores = score(model, model, batch, TEMPERATURE)
    ours = torch.stack([scores.logps, scores.entropies])[:, batch["completion_mask"].bool()]
    weights = torch.arange(ours.numel()).view_as(ours).sin()
    results = [
        (each, torch.autograd.grad((each * weights).sum(), trained, materialize_grads=True))
        for each in (ours, plain_scores(model, batch))
    ]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("model_type", head.NARROWABLE)
def test_a_narrowed_head_gives_the_scores_and_gradients_of_the_whole_one(model_type, monkeypatch):
    monkeypatch.setattr(head, "_LEAST_TOKENS", 5)
    monkeypatch.setattr(head, "narrow_logits", Mock(wraps=head.narrow_logits))
    assert_scores_among_the_candidates(model_of(model_type))
    assert head.narrow_logits.call_count > 1


def test_so_does_one_with_a_bias():
    model = tiny.model("llama")
    model.lm_head = torch.nn.Linear(32, len(tiny.WORDS))
    assert head.can_narrow(model)
    assert_scores_among_the_candidates(model)


@pytest.mark.parametrize("kind", ["bart", "adapted head"])
def test_other_heads_run_whole_with_the_same_result(kind):
    if kind == "bart":
        model = tiny.model("bart")
        torch.nn.init.normal_(model.final_logits_bias)
    else:
        adapter = tiny.lora("llama", init_lora_weights=False)
        adapter.target_modules = {"lm_head"}
        model = get_peft_model(tiny.model("llama"), adapter)
    assert not head.can_narrow(model)
    assert_scores_among_the_candidates(model)
