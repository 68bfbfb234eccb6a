from dataclasses import replace
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.dialogue_baselines import baselines
from tests.dialogue.helpers import ASKING, BOOKING, ROOM, acts, follow_rules, played
from trl_ext.dialogue import AgendaUser, UserTurn
from trl_ext.dialogue.environment import DialogueEnvironment, measure
from trl_ext.dialogue.goals import Errand, goal_to_json
from trl_ext.dialogue.manager import DialogueManager

PHONE = Errand("Hotel", {"Area": "east"}, ["Phone"])


class ScriptedUser:
    def __init__(self, *turns):
        self._turns, self.heard = turns, []

    def start(self, goal, seed):
        return UserTurn(acts(self._turns[0]))

    def respond(self, system_acts):
        self.heard.append(list(system_acts))
        return UserTurn(acts(self._turns[len(self.heard)])) if self._turns[len(self.heard) :] else UserTurn([], True)


def said(steps, speaker):
    return [act for step in steps for act in step.details[speaker]]


def total(steps):
    return sum(step.reward for step in steps)


@pytest.mark.parametrize(
    ("name", "low", "high"), [("rules", 1, 1), ("random", 0, 0.1), ("silent", 0, 0), ("goodbye", 0, 0)]
)
def test_baselines(town, town_goals, name, low, high):
    rows = [{"goal": goal_to_json(goal)} for goal in town_goals]
    metrics = measure(DialogueEnvironment(town), baselines(town, 0)[name], rows)
    assert low <= metrics["success_rate"] <= high
    assert low <= metrics["completion_rate"] <= high


def test_rewards_worked_by_hand(database):
    """In 80ths: 1 a turn; 10 for each unasked fact (once), non-act, unfillable act, silence and goodbye."""

    def rewards(*texts):
        replies = iter(texts)
        steps = played(database, [PHONE], lambda _: next(replies), user=ScriptedUser(*["Hotel-Inform()"] * len(texts)))
        return [round(step.reward * 80) for step in steps]

    assert rewards("inform_stars inform_area", "inform_stars", "", "hm book", "inform_phone") == [-11, -1, -11, -21, 79]
    assert rewards("bye", "more") == [-11, -41]
    assert rewards("inform_phone inform_phone") == [69]


def test_a_request_that_could_be_answered_and_is_not_costs(database):
    user = ScriptedUser("Hotel-Request(Phone) Hotel-Request(Post)", "Hotel-Inform(Area=west) Hotel-Request(Post)", "")
    steps = played(database, [ASKING], lambda text: "no_offer" if "none" in text else "more", user=user)
    assert [round(step.reward * 80) for step in steps] == [-21, -1, -41]


@given(st.integers(0, 199), st.integers(0, 99), st.integers(0, 6), st.sampled_from(["more", "", "inform_name", "book"]))
def test_stalling_never_pays(town, town_goals, index, seed, start, filler):
    """No turn before the last earns anything, and the longest success beats the shortest failure."""
    texts = iter([None] * start + [filler] * 3)

    def stall(state_text):
        return follow_rules(state_text) if (text := next(texts, None)) is None else text

    steps = played(town, town_goals[index], stall, seed)
    assert all(step.reward <= -1 / 80 for step in steps[:-1])
    assert total(steps) <= (80 - len(steps)) / 80 + 1e-9
    assert (total(steps) > -41 / 80) == steps[-1].metrics["success_rate"]


def test_the_state_text_follows_from_what_was_said_alone(town, town_goals):
    """A manager that never saw the goal writes the same prompts. A full house is known only once it refuses."""
    for seed, goal in enumerate(town_goals[:60]):
        texts, manager = [], DialogueManager(town)
        refusals = []
        manager.reset(is_full=lambda *_, refusals=refusals: refusals[-1])
        steps = played(town, goal, lambda text, texts=texts: texts.append(text) or follow_rules(text), seed)
        for text, step in zip(texts, steps, strict=True):
            (prompt,) = manager.hear(step.details["user"])
            assert prompt.text == text
            refusals.append(any(act.intent == "NoBook" for act in step.details["system"]))
            manager.say(prompt, follow_rules(text))


@given(st.integers(0, 199), st.integers())
def test_the_user_says_one_to_four_acts_and_the_seed_decides_which(town, town_goals, index, seed):
    first, second = (played(town, town_goals[index], baselines(town, seed)["random"], seed) for _ in range(2))
    assert first == second
    assert all(1 <= len(step.details["user"]) <= 4 for step in first)


@pytest.mark.parametrize("seed", range(5))
def test_first_choices_fail_and_the_user_falls_back(database, seed):
    errand = replace(BOOKING, first_constraints={"Area": "west"}, first_booking=ROOM | {"Stay": "5"})
    steps = played(database, [errand], follow_rules, seed)
    values = [act.value for act in said(steps, "user")]
    assert values.index("west") < values.index("centre")
    assert values.index("5") < values.index("3")
    assert {"NoOffer", "NoBook", "Book"} <= {act.intent for act in said(steps, "system")}
    assert steps[-1].metrics["success_rate"] == 1


def test_why_users_leave(database):
    def ending(text, **options):
        steps = played(database, [ASKING], lambda _: text, **options)
        assert steps[-1].metrics["completion_rate"] == steps[-1].metrics["success_rate"] == 0
        return steps[-1].details["gave_up"], len(steps)

    assert ending("no_offer")[0] == "the system said that no hotel matches"
    assert ending("more")[0] == "the user had repeated itself 3 times in a row"
    assert ending("more", user=AgendaUser(patience=99)) == ("the user left after 20 turns", 20)


def test_the_user_answers_questions_and_corrects_the_system():
    user = AgendaUser()
    user.start([BOOKING], 0)
    questions = "Hotel-Request(Area) Booking-Request(Stay)"
    answers = "Hotel-Inform(Area=centre) Hotel-Inform(Stay=3)"
    assert user.respond(acts(questions)).acts == acts(answers)
    assert user.respond(acts("Booking-Book(Ref=1) Booking-Book(Day=monday)")).acts == acts("Hotel-Inform(Day=friday)")
    assert user.respond(acts("Booking-Book(Ref=1) Booking-Book(Day=friday)")) == UserTurn(acts("general-bye()"), True)


def test_half_of_the_users_ignore_a_question_that_they_do_not_care_about():
    user, indifferent, count = AgendaUser(), acts("Hotel-Inform(Stars=dontcare)")[0], 0
    for seed in range(200):
        user.start([BOOKING], seed)
        count += indifferent in user.respond(acts("Hotel-Request(Stars)")).acts
    assert 80 < count < 120


def test_some_users_give_a_bookings_details_only_when_asked(database):
    def never_ask(state_text):
        return "more" if "request" in follow_rules(state_text) else follow_rules(state_text)

    def successes(write):
        return sum(played(database, [BOOKING], write, seed)[-1].metrics["success_rate"] for seed in range(50))

    assert 25 < successes(never_ask) < 45
    assert successes(follow_rules) == 50


def test_an_answer_before_the_last_constraint_is_asked_for_again():
    for seed in range(20):
        user = AgendaUser()
        told = {act.slot for act in user.start([ASKING], seed).acts if act.intent == "Inform"}
        turn = user.respond(acts("Hotel-Inform(Phone=111) Hotel-Inform(Post=p111)"))
        assert turn.done == (told == {"Area", "Price"})


def test_a_taxi_runs_between_the_goals_places():
    goal = [Errand("Hotel", {"Name": "cedar"}), Errand("Attraction", {}), Errand("Taxi", {}, ["Car"])]
    user = AgendaUser()
    user.start(goal, 0)
    while not any(act.domain == "Taxi" for act in user.respond([]).acts):
        pass
    turn = user.respond(acts("Taxi-Request(Depart) Taxi-Request(Dest)"))
    assert turn.acts == acts("Taxi-Inform(Depart=cedar) Taxi-Inform(Dest=the attraction)")


def test_another_user_and_tracker_can_be_swapped_in(database):
    class AlwaysCentre:
        def reset(self):
            pass

        def update(self, user_acts):
            return {"Hotel": {"Area": "centre"}}

    user = ScriptedUser("Hotel-Request(Phone) Police-Request(Phone)")
    goal = [Errand("Hotel", {"Area": "centre"}, ["Phone"]), Errand("Police", {}, ["Phone"])]
    steps = played(database, goal, follow_rules, user=user, tracker=AlwaysCentre())
    (heard,) = user.heard
    assert [act.value for act in heard] == ["cedar guest house", "333", "Parkside", "999"]
    assert (len(steps), steps[-1].metrics["success_rate"]) == (2, 1)


def test_rows_that_ask_for_it_are_varied_by_the_seed(town):
    environment, row = DialogueEnvironment(town), {"goal": goal_to_json([Errand("Hotel", {"Name": "the sidings"})])}

    def names(**more):
        for seed in Random(0).sample(range(10**6), 20):
            environment.reset(seed, **row, **more)
            yield from (act.value for act in environment.step("").details["user"] if act.slot == "Name")

    assert set(names()) == {"the sidings"}
    assert len(set(names(vary=True))) > 3
