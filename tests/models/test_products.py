"""Other ways to multiply give what the plain ones do."""

import pytest
import torch
from transformers.pytorch_utils import Conv1D

from tests import tiny
from tests.models.test_scoring import batch_of
from trl_ext.generation.readers import open_reader
from trl_ext.models.families import adapt
from trl_ext.models.fast import layers
from trl_ext.models.fast.encoders import attention_for_cpu_bf16
from trl_ext.models.fast.shortcuts import Shortcut, switched_off
from trl_ext.models.scoring import score

needs_mkl = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="these stand in for MKL's alone")
BATCH = batch_of(["a b c d a b"] * 3 + ["d"], ["cat sat. dog </s>", "dog </s>", "yes no yes no", "no"])


def products(layer, rows):
    layer.shortcuts_off = set()
    with torch.no_grad(), layers.faster_products(layer), torch.profiler.profile(record_shapes=True) as profile:
        output = layer(rows)
    assert "forward" not in vars(layer)
    torch.testing.assert_close(output, layer(rows), atol=1e-4, rtol=0)
    return {event.name: event.input_shapes for event in profile.events()}


@needs_mkl
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(("shape", "first"), [((32, 1), 600), ((4, 5), 600), ((16,), 600), ((15,), 15), ((64, 1), 64)])
def test_a_layer_gives_its_own_result_with_the_weights_first_for_few_rows(shape, first, bias, monkeypatch):
    monkeypatch.setattr(layers, "_prefers_onednn", lambda: False)
    torch.manual_seed(0)
    found = products(torch.nn.Linear(512, 600, bias), torch.randn(*shape, 512))
    assert [first, 512] in (found.get("aten::mm") or found["aten::addmm"])


@needs_mkl
@pytest.mark.parametrize("layer", [torch.nn.Linear(512, 600), torch.nn.Linear(512, 600, False), Conv1D(600, 512)])
def test_a_layer_gives_its_own_result_by_onednn(layer, monkeypatch):
    monkeypatch.setattr(layers, "_prefers_onednn", lambda: True)
    torch.manual_seed(0)
    assert "mkldnn::_linear_pointwise" in products(layer, torch.randn(3, 2, 512))


@needs_mkl
@pytest.mark.parametrize("by_onednn", [True, False])
@pytest.mark.parametrize("kind", tiny.KINDS)
def test_a_run_samples_and_learns_the_same_either_way(kind, by_onednn, tmp_path, monkeypatch):
    options = {"per_device_train_batch_size": 20, "optim": "sgd", "data": tiny.prompts(40), "use_kl_in_reward": True}
    plain, calls, forward = tiny.trained(tmp_path / "plain", kind, **options), [], layers._forward
    monkeypatch.setattr(layers, "_prefers_onednn", lambda: by_onednn)
    monkeypatch.setattr(layers, "_LEAST_WEIGHTS", 1)
    monkeypatch.setattr(layers, "_forward", lambda *args: calls.append(torch.is_grad_enabled()) or forward(*args))
    fast = tiny.trained(tmp_path / "fast", kind, **options)
    assert calls and not any(calls) and not switched_off(fast.model)
    torch.testing.assert_close(fast.batches, plain.batches, atol=1e-3, rtol=0)


def test_t5_without_its_idle_casts_scores_exactly_alike():
    ours, stock = tiny.model("t5"), tiny.model("t5")
    adapt(ours)
    with torch.autocast("cpu"):
        assert score(ours, ours, BATCH, 1.0).logps.equal(score(stock, stock, BATCH, 1.0).logps)


@pytest.mark.parametrize("off", [set(), set(Shortcut)])
@pytest.mark.parametrize(("in_bf16", "error"), [(True, 0.03), (False, 1e-5)])
def test_t5s_attention_by_products_has_the_scores_and_gradients_of_sdpa(off, in_bf16, error):
    ours, stock = tiny.model("t5"), tiny.model("t5")
    for stack in (ours, ours.encoder, ours.decoder):
        stack.config._attn_implementation = attention_for_cpu_bf16(ours.config)
    adapt(ours)
    switched_off(ours).update(off)
    with torch.autocast("cpu", enabled=in_bf16), torch.profiler.profile() as profile:
        found = score(ours, ours, BATCH, 1.0).logps
    assert any("scaled_dot_product" in event.name for event in profile.events()) != in_bf16
    expected = score(stock, stock, BATCH, 1.0).logps
    (found.sum() + expected.sum()).backward()
    torch.testing.assert_close(found, expected, atol=error, rtol=0)
    for own, theirs in zip(ours.parameters(), stock.parameters(), strict=True):
        assert (own.grad - theirs.grad).norm() <= 5 * error * theirs.grad.norm()


@torch.no_grad()
def test_under_autocast_the_cache_is_held_as_attention_reads_it():
    model, logits, kinds = tiny.model("llama"), [], []
    for off in (set(), {Shortcut.ROOMY_CACHE}):
        switched_off(model).update(off)
        reader = open_reader(model, BATCH["prompt_ids"], BATCH["prompt_mask"])
        with torch.autocast("cpu"):
            logits.append([reader.step(tokens) for tokens in (None, *BATCH["completion_ids"].T)])
        kinds.append(reader.cache.layers[0].keys.dtype)
    assert kinds == [torch.bfloat16, torch.float32]
    torch.testing.assert_close(*logits, atol=0, rtol=0)
