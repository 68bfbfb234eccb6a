"""Runs as the Run and Inspect tabs read them."""

import os
import sys
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.reward_training import helpers as labelled
from tests.webui.forms import plan
from tests.webui.runs import logged, spawned, write_lines
from tests.webui.serving import wait_until
from trl_ext.data.stored import write_json
from trl_ext.errors import UsageError
from trl_ext.options.run import CONFIG_FILE
from trl_ext.runs.checkpoints import seal
from trl_ext.webui.form import starting
from trl_ext.webui.form.starting import resume_run, start_run
from trl_ext.webui.markup import render
from trl_ext.webui.monitor.curves import charts
from trl_ext.webui.monitor.library import Library
from trl_ext.webui.monitor.logs import as_on_terminal
from trl_ext.webui.monitor.processes import spawn, stop
from trl_ext.webui.monitor.run import Run
from trl_ext.webui.monitor.samples import before_and_after
from trl_ext.webui.monitor.tables import comparison, overview


def sample(row, *scores):
    sentences = [{"instructor": "mine", "sentence": f"<b>{score}</b>", "score": score} for score in scores]
    return {"row": row, "prediction": "", "references": [], "sentences": sentences, "scores": {"reward": sum(scores)}}


def checkpoint_in(folder):
    write_json(folder / "checkpoint-1" / CONFIG_FILE, {}, 1)
    seal(folder / "checkpoint-1", {"world_size": 1, "sharding": None, "wandb_id": None})


def test_curves_share_their_axes_and_pass_over_a_half_written_line(tmp_path):
    runs = [logged(tmp_path / "a", [0, 6], ending='{"step": 2, "met'), logged(tmp_path / "b", [12, 12, 12])]
    (chart,) = charts(runs, [])
    # The axis runs from −1 to 13, and places count down from its top.
    assert chart.lines == [(0, [(0, 92.86), (50, 50)]), (1, [(0, 7.14), (50, 7.14), (100, 7.14)])]
    assert (chart.metric, chart.latest, [label for _, label in chart.y_ticks]) == ("reward", "6", ["0", "5", "10"])


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False, width=32), min_size=1), st.sampled_from([1, 400]))
def test_any_curve_fits_its_chart(values, repeats):
    run = Run(Path("absent"))
    run.logs = [{"step": step, "metrics": {"loss": value}} for step, value in enumerate(values * repeats)]
    (chart,) = charts([run], ["loss", "not logged"])
    points = chart.lines[0][1]
    assert len(points) <= 300 and all(0 <= place <= 100 for point in points for place in point)
    assert 2 <= len({label for _, label in chart.y_ticks}) == len(chart.y_ticks) <= 6


def test_samples_are_paired_ordered_and_coloured_on_one_scale(tmp_path):
    for step, rows in {
        0: [sample(7, 0.25), sample(3, 0.25)],
        9: [sample(7, 0)],
        10: [sample(7, -1), sample(3, 1)],
    }.items():
        write_lines(tmp_path / "predictions" / f"eval-step-{step}.jsonl", rows)
    logged(tmp_path, [0] * 11, "eval_reward")
    page = before_and_after(Run(tmp_path), "validation", "most improved", page=99)
    assert page["titles"] == ["Start (step 0)", "Latest (step 10)"]
    assert (page["page"], [row[0]["row"] for row in page["rows"]]) == (1, [3, 7])
    assert [side["instructors"]["mine"][0]["strength"] for side in page["rows"][1]] == [50, 100]
    assert '<mark class="loses" style="--strength: 100">&lt;b&gt;-1&lt;/b&gt;' in render("samples", **page)
    assert before_and_after(Run(tmp_path), "training", "most improved", 1)["source"] == "validation"  # all that it has


def test_runs_are_compared_by_what_differs_and_a_damaged_one_hides_no_other(tmp_path):
    for name, rate in (("a", 0.1), ("b", 0.2)):
        config = {"seed": 1, "learning_rate": rate, "output_dir": name}
        report = {"before": {"reward": 0}, "after": {"reward": rate}, "steps": 5, "config": config}
        write_json(tmp_path / name / "report.json", report, 1)
    write_json(tmp_path / "later" / "report.json", {}, 2)
    logged(tmp_path / "by hand", [1, 3], "eval_reward")
    (tmp_path / "no run").mkdir()
    runs = Library(tmp_path).all()
    assert {row["name"]: (row["state"], row.get("values")) for row in overview(list(runs.values()))} == {
        **{
            "a": ("finished", {"Start (step 0)": 0, "Result (step 5)": 0.1}),
            "b": ("finished", {"Start (step 0)": 0, "Result (step 5)": 0.2}),
        },
        **{"later": ("unreadable", None), "by hand": ("unfinished", {"Start (step 0)": 1, "Latest (step 1)": 3})},
    }
    table = comparison([runs["a"], runs["b"]])
    assert (table["options"], table["metrics"]) == ({"learning_rate": ["0.1", "0.2"]}, {"reward": [0, 0.1, 0, 0.2]})
    with pytest.raises(UsageError, match="No such run"):
        Library(tmp_path / "no run").get("../a")


LAST = {"Last (step 9, not kept)": -1}


@pytest.mark.parametrize(
    ("kept", "supervised", "values", "outputs"),
    [
        (0, None, {"Start (kept as the result)": 2} | LAST, ["0", "9"]),
        (4, None, {"Start (step 0)": 1, "Result (step 4)": 2} | LAST, ["0", "4"]),
        (0, 2, {"Start (untrained)": 1, "Supervised stage (kept as the result)": 2} | LAST, ["untrained", "0", "9"]),
        (
            4,
            3,
            {"Start (untrained)": 1, "Supervised stage (step 0)": 3, "Result (step 4)": 2} | LAST,
            ["untrained", "0", "4"],
        ),
    ],
)
def test_each_stage_is_named_and_none_stands_against_itself(tmp_path, kept, supervised, values, outputs):
    report = {"before": {"reward": 1}, "after": {"reward": 2}, "last": {"after": {"reward": -1}}, "steps": 9}
    report |= {"best_step": kept, "supervised": supervised and {"reward": supervised}}
    write_json(tmp_path / "report.json", report, 1)
    for name, text in (("untrained-step-0", "untrained"), *((f"step-{step}", str(step)) for step in (0, 4, 9))):
        write_lines(tmp_path / "predictions" / f"eval-{name}.jsonl", [{"prediction": text}])
    assert overview([Run(tmp_path)])[0]["values"] == values
    assert all(label in render("comparison", **comparison([Run(tmp_path)])) for label in values)
    (row,) = before_and_after(Run(tmp_path), "validation", "most improved", 1)["rows"]
    assert [side["text"] for side in row] == outputs


def test_rows_with_unsupported_sentences_can_come_first(tmp_path):
    span = {"start": 5, "end": 9, "text": "Dog.", "support": 0.1, "passage": "A <cat>."}
    rows = [{"row": row, "prediction": "Cat. Dog.", "unsupported": [span] * (row == 6)} for row in range(7)]
    write_lines(tmp_path / "predictions" / "eval-step-0.jsonl", rows)
    page = before_and_after(logged(tmp_path, [1], "eval_reward"), "validation", "unsupported first", 1)
    assert [row[0]["row"] for row in page["rows"]] == [6, 0, 1, 2, 3] and "unsupported first" in page["orders"]
    html = render("samples", **page)
    assert 'Cat. <u class="unsupported">Dog.</u>' in html and "A &lt;cat&gt;." in html


def test_a_run_in_its_supervised_stage_shows_that_stage(tmp_path):
    logged(tmp_path / "a" / "supervised", [3, 1], "loss")
    checkpoint_in(tmp_path / "a" / "supervised")
    run = Library(tmp_path).get("a")
    assert "Supervised stage, step 1" in render("status", run=run) and run.checkpoint == "supervised/checkpoint-1"
    assert [(chart.metric, chart.latest) for chart in charts([run], [])] == [("supervised/loss", "1")]
    write_json(run.supervised.folder / CONFIG_FILE, {}, 1)
    run = logged(run.folder, [0.1, 0.3], "eval_rouge1")
    assert overview([run])[0]["values"] == {"Supervised stage (step 0)": 0.1, "Latest (step 1)": 0.3}
    assert "Supervised stage" not in render("status", run=run)


def test_a_log_reads_as_on_a_terminal():
    assert as_on_terminal("\x1b[31mred\x1b[0m\r\n 1/2\r 2/2\r  \r\n摘".encode()[:-1]) == "red\n 2/2\n\ufffd"


def test_a_failed_run_elsewhere_shows_its_message_and_not_an_earlier_report(library, tmp_path):
    write_json(tmp_path / "out" / "report.json", {"after": {"reward": 1}}, 1)
    name = spawned(library, tmp_path / "out", "raise SystemExit('error: rows.csv does not exist.')")
    wait_until(lambda: not library.get(name).is_live)
    assert (library.get(name).state, library.get(name).error) == ("failed", "rows.csv does not exist.")
    with pytest.raises(UsageError, match="not running"):
        stop(library.get(name))
    # Its id may go to another process, which must be neither shown nor killed.
    run = library.get(name)
    write_json(run.record_file, run.record | {"pid": os.getpid()}, 1)
    assert not library.get(name).is_live


def test_cancelling_a_run_ends_its_workers_too(library, tmp_path):
    code = "import subprocess, sys; subprocess.run([sys.executable, '-S', '-c', 'import time; time.sleep(600)'])"
    run = library.get(spawned(library, tmp_path / "runs" / "a", code))
    assert run.state == "starting"
    (worker,) = wait_until(run.process.children)
    stop(run)
    wait_until(lambda: library.get("a").state == "stopped")
    wait_until(
        lambda: not any(each.pid == worker.pid and each.info["cmdline"] for each in psutil.process_iter(["cmdline"]))
    )


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ({"gamma": "2"}, "out of range"),
        ({"num_processes": "4096", "use_cpu": "true"}, "this machine has"),
        ({"accelerate_config": "multi_node"}, "several machines"),
        ({"resume_from_checkpoint": "auto"}, "needs output_dir"),
        ({"output_dir": "used"}, "already holds a run"),
        ({"output_dir": "used", "resume_from_checkpoint": "auto"}, "already holds a run"),
        ({"output_dir": "used", "resume_from_checkpoint": "other/checkpoint-1"}, "already holds a run"),
        ({"output_dir": "used", "resume_from_checkpoint": "mistyped"}, "no whole checkpoint"),
        ({"output_dir": "used/report.json/below"}, "cannot be written"),
    ],
)
def test_a_run_that_cannot_start_here_is_refused(texts, message, library, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_json(tmp_path / "used" / "report.json", {}, 1)
    checkpoint_in(tmp_path / "other")
    with pytest.raises(UsageError, match=message):
        start_run(plan(**texts), library)
    assert not library.all() and not Run(tmp_path / "used").control.exists()


def test_a_run_that_never_overwrote_its_folder_does_not_resume_the_earlier_one(library, tmp_path, monkeypatch):
    monkeypatch.setattr(starting, "spawn", lambda run, _, *rest: spawn(run, [sys.executable, "-S", "-c", "0"], *rest))
    checkpoint_in(tmp_path / "runs" / "a")
    start_run(plan(output_dir=str(tmp_path / "runs" / "a"), overwrite_output_dir="true"), library)
    wait_until(lambda: not library.get("a").is_live)
    with pytest.raises(UsageError, match="was to overwrite"):
        resume_run(library.get("a"), library)
    library.get("a").progress_file.touch()  # it did train, so the checkpoint is its own
    assert "resume_from_checkpoint: auto" in resume_run(library.get("a"), library).config_file.read_text()


@pytest.mark.matrix
def test_a_run_is_stopped_and_then_resumed_to_its_end(library):
    sizes = {"num_envs": "4", "eval_episodes": "4", "per_device_train_batch_size": "4", "learning_starts": "4"}
    tiny_run = plan("slateq", **sizes, max_steps="40", logging_steps="1", report_to="")
    name = start_run(tiny_run, library).name
    with pytest.raises(UsageError, match="is running with this config"):
        start_run(tiny_run, library)
    library.get(name).stop_file.touch()  # as `stop` does to a run that trains; asked now, it cannot finish first
    wait_until(lambda: not library.get(name).is_live)
    stopped = library.get(name)
    assert (stopped.state, stopped.checkpoint, stopped.progress.step) == ("stopped", "checkpoint-1", 1), stopped.log
    resume_run(stopped, library)
    wait_until(lambda: not library.get(name).is_live)
    finished = library.get(name)
    assert finished.state == "finished", finished.log
    assert [line["step"] for line in finished.logs if "loss" in line["metrics"]] == list(range(1, 41))
    assert overview([finished])[0]["metric"] == "mean_return"


@pytest.mark.matrix
def test_a_reward_model_is_trained_from_the_form(library, tmp_path):
    labels = labelled.written(tmp_path / "labels.jsonl", labelled.rows("spans"))
    texts = {"model_name_or_path": labelled.encoder(tmp_path / "base"), "learning_rate": "5e-3", "max_length": "32"}
    name = start_run(plan("reward", True, train_file=labels, **texts, report_to=""), library).name
    wait_until(lambda: not library.get(name).is_live)
    finished = library.get(name)
    assert finished.state == "finished", finished.log
    (row,) = overview([finished])
    assert (row["metric"], list(row["values"].values())[-1]) == ("auc", 1.0)
