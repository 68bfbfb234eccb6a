"""A policy's candidates for rows of data, with what they earned."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from accelerate.utils import gather_object
from datasets import Dataset
from tqdm.auto import tqdm
from transformers import TrainerState

from trl_ext.evaluation.examiner import Examiner
from trl_ext.generation.collector import Collector
from trl_ext.generation.episodes import Row
from trl_ext.generation.generator import Generator
from trl_ext.generation.pool import Environments
from trl_ext.options.fields import overridden
from trl_ext.rewards.combined import RewardSet
from trl_ext.slateq.model.observations import Observation
from trl_ext.slateq.replies.config import RerankConfig
from trl_ext.slateq.replies.picking import PickingCollector, Rule, as_observation
from trl_ext.training.evaluator import Evaluator

Record = dict[str, Any]
"""An output with its scores, as in a run's `predictions`."""

_TRAINING_PLACES = 2**24  # a row's place seeds its samples and its environment, and evaluation's rows come first


@dataclass(frozen=True)
class Turns:
    """One row for each prompt, or for each turn of each episode."""

    observation: Observation
    rewards: np.ndarray  # (turns, candidates), and NaN where it is not known
    episode: np.ndarray
    """The row of the data. An episode's turns are neighbours, in order."""


class Candidates:
    """Each rank takes its share of the rows, and gets the results of all."""

    def __init__(
        self,
        generator: Generator,
        args: RerankConfig,
        rewards: RewardSet,
        examiner: Examiner,
        environments: Environments,
    ) -> None:
        self._generator, self._args, self._rewards, self._examiner = generator, args, rewards, examiner
        self._sampling = args.sampling
        self._episodes: dict[str, Any] = {"environments": environments}
        if environments.exist:
            self._episodes |= {"max_turns": args.max_turns, "keep_history": args.keep_history}
        self.evaluator = Evaluator(Collector(generator, **self._episodes), args, examiner, rewards)

    def plain(self, rows: Dataset) -> list[Record]:
        """What the policy writes alone."""

        def play(batch: list[Row], places: list[int]) -> list[Record]:
            return self.evaluator.records(self.evaluator.collect(batch, places), TrainerState())

        return self._over_rows(rows, play, "Decoding")

    def sampled(self, rows: Dataset, is_training: bool = False) -> tuple[Observation, list[list[Record]]]:
        """Each row's candidates, all of them scored."""
        count, first = self._args.num_generations, _TRAINING_PLACES * is_training
        evaluator = self._evaluator(Collector(self._generator), is_training)

        def play(batch: list[Row], places: list[int]) -> list[tuple[str, list[Record]]]:
            of_each = [(first + place) * count + k for place in places for k in range(count)]
            with overridden(self._args, per_device_eval_batch_size=len(of_each)):
                rollout = evaluator.collect([row for row in batch for _ in range(count)], of_each, self._sampling)
            records, decode = evaluator.records(rollout, TrainerState()), self._generator.tokenizer.decode
            starts = range(0, len(records), count)
            return [(decode(rollout.episodes[start].prompt_ids), records[start : start + count]) for start in starts]

        groups = self._over_rows(rows, play, "Sampling")
        offers = [(query, [record["prediction"] for record in records]) for query, records in groups]
        return as_observation(offers), [records for _, records in groups]

    def played(self, rows: Dataset, rule: Rule, is_training: bool = False) -> list[tuple[Record, list[Any]]]:
        """Each row's episode, in which `rule` chooses every reply, and the candidates of its turns."""
        collector = PickingCollector(self._generator, self._args.num_generations, rule, **self._episodes)
        evaluator, first = self._evaluator(collector, is_training), _TRAINING_PLACES * is_training

        def play(batch: list[Row], places: list[int]) -> list[tuple[Record, list[Any]]]:
            places = [first + place for place in places]
            records = evaluator.records(evaluator.collect(batch, places, self._sampling), TrainerState())
            return [
                (record, [collector.offers[place, turn] for turn in range(len(record["turns"]))])
                for place, record in zip(places, records, strict=True)
            ]

        return self._over_rows(rows, play, "Playing")

    def to_learn_from(self, rows: Dataset, first_candidate: Rule) -> Turns:
        if not self._episodes["environments"].exist:
            observation, groups = self.sampled(rows, is_training=True)
            return Turns(observation, rewards_of(groups), np.arange(len(rows)))
        episodes = self.played(rows, first_candidate, is_training=True)
        paid = [_by_turn(record) for record, _ in episodes]
        rewards = np.full((sum(map(len, paid)), self._args.num_generations), np.nan, np.float32)
        rewards[:, 0] = np.concatenate(paid)
        observation = as_observation([offer for _, offers in episodes for offer in offers])
        return Turns(observation, rewards, np.repeat(np.arange(len(rows)), list(map(len, paid))))

    def _evaluator(self, collector: Collector, is_training: bool) -> Evaluator:
        return Evaluator(collector, self._args, None if is_training else self._examiner, self._rewards)

    def _over_rows(self, rows: Dataset, play: Callable[[list[Row], list[int]], Sequence[Any]], what: str) -> list[Any]:
        args, lengths = self._args, [len(str(prompt)) for prompt in rows["prompt"]]
        own = sorted(range(args.process_index, len(rows), args.world_size), key=lambda place: -lengths[place])
        results, size = list[tuple[int, Any]](), args.per_device_eval_batch_size
        for start in tqdm(range(0, len(own), size), what, disable=args.disable_tqdm or args.process_index > 0):
            places = own[start : start + size]
            results += zip(places, play([rows[place] for place in places], places), strict=True)
        gathered = dict(gather_object(results))
        return [gathered[place] for place in range(len(rows))]


def rewards_of(groups: list[list[Record]]) -> np.ndarray:
    """NaN where no reward applies."""
    return np.array([[record["scores"]["reward"] for record in group] for group in groups], np.float32)


def _by_turn(record: Record) -> list[float]:
    """The rewards of the whole episode are paid with its last turn."""
    *earlier, _ = (turn["reward"] for turn in record["turns"])
    total = record["scores"]["reward"]
    return [*earlier, math.nan if total is None else total - sum(earlier)]
