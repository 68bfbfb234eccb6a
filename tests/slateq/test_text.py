import numpy as np
import pytest
import torch
from peft import LoraConfig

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
    assert sum(counts) == len({text for row in pet_logs() for text in (row["query"], *row["item_texts"], "")})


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
