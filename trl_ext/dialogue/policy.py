"""Dialogue policies: the rules, and serving them or a trained model."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import torch

from trl_ext.data.prompts import PromptEncoder
from trl_ext.dialogue import words
from trl_ext.dialogue.acts import Act, count_unusable, name_unusable
from trl_ext.dialogue.corpus import Corpus, default_train_split
from trl_ext.dialogue.database import Database
from trl_ext.dialogue.files import find_json, find_unified
from trl_ext.dialogue.manager import DialogueManager
from trl_ext.dialogue.model import own_domains, reply_length
from trl_ext.dialogue.ontology import GENERAL, Ontology
from trl_ext.dialogue.tracker import Tracker
from trl_ext.errors import UsageError
from trl_ext.generation.decoding import Decoding
from trl_ext.generation.sampling import sample
from trl_ext.models.loading import load_policy, load_tokenizer

logger = logging.getLogger(__name__)


class Rules:
    """The rule policy. It reads the same state text as a model, and writes the same words.

    Say so if nothing matches; else answer what is asked, and book once the details are there.
    """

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


class DialoguePolicy:
    """Answers a user's dialogue acts, one dialogue at a time. Build it with `from_pretrained` or `from_rules`.

    Its acts have the form of MultiWOZ (Budzianowski et al. 2018).

    Args:
        write: Maps the state text of one domain to act words, such as `inform_phone more`.
        database: The entries from which the acts' values are filled in.
        tracker: The state tracker. If None, a `RuleTracker`.
        fallback: Whether the rule policy answers when the user repeats a request that `write` missed.
    """

    def __init__(
        self, write: Callable[[str], str], database: Database, tracker: Tracker | None = None, fallback: bool = True
    ) -> None:
        self._write, self._manager = write, DialogueManager(database, tracker)
        self._fallback = Rules(database.ontology) if fallback else None
        self.fallback_turns = 0
        """How often the rules answered for the model, since it was loaded."""
        self.unparsed_acts = 0
        """How many words of the model were no acts, since it was loaded."""
        self.unusable: Counter[str] = Counter()
        """The users' domains, slots and acts that were passed over, by name."""

    @classmethod
    def from_pretrained(
        cls,
        output_dir: str | Path,
        data_dir: str | Path | None = None,
        *,
        tracker: Tracker | None = None,
        device: str = "cpu",
        fallback: bool = True,
    ) -> Self:
        """Load a policy that `trl-ext dialogue` saved.

        Args:
            output_dir: The run's folder.
            data_dir: The database's folder. If None, the built-in town.
            tracker: The state tracker. If None, a `RuleTracker`.
            device: Where the model runs.
            fallback: With False, the model answers alone.

        Returns:
            A policy that decodes greedily.
        """
        name = str(Path(output_dir).expanduser())
        tokenizer = load_tokenizer(name)
        if (length := reply_length(tokenizer)) is None:
            raise UsageError(f"{name} is not a dialogue policy. Pass a folder that `trl-ext dialogue` wrote.")
        database = Database.load_for_policy(data_dir, own_domains(tokenizer) or {})
        model, encoder = load_policy(name).to(device).eval(), PromptEncoder(tokenizer)
        decoding = Decoding(
            max_new_tokens=length, stop_ids=[tokenizer.eos_token_id], pad_id=tokenizer.pad_token_id, temperature=0.0
        )

        @functools.lru_cache(maxsize=2**12)  # states recur, and decoding is greedy
        def write(state_text: str) -> str:
            written = sample(model, encoder.encode([state_text]), decoding, torch.zeros(1, length, device=device))
            return str(tokenizer.decode(written.completion_ids[0], skip_special_tokens=True))

        return cls(write, database, tracker, fallback)

    @classmethod
    def from_rules(cls, data_dir: str | Path | None = None, *, tracker: Tracker | None = None) -> Self:
        """Build the rule-based baseline.

        Args:
            data_dir: As in `from_pretrained`, with `train.json` or `val.json` if your own domains have bookings.
            tracker: The state tracker. If None, a `RuleTracker`.

        Returns:
            A policy that needs no model.
        """
        usages, split = {}, default_train_split(data_dir)
        if data_dir is not None and (find_json(folder := Path(data_dir).expanduser(), split) or find_unified(folder)):
            usages = Corpus.load(folder, split).usages()
        database = Database.load(data_dir, usages)
        return cls(Rules(database.ontology), database, tracker, fallback=False)

    def reset(self) -> None:
        """Start a new dialogue."""
        self._manager.reset()

    def respond(self, user_acts: Iterable[Sequence[Any]]) -> list[list[str]]:
        """Answer one turn of the user.

        Args:
            user_acts: Each `[intent, domain, slot, value]`, in any casing.

        Returns:
            The system's acts in the same form, at least one.
        """
        heard, domains = self._manager.read(user_acts), self._manager.ontology.domains
        self._report_unusable(heard)
        prompts = self._manager.hear(heard)
        # Training dialogues end at the user's goodbye, so PPO never teaches a reply to it.
        if any(act.intent == "bye" for act in heard) and not any(act.domain in domains for act in heard):
            return [list(Act("bye", GENERAL))]
        named = {act.domain for act in heard} - {GENERAL}
        if named and named.isdisjoint(domains):  # an answer about the domain under way would be beside the point
            return [list(Act("reqmore", GENERAL))]
        replies = []
        for prompt in prompts:
            write = self._fallback if self._fallback and prompt.is_stuck else self._write
            self.fallback_turns += write is self._fallback
            replies.append(self._manager.say(prompt, write(prompt.text)))
        self.unparsed_acts += sum(reply.unparsed for reply in replies)
        acts = [act for reply in replies for act in reply.acts]
        courtesies = dict.fromkeys(act for act in acts if act.domain == GENERAL)
        ordered = [*(act for act in acts if act.domain != GENERAL), *courtesies]
        return [list(act) for act in ordered or [Act("reqmore", GENERAL)]]

    def _report_unusable(self, acts: Sequence[Act]) -> None:
        """A long service warns of each name at its first time, its tenth, its hundredth and so on."""
        for name, count in count_unusable(acts, self._manager.ontology).items():
            before, self.unusable[name] = self.unusable[name], self.unusable[name] + count
            if not before or len(str(self.unusable[name])) > len(str(before)):
                logger.warning("The policy passes over %s", name_unusable(Counter({name: self.unusable[name]})))
