import copy

import pytest
import torch
import transformers as hf

from tests import tiny
from tests.models.test_sampling import PROMPTS, decoding
from trl_ext.generation.sampling import sample
from trl_ext.models.families import adapt
from trl_ext.models.fast import encoders


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_prompts_encoded_in_chunks_are_sampled_as_in_one_pass(kind, monkeypatch):
    model, uniforms, shapes = tiny.model(kind), torch.rand(5, 8), []
    monkeypatch.setattr(encoders, "_CHUNK_TOKENS", {"cpu": 10})
    model.get_encoder().register_forward_hook(lambda module, args, output: shapes.append(tuple(output[0].shape[:2])))
    chunked = sample(model, PROMPTS, decoding(), uniforms, with_logps=True)
    assert shapes == [(2, 5), (2, 2)]
    whole = sample(model, PROMPTS, decoding(), uniforms, with_logps=True, on_any_rank=bool)
    assert shapes[2:] == [(4, 5)]
    assert chunked.completion_ids == whole.completion_ids
    torch.testing.assert_close(chunked.scores, whole.scores, atol=1e-5, rtol=0)
    present = torch.arange(5) < torch.tensor([len(prompt) for prompt in PROMPTS])[:, None]
    torch.testing.assert_close(chunked.encoder_states[present], whole.encoder_states[present], atol=1e-5, rtol=0)


def test_bigbird_attends_in_full_so_that_a_row_does_not_depend_on_its_neighbours():
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    config = hf.BigBirdPegasusConfig(vocab_size=16, block_size=2, num_random_blocks=1, init_std=0.3, **sizes)
    model, prompts, uniforms = (
        hf.AutoModelForSeq2SeqLM.from_config(config).eval(),
        [[4, 5] * 16, [6, 7]],
        torch.rand(2, 8),
    )
    adapt(model)
    together = sample(model, prompts, decoding(), uniforms, with_logps=True, on_any_rank=bool).scores["logps"]
    alone = sample(model, prompts[1:], decoding(), uniforms[1:], with_logps=True).scores["logps"]
    torch.testing.assert_close(together[1, 0], alone[0, 0])
    assert model.get_encoder().attention_type == "original_full"


@pytest.mark.parametrize("variant", ["padded", "unpadded", "checkpointed", "reentrant", "eager"])
@pytest.mark.parametrize("model_type", ["t5", "mt5"])
def test_a_bias_masked_once_gives_the_loss_and_gradients_of_the_stock_model(model_type, variant):
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_ff": 32, "d_kv": 16, "num_layers": 2, "num_heads": 2, "vocab_size": 16}
    config = hf.AutoConfig.for_model(model_type, decoder_start_token_id=0, **sizes)
    attention = "eager" if variant == "eager" else "sdpa"
    stock = hf.AutoModelForSeq2SeqLM.from_config(config, attn_implementation=attention).train()
    if variant in ("checkpointed", "reentrant"):
        stock.activation_checkpointing_enable(activation_checkpointing_kwargs={"use_reentrant": variant == "reentrant"})
    ours, masks = copy.deepcopy(stock), []
    encoders.mask_position_bias_once(ours)
    last_attention = ours.encoder.block[1].layer[0].SelfAttention
    last_attention.register_forward_pre_hook(lambda _, args, kwargs: masks.append(kwargs["mask"]), with_kwargs=True)
    ids = torch.randint(4, 16, (3, 6))
    present = torch.arange(6) < torch.tensor([6] * 3 if variant == "unpadded" else [2, 6, 4])[:, None]

    def loss_and_gradients(model):
        torch.manual_seed(0)
        loss = model(input_ids=ids, attention_mask=present.long(), labels=ids[:, :3].clone(), use_cache=False).loss
        loss.backward()
        return loss, {name: parameter.grad for name, parameter in model.named_parameters()}

    torch.testing.assert_close(loss_and_gradients(ours), loss_and_gradients(stock), atol=1e-5, rtol=1e-5)
    assert (masks[0] is None) == (variant != "eager")
