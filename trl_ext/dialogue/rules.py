"""The rule policy. It reads the same state text as a model, and writes the same words."""

from trl_ext.dialogue import words


def follow_rules(state_text: str) -> str:
    """Say so if nothing matches; else answer what is asked, and book once the details are there."""
    state = state_text.split()
    if "matches_none" in state:
        return words.NO_OFFER
    reply = [each.replace("asks", "inform") for each in state if each.startswith("asks_") and each != "asks_ref"]
    if "booking_ready" in state or {"booked", "asks_ref"} <= set(state):
        reply.append(words.BOOK)
    elif "booking_begun" in state:
        reply += [f"request_{slot}" for slot in ("day", "people", "stay", "time") if f"lacks_{slot}" in state]
    if not reply and "offered" not in state and {"lacks_area", "told_name", "told_area"} & set(state):
        reply.append("inform_name")
    return " ".join(reply) or "more"
