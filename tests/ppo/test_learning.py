"""Tiny models really learn, under every estimator and both KL options."""

from statistics import mean

import pytest

from tests import tiny
from trl_ext.functional import register_estimator
from trl_ext.functional.estimators import ESTIMATORS

NAMES = list(ESTIMATORS)


def learn(output_dir, kind="gpt2", **options):
    settings = {"max_steps": 40, "per_device_train_batch_size": 32, "num_generations": 4, "lr_scheduler_type": "linear"}
    return tiny.trained(output_dir, kind, **settings | options)


def at_the_end(run, metric):
    return mean(tiny.logged(run, metric)[-10:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "kl_option"), [("gpt2", "use_kl_in_reward"), pytest.param("t5", "use_kl_loss", marks=pytest.mark.matrix)]
)
@pytest.mark.parametrize("name", NAMES)
def test_estimator_lifts_a_model_from_chance(tmp_path, name, kind, kl_option):
    run = learn(tmp_path, kind, adv_estimator=name, **{kl_option: True})
    assert tiny.logged(run, "reward")[0] < 0.2
    assert at_the_end(run, "reward") > 0.8
    assert hasattr(run.model, "critic") == (name == "gae")


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "kl_option"), [("llama", "use_kl_loss"), ("bart", "use_kl_in_reward")])
@pytest.mark.parametrize("name", NAMES)
def test_estimator_runs_with_the_other_kl_option(tmp_path, name, kind, kl_option):
    run = learn(tmp_path, kind, adv_estimator=name, max_steps=2, **{kl_option: True})
    first, second = tiny.logged(run, "kl")
    assert first == 0 != second


@pytest.mark.slow
@pytest.mark.parametrize(("switch", "coefficient"), [("use_kl_in_reward", "kl_coef"), ("use_kl_loss", "kl_loss_coef")])
def test_a_larger_coefficient_ends_with_a_smaller_kl(tmp_path, switch, coefficient):
    runs = [learn(tmp_path, **{switch: True, coefficient: value}) for value in (0.01, 1.0, 10.0)]
    small, middle, large = (at_the_end(run, "kl") for run in runs)
    assert small > middle + 0.1 and middle > large


@pytest.mark.slow
@pytest.mark.matrix
def test_the_adaptive_controller_ends_near_its_target(tmp_path):
    control = {"use_kl_in_reward": True, "kl_coef": 0.3, "kl_ctrl": "adaptive", "target_kl": 0.5, "kl_horizon": 256}
    kl = tiny.logged(learn(tmp_path, max_steps=140, **control), "kl")
    assert mean(kl[:30]) < 0.25  # the first coefficient is too high; later, KL swings around the target
    assert mean(kl[-80:]) == pytest.approx(0.5, rel=0.25)


def test_the_entropy_bonus_keeps_the_policy_wide(tmp_path):
    without, with_bonus = (learn(tmp_path, max_steps=20, entropy_coef=weight) for weight in (0, 2))
    assert at_the_end(with_bonus, "entropy") > at_the_end(without, "entropy") + 1


@pytest.mark.slow
def test_a_users_estimator_is_picked_by_name(tmp_path):
    register_estimator("above_the_mean")(lambda inputs: (inputs.totals - inputs.totals.mean())[:, None])
    run = learn(tmp_path, adv_estimator="above_the_mean")
    del ESTIMATORS["above_the_mean"]
    assert at_the_end(run, "reward") > 0.8
