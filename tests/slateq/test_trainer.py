import json
from dataclasses import fields
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from accelerate import DistributedType
from peft import LoraConfig
from transformers import TrainerCallback

from tests import tiny
from tests.slateq.helpers import (
    Batches,
    assert_same_weights,
    bait_logs,
    kiosk,
    make_trainer,
    pet_logs,
    simulator,
    text_model,
    train,
)
from trl_ext import SlateQConfig
from trl_ext.errors import UsageError
from trl_ext.runs import checkpoints
from trl_ext.slateq import Ranker, checks
from trl_ext.slateq.learning.learner import Learner
from trl_ext.slateq.learning.state_file import read_state, write_state

RUNS = {
    "online": lambda: {"env": simulator(time_limit=3), "target_update_steps": 3},
    "online by priority": lambda: {
        "env": simulator(),
        "replay": "prioritized",
        "exploration": "softmax",
        "replay_size": 32,
    },
    "logs, in a later epoch": lambda: {"train_dataset": bait_logs(40), "gradient_accumulation_steps": 2},
    "logs by priority": lambda: {"train_dataset": bait_logs(), "replay": "prioritized", "target": "sarsa"},
}


@pytest.mark.slow
@pytest.mark.parametrize("settings", RUNS.values(), ids=RUNS)
def test_a_resumed_run_equals_one_that_never_stopped(tmp_path, settings):
    whole = train(tmp_path / "whole", max_steps=7, save_strategy="steps", save_steps=3, **settings())
    checkpoint = str(tmp_path / "whole" / "checkpoint-3")
    resumed = train(tmp_path / "resumed", max_steps=7, resume_from_checkpoint=checkpoint, **settings())
    assert_same_weights(whole.model, resumed.model)
    assert resumed.state.global_step == 7


def test_an_environment_without_state_resumes_with_its_replay_buffer(tmp_path, caplog):
    settings = {"env": kiosk, "num_envs": 2, "save_strategy": "steps", "save_steps": 2, "logging_steps": 1}
    shown = tiny.logged(train(tmp_path, max_steps=2, **settings), "slates_shown")[1]
    resumed = train(tmp_path, max_steps=3, resume_from_checkpoint="true", **settings)
    assert tiny.logged(resumed, "slates_shown")[2] == shown + 2
    assert "new sessions begin" in caplog.text


def test_a_resume_on_other_data_or_from_a_later_release_is_refused(tmp_path):
    settings = {"save_strategy": "steps", "save_steps": 4, "resume_from_checkpoint": "auto"}
    train(tmp_path, train_dataset=bait_logs(), **settings)
    renamed = json.loads(json.dumps(bait_logs()).replace("bait", "lure"))
    with pytest.raises(UsageError, match="other ids"):
        train(tmp_path, train_dataset=renamed, **settings)
    path = tmp_path / "checkpoint-4" / "slateq_state_0.npz"
    stored = dict(np.load(path))
    later = stored["layout"].tobytes().replace(b'"format_version": 1', b'"format_version": 9')
    np.savez(path, **stored | {"layout": np.frombuffer(later, np.uint8)})
    checkpoints.seal(path.parent, checkpoints.read_manifest(path.parent))
    with pytest.raises(UsageError, match="format version 9"):
        train(tmp_path, train_dataset=bait_logs(), **settings)


def test_an_environments_state_comes_back_as_it_was_or_is_refused_at_the_start(tmp_path):
    plain = {3: (None, ["dict", 2**100], {"a"}), "random": np.random.default_rng(0).bit_generator.state}
    arrays = {"texts": np.array([["a", "é"], ["é", None]], object), "count": np.int8(3), "none": np.zeros((0, 2))}
    write_state(tmp_path / "state.npz", {"plain": plain, "arrays": arrays, "tensor": torch.ones(2)})
    state = read_state(tmp_path / "state.npz")
    assert state["plain"] == plain and repr(state["arrays"]) == repr(arrays) and state["tensor"].equal(torch.ones(2))
    env = simulator()
    env.state_dict = lambda: {"random": env.np_random}
    with pytest.raises(UsageError, match="holds a Generator"):
        make_trainer(tmp_path, env=env, save_strategy="steps")


def test_accumulated_batches_equal_one_large_batch(tmp_path):
    settings = {"train_dataset": bait_logs(), "optim": "sgd", "learning_rate": 0.01, "max_steps": 3}
    large = train(tmp_path / "a", per_device_train_batch_size=8, **settings)
    small = train(tmp_path / "b", per_device_train_batch_size=2, gradient_accumulation_steps=4, **settings)
    assert_same_weights(large.model, small.model, 1e-6)


def test_an_epoch_shows_each_row_once(tmp_path):
    rows, batches = [{"slate": [1], "clicks": [1], "reward": number} for number in range(12)], Batches()
    train(
        tmp_path,
        train_dataset=rows,
        max_steps=-1,
        num_train_epochs=2,
        per_device_train_batch_size=4,
        callbacks=[batches],
    )
    first, second = torch.cat([batch["reward"] for batch in batches.seen]).view(2, 12).tolist()
    assert sorted(first) == sorted(second) == list(range(12))
    assert first != second


def test_evaluating_does_not_change_the_result(tmp_path):
    evaluating = {"eval_env": simulator(time_limit=2), "eval_strategy": "steps", "eval_steps": 1, "eval_episodes": 8}
    assert_same_weights(train(tmp_path, env=simulator()).model, train(tmp_path, env=simulator(), **evaluating).model)


def test_the_best_checkpoint_is_kept(tmp_path):
    settings = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1, "max_steps": 3}
    rows = [{"slate": ["a", "b"], "clicks": [1, 0]}, {"slate": ["b", "a"], "clicks": [0, 1]}]
    contrary = [row | {"clicks": row["clicks"][::-1]} for row in rows]
    settings |= {"load_best_model_at_end": True, "metric_for_best_model": "log_likelihood"}
    trainer = train(tmp_path, train_dataset=rows, eval_dataset=contrary, **settings)
    assert_same_weights(trainer.model, Ranker.from_pretrained(tmp_path / "checkpoint-1"))


def test_logs_hold_the_means_of_what_callbacks_see(tmp_path):
    batches = Batches()
    settings = {"optim": "rmsprop", "optim_args": "centered=true", "lr_scheduler_type": "cosine", "logging_steps": 4}
    trainer = train(tmp_path, env=simulator(time_limit=2), callbacks=[batches], **settings)
    log = trainer.state.log_history[0]
    seen = {key: torch.cat([batch[key] for batch in batches.seen]) for key in batches.seen[0] if key != "observation"}
    assert log["td_error"] == pytest.approx(seen["td_error"].abs().mean().item())
    assert log["q_clicked"] == pytest.approx(seen["q_values"][seen["clicks"]].mean().item())
    assert [log["reward"], log["target"]] == pytest.approx([seen["reward"].mean().item(), seen["target"].mean().item()])
    assert (log["custom_metrics/rows"], log["episode_length"]) == (32, 2)
    assert log.keys() >= {"q_values", "scores", "score_no_click", "next_q_values", "td_loss", "choice_loss", "epsilon"}
    assert trainer.optimizer.defaults["centered"]


@pytest.mark.parametrize(("tau", "every", "share"), [(1.0, 1, 1.0), (0.25, 1, 0.25), (1.0, 2, 0.0)])
def test_the_target_network_follows_by_its_share_when_due(tmp_path, tau, every, share):
    history = []

    class Watch(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            history.append(model.q_head.user_terms.bias.detach().clone())

    trainer = train(
        tmp_path, env=simulator(), max_steps=2, target_tau=tau, target_update_steps=every, callbacks=[Watch()]
    )
    assert history[0].any()
    torch.testing.assert_close(trainer._learner.target.weights["q_head.user_terms.bias"], share * history[0])


@pytest.mark.parametrize(("epsilon", "kinds"), [(0.0, 1), (1.0, 20)])
def test_epsilon_is_the_share_of_random_slates(tmp_path, epsilon, kinds):
    settings = {"epsilon_start": epsilon, "epsilon_end": epsilon, "learning_rate": 0.0, "replay_size": 1024}
    trainer = train(tmp_path, env=simulator(num_envs=256), max_steps=2, **settings)
    assert len(np.unique(trainer._source.steps.slate[768:], axis=0)) == kinds


def test_each_part_has_its_own_learning_rate_and_decay(tmp_path):
    settings = {"freeze_backbone": False, "backbone_learning_rate": 1e-4, "weight_decay": 0.5, "q_weight_decay": 2.0}
    trainer = make_trainer(tmp_path, train_dataset=pet_logs(), **text_model(), **settings)
    groups = trainer.create_optimizer().param_groups
    of = {id(weight): (group["lr"], group["weight_decay"]) for group in groups for weight in group["params"]}
    names = [
        "q_head.pair_term",
        "q_head.item_bias.item_texts",
        "choice_head.pair_term",
        "text.model.embeddings.word_embeddings",
    ]
    found = [of[id(trainer.model.get_submodule(name).weight)] for name in names]
    assert found == [(3e-3, 2.5), (3e-3, 0), (3e-3, 0.5), (1e-4, 0.5)]


def test_a_run_that_diverges_stops_with_a_message(tmp_path):
    with pytest.raises(FloatingPointError, match="not finite"):
        train(tmp_path, train_dataset=bait_logs(), learning_rate=1e30, optim="sgd", max_grad_norm=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "either env"),
        ({"env": kiosk, "max_steps": -1}, "Set max_steps"),
        ({"env": kiosk, "slate_size": 2}, "takes slates of 1"),
        ({"env": kiosk, "support_threshold": 0.5}, "support_threshold has no effect in an environment"),
        ({"env": kiosk, "replay_size": 8}, "Raise replay_size"),
        ({"env": kiosk, "peft_config": LoraConfig()}, "need a text model"),
        ({"env": kiosk, "bf16": True}, "bf16 has no effect without a text model"),
        ({"env": kiosk, "huber_delta": 2.0}, "huber_delta has no effect without td_loss=.huber"),
        ({"env": kiosk, "label_smoothing_factor": 0.1}, "label_smoothing_factor is not supported"),
        ({"env": kiosk, "target": "sarsaa"}, 'Did you mean "sarsa"'),
        ({"env": kiosk, "choice_fn": lambda seen: ([[1.0]], 0)}, r"scores of shape \(1, 1\)"),
        (
            {"env": kiosk, "choice_fn": lambda seen: (-1.0 * seen["item_mask"], 1), "choice_model": "proportional"},
            "negative",
        ),
        ({"env": kiosk, "metric_for_best_model": "loss", "eval_episodes": 2}, "one of: mean_return"),
        ({"env": simulator(), "num_envs": 3}, "num_envs has no effect .* built, for 8 users"),
        ({"train_dataset": bait_logs(), "slate_size": 1, "target": "sarsa"}, "slate_size has no effect"),
        ({"train_dataset": bait_logs(), "data_seed": 1, "replay": "prioritized"}, "data_seed has no effect"),
        ({"env": simulator(wordings="train")}, "Pass a text model"),
        ({"train_dataset": bait_logs(), "epsilon_end": 0.3}, "epsilon_end has no effect on logs"),
        ({"train_dataset": [{"slate": [1], "clicks": [0]}], "support_threshold": 0.5}, "every candidate was shown"),
        ({"train_dataset": bait_logs(), "slate_size": 3}, "row 0 .* larger than its 2 candidates"),
        ({"train_dataset": bait_logs(), "eval_dataset": [{"slate": [1], "clicks": [0]}]}, "trained with user_features"),
    ],
)
def test_what_cannot_work_is_refused_before_training(tmp_path, settings, message):
    with pytest.raises(UsageError, match=message):
        make_trainer(tmp_path, **settings)


@pytest.mark.parametrize(
    ("kind", "stage", "precision", "message"),
    [
        (DistributedType.FSDP, None, "no", "not FSDP or ZeRO-3"),
        (DistributedType.DEEPSPEED, 3, "no", "not FSDP or ZeRO-3"),
        (DistributedType.DEEPSPEED, 2, "bf16", "half precision"),
    ],
)
def test_sharded_or_half_precision_weights_are_refused(tmp_path, monkeypatch, kind, stage, precision, message):
    state = SimpleNamespace(deepspeed_plugin=stage and SimpleNamespace(zero_stage=stage))
    launch, check = SimpleNamespace(distributed_type=kind, mixed_precision=precision, state=state), checks.check_launch
    monkeypatch.setattr(checks, "check_launch", lambda _: check(launch))
    with pytest.raises(UsageError, match=message):
        make_trainer(tmp_path, env=simulator())


def test_the_target_network_is_on_the_training_device_before_deepspeed_moves_the_ranker(tmp_path):
    args = SimpleNamespace(device=torch.device("meta"), discount=1.0)
    learner = Learner(make_trainer(tmp_path, env=simulator()).model, args, logged_rows=0)
    assert {weight.device.type for weight in learner.target.weights.values()} == {"meta"}


def test_a_saved_config_loads_equal(tmp_path):
    config = SlateQConfig(output_dir=str(tmp_path), target="sarsa", gamma=0.5)
    config.save(tmp_path)
    assert SlateQConfig.load(tmp_path).stored_options() == config.stored_options()
    assert not config.bf16
    assert all(field.metadata["help"] for field in fields(config) if field.name in SlateQConfig.__annotations__)


@pytest.mark.parametrize(("keep", "step"), [({}, 3), ({"keep_model": "best"}, 2)])
def test_python_reports_on_the_last_ranker_or_if_asked_on_the_best(tmp_path, keep, step):
    settings = {"env": kiosk, "num_envs": 2, "eval_episodes": 4, "eval_strategy": "steps", "eval_steps": 1}
    trainer = make_trainer(tmp_path, max_steps=3, **settings | keep)
    measure = trainer.measure
    trainer.measure = lambda logs: measure(logs) | {"mean_return": [9, 1, 5, 2][trainer.weights_step]}
    trainer.train()
    report = trainer.report()
    assert (report.figures["best_step"], report.before["mean_return"]) == (step, 9) and "random" in str(report)
    assert_same_weights(trainer.model, Ranker.from_pretrained(tmp_path))
    assert report.after["mean_return"] == [9, 1, 5, 2][step]
