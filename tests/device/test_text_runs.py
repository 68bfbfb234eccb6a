"""PPO, the warm start, evaluation and the rewards' models, on the pretend GPU."""

import json

import pytest
import torch
from datasets import Dataset

from tests import tiny
from tests.device.pretend import pretend_gpu
from tests.ppo.test_episodes import Countdown
from tests.ppo.test_own_loop import PROMPTS, cat_steps, looper
from tests.rewards.test_process import step_model
from tests.scripts import recipes
from trl_ext.rewards import (
    ClassifierInstructor,
    EntailmentInstructor,
    Instructor,
    JudgeInstructor,
    ProcessRewardInstructor,
    RewardModel,
)

LONG_PROMPTS = Dataset.from_dict({"prompt": ["d c b a " * 5 + each for each in PROMPTS]})  # a group is then packed
GROUPS = {"num_generations": 4, "steps_per_generation": 2, "data": LONG_PROMPTS}
NLPO = {"nlpo_top_p": 0.8, "nlpo_min_tokens": 3, "nlpo_refresh_rollouts": 1}
LIMITS = {"min_new_tokens": 1, "no_repeat_ngram_size": 2, "bad_words_ids": [[4, 5]], "stop_strings": ["dog"]}
LIMITS |= {"suppress_tokens": [3], "begin_suppress_tokens": [6]}
RUNS = {
    "value head": ("gpt2", {"use_kl_in_reward": True, "kl_ctrl": "adaptive", "standardize_rewards": True} | NLPO),
    "frozen encoder": ("t5", {"adv_estimator": "sentence_rloo", "freeze_encoder": True, "use_kl_loss": True} | GROUPS),
    "top-k": ("llama", {"adv_estimator": "grpo", "top_k": 5, "keep_sampling_mask": True, "bf16": True} | GROUPS),
    "limits": ("bart", {"adv_estimator": "remax", "top_p": 0.9, "missing_eos_penalty": 1, "generation_kwargs": LIMITS}),
}


def assert_learned_on_the_device(run):
    assert all(weight.is_cuda for weight in run.model.parameters())
    assert any(norm > 0 for norm in tiny.logged(run, "grad_norm"))


@pytest.mark.parametrize("name", RUNS)
def test_ppo_trains_and_evaluates(gpu, tmp_path, name):
    kind, options = RUNS[name]
    run = tiny.trained(tmp_path, kind, eval_num_beams=2 if name == "limits" else 1, **options)
    assert_learned_on_the_device(run)
    assert 0 <= run.evaluate(tiny.prompts(4))["eval_reward"] <= 1


@pytest.mark.matrix
@pytest.mark.parametrize("kind", tiny.KINDS)
def test_the_padding_that_trl_chooses_for_an_h100_changes_no_result(gpu, tmp_path, kind):
    options = GROUPS | {"use_kl_loss": True, "optim": "sgd"}
    plain, padded = (tiny.trained(tmp_path / str(n), kind, pad_to_multiple_of=n, **options) for n in (None, 128))
    assert_learned_on_the_device(padded)
    torch.testing.assert_close(tiny.weights(padded.model), tiny.weights(plain.model))


def test_the_device_changes_no_result(tmp_path):
    options = {"use_kl_in_reward": True, "max_completion_length": 20, "max_steps": 1, "optim": "sgd"}
    on_cpu = tiny.trained(tmp_path / "cpu", "t5", use_cpu=True, **options)
    with pretend_gpu():
        run = tiny.trained(tmp_path / "gpu", "t5", **options)
        assert_learned_on_the_device(run)
    torch.testing.assert_close(tiny.weights(run.model), tiny.weights(on_cpu.model))


@pytest.mark.parametrize("parts", ["separate critic", "lora"])
def test_a_run_resumes_inside_a_rollout(gpu, tmp_path, parts):
    def trained(folder, **options):
        options |= {"use_kl_in_reward": True, "steps_per_generation": 2, "per_device_train_batch_size": 4}
        if parts == "lora":
            options |= NLPO | {"given": {"peft_config": tiny.lora("llama")}, "missing_eos_penalty": 1}
            return tiny.trained(tmp_path / folder, "llama", **options)
        return tiny.trained(tmp_path / folder, critic_model_name_or_path=critic, **options)

    critic = tiny.saved(tmp_path / "critic", tiny.model())
    whole = trained("whole", save_strategy="steps", save_steps=1)
    resumed = trained("resumed", resume_from_checkpoint=str(tmp_path / "whole" / "checkpoint-1"))
    assert_learned_on_the_device(resumed)
    assert not tiny.changed(tiny.weights(whole.model), tiny.weights(resumed.model))


@pytest.mark.parametrize(("kind", "keep_history"), [("gpt2", True), ("t5", False)])
def test_episodes(gpu, tmp_path, kind, keep_history):
    rows, given = Dataset.from_dict({"goal": list(range(8))}), {"environment_factory": Countdown}
    run = tiny.trained(tmp_path, kind, None, rows, given=given, keep_history=keep_history, max_steps=1)
    assert_learned_on_the_device(run)
    assert tiny.logged(run, "reward") == [6]


def test_generate_and_step_take_the_devices_tensors(gpu, tmp_path):
    run = looper(tmp_path, use_kl_loss=True)
    cat_steps(run, 1)
    ids = torch.tensor([tiny.ids("cat sat. </s>")] * len(PROMPTS), device="cuda")
    assert run.step(PROMPTS, ids, torch.arange(8.0, device="cuda"))["reward"] == 3.5
    assert run.step(PROMPTS, list(ids), list(torch.ones(8, device="cuda")))["reward"] == 1
    assert_learned_on_the_device(run)


def test_the_rewards_models_move_to_the_device_and_score_as_before(tmp_path):
    def scores(folder, **options):
        words, labels = {"tokenizer": tiny.tokenizer()}, {0: "contradiction", 1: "entailment", 2: "neutral"}
        models = [tiny.classifier(), tiny.classifier(labels=2), tiny.classifier(labels=3, id2label=labels)]
        models += [tiny.model("llama"), tiny.model("t5")]
        rewards = [RewardModel(models[0], **words), ClassifierInstructor(models[1], 1, **words)]
        rewards += [EntailmentInstructor(models[2], **words), *(JudgeInstructor(each, **words) for each in models[3:])]
        models.append(step_model())
        rewards.append(ProcessRewardInstructor(models[-1], **words))
        run = tiny.trained(tmp_path / folder, rewards=rewards, max_steps=1, **options)
        return run.batches[0]["token_rewards"], {model.device.type for model in models}

    expected, _ = scores("cpu", use_cpu=True)
    with pretend_gpu():
        paid, devices = scores("gpu")
    assert devices == {"cuda"} and paid.any()
    torch.testing.assert_close(paid, expected)


def test_a_reward_may_be_a_tensor_on_the_device(gpu, tmp_path):
    def whole(prompts, **_):
        return torch.ones(len(prompts), device="cuda")

    def listed(prompts, **_):
        return list(2 * whole(prompts))

    class BySentence(Instructor):
        def score_sentences(self, prompts, sentences, **_):
            return [torch.full((len(row),), 2.0, device="cuda") for row in sentences]

    given = tiny.scripted("cat sat. dog ran.")
    run = tiny.trained(tmp_path, rewards=[whole, listed, BySentence()], given=given, max_steps=1)
    assert tiny.logged(run, "reward") == [1 + 2 + 2 * 2]


@pytest.mark.parametrize("kind", ["t5", pytest.param("llama", marks=pytest.mark.matrix)])
def test_the_warm_start_then_evaluate_and_predict(gpu, tmp_path, kind):
    flags, run, uploads = recipes.inputs(tmp_path, kind, rows=12), tmp_path / "run", []
    saved = ["--model_name_or_path", run]
    for script, *given in [
        ("recipes/summarize_sft.py", *flags, *recipes.QUICK, "--output_dir", run),
        ("trl_ext/commands/evaluate.py", *saved, *flags[2:], "--output_dir", tmp_path / "scores"),
        ("trl_ext/commands/predict.py", *saved, "--input_file", flags[3], "--output_file", tmp_path / "out.jsonl"),
    ]:
        recipes.call(script, *given)
        uploads.append(gpu.uploads.total())
    assert 0 < uploads[0] < uploads[1] < uploads[2]
    assert recipes.report(tmp_path / "scores")["after"] == recipes.report(run)["after"]
    assert len([json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]) == 12
