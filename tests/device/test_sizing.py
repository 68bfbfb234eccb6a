"""On a GPU, the batch and activation checkpointing follow the card's memory."""

import json

import pytest
import torch
from peft import get_peft_model

from tests import tiny
from tests.conformance import architectures
from trl_ext import PPOConfig, PPOTrainer
from trl_ext.ppo import sizing


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3", "gemma3_text", "mixtral", "t5", "bart", "lora"])
def test_the_estimate_is_above_what_a_backward_pass_keeps_and_near_it(name):
    model = get_peft_model(tiny.model("llama"), tiny.lora("llama")) if name == "lora" else architectures.model(name)

    def kept(rows):
        sizes, ids = {}, torch.full((rows, 24), 5)

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), torch.autocast("cpu"):
            _ = model(input_ids=ids, **({"decoder_input_ids": ids[:, :8]} if model.config.is_encoder_decoder else {}))
        return sum(sizes.values())

    tokens = 32 if model.config.is_encoder_decoder else 24
    assert 1 <= sizing.row_bytes(model, tokens) / (kept(2) - kept(1)) <= 6


def built(folder, monkeypatch, room_for, rows=4000, **options):
    """On a card that leaves room for this many rows."""
    model = tiny.model("llama")
    memory = 18 * model.num_parameters() + (2 * room_for + 1) * sizing.row_bytes(model, 12)
    monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda device: (0, memory))
    plain = {"max_prompt_length": 8, "max_completion_length": 4, "use_kl_in_reward": False, "max_steps": 1}
    args = PPOConfig(str(folder), bf16=True, **plain | options)
    return PPOTrainer(model, tiny.cat_share, args, tiny.prompts(rows), processing_class=tiny.tokenizer())


@pytest.mark.parametrize(
    ("room_for", "options", "size", "is_checkpointed"),
    [
        (500, {}, 64, False),
        (40, {}, 32, False),
        (15, {}, 8, False),
        (7, {}, 8, True),
        (500, {"rows": 175}, 16, False),  # an epoch still has ten rollouts
        (40, {"per_device_train_batch_size": 8}, 8, False),
        (40, {"per_device_train_batch_size": 48}, 48, True),
        (40, {"generation_batch_size": 32}, 8, False),
        (40, {"activation_checkpointing": True}, 32, True),
        (7, {"activation_checkpointing": False}, 8, False),
    ],
)
def test_what_is_not_set_follows_the_memory(gpu, tmp_path, monkeypatch, room_for, options, size, is_checkpointed):
    args = built(tmp_path, monkeypatch, room_for, **options).args
    assert (args.per_device_train_batch_size, args.generation_batch_size) == (size, 4 * size)
    assert args.activation_checkpointing == is_checkpointed


def test_the_choice_is_printed_stored_and_kept_on_another_card(gpu, tmp_path, monkeypatch, capsys):
    first = built(tmp_path, monkeypatch, 20)
    first.train()
    assert "per_device_train_batch_size=16" in capsys.readouterr().out
    stored = json.loads((tmp_path / "checkpoint-1" / "training_config.json").read_text())["options"]
    assert (stored["per_device_train_batch_size"], stored["generation_batch_size"]) == (16, 64)
    assert not first.model.is_activation_checkpointing
    resumed = built(tmp_path, monkeypatch, 10, max_steps=2)
    assert resumed.train(True).global_step == 2 and resumed.model.is_activation_checkpointing
    assert (resumed.args.per_device_train_batch_size, resumed.args.generation_batch_size) == (16, 64)
