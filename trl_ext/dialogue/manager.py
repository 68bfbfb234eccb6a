"""The system's side of a dialogue, around the policy. Imitation, PPO and serving all build their prompts here."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from trl_ext.dialogue import words
from trl_ext.dialogue.acts import Act, last_domain, read_acts
from trl_ext.dialogue.database import Database
from trl_ext.dialogue.ontology import GENERAL
from trl_ext.dialogue.topic import IsFull, Topic
from trl_ext.dialogue.tracker import RuleTracker, Tracker


@dataclass(frozen=True)
class Prompt:
    domain: str | None
    """None until the user has named one."""
    text: str
    is_stuck: bool = False
    """The user repeats a request that the last reply missed. A greedy model would miss it again each time."""
    answerable: frozenset[str] = frozenset()
    """The facts that the user has just asked for, if there is an entry to tell them of."""
    given: tuple[str, ...] = ()
    """The constraints that `confirm` would read back."""
    is_unclear: bool = False
    """A constraint could not be read. The reply asks for it again, and the policy has no say."""


@dataclass(frozen=True)
class Reply:
    acts: list[Act]
    unparsed: int
    """Words that are no acts."""
    unfilled: int
    """Acts that cannot be made here, such as a booking without a day, or the same act again."""


class DialogueManager:
    def __init__(self, database: Database, tracker: Tracker | None = None) -> None:
        self._database, self._tracker = database, tracker or RuleTracker()
        self.ontology, self._vocabulary = database.ontology, words.vocabulary_of(database.ontology)
        self.reset()

    def reset(self, is_full: IsFull = lambda domain, details: False) -> None:
        self._tracker.reset()
        self._is_full = is_full
        self._topics: dict[str, Topic] = {}
        self.domain: str | None = None

    def read(self, acts: Iterable[Sequence[Any]]) -> list[Act]:
        return read_acts(acts, self.ontology, self.domain)

    def hear(self, acts: Sequence[Act]) -> list[Prompt]:
        """A prompt for each domain that the user's turn names; if it names none, for the one under way."""
        belief = self._tracker.update(acts)
        self.domain = last_domain(acts, self.ontology, self.domain)
        intents = {act.intent for act in acts}
        ending = [*(said for intent, said in words.USER_COURTESIES.items() if intent in intents), words.PROMPT_END]
        if self.domain is None:
            return [Prompt(None, " ".join(ending))]
        prompts = []
        named = [act.domain for act in acts if act.domain in self.ontology.domains]
        for domain in dict.fromkeys([*named, self.domain]):
            if domain not in self._topics:
                self._topics[domain] = Topic(domain, self._database, self._is_full)
            topic = self._topics[domain]
            topic.hear([act for act in acts if act.domain == domain], belief.get(domain, {}))
            text = " ".join([*topic.describe(), *ending])
            prompts.append(Prompt(domain, text, topic.is_stuck, topic.answerable, topic.given, bool(topic.unclear)))
        return prompts

    def say(self, prompt: Prompt, text: str) -> Reply:
        """Turn what the policy wrote for `prompt` into acts."""
        if prompt.domain and prompt.is_unclear:
            return Reply(self._topics[prompt.domain].ask_again(), 0, 0)
        act_words, unparsed, repeats = self._vocabulary.parse(text)
        courtesies = [Act(words.COURTESIES[each], GENERAL) for each in act_words if each in words.COURTESIES]
        others = [each for each in act_words if each not in words.COURTESIES]
        acts, unfilled = self._topics[prompt.domain].say(others) if prompt.domain else ([], others)
        return Reply(acts + courtesies, unparsed, len(unfilled) + repeats)
