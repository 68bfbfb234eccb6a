import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest
from datasets import Dataset

from tests import tiny
from trl_ext.data.files import read_table
from trl_ext.rewards import (
    ClassifierInstructor,
    Instructor,
    PrefixInstructor,
    RewardModel,
    RougeInstructor,
    SupportInstructor,
)
from trl_ext.rewards.combined import RewardSet
from trl_ext.rewards.managers import Manager


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    assert data_source == "cats"
    count = solution_str.split().count(ground_truth)
    side = {"odd_index": extra_info["index"]} if extra_info["index"] % 2 else {}
    return {"score": count + extra_info["index"] / 100, "pred": solution_str, **side}


def compute_scores(data_sources, solution_strs, ground_truths, extra_infos):
    return [compute_score(*row) for row in zip(data_sources, solution_strs, ground_truths, extra_infos, strict=True)]


@pytest.fixture
def run(tmp_path):
    """One step on four of verl's Parquet rows, in order."""
    rows = [
        {"data_source": "cats", "prompt": [{"role": "user", "content": "a " * (index + 1)}], "ability": "counting"}
        | {"reward_model": {"style": "rule", "ground_truth": "cat"}, "extra_info": {"index": index}}
        for index in range(4)
    ]
    Dataset.from_list(rows).to_parquet(tmp_path / "rows.parquet")
    shared = {"data": read_table(tmp_path / "rows.parquet"), "given": {"processing_class": tiny.tokenizer(chat=True)}}
    shared |= {"max_steps": 1, "per_device_train_batch_size": 4, "max_completion_length": 20}
    yield lambda reward, **options: tiny.trained(tmp_path / "run", rewards=reward, **shared | options)
    assert multiprocessing.active_children() == []


def totals_by_row(trainer):
    batch = trainer.batches[0]
    return batch["token_rewards"].sum(1)[batch["prompt_mask"].sum(1).argsort()].tolist()


@pytest.mark.parametrize(
    ("manager", "scorer"), [("naive", compute_score), ("prime", compute_score), ("batch", compute_scores)]
)
def test_verl_scorers_and_rows_work_unchanged(run, manager, scorer):
    trainer = run(scorer, reward_manager=manager)
    batch = trainer.batches[0]
    cats = (batch["completion_ids"] == tiny.WORDS.index("cat")).sum(1)[batch["prompt_mask"].sum(1).argsort()]
    assert cats.any()
    assert totals_by_row(trainer) == pytest.approx([count + index / 100 for index, count in enumerate(cats.tolist())])
    assert tiny.logged(trainer, f"rewards/{scorer.__name__}/odd_index") == [2]  # of nothing, 1, nothing and 3


def test_prime_runs_instructors_in_other_processes_with_the_same_credit(tmp_path):
    class Watched(RougeInstructor):
        def score_sentences(self, prompts, sentences, log_metric, **columns):
            log_metric("in_a_worker", os.getpid() != parent)
            return super().score_sentences(prompts, sentences, **columns)

    parent = os.getpid()
    naive, prime = (tiny.trained(tmp_path, rewards=Watched(), reward_manager=name) for name in ("naive", "prime"))
    assert prime.batches[1]["token_rewards"].tolist() == naive.batches[1]["token_rewards"].tolist()
    assert (tiny.logged(naive, "in_a_worker"), tiny.logged(prime, "in_a_worker")) == ([0, 0], [1, 1])


def test_prime_forks_no_reward_that_holds_a_model():
    checker = ClassifierInstructor(tiny.classifier(), tokenizer=tiny.tokenizer())
    support, model = SupportInstructor(checker), RewardModel(tiny.classifier(), tokenizer=tiny.tokenizer())
    functions = [RougeInstructor(), checker, support, PrefixInstructor(support), PrefixInstructor(model)]
    rewards = RewardSet(functions, None, Manager(name="prime")).rewards
    assert [reward.runs_in_pool for reward in rewards] == [True, False, False, False, False]


FAILURES = {
    "hangs": (lambda: time.sleep(60), "no answer within reward_timeout=0.5"),
    "raises": (lambda: 1 / 0, "ZeroDivisionError"),
    "dies": (lambda: os._exit(3), "worker died with exit code 3"),
    "gives NaN": (lambda: float("nan"), "returned nan"),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("manager", "failure"), [*(("prime", name) for name in FAILURES), ("naive", "raises"), ("naive", "gives NaN")]
)
def test_a_failing_scorer_stops_the_run_or_takes_the_default(run, caplog, manager, failure):
    fail, cause = FAILURES[failure]

    def flaky(solution_str, extra_info, **_):
        return fail() if extra_info["index"] == 2 else 1.0

    options = {"reward_manager": manager} | ({"reward_timeout": 0.5} if manager == "prime" else {})
    with pytest.raises(ValueError, match=f"flaky failed on row 2.*{cause}.*reward_on_error"):
        run(flaky, **options)
    assert "rewards/flaky/failures: 1" in caplog.text
    trainer = run(flaky, reward_on_error=-5.0, **options)
    assert totals_by_row(trainer) == [1, 1, -5, 1]
    assert tiny.logged(trainer, "rewards/flaky/failures") == [1]
    assert "flaky failed on row 2" in caplog.text


@pytest.mark.parametrize("result", [[float("nan")] * 8, [float("inf")] * 8, [1.0], ["1"] * 8, 1.0])
def test_a_bad_reward_raises_and_names_its_function(tmp_path, result):
    def broken(**_):
        return result

    with pytest.raises(ValueError, match="broken"):
        tiny.trained(tmp_path, rewards=broken)


def test_a_non_finite_sentence_score_names_its_instructor(tmp_path):
    class Unbounded(Instructor):
        def score_sentences(self, prompts, sentences, **columns):
            return [[float("inf")] * len(row) for row in sentences]

    with pytest.raises(ValueError, match="Unbounded failed on row"):
        tiny.trained(tmp_path, rewards=Unbounded())


def test_none_means_does_not_apply_and_async_functions_are_awaited(tmp_path):
    async def sometimes(completions, **_):
        return [1.0, None, 3.0, None]

    def always(completions, **_):
        return [10.0] * 4

    trainer = tiny.trained(tmp_path, rewards=[sometimes, always], per_device_train_batch_size=4, max_steps=1)
    assert tiny.logged(trainer, "rewards/sometimes/mean") == [2]
    assert sorted(trainer.batches[0]["token_rewards"].sum(1).tolist()) == [10, 10, 11, 13]


def test_two_rouge_instructors_log_under_two_names(tmp_path):
    given = tiny.scripted("sat. cat </s>")
    trainer = tiny.trained(tmp_path, rewards=[RougeInstructor(), RougeInstructor(variant="rouge2")], given=given)
    assert tiny.logged(trainer, "rewards/RougeInstructor/mean")[0] == pytest.approx(2 / 3)
    assert tiny.logged(trainer, "rewards/RougeInstructor_2/mean")[0] == 0


@pytest.mark.parametrize(
    ("manager", "reward", "message"),
    [
        ("naive", compute_scores, 'reward_manager="batch"'),
        ("batch", compute_score, "none"),
        ("prime", tiny.cat_share, "none"),
    ],
)
def test_a_manager_that_does_not_fit_the_rewards_is_refused(tmp_path, manager, reward, message):
    with pytest.raises(ValueError, match=message):
        tiny.trainer(tmp_path, rewards=reward, reward_manager=manager)


def test_a_sigterm_that_reaches_a_worker_is_not_the_rows_failure(run, tmp_path):
    def interrupted_once(solution_str, extra_info, **_):
        if extra_info["index"] == 2 and not (tmp_path / "signalled").exists():
            (tmp_path / "signalled").touch()
            signal.raise_signal(signal.SIGTERM)
        return 1.0

    assert totals_by_row(run(interrupted_once, reward_manager="prime", reward_on_error=-5.0)) == [1, 1, 1, 1]
    assert (tmp_path / "signalled").exists()


def test_evaluation_reports_failures_and_side_values(tmp_path):
    def picky(solution_str, extra_info):
        return {"score": 1.0, "accuracy": 1 / extra_info["index"]}

    rows = tiny.prompts(8).add_column("extra_info", [{"index": row % 2 * 4} for row in range(8)])
    metrics = tiny.trainer(tmp_path, rewards=picky, data=rows, reward_on_error=0.0).evaluate(rows)
    assert (metrics["eval_rewards/picky/failures"], metrics["eval_rewards/picky/accuracy"]) == (0.5, 0.25)


@pytest.mark.slow
def test_no_worker_outlives_a_killed_run():
    script = (
        "import os, signal, time; from trl_ext.rewards.pool import WorkerPool\n"
        "pool = WorkerPool(lambda: os.getpid(), 1, 60); print(*pool.map([()]), flush=True)\n"
        "os.kill(os.getpid(), signal.SIGKILL)"
    )
    # This returns once all who hold the pipe, the worker among them, have gone.
    killed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert killed.returncode == -signal.SIGKILL and int(killed.stdout.split()[-1]) != os.getpid()
