"""Dynamic sampling (Yu et al. 2025, DAPO): a group whose rewards are all equal gives way to one that teaches."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from accelerate import Accelerator
from datasets import Dataset
from torch import Tensor

from trl_ext.generation.episodes import Row
from trl_ext.generation.rollout import Rollout
from trl_ext.generation.sampling import Samples
from trl_ext.models.ranks import on_any_rank, own_rows
from trl_ext.ppo.config import PPOConfig
from trl_ext.rewards.combined import Gradebook
from trl_ext.rewards.managers import Grading

Draw = tuple[Rollout, Gradebook]


def replace_flat_groups(
    first: Draw,
    draw: Callable[[list[Row], int], Draw],
    data: Dataset,
    number: int,
    args: PPOConfig,
    accelerator: Accelerator,
) -> tuple[Draw, Tensor]:
    """Gives the rollout `number` to learn from, and the mask of its rows that are new. `draw` also gets its attempt.

    The ranks draw equally often, and each swaps whole groups of its own. The seed and `number` decide the new rows.
    """
    size, count = args.group_size, len(first[0].episodes)
    draws, order, flat = [first], torch.arange(count).view(-1, size), _groups(first[1], size, differ=False)
    for attempt in range(1, args.dynamic_sampling_rounds + 1):
        if not on_any_rank(accelerator, bool(flat)):
            break
        random = np.random.default_rng([args.seed, number, attempt])
        chosen = random.choice(len(data), count * args.world_size // size, replace=False).repeat(size)
        draws.append(draw([data[int(row)] for row in chosen[own_rows(accelerator, count)]], attempt))
        for group in _groups(draws[-1][1], size, differ=True)[: len(flat)]:
            order[flat.pop()] = attempt * count + group * size + torch.arange(size)
    return _picked(draws, order.flatten().tolist()), order.flatten() >= count


def _groups(grades: Gradebook, size: int, differ: bool) -> list[int]:
    totals = grades.totals().view(-1, size)
    spreads = totals.nan_to_num(-torch.inf).amax(1) - totals.nan_to_num(torch.inf).amin(1)
    return [group for group, spread in enumerate(spreads.tolist()) if (spread > 1e-8) == differ]


def _picked(draws: list[Draw], rows: list[int]) -> Draw:
    """Of all the draws' rows in turn."""
    episodes = [episode for rollout, _ in draws for episode in rollout.episodes]
    samples = Samples.joined([rollout.samples for rollout, _ in draws]).take(rows)
    gradings = {}
    for name in draws[0][1].gradings:
        grades = [grade for _, book in draws for grade in book.gradings[name].grades]
        side_values = [values for _, book in draws for values in book.gradings[name].side_values]
        gradings[name] = Grading([grades[row] for row in rows], [side_values[row] for row in rows])
    rollout = replace(draws[0][0], episodes=[episodes[row] for row in rows], samples=samples)
    return rollout, replace(draws[0][1], gradings=gradings)
