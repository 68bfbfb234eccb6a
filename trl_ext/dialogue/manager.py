"""The system's side of a dialogue, around the policy. Imitation, PPO and serving all build their prompts here."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from trl_ext.dialogue import words
from trl_ext.dialogue.acts import Act, last_domain, read_acts
from trl_ext.dialogue.database import Database
from trl_ext.dialogue.ontology import DOMAINS, GENERAL
from trl_ext.dialogue.topic import IsFull, Topic
from trl_ext.dialogue.tracker import RuleTracker, Tracker


@dataclass(frozen=True)
class Prompt:
    domain: str | None
    """None until the user has named one."""
    text: str


@dataclass(frozen=True)
class Reply:
    acts: list[Act]
    unparsed: int
    """Words that are no acts."""
    unfilled: int
    """Acts that cannot be made here, such as a booking without a day."""


class DialogueManager:
    def __init__(self, database: Database, tracker: Tracker | None = None) -> None:
        self._database, self._tracker = database, tracker or RuleTracker()
        self.reset()

    def reset(self, is_full: IsFull = lambda domain, details: False) -> None:
        self._tracker.reset()
        self._is_full = is_full
        self._topics: dict[str, Topic] = {}
        self.domain: str | None = None

    def hear(self, user_acts: Iterable[Sequence[Any]]) -> list[Prompt]:
        """A prompt for each domain that the user's turn names; if it names none, for the one under way."""
        acts = read_acts(user_acts, self.domain)
        belief = self._tracker.update(acts)
        self.domain = last_domain(acts, self.domain)
        intents = {act.intent for act in acts}
        ending = [*(said for intent, said in words.USER_COURTESIES.items() if intent in intents), words.PROMPT_END]
        if self.domain is None:
            return [Prompt(None, " ".join(ending))]
        prompts = []
        for domain in dict.fromkeys([*(act.domain for act in acts if act.domain in DOMAINS), self.domain]):
            if domain not in self._topics:
                self._topics[domain] = Topic(domain, self._database, self._is_full)
            self._topics[domain].hear([act for act in acts if act.domain == domain], belief.get(domain, {}))
            prompts.append(Prompt(domain, " ".join([*self._topics[domain].describe(), *ending])))
        return prompts

    def say(self, prompt: Prompt, text: str) -> Reply:
        """Turn what the policy wrote for `prompt` into acts."""
        act_words, unparsed = words.parse(text)
        courtesies = [Act(words.COURTESIES[each], GENERAL) for each in act_words if each in words.COURTESIES]
        others = [each for each in act_words if each not in words.COURTESIES]
        acts, unfilled = self._topics[prompt.domain].say(others) if prompt.domain else ([], others)
        return Reply(acts + courtesies, unparsed, len(unfilled))
