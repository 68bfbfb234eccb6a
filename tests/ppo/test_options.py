"""Every option works, or is refused by name before training starts."""

import dataclasses
import warnings

import pytest
import torch
import transformers
import trl
from datasets import Dataset

from tests import tiny
from trl_ext import PPOConfig
from trl_ext.ppo.option_checks import REFUSED

WORKS = """
model_init_kwargs trust_remote_code router_aux_loss_coef disable_dropout num_generations max_completion_length
ds3_gather_for_generation shuffle_dataset pad_to_multiple_of generation_batch_size steps_per_generation temperature
top_p top_k min_p generation_kwargs chat_template_kwargs repetition_penalty use_vllm vllm_mode vllm_model_impl
vllm_enable_sleep_mode vllm_structured_outputs_regex vllm_server_base_url vllm_server_host vllm_server_port
vllm_server_timeout vllm_group_port vllm_gpu_memory_utilization vllm_max_model_length vllm_tensor_parallel_size beta
num_iterations epsilon delta epsilon_high sapo_temperature_neg sapo_temperature_pos vespo_k_pos vespo_lambda_pos
vespo_k_neg vespo_lambda_neg importance_sampling_level reward_weights scale_rewards loss_type
mask_truncated_completions sync_ref_model ref_model_mixup_alpha ref_model_sync_steps top_entropy_quantile entropy_coef
vllm_importance_sampling_correction vllm_importance_sampling_mode vllm_importance_sampling_clip_max
vllm_importance_sampling_clip_min vllm_importance_sampling_cap off_policy_mask_threshold use_bias_correction_kl
log_completions num_completions_to_print log_unique_prompts log_completions_hub_repo
"""


def defaults(config_class):
    return {field.name: field.default for field in dataclasses.fields(config_class)}


def test_every_field_that_grpo_adds_works_or_is_refused():
    added = defaults(trl.GRPOConfig).keys() - defaults(transformers.TrainingArguments).keys()
    assert added - REFUSED.keys() == set(WORKS.split())
    assert REFUSED.keys() <= defaults(trl.GRPOConfig).keys()


def test_inherited_defaults_are_trls_but_for_two():
    ours = defaults(PPOConfig)
    assert {name for name, value in defaults(trl.GRPOConfig).items() if ours[name] != value} == {
        "num_generations",
        "disable_dropout",
    }


def test_every_refused_option_is_named():
    for name in REFUSED:
        with pytest.raises(ValueError, match=f"^{name} is not supported"):
            PPOConfig(**{name: not defaults(PPOConfig)[name] or "other"})


@pytest.mark.parametrize(
    "option",
    [
        {"loss_type": "sapo"},
        {"loss_type": "vespo"},
        {"loss_type": "bnpo", "gradient_accumulation_steps": 2},
        {"importance_sampling_level": "sequence"},
        {"top_entropy_quantile": 0.5},
        {"off_policy_mask_threshold": 0.0},
        {"epsilon": 0.01},
        {"epsilon_high": 0.01},
        {"delta": 1.0},
        {"cliprange_value": 1e-3},
        {"gamma": 0.5},
        {"vf_coef": 5.0},
        {"data_seed": 1},
        {"shuffle_dataset": False},
        {"disable_dropout": False},
    ],
    ids=str,
)
def test_option_changes_the_result(tmp_path, option):
    options = {"num_iterations": 3, "max_steps": 3, "per_device_train_batch_size": 16, "max_completion_length": 8}
    runs = [
        tiny.trained(tmp_path, tiny.model(dropout=0.1), num_generations=2, **options | each) for each in ({}, option)
    ]
    assert tiny.changed(*(tiny.weights(run.model) for run in runs))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"adv_estimator": "gea"}, 'Did you mean "gae"'),
        ({"kl_penalty": "k9"}, "kl_penalty='k9' is not one of"),
        ({"gamma": 1.5}, "gamma=1.5 is out of range"),
        ({"kl_coef": float("nan")}, "kl_coef=nan is out of range"),
        ({"loss_type": "ppo"}, "loss_type='ppo' is not one of"),
        ({"temperature": 0}, "temperature above 0"),
        ({"max_steps": 0}, "no step"),
        ({"adv_estimator": "rloo", "num_generations": 1}, "num_generations to 2"),
        ({"adv_estimator": "grpo", "critic_warmup": 3}, "has no critic"),
        ({"per_device_train_batch_size": 0}, "per_device_train_batch_size=0 is impossible"),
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
        ({"data": tiny.prompts(5)}, "5 rows, and one rollout needs 8 prompts"),
        ({"data": Dataset.from_dict({"text": ["a"]})}, r'no column "prompt" \(it has: text\)'),
        ({"data": Dataset.from_dict({"prompt": ["a", None]})}, "prompt of row 1 is None"),
        ({"data": Dataset.from_dict({"prompt": ["a", ""]})}, "row 1 has no tokens"),
        ({"max_prompt_length": 1, "truncation": "left", "prompt_template": "a b {prompt}"}, "leave no room"),
        ({"data": tiny.prompts(5).to_iterable_dataset()}, "5 rows, and one rollout needs 8"),
        ({"min_p": 2}, "min_p from 0 to 1"),
        ({"epsilon": -1}, "0 or more"),
        ({"generation_kwargs": "{bad"}, "generation_kwargs='{bad' is not valid JSON"),
        ({"policy": tiny.model("t5").half()}, "overflows in fp16"),
        ({"use_kl_loss": True, "given": {"peft_config": tiny.lora(bias="all")}}, 'Set bias="none"'),
        ({"reward_weights": [1, 2]}, "2 entries for 1 rewards"),
        ({"rewards": []}, "There is no reward"),
        ({"given": {"tools": [len]}}, "does not support `tools`"),
        ({"metric_for_best_model": "rewrd"}, 'Did you mean "reward"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_the_way_out(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        tiny.trainer(tmp_path, **options)


@pytest.mark.parametrize(("critic", "message"), [("t5", "not a causal model"), ("gpt2", "another vocabulary")])
def test_a_critic_that_cannot_read_the_policy_is_refused(tmp_path, critic, message):
    folder = tiny.saved(tmp_path / "critic", tiny.model(critic), words=tiny.WORDS[:4] + tiny.WORDS[:3:-1])
    with pytest.raises(ValueError, match=message):
        tiny.trainer(tmp_path, critic_model_name_or_path=folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kl_coef": 0.1}, "kl_coef: no effect without use_kl_in_reward"),
        ({"scale_rewards": "none"}, "scale_rewards: no effect"),
        ({"adv_estimator": "grpo", "lam": 0.5}, "lam: no effect"),
        ({"vllm_server_port": 1}, "vllm_server_port: no effect"),
        ({"use_kl_in_reward": True, "use_kl_loss": True}, "both on"),
        ({"use_kl_in_reward": True, "kl_penalty": "k3"}, "does not give KL's gradient"),
        ({"use_kl_loss": True, "use_bias_correction_kl": False}, "does not give KL's gradient"),
    ],
)
def test_an_option_that_would_do_nothing_or_harm_warns(options, message):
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
