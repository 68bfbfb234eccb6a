"""The supervised stage before PPO."""

import json
import signal

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from transformers import TrainerCallback

from tests import tiny
from trl_ext import PPOConfig, PPOTrainer
from trl_ext.errors import UsageError
from trl_ext.rewards import RougeInstructor
from trl_ext.sft.trainer import WarmStartConfig, WarmStartTrainer

QUICK = {"bf16": False, "disable_tqdm": True, "max_completion_length": 6, "per_device_train_batch_size": 4}


def build(folder, kind="t5", name="run", model=None, rows=None, peft=None, **options):
    start = model or (str(folder / kind) if (folder / kind).exists() else tiny.saved(folder / kind, tiny.model(kind)))
    rows = rows or tiny.prompts(24)
    stage = {} if options.get("sft_steps") == 0 else {"sft_learning_rate": 0.02}
    config = PPOConfig(str(folder / name), **QUICK | stage | {"max_steps": 4, "keep_model": "last"} | options)
    held_out = tiny.prompts(32).select(range(24, 32))
    return PPOTrainer(start, RougeInstructor(), config, rows, held_out, tiny.tokenizer(), peft_config=peft)


def run(*args, **kwargs):
    trainer = build(*args, **kwargs)
    trainer.train()
    return trainer, trainer.report()


@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_it_equals_the_two_trainers_one_after_the_other(tmp_path, kind):
    staged, report = run(tmp_path, kind, sft_steps=5)
    config = WarmStartConfig(str(tmp_path / "warm"), max_steps=5, learning_rate=0.02, disable_dropout=True, **QUICK)
    warm = WarmStartTrainer(str(tmp_path / kind), config, tiny.prompts(24))
    warm.train()
    warm.save_model()
    second, of_second = run(tmp_path, kind, "second", str(tmp_path / "warm"), sft_steps=0)
    assert tiny.changed(tiny.weights(tiny.model(kind)), tiny.weights(staged.model))
    assert not tiny.changed(tiny.weights(second.model), tiny.weights(staged.model))
    assert (report.supervised, report.after) == (of_second.before, of_second.after)
    assert report.figures["ppo"]["gain"] == of_second.figures["gain"]
    assert report.before == run(tmp_path, kind, "plain", sft_steps=0)[1].before != report.supervised
    assert report.figures["gain"]["rouge1"]["gain"] == pytest.approx(report.after["rouge1"] - report.before["rouge1"])
    assert "against the supervised stage" in str(report) and "PPO's gain" in str(report)
    assert "\n  supervised: " in str(report) and "\n  step 0: " not in str(report)


@pytest.mark.parametrize("how", ["loaded", "lora", "critic"])
def test_ppo_starts_at_the_supervised_model_and_so_does_its_reference(tmp_path, how):
    given = {
        "loaded": {"model": tiny.model("t5")},
        "lora": {"peft": tiny.lora("t5")},
        "critic": {"adv_estimator": "gae"},
    }
    trainer, report = run(tmp_path, sft_steps=12, use_kl_in_reward=True, **given[how])
    assert report.supervised != report.before
    assert tiny.logged(trainer, "kl")[0] == pytest.approx(0, abs=1e-5)


def test_the_default_is_two_passes_over_the_rows_with_references_and_none_after_a_run(tmp_path):
    rows = Dataset.from_list(
        [row | {"summary": None} if place < 7 else row for place, row in enumerate(tiny.prompts(24))]
    )
    assert build(tmp_path, rows=rows, max_steps=50).args.sft_steps == 2 * 5  # 17 rows, in fours
    assert build(tmp_path, max_steps=2).args.sft_steps == 2
    run(tmp_path)
    with pytest.warns(UserWarning, match="sft_learning_rate: no effect"):
        later = build(tmp_path, name="later", model=str(tmp_path / "run"))
    assert later.args.sft_steps == 0


class Interrupt(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 1:
            signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("stage", ["supervised", "ppo"])
def test_a_run_that_is_stopped_in_either_stage_goes_on_to_the_same_end(tmp_path, stage):
    whole, wanted = run(tmp_path, name="whole", sft_steps=4, use_kl_in_reward=True)
    stopped = build(tmp_path, sft_steps=4, use_kl_in_reward=True)
    (stopped.stage_callbacks.append if stage == "supervised" else stopped.add_callback)(Interrupt())
    with pytest.raises(SystemExit):
        stopped.train()
    assert (tmp_path / "run" / ("supervised" if stage == "supervised" else "") / "checkpoint-2").is_dir()
    with pytest.raises(UsageError, match="already holds a run"):
        build(tmp_path, sft_steps=4).train()
    resumed, report = run(tmp_path, sft_steps=4, use_kl_in_reward=True, resume_from_checkpoint="true")
    assert not tiny.changed(tiny.weights(whole.model), tiny.weights(resumed.model))
    assert (report.before, report.supervised, report.after) == (wanted.before, wanted.supervised, wanted.after)


def test_its_length_cannot_change_once_ppo_has_begun(tmp_path):
    run(tmp_path, sft_steps=2)
    with pytest.raises(UsageError, match="after a supervised stage of 2 steps"):
        build(tmp_path, sft_steps=3, max_steps=8).train(True)


def test_overwriting_deletes_the_stage_unless_the_run_starts_from_it(tmp_path):
    run(tmp_path, sft_steps=2)
    with pytest.raises(UsageError, match="which this run starts from"):
        build(tmp_path, model=str(tmp_path / "run" / "supervised"), sft_steps=0, overwrite_output_dir=True).train()
    _, report = run(tmp_path, sft_steps=0, overwrite_output_dir=True)
    assert not (tmp_path / "run" / "supervised").exists() and not report.supervised


def test_where_ppo_does_harm_the_supervised_model_is_kept_and_the_report_says_so(tmp_path):
    _, report = run(tmp_path, sft_steps=30, keep_model="best", learning_rate=5.0, temperature=5.0)
    kept, of_stage = (load_file(tmp_path / "run" / each / "model.safetensors") for each in ("", "supervised"))
    assert all(torch.equal(kept[name], of_stage[name]) for name in of_stage)
    stored = json.loads((tmp_path / "run" / "report.json").read_text())
    assert (stored["kept"], stored["ppo"]["verdict"]) == ("the model of the supervised stage", "worse")
    assert stored["after"] == stored["supervised"] and report.verdict == "better"


def test_a_stage_without_references_is_refused(tmp_path):
    with pytest.raises(UsageError, match="sft_steps learns from reference texts"):
        tiny.trainer(tmp_path, data=tiny.prompts().remove_columns("summary"), sft_steps=3)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_the_references_adapter_is_held_as_its_base_is_and_scores_as_the_policy_does(tmp_path, stored):
    start = tiny.saved(tmp_path / "start", tiny.model("llama").to(stored))
    options = {"model": start, "bf16": True, "use_cpu": True, "use_kl_loss": True, "sft_steps": 12}
    options["learning_rate"] = 0.02
    trainer, _ = run(tmp_path, peft=tiny.lora("llama"), logging_steps=1, **options)
    held = {name: each.dtype for name, each in trainer.model.named_parameters() if ".reference." in name}
    assert set(held.values()) == {stored}
    assert tiny.logged(trainer, "kl")[0] == 0 < tiny.logged(trainer, "kl_loss")[-1]
    resumed, _ = run(tmp_path, peft=tiny.lora("llama"), max_steps=6, resume_from_checkpoint="true", **options)
    then, now = tiny.weights(trainer.model), tiny.weights(resumed.model)
    assert all(torch.equal(then[name], now[name]) for name in held)
