import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.dialogue.helpers import ONTOLOGY, WORDS, acts
from trl_ext.dialogue import RuleTracker
from trl_ext.dialogue.acts import read_acts
from trl_ext.dialogue.manager import DialogueManager
from trl_ext.dialogue.ontology import MULTIWOZ
from trl_ext.errors import UsageError

ROOM = "Hotel-Inform(Day=friday) Hotel-Inform(People=2) Hotel-Inform(Stay=3)"
ALDER = "Hotel-Inform(Name=the alder hotel)"


def exchange(manager, user, text):
    (prompt,) = manager.hear(manager.read(acts(user)))
    return manager.say(prompt, text)


def test_other_spellings_of_acts():
    given_acts = [
        ["INFORM", "hotel", "pricerange", " cheap "],
        ("inform", "Hotel", "hotel-area", "Don't care"),
        ["inform", "booking", "book people", 2],
        ["request", "train", "price", ""],
        ["Inform", "Train", "leaveAt", None],
        ["request", "taxi", "car type", "?"],
        ["Inform", "Taxi", "NotBook", "none"],
        ["thank_you", "General", "none", "none"],
    ]
    assert read_acts(given_acts, ONTOLOGY) == acts(
        "Hotel-Inform(Price=cheap) Hotel-Inform(Area=dontcare) Hotel-Inform(People=2) Train-Request(Ticket) "
        "Train-Inform(Leave=none) Taxi-Request(Car) Taxi-Inform(NotBook=none) general-thank()"
    )
    with pytest.raises(UsageError, match=r"'Inform' is not an act\. Give a list"):
        read_acts(["Inform", "Hotel", "Area", "east"], ONTOLOGY)


def test_tracking():
    tracker = RuleTracker()
    tracker.update(acts("Hotel-Inform(Area=east) Hotel-Inform(Price=cheap) Hotel-Inform(Day=monday)"))
    tracker.update(acts("Hotel-Inform(Area=west) Hotel-Inform(Price=none) Hotel-Inform(Stars=dontcare)"))
    belief = tracker.update(acts("Train-Inform(Day=the same day) Train-Request(Leave) Train-Inform()"))
    assert belief == {"Hotel": {"Area": "west", "Day": "monday", "Stars": "dontcare"}, "Train": {"Day": "monday"}}
    tracker.reset()
    assert tracker.update([]) == {}


def test_the_same_means_the_domain_that_is_named():
    tracker = RuleTracker()
    tracker.update(acts("Hotel-Inform(Price=cheap) Hotel-Inform(Area=east) Attraction-Inform(Area=west)"))
    said = "Price=in the same price range as the hotel", "Area=same area as the hotel", "Day=the same", "Name=same same"
    belief = tracker.update(acts(" ".join(f"Restaurant-Inform({each})" for each in said)))
    assert belief["Restaurant"] == {"Price": "cheap", "Area": "east", "Name": "same same"}


def test_the_state_holds_the_users_acts_the_belief_the_last_acts_and_the_matches(database):
    manager = DialogueManager(database)
    exchange(manager, "Train-Inform(Depart=ely) Train-Request(Ticket) Train-Request(Time)", "inform_time request_day")
    (prompt,) = manager.hear(acts("Train-Inform(Day=friday) Train-Inform(Arrive=10:00) general-thank()"))
    assert prompt.text == (
        "did_inform_time did_request_day lacks_dest lacks_leave lacks_people matches_one offered told_arrive told_day "
        "asks_ticket thanks system:"
    )


def test_an_answer_is_owed_again_when_its_entry_stops_matching(database):
    manager = DialogueManager(database)
    exchange(manager, "Hotel-Request(Phone)", "inform_phone inform_stars")
    assert "asks_" not in manager.hear(acts("Hotel-Inform(Area=east)"))[0].text
    assert manager.hear(acts("Hotel-Inform(Area=centre)"))[0].text.endswith("told_area asks_phone system:")


def test_values_come_from_the_entry_offered_for_as_long_as_it_matches(database):
    manager = DialogueManager(database)
    reply = exchange(manager, "Hotel-Inform(Price=expensive)", "more request_area inform_choice inform_phone")
    assert reply.acts == acts(
        "Hotel-Inform(Name=birch & beech) Hotel-Inform(Phone=222) Hotel-Inform(Choice=1) Hotel-Request(Area) "
        "general-reqmore()"
    )
    assert exchange(manager, "Hotel-Inform(Price=dontcare)", "inform_phone").acts[1].value == "222"
    assert exchange(manager, "Hotel-Inform(Area=centre)", "inform_phone").acts[1].value == "333"


def test_a_trains_number_is_given_again_when_the_train_changes(database):
    manager = DialogueManager(database)
    assert exchange(manager, "Train-Inform()", "inform_leave").acts == acts("Train-Inform(Leave=09:00)")
    exchange(manager, "Train-Request(Id)", "inform_id")
    reply = exchange(manager, "Train-Inform(Leave=10:00)", "inform_leave")
    assert reply.acts == acts("Train-Inform(Id=TR2) Train-Inform(Leave=11:00)")


def test_booking_needs_its_details_and_a_free_room(database):
    manager = DialogueManager(database)
    manager.reset(is_full=lambda domain, details: details["Stay"] == "3")
    early = exchange(manager, "Hotel-Inform(Day=friday)", "book request_stay")
    assert (early.acts, early.unfilled) == (acts(f"{ALDER} Booking-Request(Stay)"), 1)
    assert exchange(manager, ROOM, "book").acts == acts(f"{ALDER} Booking-NoBook()")
    assert "booking_full" in manager.hear([])[0].text
    assert exchange(manager, "Booking-Inform(Stay=2)", "book").acts == acts(
        f"{ALDER} Booking-Book(Ref=00000000) Booking-Book(Day=friday) Booking-Book(People=2) Booking-Book(Stay=2)"
    )
    assert "booked" in manager.hear([])[0].text.split()


def test_a_booking_is_read_back_while_it_is_ready_and_not_made(database):
    manager, details = DialogueManager(database), ROOM.replace("Hotel", "Booking")
    assert exchange(manager, "Hotel-Inform(Day=friday)", "confirm").acts == []
    assert exchange(manager, ROOM, "confirm").acts == acts(f"{ALDER} {details}")
    exchange(manager, "Hotel-Request(Ref)", "book")
    assert exchange(manager, "Hotel-Inform()", "confirm").acts == []


def test_confirming_tells_the_entrys_values_for_the_constraints_heard(database):
    heard = "Hotel-Inform(Area=East) Hotel-Inform(Stars=dontcare) Hotel-Inform(Day=friday) Hotel-Inform(Parking=free)"
    reply = exchange(DialogueManager(database), heard, "confirm inform_area")
    assert reply.acts == acts(f"{ALDER} Hotel-Inform(Area=east) Hotel-Inform(Parking=yes)")


def test_a_constraint_that_is_asked_for_twice_in_vain_is_no_longer_lacking(database):
    manager, states = DialogueManager(database), []
    for _ in range(3):
        (prompt,) = manager.hear(acts("Train-Inform()"))
        manager.say(prompt, "request_day request_people")
        states.append(["lacks_day" in prompt.text, "lacks_people" in prompt.text])
    assert states == [[True, True], [True, True], [False, True]]  # a booking cannot do without its details


def test_nothing_that_invites_the_same_reply_is_said_twice(database):
    manager = DialogueManager(database)
    assert exchange(manager, "Hotel-Inform()", "inform_choice offer_book request_area").unfilled == 0
    assert exchange(manager, "Hotel-Inform(Area=dontcare)", "inform_choice offer_book request_area").acts == []


def test_words_that_are_no_acts_are_counted(database):
    reply = exchange(DialogueManager(database), "Police-Inform()", "Inform_Phone, sure! inform_stars \x00 inform_")
    assert reply.acts == acts("Police-Inform(Name=Parkside) Police-Inform(Phone=999)")
    assert (reply.unparsed, reply.unfilled) == (3, 1)


SLOTS = sorted({slot for spec in MULTIWOZ.values() for slot in (*spec.facts, *spec.details, "Ref", "none", "x")})
ANY_ACT = st.tuples(
    st.sampled_from(["Inform", "Inform", "Request", "thank", "bye", "negate"]),
    st.sampled_from([*MULTIWOZ, "Booking", "general", "Bus"]),
    st.sampled_from(SLOTS),
    st.sampled_from(["east", "friday", "2", "9:30", "dontcare", "none", "?", "the same"]) | st.text(max_size=4),
)
ANY_REPLY = st.lists(st.sampled_from(WORDS.acts) | st.text(max_size=4), max_size=8).map(" ".join)


@given(st.lists(st.tuples(st.lists(ANY_ACT, max_size=6), ANY_REPLY), max_size=6))
def test_any_dialogue_stays_in_the_vocabulary_and_states_only_facts(database, turns):
    manager = DialogueManager(database)
    for user_acts, text in turns:
        for prompt in manager.hear(manager.read(user_acts)):
            assert set(prompt.text.split()) <= set(WORDS.states)
            said = manager.say(prompt, text).acts
            facts = {
                (act.slot, act.value) for act in said if act[:2] == ("Inform", prompt.domain) and act.slot in SLOTS
            }
            facts -= {("none", "none")}
            assert not facts or any(facts <= entry.facts.items() for entry in database.entries[prompt.domain])
