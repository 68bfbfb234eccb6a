"""Real runs on problems whose values can be worked out by hand."""

import numpy as np
import pytest
import torch
from datasets import Dataset

from tests.slateq.helpers import Batches, bait_logs, kiosk, make_trainer, train
from trl_ext import SlateQConfig, SlateQTrainer
from trl_ext.slateq.defaults import defaults_of_the_logs
from trl_ext.slateq.model.observations import to_observation

QUICK = {"max_steps": 120, "learning_rate": 0.05, "weight_decay": 0.0}
ON_LOGS = QUICK | {"id_penalty": 0.0}


def scores_of(trainer, **inputs):
    return trainer.model.score(to_observation(inputs))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "keeper"),
    [
        ({"gamma": 0.9}, 1 + 0.9 * 2),
        (
            {"gamma": 0.9, "double_q": False, "target_tau": 1.0, "target_update_steps": 5, "td_loss": "huber"},
            1 + 0.9 * 2,
        ),
        ({"gamma": 0.9, "target": "sarsa", "replay": "prioritized", "priority_beta": 1.0}, 1 + 0.9 * 4 / 3),
        ({"gamma": 0.9, "n_step": 2}, 1 + 0.9 * 4 / 3),
        ({"target": "myopic"}, 1),
    ],
    ids=["q_learning", "hard target and huber", "sarsa by priority", "two logged steps", "myopic"],
)
def test_each_target_learns_its_own_values(tmp_path, settings, keeper):
    trainer = train(tmp_path, train_dataset=bait_logs(), per_device_train_batch_size=112, **ON_LOGS, **settings)
    q_values = scores_of(trainer, user_features=[[0]], item_ids=[["bait", "keeper"]]).q_values[0]
    assert q_values.tolist() == pytest.approx([2, keeper], abs=0.1)
    assert trainer.model.rank([[0]], [["bait", "keeper"]], 1).item() == (keeper > 2)


@pytest.mark.slow
def test_the_chosen_defaults_learn_the_true_values_of_short_sessions(tmp_path):
    args = SlateQConfig(str(tmp_path), gamma=0.9, eval_strategy="no", save_strategy="no", max_steps=300)
    trainer = SlateQTrainer(args=args, train_dataset=Dataset.from_list(bait_logs(256)))
    trainer.train()
    q_values = scores_of(trainer, user_features=[[0]], item_ids=[["bait", "keeper"]]).q_values[0]
    assert q_values.tolist() == pytest.approx([2, 1 + 0.9 * 2], abs=0.1)


def test_long_sessions_keep_the_decay_of_q_and_large_logs_take_fewer_epochs():
    chosen = defaults_of_the_logs(slates=1_000_000, sessions=15_000)
    assert (chosen["q_weight_decay"], chosen["num_train_epochs"]) == (10, 2)


def test_the_target_reads_the_next_state_and_not_the_current_one(tmp_path):
    rows = [
        {"session_id": 1, "slate": [1, 2], "item_features": [[70.0], [90.0]], "clicks": [1, 0]},
        {"session_id": 1, "slate": [3, 4], "item_features": [[2.0], [4.0]], "clicks": [0, 1]},
    ]
    batches = Batches()
    trainer = make_trainer(
        tmp_path,
        train_dataset=rows,
        choice_fn=lambda seen: (np.ones(seen["item_mask"].shape), 1.0),
        choice_model="proportional",
        gamma=0.9,
        max_steps=1,
        callbacks=[batches],
    )
    standardizer = trainer.model.standardizers["item_features"]
    standardizer.mean.zero_(), standardizer.spread.fill_(1)
    trainer.model.q_head.item_bias["item_features"].weight.data.fill_(1)  # q is the feature
    trainer.train()
    batch = batches.seen[0]
    assert batch["target"].tolist() == pytest.approx([1 if ended else 2.8 for ended in batch["terminated"]])
    assert batch["td_error"].tolist() == pytest.approx([1 - 4 if ended else 2.8 - 70 for ended in batch["terminated"]])


@pytest.mark.slow
@pytest.mark.parametrize(("null_value", "expected"), [("learned", 0.5), ("zero", 0.0)])
def test_a_time_limit_is_not_an_ending_and_no_click_has_a_value(tmp_path, null_value, expected):
    # Every step can pay 1, so the best value is 1 / (1 - gamma) = 2, though sessions are cut after two steps.
    settings = {"num_envs": 4, "eval_episodes": 8, "gamma": 0.5, "null_value": null_value, "epsilon_end": 0.5}
    trainer = train(tmp_path, env=kiosk, **QUICK, **settings)
    scores = scores_of(trainer, item_ids=[[0, 1]])
    assert scores.q_values[0, 0].item() == pytest.approx(2, abs=0.1)
    assert scores.null_q.item() == pytest.approx(expected * 2, abs=0.1)
    assert trainer.evaluate()["eval_mean_return"] == 2


def test_a_logged_session_that_was_cut_short_teaches_no_ending(tmp_path):
    rows = [{"session_id": 1, "slate": ["a"], "clicks": [1], "truncated": step == 1} for step in range(2)]
    trainer = train(
        tmp_path, train_dataset=rows, gamma=0.5, choice_fn=lambda seen: (seen["item_mask"] * 30.0, 0), **ON_LOGS
    )
    assert scores_of(trainer, item_ids=[["a"]]).q_values.item() == pytest.approx(2, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(("threshold", "chases"), [(0.1, False), (0.0, True)])
def test_an_item_that_was_never_shown_is_not_chased(tmp_path, threshold, chases):
    # Reward rises with the feature, so the network promises much for the item at 9, of which it knows nothing.
    shared = {"candidates": [1, 2, 9], "item_features": [[1.0], [2.0], [9.0]], "clicks": [1]}
    rows = [
        shared | {"session_id": session, "user_features": [step], "slate": [item], "reward": item}
        for session, items in enumerate([(1, 1), (1, 2), (2, 1), (2, 2)])
        for step, item in enumerate(items)
    ]
    trainer = train(tmp_path, train_dataset=rows, gamma=1.0, support_threshold=threshold, **QUICK)
    first_q = scores_of(trainer, user_features=[[0]], item_features=[[[2.0]]]).q_values.item()
    assert (first_q > 5) if chases else (first_q == pytest.approx(2 + 2, abs=0.1))
    assert trainer.model.rank([[1]], [shared["item_features"]], 1).item() == (2 if chases else 1)


@pytest.mark.slow
@pytest.mark.parametrize("choice_model", ["logit", "proportional"])
def test_position_bias_is_told_apart_from_appeal(tmp_path, choice_model):
    # The second position is seen a quarter as much. Item b appeals twice as much as a, which is mostly shown first.
    def slates(items, counts):
        outcomes = ([1, 0], [0, 1], [0, 0])
        return [
            {"slate": items, "clicks": clicks}
            for clicks, count in zip(outcomes, counts, strict=True)
            for _ in range(count)
        ]

    rows = slates(["a", "b"], (4, 2, 4)) * 6 + slates(["b", "a"], (8, 1, 4))
    settings = {"per_device_train_batch_size": len(rows), "target": "myopic", "choice_model": choice_model}
    trainer = train(tmp_path, train_dataset=rows, **ON_LOGS, **settings)
    scores = scores_of(trainer, item_ids=[["a", "b"]])
    assert scores.click_probabilities(torch.tensor([[1, 0]]))[0].tolist() == pytest.approx([8 / 13, 1 / 13], abs=0.02)
    assert trainer.model.rank(None, [["a", "b"]], 2).tolist() == [[1, 0]]
