"""Evaluation with several samples of each prompt."""

import itertools
import json
import random
from statistics import fmean

import pytest
from scipy import stats

from tests import tiny
from trl_ext.errors import UsageError
from trl_ext.evaluation.statistics import pass_at


def test_pass_at_k_is_the_mean_over_every_draw_of_k():
    assert pass_at([1, 0, 0, 1, 0], 2) == pytest.approx(1 - 3 / 10)
    draw = random.Random(0)
    for count in range(1, 8):
        scores = [draw.choice([0, 1, draw.uniform(-2, 2)]) for _ in range(count)]
        for k in range(1, count + 1):
            assert pass_at(scores, k) == pytest.approx(fmean(map(max, itertools.combinations(scores, k))))


def has_cat(completions, **_):
    return [float("cat" in text) for text in completions]


def test_a_run_gives_the_mean_and_pass_at_k_with_intervals_by_prompt(tmp_path):
    given = {"eval_dataset": tiny.prompts(12)}
    trainer = tiny.trained(tmp_path, rewards=has_cat, given=given, num_generations_eval=3, keep_model="last")
    metrics = trainer.evaluate()

    def by_prompt(step):
        records = map(json.loads, (tmp_path / "predictions" / f"eval-step-{step}.jsonl").read_text().splitlines())
        scores = sorted((record["row"], record["scores"]["reward"]) for record in records)
        return [[score for _, score in own] for _, own in itertools.groupby(scores, lambda pair: pair[0])]

    def interval(values):
        return pytest.approx([fmean(values), *stats.ttest_1samp(values, 0).confidence_interval()])

    rows = by_prompt(2)
    assert list(map(len, rows)) == [3] * 12 and any(0 < sum(row) < 3 for row in rows)
    expected = {"reward": list(map(fmean, rows)), "pass@1": list(map(fmean, rows)), "pass@3": list(map(max, rows))}
    expected["pass@2"] = [{0: 0, 1: 2 / 3}.get(sum(row), 1) for row in rows]
    for name, values in expected.items():
        assert [metrics[f"eval_{name}{end}"] for end in ("", "_low", "_high")] == interval(values)
    gains = [max(now) - max(then) for now, then in zip(rows, by_prompt(0), strict=True)]
    assert list(trainer.report().figures["gain"]["pass@3"].values()) == interval(gains)


def test_pass_at_k_can_choose_the_best_model(tmp_path):
    options = {"num_generations_eval": 2, "given": {"eval_dataset": tiny.prompts(2)}}
    assert tiny.trainer(tmp_path, metric_for_best_model="pass@2", **options).args.eval_temperature == 1
    with pytest.raises(UsageError, match="is not measured"):
        tiny.trainer(tmp_path, metric_for_best_model="pass@4", **options)


@pytest.mark.parametrize("options", [{"eval_temperature": 0}, {"eval_num_beams": 2}])
def test_samples_that_would_all_be_the_same_are_refused(tmp_path, options):
    with pytest.raises(UsageError, match="the same one each time"):
        tiny.arguments(tmp_path, num_generations_eval=2, **options)
