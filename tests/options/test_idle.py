"""An option that does nothing is named in a warning, and one that does something is not."""

import warnings

import pytest

from tests import tiny
from tests.options.ppo_runs import KL_LOSS, REUSED, SCRIPTED, PPORun
from tests.options.table import Fresh
from trl_ext import PPOConfig, SlateQConfig
from trl_ext.functional.estimators import ESTIMATORS
from trl_ext.ppo.option_checks import TRL_CHOICES
from trl_ext.scripts.model_options import RewardOptions

OF_THE_LOSS = {"epsilon": 0.001, "epsilon_high": 0.001, "delta": 1.001, "importance_sampling_level": "sequence"}
OF_THE_LOSS |= {"sapo_temperature_pos": 9.0, "vespo_k_neg": 0.5, "off_policy_mask_threshold": 0.0}
OF_THE_LOSS |= {"cliprange_value": 1e-6, "top_entropy_quantile": 0.5}
OF_THE_CREDIT = {"gamma": 0.5, "sentence_gamma": 0.5, "lam": 0.5, "sentence_credit": False, "scale_rewards": "none"}
OF_THE_CREDIT |= {"standardize_rewards": True, "vf_coef": 1.0, "importance_sampling_level": "sequence"}
UNCLIPPED = {"max_grad_norm": 0, "learning_rate": 0.02}
DROPOUT = {"policy": Fresh(lambda _: tiny.model(dropout=0.3)), "disable_dropout": False}
IN_CI = ("cispo reused epsilon", "sapo reused delta", "dapo once epsilon", "rloo sentence_credit")


def cases():
    for loss in TRL_CHOICES["loss_type"]:
        for use, setup in (("once", SCRIPTED), ("reused", REUSED)):
            for name, value in (OF_THE_LOSS | ({"epsilon_high": 1.0} if loss == "cispo" else {})).items():
                yield f"{loss} {use} {name}", setup | {"loss_type": loss}, name, value
    for estimator in (name for name, each in ESTIMATORS.items() if each.function.__module__.startswith("trl_ext")):
        setup = SCRIPTED | {"adv_estimator": estimator, "num_generations": 3}
        setup |= {"given": None} if estimator == "remax" else {}
        setup |= {"use_vllm": True, "vllm_importance_sampling_correction": False} if estimator == "remax" else {}
        for name, value in OF_THE_CREDIT.items():
            yield f"{estimator} {name}", setup, name, value
    for kind in ("k1", "k2", "k3", "k3+", "abs"):
        yield f"{kind} bias", KL_LOSS | {"kl_loss_type": kind}, "use_bias_correction_kl", False
    for estimator in ("gae", "reinforce_plus_plus"):
        yield f"{estimator} dropout", SCRIPTED | DROPOUT | {"adv_estimator": estimator}, "epsilon", 0.001
    yield "vllm vespo", SCRIPTED | {"given": None, "use_vllm": True, "loss_type": "vespo"}, "vespo_k_neg", 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "name", "value"),
    [pytest.param(*case, id=id_, marks=() if id_ in IN_CI else pytest.mark.matrix) for id_, *case in cases()],
)
def test_an_option_is_called_idle_just_when_it_leaves_the_weights_as_they_were(runs, setup, name, value):
    base, changed = (runs.of(PPORun, setup | UNCLIPPED | each) for each in ({}, {name: value}))
    assert (name in changed.idle) == changed.learned_as(base)


VLLM = {"use_vllm": True}


@pytest.mark.parametrize(
    ("config", "options", "name", "value", "needed"),
    [
        (PPOConfig, {"use_kl_in_reward": False}, "kl_coef", 0.1, "use_kl_in_reward"),
        (PPOConfig, {"use_kl_in_reward": True, "kl_coef": 0}, "kl_penalty", "kl", "kl_coef above 0"),
        (PPOConfig, {"use_kl_loss": True, "kl_loss_coef": 0}, "kl_loss_type", "k2", "kl_loss_coef above 0"),
        (PPOConfig, {"vf_coef": 0}, "critic_learning_rate", 0.1, "vf_coef above 0"),
        (PPOConfig, {"loss_type": "sapo"}, "epsilon_high", 0.3, "a loss_type other than sapo"),
        (PPOConfig, {"use_kl_loss": True, "max_steps": 512}, "sync_ref_model", True, "max_steps above"),
        (PPOConfig, {"shuffle_dataset": False}, "data_seed", 1, "shuffle_dataset"),
        (PPOConfig, {"log_completions": True}, "log_unique_prompts", True, "wandb or trackio"),
        (PPOConfig, {}, "vllm_server_port", 1, "use_vllm"),
        (PPOConfig, VLLM, "vllm_server_port", 1, 'vllm_mode="server"'),
        (PPOConfig, VLLM | {"vllm_mode": "server"}, "vllm_max_model_length", 9, 'vllm_mode="colocate"'),
        (
            PPOConfig,
            VLLM | {"vllm_importance_sampling_correction": False},
            "vllm_importance_sampling_clip_min",
            0.5,
            "vllm_importance_sampling_correction",
        ),
        (SlateQConfig, {"gamma": 0}, "n_step", 2, "gamma above 0"),
        (SlateQConfig, {"replay": "prioritized", "priority_alpha": 0}, "priority_beta", 1, "priority_alpha above 0"),
        (SlateQConfig, {"epsilon_start": 0.1}, "exploration_fraction", 1, "epsilon_end other than"),
    ],
)
def test_one_warning_says_what_an_option_waits_for(config, options, name, value, needed):
    with pytest.warns(UserWarning, match=f"^{name}: no effect without {needed}") as caught:
        config(**options, **{name: value})
    assert len(caught) == 1


@pytest.mark.parametrize("loss_type", TRL_CHOICES["loss_type"])
def test_a_loss_with_its_defaults_is_quiet(loss_type):
    with warnings.catch_warnings(action="error"):
        PPOConfig(loss_type=loss_type)


def test_the_earlier_name_of_activation_checkpointing_works():
    with pytest.warns(FutureWarning, match="Use `activation_checkpointing`"):
        assert PPOConfig(use_cpu=True, gradient_checkpointing=True).activation_checkpointing
    assert not PPOConfig(use_cpu=True).activation_checkpointing


def test_the_trainer_names_what_its_rewards_data_and_launch_leave_idle(tmp_path):
    options = {"sentence_credit": False, "sentence_gamma": 0.5, "ds3_gather_for_generation": False}
    options |= {"chat_template_kwargs": {"enable_thinking": False}}
    with pytest.warns(UserWarning, match="no effect without") as caught:
        tiny.trainer(tmp_path, **options)
    assert {str(each.message).partition(":")[0] for each in caught} >= options.keys()


def test_data_seed_orders_a_stream_as_it_does_a_table(tmp_path):
    for data in (tiny.prompts(), tiny.prompts().to_iterable_dataset()):
        orders = []
        for seeds in ({"seed": 1}, {"seed": 2}, {"seed": 2, "data_seed": 1}):
            batch = next(iter(tiny.trainer(tmp_path, data=data, **seeds).get_train_dataloader()))
            orders.append([row["prompt"] for row in batch])
        assert orders[0] == orders[2] != orders[1]


@pytest.mark.parametrize(
    ("reward", "idle"),
    [
        ("rouge1", ["reward_dtype", "reward_max_length"]),
        ("mine.py:score", ["reward_dtype", "reward_max_length"]),
        ("support:runs/checker", ["reward_max_length"]),
        ("entailment", ["reward_max_length"]),
        *((name, []) for name in ("judge:a/b", "a/b", "a/b:POSITIVE")),
    ],
)
def test_the_options_of_reward_models_are_idle_where_no_reward_reads_them(recwarn, reward, idle):
    RewardOptions(reward_funcs=[reward], reward_max_length=64, reward_dtype="bfloat16")
    assert sorted(str(each.message).partition(":")[0] for each in recwarn) == idle
