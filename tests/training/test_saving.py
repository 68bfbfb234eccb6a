import json
import multiprocessing
import os
import resource
import signal
from unittest.mock import Mock

import peft
import pytest
import torch
import transformers
import wandb
from safetensors.torch import load_file

from tests import tiny
from trl_ext.runs import checkpoints

EVERYTHING = {
    **{"use_kl_in_reward": True, "kl_ctrl": "adaptive", "kl_horizon": 16, "standardize_rewards": True},
    **{"nlpo_top_p": 0.9, "nlpo_min_tokens": 2, "nlpo_refresh_rollouts": 2, "lr_scheduler_type": "linear"},
    **{"per_device_train_batch_size": 4, "steps_per_generation": 2, "max_steps": 10, "critic_warmup": 2},
}


def setup(tmp_path, kind, parts):
    options = {"given": {"peft_config": tiny.lora(kind)} if parts == "lora" else {}}
    if parts == "separate critic":
        options["critic_model_name_or_path"] = tiny.saved(tmp_path / "critic", tiny.model(kind, seed=1))
    return options


def with_checkpoints(folder, **options):
    return tiny.trained(folder, **{"save_strategy": "steps", "save_steps": 1} | options)


@pytest.mark.slow
@pytest.mark.parametrize("parts", ["value head", "separate critic", "lora"])
@pytest.mark.parametrize("kind", tiny.KINDS)
def test_the_output_opens_in_plain_transformers_or_peft_with_the_critic_beside_it(tmp_path, kind, parts):
    start, output = tiny.saved(tmp_path / "start", tiny.model(kind)), tmp_path / "run"
    options = setup(tmp_path, kind, parts)
    run = tiny.trained(output, start, use_kl_loss=True, **options)
    run.save_model()
    if parts == "lora":
        loaded = peft.PeftModel.from_pretrained(tiny.auto_class(kind).from_pretrained(start), output)
    else:
        loaded, report = tiny.auto_class(kind).from_pretrained(output, output_loading_info=True)
        assert not any(report.values())
    assert not tiny.changed(tiny.weights(run.model, without_critic=True), tiny.weights(loaded))
    assert not list(output.rglob("*.bin"))  # no pickle

    critic = str(output) if parts == "separate critic" else None
    again = tiny.trainer(tmp_path / "again", str(output), critic_model_name_or_path=critic)
    assert run.model.critic.head.weight.any()
    assert not tiny.changed(tiny.weights(run.model), tiny.weights(again.model))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "parts", "extra"),
    [
        ("gpt2", "value head", {"sync_ref_model": True, "ref_model_sync_steps": 2}),
        ("t5", "lora", {"freeze_encoder": True}),
        ("bart", "separate critic", {"gradient_accumulation_steps": 3, "max_steps": 7}),
        ("llama", "value head", {"num_iterations": 2, "max_policy_drift": 1e-9}),
    ],
)
def test_resuming_is_exact_within_a_rollout_between_two_and_in_a_later_epoch(tmp_path, kind, parts, extra):
    options = EVERYTHING | setup(tmp_path, kind, parts) | extra | {"policy": kind}
    whole = with_checkpoints(tmp_path / "whole", **options)
    for step in (3, 4, 5, 6, options["max_steps"]):
        checkpoint = str(tmp_path / "whole" / f"checkpoint-{step}")
        resumed = tiny.trained(tmp_path / f"from-{step}", resume_from_checkpoint=checkpoint, **options)
        assert not tiny.changed(tiny.weights(whole.model), tiny.weights(resumed.model)), step
        assert tiny.logged(resumed, "kl_coef") == tiny.logged(whole, "kl_coef")
        for ours, theirs in zip(resumed.batches[::-1], whole.batches[::-1], strict=False):
            torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_the_reference_comes_from_the_checkpoint_and_not_the_model_given(tmp_path):
    whole = with_checkpoints(tmp_path / "whole", use_kl_loss=True)
    checkpoint = str(tmp_path / "whole" / "checkpoint-1")
    resumed = tiny.trained(tmp_path / "run", tiny.model(seed=9), use_kl_loss=True, resume_from_checkpoint=checkpoint)
    assert torch.equal(resumed.batches[0]["ref_per_token_logps"], whole.batches[1]["ref_per_token_logps"])


def test_another_batch_size_goes_on_from_a_fresh_rollout_and_says_so(tmp_path, caplog):
    with_checkpoints(tmp_path, steps_per_generation=2, max_steps=1)
    resumed = tiny.trained(
        tmp_path, per_device_train_batch_size=4, steps_per_generation=2, resume_from_checkpoint="true"
    )
    assert "fresh rollout" in caplog.text and "per_device_train_batch_size was 8, now 4" in caplog.text
    assert [len(batch["completion_ids"]) for batch in resumed.batches] == [4]


def test_the_best_checkpoint_is_the_one_exported(tmp_path):
    def reward(completions, held_out, trainer_state, **arguments):
        return [[0, 0.2, 0.5, 0.3][trainer_state.global_step]] * 2 if held_out[0] else tiny.cat_share(**arguments)

    train, held_out = (tiny.prompts(n).add_column("held_out", [n == 2] * n) for n in (16, 2))
    options = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "save_total_limit": 1}
    run = with_checkpoints(
        tmp_path, rewards=reward, data=train, given={"eval_dataset": held_out}, max_steps=3, **options
    )
    run.save_model()
    assert [folder.name for folder in checkpoints.list_checkpoints(tmp_path)] == ["checkpoint-2", "checkpoint-3"]
    for name in ("model.safetensors", "critic.safetensors"):
        torch.testing.assert_close(
            load_file(tmp_path / name), load_file(tmp_path / "checkpoint-2" / name), atol=0, rtol=0
        )


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["no critic", "cut short", "unfinished"])
def test_a_damaged_checkpoint_raises_if_named_and_is_passed_over_if_not(tmp_path, damage):
    with_checkpoints(tmp_path)
    last = tmp_path / "checkpoint-2"
    if damage == "no critic":
        (last / "critic.safetensors").unlink()
    elif damage == "cut short":
        (last / "optimizer.pt").write_bytes(b"PK")
    else:
        checkpoints.begin(last)
    with pytest.raises(ValueError, match=r"cannot be resumed: (critic.safetensors is|optimizer.pt is|its save)"):
        tiny.trainer(tmp_path).train(resume_from_checkpoint=str(last))
    assert len(tiny.trained(tmp_path, resume_from_checkpoint="true").batches) == 1


def test_a_checkpoint_of_a_run_without_a_critic_raises(tmp_path):
    with_checkpoints(tmp_path, adv_estimator="rloo")
    with pytest.raises(ValueError, match=r"has no critic\.safetensors"):
        tiny.trained(tmp_path, resume_from_checkpoint="true", max_steps=3)


def test_a_checkpoint_of_a_later_format_is_refused(tmp_path):
    with_checkpoints(tmp_path)
    manifest = tmp_path / "checkpoint-2" / "checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    with pytest.raises(ValueError, match=r"format version 2.*Upgrade"):
        tiny.trained(tmp_path, resume_from_checkpoint="true")


def test_a_full_disk_leaves_the_last_good_checkpoint(tmp_path):
    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)

    class FillDisk(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2:  # the weights still fit, and the optimizer's state does not
                resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, unlimited[1]))

    try:
        with pytest.raises((OSError, RuntimeError)) as failure:
            with_checkpoints(tmp_path, callbacks=[FillDisk()], save_total_limit=1, max_steps=3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
    assert (tmp_path / "checkpoint-2" / "model.safetensors").exists()
    assert "and resume_from_checkpoint" in failure.value.__notes__[0]
    resumed = with_checkpoints(tmp_path, resume_from_checkpoint="true", save_total_limit=1, max_steps=3)
    assert len(resumed.batches) == 2
    assert [folder.name for folder in checkpoints.list_checkpoints(tmp_path)] == ["checkpoint-3"]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_at_the_next_step_boundary_and_exits(tmp_path, number):
    class Interrupt(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            if state.global_step == 1:
                signal.raise_signal(number)

    options, handler = {"max_steps": 4, "gradient_accumulation_steps": 2}, signal.getsignal(number)
    with pytest.raises(SystemExit) as stop:
        tiny.trained(tmp_path, callbacks=[Interrupt()], **options)
    assert stop.value.code == 128 + number and signal.getsignal(number) is handler
    assert [folder.name for folder in checkpoints.list_checkpoints(tmp_path)] == ["checkpoint-2"]
    resumed, whole = (
        tiny.trained(tmp_path, resume_from_checkpoint="true", **options),
        tiny.trained(tmp_path / "w", **options),
    )
    assert not tiny.changed(tiny.weights(whole.model), tiny.weights(resumed.model))


def test_a_signal_that_also_ends_wandb_and_the_loaders_worker_still_saves(tmp_path, monkeypatch):
    class EndAll(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            with pytest.raises(ConnectionResetError):
                wandb.log({})
            signal.raise_signal(signal.SIGTERM)
            (worker,) = set(multiprocessing.active_children()) - earlier
            worker.kill()
            os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
            wandb.log({})
            wandb.run.log({})

    monkeypatch.setattr(wandb, "run", Mock(log=Mock(side_effect=ConnectionResetError)))
    earlier = set(multiprocessing.active_children())
    with pytest.raises(SystemExit):
        tiny.trained(tmp_path, data=tiny.prompts(99), callbacks=[EndAll()], dataloader_num_workers=1)
    assert checkpoints.resolve_resume(True, tmp_path).name == "checkpoint-1"


def test_a_folder_that_holds_a_run_is_overwritten_only_when_asked(tmp_path):
    with_checkpoints(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    with pytest.raises(ValueError, match=r"already holds a run.*, or overwrite_output_dir"):
        with_checkpoints(tmp_path)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before
    with_checkpoints(tmp_path, overwrite_output_dir=True, max_steps=1)
    assert [folder.name for folder in checkpoints.list_checkpoints(tmp_path)] == ["checkpoint-1"]
    assert (tmp_path / "notes.txt").exists()


def test_resuming_nothing_is_an_error_unless_auto(tmp_path):
    with pytest.raises(ValueError, match="holds no whole checkpoint"):
        tiny.trained(tmp_path, resume_from_checkpoint="true")
    assert tiny.trained(tmp_path, resume_from_checkpoint="auto").state.global_step == 2


def test_a_fresh_run_spares_the_users_files_and_its_own_first_evaluation(tmp_path):
    (tmp_path / "predictions").mkdir()
    (tmp_path / "predictions" / "mine.csv").write_text("mine")
    for overwrite, kept in ((False, "test-step-0.jsonl"), (True, "test-step-0-2.jsonl")):
        run = tiny.trainer(tmp_path, overwrite_output_dir=overwrite)
        run.evaluate(tiny.prompts(2), metric_key_prefix="test")
        run.train()
        assert {path.name for path in (tmp_path / "predictions").iterdir()} == {"mine.csv", kept}


def test_overwriting_never_deletes_the_model_that_the_run_starts_from(tmp_path):
    with pytest.raises(ValueError, match="which this run starts from"):
        tiny.trained(tmp_path, tiny.saved(tmp_path, tiny.model()), overwrite_output_dir=True)
    assert (tmp_path / "model.safetensors").exists()


def test_changed_learning_rates_apply_on_resume_and_are_listed(tmp_path, caplog):
    options = {"lr_scheduler_type": "linear", "max_steps": 4, "critic_learning_rate": 0.5}
    with_checkpoints(tmp_path / "first", **options)
    options |= {"learning_rate": 1e-4, "critic_learning_rate": 0.0, "weight_decay": 0.25}
    resumed = tiny.trained(tmp_path, resume_from_checkpoint=str(tmp_path / "first" / "checkpoint-2"), **options)
    assert tiny.logged(resumed, "learning_rate") == pytest.approx([1e-2, 0.75e-2, 0.5e-4, 0.25e-4])
    assert resumed.optimizer.param_groups[0]["weight_decay"] == 0.25
    saved_critic = load_file(tmp_path / "first" / "checkpoint-2" / "critic.safetensors")
    assert not tiny.changed(saved_critic, tiny.weights(resumed.model.critic))
    assert "learning_rate from 0.01 to 0.0001" in caplog.text


def test_resuming_on_other_data_is_refused_unless_asked_for(tmp_path):
    options = {"eval_on_start": True, "resume_from_checkpoint": "auto"}
    with_checkpoints(tmp_path, given={"eval_dataset": tiny.prompts(3)}, **options)
    options |= {"max_steps": 3, "data": tiny.prompts(17), "given": {"eval_dataset": tiny.prompts(4).select([1, 2, 3])}}
    with pytest.raises(ValueError, match="trained on other rows"):
        tiny.trained(tmp_path, **options)
    assert tiny.trained(tmp_path, ignore_data_skip=True, **options).state.global_step == 3


def test_resuming_an_earlier_checkpoint_in_place_sets_the_later_ones_aside(tmp_path):
    with_checkpoints(tmp_path, max_steps=3)
    with_checkpoints(tmp_path, resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert [folder.name for folder in checkpoints.list_checkpoints(tmp_path)] == ["checkpoint-1", "checkpoint-2"]
    assert len(checkpoints.list_checkpoints(tmp_path / "superseded-1")) == 2
