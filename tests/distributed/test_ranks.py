"""Two real CPU ranks give what one process gives, and never leave each other waiting."""

import json

import pytest
import torch

from tests import processes, tiny
from tests.distributed.jobs import cell_jobs, check_cell, launch, logged, result
from tests.distributed.worker import run

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:use_kl_in_reward and")]

# Plain SGD, since Adam would hide a gradient of the wrong scale. With 9 rows a rank, one group straddles the two.
SAME_UPDATE = {"kind": "gpt2", "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "max_steps": 3}
SAME_UPDATE |= {"use_kl_in_reward": True, "kl_ctrl": "adaptive", "kl_horizon": 18, "use_kl_loss": True}
SAME_UPDATE |= {"entropy_coef": 0.1, "vf_coef": 1.0, "standardize_rewards": True, "max_completion_length": 12}
SAME_UPDATE |= {"num_generations": 2, "eval_temperature": 1.0, "kl_loss_coef": 0.3}
ESTIMATORS = ["gae", "sentence_rloo"]


def same_update_jobs(per_device):
    sizes = {"per_device_train_batch_size": per_device, "gradient_accumulation_steps": 3}
    return {name: SAME_UPDATE | sizes | {"adv_estimator": name} for name in ESTIMATORS}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    tiny.saved(folder / "gpt2", tiny.model())
    for name, job in same_update_jobs(per_device=6).items():
        run(name, folder=folder, **job)
    return folder


@pytest.fixture(scope="module", params=["multi_gpu", "deepspeed_zero3"])
def ranks(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    tiny.saved(folder / "reward", tiny.classifier())
    jobs = same_update_jobs(per_device=3) | cell_jobs(folder, "t5", "lora", activation_checkpointing=True)
    limited = {"nlpo_top_p": 0.9, "nlpo_refresh_rollouts": 1, "top_k": 8, "keep_sampling_mask": True}
    jobs |= cell_jobs(folder, "gpt2", "head", num_iterations=2, max_policy_drift=1e-9, **limited)
    jobs["silent rank"] = {"kind": "gpt2", "rewards": ["unscored_on_the_second_rank"]}
    jobs["uneven"] = {"kind": "llama", "uneven": True, "use_kl_loss": True, "eval_num_beams": 2}
    jobs["uneven, never whole"] = {"kind": "t5", "uneven": True, "ds3_gather_for_generation": False}
    jobs["diverge"] = {"kind": "gpt2", "save_steps": 1}
    for keep_history in (True, False):
        turns = {"episodes": True, "keep_history": keep_history, "use_kl_in_reward": True}
        turns |= {"ds3_gather_for_generation": keep_history, "per_device_sampling_batch_size": 5}
        jobs[f"turns {keep_history}"] = {"kind": "llama"} | turns
    jobs["reward model"] = {"kind": "gpt2", "rewards": [str(folder / "reward")], "max_steps": 1}
    jobs["warm-up"] = {"kind": "gpt2", "critic_warmup": 2, "weight_decay": 0.1}
    jobs["train"] = SAME_UPDATE | {"rewards": ["kept_share"], "max_steps": 4, "steps_per_generation": 4}
    jobs["train"] |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    jobs["step"] = jobs["train"] | {"own_loop": "train"}
    launch(folder, request.param, jobs)  # the matrix resumes in new processes
    return folder


@pytest.mark.parametrize("name", ESTIMATORS)
def test_two_ranks_make_the_update_of_one_process(alone, ranks, name):
    one, two = result(alone, name), result(ranks, name)
    assert (one["world_size"], two["world_size"]) == (1, 2)
    torch.testing.assert_close(two["weights"], one["weights"], atol=1e-5, rtol=0)
    for metric in ("reward", "kl", "kl_coef", "kl_loss", "policy_loss"):
        assert logged(two, metric) == pytest.approx(logged(one, metric), abs=1e-5), metric


def test_on_two_ranks_step_makes_the_update_of_train_and_all_refuse_one_ranks_mistake(ranks):
    trained, stepped = result(ranks, "train"), result(ranks, "step")
    torch.testing.assert_close(stepped["weights"], trained["weights"], atol=1e-6, rtol=0)
    assert logged(stepped, "reward") == logged(trained, "reward") and len(logged(stepped, "loss")) == 4
    assert tiny.changed(tiny.weights(tiny.model()), stepped["weights"])


@pytest.mark.parametrize("keep_history", [True, False])
def test_ranks_whose_episodes_end_after_one_and_three_turns_stay_in_step(ranks, keep_history):
    first, second = (result(ranks, f"turns {keep_history}", rank) for rank in (0, 1))
    assert logged(first, "turns") == [2, 2] and first["evaluation"]["eval_turns"] == pytest.approx(9 / 5)
    assert not tiny.changed(first["weights"], second["weights"])


def test_each_evaluation_row_counts_once(alone, ranks):
    one, two = (result(folder, "gae")["evaluation"] | {"eval_runtime": 0} for folder in (alone, ranks))
    assert two == pytest.approx(one)
    lines = (ranks / "gae" / "predictions" / "eval-step-3.jsonl").read_text().splitlines()
    assert [json.loads(line)["row"] for line in lines] == [0, 1, 2, 3, 4]


def test_custom_metrics_are_means_over_the_ranks_that_report(ranks):
    outcome = result(ranks, "gae")
    assert logged(outcome, "custom_metrics/one_or_three") == [2, 2, 2]
    assert logged(outcome, "custom_metrics/second_rank_alone") == [7, 7, 7]


@pytest.mark.parametrize("cell", [("t5", "lora"), ("gpt2", "head")], ids="-".join)
def test_ranks_agree_learn_save_and_resume_exactly(ranks, cell):
    check_cell(ranks, *cell)


@pytest.mark.matrix
def test_one_process_resumes_exactly_in_a_new_one(tmp_path):
    tiny.saved(tmp_path / "t5", tiny.model("t5"))
    jobs = cell_jobs(tmp_path, "t5", "critic", per_device_train_batch_size=8)
    run("t5-critic", folder=tmp_path, **jobs.pop("t5-critic"))
    launch(tmp_path, None, jobs)
    whole, resumed = result(tmp_path, "t5-critic"), result(tmp_path, "t5-critic-resumed")
    torch.testing.assert_close(resumed["weights"], whole["weights"], atol=0, rtol=0)
    torch.testing.assert_close(resumed["batches"], whole["batches"][5:], atol=0, rtol=0)


@pytest.mark.matrix
def test_a_killed_run_resumes_to_the_same_weights():
    output = processes.run(
        "benchmarks/kill_and_resume.py", "--kills", 1, env={"PYTHONPATH": str(processes.ROOT / "benchmarks")}
    )
    assert json.loads(output.splitlines()[-1])["equal"] == 1


@pytest.mark.matrix
@pytest.mark.parametrize("config", ["multi_gpu", "deepspeed_zero3"])
def test_an_adapter_on_a_frozen_encoder_resumes_exactly_under_nlpo(tmp_path, config):
    jobs = cell_jobs(tmp_path, "bart", "lora", freeze_encoder=True, nlpo_top_p=0.9, nlpo_refresh_rollouts=1)
    launch(tmp_path, config, jobs)
    check_cell(tmp_path, "bart", "lora")


def test_a_rank_with_no_valid_token_neither_hangs_nor_shifts_the_whitening(ranks):
    first, second = (result(ranks, "silent rank", rank)["batches"][0] for rank in (0, 1))
    advantages = first["advantages"][first["completion_mask"].bool()]
    assert not second["tool_mask"].any()
    assert (advantages.mean().item(), advantages.std().item()) == pytest.approx((0, 1), abs=1e-5)


@pytest.mark.parametrize("name", ["uneven", "uneven, never whole"])
def test_ranks_whose_completions_end_at_1_and_20_tokens_finish(ranks, name):
    first, second = (result(ranks, name, rank) for rank in (0, 1))
    assert [each["batches"][1]["completion_ids"].shape[1] for each in (first, second)] == [1, 20]
    assert not tiny.changed(first["weights"], second["weights"])
    assert (first["held"] == 0) == (first["backend"] == "DEEPSPEED")


def test_a_gradient_that_overflows_on_one_rank_stops_both_before_the_weights_and_the_checkpoint(ranks):
    assert [result(ranks, "diverge", rank)["changed"] for rank in (0, 1)] == [[], []]
    assert [each.name for each in (ranks / "diverge").glob("checkpoint-*")] == ["checkpoint-1"]


def test_a_reward_model_scores_on_every_rank(ranks):
    batch = result(ranks, "reward model", rank=1)["batches"][0]
    text = tiny.tokenizer().decode([*batch["prompt_ids"][0], *batch["completion_ids"][0]], skip_special_tokens=True)
    expected = tiny.classifier()(torch.tensor([tiny.ids(text)])).logits.item()
    assert batch["token_rewards"][0].sum().item() == pytest.approx(expected, abs=1e-5)


def test_the_policy_stands_still_while_the_critic_warms_up(ranks):
    weights = result(ranks, "warm-up")["weights"]
    assert weights["critic.head.weight"].any()
    assert not tiny.changed(tiny.weights(tiny.model()), weights)


def test_another_world_size_goes_on_from_a_fresh_rollout_and_says_so(ranks, tmp_path, caplog):
    checkpoint = ranks / "t5-lora" / "checkpoint-5"
    job = {"use_kl_in_reward": True, "kl_ctrl": "adaptive", "kl_horizon": 16, "steps_per_generation": 2, "max_steps": 6}
    job |= {"num_generations": 2}
    job |= {"given": {"peft_config": tiny.lora("t5")}, "resume_from_checkpoint": str(checkpoint), "learning_rate": 1e-2}
    resumed = tiny.trained(tmp_path, str(ranks / "t5"), **job)
    assert "fresh rollout" in caplog.text and "the world size was 2, now 1" in caplog.text
    assert len(resumed.batches) == 1 and resumed.batches[0]["values"].any()
    assert tiny.logged(resumed, "kl")[-1] != 0
    assert tiny.logged(resumed, "kl_coef")[-1] == json.loads((checkpoint / "ppo_state.json").read_text())["kl_coef"]


@pytest.mark.matrix
def test_a_run_of_one_process_goes_on_under_zero3_until_a_signal_to_one_rank_stops_both(tmp_path):
    tiny.saved(tmp_path / "gpt2", tiny.model())
    job = {"kind": "gpt2", "rewards": ["signals_the_second_rank"], "use_kl_loss": True, "critic_warmup": 9}
    run("job", folder=tmp_path, kind="gpt2", use_kl_loss=True, max_steps=1, save_strategy="steps")
    jobs = {"job": job | {"max_steps": 9, "resume_from_checkpoint": "true", "save_steps": 100}}
    output = launch(tmp_path, "deepspeed_zero3", jobs, succeeds=False)
    assert "moments start again" in output and "Stopped at step 2" in output
    first, second = (tiny.auto_class("gpt2").from_pretrained(tmp_path / "job" / f"checkpoint-{n}") for n in (1, 2))
    assert not tiny.changed(tiny.weights(first), tiny.weights(second))  # the warm-up holds what was loaded
    assert tiny.changed(tiny.weights(tiny.model()), tiny.weights(second))


@pytest.mark.matrix
def test_an_error_on_one_rank_ends_all(tmp_path):
    output = launch(
        tmp_path, "multi_gpu", {"job": {"kind": "gpt2", "rewards": ["raises_on_the_second_rank"]}}, succeeds=False
    )
    assert "ZeroDivisionError" in output and "raises_on_the_second_rank" in output
    assert not list(tmp_path.glob("job.*.pt"))
