"""The rule policy. It reads the same state text as a model, and writes the same words."""

from trl_ext.dialogue import words
from trl_ext.dialogue.ontology import Ontology


class Rules:
    """Say so if nothing matches; else answer what is asked, and book once the details are there."""

    def __init__(self, ontology: Ontology) -> None:
        specs = ontology.domains.values()
        self._questions = {spec.word("lacks", s): spec.word("request", s) for spec in specs for s in spec.details}
        self._of_a_search = {
            spec.word(kind, slot)
            for spec in specs
            if spec.key and not spec.is_train
            for slot in spec.searchable
            for kind in ("lacks", "told")
        }

    def __call__(self, state_text: str) -> str:
        state = state_text.split()
        if "matches_none" in state:
            return words.NO_OFFER
        asked = [each.removeprefix("asks_") for each in state if each.startswith("asks_")]
        reply = [f"inform_{slot}" for slot in asked if slot != "ref"]
        if "booking_ready" in state or ("booked" in state and "ref" in asked):
            reply.append(words.BOOK)
        elif "booking_begun" in state:
            reply += [question for lack, question in self._questions.items() if lack in state]
        if not reply and "offered" not in state and self._of_a_search.intersection(state):
            reply.append("inform_name")
        return " ".join(reply) or "more"
