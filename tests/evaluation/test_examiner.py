import json
import random

import numpy as np
import pytest
import sacrebleu
import scipy.stats
import torch
from datasets import Dataset

from tests import tiny
from trl_ext.evaluation import Examiner
from trl_ext.evaluation.statistics import Examination, corpus_bleu, distinct_ngrams, mean_of
from trl_ext.generation.rollout import RewardInputs
from trl_ext.rewards import EntailmentInstructor
from trl_ext.rewards.rouge import rouge_f1

TEXTS = ["the cat sat on the mat", "a dog ran far from the old house", "the cat sat down"]
REFERENCES = [["the cat sat on a mat"], ["a dog ran far from home"], ["the cat sat down today"]]


def test_the_interval_of_a_mean_is_the_paired_t_interval():
    before, after = np.random.default_rng(0).random((2, 12))
    then, now = (Examination(0, None, {"score": mean_of(each.tolist())}) for each in (before, after))
    gain = now.gain_over(then, "score").as_gain()
    assert (gain["low"], gain["high"]) == pytest.approx(
        tuple(scipy.stats.ttest_rel(after, before).confidence_interval())
    )


def test_a_mean_is_exact_and_passes_over_missing_rows():
    assert mean_of([0, None, 1]).value == 0.5


def test_bleu_and_its_pseudo_values_equal_sacrebleu():
    def plain(rows):
        return sacrebleu.corpus_bleu([TEXTS[i] for i in rows], [[REFERENCES[i][0] for i in rows]]).score / 100

    bleu = corpus_bleu(TEXTS, REFERENCES)
    assert bleu.value == pytest.approx(plain([0, 1, 2]))
    assert bleu.pseudo_values[1] == pytest.approx(3 * plain([0, 1, 2]) - 2 * plain([0, 2]))
    assert corpus_bleu(["猫坐在垫子上"], [["猫坐在垫子上"]]).value == pytest.approx(1)


def test_distinct_ngrams_count_across_outputs():
    bigrams = distinct_ngrams(["a b a b", "a b c"], 2)  # ab ba ab, and ab bc
    assert bigrams.value == 3 / 5
    assert bigrams.pseudo_values == pytest.approx([2 * 3 / 5 - 1, 2 * 3 / 5 - 2 / 3])


def test_the_lead_baseline_takes_as_many_sentences_as_the_references_have():
    data = Dataset.from_dict({"prompt": ["One two. Three four. Five six."], "summary": ["Three four. One two."]})
    assert Examiner("summary").lead_baseline(data)["rouge1"] == 1
    assert Examiner("summary").lead_baseline(data, sentences=1)["rouge1"] == pytest.approx(2 / 3)


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_evaluation_scores_each_row_once_with_its_own_settings(tmp_path, kind):
    def prompt_words(prompts, **_):
        return [len(prompt.split()) for prompt in prompts]

    classifier = tiny.classifier(labels=2, id2label={0: "entailment", 1: "other"})
    nli = EntailmentInstructor(classifier, tokenizer=tiny.tokenizer())
    given = {
        "eval_dataset": tiny.prompts(7),
        "examiner": Examiner("summary", metrics=[prompt_words], faithfulness_model=nli),
    }
    decoding = {
        "eval_temperature": 1.5,
        "eval_max_completion_length": 9,
        "eval_generation_kwargs": {"min_new_tokens": 6},
    }
    metrics = tiny.trainer(tmp_path, kind, given=given, per_device_eval_batch_size=3, **decoding).evaluate()
    records = [json.loads(line) for line in (tmp_path / "predictions" / "eval-step-0.jsonl").read_text().splitlines()]
    texts = [record["prediction"] for record in records]
    assert [record["row"] for record in records] == list(range(7))
    assert {record["scores"]["length"] for record in records} <= {7, 8, 9}
    assert metrics["eval_prompt_words"] == pytest.approx(10 / 7)
    assert metrics["eval_reward"] == pytest.approx(np.mean([text.split().count("cat") / 4 for text in texts]))
    assert metrics["eval_rouge1"] == pytest.approx(
        np.mean([rouge_f1(text, ["cat sat. dog ran."], "rouge1") for text in texts])
    )
    assert metrics["eval_faithfulness"] == pytest.approx(np.mean(nli(list(tiny.prompts(7)["prompt"]), texts)))
    assert 0 < metrics["eval_cut_off"] <= np.mean([record["scores"]["length"] == 9 for record in records])


def test_evaluating_does_not_change_the_training_result(tmp_path):
    def noisy(completions, **_):
        return [random.random() + np.random.rand() + torch.rand(()).item() for _ in completions]

    options = {"rewards": noisy, "max_steps": 4, "steps_per_generation": 2, "use_kl_loss": True}
    plain = tiny.trained(tmp_path, **options)
    evaluating = {"eval_strategy": "steps", "eval_steps": 1, "eval_on_start": True, "eval_temperature": 1.0}
    evaluated = tiny.trained(tmp_path, given={"eval_dataset": tiny.prompts(5)}, **options, **evaluating)
    assert len(tiny.logged(evaluated, "eval_reward")) == 5
    assert not tiny.changed(tiny.weights(plain.model), tiny.weights(evaluated.model))
    assert tiny.logged(plain, "reward") == tiny.logged(evaluated, "reward")


def test_several_evaluation_sets_are_reported_by_name(tmp_path):
    sets = {"few": tiny.prompts(2), "many": tiny.prompts(5)}
    run = tiny.trainer(tmp_path, given={"eval_dataset": sets}, metric_for_best_model="few_reward")
    assert {"eval_few_reward", "eval_many_reward"} <= run.evaluate().keys()


def scored(examiner, prompt, texts, references):
    inputs = RewardInputs([prompt] * len(texts), texts, texts, list(range(len(texts))), {"summary": references})
    return [record["scores"] for record in examiner.score_rows(inputs)]


@pytest.mark.parametrize(
    ("references", "words"),
    [(["It rained.", "It rained.", "None."], [1, 2, 3]), (["It rained.", "Oui.", "Non."], [1, None, None])],
)
def test_among_summaries_a_row_is_measured_whatever_its_own_reference_says(references, words):
    rows = scored(Examiner("summary"), "It rained all day long.", ["a", "a b", "a b c"], references)
    assert [row.get("words") for row in rows] == words


def test_a_blank_output_is_empty_and_has_no_faithfulness():
    class Trusting(EntailmentInstructor):
        def __init__(self):
            pass

        def probabilities(self, documents, sentences):
            return [0.75] * len(sentences)

    rows = scored(Examiner(faithfulness_model=Trusting()), "It rained.", [" ", ". .", "Rain.", "+"], [None] * 4)
    assert [(row["empty"], row["faithfulness"]) for row in rows] == [(1, None), (1, None), (0, 0.75), (0, 0)]
