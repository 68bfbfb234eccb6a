"""`trl-ext evaluate`, `predict` and `export`, on one tiny run."""

import csv
import io
import json
import re
import runpy
import subprocess
import sys

import pytest
import torch
from datasets import Dataset
from huggingface_hub import ModelCard
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from tests import processes, tiny
from tests.scripts.recipes import call, report
from trl_ext.errors import UsageError

EVALUATE, PREDICT, EXPORT = (f"trl_ext/commands/{name}.py" for name in ("evaluate", "predict", "export"))
SUMMARIES = {"a": "cat sat.", "b": "dog ran. cat ran."}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """An adapter on a chat model, which has learned SUMMARIES from the column "text" under a template."""
    folder = tmp_path_factory.mktemp("trained")
    rows = [{"text": text, "summary": summary} for text, summary in SUMMARIES.items()]
    Dataset.from_list(rows * 20).to_csv(folder / "rows.csv")
    call(
        "recipes/summarize_sft.py",
        *("--model_name_or_path", tiny.saved(folder / "base", tiny.model("llama"), chat=True)),
        *("--train_file", folder / "rows.csv", "--document_column", "text", "--output_dir", folder / "run"),
        *("--eval_file", folder / "rows.csv"),
        *("--prompt_template", "c {document}", "--system_prompt", "yes", "--max_completion_length", 6),
        *("--use_peft", "--lora_modules_to_save", "lm_head", "--learning_rate", 0.02, "--max_steps", 80),
        *("--eval_strategy", "no", "--save_steps", 80, "--report_to", "none", "--bf16", "false"),
    )
    return folder / "run"


def predict(capsys, model, *flags, stdin=b""):
    capsys.readouterr()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        call(PREDICT, "--model_name_or_path", model, *flags)
    return capsys.readouterr().out


def test_evaluate_repeats_the_runs_own_scores(tmp_path, run):
    data = ["--eval_file", run.parent / "rows.csv", "--document_column", "text"]
    call(EVALUATE, "--model_name_or_path", run, *data, "--output_dir", tmp_path)
    assert report(tmp_path)["after"] == report(run)["after"]
    assert report(tmp_path)["config"]["prompt_template"] == "c {document}" and "before" not in report(tmp_path)


@pytest.mark.parametrize("flag", ["--eval_file", "--test_file"])
def test_evaluate_needs_no_training_data(tmp_path, run, flag):
    (tmp_path / "rows.csv").write_text("document,summary\na,cat sat.\na,dog sat.\n")
    call(EVALUATE, "--model_name_or_path", run, flag, tmp_path / "rows.csv", "--output_dir", tmp_path / "scores")
    assert report(tmp_path / "scores")["after"]["rouge1"] == (1 + 0.5) / 2


def test_evaluate_never_replaces_a_runs_report(run):
    with pytest.raises(UsageError, match="holds a run or a report already"):
        call(EVALUATE, "--model_name_or_path", run, "--output_dir", run)


def test_predict_keeps_each_lines_place_and_leaves_no_file(tmp_path, monkeypatch, capsys, run):
    monkeypatch.chdir(tmp_path)
    printed = predict(capsys, run, "--per_device_eval_batch_size", 1, stdin=b"b\r\n\r\n" + b"a\n" * 17 + b"b")
    assert printed.splitlines() == [SUMMARIES["b"], "", *[SUMMARIES["a"]] * 17, SUMMARIES["b"]]
    assert not list(tmp_path.iterdir())


def test_predict_takes_one_document_or_a_table_from_standard_input(capsys, run):
    whole = predict(capsys, run, "--input_format", "document", "--output_format", "jsonl", stdin=b"a\nb\n")
    assert json.loads(whole)["document"] == "a\nb"
    assert predict(capsys, run / "checkpoint-80", "--input_format", "jsonl", stdin=b'{"text": "a"}') == "cat sat.\n"


def test_predict_adds_a_column_to_a_table_and_writes_no_formula(tmp_path, capsys, run):
    (tmp_path / "new.csv").write_text("id;Text\n007;a\n=1+1;b\n")
    assert not predict(capsys, run, "--input_file", tmp_path / "new.csv", "--output_file", tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file, delimiter=";"))
    assert rows == [["id", "Text", "prediction"], ["007", "a", SUMMARIES["a"]], ["'=1+1", "b", SUMMARIES["b"]]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Standard input is empty"),
        (["--input_file", "new.csv"], r'no column "text" \(it has: body, prediction\). Pass --document_column'),
        (["--input_file", "new.csv", "--document_column", "body", "--output_file", "out.csv"], '"prediction" already'),
        (["--output_file", "new.csv"], "new.csv exists"),
        (["--output_file", "out.docx"], "must end in"),
        (["--document_column", "body"], "the input is text"),
        (["--learning_rate", 1], "an option of training"),
        (["--truncation", "drop"], "without a summary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_in_predict_writes_nothing(tmp_path, monkeypatch, capsys, run, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "new.csv").write_text("body,prediction\na,b\n")
    with pytest.raises(UsageError, match=message):
        predict(capsys, run, *flags)
    assert [path.name for path in tmp_path.iterdir()] == ["new.csv"]


def test_export_merges_the_adapter_and_its_card_works(tmp_path, monkeypatch, capsys, run):
    monkeypatch.chdir(tmp_path)
    call(EXPORT, "--model_name_or_path", run, "--output_dir", "my <model>", "--license", "mit")
    merged, problems = AutoModelForCausalLM.from_pretrained("my <model>", output_loading_info=True)
    assert not any(problems.values()) and not list(tmp_path.glob("*/adapter*"))
    ids = torch.tensor([tiny.ids("a b c")])
    expected = AutoPeftModelForCausalLM.from_pretrained(run)(ids).logits
    torch.testing.assert_close(merged(ids).logits, expected, atol=1e-4, rtol=0)
    assert predict(capsys, "my <model>", stdin=b"b") == SUMMARIES["b"] + "\n"

    card = ModelCard.load(tmp_path / "my <model>" / "README.md")
    assert (card.data.license, card.data.pipeline_tag) == ("mit", "summarization")
    assert r"# my \<model\>" in card.text and str(run.parent) not in card.content
    assert f"| rouge1 | {report(run)['before']['rouge1']:.4f} | 1.0000 |" in card.text
    (example,) = re.findall(r"```python\n(.*?)```", card.text, re.DOTALL)
    (tmp_path / "example.py").write_text(example.replace("Your text.", "b"))
    runpy.run_path("example.py")
    assert capsys.readouterr().out == SUMMARIES["b"] + "\n"
    with pytest.raises(UsageError, match="is not empty"):
        call(EXPORT, "--model_name_or_path", run, "--output_dir", "my <model>")


def test_a_checkpoints_card_does_not_claim_the_runs_final_scores(tmp_path, run):
    call(EXPORT, "--model_name_or_path", run / "checkpoint-80", "--output_dir", tmp_path, "--dtype", "bfloat16")
    assert "rouge1" not in (tmp_path / "README.md").read_text()
    assert AutoModelForCausalLM.from_pretrained(tmp_path).dtype == torch.bfloat16


@pytest.mark.slow
def test_predict_prints_nothing_but_its_summaries(run):
    command = [sys.executable, "-m", "trl_ext.cli", "predict", "--model_name_or_path", run]
    printed = subprocess.check_output(command, input="a\nb\n", env=processes.ENVIRONMENT, text=True)
    assert printed.splitlines() == list(SUMMARIES.values())


@pytest.mark.matrix
def test_launch_evaluates_on_two_ranks_as_on_one(tmp_path, run):
    launch = [
        "launch",
        "--num_processes",
        2,
        "--main_process_ip",
        "127.0.0.1",
        "--main_process_port",
        processes.free_port(),
    ]
    data = ["--eval_file", run.parent / "rows.csv", "--document_column", "text", "--output_dir", tmp_path]
    processes.run("trl_ext/cli.py", *launch, "evaluate", "--model_name_or_path", run, *data)
    assert (report(tmp_path)["world_size"], report(tmp_path)["after"]) == (2, report(run)["after"])
