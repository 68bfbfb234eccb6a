"""What a published checkpoint brings besides its architecture: start and end tokens, a tokenizer, an adapter."""

from dataclasses import replace

import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model

from tests import tiny
from tests.conformance import architectures, plain
from trl_ext.data.prompts import PromptEncoder
from trl_ext.errors import UsageError, warn_once
from trl_ext.models.loading import load_policy
from trl_ext.rewards import RewardModel


def test_a_forced_first_token_is_part_of_the_start_and_of_no_completion(tmp_path):
    model, stock = tiny.model("bart"), tiny.model("bart")
    model.generation_config.forced_bos_token_id = 5
    batch = tiny.trained(tmp_path, model, max_steps=1, use_kl_loss=True).batches[0]
    expected = torch.cat([plain.logps(stock, *row, start=[tiny.EOS, 5]) for row in plain.rows_of(batch)]).detach()
    for name in ("old_per_token_logps", "ref_per_token_logps"):
        torch.testing.assert_close(batch[name][batch["completion_mask"].bool()], expected, atol=1e-4, rtol=0)
    assert not batch["completion_ids"][:, 0].eq(5).all()


def test_each_of_a_checkpoints_end_tokens_ends_a_completion(tmp_path):
    model, ends = tiny.model(), {tiny.EOS, 8, 9}
    model.generation_config.eos_token_id = sorted(ends)
    run = tiny.trained(tmp_path, model, max_steps=1, max_completion_length=60, per_device_train_batch_size=16)
    completions = [completion for _, completion in plain.rows_of(run.batches[0])]
    assert {row[-1] for row in completions} == ends
    assert not any(ends & set(row[:-1]) for row in completions)
    assert tiny.logged(run, "completions/clipped_ratio") == [0]


@pytest.mark.parametrize(("truncation", "kept"), [("right", "one t"), ("left", "three"), ("middle", "one e")])
def test_a_slow_tokenizer_truncates_a_prompt(truncation, kept):
    tokenizer = hf.ByT5Tokenizer()
    assert not tokenizer.is_fast
    encoder = PromptEncoder(tokenizer, 9, truncation, ("<", "> "), None, {})
    assert tokenizer.decode(encoder.encode(["one two three"])[0]) == f"<{kept}> </s>"


def test_a_reward_model_with_a_slow_tokenizer_cuts_the_prompt_and_keeps_the_completion():
    model, tokenizer, read = tiny.classifier(vocab_size=384), hf.ByT5Tokenizer(), []
    model.register_forward_pre_hook(lambda _, args, kwargs: read.extend(kwargs["input_ids"]), with_kwargs=True)
    RewardModel(model, tokenizer=tokenizer, max_length=12)(["one two three four"], ["yes"])
    (text,) = tokenizer.batch_decode(read, skip_special_tokens=True)
    assert text.startswith("one t") and text.endswith("yes") and len(read[0]) <= 12


def with_added_tokens(folder, **settings):
    base = load_policy(tiny.saved(folder / "base", tiny.model("llama")))
    base.resize_token_embeddings(len(tiny.WORDS) + 2)
    adapted = get_peft_model(base, replace(tiny.lora("llama", init_lora_weights=False), **settings)).eval()
    return adapted, tiny.saved(folder / "adapter", adapted, words=[*tiny.WORDS, "new", "newer"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [16, 17]}]
)
def test_an_adapter_that_added_tokens_loads_trains_and_resumes_whole(settings, tmp_path):
    (adapted, folder), ids = with_added_tokens(tmp_path, **settings), torch.tensor([[4, 16, 17]])
    torch.testing.assert_close(load_policy(folder).eval()(ids).logits, adapted(ids).logits)
    options = {"given": {"processing_class": None}, "save_strategy": "steps", "save_steps": 1, "use_kl_loss": True}
    expected = tiny.trained(tmp_path / "run", folder, **options).model.eval()(ids).logits
    resumed = tiny.trained(tmp_path, folder, resume_from_checkpoint=str(tmp_path / "run" / "checkpoint-1"), **options)
    for model in (resumed.model, load_policy(str(tmp_path / "run" / "checkpoint-2"))):
        torch.testing.assert_close(model.eval()(ids).logits, expected)


def test_added_tokens_whose_output_weights_peft_did_not_save_get_the_mean_logit(tmp_path, caplog):
    adapted, folder = with_added_tokens(tmp_path, target_modules=["embed_tokens"])
    logits, stored = (model.eval()(torch.tensor([[17]])).logits[0, 0] for model in (load_policy(folder), adapted))
    torch.testing.assert_close(logits, torch.cat([stored[:16], stored[:16].mean().expand(2)]))
    assert "holds no output weights" in caplog.text


@pytest.mark.matrix
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "gate_proj", "up_proj", "down_proj"]])
@pytest.mark.parametrize("name", ["qwen3_moe", "afmoe", "deepseek_v3", "qwen3_5_moe", "gpt_oss"])
def test_an_adapter_on_experts_is_loaded_and_resumed_whole(name, targets, tmp_path):
    folder = tiny.saved(tmp_path / "start", architectures.model(name))

    def trained(output, **options):
        given = {"peft_config": LoraConfig(r=2, target_modules=targets, task_type="CAUSAL_LM")}
        options |= {"save_strategy": "steps", "save_steps": 1, "use_kl_loss": True, "entropy_coef": 0.1}
        return tiny.weights(tiny.trained(tmp_path / output, folder, given=given, **options).model, without_critic=True)

    whole = trained("run")
    assert not tiny.changed(whole, tiny.weights(load_policy(str(tmp_path / "run" / "checkpoint-2"))))
    assert not tiny.changed(whole, trained("resumed", resume_from_checkpoint=str(tmp_path / "run" / "checkpoint-1")))


@pytest.mark.parametrize(("name", "changes"), [("llama4_text", {}), ("granitemoehybrid", {"num_local_experts": 0})])
def test_a_weight_for_a_load_balancing_loss_that_the_model_lacks_gets_a_warning(name, changes, tmp_path, caplog):
    warn_once.cache_clear()
    tiny.trained(tmp_path, architectures.model(name, **changes), router_aux_loss_coef=0.5, max_steps=1)
    assert "router_aux_loss_coef has no effect" in caplog.text


def test_half_of_an_encoder_decoder_is_refused(tmp_path):
    with pytest.raises(UsageError, match="is the decoder of an encoder-decoder"):
        tiny.trainer(tmp_path, hf.BartForCausalLM(tiny.config("bart")))
