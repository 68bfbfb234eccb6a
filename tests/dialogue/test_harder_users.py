from collections import Counter
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.dialogue.helpers import ASKING, BOOKING, acts, follow_rules, played
from trl_ext.dialogue import AgendaUser
from trl_ext.dialogue.environment import DialogueEnvironment, Mishearing, measure, play
from trl_ext.dialogue.goals import goal_to_json
from trl_ext.errors import UsageError


def test_a_fifth_of_the_acts_are_misheard_half_lost_and_half_taken_for_another(database):
    said = acts("Hotel-Inform(Area=east) Hotel-Request(Phone) Hotel-Inform(Stay=2) Hotel-Inform(Stars=4)")
    heard = Counter(map(str, Mishearing(0.2, database, [[BOOKING]])(said * 5000, Random(0))))
    assert [heard[str(act)] / 5000 for act in said] == pytest.approx([0.8] * 4, abs=0.02)
    requests = sum(count for name, count in heard.items() if "Request" in name) - heard["Hotel-Request(Phone)"]
    others = [heard["Hotel-Inform(Area=centre)"], requests, heard["Hotel-Inform(Stay=3)"]]
    assert [count / 5000 for count in others] == pytest.approx([0.1] * 3, abs=0.015)
    assert [name for name in heard if "Stars=" in name] == ["Hotel-Inform(Stars=4)"]  # all hotels have four


def test_the_system_acts_on_what_it_heard_and_is_judged_by_the_goal(town, town_goals):
    """Reading the constraints back lets the user correct them, which the rules never do."""

    def confirming(state_text):
        return f"{follow_rules(state_text)} confirm"

    environment = DialogueEnvironment(town, mishearing=Mishearing(0.2, town, town_goals))
    rows = [{"goal": goal_to_json(goal)} for goal in town_goals]
    rules, careful = (measure(environment, write, rows)["success_rate"] for write in (follow_rules, confirming))
    assert 0.3 < rules < careful - 0.03 < 0.85
    assert measure(environment, follow_rules, rows)["success_rate"] == rules


@pytest.mark.parametrize(
    ("told", "answer"),
    [
        ("Hotel-Inform(Area=west)", "Hotel-Inform(Area=centre)"),
        ("Booking-Inform(Day=friday) Booking-Inform(People=2) Booking-Inform(Stay=1)", "Hotel-Inform(Stay=3)"),
        (
            "Hotel-Inform(Area=Center) Booking-Inform(Day=friday) Booking-Inform(People=2) Booking-Inform(Stay=3)",
            "Hotel-Request(Ref)",
        ),
    ],
)
def test_the_user_corrects_what_is_read_back_or_agrees(told, answer):
    user = AgendaUser()
    user.start([BOOKING], 0)
    user.respond(acts("Hotel-Request(Area)"))
    assert user.respond(acts(told)).acts == acts(answer)


@given(st.integers(0, 199), st.integers(), st.sampled_from([None, 1, 8]))
def test_users_who_change_their_mind_or_pace_can_always_be_served(town, town_goals, index, seed, pace):
    user = AgendaUser(acts_per_turn=pace, change_of_mind=1, database=town)
    steps = played(town, town_goals[index], follow_rules, seed, user=user, max_turns=40)
    assert steps[-1].metrics["success_rate"] == 1
    assert all(len(step.details["user"]) <= (pace or 4) + (pace == 1) for step in steps)  # thanks may come first


def test_a_user_who_changes_its_mind_books_only_what_it_ends_on(database):
    user = AgendaUser(acts_per_turn=8, change_of_mind=1, database=database)
    steps = played(database, [BOOKING], follow_rules, seed=1, user=user)
    assert [act.value for step in steps for act in step.details["user"] if act.slot == "Area"] == ["east", "centre"]
    assert [act.value for step in steps for act in step.details["system"] if act.slot == "Ref"] == ["00000002"]
    with pytest.raises(UsageError, match="needs a database"):
        AgendaUser(change_of_mind=0.5)


@pytest.mark.parametrize(("fallback", "success"), [(False, 0), (True, 1)])
def test_the_fallback_answers_only_in_rows_that_ask_for_it(database, fallback, success):
    steps = play(DialogueEnvironment(database), lambda _: "more", 0, goal=goal_to_json([ASKING]), fallback=fallback)
    assert (steps[-1].metrics["success_rate"], steps[-1].metrics.get("fallback_rate", 0)) == (success, success)
