"""The dialogue task as an environment for `PPOTrainer`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from random import Random
from statistics import fmean
from typing import Any

from trl_ext.dialogue.acts import Act
from trl_ext.dialogue.database import Database
from trl_ext.dialogue.evaluator import Evaluator
from trl_ext.dialogue.goals import Goal, goal_from_json, vary
from trl_ext.dialogue.manager import DialogueManager
from trl_ext.dialogue.policy import Rules
from trl_ext.dialogue.tracker import Tracker
from trl_ext.dialogue.user import AgendaUser, User, UserTurn
from trl_ext.dialogue.values import UNKNOWN, fold_value
from trl_ext.generation.environment import Step

TURN_COST, SUCCESS_REWARD, FAILURE_COST = 1, 80, 40
# Success ignores precision, so without this a policy would do best to recite every fact.
WASTE_COST = 10.0
_SHARE_LOST = 0.5


class Mishearing:
    """A noisy channel between the user and the system, in place of speech recognition and language understanding.

    Each act is misheard at `rate`: half of those are lost, and half are taken for another. A value becomes another
    that its slot has in the database or in the bookings of `goals`, and a request asks for another fact. An act that
    could be taken for no other is lost.
    """

    def __init__(self, rate: float, database: Database, goals: Iterable[Goal]) -> None:
        values: dict[tuple[str, str], set[str]] = defaultdict(set)
        rows = [(domain, entry.facts) for domain, entries in database.entries.items() for entry in entries]
        for domain, row in rows + [(errand.domain, errand.booking) for goal in goals for errand in goal]:
            for slot, value in row.items():
                values[domain, slot].add(value)
        self._values = {key: sorted(each - {UNKNOWN}) for key, each in values.items()}
        self._rate, self._domains = rate, database.ontology.domains

    def __call__(self, acts: Sequence[Act], random: Random) -> list[Act]:
        heard = []
        for act in acts:
            if random.random() >= self._rate:
                heard.append(act)
            elif random.random() >= _SHARE_LOST and (others := self._others(act)):
                heard.append(random.choice(others))
        return heard

    def _others(self, act: Act) -> list[Act]:
        if act.intent == "Request" and act.domain in self._domains:
            return [act._replace(slot=slot) for slot in self._domains[act.domain].facts if slot != act.slot]
        values = self._values.get((act.domain, act.slot), ())
        return [act._replace(value=value) for value in values if fold_value(value) != fold_value(act.value)]


class DialogueEnvironment:
    """A row holds a `goal`, as `goal_to_json` writes it, and may ask to `vary` it, or for the rules as `fallback`.

    Success alone is rewarded, and only at the end; everything else costs. So no dialogue gains by going on.
    Rewards are paid in units of one success, which suits a value head.
    """

    def __init__(
        self,
        database: Database,
        user: User | None = None,
        tracker: Tracker | None = None,
        max_turns: int = 20,
        waste_cost: float = WASTE_COST,
        mishearing: Mishearing | None = None,
    ) -> None:
        self._database, self._max_turns, self._waste_cost = database, max_turns, waste_cost
        self._user, self._manager = user or AgendaUser(), DialogueManager(database, tracker)
        self._mishearing = mishearing

    def reset(self, seed: int, **row: Any) -> str:
        random, goal = Random(seed), goal_from_json(row["goal"])
        self._goal = vary(goal, self._database, random) if row.get("vary") else goal
        self._evaluator = Evaluator(self._goal, self._database)
        self._counts: Counter[str] = Counter()
        self._manager.reset(self._is_full)
        self._random, self._fallback = random, Rules(self._database.ontology) if row.get("fallback") else None
        return self._hear(self._user.start(self._goal, random.getrandbits(32)))

    def _is_full(self, domain: str, details: Mapping[str, str]) -> bool:
        return any(errand.domain == domain and errand.first_booking == details for errand in self._goal)

    def _hear(self, turn: UserTurn) -> str:
        self._said = said = self._manager.read(turn.acts)
        heard = self._mishearing(said, self._random) if self._mishearing else said
        self._unrecorded: dict[str, list[Act]] = {"user": said} | ({} if heard == said else {"heard": heard})
        self._system_acts: list[Act] = []
        self._prompts = self._manager.hear(heard)
        return self._prompts[0].text

    def step(self, text: str) -> Step:
        prompt = self._prompts.pop(0)
        if self._fallback and prompt.is_stuck:
            text = self._fallback(prompt.text)
            self._counts["fallbacks"] += 1
        reply = self._manager.say(prompt, text)
        details: dict[str, Any] = self._unrecorded | {"system": reply.acts}
        self._unrecorded = {"user": []}  # a turn about two domains takes two steps, and is recorded once
        self._system_acts += reply.acts
        unrequested = self._evaluator.count_unrequested()
        self._evaluator.observe(details["user"], reply.acts)
        # The count falls when a train is booked whose number was told before. That is no refund.
        waste = max(self._evaluator.count_unrequested() - unrequested, 0)
        waste += reply.unparsed + reply.unfilled or not reply.acts
        waste += any(act.intent == "bye" for act in reply.acts)  # the user has not said it, and others would hang up
        # Our user asks again, and answers what it is asked meanwhile. Others may not, so putting one off must cost.
        asked = {act.slot for act in self._said if act[:2] == ("Request", prompt.domain)} & prompt.answerable
        waste += len(asked - {act.slot for act in reply.acts if act.intent != "Request"})
        reward = -TURN_COST - self._waste_cost * waste
        self._counts.update(turns=1, unparsed_acts=reply.unparsed, unfilled_acts=reply.unfilled)

        has_time = self._counts["turns"] < self._max_turns
        if self._prompts and has_time:  # the user spoke of another domain too
            return Step(self._prompts[0].text, reward / SUCCESS_REWARD, details=details)
        turn = self._user.respond(self._system_acts)
        if has_time and not turn.done:
            return Step(self._hear(turn), reward / SUCCESS_REWARD, details=details)

        gave_up = turn.gave_up if turn.done else f"the user left after {self._max_turns} turns"
        verdict = self._evaluator.verdict()
        reward += -FAILURE_COST if verdict.failures else SUCCESS_REWARD
        counts = {name: float(self._counts[name]) for name in ("unparsed_acts", "unfilled_acts")}
        metrics = verdict.metrics | {"completion_rate": float(not gave_up)} | counts
        if self._fallback:
            metrics["fallback_rate"] = float(self._counts["fallbacks"] > 0)
        details |= {"gave_up": gave_up, "failures": verdict.failures}
        return Step("", reward / SUCCESS_REWARD, True, metrics, details)


def play(environment: DialogueEnvironment, write: Callable[[str], str], seed: int, **row: Any) -> list[Step]:
    """One dialogue, in which `write` answers each state text."""
    steps = [environment.step(write(environment.reset(seed, **row)))]
    while not steps[-1].done:
        steps.append(environment.step(write(str(steps[-1].observation))))
    return steps


def measure(
    environment: DialogueEnvironment, write: Callable[[str], str], rows: Iterable[Mapping[str, Any]]
) -> dict[str, float]:
    """Mean metrics over one dialogue for each row. A row's seed is its place."""
    scores = []
    for seed, row in enumerate(rows):
        steps = play(environment, write, seed, **row)
        scores.append({**steps[-1].metrics, "turns": len(steps), "reward": sum(step.reward for step in steps)})
    columns = {name: [value for row in scores if (value := row[name]) is not None] for name in scores[0]}
    return {name: fmean(values) for name, values in columns.items() if values}
