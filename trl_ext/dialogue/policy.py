"""Serving a dialogue policy."""

import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import torch

from trl_ext.data.prompts import PromptEncoder
from trl_ext.dialogue.acts import Act, read_acts
from trl_ext.dialogue.database import Database
from trl_ext.dialogue.manager import DialogueManager
from trl_ext.dialogue.model import reply_length
from trl_ext.dialogue.ontology import DOMAINS, GENERAL
from trl_ext.dialogue.rules import follow_rules
from trl_ext.dialogue.tracker import Tracker
from trl_ext.errors import UsageError
from trl_ext.generation.decoding import Decoding
from trl_ext.generation.sampling import sample
from trl_ext.models.loading import load_policy, load_tokenizer


class DialoguePolicy:
    """Answers a user's MultiWOZ acts, one dialogue at a time. Build it with `from_pretrained` or `from_rules`.

    The domains and slots are those of Budzianowski et al. (2018), "MultiWOZ - A Large-Scale Multi-Domain Wizard-of-Oz
    Dataset for Task-Oriented Dialogue Modelling".

    Args:
        write: Maps the state text of one domain to act words, such as `inform_phone more`.
        database: The entries from which the acts' values are filled in.
        tracker: The state tracker. If None, a `RuleTracker`.
    """

    def __init__(self, write: Callable[[str], str], database: Database, tracker: Tracker | None = None) -> None:
        self._write, self._manager = write, DialogueManager(database, tracker)
        self.unparsed_acts = 0
        """How many words of the model were no acts, since it was loaded."""
        self._unanswered: set[tuple[str, str]] = set()

    @classmethod
    def from_pretrained(
        cls,
        output_dir: str | Path,
        data_dir: str | Path | None = None,
        *,
        tracker: Tracker | None = None,
        device: str = "cpu",
    ) -> Self:
        """Load a policy that `trl-ext dialogue` saved.

        Args:
            output_dir: The run's folder.
            data_dir: The MultiWOZ folder that holds the database. If None, the built-in sample town.
            tracker: The state tracker. If None, a `RuleTracker`.
            device: Where the model runs.

        Returns:
            A policy that decodes greedily. If the user repeats a request that the model missed, the rules answer it.
        """
        database, name = Database.load(data_dir), str(Path(output_dir).expanduser())
        tokenizer = load_tokenizer(name)
        if (length := reply_length(tokenizer)) is None:
            raise UsageError(f"{name} is not a dialogue policy. Pass a folder that `trl-ext dialogue` wrote.")
        model, encoder = load_policy(name).to(device).eval(), PromptEncoder(tokenizer)
        decoding = Decoding(
            max_new_tokens=length, stop_ids=[tokenizer.eos_token_id], pad_id=tokenizer.pad_token_id, temperature=0.0
        )

        @functools.lru_cache(maxsize=2**12)  # states recur, and decoding is greedy
        def write(state_text: str) -> str:
            written = sample(model, encoder.encode([state_text]), decoding, torch.zeros(1, length, device=device))
            return str(tokenizer.decode(written.completion_ids[0], skip_special_tokens=True))

        return cls(write, database, tracker)

    @classmethod
    def from_rules(cls, data_dir: str | Path | None = None, *, tracker: Tracker | None = None) -> Self:
        """Build the rule-based baseline.

        Args:
            data_dir: The MultiWOZ folder that holds the database. If None, the built-in sample town.
            tracker: The state tracker. If None, a `RuleTracker`.

        Returns:
            A policy that needs no model.
        """
        return cls(follow_rules, Database.load(data_dir), tracker)

    def reset(self) -> None:
        """Start a new dialogue."""
        self._manager.reset()
        self._unanswered = set()

    def respond(self, user_acts: Iterable[Sequence[Any]]) -> list[list[str]]:
        """Answer one turn of the user.

        Args:
            user_acts: Each `[intent, domain, slot, value]`, in any casing.

        Returns:
            The system's acts in the same form. There is always at least one.
        """
        heard = read_acts(user_acts, self._manager.domain)
        prompts = self._manager.hear(heard)
        # Training dialogues end at the user's goodbye, so PPO never teaches a reply to it.
        if any(act.intent == "bye" for act in heard) and not any(act.domain in DOMAINS for act in heard):
            return [list(Act("bye", GENERAL))]
        requests = {(act.domain, act.slot) for act in heard if act.intent == "Request"}
        # A greedy model that missed a request would miss it again each time, so the rules answer its repeat.
        stuck = {domain for domain, _ in requests & self._unanswered}
        replies = [
            self._manager.say(prompt, (follow_rules if prompt.domain in stuck else self._write)(prompt.text))
            for prompt in prompts
        ]
        self.unparsed_acts += sum(reply.unparsed for reply in replies)
        acts = [act for reply in replies for act in reply.acts]
        told = {act.slot for act in acts if act.intent != "Request"}
        self._unanswered = {request for request in requests if request[1] not in told}
        courtesies = dict.fromkeys(act for act in acts if act.domain == GENERAL)
        ordered = [*(act for act in acts if act.domain != GENERAL), *courtesies]
        return [list(act) for act in ordered or [Act("reqmore", GENERAL)]]
