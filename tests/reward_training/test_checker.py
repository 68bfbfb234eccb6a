"""A checker from its labels to its uses, on tiny models."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from trl import RewardConfig

from tests import tiny
from tests.reward_training.helpers import encoder, rows, train, written
from tests.scripts.recipes import call, report
from trl_ext.data.files import read_table
from trl_ext.errors import UsageError
from trl_ext.reward_training.checker_trainer import CheckerTrainer, fit_calibration
from trl_ext.reward_training.labels import read_labels, sentences_with_documents
from trl_ext.reward_training.quality import Cases, calibration_error
from trl_ext.rewards import EntailmentInstructor, ProcessRewardInstructor, RewardModel
from trl_ext.rewards.checker import Checker, novelty
from trl_ext.rewards.passages import document_text
from trl_ext.rewards.reference_free import NLI_MODEL
from trl_ext.scripts.reward_run import LabelData, defaults_for_labels

NLI_LABELS = {"id2label": {0: "ENTAILMENT", 1: "neutral", 2: "contradiction"}}
EVALUATE = "trl_ext/commands/evaluate.py"
LORA = ("--use_peft", "--lora_target_modules", "all-linear")


def marked(count=80):
    """Every document has every word, so overlap cannot tell that the dogs are wrong."""
    return [{"document": f"{row.pop('prompt')} a b c d cat dog"} | row for row in rows("spans", count)]


def nli(folder):
    return encoder(folder / "nli", hf.AutoModelForSequenceClassification, **NLI_LABELS)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checker")
    held_out = written(folder / "held_out.jsonl", marked(100)[80:])
    flags = ("--eval_file", held_out, "--test_file", held_out, "--num_train_epochs", 6)
    return folder / "reward", held_out, train(folder, nli(folder), marked(), *flags)


def test_a_checker_beats_word_overlap_and_its_own_start(run):
    *_, result = run
    baselines = {name: each["auc"] for name, each in result["baselines"].items()}
    assert result["after"] == {"auc": 1.0} and result["verdict"] == "better"
    assert baselines["word overlap"] == 0.5 and baselines["the untrained model"] < 1


def test_evaluate_finds_the_probabilities_that_the_run_reported(run, tmp_path):
    folder, held_out, result = run
    call(
        "trl_ext/commands/evaluate.py",
        "--model_name_or_path",
        folder,
        "--eval_file",
        held_out,
        "--output_dir",
        tmp_path,
    )
    again, scored = report(tmp_path), read_table(tmp_path / "scores.jsonl")
    assert again["after"] == result["after"] and len(scored) == 60
    for each in (result, result["test"]):
        assert again["calibration_error"] == pytest.approx(each["calibration_error"], abs=1e-5)
    assert all((row["score"] > 0.5) == ("cat" in row["sentence"]) == row["is_sound"] for row in scored)


def test_a_reward_reads_a_record_in_any_form(run):
    record, reward = {"a": {"b": "cat"}, "c": ["d", "dog"]}, EntailmentInstructor(str(run[0]), document_column="facts")
    forms = [record, json.dumps(record), ["a b: cat", "c: d", "c: dog"], "a b: cat\n\nc: d\n\nc: dog", "a"]
    *same, other = reward(["a"] * 5, ["a cat"] * 5, facts=forms)
    assert same == pytest.approx([same[0]] * 4) and other != pytest.approx(same[0])


def test_a_checker_is_read_only_as_it_was_trained(run):
    with pytest.raises(UsageError, match="entailment:MODEL"):
        RewardModel(str(run[0]), "entailment")
    with pytest.raises(UsageError, match="reads as it was trained"):
        EntailmentInstructor(str(run[0]), max_windows=None)


@pytest.mark.parametrize("table", [marked(30), rows("spans", 30)], ids=["checker", "steps"])
def test_training_takes_the_padding_that_trl_leaves_open_on_an_h100(tmp_path, monkeypatch, table):
    resolve = RewardConfig.__post_init__

    def as_on_an_h100(config):
        resolve(config)
        config.pad_to_multiple_of = "auto"

    monkeypatch.setattr(RewardConfig, "__post_init__", as_on_an_h100)
    assert train(tmp_path, nli(tmp_path), table, "--max_steps", 1)["steps"] == 1


@pytest.mark.parametrize(("kind", "flags"), [("bert", LORA), ("llama", ("--max_length", 12))])
def test_a_model_without_an_nli_head_is_served_as_it_was_trained(tmp_path, monkeypatch, kind, flags):
    built, original = [], CheckerTrainer.train
    monkeypatch.setattr(CheckerTrainer, "train", lambda self: built.append(self) or original(self))
    start = encoder(tmp_path / "start") if kind == "bert" else tiny.saved(tmp_path / "start", tiny.model(kind))
    table = [row | {"document": f"a </s> ran. {row['document'][:-4]} sat. c d ran."} for row in marked(40)]
    held_out = written(tmp_path / "held_out.jsonl", table[30:])
    result = train(tmp_path, start, table[:30], "--eval_file", held_out, "--num_train_epochs", 1, *flags)
    pairs = sentences_with_documents(read_labels(read_table(held_out), "rows"))
    _, in_training = built[0]._score(built[0].eval_dataset)
    assert EntailmentInstructor(str(tmp_path / "reward")).probabilities(*pairs) == pytest.approx(in_training, abs=1e-5)
    assert "the untrained model" not in result["baselines"] and result["baselines"]["word overlap"]["auc"] == 1


def test_only_rows_with_a_document_change_the_defaults(tmp_path):
    def defaults(table):
        return defaults_for_labels({"train_file": written(tmp_path / "labels.jsonl", table)})

    assert defaults(marked(2))["model_name_or_path"] == NLI_MODEL
    assert defaults(rows("spans", 2)) == defaults([row | {"document": "a"} for row in rows("pairs", 2)]) == {}


def test_held_out_rows_need_documents_too(tmp_path):
    files = (written(tmp_path / f"{name}.jsonl", table) for name, table in enumerate([marked(4), rows("spans", 4)]))
    with pytest.raises(UsageError, match="another kind"):
        LabelData(*files).load(False)


@pytest.mark.parametrize(
    ("sentence", "count"),
    [
        ("Maria repairs the boat.", 0),
        ("The boats were repaired.", 1),
        ("Maria sold sold a boat.", 2),
        ("The boats of Anna.", 4),
        ("Maria repaired 12 boats in 2020.", 2),
    ],
)
def test_novelty_counts_lacking_words_once_and_names_and_numbers_more(sentence, count):
    assert novelty("Maria repaired the twelve boats in May.", sentence) == count


@given(st.text(max_size=40), st.text(max_size=20))
def test_what_the_document_holds_is_not_new(sentence, other):
    assert novelty(f"{other} \n {sentence}", sentence) == 0


def test_a_checkers_probability_by_hand():
    checker = Checker(label=1, novelty_cost=math.log(2), slope=2.0, bias=math.log(3))
    log_odds = checker.log_odds(torch.tensor([[0.1, 0.8, 0.1]]).log())
    assert checker.calibrated(log_odds, torch.tensor([1])).item() == pytest.approx(24 / 25)  # odds of 4 ** 2 / 2 * 3


def test_calibration_recovers_the_true_probabilities():
    rng = np.random.default_rng(0)
    log_odds, novelties = rng.normal(0, 4, 20000), rng.integers(8, size=20000)
    is_sound = rng.random(20000) < expit(0.5 * log_odds - 0.1 * novelties + 1.5)
    found = fit_calibration(Checker(0), log_odds, novelties, is_sound)
    assert (found.slope, found.novelty_cost) == pytest.approx((0.5, 0.1), abs=0.02)
    assert found.bias == pytest.approx(1.5, abs=0.1)
    backwards = fit_calibration(Checker(0), -log_odds, -novelties, is_sound)
    assert backwards.slope > 0 == backwards.novelty_cost


def test_calibration_error_by_hand():
    few = Cases(np.arange(4), np.array([True, False, True, True]), {})
    assert calibration_error(np.array([0.25, 0.25, 0.9, 1.0]), few) == pytest.approx((0.5 + 0.1) / 4)


def test_a_record_is_read_as_a_line_for_each_value():
    record = {"name": "Zoë", "facts": {"BusinessParking": {"valet": False, "car_lot": None}}, "stars": [4.5, 0]}
    lines = ["name: Zoë", "Business Parking valet: no", "Business Parking car lot: unknown", "stars: 4.5", "stars: 0"]
    assert document_text(json.dumps(record)) == "\n\n".join(lines)
    assert document_text(record) == "\n\n".join(lines[:2] + lines[3:])  # a table fills in other rows' keys with None
    assert document_text(["One.", "Two."]) == "One.\n\nTwo." and document_text("[1] One.") == "[1] One."


def test_predict_marks_the_sentences_that_a_checker_finds_unsupported(run, tmp_path, monkeypatch, caplog):
    texts = ["a cat\n\nb dog\n\nc cat\n\nb dog", "d cat"]
    writer = SimpleNamespace(predict=lambda *_: iter(texts))
    monkeypatch.setattr("trl_ext.scripts.trained.load_writer", lambda *_: writer)
    document = marked(100)[-1]["document"]
    (documents := tmp_path / "new.txt").write_text(f"{document}\n\n{document}\n")
    flags = ["--model_name_or_path", tiny.saved(tmp_path / "writer", tiny.model("t5")), "--input_file", documents]

    def predict(name, *more):
        call("trl_ext/commands/predict.py", *flags, "--output_file", tmp_path / name, *more)
        return tmp_path / name

    checker = ("--faithfulness_model", run[0])
    caplog.set_level("INFO")
    assert predict("out.txt", *checker).read_text() == "a cat  [[b dog]]  c cat  [[b dog]]\n\nd cat\n"
    assert "marked as unsupported: 2." in caplog.text
    found = [json.loads(cell) for cell in read_table(predict("out.csv", *checker))["unsupported"]]
    assert [[(span["start"], span["end"]) for span in row] for row in found] == [[(7, 12), (21, 26)], [], []]
    assert "[[" not in predict("none.txt", *checker, "--min_support", 0).read_text()
    monkeypatch.setattr("trl_ext.rewards.reference_free.NLI_MODEL", str(run[0]))
    assert predict("default.txt", "--faithfulness_model").read_text() == (tmp_path / "out.txt").read_text()
    with pytest.raises(UsageError, match="min_support has no effect"):
        predict("refused.txt", "--min_support", 0.9)


@pytest.mark.parametrize(
    ("kind", "reward"), [("checker", EntailmentInstructor), ("spans", ProcessRewardInstructor), ("pairs", RewardModel)]
)
def test_an_exported_adapter_scores_as_in_its_run(tmp_path, kind, reward):
    table = marked(40) if kind == "checker" else rows(kind, 40)
    held_out, exported = written(tmp_path / "held_out.jsonl", table[30:]), tmp_path / "exported"
    flags = ("--eval_file", held_out, "--num_train_epochs", 1, "--eval_strategy", "no", "--save_strategy", "no")
    result = train(tmp_path, encoder(tmp_path / "start"), table[:30], *flags, *LORA)
    call("trl_ext/commands/export.py", "--model_name_or_path", tmp_path / "reward", "--output_dir", exported)
    assert f"{reward.__name__}('exported')" in (exported / "README.md").read_text()
    assert not (exported / "adapter_config.json").exists()
    texts = (["a b", "c"], ["a cat", "b dog"])
    assert reward(str(exported))(*texts) == pytest.approx(reward(str(tmp_path / "reward"))(*texts), abs=1e-5)
    call(EVALUATE, "--model_name_or_path", exported, "--eval_file", held_out, "--output_dir", tmp_path / "scored")
    assert report(tmp_path / "scored")["after"] == pytest.approx(result["after"], abs=0.02)


def test_a_few_rows_cannot_fit_the_model_away():
    log_odds = np.linspace(-4, 4, 24)
    assert fit_calibration(Checker(0), log_odds, np.zeros(24), np.arange(24) % 6 > 0).slope > 0.2


def test_a_record_in_a_file_gets_no_keys_from_other_rows(tmp_path):
    documents = [{"name": "Rio", "price": 3}, {"name": "Uno", "seating": True, "price": 2.5}, "plain text"]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"document": each}) + "\n" for each in documents))
    read = read_table(tmp_path / "rows.jsonl")["document"]
    assert [document_text(each) for each in read] == [document_text(each) for each in documents]


def test_nor_does_one_in_a_column_of_another_name(tmp_path):
    records = [{"name": "Rio", "rooms": [{"beds": 2}]}, {"seating": True, "rooms": [{"view": "sea"}]}]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"facts": each}) + "\n" for each in records))
    for table in (read_table(tmp_path / "rows.jsonl"), Dataset.from_dict({"facts": records})):
        lines = [set(document_text(each).split("\n\n")) for each in table["facts"]]
        assert lines == [{"name: Rio", "rooms beds: 2"}, {"seating: yes", "rooms view: sea"}]


def test_held_out_rows_of_one_class_cannot_calibrate(tmp_path):
    table = [{"document": f"a {number}", "completions": ["b"], "labels": [True]} for number in range(40)]
    table[0]["labels"] = [False]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in table))
    with pytest.raises(UsageError, match="Once rows are held out, every step of"):
        LabelData(train_file=str(tmp_path / "rows.jsonl")).load(has_chat_template=False)
