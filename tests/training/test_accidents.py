"""A run is not spoiled by a second one, by a damaged manifest, or by a resume with another set-up."""

import json
import multiprocessing
import shutil
import sys
import unittest.mock
import warnings
from dataclasses import replace

import pytest
import transformers

from tests import tiny
from trl_ext import PPOConfig
from trl_ext.errors import UsageError
from trl_ext.runs import checkpoints, locks
from trl_ext.scripts.parsing import parse_options, run_script

SAVED = {"save_strategy": "steps", "save_steps": 1, "steps_per_generation": 2, "per_device_train_batch_size": 4}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """Its first checkpoint lies inside a rollout."""
    folder = tmp_path_factory.mktemp("first")
    tiny.trained(folder, "t5", **SAVED)
    return folder


@pytest.fixture
def run(first_run, tmp_path):
    return shutil.copytree(first_run, tmp_path / "run")


# A second run


def test_a_live_runs_folder_is_refused_before_its_first_checkpoint_and_free_after_it_ends(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "run")
    second, refusals = tiny.trainer(tmp_path / "link", overwrite_output_dir=True), []

    class Intrude(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            before = contents(tmp_path / "run")
            for attempt in (second.train, lambda: second.train("auto"), second.save_model):
                with pytest.raises(UsageError, match="link is the folder of a run that is still going") as refusal:
                    attempt()
                refusals.append(refusal)
            assert contents(tmp_path / "run") == before
            raise ZeroDivisionError

    first = tiny.trainer(tmp_path / "run", callbacks=[Intrude()])
    with pytest.raises(ZeroDivisionError):
        first.train()
    second.train()
    first.save_model()
    assert len(refusals) == 3 and not list(tmp_path.rglob(locks.LOCK_FILE))


def try_to_lock(folder):
    try:
        with locks.locked(folder):
            sys.exit(0)
    except UsageError:
        sys.exit(3)


def is_free_for_another_process(folder):
    other = multiprocessing.get_context("fork").Process(target=try_to_lock, args=(folder,))
    other.start()
    other.join()
    return {0: True, 3: False}[other.exitcode]


@pytest.fixture
def script(monkeypatch):
    """`run_script`, without its lasting changes to logging."""
    monkeypatch.setattr("trl_ext.scripts.parsing.logging", unittest.mock.Mock())
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    return run_script


def test_a_recipe_holds_its_folder_from_its_options_to_its_end(tmp_path, script):
    folder, free = tmp_path / "run", []

    def main():
        parse_options([PPOConfig], {}, ["--output_dir", str(folder)], run_name="test")
        free.append(is_free_for_another_process(folder))
        tiny.trained(folder, max_steps=1).save_model()
        free.append(is_free_for_another_process(folder))

    script(main)
    assert free == [False, False] and is_free_for_another_process(folder)
    with locks.locked(folder), pytest.raises(SystemExit, match="still going"):
        script(main)
    assert len(free) == 2


def test_a_recipe_that_ends_before_it_writes_leaves_no_folder(tmp_path, monkeypatch, script):
    monkeypatch.chdir(tmp_path)
    script(lambda: parse_options([PPOConfig], {}, [], run_name="test"))
    assert not list(tmp_path.iterdir())


# A damaged manifest

DAMAGE = {
    "empty": lambda whole: b"",
    "cut short": lambda whole: json.dumps(whole).encode()[:40],
    "bad bytes": lambda whole: b"\xff\xfe\x00\x81",
    "a list": lambda whole: b"[]",
    "no fields": lambda whole: b"{}",
    "the version alone": lambda whole: b'{"format_version": 1}',
    "no file listed": lambda whole: json.dumps(whole | {"files": {}}).encode(),
    "files in a list": lambda whole: json.dumps(whole | {"files": list(whole["files"])}).encode(),
    "no sharding": lambda whole: json.dumps({key: whole[key] for key in whole.keys() - {"sharding"}}).encode(),
}


def damage(folder, kind="empty"):
    (folder / "checkpoint.json").write_bytes(DAMAGE[kind](checkpoints.read_manifest(folder)))


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_manifest_is_passed_over_with_a_warning(run, kind, caplog):
    damage(run / "checkpoint-2", kind)
    assert checkpoints.resolve_resume("auto", run) == run / "checkpoint-1"
    assert "checkpoint-2: its checkpoint.json is damaged" in caplog.text
    with pytest.raises(UsageError, match=r"cannot be resumed: its checkpoint\.json is damaged"):
        checkpoints.resolve_resume(run / "checkpoint-2", run)


@pytest.mark.parametrize(("step", "kept_in"), [(1, "checkpoint-1"), (2, "superseded-1/checkpoint-2")])
def test_a_run_goes_on_beside_a_damaged_checkpoint_and_keeps_it(run, step, kept_in):
    damage(run / f"checkpoint-{step}")
    before = contents(run / f"checkpoint-{step}")
    assert len(tiny.trained(run, "t5", max_steps=3, resume_from_checkpoint="auto", **SAVED).batches) == step
    assert contents(run / kept_in) == before


def test_a_run_with_only_damaged_checkpoints_does_not_start_again_unasked(run):
    for folder in checkpoints.list_checkpoints(run):
        damage(folder)
    with pytest.raises(UsageError, match=r"Every checkpoint in .* is damaged"):
        checkpoints.resolve_resume("auto", run)


# Another set-up


def assert_refused(trainer, run, message):
    before = contents(run)
    with pytest.raises(UsageError, match=message):
        trainer.train(str(run / "checkpoint-1"))
    assert contents(run) == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"adv_estimator": "grpo", "num_generations": 2}, r'adv_estimator="grpo": it was trained with "gae"'),
        ({"given": {"peft_config": tiny.lora("t5")}}, "holds no adapter.*peft_config"),
        ({"freeze_encoder": True}, "freeze_encoder=False"),
        ({"policy": tiny.model("t5", vocab_size=17)}, r"has the shape \[16, 32\], and not \[17, 32\]"),
        ({"optim": "sgd"}, 'optim="adamw'),
    ],
)
def test_a_set_up_that_cannot_go_on_is_refused_by_name_and_changes_no_file(run, changes, message):
    assert_refused(tiny.trainer(run, **{"policy": "t5"} | SAVED | changes), run, message)


def test_another_critic_or_other_frozen_weights_are_refused(run, tmp_path):
    critic = tiny.saved(tmp_path / "critic", tiny.model("t5"))
    assert_refused(tiny.trainer(run, "t5", critic_model_name_or_path=critic, **SAVED), run, "critic_model_name_or_path")
    policy = tiny.model("t5")
    policy.encoder.block.requires_grad_(False)
    assert_refused(tiny.trainer(run, policy, **SAVED), run, "changes which weights are trained")


def test_an_adapter_resumes_only_with_the_settings_that_give_its_weights_their_meaning(tmp_path):
    def trainer(**changes):
        return tiny.trainer(tmp_path, "t5", given={"peft_config": replace(tiny.lora("t5"), **changes)}, **SAVED)

    trainer().train()
    assert_refused(tiny.trainer(tmp_path, "t5", **SAVED), tmp_path, "holds an adapter, and this run has none")
    for name, value in {"r": 2, "lora_alpha": 99, "target_modules": ["q"]}.items():
        assert_refused(trainer(**{name: value}), tmp_path, f": {name} was")
    respelt = trainer(target_modules=r".*\.(q|v)", lora_dropout=0.1)
    respelt.train(str(tmp_path / "checkpoint-1"))
    assert len(respelt.batches) == 1


@pytest.mark.parametrize("changes", [{"temperature": 0.3}, {"nlpo_top_p": 0.5, "nlpo_min_tokens": 2}])
def test_other_sampling_inside_a_rollout_goes_on_from_a_fresh_one(run, changes, caplog):
    resumed = tiny.trained(run, "t5", resume_from_checkpoint=str(run / "checkpoint-1"), **SAVED | changes)
    assert tiny.logged(resumed, "approx_kl")[1] < 1e-8
    assert f"made before the change of {next(iter(changes))}" in caplog.text


def test_a_new_schedule_and_kl_coef_apply_from_the_first_step(tmp_path):
    options = {"use_kl_in_reward": True, "kl_ctrl": "adaptive", "save_strategy": "steps"}
    tiny.trained(tmp_path, lr_scheduler_type="linear", max_steps=1, **options)
    resumed = tiny.trained(tmp_path, resume_from_checkpoint="true", kl_coef=0.5, **options)
    assert tiny.logged(resumed, "learning_rate")[1] == 0.01 and tiny.logged(resumed, "kl_coef")[1] == 0.5
