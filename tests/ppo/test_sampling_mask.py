"""`keep_sampling_mask`: the loss sees the distribution that was sampled from."""

import pytest
import torch

from tests import tiny
from trl_ext.models.scoring import logits_and_states

KEPT = {"keep_sampling_mask": True, "top_k": 3}


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_policy_and_reference_are_scored_among_the_top_k_that_are_allowed(tmp_path, kind):
    limits = {"generation_kwargs": {"suppress_tokens": [4, 5, 6]}, "temperature": 0.5}
    batch = tiny.trained(tmp_path, kind, use_kl_loss=True, max_steps=1, **KEPT | limits).batches[0]
    valid, start = batch.pop("completion_mask").bool(), tiny.model(kind)
    logits = logits_and_states(start, start, batch | {"completion_mask": valid.long()})[0].detach() / 0.5
    logits[:, [4, 5, 6]] = -torch.inf
    top = logits.topk(3)
    expected = logits.gather(1, batch["completion_ids"][valid][:, None])[:, 0] - top.values.logsumexp(1)
    assert torch.equal(batch["sampling_mask"][valid], top.indices)
    for name in ("old_per_token_logps", "ref_per_token_logps"):
        torch.testing.assert_close(batch[name][valid], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("is_kept", [True, False])
def test_a_token_that_cannot_be_drawn_gets_no_gradient(tmp_path, is_kept):
    never = tiny.WORDS.index("yes")
    options = {"keep_sampling_mask": is_kept, "top_k": 50, "generation_kwargs": {"suppress_tokens": [never]}}
    before, after = tiny.model("llama").lm_head.weight, tiny.trained(tmp_path, "llama", **options).model.lm_head.weight
    assert not torch.equal(before, after)
    assert torch.equal(before[never], after[never]) == is_kept


def test_under_nlpo_the_mask_holds_only_what_nlpo_allowed(tmp_path):
    options = {"keep_sampling_mask": True, "top_k": 16, "nlpo_top_p": 0.01, "nlpo_min_tokens": 2, "max_steps": 1}
    run = tiny.trained(tmp_path, **options)
    batch = run.batches[0]
    sizes = (batch["sampling_mask"][batch["completion_mask"].bool()] >= 0).sum(1)
    assert 4 <= sizes.min() <= sizes.max() <= 6  # the four special tokens, and the likeliest two
    assert tiny.logged(run, "approx_kl") == [pytest.approx(0, abs=1e-8)]


def test_a_run_resumes_inside_a_rollout(tmp_path):
    options = KEPT | {"max_steps": 4, "steps_per_generation": 2, "save_strategy": "steps", "save_steps": 1}
    whole = tiny.trained(tmp_path / "whole", **options)
    resumed = tiny.trainer(tmp_path / "resumed", **options)
    resumed.train(str(tmp_path / "whole" / "checkpoint-1"))
    assert len(resumed.batches) == 3
    assert not tiny.changed(tiny.weights(whole.model), tiny.weights(resumed.model))


def test_it_is_refused_where_the_trainer_does_not_sample_and_warns_without_top_k(tmp_path):
    with pytest.raises(ValueError, match="keep_sampling_mask works neither"):
        tiny.trainer(tmp_path, given=tiny.scripted("cat </s>"), **KEPT)
    with pytest.warns(UserWarning, match="keep_sampling_mask: no effect without top_k"):
        run = tiny.trained(tmp_path, keep_sampling_mask=True)
    assert "sampling_mask" not in run.batches[0]
