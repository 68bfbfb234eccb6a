"""MultiWOZ's domains and slots, spelled as its dialogue acts spell them."""

import functools
from dataclasses import dataclass


@dataclass(frozen=True)
class Domain:
    constraints: tuple[str, ...]
    """What a user can say to narrow the search."""
    facts: dict[str, str]
    """What the system can tell about an entry, and the column of the database file that holds it."""
    details: tuple[str, ...] = ()
    """What a booking needs. Empty where there is nothing to book."""
    key: str | None = "Name"
    """The fact that says which entry is meant."""


_CONTACT = {"Addr": "address", "Phone": "phone", "Post": "postcode"}
_PLACE = {"Name": "name", "Area": "area", "Price": "pricerange", **_CONTACT}
_JOURNEY = {"Depart": "departure", "Dest": "destination", "Leave": "leaveAt", "Arrive": "arriveBy"}

DOMAINS = {
    "Attraction": Domain(("Area", "Type"), _PLACE | {"Type": "type", "Fee": "entrance fee"}),
    "Hotel": Domain(
        ("Area", "Price", "Type", "Stars", "Parking", "Internet"),
        _PLACE | {"Type": "type", "Stars": "stars", "Parking": "parking", "Internet": "internet"},
        ("Day", "People", "Stay"),
    ),
    "Restaurant": Domain(("Area", "Price", "Food"), _PLACE | {"Food": "food"}, ("Day", "People", "Time")),
    "Train": Domain(
        (*_JOURNEY, "Day"),
        {"Id": "trainID", **_JOURNEY, "Day": "day", "Time": "duration", "Ticket": "price"},
        ("People",),
        key="Id",
    ),
    "Hospital": Domain((), {"Department": "department", **_CONTACT}, key="Department"),
    "Police": Domain((), {"Name": "name", **_CONTACT}),
    "Taxi": Domain(tuple(_JOURNEY), {"Car": "car", "Phone": "phone"}, key=None),
}
BOOKING, GENERAL = "Booking", "general"


@functools.cache
def searchable(domain: str) -> tuple[str, ...]:
    """The constraints, and the key: a user may also ask for an entry by name."""
    spec = DOMAINS[domain]
    return (*spec.constraints, spec.key) if spec.key else spec.constraints
