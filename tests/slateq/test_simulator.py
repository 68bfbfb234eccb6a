import gymnasium as gym
import numpy as np
import pytest

from tests.slateq.helpers import Kiosk, kiosk, simulator
from trl_ext.errors import UsageError
from trl_ext.slateq import InterestEvolution
from trl_ext.slateq.envs.environments import Users
from trl_ext.slateq.envs.simulator import TOPIC_QUALITY, item_wordings
from trl_ext.slateq.evaluation.measures import evaluate_baselines


@pytest.mark.slow
@pytest.mark.parametrize(
    ("candidates", "size", "figures"),
    [(10, 2, (154.2, 166.0, 280.1)), (10, 3, (160.3, 167.9, 264.2)), (50, 2, (154.5, 191.3, 410.5))],
)
def test_fixed_policies_get_the_returns_that_they_get_in_recsim(candidates, size, figures):
    env = InterestEvolution(400, candidates, size)
    results = evaluate_baselines(env, Users(env), sessions=400, seed=0)
    for result, figure in zip(results.values(), figures, strict=True):
        margin = result["mean_return_high"] - result["mean_return"]
        assert abs(result["mean_return"] - figure) < 1.5 * margin < 0.11 * figure


def test_one_step_follows_the_constants():
    env = InterestEvolution(20_000, 2, 2)
    env.reset(seed=0)
    env.interests[:], env.topics[:] = 0.0, [0, 19]
    env.interests[:, 19] = 0.5
    _, reward, _, _, info = env.step(np.tile([0, 1], (20_000, 1)))
    poor, good = info["clicks"].T
    assert [poor.mean(), good.mean()] == pytest.approx([1 / 4.5, 1.5 / 4.5], abs=0.01)
    assert (reward == 4 * (poor | good)).all()
    assert (env.budget[~poor & ~good] == 199.5).all()
    assert env.budget[good].mean() == pytest.approx(196 + 0.9 / 3.4 * 4 * TOPIC_QUALITY[19], abs=0.01)
    assert np.unique(env.interests[good, 19]) == pytest.approx([0.425, 0.575])
    assert (env.interests[good, 19] > 0.5).mean() == pytest.approx(0.75, abs=0.02)


@pytest.mark.parametrize(
    ("wordings", "keys"), [(None, {"user_features", "item_features"}), ("test", {"query", "item_texts"})]
)
def test_observations_fit_their_space_and_hide_the_rest(wordings, keys):
    env = gym.wrappers.vector.RecordEpisodeStatistics(simulator(wordings=wordings))
    env.reset(seed=0)
    observation, *_, info = env.step(np.tile([0, 1], (8, 1)))
    assert observation in env.observation_space
    assert (observation.keys(), info.keys()) == (keys, {"clicks"})


def test_titles_reach_the_ranker_under_their_own_topics():
    users = Users(simulator(wordings="train"))
    users.reset(0)
    assert (item_wordings("train")[users.env.topics] == users.observation["item_texts"][..., None]).any(-1).all()


def test_no_title_is_in_two_splits_or_two_topics():
    splits = [item_wordings(split) for split in ("train", "validation", "test")]
    assert [titles.shape for titles in splits] == [(20, 72), (20, 6), (20, 15)]
    assert len({title for titles in splits for title in titles.flat}) == 20 * 93


def test_a_time_limit_truncates_and_the_next_step_resets():
    users = Users(simulator(time_limit=2))
    users.reset(0)
    turns = [users.show(np.tile([0, 1], (8, 1))) for _ in range(3)]
    assert [(turn.truncated.all(), turn.was_shown.any()) for turn in turns] == [
        (False, True),
        (True, True),
        (False, False),
    ]
    assert not any(turn.terminated.any() for turn in turns)
    assert (users.env.budget == 200).all()


def test_every_session_is_played_to_its_end():
    def best(observation):
        return (observation["item_ids"] == "0").argmax(1)[:, None]

    assert Users(kiosk, num_envs=3).returns(best, sessions=7, seed=0).tolist() == [2] * 7


def test_a_slate_with_a_repeat_is_refused():
    env = simulator(num_envs=2)
    env.reset(seed=0)
    with pytest.raises(UsageError, match="slate of row 1"):
        env.step([[0, 1], [1, 1]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({4: {}}, "no clicks"),
        ({4: {"clicks": [0, 1]}}, "row 0 of its users, the environment gave a click outside the slate"),
        ({4: {"clicks": np.array([2])}}, "not 0 or 1"),
        ({1: float("nan")}, "reward that is not finite"),
        ({0: {"item_ids": np.arange(3), "item_mask": np.zeros(3, np.int8)}}, "fewer candidates than the slate"),
    ],
)
def test_a_faulty_environment_is_refused(change, message):
    class Faulty(Kiosk):
        def step(self, action):
            return tuple(change.get(place, part) for place, part in enumerate(super().step(action)))

    users = Users(Faulty())
    users.reset(0)
    with pytest.raises(UsageError, match=message):
        users.show(np.array([[0]]))
