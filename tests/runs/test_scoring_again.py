"""A resumed run scores its candidates again, so that like is compared with like and the best is never lost."""

import json
import shutil
from unittest.mock import patch

import pytest
import transformers

from tests import tiny
from trl_ext.evaluation import Examiner
from trl_ext.runs import checkpoints


def scripted(completions, trainer_state, **_):
    return [[0.0, 0.1, 0.9, 0.5, 0.3][trainer_state.global_step]] * len(completions)


def lower(completions, **_):
    return [-1.0] * len(completions)


def late(completions, trainer_state, **_):
    return [[0, 5, 6, 8, 7][trainer_state.global_step]] * len(completions)


def held_out(count):
    return tiny.prompts(16 + count).select(range(16, 16 + count))


def trainer(folder, rewards=scripted, rows=None, metric=late, **options):
    given = {"eval_dataset": rows or held_out(2), "examiner": Examiner("summary", metrics={"late": metric})}
    each_step = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
    batches = {"steps_per_generation": 2, "per_device_train_batch_size": 4, "max_steps": 4, "learning_rate": 1e-5}
    options = each_step | batches | {"load_best_model_at_end": True} | options
    return tiny.trainer(folder, rewards=rewards, given=given, **options)


def resumed(folder, **changes):
    built = trainer(folder, **changes)
    built.train(True)
    return built


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """It ends inside a rollout, and its best step is 2."""
    folder = tmp_path_factory.mktemp("first")
    built = trainer(folder, max_steps=3)
    built.train()
    return folder


@pytest.fixture
def run(first_run, tmp_path):
    return shutil.copytree(first_run, tmp_path / "run")


def as_released(checkpoint):
    """Without the start's weights, and the keys that a checkpoint may lack."""
    shutil.rmtree(checkpoint.parent / "model-at-step-0")
    stored = json.loads((checkpoint / "before.json").read_text())
    stored["train_data"] = stored["train_data"][:16]
    stored["splits"]["eval"]["data"] = stored["splits"]["eval"]["data"][:16]
    kept = {key: stored[key] for key in ("format_version", "splits", "train_data")}
    (checkpoint / "before.json").write_text(json.dumps(kept))
    manifest = checkpoints.read_manifest(checkpoint)
    manifest["files"]["before.json"] = (checkpoint / "before.json").stat().st_size
    del manifest["ends"]
    (checkpoint / "checkpoint.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("is_old", [False, True])
def test_an_unchanged_resume_raises_no_alarm(run, caplog, is_old):
    if is_old:
        as_released(run / "checkpoint-3")
    built = resumed(run)
    assert built.comparison()["gain"]["reward"]["gain"] == pytest.approx(0.3)
    assert [record.getMessage() for record in caplog.records if record.name.startswith("trl_ext")] == [
        "Resuming with changed options: max_steps from 3 to 4."
    ]
    assert built.weights_step == built.state.best_global_step == 2


def test_other_rewards_are_said_drop_the_rollout_and_pay_the_start_too(run, caplog):
    built = resumed(run, rewards=late)
    assert "other rewards: ['late'], where they were ['scripted']" in caplog.text and "paid by other" in caplog.text
    report = built.report()
    assert (report.before["reward"], report.after["reward"], report.figures["best_step"]) == (0, 8, 3)


def test_a_reward_whose_code_has_changed_under_its_name_gains_nothing_by_that(run):
    def higher(completions, **_):
        return [5.0] * len(completions)

    higher.__name__ = "scripted"
    report = resumed(run, rewards=higher).report()
    assert (report.before["reward"], report.after["reward"], report.verdict) == (5, 5, "unclear")


def test_without_the_starts_weights_only_metrics_that_still_give_the_logged_value_are_compared(run):
    as_released(run / "checkpoint-3")
    result = resumed(run, metric=lower).comparison()
    assert result["after"].keys() - result["gain"].keys() == {"late"}


def test_without_the_starts_weights_other_rows_have_no_gain_and_keep_the_best(run):
    as_released(run / "checkpoint-3")
    report = resumed(run, rows=held_out(3)).report()
    assert (report.verdict, report.before, report.figures["best_step"]) == ("unclear", {}, 2)
    assert "start's weights" in report.figures["not_compared"]


@pytest.mark.parametrize(
    "changes", [{"eval_max_completion_length": 2}, {"prompt_template": "a {prompt}"}, {"rows": held_out(5)}], ids=str
)
def test_another_evaluation_measures_the_start_and_the_best_again(run, tmp_path, changes):
    best, start = (run / "model-at-step-2" / "model.safetensors").read_bytes(), trainer(tmp_path / "new", **changes)
    report = resumed(run, **changes).report()
    assert {f"eval_{name}": value for name, value in report.before.items()}.items() <= start.evaluate().items()
    assert report.after["reward"] == pytest.approx(0.9) and (run / "model.safetensors").read_bytes() == best


@pytest.mark.parametrize(
    ("changes", "step"), [({"metric_for_best_model": "late"}, 3), ({"greater_is_better": False}, 0)]
)
def test_another_measure_of_the_best_chooses_it_anew(run, changes, step):
    assert resumed(run, **changes).weights_step == step


def fill_with_zeros(path, start=0):
    content = path.read_bytes()
    path.write_bytes(content[:start].ljust(len(content), b"\0"))


def test_a_damaged_best_model_gives_way_to_the_next_best(run, caplog):
    fill_with_zeros(run / "model-at-step-2" / "model.safetensors")
    assert resumed(run).weights_step == 3 and "model-at-step-2, which is damaged" in caplog.text


@pytest.mark.parametrize("name", ["model.safetensors", "trainer_state.json", "optimizer.pt"])
@pytest.mark.parametrize(("is_old", "start"), [(True, 0), (False, 0), (False, -100)])
def test_a_file_of_zeros_is_passed_over(run, caplog, name, is_old, start):
    if is_old:
        as_released(run / "checkpoint-3")
    fill_with_zeros(run / "checkpoint-3" / name, start)
    assert checkpoints.resolve_resume(True, run) == run / "checkpoint-2" and name in caplog.text


def test_intervals_are_this_runs_and_a_share_is_no_mismatch(run):
    with patch.object(transformers.trainer_utils.logger, "warning_once") as warn:
        state = resumed(run, eval_steps=0.5, save_steps=0.5).state
    assert (state.eval_steps, state.save_steps) == (2, 2) and not warn.called
