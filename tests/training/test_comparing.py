"""After a resume, scores are compared only with ones that measured the same, and the best checkpoint is whole."""

import json
import shutil
import subprocess
import sys
from functools import partial
from unittest.mock import patch

import pytest
import transformers

from tests import processes, tiny
from trl_ext.evaluation import Examiner
from trl_ext.rewards import RewardModel, RougeInstructor
from trl_ext.runs import checkpoints
from trl_ext.training.setups import digest


def scripted(completions, trainer_state, **_):
    return [[0.0, 0.1, 0.9, 0.5, 0.3][trainer_state.global_step]] * len(completions)


def lower(completions, **_):
    return [-1.0] * len(completions)


def late(completions, trainer_state, **_):
    return [[0, 5, 6, 8, 7][trainer_state.global_step]] * len(completions)


def trainer(folder, rewards=scripted, rows=None, metric=late, **options):
    given = {"eval_dataset": rows or tiny.prompts(2), "examiner": Examiner("summary", metrics={"late": metric})}
    each_step = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
    batches = {"steps_per_generation": 2, "per_device_train_batch_size": 4, "max_steps": 4}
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
    built.evaluate()
    built.train()
    return folder


@pytest.fixture
def run(first_run, tmp_path):
    return shutil.copytree(first_run, tmp_path / "run")


def as_released(checkpoint):
    """Without the keys that a checkpoint may lack."""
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
    assert built.state.best_model_checkpoint == str(run / "checkpoint-2")


def test_other_rewards_are_said_drop_the_rollout_and_have_no_gain_in_any_later_resume(run, caplog):
    first = resumed(run, rewards=lower)
    assert "a change of the rewards, from scripted [" in caplog.text and "paid by other rewards" in caplog.text
    assert tiny.logged(first, "reward")[-1] == -1 and first.state.best_global_step == 4
    second = resumed(run, rewards=lower, greater_is_better=False)
    second.evaluate()
    for result in (first.comparison(), second.comparison()):
        assert "reward" not in result["before"] | result["gain"] and "rouge1" in result["gain"]
        assert "for reward, since the rewards changed" in result["not_compared"]
    assert second.state.best_global_step == 4


def test_another_metric_of_the_same_name_alone_has_no_gain(run):
    built = resumed(run, metric=lower)
    assert built.comparison()["after"].keys() - built.comparison()["gain"].keys() == {"late"}
    assert built.state.best_global_step == 2


@pytest.mark.parametrize(
    ("changes", "cause", "is_old"),
    [
        ({"eval_max_completion_length": 2}, "eval_max_completion_length", True),
        ({"max_completion_length": 2}, "eval_max_completion_length", False),
        ({"prompt_template": "a {prompt}"}, "prompt_template", False),
        ({"rows": tiny.prompts(2).map(lambda _: {"summary": "no"})}, "the evaluation rows", False),
    ],
)
def test_another_evaluation_has_no_gain_and_its_own_best(run, changes, cause, is_old):
    if is_old:
        as_released(run / "checkpoint-3")
    built = resumed(run, **changes)
    result = built.comparison()
    assert result.keys() == {"after", "not_compared"} and f"since {cause} changed" in result["not_compared"]
    assert built.state.best_global_step == 4


@pytest.mark.parametrize(
    ("changes", "step"), [({"metric_for_best_model": "late"}, 3), ({"greater_is_better": False}, 1)]
)
def test_another_measure_of_the_best_chooses_it_anew(run, changes, step):
    state = resumed(run, **changes).state
    assert (state.best_global_step, state.best_model_checkpoint) == (step, str(run / f"checkpoint-{step}"))


def fill_with_zeros(path, start=0):
    content = path.read_bytes()
    path.write_bytes(content[:start].ljust(len(content), b"\0"))


def test_a_damaged_best_checkpoint_gives_way_to_the_next_best(run, caplog):
    fill_with_zeros(run / "checkpoint-2" / "model.safetensors")
    assert resumed(run).weights_step == 3 and "checkpoint-2 is damaged" in caplog.text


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


def test_a_reward_is_known_by_its_code_and_settings():
    def scaled(factor):
        return lambda completions, **_: [factor] * len(completions)

    classifier = partial(RewardModel, tiny.classifier(labels=2), tokenizer=tiny.tokenizer())
    rewards = [lambda: 0, lambda: 1, scaled(1), scaled(2), partial(lower, a=1), partial(lower, a=2)]
    rewards += [RougeInstructor(), RougeInstructor(variant="rouge2"), RougeInstructor("title")]
    rewards += [classifier(0), classifier(1), classifier(1, probability=True)]
    assert len(set(map(digest, rewards))) == len(rewards)
    assert digest(classifier(0, batch_size=2)) == digest(classifier(0))


REWARD_FILE = """
import os, time
class Pay:
    def __init__(self, words=frozenset("abcdefg"), api_key=str(os.getpid())):
        self.words, self.api_key, self.started, self.lock = words, api_key, time.time(), object()
    def __call__(self, completions, **_):
        return [each in {"cat", "dog", "yes", "no"} for each in completions]
"""


@pytest.mark.slow
@pytest.mark.matrix
def test_another_process_knows_a_reward_that_has_moved(tmp_path):
    code = "import sys; from trl_ext.rewards.named import RewardLoader; from trl_ext.training.setups import digest; "
    code += "print([digest(RewardLoader(reference_column='a').load(name)) for name in ('rouge2', sys.argv[1])])"
    printed = set()
    for seed in "12":
        (tmp_path / f"{seed}.py").write_text(f"# {seed}\n" * int(seed) + REWARD_FILE)
        command = [sys.executable, "-c", code, f"{tmp_path / seed}.py:Pay"]
        printed.add(subprocess.check_output(command, env=processes.ENVIRONMENT | {"PYTHONHASHSEED": seed}))
    assert len(printed) == 1
