"""Ranking heads on a language model's own samples."""

import json
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import get_peft_model
from transformers import AutoModelForCausalLM, PrinterCallback

from tests import tiny
from tests.models import test_merging
from tests.slateq.helpers import make_trainer, pet_logs, text_model
from trl_ext.errors import UsageError
from trl_ext.ppo import Step
from trl_ext.slateq import Ranker, RankerReward, RerankConfig, Reranker, RerankTrainer
from trl_ext.slateq.learning.losses import candidate_loss
from trl_ext.slateq.model.observations import to_observation

NAN = float("nan")
QUICK = {"max_completion_length": 3, "num_generations": 4, "temperature": 1.0, "max_steps": 40, "learning_rate": 0.02}
QUIET = {"save_strategy": "no", "disable_tqdm": True, "bf16": False, "report_to": "none"}


def cats(completions, **_):
    return [float(str(text).count("cat")) for text in completions]


def reranker(folder, policy="gpt2", rewards=cats, given=None, **options):
    built = RerankTrainer(
        tiny.model(policy) if policy in tiny.KINDS else policy,
        rewards,
        RerankConfig(str(folder), **QUICK | QUIET | options),
        **{"train_dataset": tiny.prompts(64), "eval_dataset": tiny.prompts(32), "processing_class": tiny.tokenizer()}
        | (given or {}),
    )
    built.remove_callback(PrinterCallback)
    return built


@pytest.fixture(scope="module")
def of_cats(tmp_path_factory):
    trainer = reranker(tmp_path_factory.mktemp("cats"), prompt_template="d {prompt}", head_penalty=1.0)
    trainer.train()
    trainer.save_model()
    return trainer


def test_an_error_that_all_candidates_share_counts_once():
    targets = torch.tensor([[1.0, 3.0, 5.0], [4.0, NAN, NAN], [NAN, NAN, NAN]])
    q_values = torch.zeros(3, 3, requires_grad=True)
    loss = candidate_loss(q_values, targets)
    assert loss.item() == pytest.approx((2**2 + 2**2 + 3**2 + 4**2) / 4 / 2)
    loss.backward()
    assert (q_values.grad != 0).tolist() == (~targets.isnan()).tolist()


def test_the_pick_lies_between_a_random_sample_and_the_oracle(of_cats):
    result = of_cats.comparison()
    rewards = {way: metrics["reward"] for way, metrics in result["ways"].items()}
    assert list(rewards) == ["greedy", "random", "most_likely", "pick", "oracle"]
    assert result["gain_over"]["random"]["reward"]["low"] > 0
    assert 0.7 * rewards["oracle"] < rewards["pick"] <= rewards["oracle"]
    assert result["gain"]["reward"]["gain"] == pytest.approx(rewards["pick"] - rewards["greedy"])


def test_a_saved_ranker_writes_the_picks_that_were_evaluated(of_cats):
    of_cats.comparison()
    lines = Path(of_cats.args.output_dir, "predictions", "eval-step-40.jsonl").read_text().splitlines()
    evaluated = [json.loads(line)["prediction"] for line in lines]
    assert Reranker(of_cats.args.output_dir).generate(list(tiny.prompts(32)["prompt"])) == evaluated


@pytest.mark.parametrize("kind", ["llama", "t5", pytest.param("bart", marks=pytest.mark.slow)])
def test_the_own_score_is_the_mean_log_probability_and_survives_saving(tmp_path, kind):
    trainer = reranker(tmp_path, kind, max_steps=2, given={"train_dataset": tiny.prompts(16)})
    trainer.train()
    trainer.save_model()
    offered = to_observation({"query": ["a b c", "d"], "item_texts": [["cat sat.", "dog"], ["yes no yes"]]})
    loaded, model, expected = Ranker.from_pretrained(tmp_path), tiny.model(kind), []
    torch.testing.assert_close(loaded.score(offered), trainer.model.score(offered))
    for prompt, reply in (("a b c", "cat sat."), ("a b c", "dog"), ("d", "yes no yes")):
        ids, labels = tiny.ids(prompt), tiny.ids(f"{reply} </s>")
        if not model.config.is_encoder_decoder:
            ids, labels = ids + labels, [-100] * len(ids) + labels
        expected.append(-model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss.item())
    scales = loaded.text.standardize
    own = loaded.compare_texts(offered)[offered["item_mask"]] * 40 * scales.spread[-1] + scales.mean[-1]
    assert own.tolist() == pytest.approx(expected, abs=1e-4)


def test_a_ranker_pays_its_q_value_for_the_prompt_in_its_own_template(of_cats):
    paid = RankerReward(of_cats.args.output_dir)(["a", [{"role": "user", "content": "a"}]], ["cat cat", "dog dog"])
    offered = to_observation({"query": ["d a"], "item_texts": [["cat cat", "dog dog"]]})
    assert paid == pytest.approx(of_cats.model.score(offered).q_values[0].tolist(), abs=1e-5)
    assert paid[0] > paid[1] + 0.5


@pytest.mark.slow
def test_ppo_learns_what_the_ranker_was_taught(tmp_path, of_cats):
    options = {"max_steps": 25, "adv_estimator": "rloo", "per_device_train_batch_size": 16}
    trainer = tiny.trained(tmp_path, rewards=[of_cats.args.output_dir, cats], reward_weights=[1, 0], **options)
    written = tiny.logged(trainer, "rewards/cats/mean")
    assert np.mean(written[:2]) < 0.6 < 2 < np.mean(written[-3:])


def test_a_ranker_of_clicks_pays_a_slate_of_one_and_writes_nothing(tmp_path):
    ranker = make_trainer(tmp_path, train_dataset=pet_logs(), **text_model()).model
    scores = ranker.served_scores(to_observation({"query": ["cats"], "item_texts": [["about cats"]]}))
    chance = scores.click_probabilities(torch.tensor([[0]])).item()
    assert RankerReward(ranker)(["cats"], ["about cats"]) == pytest.approx([chance * ranker.config.reward_scale])
    with pytest.raises(UsageError, match="trained on clicks"):
        Reranker(ranker)


def test_one_repeated_prompt_sets_no_scale_for_others(of_cats):
    reader, offered = deepcopy(of_cats.model.text), to_observation({"query": ["a b"], "item_texts": [["cat", "dog"]]})
    reader.forget()
    reader.read(offered, True)
    reader._cache[:2, :32] = torch.tensor([[1e-4], [1.1e-4]])  # rounding, around a state near 0
    reader.fit(offered)
    other = to_observation({"query": ["d c"], "item_texts": [["cat"]]})
    assert reader.read(other, True)[0]["query"].embeddings.norm() < 10


def test_serving_fills_columns_drops_no_prompt_and_keeps_no_sample(tmp_path):
    rows, options = tiny.prompts().add_column("topic", ["yes"] * 16), {"max_prompt_length": 4, "truncation": "drop"}
    given = {"train_dataset": rows, "eval_dataset": None, "processing_class": tiny.tokenizer(pad=None)}
    trainer = reranker(tmp_path, given=given, max_steps=1, prompt_template="{topic} {prompt}", **options)
    trainer.train()
    assert len(Reranker(trainer.model).generate(["a", "a b c d a b", "b"], topic=["no"] * 3)) == 3
    assert {pair.text for pair in trainer.model.text._slots} == {"no a", "no a b c", "no b"}


def test_a_half_precision_model_keeps_its_small_adapter_and_reloads_in_float32(tmp_path):
    folder = tiny.saved(tmp_path / "half", tiny.model().bfloat16())
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(folder), tiny.lora())
    layer = adapted.base_model.model.transformer.h[0].attn.c_attn
    torch.nn.init.constant_(layer.lora_B["default"].weight, 1e-5)
    reranker(tmp_path / "run", adapted).save_model()
    merged = Ranker.from_pretrained(tmp_path / "run").text.model.transformer.h[0].attn.c_attn.weight
    torch.testing.assert_close(merged - layer.weight.float(), layer.get_delta_weight("default"), atol=1e-8, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, on adapting tied layers
@pytest.mark.parametrize("kind", ["gpt2", "t5", "bart"])
def test_an_adapter_on_tied_embeddings_is_merged_and_reloads_as_it_computed(tmp_path, kind):
    adapted = test_merging.adapted(kind, tiny.model(kind), "embeddings")
    reranker(tmp_path, adapted).save_model()
    loaded = Ranker.from_pretrained(tmp_path).text.model
    torch.testing.assert_close(test_merging.logits(loaded), test_merging.logits(adapted), atol=1e-4, rtol=1e-4)


class Bait:
    """A cat earns 1 now and costs 3 at the next turn."""

    def reset(self, seed, **row):
        self.took_it = None
        return " user"

    def step(self, text):
        if self.took_it is not None:
            return Step("", reward=-3.0 * self.took_it, done=True)
        self.took_it = "cat" in text
        return Step(" no" if self.took_it else " yes", reward=float(self.took_it))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_q_learning_refuses_the_bait_that_the_myopic_head_takes(tmp_path, seed):
    rows = {
        "train_dataset": Dataset.from_dict({"id": range(200)}),
        "eval_dataset": Dataset.from_dict({"id": range(60)}),
    }
    returns = {}
    for target in ("myopic", "q_learning"):
        given = rows | {"environment_factory": Bait}
        trainer = reranker(tmp_path / target, rewards=(), given=given, target=target, seed=seed, max_steps=80)
        trainer.train()
        returns[target] = trainer.evaluate()["eval_reward"]
    ways = trainer.comparison()["ways"]
    assert "oracle" not in ways
    assert returns["myopic"] < ways["random"]["reward"] < returns["q_learning"] == ways["pick"]["reward"]


@pytest.mark.slow
def test_it_trains_and_serves_on_a_device(tmp_path, gpu):
    trainer = reranker(tmp_path, max_steps=2, given={"train_dataset": tiny.prompts(8), "eval_dataset": tiny.prompts(4)})
    trainer.train()
    trainer.save_model()
    trained = gpu.uploads.total()
    assert len(trainer.comparison()["ways"]) == 5
    assert len(Reranker(tmp_path).generate(["a"])) == len(RankerReward(tmp_path)(["a"], ["cat"])) == 1
    assert 0 < trained < gpu.uploads.total()


@pytest.mark.slow
def test_a_resumed_run_ends_as_the_whole_one(tmp_path):
    whole = reranker(tmp_path / "whole", max_steps=4, save_strategy="steps", save_steps=2)
    whole.train()
    rest = reranker(tmp_path / "rest", max_steps=4)
    rest.train(str(tmp_path / "whole" / "checkpoint-2"))
    torch.testing.assert_close(rest.model.state_dict(), whole.model.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("adapter", [False, True])
def test_heads_leave_a_model_in_training_as_it_is(tmp_path, adapter):
    ppo = tiny.trained(tmp_path / "ppo", given={"peft_config": tiny.lora()} if adapter else None)
    model = ppo.model.train()

    def state():
        flags = {name: (each.requires_grad, each.dtype) for name, each in model.named_parameters()}
        return flags, [each.training for each in model.modules()], model.config.to_dict()

    before, weights = state(), tiny.weights(model)
    of_replies = reranker(tmp_path / "replies", model, max_steps=2)
    of_replies.train()
    of_replies.save_model()
    parts = {"model": model, "processing_class": tiny.tokenizer(), "freeze_backbone": False}
    make_trainer(tmp_path / "clicks", train_dataset=pet_logs(), **parts).train()
    assert state() == before
    assert not tiny.changed(weights, tiny.weights(model))
    ids, held = torch.tensor([tiny.ids("a b cat")]), Ranker.from_pretrained(tmp_path / "replies").text.model
    torch.testing.assert_close(held(ids).logits, model.eval()(ids).logits, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rewards": ()}, "There is no reward"),
        ({"gamma": 0.5}, "gamma has no effect without episodes"),
        ({"reward_weights": [1, 2]}, "2 entries for 1 rewards"),
        ({"dataloader_in_order": False}, "dataloader_in_order is not supported"),
        ({"model_init_kwargs": {"dtype": "bfloat16"}}, "float32"),
        ({"rewards": lambda completions, **_: [1.0] * len(completions)}, "all earn the same"),
        ({"given": {"eval_dataset": {"a": tiny.prompts()}}}, "one datasets.Dataset"),
        ({"given": {"environment_factory": Bait}, "prompt_template": "d {prompt}"}, "Put its text in the prompts"),
        ({"policy": "t5", "given": {"environment_factory": Bait}}, "keep_history"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path, settings, message):
    with pytest.raises(UsageError, match=message):
        reranker(tmp_path, **settings).train()


def test_a_used_folder_is_refused_before_anything_is_sampled(of_cats):
    with pytest.raises(UsageError, match="overwrite_output_dir"):
        reranker(of_cats.args.output_dir, rewards=lambda **_: pytest.fail("it sampled")).train()
