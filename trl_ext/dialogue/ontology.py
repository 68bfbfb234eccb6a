"""The domains and slots that a dialogue can be about, and their other spellings. MultiWOZ's are built in."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass

from trl_ext.dialogue.values import NONE, fold, normalize

BOOKING, GENERAL = "Booking", "general"
REFERENCE, CHOICE = "Ref", "Choice"
TIMES = ("Leave", "Arrive")


@dataclass(frozen=True)
class Domain:
    constraints: tuple[str, ...]
    """What users commonly say to narrow the search. The policy is told which of them it lacks."""
    facts: dict[str, str]
    """What the system can tell about an entry, and the column of the database file that holds it."""
    details: tuple[str, ...] = ()
    """What a booking needs. Empty where there is nothing to book."""
    key: str | None = "Name"
    """The fact that says which entry is meant. None where any entry serves any wish, as taxis do."""
    filters: tuple[str, ...] = ()
    """Further facts that narrow the search if a user gives them."""
    is_train: bool = False
    """MultiWOZ books a train in its own domain, and tells its number only when asked."""

    @functools.cached_property
    def searchable(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.constraints, *([self.key] if self.key else []), *self.filters)))

    @functools.cached_property
    def wishes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.searchable + self.details))

    @functools.cached_property
    def times(self) -> tuple[str, ...]:
        """In a timetable, these are limits and not values to match."""
        return TIMES if self.facts.keys() >= set(TIMES) else ()

    def word(self, kind: str, slot: str) -> str:
        """The policy's word for a slot, such as `inform_phone`. Whatever names an entry is its `name`."""
        return _word(kind, "name" if slot == self.key and not self.is_train else slot)


@functools.cache
def _word(kind: str, slot: str) -> str:
    return "_".join([kind, *re.findall(r"[^\s,;.]+", slot.lower())])


_CONTACT = {"Addr": "address", "Phone": "phone", "Post": "postcode"}
_PLACE = {"Name": "name", "Area": "area", "Price": "pricerange", **_CONTACT}
_JOURNEY = {"Depart": "departure", "Dest": "destination", "Leave": "leaveAt", "Arrive": "arriveBy"}

MULTIWOZ = {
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
        is_train=True,
    ),
    "Hospital": Domain((), {"Department": "department", **_CONTACT}, key="Department"),
    "Police": Domain((), {"Name": "name", **_CONTACT}),
    "Taxi": Domain(tuple(_JOURNEY), {"Car": "car", "Phone": "phone"}, key=None),
}
_SHORT = {
    **{fold(column): fold(slot) for slot, column in (_PLACE | _JOURNEY).items()},
    **dict.fromkeys(("cartype", "taxitypes", "type"), "car"),
    **{"reference": "ref", "nights": "stay", "wifi": "internet"},
}


def short_form(name: str) -> str:
    """What `address` and `Addr` share."""
    return _SHORT.get(fold(name), fold(name))


class Ontology:
    """`domains` by name. Names that it does not know come back as they were given."""

    def __init__(self, domains: Mapping[str, Domain]) -> None:
        self.domains = dict(domains)
        self._domains = {fold(name): name for name in (*domains, BOOKING, GENERAL)}
        self._slots = {name: _spellings(spec) for name, spec in domains.items()}

    @functools.cached_property
    def own(self) -> dict[str, Domain]:
        """The domains that are not MultiWOZ's as it stands."""
        return {name: spec for name, spec in self.domains.items() if spec != MULTIWOZ.get(name)}

    def read_domain(self, name: str) -> str:
        return self._domains.get(fold(name), name)

    def read_slot(self, domain: str, name: str) -> str:
        """`Addr` for `address`, `addr` or `hotel-address`."""
        if normalize(name) == NONE:
            return NONE
        known, bare = self._slots.get(domain, {}), fold(name).removeprefix(fold(domain))
        for spelling in (fold(name), bare, bare.removeprefix("book")):
            if found := known.get(spelling) or known.get(short_form(spelling)):
                return found
        return name


def _spellings(spec: Domain) -> dict[str, str]:
    """Later ones win: a slot's own name counts for more than a column's, and that for more than a short form."""
    slots = (REFERENCE, CHOICE, *spec.wishes, *spec.facts)
    short = {short_form(slot): slot for slot in slots}
    return short | {fold(column): slot for slot, column in spec.facts.items()} | {fold(slot): slot for slot in slots}
