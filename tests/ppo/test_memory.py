"""What a run at real sizes needs: small logits, bounded batches, master weights, one GPU, and advice."""

from types import SimpleNamespace

import pytest
import torch
from peft import get_peft_model

from tests import tiny
from tests.conformance import architectures
from tests.models.test_scoring import batch_of
from trl_ext import PPOTrainer
from trl_ext.callbacks import LearnCallback
from trl_ext.errors import UsageError
from trl_ext.functional.logits import pack_bits, unpack_bits
from trl_ext.generation import generator
from trl_ext.generation.self_check import check_shortcuts
from trl_ext.models import head
from trl_ext.models.fast.shortcuts import Shortcut, switched_off
from trl_ext.models.scoring import score
from trl_ext.training.fsdp import set_up_fsdp

BATCH = batch_of(["a b c", "d", "a b"], ["cat sat. dog ran. a b </s>", "dog </s>", "yes no yes no"])


def model_with(kind):
    if kind == "adapted head":
        adapter = tiny.lora("llama", init_lora_weights=False)
        adapter.target_modules = {"lm_head"}
        return get_peft_model(tiny.model("llama"), adapter)
    model = architectures.model(kind, **({"final_logit_softcapping": 0.5} if kind == "gemma2" else {}))
    if kind == "bart":
        torch.nn.init.normal_(model.final_logits_bias)
    return model


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "cohere", "bart", "adapted head"])
def test_chunks_give_the_scores_and_gradients_of_the_whole_head(kind, monkeypatch):
    """Tied, capped, scaled, shifted, and under an adapter."""
    monkeypatch.setattr(head, "_LEAST_TOKENS", 4)
    model, results = model_with(kind), []
    allowed = pack_bits(torch.rand(13, model.config.vocab_size, generator=torch.Generator().manual_seed(0)) < 0.7)
    for off in (set(), {Shortcut.CHUNKED_HEAD}):
        switched_off(model).update(off)
        scores = score(model, model, BATCH, 0.7, allowed=allowed)
        both = torch.stack([scores.logps, scores.entropies])
        loss = (both * torch.arange(both.numel()).view_as(both).sin()).sum()
        trained = [each for each in model.parameters() if each.requires_grad]
        results.append((both, torch.autograd.grad(loss, trained, materialize_grads=True)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


class Watched(torch.autograd.Function):
    """What ZeRO-3 does to the output of every module."""

    forward = staticmethod(lambda _, logits: logits.detach())
    backward = staticmethod(lambda _, gradient: gradient)


def test_a_hook_on_the_logits_leaves_every_pass_its_gradient():
    model = tiny.model("llama")

    def watched(**inputs):
        output = type(model).forward(model, **inputs)
        output.logits = Watched.apply(output.logits)
        return output

    model.forward = watched
    weight = model.get_output_embeddings().weight
    first, second = (torch.autograd.grad(score(model, model, BATCH, 1.0).logps.sum(), weight)[0] for _ in range(2))
    assert first.any() and torch.equal(first, second)


def test_the_backward_pass_is_left_the_logits_of_one_chunk(monkeypatch):
    monkeypatch.setattr(head, "_LEAST_TOKENS", 4)
    model, saved = tiny.model("llama", vocab_size=1001), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.shape) or each, lambda each: each):
        score(model, model, BATCH, 1.0)
    assert [shape for shape in saved if shape[-1:] == (1001,) and shape[0] != 32] == [(4, 1001)]


def test_a_model_that_writes_into_its_logits_runs_whole_and_says_so(caplog):
    def without_dogs(**inputs):
        output = type(model).forward(model, **inputs)
        output.logits[..., tiny.WORDS.index("dog")] = -30
        return output

    model = tiny.model("llama")
    model.forward = without_dogs
    check_shortcuts(model, [tiny.ids("a b c")], tiny.PAD, torch.device("cpu"))
    assert switched_off(model) == {Shortcut.CHUNKED_HEAD} and "output head in chunks" in caplog.text
    assert score(model, model, BATCH, 1.0).logps[1, 0] < -30


@pytest.mark.parametrize("width", [1, 7, 8, 9, 1001])
def test_a_packed_mask_comes_back_as_it_was(width):
    mask = torch.rand(5, width, generator=torch.Generator().manual_seed(width)) < 0.5
    assert pack_bits(mask).nbytes == 5 * -(-width // 8)
    assert torch.equal(unpack_bits(pack_bits(mask), width), mask)


@pytest.mark.parametrize(("kind", "options"), [("llama", {}), ("t5", {"freeze_encoder": True})])
def test_sampling_in_smaller_batches_makes_the_same_rollout(tmp_path, monkeypatch, kind, options):
    sizes, sample = [], generator.sample
    monkeypatch.setattr(generator, "sample", lambda *args, **how: sizes.append(len(args[1])) or sample(*args, **how))
    options = options | {"max_steps": 1, "top_k": 5, "keep_sampling_mask": True, "num_generations": 2}
    whole = tiny.trained(tmp_path / "whole", kind, **options)
    split = tiny.trained(tmp_path / "split", kind, per_device_sampling_batch_size=3, **options)
    monkeypatch.setattr(generator, "_MOST_TOKENS", 5 * (2 + 4))  # the longest prompt, and a completion
    tiny.trained(tmp_path / "bounded", kind, **options)
    assert sizes == [8, 3, 3, 2, 5, 3]
    for batch in (whole.batches[0], split.batches[0]):  # what stands in the padding of these means nothing
        batch.pop("encoder_states", None)
        batch["sampling_mask"] *= batch["completion_mask"][..., None]
    torch.testing.assert_close(split.batches, whole.batches, atol=1e-4, rtol=0)
    assert tiny.logged(split, "grad_norm") == pytest.approx(tiny.logged(whole, "grad_norm"), rel=1e-3)


@pytest.mark.parametrize(("dtype", "mixed"), [(torch.bfloat16, {"bf16": True}), (torch.half, {"fp16": True})])
def test_small_steps_move_the_weights_of_a_model_in_half_precision(tmp_path, dtype, mixed):
    model = tiny.model("llama").to(dtype)
    start = model.lm_head.weight.detach().float()
    tiny.trained(tmp_path, model, learning_rate=1e-6, max_steps=1, **mixed)
    assert (model.lm_head.weight != start).float().mean() > 0.99


def test_under_an_adapter_only_what_is_trained_becomes_float32(tmp_path):
    given = {"peft_config": tiny.lora("llama", modules_to_save=["lm_head"])}
    run = tiny.trained(tmp_path, tiny.model("llama").bfloat16(), given=given, bf16=True, use_kl_loss=True)
    kinds = {
        (weight.requires_grad, weight.dtype) for name, weight in run.model.named_parameters() if "reference" not in name
    }
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}
    assert tiny.logged(run, "kl")[0] == 0


@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_separate_critic_follows_the_runs_precision_and_checkpointing(tmp_path, has_adapter):
    options = {
        "bf16": True,
        "activation_checkpointing": True,
        "activation_checkpointing_kwargs": {"every_n_layers": 1, "use_reentrant": False},
    }
    options["critic_model_name_or_path"] = tiny.saved(tmp_path / "critic", tiny.model("llama"))
    run = tiny.trainer(
        tmp_path / "run", "llama", given={"peft_config": tiny.lora("llama")} if has_adapter else {}, **options
    )
    passes, layer = [], run.model.critic.backbone.layers[0].mlp.up_proj
    layer.register_forward_hook(lambda _, args, output: passes.append((output.dtype, output.requires_grad)))
    run.train()
    assert passes == [(torch.bfloat16, False), (torch.bfloat16, True), (torch.bfloat16, True)] * 2
    assert layer.weight.dtype == torch.float32


def test_a_process_that_sees_eight_gpus_trains_on_one_and_says_how_to_use_all(tmp_path, caplog):
    args = tiny.arguments(tmp_path, max_steps=1)
    args._n_gpu = 8
    run = PPOTrainer(tiny.model(), tiny.cat_share, args, tiny.prompts(), processing_class=tiny.tokenizer())
    run.train()
    assert args.train_batch_size == 8 and run.model_wrapped is run.model
    assert "one GPU of 8" in caplog.text and "--num_processes 8" in caplog.text


@pytest.mark.parametrize(
    ("is_training", "advice"),
    [(True, r"per_device_train_batch_size \(now 8\).*activation_checkpointing"), (False, "per_device_sampling_batch")],
)
def test_running_out_of_memory_names_what_helps_and_the_run_resumes_with_it(tmp_path, is_training, advice):
    def run_out(module, args):
        if module.training == is_training:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    class FillMemory(LearnCallback):
        def on_save(self, args, state, control, model, **_):
            model.register_forward_pre_hook(run_out)

    saved = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    with pytest.raises(torch.OutOfMemoryError, match=advice) as caught:
        tiny.trained(tmp_path, callbacks=[FillMemory()], **saved)
    assert len(caught.value.__notes__) == 1
    smaller = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "per_device_sampling_batch_size": 2}
    resumed = tiny.trained(tmp_path, resume_from_checkpoint="auto", **smaller | saved)
    assert len(resumed.batches) == 2 and resumed.state.global_step == 2


def test_fsdps_loading_on_the_first_rank_alone_is_refused():
    state = SimpleNamespace(fsdp_plugin=SimpleNamespace(cpu_ram_efficient_loading=True))
    with pytest.raises(UsageError, match="fsdp_cpu_ram_efficient_loading"):
        set_up_fsdp(SimpleNamespace(is_fsdp2=True, state=state), True, True)
