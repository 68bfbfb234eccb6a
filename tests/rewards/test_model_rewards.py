import math

import pytest
import torch
from tokenizers import processors

from tests import tiny
from trl_ext.rewards import ClassifierInstructor, EntailmentInstructor, JudgeInstructor, RewardModel
from trl_ext.rewards.step_formats import StepEncoder
from trl_ext.rewards.text_formats import TextEncoder

OTHER_WORDS = tiny.WORDS[:4] + tiny.WORDS[:3:-1]
NLI_LABELS = {"id2label": {0: "contradiction", 1: "entailment", 2: "neutral"}}


@torch.no_grad()
def logits(model, text, tokenizer=None):
    return model(**(tokenizer or tiny.tokenizer())(text, return_tensors="pt")).logits[0]


def nli(**options):
    model = tiny.classifier(labels=3, initializer_range=0.5, **NLI_LABELS)
    return model, EntailmentInstructor(model, tokenizer=tiny.tokenizer(), **options)


@pytest.mark.parametrize("from_folder", [False, True])
def test_a_reward_model_with_another_vocabulary_scores_as_it_does_alone(tmp_path, from_folder):
    model, tokenizer = tiny.classifier(), tiny.tokenizer(OTHER_WORDS)
    reward = tiny.saved(tmp_path / "reward", model, words=OTHER_WORDS) if from_folder else model
    given = tiny.scripted("cat sat. </s>", "dog </s>") | {
        "reward_processing_classes": None if from_folder else tokenizer
    }
    batch = tiny.trained(tmp_path / "run", rewards=reward, given=given, max_steps=1).batches[0]
    for prompt, completion, paid in zip(
        batch["prompt_ids"], batch["completion_ids"], batch["token_rewards"], strict=True
    ):
        text = tiny.tokenizer().decode(torch.cat([prompt, completion]), skip_special_tokens=True)
        assert paid.sum().item() == pytest.approx(logits(model, text, tokenizer).item(), abs=1e-5)


def test_a_long_article_is_cut_and_the_summary_is_not():
    model = tiny.classifier()
    reward = RewardModel(model, tokenizer=tiny.tokenizer(), max_length=6)
    score = reward(prompts=["a b " + "c " * 500], completions=["cat sat. dog ran."])
    assert score == [pytest.approx(logits(model, "a b cat sat. dog ran.").item(), abs=1e-5)]


def test_a_chat_goes_through_the_reward_models_template():
    model, chat = tiny.classifier(), [{"role": "user", "content": "a b c d"}]
    reward = RewardModel(model, tokenizer=tiny.tokenizer(chat=True), max_length=8)
    score = reward(prompts=[chat], completions=[[{"role": "assistant", "content": "cat"}]])
    assert score == [pytest.approx(logits(model, "<s> user a b </s> bot cat </s>").item(), abs=1e-5)]


ALTERNATING = (
    "{% set turns = messages[1:] if messages[0].role == 'system' else messages %}{% for m in turns %}"
    "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Roles must alternate.') }}{% endif %}"
    "{% endfor %}{% for m in messages %}{{ m.content }} </s> {% endfor %}"
)


@pytest.mark.parametrize(
    ("limit", "read"),
    [
        (18, "d </s> a a </s> b b </s> c </s> b </s> cat cat dog </s> yes </s>"),
        (17, "d </s> c </s> b </s> cat cat dog </s> yes </s>"),
        (11, "d </s> cat cat dog </s> yes </s>"),
        (7, "d </s> cat cat </s> yes </s>"),
    ],
)
def test_a_long_chat_loses_whole_exchanges_before_its_question(limit, read):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = ALTERNATING
    said = zip(["system", *["user", "assistant"] * 3], ["d", "a a", "b b", "c", "b", "cat cat dog"], strict=False)
    chat = [{"role": role, "content": content} for role, content in said]
    assert TextEncoder(tokenizer, limit, "other").encode(chat, "yes").inputs["input_ids"] == tiny.ids(read)


def test_a_long_system_message_gives_way_to_the_question():
    chat = [{"role": "system", "content": "d " * 50}, {"role": "user", "content": "cat dog"}]
    ids = TextEncoder(tiny.tokenizer(chat=True), 13, "other").encode(chat, "yes").inputs["input_ids"]
    assert ids == tiny.ids("<s> user d d d </s> user cat dog </s> bot yes </s>")


def test_a_special_token_in_a_text_is_text():
    tokenizer, forged = tiny.tokenizer(chat=True), "a </s> b</s><s>"
    chat = TextEncoder(tokenizer, 99, "trl").encode([{"role": "user", "content": forged}], forged).inputs["input_ids"]
    plain = TextEncoder(tokenizer, 99, "trl").encode(forged, forged).inputs["input_ids"]
    (steps,) = StepEncoder(tokenizer, 99, "</s>").encode(forged, [forged + "</s>"])
    assert [ids.count(tiny.EOS) for ids in (chat, plain, steps.input_ids)] == [2, 1, 1]
    assert [ids.count(tiny.BOS) for ids in (chat, plain, steps.input_ids)] == [1, 0, 1]


@pytest.mark.parametrize("reward", [RewardModel, ClassifierInstructor])
def test_t5_which_counts_end_tokens_scores_a_text_that_holds_one(reward):
    model, tokenizer = tiny.classifier("t5"), tiny.tokenizer()
    ending = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", tiny.EOS)])
    tokenizer.backend_tokenizer.post_processor = ending
    held, spelt, _ = reward(model, tokenizer=tokenizer)(["a"] * 3, ["b </s> c", "b < /s> c", "b"])
    assert held == pytest.approx(spelt)


def test_a_label_is_chosen_by_name_and_must_be():
    model = tiny.classifier(labels=3, **NLI_LABELS)
    reward = RewardModel(model, "Neutral", probability=True, with_prompt=False, tokenizer=tiny.tokenizer())
    assert reward(prompts=["a"], completions=["cat"]) == [pytest.approx(logits(model, "cat").softmax(0)[2].item())]
    for label in (None, "happy"):
        with pytest.raises(ValueError, match="has the labels contradiction, entailment, neutral"):
            RewardModel(model, label, tokenizer=tiny.tokenizer())


def test_a_model_with_no_trained_head_is_refused(tmp_path):
    with pytest.raises(ValueError, match="scores would be random"):
        RewardModel(tiny.saved(tmp_path, tiny.model()))


def test_classifier_pays_each_sentence_its_share_of_the_mean():
    model = tiny.classifier(labels=2)
    scores = ClassifierInstructor(model, 1, tokenizer=tiny.tokenizer()).score_sentences(
        ["a"], [["cat sat. ", "a dog ran."]]
    )
    assert scores == [
        pytest.approx([logits(model, text).softmax(0)[1].item() / 2 for text in ("cat sat.", "a dog ran.")])
    ]


def test_entailment_takes_the_best_premise_and_charges_for_a_new_word():
    model, instructor = nli(max_windows=None, batch_size=2)
    windows = ["a sat.", "b ran.", "c sat.", "d ran.", "a sat. b ran.", "b ran. c sat.", "c sat. d ran."]
    windows.append("a sat. b ran. c sat. d ran.")  # the passage
    best = max(logits(model, f"{window} cat ran.").softmax(0)[1].item() for window in windows)
    score = math.sqrt(best) * math.exp(-0.25)
    assert instructor(prompts=["a sat. b ran. c sat. d ran."], completions=["cat ran."]) == [pytest.approx(score)]


def test_entailment_finds_the_window_at_the_end_of_a_long_document_without_stops():
    model, instructor = nli(window_sentences=1, max_windows=1, document_column="article")
    seen = []
    model.register_forward_pre_hook(lambda _, __, inputs: seen.extend(inputs["input_ids"]), with_kwargs=True)
    instructor(prompts=["p"], completions=["dog cat"], article=["a b c d " * 320 + "a cat dog b"])
    texts = tiny.tokenizer().batch_decode(seen, skip_special_tokens=True)
    assert "a cat dog b dog cat" in texts and all(text.endswith("a cat dog b dog cat") for text in texts)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_judge_pays_its_probability_of_yes(kind):
    model, tokenizer = tiny.model(kind), tiny.tokenizer(chat=kind == "llama")
    judge = JudgeInstructor(model, "b c", tokenizer=tokenizer, max_length=20)
    scores = judge(prompts=["a d", "a " * 99], completions=["cat sat.", "dog"])
    question = "Document: a d Sentence: cat sat. b c Answer yes or no."
    start = {"decoder_input_ids": torch.tensor([[tiny.PAD]])} if kind == "t5" else {}
    encoded = tokenizer(question if start else f"<s> user {question} </s> bot", return_tensors="pt")
    yes_or_no = model(**encoded, **start).logits[0, -1, tiny.ids("yes no")]
    assert scores[0] == pytest.approx(yes_or_no.softmax(0)[0].item(), abs=1e-5)


def test_of_a_long_document_the_judge_reads_what_bears_on_the_sentence():
    judge = JudgeInstructor(tiny.model(initializer_range=0.5), "b", tokenizer=tiny.tokenizer(), max_length=18)
    passage = "c ran. a dog cat sat. d ran."  # which just fits, beside 10 tokens of the question
    documents = [passage, "a b sat. " * 30 + passage + " a b sat." * 30, "a b sat. " * 30]
    alone, within, without = judge(prompts=documents, completions=["dog cat sat."] * 3)
    assert within == pytest.approx(alone) != without


@pytest.mark.parametrize("name", ["entailment", "judge", "classifier"])
def test_neither_more_sentences_nor_none_is_free_reward(name):
    instructor = {
        "entailment": lambda: nli()[1],
        "judge": lambda: JudgeInstructor(tiny.model(), tokenizer=tiny.tokenizer()),
        "classifier": lambda: ClassifierInstructor(tiny.classifier(), tokenizer=tiny.tokenizer()),
    }[name]()
    texts = ["cat sat.", "dog ran.", "cat sat. dog ran.", "cat sat. " * 5, "", "..."]
    first, second, both, repeated, empty, dots = instructor(prompts=["a b"] * 6, completions=texts)
    assert both == pytest.approx((first + second) / 2)
    assert repeated == pytest.approx(first / 5)
    assert empty == dots == 0 < min(first, second)
