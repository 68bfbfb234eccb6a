import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from trl_ext.generation.episodes import Episode, Turn
from trl_ext.generation.texts import Written, sentence_end_tokens, text_decoder
from trl_ext.rewards import split_sentences
from trl_ext.rewards.combined import Gradebook
from trl_ext.rewards.instructor import Grade
from trl_ext.rewards.managers import Grading
from trl_ext.rewards.sentences import split_words

PIECES = ["<eos>", "Hi", ".", " Bye", " ", ". Bye", "H", "i", "\n", "x", "<think>", "</think>", "</", "think>"]
VOCABULARY = {piece: index for index, piece in enumerate(PIECES + [f"<0x{byte:02X}>" for byte in range(256)])}
_backend = Tokenizer(models.BPE(VOCABULARY, [], byte_fallback=True))
_backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
TOKENIZER = transformers.PreTrainedTokenizerFast(tokenizer_object=_backend, eos_token="<eos>")
TOKENIZER.add_special_tokens({"additional_special_tokens": ["<think>", "</think>"]})
texts = st.text(st.sampled_from(list("ab A.?!。। \n\r\t\"'()1😀é你\u2028")), max_size=40) | st.text(max_size=40)


def as_bytes(text):
    return [f"<0x{byte:02X}>" for byte in text.encode()]


def paid(pieces, prompt=(), split=split_sentences):
    """The tokens' rewards when sentences score 1, -2, 4, ..., and the text that was scored."""
    episode = Episode({}, [VOCABULARY[piece] for piece in prompt])
    written = Written(text_decoder(TOKENIZER, ()), episode.prompt_ids, [VOCABULARY[piece] for piece in pieces])
    episode.add(Turn(written, has_stopped=True))
    sentences = split(episode.answer)
    scores = [(-2.0) ** index for index in range(len(sentences))]
    book = Gradebook({"test": Grading([Grade(sum(scores), sentences, scores)], [{}])}, [1.0])
    rewards, _ = book.on_tokens([episode], len(pieces), sentence_credit=True)
    return {index: reward for index, reward in enumerate(rewards[0].tolist()) if reward}, episode.answer


@given(texts)
def test_pieces_join_to_the_text_and_each_says_something(text):
    pieces = split_sentences(text)
    assert "".join(pieces) == text
    assert all(piece.strip() for piece in pieces) or pieces == [text]


@pytest.mark.parametrize(
    "pieces",
    [
        [],
        ["Dr. Lee paid $3.50. ", "Then she left!"],
        ["the cat sat . ", "the dog ran ."],
        ["你好。", "再见！"],
        ["  - one\n", "- two\n\n", "End"],
    ],
)
def test_splits(pieces):
    assert split_sentences("".join(pieces)) == pieces


def test_words_in_other_scripts():
    assert split_words("Año nuevo, an\u0303o! नमस्ते 你好abc") == ["año", "nuevo", "año", "नमस्ते", "你", "好", "abc"]


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        pytest.param(["Hi", ".", " Bye", ".", "<eos>"], {1: 1, 3: -2}, id="a space opens the next sentence"),
        pytest.param(["H", "i", ".", " ", "x", "."], {2: 1, 5: -2}, id="not the tokenizer's own split"),
        pytest.param(["Hi", ".", " Bye"], {1: 1, 2: -2}, id="no final stop"),
        pytest.param(["Hi", ". Bye", "."], {1: 1, 2: -2}, id="a token spans two sentences"),
        pytest.param(["Hi", ". Bye"], {1: -1}, id="a token ends two sentences"),
        pytest.param(["Hi", ".", " Bye", *as_bytes("😀"), "<eos>"], {1: 1, 6: -2}, id="an emoji over four tokens"),
        pytest.param(as_bytes("你好。再见。"), {8: 1, 17: -2}, id="CJK in bytes"),
        pytest.param([" ", "\n", "<eos>"], {2: 1}, id="only space"),
        pytest.param(["<eos>"], {}, id="empty"),
    ],
)
def test_scores_land_on_the_sampled_tokens(pieces, expected):
    assert paid(pieces)[0] == expected


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        pytest.param(["x", ".", "</think>", "\n", "Hi", ".", "<eos>"], ({5: 1}, "Hi."), id="a special token closes"),
        pytest.param(["x", ".", "</", "think>", "Hi", ".", "<eos>"], ({5: 1}, "Hi."), id="plain text closes"),
        pytest.param(["x", ".", "Hi", "."], ({}, ""), id="never closed"),
    ],
)
def test_a_reasoning_block_that_the_template_opened_is_not_scored(pieces, expected):
    assert paid(pieces, prompt=["Hi", "<think>", "\n"]) == expected


def test_a_blank_line_is_paid_on_its_own_token_and_moves_no_other():
    pieces = ["\n", "Hi", "\n", "\n", "x", "<eos>"]
    assert paid(pieces, split=lambda text: text.splitlines(keepends=True))[0] == {0: 1, 1: -2, 3: 4, 4: -8}


@given(st.lists(st.sampled_from([*PIECES, *as_bytes("é你")]), min_size=17, max_size=70))
def test_decoding_from_marks_finds_the_tokens_that_decoding_from_the_start_does(pieces):
    decode, ids = text_decoder(TOKENIZER, ()), [VOCABULARY[piece] for piece in pieces]
    written = Written(decode, [], ids)
    sentences, start = split_sentences(written.answer), len(written.text) - len(written.answer)
    expected = sentence_end_tokens(sentences, lambda count: decode(ids[:count])[start:], len(ids))
    assert sentence_end_tokens(sentences, written.answer_up_to, len(ids)) == expected


@given(st.text(st.sampled_from(list("ab.。 你😀\n")), min_size=1, max_size=40).filter(str.strip))
def test_each_score_lands_on_the_last_byte_of_its_sentence(text):
    expected, so_far = {}, ""
    for index, sentence in enumerate(split_sentences(text)):
        so_far += sentence
        expected[len(so_far.rstrip().encode()) - 1] = (-2.0) ** index
    assert paid(as_bytes(text))[0] == expected
