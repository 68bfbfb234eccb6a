"""Defaults, stored configs, and set-ups that are refused. `tests/options` has each option on its own."""

import dataclasses
import warnings

import pytest
import torch
import trl
from datasets import Dataset

from tests import tiny
from trl_ext import PPOConfig
from trl_ext.errors import UsageError


def defaults(config_class):
    return {field.name: field.default for field in dataclasses.fields(config_class)}


def test_inherited_defaults_are_trls_but_for_three():
    ours = defaults(PPOConfig)
    theirs = defaults(trl.GRPOConfig)
    changed = {name for name, value in theirs.items() if ours[name] != value}
    assert changed == {"num_generations", "disable_dropout", "vllm_importance_sampling_mode"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"adv_estimator": "gea"}, 'Did you mean "gae"'),
        ({"kl_penalty": "k9"}, "kl_penalty='k9' is not one of"),
        ({"loss_type": "ppo"}, "loss_type='ppo' is not one of"),
        ({"vllm_importance_sampling_mode": "mask"}, "mode='mask' is not one of"),
        ({"loss_type": "cispo", "epsilon_high": 0.28}, "caps the ratio itself"),
        ({"max_steps": 0}, "no step"),
        ({"adv_estimator": "rloo", "num_generations": 1}, "num_generations to 2"),
        ({"adv_estimator": "grpo", "critic_warmup": 3}, "without an estimator with a critic"),
        ({"per_device_train_batch_size": 6, "num_generations": 4}, "divisible by num_generations"),
        ({"generation_batch_size": 12}, "divisible by the global batch size"),
        ({"generation_batch_size": 16, "steps_per_generation": 3}, "makes steps_per_generation 2, not 3"),
        ({"generation_kwargs": {"num_beams": 2}}, "num_beams, which is not supported"),
        ({"beta": 0.1, "kl_loss_coef": 0.2}, "another name for kl_loss_coef"),
        ({"max_policy_drift": 0.1}, "Raise num_iterations"),
        ({"prompt_template": "Summarize:"}, "must hold {prompt}"),
        ({"eval_top_k": 5}, "eval_temperature above 0"),
        ({"freeze_encoder": True}, "has no encoder"),
        ({"policy": "t5", "fp16": True}, "overflows in fp16. Use bf16"),
        ({"policy": "t5", "use_vllm": True}, "use_vllm does not support encoder-decoder"),
        ({"policy": "/no/such/model"}, 'model "/no/such/model" cannot be loaded'),
        ({"max_completion_length": 500}, "192 positions"),
        (
            {"max_completion_length": None, "data": tiny.prompts().select_columns("prompt")},
            "max_completion_length=None would let an output run on",
        ),
        ({"data": tiny.prompts(5)}, "5 rows, and one rollout needs 8 prompts"),
        ({"data": Dataset.from_dict({"text": ["a"]})}, r'no column "prompt" \(it has: text\)'),
        ({"data": Dataset.from_dict({"prompt": ["a", None]})}, "prompt of row 1 is None"),
        ({"data": Dataset.from_dict({"prompt": ["a", ""]})}, "row 1 has no tokens"),
        ({"max_prompt_length": 1, "truncation": "left", "prompt_template": "a b {prompt}"}, "leave no room"),
        ({"data": tiny.prompts(5).to_iterable_dataset()}, "5 rows, and one rollout needs 8"),
        ({"generation_kwargs": "{bad"}, "generation_kwargs='{bad' is not valid JSON"),
        ({"policy": tiny.model("t5").half()}, "overflows in fp16"),
        ({"use_kl_loss": True, "given": {"peft_config": tiny.lora(bias="all")}}, 'Set bias="none"'),
        ({"reward_weights": [1, 2]}, "2 entries for 1 rewards"),
        ({"rewards": []}, "There is no reward"),
        ({"given": {"tools": [len]}}, "Give each tool type hints"),
        ({"metric_for_best_model": "rewrd"}, 'Did you mean "reward"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_the_way_out(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        tiny.trainer(tmp_path, **options)


@pytest.mark.parametrize(("critic", "message"), [("t5", "not a causal model"), ("gpt2", "another vocabulary")])
def test_a_critic_that_cannot_read_the_policy_is_refused(tmp_path, critic, message):
    folder = tiny.saved(tmp_path / "critic", tiny.model(critic), words=tiny.WORDS[:4] + tiny.WORDS[:3:-1])
    with pytest.raises(ValueError, match=message):
        tiny.trainer(tmp_path, critic_model_name_or_path=folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_kl_in_reward": True, "use_kl_loss": True}, "both on"),
        ({"use_kl_in_reward": True, "kl_penalty": "k3"}, "does not give KL's gradient"),
        ({"use_kl_loss": True, "use_bias_correction_kl": False}, "does not give KL's gradient"),
    ],
)
def test_an_option_that_would_do_harm_warns(options, message):
    with pytest.warns(UserWarning, match=message):
        PPOConfig(**options)


def test_defaults_are_quiet_and_the_group_size_follows_the_estimator():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        config = PPOConfig(per_device_train_batch_size=3, use_kl_loss=True)
    assert (config.num_generations, PPOConfig(adv_estimator="grpo").num_generations) == (1, 8)
    assert config.num_generations < 2


def test_beta_maps_onto_the_kl_loss():
    config = PPOConfig(beta=0.04)
    assert (config.use_kl_loss, config.kl_loss_coef, config.beta) == (True, 0.04, 0)


def test_a_config_can_be_replaced_saved_and_loaded(tmp_path):
    config = PPOConfig(
        beta=0.04, steps_per_generation=3, eval_generation_kwargs='{"min_new_tokens": 2}', hub_token="s3"
    )
    assert dataclasses.replace(config, gamma=0.5).to_dict() == config.to_dict() | {"gamma": 0.5}
    config.save(tmp_path)
    assert PPOConfig.load(tmp_path).to_dict() == config.to_dict()
    assert PPOConfig.load(tmp_path).eval_generation_kwargs == {"min_new_tokens": 2}
    PPOConfig(overwrite_output_dir=True).save(tmp_path / "other")
    assert not PPOConfig.load(tmp_path / "other").overwrite_output_dir
    assert "hub_token" not in (tmp_path / "training_config.json").read_text()


@pytest.mark.parametrize("is_native", [False, True])
def test_precision_follows_the_hardware_unless_it_is_set(monkeypatch, is_native):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, "avx512_bf16": is_native})
    assert PPOConfig(use_cpu=True).bf16 is is_native
    assert PPOConfig(use_cpu=True, bf16=not is_native).bf16 is not is_native
