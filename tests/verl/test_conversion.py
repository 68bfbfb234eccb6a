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
        ("trainer.n_gpus_per_node=6", "6 GPUs cannot share 256 completions evenly. 4 do"),
        ("algorithm.filter_groups.enable=True", "there is a limit here"),
        ("actor_rollout_ref.actor.optim.betas=[0.9]", "not two numbers"),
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
    assert not any("clip_grad" in word for word in command.arguments)
    assert {"max_grad_norm", "cliprange_value"} <= {note.partition("=")[0] for note in command.not_carried_over}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"adv_estimator": "my_own", "num_generations": 2}, "no adv_estimator"),
        ({"loss_type": "vespo"}, "no loss_type"),
        ({"freeze_encoder": True}, "no encoder-decoder"),
        ({"num_generations": 16, "per_device_train_batch_size": 8, "steps_per_generation": 2}, "whole groups"),
    ],
)
def test_a_run_that_verl_cannot_do_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        to_verl(options)


def test_the_summarizers_defaults_go_to_verl_as_its_nearest_with_a_note():
    keys, notes = exported(adv_estimator="sentence_rloo", max_completion_length=None)
    assert keys["algorithm.adv_estimator"] == "rloo" and "which makes this rloo" in notes[0]
    assert f"It will be {keys.get('data.max_response_length', 512)}." in notes[1]


def exported(launch=None, **options):
    command = to_verl(options, accelerate_config=launch)
    return dict(word.split("=", 1) for word in command.arguments[3:]), command.not_carried_over


def imported(overrides):
    """`@` stands for `actor_rollout_ref.`."""
    return from_verl(f"{TRAINER} {overrides.replace('@', 'actor_rollout_ref.')}")


OVERLONG = "reward_kwargs.overlong_buffer_cfg"
# verl's config at 1dda039b takes the earlier spellings without a word, and reads only these.
SPELLINGS = {
    "custom_reward_function.path=a.py": "reward.custom_reward_function.path=a.py",
    "custom_reward_function.name=f": "reward.custom_reward_function.name=f",
    "reward_model.reward_manager=dapo": "reward.reward_manager.name=dapo",
    f"+reward_model.{OVERLONG}.enable=True": f"+reward.{OVERLONG}.enable=True",
    f"+reward_model.{OVERLONG}.len=9": f"+reward.{OVERLONG}.len=9",
    "actor_rollout_ref.actor.grad_clip=0.3": "actor_rollout_ref.actor.optim.clip_grad=0.3",
}


def test_both_spellings_are_imported_and_the_one_that_verl_reads_is_exported():
    earlier, current = imported(" ".join(SPELLINGS)), imported(" ".join(SPELLINGS.values()))
    wanted = {"reward_funcs": ["a.py:f"], "reward_manager": "dapo", "overlong_buffer_length": 9, "max_grad_norm": 0.3}
    assert earlier == current and wanted.items() <= current.options.items()
    arguments = set(to_verl(current.options, 8).arguments)
    assert {*SPELLINGS.values(), "critic.optim.clip_grad=0.3"} <= arguments and not arguments & SPELLINGS.keys()


def test_a_group_of_one_is_pointed_out_where_the_trainer_will_refuse_it():
    for estimator, is_noted in (("grpo", True), ("remax", False)):
        notes = imported(f"algorithm.adv_estimator={estimator}").not_carried_over
        assert any("Set num_generations" in note for note in notes) == is_noted


def test_of_two_spellings_the_one_that_verl_reads_wins():
    conversion = imported("@actor.optim.clip_grad=0.3 @actor.grad_clip=2")
    assert conversion.options["max_grad_norm"] == 0.3
    assert conversion.not_carried_over[0].startswith("actor_rollout_ref.actor.grad_clip=2: ")


@pytest.mark.parametrize(
    ("options", "overrides"),
    [
        # One step a rollout. verl numbers rollouts from 1, and trains the policy from the one that is named.
        ({"critic_warmup": 2}, "trainer.critic_warmup=3"),
        ({"adv_estimator": "remax"}, "trainer.use_v1=False @rollout.agent.num_workers=8"),
        ({"loss_type": "cispo", "epsilon_high": 1.2}, "@actor.policy_loss.loss_mode=cispo @actor.clip_ratio_high=0.2"),
        ({"loss_type": "sapo", "sapo_temperature_neg": 2.0}, "@actor.policy_loss.loss_mode=sapo @actor.tau_neg=2.0"),
        ({"loss_type": "dr_grpo", "max_completion_length": 70}, "@actor.loss_scale_factor=70"),
        ({"adam_beta2": 0.95}, "@actor.optim.betas=[0.9,0.95] critic.optim.betas=[0.9,0.95]"),
        ({"chat_template_kwargs": {"think": False}}, "+data.apply_chat_template_kwargs.think=False"),
        ({"reward_funcs": ["a/b"]}, "reward.reward_model.model_path=a/b reward.reward_model.rollout.name=vllm"),
        ({"eval_temperature": 0.5, "seed": 3}, "@rollout.val_kwargs.temperature=0.5 @rollout.seed=3 data.seed=3"),
        (
            {"use_vllm": True},
            "algorithm.rollout_correction.rollout_is=token algorithm.rollout_correction.rollout_is_threshold=3.0",
        ),
    ],
)
def test_an_option_goes_to_its_keys_in_verls_units_and_comes_back(options, overrides):
    command = to_verl(options)
    assert set(overrides.replace("@", "actor_rollout_ref.").split()) <= set(command.arguments)
    assert options.items() <= from_verl(str(command)).options.items()


def test_dynamic_sampling_becomes_verls_filter_of_groups():
    overrides, notes = exported(adv_estimator="grpo", dynamic_sampling_rounds=2)
    assert (overrides["algorithm.filter_groups.enable"], overrides["algorithm.filter_groups.metric"]) == ("True", "acc")
    assert any(note.startswith("dynamic_sampling_rounds=2: ") and "no limit" in note for note in notes)
    back = imported("algorithm.filter_groups.enable=True algorithm.filter_groups.max_num_gen_batches=3")
    assert back.options["dynamic_sampling_rounds"] == 2


@pytest.mark.parametrize(
    ("options", "note", "absent"),
    [
        ({"launch": "deepspeed_zero3"}, "accelerate_config=deepspeed_zero3: verl shards with FSDP", "strategy"),
        ({"use_vllm": False}, "use_vllm=False: verl cannot sample with transformers", "rollout_is"),
        (
            {"use_vllm": True, "vllm_importance_sampling_mode": "sequence_mask"},
            "vllm_importance_sampling_mode=sequence_mask: ",
            "rollout_is",
        ),
        ({"sft_coef": 0.1}, "sft_coef=0.1: verl's PPO has no supervised loss", "sft"),
        ({"critic_lam": 1.0}, "critic_lam=1.0: verl has one lambda", "critic.lam"),
        ({"keep_sampling_mask": True, "top_k": 5}, "keep_sampling_mask=True: ", "mask"),
        ({"reward_manager": "prime"}, "reward_manager=prime: ", "reward_manager"),
        ({"reward_funcs": ["a/b", "a.py"]}, "The reward a/b: ", "reward_model"),
        ({"reward_funcs": ["process:a/b"]}, "The reward process:a/b: ", "reward_model"),
        ({"reward_funcs": ["ranker:runs/a"]}, "The reward ranker:runs/a: ", "reward_model"),
        ({"reward_funcs": ["a/b:toxic"]}, "The reward a/b:toxic: ", "reward_model"),
        ({"reward_funcs": ["mine.score"]}, "The reward mine.score: ", "reward_model"),
        ({"truncation": "right"}, "truncation=right: verl cuts the start", "truncation"),
        ({"delta": 1.0}, "delta=1.0: ", "clip_ratio_c"),
        ({"dynamic_sampling_rounds": 1, "reward_funcs": ["a/b"]}, "dynamic_sampling_rounds=1: ", "filter_groups"),
    ],
)
def test_a_choice_that_verl_cannot_express_gets_a_note_and_no_key(options, note, absent):
    overrides, notes = exported(**options)
    assert any(each.startswith(note) for each in notes), notes
    assert not any(absent in key for key in overrides)


def test_a_choice_that_verl_shares_gets_no_note():
    overrides, notes = exported("fsdp2", critic_lam=0.5, lam=0.5, bf16=True)
    assert overrides["actor_rollout_ref.actor.strategy"] == overrides["critic.strategy"] == "fsdp2"
    assert not any(note.startswith(("accelerate_config", "critic_lam", "bf16")) for note in notes)


def test_gspo_is_imported_with_the_mean_that_verl_takes_whatever_it_is_told():
    conversion = imported("@actor.policy_loss.loss_mode=gspo @actor.loss_agg_mode=token-mean")
    assert (conversion.options["loss_type"], conversion.options["importance_sampling_level"]) == ("grpo", "sequence")
    assert any("loss_agg_mode=token-mean: " in note for note in conversion.not_carried_over)


@pytest.mark.parametrize(("machines", "gpus", "config"), [(1, 1, "single_gpu"), (1, 8, "fsdp2"), (2, 8, "multi_node")])
def test_several_gpus_shard_the_model_as_in_verl(machines, gpus, config):
    command = f"python3 -m verl.trainer.main_ppo trainer.nnodes={machines} trainer.n_gpus_per_node={gpus}"
    assert from_verl(command).accelerate_config == config


@pytest.mark.parametrize("name", ["content", "coverage", "support", "support:runs/checker", "entailment"])
def test_a_built_in_reward_is_not_exported_as_a_reward_model(name):
    command = to_verl({"model_name_or_path": "some/model", "reward_funcs": [name]})
    assert "reward_model" not in str(command).replace("reward_model.enable=False", "")
    assert f"The reward {name}:" in " ".join(command.not_carried_over)
