import pytest

from tests.dialogue.helpers import ASKING, BOOKING, acts
from trl_ext.dialogue.evaluator import Evaluator
from trl_ext.dialogue.goals import Errand

NAME = "Hotel-Inform(Name=cedar guest house)"
DETAILS = "Booking-Book(Day=friday) Booking-Book(People=2) Booking-Book(Stay=3)"
BOOKED = f"{NAME} Booking-Book(Ref=00000002) {DETAILS}"


def judge(database, goal, *turns):
    evaluator = Evaluator(goal, database)
    for turn in turns:
        evaluator.observe([], acts(turn))
    return evaluator.verdict()


def test_precision_recall_and_f1(database):
    """One of two requests is answered and two facts are unasked. The name and a constraint cost nothing."""
    unasked = "Hotel-Inform(Stars=4) Hotel-Inform(Parking=yes)"
    free = "Hotel-Recommend(Name=birch & beech) Hotel-Inform(Area=east)"
    verdict = judge(database, [ASKING], free, unasked, unasked, "Hotel-Inform(Phone=222)")
    assert verdict.failures == ["Hotel: Post was never given"]
    assert verdict.metrics == pytest.approx(
        {"success_rate": 0, "booking_rate": None, "inform_precision": 1 / 3, "inform_recall": 1 / 2, "inform_f1": 0.4}
    )


@pytest.mark.parametrize(
    ("turns", "recall"),
    [
        (["Hotel-Inform(Phone=222) Hotel-Inform(Post=p222)"], 1),
        (["Hotel-Inform(Phone=555) Hotel-Inform(Post=p222)"], 0.5),  # made up
        (["Hotel-Inform(Phone=111) Hotel-Inform(Post=p111)"], 0),  # true, of a hotel that is too cheap
        (["Hotel-Inform(Name=the alder hotel) Hotel-Inform(Phone=222) Hotel-Inform(Post=p222)"], 0),
        (["Hotel-Inform(Phone=111) Hotel-Inform(Post=p222)", "Hotel-Inform(Phone=222)"], 1),  # corrected
        (["Hotel-Inform(Phone=222) Hotel-Inform(Post=p222)", "Hotel-Inform(Phone=111)"], 0.5),
        (["Hotel-Inform(Phone=none) Hotel-Inform(Post=?)"], 0),
        (["Hotel-Request(Phone) Restaurant-Inform(Post=p222)"], 0),
    ],
)
def test_only_what_is_true_of_a_suitable_entry_informs(database, turns, recall):
    metrics = judge(database, [ASKING], *turns).metrics
    assert (metrics["inform_recall"], metrics["success_rate"]) == (recall, recall == 1)


def test_a_trains_number_is_unrequested_unless_it_was_booked(database):
    goal, told = [Errand("Train", {}, ["Ticket"])], "Train-Inform(Id=TR1) Train-Inform(Ticket=4 pounds)"
    assert judge(database, goal, told).metrics["inform_precision"] == 0.5
    assert judge(database, goal, told, "Train-OfferBooked(Ref=00000000)").metrics["inform_precision"] == 1


def test_answers_must_be_about_one_entry(database):
    either = Errand("Hotel", {"Area": "east"}, ["Phone", "Post"])
    verdict = judge(database, [either], "Hotel-Inform(Phone=111) Hotel-Inform(Post=p222)")
    assert (verdict.metrics["inform_recall"], verdict.metrics["inform_precision"]) == (0.5, 0.5)


def test_a_fact_that_the_database_lacks_is_answered_by_saying_so(database):
    goal = [Errand("Attraction", {"Area": "east"}, ["Fee"])]
    assert not judge(database, goal, "Attraction-Inform(Fee=?)").failures
    assert judge(database, goal, "Attraction-Inform(Fee=free)").failures


@pytest.mark.parametrize(
    ("turns", "failures"),
    [
        ([BOOKED], []),
        ([BOOKED, BOOKED], []),
        ([NAME, "Booking-Inform()"], ["Hotel: nothing was booked"]),
        ([BOOKED.replace("Stay=3", "Stay=4")], ["Hotel: booked with Stay 4, not 3"]),
        ([BOOKED.replace("00000002", "00000001"), BOOKED], ["Hotel: booking 00000001 is not for a suitable entry"]),
        ([BOOKED.replace("00000002", "XY12")], ["Hotel: booking XY12 is not for a suitable entry"]),
    ],
)
def test_every_booking_must_match(database, turns, failures):
    verdict = judge(database, [BOOKING], *turns)
    assert verdict.failures == failures
    assert (verdict.metrics["booking_rate"], verdict.metrics["inform_precision"]) == (not failures, None)


def test_an_unwanted_booking_and_an_impossible_goal_fail(database):
    assert judge(database, [Errand("Hotel", {})], BOOKED).failures == [
        "Hotel: booked, though the user wanted no booking"
    ]
    assert judge(database, [Errand("Hotel", {"Area": "west"})]).failures == [
        "Hotel: nothing in the database meets the goal"
    ]
