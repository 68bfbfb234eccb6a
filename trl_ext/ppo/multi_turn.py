"""The part of `PPOTrainer` that makes rollouts and evaluations out of episodes, when it has an environment."""

from dataclasses import replace
from typing import Any

import numpy as np
from datasets import Dataset
from torch import Tensor

from trl_ext.data.prompts import Prompt
from trl_ext.errors import UsageError
from trl_ext.generation.decoding import Decoding
from trl_ext.ppo.episodes import Episode, EpisodePlayer
from trl_ext.ppo.inputs import as_episode_rows
from trl_ext.ppo.updates import UpdateTrainer
from trl_ext.rewards.managers import RewardInputs
from trl_ext.rewards.texts import as_completion
from trl_ext.training.examined import EVALUATION_STREAM
from trl_ext.training.ranks import own_rows


class MultiTurnTrainer(UpdateTrainer):
    """Episodes reach TRL as those of a `rollout_func` would, with an `env_mask`."""

    _player: EpisodePlayer | None = None

    def _use_environment(self, player: EpisodePlayer) -> None:
        self._player, self.rollout_func = player, self._roll_out

    def _play(
        self,
        rows: list[dict[str, Any]],
        seeds: list[int],
        streams: list[tuple[int, int]],
        decoding: Decoding,
        **how: Any,
    ) -> list[Episode]:
        """`seeds` are the environments', and `streams` name each row's random numbers for sampling."""
        assert self._player
        with self._writing() as model:

            def write(contexts: list[list[int]], indices: list[int], turn: int) -> list[list[int]]:
                turn_seeds = [(*streams[index], turn) for index in indices]
                return self._complete(model, contexts, decoding, turn_seeds, **how).completion_ids

            return self._player.play(rows, seeds, write, self._in_step())

    def _play_rollout(self, decoding: Decoding, **how: Any) -> list[Episode]:
        rows = self._draft.rows
        own = own_rows(self.accelerator, len(rows))
        streams = [(self._num_rollouts, place) for place in range(own.start, own.stop)]
        groups = [[self.args.seed, rollout, place // self.num_generations] for rollout, place in streams]
        seeds = [int(np.random.SeedSequence(group).generate_state(1)[0]) for group in groups]
        return self._play(rows, seeds, streams, decoding, **how)

    def _roll_out(self, prompts: list[Prompt], trainer: object) -> dict[str, Any]:
        nlpo = self._models.nlpo
        episodes = self._draft.episodes = self._play_rollout(self._sampling(), restrict=nlpo and nlpo.reader)
        for episode in episodes:
            self._means.add("turns", len(episode.turns))
            for name, value in episode.metrics.items():
                if value is not None:
                    self._means.add(f"env/{name}", value)
        return {
            "prompt_ids": [episode.prompt_ids for episode in episodes],
            "completion_ids": [episode.completion_ids for episode in episodes],
            "env_mask": [episode.own_mask for episode in episodes],
            "logprobs": None,
        }

    def _read_completions(self) -> None:
        if not self._player:
            return super()._read_completions()
        self._draft.answers = list(self._draft.episodes)
        self._draft.cut_off = [episode.is_cut_off(self._stop_ids) for episode in self._draft.episodes]
        return None

    def _rollout_reward_inputs(self, completions: Any, **extra: Any) -> RewardInputs:
        if not self._player:
            return super()._rollout_reward_inputs(completions, **extra)
        return self._episode_inputs(self._draft.rows, self._draft.episodes, **extra)

    def _episode_inputs(self, rows: list[dict[str, Any]], episodes: list[Episode], **extra: Any) -> RewardInputs:
        """Rewards see what the policy wrote, and the rest under `turns`."""
        return RewardInputs.of(
            rows,
            [as_completion(episode.text, row["prompt"]) for episode, row in zip(episodes, rows, strict=True)],
            [episode.text for episode in episodes],
            completion_ids=[[token for turn in episode.turns for token in turn.ids] for episode in episodes],
            turns=[episode.records for episode in episodes],
            trainer_state=self.state,
            **extra,
        )

    def _greedy_totals(self) -> tuple[Tensor, list[bool]]:
        if not self._player:
            return super()._greedy_totals()
        episodes = self._play_rollout(replace(self._sampling(), temperature=0.0))
        totals = self._rewards.grade(self._episode_inputs(self._draft.rows, episodes)).totals()
        return totals, [episode.is_cut_off(self._stop_ids) for episode in episodes]

    def _checked(self, dataset: Any, name: str) -> Dataset:
        return super()._checked(as_episode_rows(dataset, name) if self._player else dataset, name)

    def _examine_rows(self, rows: list[dict[str, Any]], places: list[int], decoding: Decoding) -> list[dict[str, Any]]:
        """A row's place is its environment's seed, so that every run is examined on the same episodes."""
        if not self._player:
            return super()._examine_rows(rows, places, decoding)
        episodes: list[Episode] = []
        for start in range(0, len(rows), self.args.per_device_eval_batch_size):
            batch = slice(start, start + self.args.per_device_eval_batch_size)
            streams = [(EVALUATION_STREAM, place) for place in places[batch]]
            episodes += self._play(rows[batch], places[batch], streams, decoding)
        records = self._score_outputs(self._episode_inputs(rows, episodes))
        for record, episode in zip(records, episodes, strict=True):
            record["turns"] = episode.records
            record["scores"] |= {"length": sum(episode.own_mask), "turns": len(episode.turns)}
            record["scores"]["cut_off"] = float(episode.is_cut_off(decoding.stop_ids))
            if taken := episode.metrics.keys() & (record["scores"].keys() - {"turns"}):
                raise UsageError(f'Evaluation reports "{taken.pop()}" itself. Rename that metric of the environment.')
            record["scores"] |= episode.metrics
        return records
