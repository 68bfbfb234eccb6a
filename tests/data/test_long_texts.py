"""A long text is cut to the same tokens as if all of it were tokenized, and little of it is."""

import random
from functools import cache
from unittest.mock import patch

import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import BertWordPieceTokenizer, ByteLevelBPETokenizer, SentencePieceUnigramTokenizer
from transformers import PreTrainedTokenizerFast

from tests import tiny
from trl_ext.data import prompts
from trl_ext.data.prompts import PromptEncoder
from trl_ext.data.templates import split_template
from trl_ext.rewards import text_formats

PIECES = ["the", "cat", "unbelievable", "1234", "café", "猫が", "🙂", ".", "\n\n", "  ", "x" * 30, *[" "] * 8]
SIDES = ["left", "right", "middle"]
BOOK = "cat " + "a b " * 250_000 + "dog"


def text(seed, count):
    return "".join(random.Random(seed).choices(PIECES, k=count))


@cache
def trained(kind):
    backend = kind()
    backend.train_from_iterator(
        [text(0, 500), tiny.CHAT_TEMPLATE, "cat: the {notes}."], vocab_size=280, show_progress=False
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, chat_template=tiny.CHAT_TEMPLATE)


def tokenizing_all():
    return patch.object(prompts, "abridged", lambda tokenizer, text, keep: text)


@pytest.fixture
def longest_tokenized(monkeypatch):
    lengths, call = [], PreTrainedTokenizerFast.__call__

    def measured(self, text=None, *args, **options):
        lengths.extend(map(len, [text or ""] if isinstance(text or "", str) else text))
        return call(self, text, *args, **options)

    monkeypatch.setattr(PreTrainedTokenizerFast, "__call__", measured)
    return lambda: max(lengths)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.sampled_from([ByteLevelBPETokenizer, SentencePieceUnigramTokenizer, BertWordPieceTokenizer]),
    st.integers(0, 1000),
    st.integers(60, 300),
    st.sampled_from(SIDES),
    st.sampled_from(["text", "chat", "column"]),
)
def test_the_tokens_are_those_of_the_whole_text_cut(kind, seed, limit, side, form):
    document = text(seed, 6000)
    row = {
        "text": {"prompt": document},
        "chat": {"prompt": [{"role": "user", "content": document}, {"role": "assistant", "content": "the cat"}]},
        "column": {"prompt": "the cat", "notes": document},
    }[form]
    encoder = PromptEncoder(trained(kind), limit, side, split_template("cat:{prompt} {notes}."))
    assert len(prompts.abridged(encoder.tokenizer, document, limit)) < len(document)
    with tokenizing_all():
        expected = encoder.encode_rows([row])
    assert encoder.encode_rows([row]) == expected


@pytest.mark.parametrize(("side", "kept"), [("right", "cat a b a"), ("left", "b a b dog"), ("middle", "cat a b dog")])
def test_only_the_ends_of_a_book_are_tokenized(side, kept, longest_tokenized):
    encoder = PromptEncoder(tiny.tokenizer(), 4, side)
    encoder.check(Dataset.from_dict({"prompt": [BOOK]}), "rows")
    assert encoder.encode([BOOK]) == [tiny.ids(kept)]
    assert longest_tokenized() < 10_000


def test_ends_with_few_tokens_are_widened():
    sparse = ("a" + " " * 500) * 2000 + "dog"
    assert PromptEncoder(tiny.tokenizer(), 100, "left").encode([sparse]) == [tiny.ids("a " * 99 + "dog")]


def test_a_chat_of_several_books_fits_and_keeps_a_part_of_each(longest_tokenized):
    (ids,) = PromptEncoder(tiny.tokenizer(chat=True), 64, "right").encode([[{"role": "user", "content": BOOK}] * 2])
    assert len(ids) == 64 and ids.count(*tiny.ids("cat")) == 2
    assert longest_tokenized() < 20_000


def test_a_reward_model_tokenizes_only_the_ends(longest_tokenized):
    encoded = text_formats.TextEncoder(tiny.tokenizer(), 5, "trl_ext").encode(BOOK, "yes")
    assert encoded.inputs["input_ids"] == tiny.ids("cat a b yes </s>") and encoded.is_prompt_cut
    assert longest_tokenized() < 10_000


def test_a_run_tokenizes_only_the_ends(tmp_path, longest_tokenized):
    data = Dataset.from_dict({"prompt": [BOOK[-100_000:]] * 8})
    run = tiny.trained(tmp_path, data=data, max_steps=1, max_prompt_length=3, truncation="left")
    assert run.batches[0]["prompt_ids"][0].tolist() == tiny.ids("a b dog")
    assert longest_tokenized() < 10_000


@pytest.mark.parametrize(
    ("lengths", "percent"), [([100, 10, 10], 75), ([250], 96), ([11, *[10] * 99], 1), ([20_000], 99)]
)
def test_the_warning_gives_the_share_that_is_cut(lengths, percent, caplog):
    data = Dataset.from_dict({"prompt": ["a " * length for length in lengths]})
    PromptEncoder(tiny.tokenizer(), 10, "right").check(data, "rows")
    assert f"That cuts about {percent}% of all the text." in caplog.text


def test_a_books_length_is_estimated_from_its_ends():
    lengths = PromptEncoder(tiny.tokenizer(), 10, "right").lengths(Dataset.from_dict({"prompt": [BOOK, "a b"]}), "rows")
    assert lengths == [pytest.approx(500_002, rel=0.01), 2]
