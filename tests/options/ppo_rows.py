"""A row for each option of `PPOConfig`: ours, and those that `GRPOConfig` adds to `TrainingArguments`."""

import math
import os

import torch

from tests import tiny
from tests.options import ppo_runs as setups
from tests.options.ppo_runs import (
    ADAPTIVE,
    CUT_OFF,
    DIE,
    EPISODES,
    EVALUATED,
    GROUP,
    KL_LOSS,
    KL_REWARD,
    LOGGED,
    LONG,
    NLPO,
    PLAIN,
    PROMPTED,
    REUSED,
    SAMPLED,
    SAVED,
    SCRIPTED,
    SERVER,
    SHORT,
    SYNCED,
    VLLM,
)
from tests.options.table import CoveredBy, Effect, Fresh, Refused, close
from trl_ext.options.rules import unsupported_options
from trl_ext.ppo import PPOConfig


def pays(*expected):
    return lambda run: close(run.of(LONG, "token_rewards"), expected)


def returns(*expected):
    return lambda run: close(run.of(LONG, "returns"), expected)


def draws(words):
    return lambda run: run.words - {"</s>"} == set(words.split())


def reads(prompt):
    return lambda run: set(run.texts("prompt")) == {prompt}


def logs(name, expected):
    """The last log holds `expected`, or what that function of the run gives."""
    return lambda run: close(run.logged(name)[-1:], [expected(run) if callable(expected) else expected])


def loses(per_token, dim=None):
    return logs("policy_loss", lambda run: run.mean(per_token(run), dim).mean())


def adds_to_the_loss(term):
    return logs("loss", lambda run: run.base.logged("loss")[-1] + term(run))


def clipped(run, low=0.2, high=0.2, cap=math.inf, ratio=None):
    ratio, advantages = run.ratio if ratio is None else ratio, run.last["advantages"]
    return -torch.minimum(ratio.clamp(max=cap) * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


def by_sign(run, positive, negative):
    return torch.where(run.last["advantages"] > 0, positive, negative)


def sapo(*temperatures):
    def per_token(run):
        temperature = by_sign(run, *temperatures)
        return -torch.sigmoid(temperature * (run.ratio - 1)) * 4 / temperature * run.last["advantages"]

    return loses(per_token, dim=1)


def vespo(powers=(2.0, 3.0), decays=(3.0, 2.0)):
    def per_token(run):
        ratio = (run.ratio ** run.last["completion_mask"]).prod(1, keepdim=True)
        weight = ratio ** by_sign(run, *powers) * (by_sign(run, *decays) * (1 - ratio)).exp()
        return -weight * run.last["advantages"] * run.logps

    return loses(per_token)


def by_sequence(run):
    return clipped(run, ratio=run.mean(run.ratio.log(), 1).exp()[:, None])


def where_unsure(run):
    entropies = run.watcher.entropies[-1]
    return clipped(run) * (entropies > entropies[run.last["completion_mask"].bool()].quantile(0.5) - 1e-6)


def unless_stale(run):
    return clipped(run) * ((run.last["advantages"] >= 0) | (run.mean(-run.ratio.log(), 1) <= 0)[:, None])


def corrected(low=0.0, high=3.0):
    return loses(lambda run: clipped(run) * (run.logps - setups.SERVERS_LOGP).exp().clamp(low, high))


def masked(high):
    def weights(run):
        ratios = (run.logps - setups.SERVERS_LOGP).exp()
        return ratios * (ratios <= high)

    return loses(lambda run: clipped(run) * weights(run))


def k3(run):
    return (-run.from_reference).expm1() + run.from_reference


def charges(estimate):
    """The second rollout's total, -1 + 1 + 1 before KL."""
    return lambda run: close(run.last["token_rewards"].sum(), 1 - (estimate(run) * run.last["completion_mask"]).sum())


def reaches_vllm(setup, setting, value):
    return Effect(setup, value, lambda run: getattr(run.trainer.vllm_generation, setting) == value)


def has_synced(*expected):
    return lambda run: [abs(kl) < 1e-6 for kl in run.logged("kl")[1:]] == list(expected)


_SAPO, _VESPO = REUSED | {"loss_type": "sapo"}, REUSED | {"loss_type": "vespo", "learning_rate": 0.02}
_LONG_RETURNS = SCRIPTED | {"lam": 1.0}
_DAPO = SCRIPTED | {"reward_manager": "dapo"}
_PRIME = SCRIPTED | {"rewards": setups.process_id}
_CHAT = PLAIN | {"data": setups.rows([{"role": "user", "content": "a"}]), "given": EVALUATED["given"]}
_TEMPLATE = "{{ messages[0].content }} {{ ending }}"

SAMPLING = {
    "temperature": Effect(
        DIE, 0.5, lambda run: close(run.chance_of_cat(), 0.25 / 0.365) and run.texts() != run.base.texts()
    ),
    "top_k": Effect(DIE, 2, draws("cat dog")),
    "top_p": Effect(DIE, 0.4, draws("cat")),
    "min_p": Effect(DIE, 0.5, draws("cat dog")),
    "repetition_penalty": Effect(DIE, 50.0, lambda run: all(len(set(t.split())) == 3 for t in run.texts())),
    "generation_kwargs": Effect(DIE, {"suppress_tokens": tiny.ids("cat")}, draws("dog a")),
    "max_completion_length": Effect(DIE, 1, logs("completions/max_length", 1)),
    "keep_sampling_mask": Effect(DIE | {"top_k": 2}, True, lambda run: close(run.chance_of_cat(), 0.5 / 0.8)),
    "nlpo_top_p": Effect(NLPO, 0.7, draws("cat dog")),
    "nlpo_min_tokens": Effect(NLPO, 2, draws("cat dog")),
    "nlpo_refresh_rollouts": Effect(
        NLPO | {"policy": "bart", "max_steps": 2, "learning_rate": 0.1},
        1,
        lambda run: run.texts() == run.base.texts() and run.texts(step=1) != run.base.texts(step=1),
    ),
    "num_generations": Effect(PLAIN, 4, lambda run: len(set(run.texts("prompt"))) == 2),
    "generation_batch_size": Effect(PLAIN | {"max_steps": 2}, 16, lambda run: len(run.logged("reward")) == 1),
    "steps_per_generation": Effect(PLAIN | {"max_steps": 2}, 2, lambda run: len(run.logged("reward")) == 1),
    "num_iterations": Effect(PLAIN | {"max_steps": 2}, 2, lambda run: run.texts(step=1) == run.texts()),
    "shuffle_dataset": Effect(PLAIN, False, lambda run: set(run.texts("prompt")) == set(tiny.prompts(8)["prompt"])),
    "pad_to_multiple_of": Effect(
        PLAIN, 7, lambda run: run.first["prompt_ids"].shape == run.first["completion_ids"].shape == (8, 7)
    ),
    "max_turns": Effect(EPISODES, 2, logs("turns", 2)),
    "max_tool_calling_iterations": CoveredBy("ppo/test_tools.py", "test_the_limits_on_tools_reach_a_run"),
    "tool_timeout": CoveredBy("ppo/test_tools.py", "test_the_limits_on_tools_reach_a_run"),
    "max_tool_reply_length": CoveredBy("ppo/test_tools.py", "test_the_limits_on_tools_reach_a_run"),
    "keep_history": Effect(
        EPISODES | {"generation_kwargs": {"suppress_tokens": [i for i in range(16) if i not in (8, 9)]}},
        False,
        lambda run: close(
            *run.first["old_per_token_logps"][:, [6, 12]].exp().amax(0), 1e-6
        ),  # turns 2 and 3 read alike
    ),
    "per_device_sampling_batch_size": CoveredBy(
        "ppo/test_memory.py", "test_sampling_in_smaller_batches_makes_the_same_rollout"
    ),
    "ds3_gather_for_generation": CoveredBy(
        "distributed/test_ranks.py", "test_ranks_whose_completions_end_at_1_and_20_tokens_finish"
    ),
}

PROMPTS = {
    "prompt_template": Effect(PROMPTED, "yes {prompt} no", reads("yes a b c d no")),
    "system_prompt": Effect(PROMPTED, "yes", reads("yes a b c d")),
    "max_prompt_length": Effect(PROMPTED | {"truncation": "left"}, 2, reads("c d")),
    "truncation": Effect(PROMPTED | {"truncation": "left", "max_prompt_length": 2}, "right", reads("a b")),
    "chat_template_kwargs": Effect(_CHAT, {"chat_template": _TEMPLATE, "ending": "yes"}, reads("a yes")),
}

EVALUATION = {
    "num_generations_eval": Effect(EVALUATED, 2, lambda run: run.logged("eval_pass@2")),
    "eval_temperature": Effect(EVALUATED, 1.0, lambda run: run.predicted_words == {"cat", "dog", "a"}),
    "eval_top_k": Effect(SAMPLED, 2, lambda run: run.predicted_words == {"cat", "dog"}),
    "eval_top_p": Effect(SAMPLED, 0.4, lambda run: run.predictions == {"cat cat cat"}),
    "eval_max_completion_length": Effect(EVALUATED, 2, lambda run: run.predictions == {"cat cat"}),
    "eval_generation_kwargs": Effect(
        EVALUATED, {"bad_words_ids": [tiny.ids("cat cat")]}, lambda run: run.predictions == {"cat dog cat"}
    ),
    # Greedy decoding takes the cat, after which little is left.
    "eval_num_beams": Effect(
        EVALUATED | {"eval_generation_kwargs": {"bad_words_ids": [tiny.ids("cat cat"), tiny.ids("cat dog")]}},
        4,
        lambda run: run.predictions == {"dog dog cat"},
    ),
}

REWARDS = {
    "reward_weights": Effect(SCRIPTED, [3.0], pays(0, 3, 0, -6, 0)),
    "sentence_credit": Effect(SCRIPTED, False, pays(0, 0, 0, 0, -1)),
    "step_unit": Effect(SCRIPTED, "line", lambda run: sum(map(bool, run.of(LONG, "token_rewards"))) == 1),
    "step_separator": CoveredBy("rewards/test_steps.py", "test_generate_and_step_use_the_same_steps"),
    "reward_clip": Effect(SCRIPTED, 0.5, pays(0, 0.5, 0, -1, 0)),
    "standardize_rewards": Effect(SCRIPTED, True, lambda run: close(run.total(LONG), -(4 / 3) / (4 / 3) ** 0.5)),
    "missing_eos_penalty": Effect(SCRIPTED, 3.0, lambda run: (run.total(CUT_OFF), run.total(SHORT)) == (-2, 1)),
    "mask_truncated_completions": Effect(SCRIPTED, True, lambda run: not any(run.of(CUT_OFF, "tool_mask"))),
    "reward_manager": Effect(_PRIME, "prime", lambda run: run.total(SHORT) != os.getpid()),
    "reward_workers": CoveredBy("options/test_effects.py", "test_reward_workers_is_the_number_of_processes"),
    "reward_timeout": CoveredBy("rewards/test_managers.py", "test_a_failing_scorer_stops_the_run_or_takes_the_default"),
    "reward_on_error": Effect(
        SCRIPTED | {"rewards": setups.failing, "reward_on_error": 0.0}, -5.0, pays(0, 0, 0, 0, -5)
    ),
    "overlong_buffer_length": Effect(_DAPO, 4, lambda run: run.total(SHORT) == 0.75),
    "overlong_penalty_factor": Effect(_DAPO, 3.0, pays(0, 1, 0, -2, -3)),
}

CREDIT = {
    "adv_estimator": Effect(GROUP, "rloo", lambda run: close(run.of(SHORT, "advantages"), [1, 1])),
    "scale_rewards": Effect(GROUP, "none", lambda run: close(run.of(SHORT, "advantages"), [2 / 3] * 2)),
    "gamma": Effect(_LONG_RETURNS, 0.5, returns(0.25, 0.5, -1, -2, 0)),
    "sentence_gamma": Effect(_LONG_RETURNS, 0.25, returns(0.5, 0.5, -2, -2, 0)),
    "lam": Effect(SCRIPTED, 0.0, returns(0, 1, 0, -2, 0)),
    "critic_lam": Effect(
        SCRIPTED,
        0.0,
        lambda run: returns(0, 1, 0, -2, 0)(run) and close(run.of(LONG, "advantages"), run.base.of(LONG, "advantages")),
    ),
    "sft_coef": CoveredBy("ppo/test_remedies.py", "test_the_supervised_loss_is_the_references_cross_entropy"),
    **dict.fromkeys(
        ("sft_steps", "sft_learning_rate"),
        CoveredBy("ppo/test_supervised.py", "test_it_equals_the_two_trainers_one_after_the_other"),
    ),
    "critic_uses_group": CoveredBy("ppo/test_word_credit.py", "test_in_a_run_the_group_removes_what_a_prompt_explains"),
    "word_credit": CoveredBy("ppo/test_word_credit.py", "test_advantages_lean_toward_the_words_that_match"),
    "dynamic_sampling_rounds": CoveredBy("ppo/test_remedies.py", "test_flat_groups_give_way_to_others"),
}

KL = {
    "use_kl_in_reward": Effect(
        KL_REWARD | {"use_kl_in_reward": False},
        True,
        lambda run: (
            charges(lambda run: 0.5 * run.from_reference)(run) and not close(run.last["token_rewards"].sum(), 1)
        ),
    ),
    "kl_coef": Effect(KL_REWARD, 2.0, charges(lambda run: 2 * run.from_reference)),
    "kl_penalty": Effect(KL_REWARD, "abs", charges(lambda run: 0.5 * run.from_reference.abs())),
    # Far from its target, the coefficient moves by 20% over a horizon. A rollout is 3 completions.
    "kl_ctrl": Effect(ADAPTIVE | {"kl_ctrl": "fixed"}, "adaptive", logs("kl_coef", 0.5 * 0.9 * 0.9)),
    "kl_horizon": Effect(ADAPTIVE, 3, logs("kl_coef", 0.5 * 0.8 * 0.8)),
    "target_kl": Effect(ADAPTIVE | {"kl_penalty": "abs"}, 1e-6, logs("kl_coef", 0.5 * 0.9 * 1.1)),
    "use_kl_loss": Effect(KL_LOSS | {"use_kl_loss": False}, True, logs("kl_loss", lambda r: r.mean(k3(r) * r.ratio))),
    "kl_loss_coef": Effect(KL_LOSS, 2.0, adds_to_the_loss(lambda run: 1.5 * run.logged("kl_loss")[-1])),
    "beta": Effect(
        REUSED, 2.0, lambda run: run.logged("kl_loss") and adds_to_the_loss(lambda r: 2 * r.logged("kl_loss")[-1])(run)
    ),
    "kl_loss_type": Effect(KL_LOSS, "k2", logs("kl_loss", lambda run: run.mean(run.from_reference**2 / 2))),
    "use_bias_correction_kl": Effect(KL_LOSS, False, logs("kl_loss", lambda run: run.mean(k3(run)))),
    "sync_ref_model": Effect(SYNCED | {"sync_ref_model": False}, True, has_synced(True, True)),
    "ref_model_sync_steps": Effect(SYNCED, 2, has_synced(False, True)),
    "ref_model_mixup_alpha": Effect(SYNCED, 0.5, has_synced(False, False)),
}

LOSS = {
    "loss_type": Effect(REUSED, "grpo", loses(clipped, dim=1)),
    "epsilon": Effect(REUSED, 0.01, loses(lambda run: clipped(run, 0.01, 0.01))),
    "epsilon_high": Effect(REUSED, 0.01, loses(lambda run: clipped(run, high=0.01))),
    "delta": Effect(REUSED, 1.01, loses(lambda run: clipped(run, cap=1.01))),
    "sapo_temperature_pos": Effect(_SAPO, 3.0, sapo(3.0, 1.05)),
    "sapo_temperature_neg": Effect(_SAPO, 3.0, sapo(1.0, 3.0)),
    "vespo_k_pos": Effect(_VESPO, 1.0, vespo(powers=(1.0, 3.0))),
    "vespo_k_neg": Effect(_VESPO, 1.0, vespo(powers=(2.0, 1.0))),
    "vespo_lambda_pos": Effect(_VESPO, 1.0, vespo(decays=(1.0, 2.0))),
    "vespo_lambda_neg": Effect(_VESPO, 1.0, vespo(decays=(3.0, 1.0))),
    "importance_sampling_level": Effect(REUSED, "sequence", loses(by_sequence)),
    "top_entropy_quantile": Effect(REUSED, 0.5, loses(where_unsure)),
    "off_policy_mask_threshold": Effect(REUSED, 0.0, loses(unless_stale)),
    "entropy_coef": Effect(SCRIPTED, 0.5, adds_to_the_loss(lambda run: -0.5 * run.mean(run.watcher.entropies[-1]))),
    "router_aux_loss_coef": Effect(
        PLAIN | {"policy": Fresh(setups.experts), "router_aux_loss_coef": 0.5},
        2.0,
        adds_to_the_loss(lambda run: 1.5 * run.logged("aux_loss")[0]),
    ),
    "learning_rate": Effect(SCRIPTED, 0.3, lambda run: close(run.moved(), 3 * run.base.moved())),
    "max_policy_drift": Effect(
        REUSED | {"num_iterations": 3, "max_steps": 3}, 1e-6, lambda run: run.logged("skipped_updates") == [0, 0, 1]
    ),
}

MODELS = {
    "vf_coef": Effect(SCRIPTED, 2.1, adds_to_the_loss(lambda run: 2 * run.logged("value_loss")[0])),
    # Values that can barely move are as wrong as before the first step.
    "cliprange_value": Effect(
        REUSED, 1e-6, lambda run: run.logged("value_loss")[1] > run.logged("value_loss")[0] - 1e-4
    ),
    "critic_learning_rate": Effect(
        SCRIPTED,
        0.3,
        lambda run: close([run.moved("critic"), run.moved()], [3 * run.base.moved("critic"), run.base.moved()]),
    ),
    "critic_warmup": Effect(SCRIPTED, 1, lambda run: run.moved() == 0 < run.moved("critic")),
    "critic_model_name_or_path": Effect(
        PLAIN,
        Fresh(lambda folder: tiny.saved(folder / "critic", tiny.classifier())),
        lambda run: run.first["values"].any(),  # a reward model's scores, where a new head gives 0
    ),
    "freeze_encoder": Effect(PLAIN | {"policy": "t5"}, True, lambda run: run.moved("encoder.") == 0 < run.moved()),
    "disable_dropout": Effect(
        PLAIN | {"policy": Fresh(lambda _: tiny.model(dropout=0.5))},
        False,
        lambda run: run.logged("approx_kl")[0] > 1e-4,
    ),
    "model_init_kwargs": Effect(
        SAVED, {"attn_implementation": "eager"}, lambda run: run.model.config._attn_implementation == "eager"
    ),
    "trust_remote_code": Effect(
        PLAIN | {"policy": Fresh(setups.with_own_code)}, True, lambda run: type(run.model).__name__ == "Own"
    ),
    "bf16": Effect(SCRIPTED, True, lambda run: not run.learned_as(run.base) and run.learned_as(run.base, 1e-3)),
}

FILES = {
    "num_logged_samples": Effect(SCRIPTED, 2, lambda run: len(run.lines("sentence_scores.jsonl")) == 2),
    "log_completions": Effect(SCRIPTED, True, lambda run: list(run.folder.glob("completions/*.parquet"))),
    "num_completions_to_print": Effect(
        LOGGED, 1, lambda run: 3 * run.printed.count("a b  ") == run.base.printed.count("a b  ") > 0
    ),
    "log_unique_prompts": Effect(LOGGED | {"report_to": "wandb"}, True, lambda run: len(run.wandb_rows) == 1),
    "log_completions_hub_repo": Effect(
        LOGGED, "me/logs", lambda run: [call.kwargs["repo_id"] for call in run.hub.call_args_list] == ["me/logs"]
    ),
    "resume_from_checkpoint": CoveredBy(
        "training/test_saving.py", "test_resuming_is_exact_within_a_rollout_between_two_and_in_a_later_epoch"
    ),
    "gradient_checkpointing": CoveredBy(
        "options/test_idle.py", "test_the_earlier_name_of_activation_checkpointing_works"
    ),
    "keep_model": CoveredBy("scripts/test_outcome.py", "test_the_last_is_kept_if_asked_and_a_rate_of_0_is_unclear"),
    "overwrite_output_dir": CoveredBy(
        "training/test_saving.py", "test_a_folder_that_holds_a_run_is_overwritten_only_when_asked"
    ),
}

# No vLLM runs here: an engine's setting must arrive at TRL's wrapper of it.
ENGINE = {
    "use_vllm": Effect(VLLM | {"use_vllm": False}, True, lambda run: set(run.texts()) == {LONG, SHORT, CUT_OFF}),
    "vllm_mode": reaches_vllm(VLLM, "mode", "server"),
    "vllm_model_impl": reaches_vllm(VLLM, "model_impl", "transformers"),
    "vllm_enable_sleep_mode": reaches_vllm(VLLM, "enable_sleep_mode", True),
    "vllm_gpu_memory_utilization": reaches_vllm(VLLM, "gpu_memory_utilization", 0.5),
    "vllm_max_model_length": reaches_vllm(VLLM, "max_model_length", 64),
    "vllm_tensor_parallel_size": reaches_vllm(VLLM, "tensor_parallel_size", 2),
    "vllm_structured_outputs_regex": reaches_vllm(
        VLLM | {"vllm_importance_sampling_correction": False}, "structured_outputs_regex", "cat"
    ),
    "vllm_server_base_url": reaches_vllm(SERVER, "server_base_url", "http://server.invalid"),
    "vllm_server_host": reaches_vllm(SERVER, "server_host", "server.invalid"),
    "vllm_server_port": reaches_vllm(SERVER, "server_port", 1),
    "vllm_server_timeout": reaches_vllm(SERVER, "server_timeout", 1.0),
    "vllm_group_port": reaches_vllm(SERVER, "group_port", 1),
    "vllm_importance_sampling_correction": Effect(VLLM, False, loses(clipped)),
    "vllm_importance_sampling_mode": Effect(
        VLLM | {"vllm_importance_sampling_clip_max": 1.2}, "token_mask", masked(1.2)
    ),
    "vllm_importance_sampling_clip_max": Effect(VLLM, 1.2, corrected(high=1.2)),
    "vllm_importance_sampling_cap": Effect(VLLM, 1.2, corrected(high=1.2)),
    "vllm_importance_sampling_clip_min": Effect(VLLM, 1.3, corrected(low=1.3)),
}

ROWS = SAMPLING | PROMPTS | EVALUATION | REWARDS | CREDIT | KL | LOSS | MODELS | FILES | ENGINE
ROWS |= {name: Refused("other") for name in unsupported_options(PPOConfig)}
