"""The built-in samples. Their phrases are model-written, and a seeded generator combines them."""

import itertools
import random

from datasets import Dataset

# item: (symptom, faulty part, its state), ...
_FAULTS = {
    "sewing machine": [
        ("skips stitches", "needle bar", "bent"),
        ("jams on thick cloth", "feed dog", "worn"),
        ("hums but will not turn", "drive belt", "split"),
    ],
    "bicycle": [
        ("slips out of gear", "chain", "stretched"),
        ("squeals when it stops", "brake pad", "glazed"),
        ("wobbles at speed", "wheel bearing", "loose"),
    ],
    "coffee grinder": [
        ("stalls under load", "motor brush", "burnt"),
        ("grinds unevenly", "upper burr", "chipped"),
        ("will not switch on", "lid switch", "stuck"),
    ],
    "record player": [
        ("plays too slowly", "drive belt", "slack"),
        ("crackles on one side", "signal wire", "frayed"),
        ("skates across the record", "needle", "blunt"),
    ],
    "wall clock": [
        ("loses ten minutes a day", "main spring", "tired"),
        ("stops every night", "escape wheel", "dirty"),
        ("strikes the wrong hour", "count lever", "bent"),
    ],
    "lawn mower": [
        ("will not start", "spark plug", "fouled"),
        ("shakes badly", "blade", "cracked"),
        ("smokes when warm", "air filter", "clogged"),
    ],
    "toaster": [
        ("burns one side", "heating element", "warped"),
        ("will not stay down", "latch magnet", "weak"),
        ("trips the fuse", "power cord", "melted"),
    ],
    "accordion": [
        ("leaks air", "corner gasket", "torn"),
        ("sounds a note by itself", "key spring", "broken"),
        ("buzzes on the low notes", "bass reed", "rusty"),
    ],
    "desk lamp": [
        ("flickers", "bulb socket", "corroded"),
        ("droops to the table", "arm spring", "stretched"),
        ("gets very hot", "dimmer", "scorched"),
    ],
    "garden pump": [
        ("drips from the base", "shaft seal", "perished"),
        ("loses pressure", "foot valve", "blocked"),
        ("rattles loudly", "impeller", "cracked"),
    ],
}
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday")
_SMALL_TALK = (
    "Morning all, and sorry about the mess on bench {number}.",
    "Someone has walked off with my good screwdriver again.",
    "We are nearly out of tea, so please bring some on {day}.",
    "It rained all through lunch and hardly anybody came by.",
    "Remember that the van is booked for {day} afternoon.",
    "A reminder that the fire drill is on {day} at {number} o'clock.",
    "Thanks to whoever swept the floor last night.",
    "There are {number} parcels by the door that nobody has claimed.",
    "Our neighbour's cat slept in the rag box for most of my shift.",
    "Please put your hours on the sheet before {day}.",
    "I have moved the spare aprons to shelf {number}.",
    "Parking was awful today because of the market.",
    "We had {number} visitors from the college, who asked good questions.",
    "Do not forget to lock the back gate when you leave.",
    "Lunch was late, as the bakery had a long queue.",
    "I will be away next {day}, so somebody else must open up.",
)
_FAULT_NOTES = (
    "The customer says the {item} {symptom}.",
    "According to its owner, the {item} {symptom}.",
    "Today's job was a {item} that {symptom}.",
    "The ticket says that the {item} {symptom}.",
)
_CAUSE_NOTES = (
    "When I opened it up, the {part} was {state}.",
    "It turned out that the {part} was {state}.",
    "After some poking about I saw the {part} was {state}.",
)
_REPAIR_NOTES = (
    "In the end I {repair} it, and it will be ready on {day}.",
    "So I {repair} it, and it is ready on {day}.",
    "Anyway, I {repair} it, and it should be ready on {day}.",
)
_REPAIRS = ("replaced", "repaired", "rebuilt", "renewed")
_SUMMARY = "The {item} {symptom}. The {part} was {state}. I {repair} it, and it is ready on {day}."


def workshop_notes(count: int = 1200) -> Dataset:
    """A repair workshop's chatty job notes as "document", each with a "summary" of three sentences.

    Every note buries a fault, its cause and the repair among small talk. This is unlike news, where the first
    sentences make a good summary.
    """
    rng = random.Random(0)
    rows: dict[str, str] = {}
    while len(rows) < count:
        item = rng.choice(list(_FAULTS))
        symptom, part, state = rng.choice(_FAULTS[item])
        facts = {"item": item, "symptom": symptom, "part": part, "state": state}
        facts |= {"repair": rng.choice(_REPAIRS), "day": rng.choice(_DAYS)}
        notes = [rng.choice(forms).format(**facts) for forms in (_FAULT_NOTES, _CAUSE_NOTES, _REPAIR_NOTES)]
        chat = [line.format(day=rng.choice(_DAYS), number=rng.randint(2, 9)) for line in rng.sample(_SMALL_TALK, 5)]
        for line in chat[1:]:
            notes.insert(rng.randint(0, len(notes)), line)
        rows[" ".join([chat[0], *notes])] = _SUMMARY.format(**facts)
    return Dataset.from_dict({"document": list(rows), "summary": list(rows.values())})


def marked_summaries(count: int = 200) -> Dataset:
    """Summaries of the workshop's notes as "completion", with small talk put in and marked in "spans"."""
    rng, rows = random.Random(0), []
    for note in workshop_notes(count):
        sentences = [f"{part}." for part in note["summary"].removesuffix(".").split(". ")]
        aside = rng.choice(_SMALL_TALK).format(day=rng.choice(_DAYS), number=rng.randint(2, 9))
        sentences.insert(rng.randint(0, len(sentences)), aside)
        text = " ".join(sentences)
        span = {"start": text.index(aside), "end": text.index(aside) + len(aside), "label": "small talk"}
        rows.append({"prompt": note["document"], "completion": text, "spans": [span]})
    return Dataset.from_list(rows)


_LEAD_INS = ("", "Honestly, ", "I have to say that ", "For me, ", "Looking back, ", "To be fair, ", "In the end, ")
_SUBJECTS = (
    *("this film", "the plot", "the acting", "the ending", "the script", "the sequel", "the soundtrack", "the cast"),
    *("the first half", "the remake", "the dialogue", "the camera work", "this documentary", "the lead actor"),
    *("the pacing", "the whole evening", "the director's new picture", "the opening scene", "the book", "the show"),
)
_VERBS = ("was", "is", "felt", "seemed", "left me", "turned out to be", "made me", "has", "struck me as", "looked")


def review_openings() -> Dataset:
    """The first words of film reviews as "prompt". They take no side."""
    openings = [f"{lead}{subject} {verb}" for lead, subject, verb in itertools.product(_LEAD_INS, _SUBJECTS, _VERBS)]
    return Dataset.from_dict({"prompt": [text[0].upper() + text[1:] for text in openings]})
