import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trl_ext import PPOConfig
from trl_ext.errors import UsageError
from trl_ext.verl import from_verl, to_verl

TRAINER = "python3 -m verl.trainer.main_ppo"
SCRIPT = r"""#!/usr/bin/env bash
set -x
export GROUP=4
data=$HOME/sums   # made yesterday
LOSS=(actor_rollout_ref.actor.use_kl_loss=True
      actor_rollout_ref.actor.kl_loss_coef=0.02)

PYTHONUNBUFFERED=1 python3 -m verl.trainer.main_ppo \
    algorithm.adv_estimator=grpo \
    data.train_files="$data/train.parquet" \
    data.val_files="['$data/a.parquet', '$data/b.parquet']" \
    data.train_batch_size=64 \
    data.max_response_length=${LENGTH:-128} \
    actor_rollout_ref.model.path=some/model \
    actor_rollout_ref.actor.optim.lr=2e-6 \
    actor_rollout_ref.actor.ppo_mini_batch_size=16 \
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=8 \
    actor_rollout_ref.actor.fsdp_config.param_offload=False \
    actor_rollout_ref.rollout.n=$GROUP \
    "${LOSS[@]}" \
    algorithm.lam=0.9 \
    custom_reward_function.path=sums.py \
    trainer.logger='["console","tensorboard"]' \
    trainer.project_name='摘要 two; $(words)' \
    trainer.experiment_name=run_$(date +%s) \
    trainer.n_gpus_per_node=2 \
    trainer.save_freq=5 \
    trainer.total_training_steps=10 "$@" 2>&1 | tee log.txt
"""


def test_a_script_becomes_our_options_in_our_units():
    conversion = from_verl(SCRIPT)
    # 64 prompts × 4 make a rollout. A step takes 16 × 4 of them, 32 on each GPU, so a rollout is 4 steps.
    wanted = {"generation_batch_size": 256, "per_device_train_batch_size": 8, "gradient_accumulation_steps": 4}
    wanted |= {"max_steps": 40, "save_steps": 20, "eval_strategy": "no", "num_generations": 4}
    wanted |= {"adv_estimator": "grpo", "use_kl_loss": True, "kl_loss_coef": 0.02, "learning_rate": 2e-6}
    wanted |= {"train_file": "~/sums/train.parquet", "eval_file": "~/sums/a.parquet", "max_completion_length": 128}
    wanted |= {"reward_funcs": ["sums.py:compute_score"], "report_to": ["tensorboard"], "project": "摘要 two; $(words)"}
    assert {name: conversion.options.get(name) for name in wanted} == wanted
    assert conversion.num_processes == 2 and not {"run_name", "lam"} & conversion.options.keys()
    assert {note.partition("=")[0] for note in conversion.not_carried_over} == {
        *("trainer.experiment_name", "algorithm.lam", "data.val_files"),
        "actor_rollout_ref.actor.fsdp_config.param_offload",
    }


@pytest.mark.parametrize(
    "pasted",
    ["\ufeff" + SCRIPT.replace("\n", "\r\n"), f"```bash\n{SCRIPT}```", SCRIPT.replace(" \\\n", " \\  \n")],
    ids=["windows", "fenced", "trailing spaces"],
)
def test_the_way_it_was_pasted_makes_no_difference(pasted):
    assert from_verl(pasted) == from_verl(SCRIPT)


def test_nothing_in_the_text_is_run(tmp_path):
    mark = tmp_path / "ran"
    conversion = from_verl(
        f"touch {mark}; {TRAINER} data.seed=1 data.train_files=$(touch {mark}) data.val_files=`touch {mark}`"
    )
    assert not mark.exists() and sum("needs a shell" in note for note in conversion.not_carried_over) == 2


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("algorithm.adv_estimator=gpg", "only gae"),
        ("actor_rollout_ref.actor.optim.lr=fast", "not a number"),
        ("data.max_prompt_length=1.5", "not a whole number"),
        ("data.shuffle=maybe", "neither True nor False"),
        ("'critic.model.path=${actor_rollout_ref.model.path}'", "another of verl's options"),
        ("actor_rollout_ref.rollout.name=sglang", "only vllm"),
        ("--config-name=mine", "no config file"),
        ("trainer.nnodes=2", "all 16 GPUs"),
        ("some.new_key=1", "no equivalent"),
    ],
)
def test_what_cannot_be_carried_is_listed_with_its_reason(override, reason):
    notes = from_verl(f"{TRAINER} data.seed=1 {override}").not_carried_over
    assert any(note.startswith(override.strip("'")) and reason in note for note in notes), notes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rate: 1e-5", "No verl option"),
        (f"{TRAINER} data.train_files='a", "never closed"),
        (f"{TRAINER} data.seed=1\n{TRAINER} data.seed=2", "2 verl commands"),
        (f"{TRAINER} data.train_batch_size=0", "1 or more"),
        (f"{TRAINER} data.train_batch_size=10 actor_rollout_ref.actor.ppo_mini_batch_size=4", "must divide"),
        ("a=xx\n" + "a=$a$a\n" * 30, "characters"),
    ],
)
def test_a_text_that_is_no_command_is_refused(text, message):
    with pytest.raises(UsageError, match=message):
        from_verl(text)


@given(st.lists(st.sampled_from([*"'\"\\$(){}[]=;#`\n a1", "data.seed=", "data.train_files=", "${a:-", TRAINER + " "])))
def test_any_text_is_converted_or_refused(pieces):
    try:
        conversion = from_verl("".join(pieces))
    except UsageError:
        return
    assert conversion.options["generation_batch_size"] == 1024


@given(
    name=st.text("ab \"'\\${}()=,[];~摘1", min_size=1).filter(str.strip),
    estimator=st.sampled_from(["gae", "grpo", "rloo", "reinforce_plus_plus", "remax"]),
    sizes=st.tuples(*[st.sampled_from([1, 2, 4])] * 4),
    processes=st.sampled_from([1, 2, 8, 16]),
)
def test_our_options_survive_the_way_there_and_back(name, estimator, sizes, processes):
    micro, accumulation, steps, passes = sizes
    options = {"model_name_or_path": "some/model", "run_name": name, "adv_estimator": estimator, "num_generations": 2}
    options |= {"per_device_train_batch_size": 2 * micro, "gradient_accumulation_steps": accumulation}
    options |= {"generation_batch_size": 2 * micro * accumulation * steps * processes, "num_iterations": passes}
    options |= {"max_steps": 3 * steps * passes, "use_kl_in_reward": True, "kl_coef": 0.05, "epsilon_high": 0.28}
    command = to_verl(options, processes)
    assert shlex.split(str(command)) == command.arguments
    back = from_verl(str(command))
    assert {key: back.options[key] for key in options} == options and back.num_processes == processes


def test_an_export_says_our_defaults_where_verls_differ_and_lists_what_it_loses():
    command = to_verl({"model_name_or_path": "some/model", "reward_funcs": ["rouge1"], "missing_eos_penalty": 0.5})
    assert f"algorithm.lam={PPOConfig.lam}" in command.arguments
    notes = " ".join(command.not_carried_over)
    assert "missing_eos_penalty=0.5" in notes and "The reward rouge1" in notes


def test_a_path_from_home_is_quoted_for_hydra():
    assert 'data.train_files="~/a.parquet"' in to_verl({"train_file": "~/a.parquet"}).arguments


def test_clipping_that_is_off_here_is_not_exported_as_a_limit_of_zero():
    command = to_verl({"max_grad_norm": 0, "cliprange_value": None})
    assert not any("grad_clip" in word for word in command.arguments)
    assert {"max_grad_norm", "cliprange_value"} <= {note.partition("=")[0] for note in command.not_carried_over}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"adv_estimator": "sentence_rloo"}, "no adv_estimator"),
        ({"loss_type": "sapo"}, "no loss_type"),
        ({"freeze_encoder": True}, "no encoder-decoder"),
        ({"num_generations": 16, "per_device_train_batch_size": 8, "steps_per_generation": 2}, "whole groups"),
    ],
)
def test_a_run_that_verl_cannot_do_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        to_verl(options)
