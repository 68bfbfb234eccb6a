from itertools import accumulate, pairwise

import pytest
import trl
from hypothesis import given, settings
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

from tests import tiny
from trl_ext.rewards import Instructor, PrefixInstructor, RougeInstructor, split_sentences
from trl_ext.rewards import rouge as rouge_module
from trl_ext.rewards.rouge import rouge_f1
from trl_ext.rewards.sentences import find_repeats

WORDS = ["the", "cats", "cat", "Running", "runs", "it's", "3.5", "a_b", "generously", "x-ray", "sat.", "Yes!"]
ascii_texts = st.lists(st.sampled_from(WORDS), min_size=1, max_size=10).map(" ".join)


PLAIN = {"junk_penalty": 0, "allow_new_names": True}


def rouge(text, reference, variant="rouge1"):
    return RougeInstructor(variant=variant, **PLAIN)(prompts=["p"], completions=[text], summary=[reference])[0]


@given(ascii_texts, ascii_texts, st.sampled_from(["rouge1", "rouge2", "rougeL"]))
def test_rouge_equals_rouge_score_on_ascii(text, reference, variant):
    expected = RougeScorer([variant], use_stemmer=True).score(reference, text)[variant].fmeasure
    assert rouge_f1(text, [reference], variant) == pytest.approx(expected)
    assert rouge(text, reference, variant) <= expected + 1e-9


lines = st.lists(st.sampled_from([*WORDS, "\n", '"', "Dr."]), min_size=1, max_size=20).map(" ".join)


@pytest.mark.parametrize("variant", ["rouge1", "rouge2", "rouge3", "rougeL", "rougeLsum"])
@settings(max_examples=40)
@given(lines, st.lists(lines.filter(str.strip), min_size=1, max_size=2), st.sampled_from([None, " ", "\n", "at"]))
def test_each_step_earns_what_it_adds_by_rouge_score(variant, text, references, separator):
    def expected(prefix):
        """A prefix has the sentence ends of the whole text."""
        ends = [0, *accumulate(map(len, split_sentences(text)))]
        prefix = "\n".join(prefix[start:end] for start, end in pairwise(ends))
        targets = ["\n".join(split_sentences(each)) for each in references]
        return RougeScorer([variant], use_stemmer=True).score_multi(targets, prefix)[variant].fmeasure

    instructor = RougeInstructor(variant=variant, **PLAIN).split_by(separator=separator)
    pieces = instructor.split(text)
    totals = [0, *(expected(prefix.rstrip()) for prefix in accumulate(pieces[:-1])), expected(text)]
    gains = [after - before for before, after in pairwise(totals)]
    repeats = find_repeats(pieces, map(instructor.split, references))
    gains = [min(gain, 0) if is_repeat else gain for gain, is_repeat in zip(gains, repeats, strict=True)]
    assert instructor.score_sentences(["p"], [pieces], summary=[references]) == [pytest.approx(gains, abs=1e-12)]


def test_lsum_reads_each_sentence_a_fixed_number_of_times(monkeypatch):
    read = []
    monkeypatch.setattr(rouge_module, "split_sentences", lambda text: read.append(text) or split_sentences(text))
    text = " ".join(f"The cat number {number} sat." for number in range(200))
    rouge(text, "The cat sat.", "rougeLsum")
    assert sum(map(len, read)) == len(text) + len("The cat sat.")


def test_each_sentence_is_paid_what_it_adds():
    sentences = [["The cat sat. ", "Bananas. ", "A dog ran."]]
    scores = RougeInstructor().score_sentences(["p"], sentences, summary=["The cat sat. A dog ran."])
    assert scores == [pytest.approx([2 / 3, 0.6 - 2 / 3, 12 / 13 - 0.6])]


def test_a_repeated_sentence_can_lose_but_never_gain():
    reference = "the one the two the three the four the cat and more words"
    assert rouge_f1("The cat. " * 5, [reference], "rouge1") > rouge("The cat.", reference)
    assert rouge("The cat. the CAT! " * 3, reference) <= rouge("The cat.", reference)
    assert rouge("The cat. The cat.", "The cat.") == pytest.approx(2 / 3)
    assert rouge("The cat. The cat.", "The cat. The cat.") == 1
    assert rouge("The cat. " * 3, "The cat. The cat. The dog sat on the cat.") == pytest.approx(2 * 4 / (4 + 10))


@pytest.mark.parametrize(("variant", "expected"), [("rougeL", 0.5), ("rougeLsum", 1)])
@pytest.mark.parametrize("output", ["c d\na b", "C d. A b."])
def test_lsum_matches_sentence_by_sentence(output, variant, expected):
    assert rouge(output, "a b\nc d", variant) == pytest.approx(expected)


@pytest.mark.parametrize("text", ["बिल्ली बैठी। कुत्ता भागा।", "猫坐着。狗跑了。", "Кошка сидит.", "แมวนั่ง"])
def test_identical_texts_in_other_scripts_score_one(text):
    assert rouge(text, text, "rouge2") == pytest.approx(1)
    assert rouge(text, "año") == 0


def test_the_best_of_several_references_counts_and_none_means_not_scored():
    assert rouge("a b", ["c d", "a b"]) == 1
    assert rouge("a b", None) is None


def test_instructors_read_chats_and_skip_reasoning():
    chat = [{"role": "assistant", "content": "x</think>Cat sat."}]
    assert RougeInstructor()(
        prompts=[[{"role": "user", "content": "p"}]], completions=[chat], summary=["Cat sat."]
    ) == [1]


def test_prefixes_get_their_rows_columns_and_an_empty_text_its_score():
    def shortfall(prompts, completions, wanted, **_):
        return [-abs(len(text.split()) - count) for text, count in zip(completions, wanted, strict=True)]

    instructor = PrefixInstructor(shortfall)
    assert instructor.score_sentences(["p"], [split_sentences("It sat. It ran far.")], wanted=[4]) == [[-2, 1]]
    assert instructor(prompts=["p", "q"], completions=["It sat. It ran far.", ""], wanted=[4, 7]) == [-1, -7]


@pytest.mark.parametrize(("result", "message"), [([[1.0]], "1 scores for 2"), ([], "0 lists for 1"), ([1.0], "a list")])
def test_a_wrong_result_names_the_instructor(result, message):
    class Sloppy(Instructor):
        def score_sentences(self, prompts, sentences, **columns):
            return result

    with pytest.raises(ValueError, match=f"Sloppy returned.*{message}"):
        Sloppy()(prompts=["p"], completions=["One. Two."])


def test_a_missing_column_lists_those_there_are():
    with pytest.raises(ValueError, match=r'"summary".*it has: prompt, abstract.*reference_column'):
        RougeInstructor()(prompts=["p"], completions=["c"], abstract=["a"])


def test_rouge_instructor_trains_stock_grpo(tmp_path):
    sizes = {"per_device_train_batch_size": 16, "num_generations": 4, "max_completion_length": 4, "max_steps": 20}
    quiet = {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, "activation_checkpointing": False}
    args = trl.GRPOConfig(str(tmp_path), learning_rate=1e-2, bf16=False, use_cpu=True, **sizes, **quiet)
    run = trl.GRPOTrainer(tiny.model(), RougeInstructor(), args, tiny.prompts(), processing_class=tiny.tokenizer())
    run.train()
    rewards = tiny.logged(run, "rewards/RougeInstructor/mean")
    assert rewards[-1] > rewards[0] + 0.1


def test_a_reference_may_be_a_chats_reply_or_missing_as_in_pandas():
    references = [[{"role": "assistant", "content": "the dog ran"}], float("nan")]
    assert RougeInstructor()(["a", "b"], ["the dog ran"] * 2, summary=references) == [pytest.approx(1), None]
