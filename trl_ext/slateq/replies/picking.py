"""Sampling several replies for each turn, and sending one."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trl_ext.generation.collector import Collector
from trl_ext.generation.decoding import Decoding
from trl_ext.generation.generator import Generator
from trl_ext.generation.rollout import Rollout
from trl_ext.generation.sampling import Samples
from trl_ext.slateq.model.observations import Observation, to_observation
from trl_ext.slateq.model.ranker import Ranker

Rule = Callable[[Observation], np.ndarray]
"""From each row's candidates to the index of the one to send."""


def rules_of(ranker: Ranker) -> dict[str, Rule]:
    """The candidates are independent draws, so the first is a random one."""
    return {
        "random": lambda offered: np.zeros(len(offered["query"]), int),
        "most_likely": lambda offered: ranker.compare_texts(offered).argmax(1).numpy(force=True),
        "pick": lambda offered: ranker.score(offered).q_values.argmax(1).numpy(force=True),
    }


def as_observation(offers: Sequence[tuple[str, list[str]]]) -> Observation:
    queries, replies = zip(*offers, strict=True)
    return to_observation({"query": queries, "item_texts": replies})


class PickingCollector(Collector):
    """`settings` are those of `Collector`. Candidate k of the row at place p is drawn as a row at p * count + k is."""

    def __init__(self, generator: Generator, count: int, rule: Rule, **settings: Any) -> None:
        super().__init__(generator, **settings)
        self._count, self._rule = count, rule
        self.offers: dict[tuple[int, int], tuple[str, list[str]]] = {}
        """By a row's place and the turn: what the policy read in the latest batch, and its candidates."""

    def collect(self, *args: Any, **options: Any) -> Rollout:
        self.offers.clear()
        return super().collect(*args, **options)

    def _complete(
        self, contexts: list[list[int]], decoding: Decoding, streams: Sequence[Sequence[int]], **options: Any
    ) -> Samples:
        generator, count = self.generator, self._count
        of_each = [(number, place * count + k, turn) for number, place, turn in streams for k in range(count)]
        ids = generator.complete([each for each in contexts for _ in range(count)], decoding, of_each).completion_ids
        groups = [ids[start : start + count] for start in range(0, len(ids), count)]
        offers = []
        for context, group in zip(contexts, groups, strict=True):
            replies = [generator.format.read(context, own).answer for own in group]
            offers.append((str(generator.tokenizer.decode(context)), replies))
        self.offers.update(zip(((place, turn) for _, place, turn in streams), offers, strict=True))
        return Samples([group[index] for group, index in zip(groups, self._rule(as_observation(offers)), strict=True)])
