"""The options of `SlateQTrainer`."""

from dataclasses import dataclass
from typing import ClassVar

from trl_ext.options.fields import option
from trl_ext.options.rules import Reasons, Rule, Rules, refuse_idle, refuse_unsupported, warn_of_idle
from trl_ext.options.run import RunOptions
from trl_ext.slateq.slates import METHODS

# Options that act in one kind of run alone. The trainer refuses them in the others.
ONLINE_OPTIONS = (
    *("env_steps_per_update", "learning_starts", "replay_size"),
    *("exploration", "epsilon_start", "epsilon_end", "exploration_fraction", "exploration_temperature"),
)
EVAL_ENV_OPTIONS = ("num_envs", "eval_episodes")
LOG_OPTIONS = ("num_train_epochs", "serve", "support_threshold", "min_id_count", "id_penalty", "data_seed")
TEXT_OPTIONS = (
    *("freeze_backbone", "backbone_learning_rate", "pooling", "max_text_length", "text_cache_size"),
    *("bf16", "fp16"),
)
NETWORK_OPTIONS = (
    *("hidden_size", "head_layers", "null_value", "choice_model", "position_bias", "use_ids", "min_id_count"),
    *("reward_scale", "support_threshold", "freeze_backbone", "pooling", "max_text_length", "text_cache_size"),
)

UNSUPPORTED = {
    "slates are drawn from memory, not through a data loader": (
        *("dataloader_num_workers", "dataloader_persistent_workers", "dataloader_prefetch_factor"),
        *("dataloader_multiprocessing_context", "dataloader_in_order", "dataloader_drop_last"),
        *("train_sampling_strategy", "length_column_name", "ignore_data_skip", "auto_find_batch_size"),
    ),
    "a ranker predicts no tokens or labels": (
        *("label_smoothing_factor", "label_names", "neftune_noise_alpha", "use_liger_kernel", "liger_kernel_config"),
        *("prediction_loss_only", "include_for_metrics", "batch_eval_metrics", "eval_accumulation_steps"),
        *("eval_do_concat_batches", "eval_use_gather_object", "include_num_input_tokens_seen", "use_cache"),
    ),
    "q-values need float32": ("bf16_full_eval", "fp16_full_eval"),
    "the ranker looks up texts and ids in Python": ("torch_compile", "torch_compile_backend", "torch_compile_mode"),
    "the target network needs whole weights on each rank": ("fsdp", "parallelism_config"),
}
_OF_EPSILON = ("epsilon_start", "epsilon_end", "exploration_fraction")
_DECAY = "epsilon_end other than epsilon_start"


@dataclass
class SlateQConfig(RunOptions):
    """`TrainingArguments` for `SlateQTrainer`. Batch sizes count slates."""

    # Other defaults than Trainer's
    learning_rate: float = option(3e-3, "Peak learning rate of the heads.", low=0)
    weight_decay: float = option(0.1, "Weight decay. It spares each item's own term.", low=0)
    per_device_train_batch_size: int = option(256, "Slates in a batch, on each rank.", low=1)
    per_device_eval_batch_size: int = option(256, "Logged slates scored at once.", low=1)
    max_grad_norm: float = option(10.0, "Clip the gradient to this norm; 0 turns clipping off.", low=0)
    logging_steps: float = option(100, "Steps between logs, or a fraction of the run.", above=0)
    bf16: bool | None = option(False, "Run the text model in bf16. The heads stay in float32.", nargs="?", const=True)

    keep_model: str = option("last", "`best` goes by the mean return, or on logs by nDCG.", choices=("best", "last"))

    # Targets
    target: str = option(
        "q_learning", "The next slate: the best, the one shown, or none.", choices=("q_learning", "sarsa", "myopic")
    )
    gamma: float = option(0.99, "Discount for each step. 1 suits sessions that always end.", low=0, high=1)
    n_step: int = option(1, "Real rewards in a target. More help where a user's state is hidden.", low=1)
    double_q: bool = option(True, "Choose the next slate with the trained network, and value it with the target one.")
    target_update_steps: int = option(1, "Steps between updates of the target network.", low=1)
    target_tau: float = option(0.2, "The share of the way that an update moves the target; 1 copies.", above=0, high=1)
    q_weight_decay: float = option(0.0, "Extra decay of the Q head. On logs, less for short sessions.", low=0)
    td_loss: str = option("mse", "Huber resists outliers, and so undercounts rare endings.", choices=("mse", "huber"))
    huber_delta: float = option(1.0, "Where Huber's loss turns linear, in units of `reward_scale`.", above=0)
    null_value: str = option("learned", "The long-term value of no click.", choices=("learned", "zero"))
    reward_scale: float | None = option(None, "A typical reward. By default, the mean size of those not 0.", above=0)

    # Slates and choice
    slate_size: int | None = option(None, "By default the environment's, or that of each logged slate.", low=1)
    slate_optimizer: str = option("exact", "How a slate is chosen, in training and in serving.", choices=METHODS)
    choice_model: str = option(
        "logit", "An item's weight is exp(score), or its score itself.", choices=("logit", "proportional")
    )
    choice_loss_coef: float = option(1.0, "Weight of the click likelihood beside the TD loss.", above=0)
    position_bias: bool = option(True, "Learn how much each position is seen. Off with a `choice_fn`.")

    # Network
    hidden_size: int = option(64, "Width of each head, and of its id embeddings.", low=1)
    head_layers: int = option(1, "Hidden layers over each pair of user and item.", low=1)
    use_ids: str = option("auto", "`auto` embeds ids only without features or texts.", choices=("auto", "always"))
    freeze_backbone: bool = option(True, "Keep the text model as it is, apart from a LoRA adapter.")
    backbone_learning_rate: float | None = option(None, "By default 2e-5, or 2e-4 for a LoRA adapter.", low=0)
    pooling: str = option("mean", "Which tokens make a text's embedding.", choices=("mean", "first", "last"))
    max_text_length: int = option(128, "Tokens kept of a query's end, an item's start, or a pair.", low=1)
    text_cache_size: int = option(1_000_000, "Embeddings kept of a frozen model. A full cache starts again.", low=1)

    # Replay
    replay: str = option("uniform", "`prioritized` draws by TD error.", choices=("uniform", "prioritized"))
    priority_alpha: float = option(0.6, "A row is drawn in proportion to |TD error| to this power.", low=0)
    priority_beta: float = option(0.4, "Strength of the correction for that, rising to 1 by the end.", low=0, high=1)

    # Online
    num_envs: int = option(64, "Users played at once on each rank, when `env` is a function.", low=1)
    env_steps_per_update: int = option(1, "Slates shown to each user before each optimizer step.", low=1)
    learning_starts: int = option(5_000, "Random slates shown on each rank before the first step.", low=1)
    replay_size: int = option(100_000, "Slates kept on each rank.", low=1)
    exploration: str = option(
        "epsilon_greedy", "Random slates, or slates drawn by q-value.", choices=("epsilon_greedy", "softmax")
    )
    epsilon_start: float = option(1.0, "Share of random slates at first.", low=0, high=1)
    epsilon_end: float = option(0.1, "Share of random slates after `exploration_fraction` of the run.", low=0, high=1)
    exploration_fraction: float = option(0.3, "The part of the run over which that share falls.", above=0, high=1)
    exploration_temperature: float = option(1.0, "Temperature of `softmax`, in units of `reward_scale`.", above=0)
    eval_episodes: int = option(1_000, "Sessions of fresh users in each evaluation.", low=1)

    # Logs
    serve: str = option(
        "auto",
        "`auto`: held-out logs decide what `rank` uses. `choice`: the same, without Q. `value`: always both heads.",
        choices=("auto", "choice", "value"),
    )
    support_threshold: float = option(
        0.1, "Rank last a candidate that is shown less than this times as often as the favourite.", low=0, high=1
    )
    min_id_count: int = option(2, "Ids shown fewer times share the embedding that unseen ids get.", low=1)
    id_penalty: float = option(3.0, "Pull of each id's weights to zero. More rows of an id outweigh it.", low=0)

    UNSUPPORTED: ClassVar[Reasons] = UNSUPPORTED
    IDLE_ERRORS: ClassVar[Rules] = [
        Rule('td_loss="huber"', lambda c: c.td_loss == "huber", ("huber_delta",)),
        Rule('replay="prioritized"', lambda c: c.replay == "prioritized", ("priority_",)),
        Rule('exploration="softmax"', lambda c: c.exploration == "softmax", ("exploration_temperature",)),
        Rule('exploration="epsilon_greedy"', lambda c: c.exploration == "epsilon_greedy", _OF_EPSILON),
        Rule('target="q_learning" or "sarsa"', lambda c: c.target != "myopic", ("gamma", "n_step", "target_")),
        Rule('target="q_learning"', lambda c: c.target == "q_learning", ("double_q",)),
    ]
    IDLE_WARNINGS: ClassVar[Rules] = [
        Rule("gamma above 0", lambda c: c.gamma, ("n_step", "target_", "double_q"), hides=False),
        Rule("priority_alpha above 0", lambda c: c.priority_alpha, ("priority_beta",), hides=False),
        Rule(_DECAY, lambda c: c.epsilon_end != c.epsilon_start, ("exploration_fraction",), hides=False),
    ]

    def __post_init__(self) -> None:
        refuse_unsupported(self)
        if self.bf16 is None:
            self.bf16 = False
        if self.activation_checkpointing is None and self.gradient_checkpointing is None:
            self.activation_checkpointing = False
        super().__post_init__()
        refuse_idle(self)
        warn_of_idle(self)

    @property
    def discount(self) -> float:
        return 0.0 if self.target == "myopic" else self.gamma
