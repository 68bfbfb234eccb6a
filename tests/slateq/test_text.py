import numpy as np
import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForSequenceClassification

from tests.slateq.helpers import assert_same_weights, make_trainer, pet_logs, simulator, text_model, train
from trl_ext.slateq import Ranker
from trl_ext.slateq.model.observations import to_observation

MODES = {
    "frozen": {},
    "lora": {
        "peft_config": LoraConfig(r=2, target_modules="all-linear", lora_dropout=0.1),
        "activation_checkpointing": True,
    },
    "full": {"freeze_backbone": False},
}
REQUEST = to_observation({"query": ["cats", ""], "item_texts": [["more on dogs", "cats"], ["news"]]})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "mode"),
    [("bert", "frozen"), ("bert", "lora"), ("bert", "full"), ("gpt2", "lora"), ("llama", "frozen"), ("t5", "full")],
)
def test_only_the_chosen_weights_train_and_the_saved_ranker_scores_alike(tmp_path, kind, mode):
    trainer = make_trainer(tmp_path, train_dataset=pet_logs(), **text_model(kind), **MODES[mode])
    before = {name: weight.clone() for name, weight in trainer.model.text.state_dict().items()}
    trainer.train()
    changed = [
        name for name, weight in trainer.model.text.state_dict().items() if not torch.equal(weight, before[name])
    ]
    assert {"lora_" in name for name in changed} == {"frozen": set(), "lora": {True}, "full": {False}}[mode]
    trainer.save_model()
    loaded = Ranker.from_pretrained(tmp_path)
    assert_same_weights(loaded, trainer.model)
    torch.testing.assert_close(loaded.score(REQUEST), trainer.model.score(REQUEST))


def test_a_query_finds_its_text_among_any_number_of_candidates(tmp_path):
    ranker = train(
        tmp_path, train_dataset=pet_logs(), max_steps=40, learning_rate=0.03, target="myopic", **text_model()
    ).model
    slates = ranker.rank(["cats", "dogs"], [["more", "about dogs", "about cats"], ["dogs", "cats"]], 1)
    assert slates.tolist() == [[2], [0]]
    assert ranker.rank("dogs", ["about cats", "about dogs"], 1).tolist() == [[1]]


def test_a_frozen_backbone_encodes_each_distinct_text_once(tmp_path):
    parts, counts = text_model(), []
    parts["model"].register_forward_hook(lambda model, inputs, output: counts.append(len(output.last_hidden_state)))
    train(tmp_path, train_dataset=pet_logs(), eval_dataset=pet_logs(), **parts).evaluate()
    assert sum(counts) == 2 + len({text for row in pet_logs() for text in (*row["item_texts"], "")})  # and two queries


@pytest.mark.parametrize(("kind", "pooling"), [("bert", "first"), ("gpt2", "last"), ("t5", "mean")])
def test_an_embedding_is_the_model_s_own_beside_longer_texts_and_in_a_small_cache(tmp_path, kind, pooling):
    encoder = make_trainer(
        tmp_path, train_dataset=pet_logs(), pooling=pooling, text_cache_size=2, **text_model(kind)
    ).model.text
    hidden = encoder.model(input_ids=torch.tensor([[4, 2]])).last_hidden_state[0]
    expected = {"first": hidden[0], "last": hidden[-1], "mean": hidden.mean(0)}[pooling]
    for others in (["news on more dogs"], ["more"], ["on", "news"]):
        texts = encoder(np.array([*others, "about cats"], object), is_frozen=True)
        torch.testing.assert_close(texts.embeddings[texts.index[-1]], expected / expected.norm())


def test_a_lora_run_in_an_environment_resumes_exactly(tmp_path):
    def settings():
        return {"env": simulator(wordings="train"), "backbone_learning_rate": 0.01} | text_model() | MODES["lora"]

    whole = train(tmp_path / "whole", save_strategy="steps", save_steps=2, **settings())
    resumed = train(tmp_path / "resumed", resume_from_checkpoint=str(tmp_path / "whole" / "checkpoint-2"), **settings())
    assert_same_weights(whole.model, resumed.model)


def test_bf16_leaves_the_values_in_float32(tmp_path):
    ranker = train(tmp_path, train_dataset=pet_logs(), bf16=True, freeze_backbone=False, **text_model()).model
    q_values = ranker.score(REQUEST).q_values
    assert not torch.equal(q_values, q_values.bfloat16().float())


def test_a_long_history_keeps_its_end_and_an_item_its_start(tmp_path):
    ranker = make_trainer(tmp_path, train_dataset=pet_logs(), max_text_length=2, **text_model()).model
    long, short = (
        ranker.score(to_observation({"query": [query], "item_texts": [[item]]})).similarity
        for query, item in (("more news about dogs", "on cats more news"), ("about dogs", "on cats"))
    )
    torch.testing.assert_close(long, short)
    assert ranker.text.tokenizer.truncation_side == "right"


def test_an_untrained_ranker_serves_the_order_of_its_encoder(tmp_path):
    parts, texts = text_model(), ["about cats", "news", "dogs", "more on dogs", "cats", "on"]
    ranker = make_trainer(tmp_path, train_dataset=pet_logs(), **parts).model
    query, *items = (
        parts["model"].eval()(**parts["processing_class"](text, return_tensors="pt")).last_hidden_state[0].mean(0)
        for text in ("news on dogs", *texts)
    )
    cosines = torch.cosine_similarity(torch.stack(items), query[None])
    assert ranker.rank("news on dogs", texts, 6)[0].tolist() == cosines.argsort(descending=True).tolist()


def cross_encoder():
    parts = text_model()
    parts["model"].config.update({"num_labels": 1, "initializer_range": 0.5})
    parts["processing_class"].model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    return parts | {"model": AutoModelForSequenceClassification.from_config(parts["model"].config).eval()}


def test_a_cross_encoder_starts_from_its_own_score_of_each_pair(tmp_path):
    parts = cross_encoder()
    ranker = make_trainer(tmp_path, train_dataset=pet_logs(), max_text_length=4, **parts).model
    items, kept = ["cats", "on dogs more news", "about dogs"], [("news about cats", "cats"), ("about cats", "on dogs")]
    pairs = (parts["processing_class"](*pair, return_tensors="pt") for pair in (*kept, ("about cats", "about dogs")))
    logits = torch.cat([parts["model"](**pair).logits[0] for pair in pairs])
    scores = ranker.score(to_observation({"query": ["more news about cats"], "item_texts": [items]}))
    torch.testing.assert_close(10 * scores.similarity[0], logits)
    assert ranker.rank("more news about cats", items, 3)[0].tolist() == logits.argsort(descending=True).tolist()


@pytest.mark.parametrize("mode", ["frozen", "lora"])
def test_a_cross_encoder_trains_and_is_saved_whole(tmp_path, mode):
    for part in cross_encoder().values():
        part.save_pretrained(tmp_path / "start")
    logs = {"train_dataset": pet_logs(), "eval_dataset": pet_logs()}
    rate = {"backbone_learning_rate": 0.5} if mode == "lora" else {}
    trainer = make_trainer(tmp_path / "run", model=tmp_path / "start", **logs, **MODES[mode], **rate)
    before = trainer.measure()
    trainer.train()
    trainer.save_model()
    loaded = Ranker.from_pretrained(tmp_path / "run")
    torch.testing.assert_close(loaded.served_scores(REQUEST), trainer.model.served_scores(REQUEST))
    assert loaded.config.cross_encoder and trainer.measure()["untrained_ndcg"] == before["ndcg"]
