"""The options of training a reward model."""

from dataclasses import dataclass
from typing import ClassVar

from trl import RewardConfig

from trl_ext.options.fields import option
from trl_ext.options.rules import Reasons, refuse_unsupported
from trl_ext.options.run import RunOptions

ONLY_FOR_PAIRS = ("center_rewards_coefficient", "activation_offloading")


@dataclass
class RewardTrainingConfig(RunOptions, RewardConfig):
    """The reward model's training."""

    learning_rate: float = option(5e-5, "The peak learning rate.", low=0)
    num_train_epochs: float = option(2, "Passes over the rows.")
    warmup_steps: float = option(0.1, "Steps of warm-up, or a fraction of the run.", low=0)
    per_device_eval_batch_size: int = option(32, "Rows that are scored at once.", low=1)
    train_sampling_strategy: str = option("group_by_length", "How rows are drawn; see transformers' option.")
    disable_dropout: bool = option(False, "Turn dropout off.")
    max_length: int | None = option(
        None, "The most tokens read at a time, in training and as a reward. By default, the model's own limit.", low=8
    )
    center_rewards_coefficient: float | None = option(
        None, "For pairs: the weight of a loss that keeps the scores around 0.", low=0
    )

    UNSUPPORTED: ClassVar[Reasons] = {
        "texts are written with the tokenizer as it was saved": ("chat_template_path", "eos_token", "pad_token"),
        "rows are tokenized and measured by the recipe": ("dataset_num_proc", "length_column_name"),
        "the loss is computed from the head's scores": ("label_smoothing_factor", "label_names", "use_liger_kernel"),
        "evaluation needs the score of every row": (
            *("prediction_loss_only", "batch_eval_metrics", "eval_use_gather_object", "eval_do_concat_batches"),
            *("include_for_metrics", "dataloader_drop_last"),
        ),
    }

    def __post_init__(self) -> None:
        refuse_unsupported(self)
        super().__post_init__()
