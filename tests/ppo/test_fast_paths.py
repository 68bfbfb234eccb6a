"""A run with a shortcut learns what a run without it does."""

import pytest
import torch
from datasets import Dataset

from tests import tiny
from trl_ext.models.fast.layers import FusedGELU
from trl_ext.models.fast.shortcuts import Shortcut, switched_off, uses

LENGTHS = [30, 21, 33, 24]
DOCUMENTS = Dataset.from_dict({"prompt": [" ".join((list("abcd") * 9)[:length]) for length in LENGTHS]})
RUN = {
    **{"data": DOCUMENTS, "max_steps": 4, "num_generations": 4, "generation_batch_size": 16, "optim": "sgd"},
    "rewards": lambda completion_ids, **_: [sum(ids) / 30 for ids in completion_ids],
    **{"use_kl_in_reward": True, "kl_coef": 0.1, "temperature": 0.8, "top_k": 8, "critic_learning_rate": 0.5},
}


def counting_passes(run):
    """The number of rows in each teacher-forced pass of the policy."""
    passes = []

    def count(module, args, kwargs):
        if not kwargs["use_cache"]:
            passes.append(len(kwargs["attention_mask"]))

    run.model.register_forward_pre_hook(count, with_kwargs=True)
    tiny.without_self_check(run).train()
    return passes


def without(shortcut, run):
    switched_off(run.model).add(shortcut)
    return run


def assert_same_run(fast, plain):
    torch.testing.assert_close(fast.batches, plain.batches, atol=1e-4, rtol=0)
    torch.testing.assert_close(tiny.weights(fast.model), tiny.weights(plain.model), atol=1e-5, rtol=0)
    assert fast.batches[-1]["values"].any()


@pytest.mark.slow
@pytest.mark.parametrize("kind", tiny.KINDS)
@pytest.mark.parametrize("variant", ["head", "separate_critic", "nlpo", "limits", "sampling_mask"])
def test_scores_from_sampling_stand_in_for_a_pass_of_the_policy(kind, variant, tmp_path):
    options = {
        "separate_critic": {"critic_model_name_or_path": tiny.saved(tmp_path / "critic", tiny.model(kind, seed=1))},
        "nlpo": {"nlpo_top_p": 0.5, "nlpo_min_tokens": 3},
        "limits": {"repetition_penalty": 1.5, "generation_kwargs": {"min_new_tokens": 2}, "pad_to_multiple_of": 3},
        "sampling_mask": {"keep_sampling_mask": True, "top_p": 0.8, "repetition_penalty": 1.5, "pad_to_multiple_of": 3},
    }.get(variant, {})
    fast = tiny.trainer(tmp_path / "fast", kind, **RUN | options)
    assert len(counting_passes(fast)) == 4
    plain = without(Shortcut.SAMPLED_SCORES, tiny.trainer(tmp_path / "plain", kind, **RUN | options))
    assert len(counting_passes(plain)) == 8
    assert_same_run(fast, plain)


@pytest.mark.parametrize(("kind", "freeze_encoder"), [("gpt2", False), ("t5", False), ("t5", True)])
def test_an_update_reads_each_prompt_once_for_its_whole_group(kind, freeze_encoder, tmp_path):
    fast = tiny.trainer(tmp_path / "fast", kind, freeze_encoder=freeze_encoder, **RUN)
    assert counting_passes(fast) == [2] * 4
    plain = without(Shortcut.PACKING, tiny.trainer(tmp_path / "plain", kind, freeze_encoder=freeze_encoder, **RUN))
    assert counting_passes(plain) == [8] * 4
    assert_same_run(fast, plain)


@pytest.mark.parametrize(
    ("kind", "shortcut", "is_fitted"),
    [
        ("gpt2", Shortcut.FUSED_GELU, lambda model: any(isinstance(each, FusedGELU) for each in model.modules())),
        ("t5", Shortcut.MASKED_BIAS, lambda model: model.encoder.block[0].layer[0].SelfAttention._forward_pre_hooks),
    ],
)
def test_policy_critic_and_reference_take_a_shortcut_together(kind, shortcut, is_fitted, tmp_path):
    sizes = {"initializer_range": 0.3} if kind == "gpt2" else {}
    options = RUN | {"critic_model_name_or_path": tiny.saved(tmp_path / "critic", tiny.model(kind, seed=1, **sizes))}
    fast = tiny.trained(tmp_path / "fast", tiny.model(kind, **sizes), **options)
    plain = without(shortcut, tiny.trainer(tmp_path / "plain", tiny.model(kind, **sizes), **options))
    plain.train()
    for run in (fast, plain):
        for model in (run.model, run._models.critic.backbone, run._models.reference.model):
            assert is_fitted(model) and uses(model, shortcut) == (run is fast)
    assert_same_run(fast, plain)


def test_micro_batches_hold_prompts_of_similar_length_and_every_row_once(tmp_path):
    run = tiny.trained(tmp_path, **RUN | {"max_steps": 12})
    lengths = [tuple(batch["prompt_mask"].sum(1).tolist()) for batch in run.batches]
    short, long = (21,) * 4 + (24,) * 4, (30,) * 4 + (33,) * 4
    assert set(zip(lengths[::2], lengths[1::2], strict=True)) == {(short, long), (long, short)}
    assert [batch["prompt_ids"].shape[1] for batch in run.batches] == [max(each) for each in lengths]
