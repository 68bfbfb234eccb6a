from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.slateq.helpers import make_trainer, simulator
from trl_ext.errors import UsageError
from trl_ext.slateq.envs.environments import Turn
from trl_ext.slateq.learning.replay import PrioritizedSampler, ReplayBuffer, UniformSampler
from trl_ext.slateq.learning.steps import Steps


def test_rows_are_drawn_by_priority_and_their_weights_undo_it():
    sampler = PrioritizedSampler(5, alpha=0.5)
    sampler.set_open(np.arange(5), np.array([True, True, False, True, False]))
    sampler.update(np.arange(4), np.array([1.0, -4, 100, 25]))
    rows, importance = sampler.draw(40_000, np.random.default_rng(0), beta=1.0)
    assert np.bincount(rows, minlength=5) / 40_000 == pytest.approx([1 / 8, 2 / 8, 0, 5 / 8, 0], abs=0.01)
    assert np.bincount(rows, importance) / 40_000 == pytest.approx([1 / 3, 1 / 3, 0, 1 / 3], abs=0.015)


def test_a_new_row_gets_the_highest_priority():
    sampler = PrioritizedSampler(2, alpha=1.0)
    sampler.set_open(np.array([0]), True)
    sampler.update(np.array([0]), np.array([9.0]))
    sampler.set_open(np.array([1]), True)
    assert sampler.draw(10_000, np.random.default_rng(0), 0.0)[0].mean() == pytest.approx(0.5, abs=0.02)


@given(
    st.lists(st.sampled_from(["on", "terminated", "truncated"]), min_size=2, max_size=20),
    st.integers(2, 6),
    st.booleans(),
)
def test_each_open_row_leads_to_the_observation_after_it(events, size, prioritized):
    def observation(time):
        return {"item_mask": np.ones((1, 1), bool), "user_features": np.array([[time]])}

    buffer = ReplayBuffer(PrioritizedSampler(size, 1.0) if prioritized else UniformSampler(size), observation(0), 1)
    shown = {}
    for time, event in enumerate(events):
        is_shown = shown.get(time - 1, "on") == "on"
        ends = np.array([is_shown and event == "terminated"])
        is_cut, nothing = np.array([is_shown and event == "truncated"]), np.zeros((1, 1))
        buffer.add(Turn(observation(time), nothing, nothing, np.zeros(1), ends, is_cut, np.array([is_shown])))
        shown |= {time: event} if is_shown else {}
    expected = {time for time in shown if len(events) - size <= time < len(events) - 1}
    assert buffer.sampler.is_open.sum() == len(expected)
    if expected:
        batch = buffer.steps.batch(*buffer.sampler.draw(200, np.random.default_rng(0), 1.0))
        times, following = batch.observation["user_features"][:, 0], batch.next_observation["user_features"][:, 0]
        assert set(times) == expected
        assert batch.has_next.tolist() == [shown[time] != "terminated" for time in times]
        assert (following == times + 1)[batch.has_next].all()


def test_n_step_targets_stop_at_an_ending_and_before_what_is_unknown():
    # Rows 0 to 2 are a session that ends; rows 3 to 5 one that is cut short.
    steps = Steps(
        observation={"user_features": np.arange(6)},
        slate=np.zeros((6, 1)),
        clicks=np.zeros((6, 1)),
        reward=np.array([1, 2, 4, 8, 16, 32], np.float32),
        terminated=np.arange(6) == 2,
        next_row=np.array([1, 2, -1, 4, 5, -1]),
    )
    batch = steps.batch(np.array([0, 1, 3, 4]), n_step=2, gamma=0.5)
    assert batch.gains.tolist() == [2, 4, 16, 16]
    assert batch.terminated.tolist() == [False, True, False, False]
    assert batch.next_observation["user_features"][batch.has_next].tolist() == [2, 5, 5]
    assert batch.discount[batch.has_next].tolist() == [0.25, 0.25, 0.5]


def test_a_buffer_that_cannot_fit_is_refused_by_name(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match=r"replay_size=10000000000000 needs [\d.]+ GiB .* are free. Lower replay_size"):
        make_trainer(tmp_path, env=simulator(), replay_size=10**13)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**30))
    with pytest.raises(UsageError, match=r"more than this process may take. Lower replay_size"):
        make_trainer(tmp_path, env=simulator(), replay_size=10**18)
