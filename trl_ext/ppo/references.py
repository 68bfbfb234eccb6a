"""The supervised loss that `sft_coef` mixes into PPO: the cross-entropy of each prompt's reference text."""

from dataclasses import replace

import torch
from datasets import Dataset, IterableDataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trl_ext.data.columns import require_texts
from trl_ext.data.files import require_column
from trl_ext.errors import UsageError
from trl_ext.evaluation.examiner import Examiner
from trl_ext.generation.generator import Generator, target_ids
from trl_ext.generation.rollout import Rollout
from trl_ext.ppo.batches import take_rows, trim
from trl_ext.ppo.config import PPOConfig
from trl_ext.ppo.experience import Experience
from trl_ext.rewards.rouge import as_references


def check_references(
    rows: Dataset | IterableDataset | None, examiner: Examiner, has_environment: bool, option: str
) -> None:
    column = examiner.reference_column
    if has_environment or not isinstance(rows, Dataset):
        raise UsageError(
            f"{option} needs a train_dataset that is no stream, and no environment or tools. Set it to 0.",
            option=option,
        )
    if not column:
        raise UsageError(
            f"{option} learns from reference texts. Pass examiner=Examiner(reference_column), or set it to 0.",
            option=option,
        )
    require_column(rows, column, "train_dataset", f"{option} learns from it.")
    if option == "sft_coef":  # a supervised stage leaves out the rows that have none
        require_texts(rows, column, "train_dataset", as_references)


def with_references(
    experience: Experience, rollout: Rollout, generator: Generator, examiner: Examiner, args: PPOConfig
) -> Experience:
    """Of several references, the first. One that is too long is cut, unstopped."""
    rows, column = [episode.row for episode in rollout.episodes], str(examiner.reference_column)
    targets = [target_ids(generator, row, as_references(row[column])[0])[: args.max_completion_length] for row in rows]
    ids = pad_sequence([torch.tensor(each) for each in targets], batch_first=True, padding_value=-1)
    return replace(experience, reference_ids=ids.to(args.device))


def reference_batch(batch: dict[str, Tensor], multiple: int | None) -> dict[str, Tensor]:
    """The references in the place of the completions, and a group's only once."""
    ids = batch["reference_ids"]
    both = torch.cat([batch["prompt_ids"], ids], dim=1)
    is_new = ~(both[:, None] == both).all(2).tril(-1).any(1)
    prompts = {name: batch[name] for name in ("prompt_ids", "prompt_mask", "encoder_states") if name in batch}
    references = {"completion_ids": ids.clamp(min=0), "completion_mask": (ids >= 0).long()}
    return trim(take_rows(prompts | references, is_new), multiple)
