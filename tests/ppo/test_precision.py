"""Under bf16, weights that do not change are cast once, or held as they are multiplied."""

import json
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests import tiny
from trl_ext.scripts import trained


class Casts(TorchDispatchMode):
    """How often each tensor is copied into another type."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation in (torch.ops.aten._to_copy.default, torch.ops.aten.to.dtype):
            self.counts[args[0].data_ptr()] += 1
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("frozen", [{"freeze_encoder": True}, {"given": {"peft_config": tiny.lora("t5")}}])
def test_sampling_casts_each_weight_once(tmp_path, frozen):
    options = {"max_completion_length": 6, "generation_kwargs": {"min_new_tokens": 6}}
    run = tiny.without_self_check(tiny.trainer(tmp_path, "t5", bf16=True, **options, **frozen))
    trainable = [weight.requires_grad for weight in run.model.parameters()]
    with Casts() as casts:
        run.generate(["a b", "c"])
    head = run.model.get_output_embeddings().weight
    assert not head.requires_grad and casts.counts[head.data_ptr()] == 1
    assert max(casts.counts[weight.data_ptr()] for weight in run.model.parameters()) == 1
    assert [weight.requires_grad for weight in run.model.parameters()] == trainable


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_the_reference_is_held_in_bf16_and_still_equals_the_start(tmp_path, kind):
    run = tiny.trained(tmp_path, kind, bf16=True, use_kl_in_reward=True)
    sizes = Counter()
    for weight in run.ref_model.parameters():
        sizes[weight.dtype] += weight.numel()
    assert sizes[torch.bfloat16] > 6000 and {weight.dtype for weight in run.model.parameters()} == {torch.float32}
    first, second = tiny.logged(run, "kl")
    assert first == 0 and second != 0


def test_a_reference_that_follows_the_policy_stays_in_float32(tmp_path):
    run = tiny.trainer(tmp_path, "llama", bf16=True, use_kl_in_reward=True, sync_ref_model=True, ref_model_sync_steps=1)
    assert {weight.dtype for weight in run.ref_model.parameters()} == {torch.float32}


def adapter_run(folder, stored=torch.bfloat16, **options):
    model = tiny.saved(folder / "model", tiny.model("llama").to(stored))
    options = {"bf16": True, "save_strategy": "steps", "given": {"peft_config": tiny.lora("llama")}} | options
    return tiny.trainer(folder / "run", model, **options)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, torch.bfloat16),
        ({"stored": torch.float32}, torch.float32),
        ({"bf16": False}, torch.float32),
        ({"given": {}}, torch.float32),
        ({"model_init_kwargs": {"dtype": "float32"}}, torch.float32),
    ],
)
def test_an_adapters_base_stays_in_bfloat16_where_that_loses_nothing(tmp_path, options, expected):
    assert adapter_run(tmp_path, **options).model.get_input_embeddings().weight.dtype == expected


@pytest.mark.parametrize(("first", "expected"), [(None, torch.bfloat16), ({"dtype": "float32"}, torch.float32)])
def test_an_adapter_resumes_on_the_base_that_it_began_with(tmp_path, first, expected):
    adapter_run(tmp_path, max_steps=1, model_init_kwargs=first).train()
    resumed = adapter_run(tmp_path)
    assert resumed.train(True).global_step == 2 and resumed.model.dtype == expected


@pytest.mark.parametrize(("is_native", "dtype"), [(True, "bfloat16"), (False, "float32")])
def test_such_an_adapter_is_served_in_bf16_only_where_that_is_native(tmp_path, monkeypatch, is_native, dtype):
    adapter_run(tmp_path).save_model()
    assert json.loads((tmp_path / "run" / "training_config.json").read_text())["data"]["dtype"] == "bfloat16"
    monkeypatch.setattr(trained, "bf16_is_fast", lambda on_cpu: is_native)
    options = trained.as_trained({"model_name_or_path": str(tmp_path / "run")})
    assert (options["dtype"], options["bf16"]) == (dtype, is_native)
