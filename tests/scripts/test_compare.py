"""`trl-ext compare`, and which rows `evaluate` takes for held out."""

import json

import pytest
from scipy import stats

from tests import tiny
from tests.scripts.recipes import QUICK, call, inputs, report
from trl_ext.errors import UsageError
from trl_ext.webui.form.comparing import comparisons
from trl_ext.webui.monitor.run import Run

COMPARE, EVALUATE = (f"trl_ext/commands/{name}.py" for name in ("compare", "evaluate"))
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With a run that has learned the summaries from the first 40 of 80 documents, and 12 others."""
    folder = tmp_path_factory.mktemp("compared")
    learning = ["--max_steps", 30, "--learning_rate", 0.02, "--max_train_samples", 40, "--output_dir", folder / "run"]
    call("recipes/summarize_sft.py", *inputs(folder, "bart", rows=80), *QUICK, *learning)
    tiny.prompts(92).select(range(80, 92)).rename_column("prompt", "document").to_json(folder / "new.jsonl")
    return folder


def column(path, name):
    return [json.loads(line)[name] for line in path.read_text().splitlines()]


def test_two_models_get_paired_intervals_a_verdict_and_outputs(folder, tmp_path, capsys):
    start, run = folder / "run" / "model-at-step-0", folder / "run"
    for name, pair, word in (
        ("up", (start, run), "better"),
        ("down", (run, start), "worse"),
        ("same", (run, run), "unclear"),
    ):
        call(COMPARE, *pair, "--eval_file", folder / "new.jsonl", "--output_dir", tmp_path / name)
        assert report(tmp_path / name)["verdict"] == word and f"Verdict: {word}" in (printed := capsys.readouterr().out)
    assert "  B: cat sat. dog ran." in printed
    first, second = (
        [each["rouge1"] for each in column(tmp_path / "up" / "predictions" / f"eval-{label}-step-0.jsonl", "scores")]
        for label in "AB"
    )
    gain = report(tmp_path / "up")["gain"]["rouge1"]
    assert (gain["low"], gain["high"]) == pytest.approx(stats.ttest_rel(second, first).confidence_interval())


def test_the_web_ui_finds_the_same_from_stored_outputs(folder, tmp_path):
    flags = ["--model_name_or_path", folder / "bart", "--train_file", folder / "rows.jsonl", *QUICK]
    flags += ["--learning_rate", 0.02, "--keep_model", "last"]
    runs = [tmp_path / name for name in ("a", "b", "other_rows")]
    for run, steps in zip(runs, (1, 12, 2), strict=True):
        held_out = ["--eval_file", folder / "new.jsonl"] * (run.name != "other_rows")
        call("recipes/summarize_sft.py", *flags, *held_out, "--max_steps", steps, "--output_dir", run)
    call(COMPARE, *runs[:2], "--eval_file", folder / "new.jsonl", "--output_dir", tmp_path / "out")
    paired, unpaired = comparisons(Run(runs[1]), [Run(runs[0]), Run(runs[2])])
    found, expected = paired["report"].to_dict(), report(tmp_path / "out")
    assert found["gain"]["rouge1"]["gain"] and paired["rows"] == 12
    assert all(found[part] == expected[part] for part in ("verdict", "reasons", "gain"))
    assert "report" not in unpaired and unpaired["command"].startswith("trl-ext compare ")


def test_rewards_decide_if_named_and_rows_that_were_trained_on_are_said(folder, tmp_path):
    (tmp_path / "own.py").write_text(
        "def few_dogs(completions, **_):\n    return [-('dog ran' in c) for c in completions]\n"
    )
    flags = ["--eval_file", folder / "rows.jsonl", "--reward_funcs", f"{tmp_path}/own.py:few_dogs"]
    call(COMPARE, folder / "bart", folder / "run", *flags, "--output_dir", tmp_path / "out")
    result = report(tmp_path / "out")
    assert result["verdict"] == "worse" and "36 of the 80 validation rows have a document" in result["reasons"][-1]


def test_one_file_for_validation_and_test_is_said_in_a_runs_report_and_a_comparison(folder, tmp_path):
    twice = ["--eval_file", folder / "new.jsonl", "--test_file", folder / "new.jsonl"]
    start = ["--model_name_or_path", folder / "bart", "--train_file", folder / "rows.jsonl"]
    call("recipes/summarize_sft.py", *start, *QUICK, *twice, "--output_dir", tmp_path / "run")
    call(COMPARE, folder / "bart", tmp_path / "run", *twice, "--output_dir", tmp_path / "out")
    for name in ("run", "out"):
        assert "12 of the 12 test rows have a document of the validation" in report(tmp_path / name)["reasons"][-1]


def test_of_a_training_file_only_documents_that_the_run_never_saw_are_scored(folder, tmp_path):
    model = ["--model_name_or_path", folder / "run"]
    call(EVALUATE, *model, "--train_file", folder / "rows.jsonl", "--output_dir", tmp_path / "out")
    unseen = column(folder / "run" / "predictions" / "eval-step-0.jsonl", "row")
    scored = column(tmp_path / "out" / "predictions" / "eval-step-0.jsonl", "row")
    assert 0 < len(scored) < 8 and all(row >= 40 or row in unseen for row in scored)


@pytest.mark.parametrize(("words", "message"), [(1, "Name two models"), (2, "Pass --eval_file"), (3, "Name two")])
def test_mistakes_are_named(folder, tmp_path, words, message):
    with pytest.raises(UsageError, match=message):
        call(COMPARE, *[folder / "run"] * words, "--output_dir", tmp_path / "out")


def test_a_python_run_on_prompts_needs_no_references_and_no_column_flags(tmp_path, capsys):
    rows, run = tiny.prompts(24).select_columns("prompt"), tmp_path / "run"
    rows.select(range(16, 24)).to_json(tmp_path / "new.jsonl")
    tiny.trained(run, data=rows.select(range(16)), save_strategy="steps", max_steps=12).save_model()
    flags = ["--eval_file", tmp_path / "new.jsonl", "--output_dir"]
    call(COMPARE, run / "model-at-step-0", run, "--reward_funcs", "tests.tiny.cat_share", *flags, tmp_path / "both")
    call(EVALUATE, "--model_name_or_path", run, *flags, tmp_path / "one")
    assert report(tmp_path / "both")["verdict"] == "better" and "rouge1" not in report(tmp_path / "one")["after"]
