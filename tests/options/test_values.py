"""A bad value is refused by name, before training."""

import math
from typing import get_type_hints

import numpy as np
import pytest

from tests import tiny
from trl_ext import PPOConfig, SlateQConfig
from trl_ext.errors import UsageError
from trl_ext.evaluation import Examiner
from trl_ext.options.rules import unsupported_options
from trl_ext.sft.trainer import WarmStartConfig, WarmStartTrainer
from trl_ext.training.evaluator import load_evaluator

MAY_BE_NEGATIVE = {"max_steps", "num_train_epochs", "max_grad_norm", "entropy_coef", "reward_on_error"}


@pytest.mark.parametrize("config", [PPOConfig, SlateQConfig, WarmStartConfig])
def test_every_number_refuses_what_is_none_of_its_kind(config):
    hints = get_type_hints(config)
    numbers = {name: kind for name, kind in hints.items() if kind in (int, int | None, float, float | None)}
    for name, kind in numbers.items():
        if name in {*unsupported_options(config), "local_rank"}:  # the launcher's
            continue
        values = [math.nan, -math.inf, "1"] + [-1] * (name not in MAY_BE_NEGATIVE)
        values += [1.5] * (kind in (int, int | None))
        values += [None] * (kind in (int, float) and name != "top_k")
        for value in values:
            with pytest.raises(UsageError, match=f"^{name}={value!r} is out of range. Pass a"):
                config(**{name: value})
    assert len(numbers) > 25


@pytest.mark.parametrize(
    ("value", "names"),
    [
        (0, "ref_model_sync_steps ref_model_mixup_alpha pad_to_multiple_of sapo_temperature_pos sapo_temperature_neg"),
        (0, "temperature top_p repetition_penalty num_iterations generation_batch_size steps_per_generation"),
        (0, "per_device_train_batch_size per_device_eval_batch_size adam_epsilon vllm_tensor_parallel_size"),
        (0.2, "delta"),
        (1, "adam_beta1 adam_beta2 reward_weights"),
        (1.5, "gamma top_p min_p top_entropy_quantile ref_model_mixup_alpha vllm_gpu_memory_utilization"),
        (2**32, "seed data_seed vllm_server_port"),
        (math.inf, "temperature entropy_coef beta max_steps reward_on_error"),
        ("-8", "pad_to_multiple_of"),
        ("eight", "pad_to_multiple_of"),
        ([1, math.nan], "reward_weights"),
    ],
)
def test_a_value_past_an_options_limits(value, names):
    for name in names.split():
        with pytest.raises(UsageError, match=f"^{name}=.* is out of range"):
            PPOConfig(**{name: value})


def test_unusual_values_that_make_sense_train(tmp_path):
    options = {"max_steps": 2.0, "adam_beta1": 0, "epsilon": math.inf, "cliprange_value": None, "top_k": None}
    options |= {"entropy_coef": -0.1, "pad_to_multiple_of": "4", "num_iterations": np.int64(2)}
    limits = {"bad_words_ids": ((8,), (15,)), "min_new_tokens": np.int64(3), "no_repeat_ngram_size": np.int64(2)}
    batches = tiny.trained(tmp_path, generation_kwargs=limits, **options).batches
    assert len(batches) == 2 and batches[0]["completion_mask"].all()
    assert not {8, 15} & set(batches[0]["completion_ids"].flatten().tolist())


@pytest.mark.parametrize("option", ["generation_kwargs", "eval_generation_kwargs"])
@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"eos_token_id": 16}, "token 16 in eos_token_id, and the model's ids end at 15"),
        ({"suppress_tokens": [3, 16]}, "token 16 in suppress_tokens"),
        ({"begin_suppress_tokens": [16]}, "token 16 in begin_suppress_tokens"),
        ({"bad_words_ids": [[3], [16, 4]]}, "token 16 in bad_words_ids"),
        ({"suppress_tokens": list(range(15)), "bad_words_ids": [[15]]}, "rules out every token"),
        ({"bad_words_ids": [[]]}, "empty list"),
        ({"eos_token_id": []}, "empty list"),
        ([3], "not a mapping"),
    ],
)
def test_limits_on_tokens_must_fit_the_model(tmp_path, option, limits, message):
    with pytest.raises(UsageError, match=f"^{option}.* {message}"):
        tiny.trainer(tmp_path, **{option: limits})


def test_so_must_those_of_the_warm_start_and_of_predict(tmp_path):
    args = WarmStartConfig(str(tmp_path), eval_generation_kwargs={"bad_words_ids": [[16]]})
    with pytest.raises(UsageError, match="token 16"):
        WarmStartTrainer(tiny.model("t5"), args, tiny.prompts(), Examiner("summary"), None, tiny.tokenizer())
    with pytest.raises(UsageError, match="token 16"):
        load_evaluator(tiny.model(), tiny.tokenizer(), args)
