import pytest
import torch

from tests import tiny
from trl_ext.errors import warn_once


def always_one(completions, **_):
    return [1.0] * len(completions)


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"learning_rate": 0.0}, "learning rate is 0"),
        ({"critic_warmup": 2}, "critic_warmup lasts all 2 steps"),
        ({"reward_weights": [0.0]}, "the weight 0"),
        ({"top_k": 1, "adv_estimator": "rloo"}, "top_k=1"),
        ({"mask_truncated_completions": True, "generation_kwargs": {"min_new_tokens": 4}}, "was cut off"),
        ({"rewards": always_one, "adv_estimator": "rloo", "max_steps": 3}, "3 rollouts in a row"),
        ({"max_steps": 3}, None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_run_warns_just_when_its_policy_stays_as_it_was(tmp_path, caplog, options, warning):
    warn_once.cache_clear()
    run = tiny.trained(tmp_path, "llama", **options)
    has_moved = bool(tiny.changed(tiny.weights(tiny.model("llama")), tiny.weights(run.model, True)))
    said = "\n".join(record.getMessage() for record in caplog.records if record.name.startswith("trl_ext"))
    assert (warning in said and not has_moved) if warning else (has_moved and not said)


def by_prompt(prompts, **_):
    return [len(prompt) + prompt.count("a") for prompt in prompts]


def noise(completion_ids, **_):
    return torch.rand(len(completion_ids)).tolist()


@pytest.mark.parametrize(
    ("options", "warning", "is_given"),
    [
        ({"learning_rate": 1e-6}, "Try ten times the learning_rate of 1e-06", True),
        ({"learning_rate": 1e-2}, "hardly moved", False),
        ({"rewards": noise}, "The critic explains nothing", True),
        ({"rewards": by_prompt, "num_generations": 4, "critic_uses_group": True}, "The critic explains nothing", False),
    ],
)
def test_a_long_run_names_the_option_behind_a_policy_or_critic_that_lags(tmp_path, caplog, options, warning, is_given):
    tiny.trained(tmp_path, "llama", max_steps=40, use_kl_in_reward=True, lam=1.0, **options)
    assert (warning in caplog.text) == is_given
