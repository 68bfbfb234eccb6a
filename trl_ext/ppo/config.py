"""PPO's options."""

from dataclasses import dataclass
from typing import Any, ClassVar

from trl import GRPOConfig

from trl_ext.errors import UsageError
from trl_ext.functional.estimators import Estimator, get_estimator
from trl_ext.functional.kl import KL_KINDS
from trl_ext.generation.decoding import Decoding
from trl_ext.generation.tools import ToolLimits
from trl_ext.options.fields import option
from trl_ext.options.rules import Reasons, Rules, refuse_unsupported
from trl_ext.options.text import TextOptions
from trl_ext.ppo.defaults import UNDISCOUNTED
from trl_ext.ppo.idle_options import ERRORS, WARNINGS, warn_of_idle_options
from trl_ext.ppo.option_checks import UNSUPPORTED, check_combinations, check_values
from trl_ext.rewards.managers import MANAGERS
from trl_ext.rewards.steps import UNITS, Steps

_DEFAULT_GROUP_SIZE = 8


class _AnyGroupSize(int):
    """Passes TRL's `num_generations < 2` check, which sits among others that we do want."""

    def __lt__(self, other: int) -> bool:
        return False


@dataclass
class PPOConfig(TextOptions, GRPOConfig):
    """The options of `PPOTrainer`: those of `trl.GRPOConfig`, and these. The trainer chooses some that are not set."""

    # GRPOConfig's defaults, which `TextOptions` would hide behind Trainer's.
    learning_rate: float = option(1e-6, "The policy's initial learning rate.", low=0)
    remove_unused_columns: bool = option(False, "Must stay false: rewards read the data's other columns.")

    adv_estimator: str = option(
        "gae",
        "gae (with a critic), grpo, rloo, reinforce_plus_plus, reinforce_plus_plus_baseline, remax, sentence_rloo, "
        "token_mean, or one that you registered.",
    )
    gamma: float = option(1.0, "The discount per token.", low=0, high=1)
    sentence_gamma: float = option(
        1.0,
        "A further discount after each scored sentence or turn. At 0, only a sentence's own score counts.",
        low=0,
        high=1,
    )
    lam: float = option(0.95, "GAE's lambda.", low=0, high=1)
    critic_lam: float | None = option(
        None,
        "The lambda of the critic's targets. By default, lam. At 1 they are the returns themselves.",
        low=0,
        high=1,
    )
    sft_steps: int | None = option(
        0,
        "Steps of supervised training on the references before PPO; 0 is none. Unset, two passes, where needed.",
        low=0,
    )
    sft_learning_rate: float | None = option(None, "That stage's learning rate. By default, it suits the model.", low=0)
    sft_coef: float = option(0.0, "The weight of a supervised loss on each prompt's reference text.", low=0)
    dynamic_sampling_rounds: int = option(
        0, "Sample up to this many further rollouts, to replace the groups whose rewards are all equal.", low=0
    )
    num_generations: int | None = option(
        None, "Completions for each prompt. By default 8 for estimators that compare a group, and else 1.", low=1
    )
    per_device_sampling_batch_size: int | None = option(
        None,
        "The most completions sampled at once. By default, as many as hold 262,144 tokens, up to 512.",
        low=1,
    )
    sentence_credit: bool = option(True, "Pay each sentence on its last token. If false, pay their total at the end.")
    word_credit: float = option(
        0.0, "Lean the advantages toward the words that earned the score, by this share of their size.", low=0
    )
    step_unit: str = option("sentence", "What instructors, generate and step count as one sentence.", choices=UNITS)
    step_separator: str | None = option(None, "In place of step_unit: the text that ends each step of a completion.")
    max_policy_drift: float | None = option(
        None,
        "Skip a rollout's remaining updates once a step's approx_kl to the sampling policy is above this.",
        above=0,
    )
    keep_sampling_mask: bool = option(
        False, "With top_k, take probabilities among the tokens that could be drawn, and not the whole vocabulary."
    )
    vllm_importance_sampling_mode: str = option(
        "token_truncate",
        "Whether the correction for vLLM weighs each token or each sequence, and caps or drops a weight out of range.",
        choices=("token_truncate", "token_mask", "sequence_truncate", "sequence_mask"),
    )
    disable_dropout: bool = option(True, "Turn dropout off, so that the first probability ratio is 1.")

    use_kl_in_reward: bool = option(False, "Subtract KL to the reference from each token's reward.")
    kl_penalty: str = option("k1", "The estimator of KL in the reward.", choices=KL_KINDS)
    kl_coef: float = option(0.001, "The weight of KL in the reward; with adaptive control, its start.", low=0)
    kl_ctrl: str = option("fixed", "Keep kl_coef fixed, or adapt it toward target_kl.", choices=("fixed", "adaptive"))
    target_kl: float = option(0.1, "The KL per token that adaptive control aims for.", above=0)
    kl_horizon: int = option(10000, "Over this many completions, adaptive control moves kl_coef by up to 20%%.", low=1)
    use_kl_loss: bool = option(False, "Add KL to the reference to the loss. TRL's `beta` maps onto this.")
    kl_loss_type: str = option("k3", "The estimator of KL in the loss.", choices=KL_KINDS)
    kl_loss_coef: float = option(0.001, "The weight of KL in the loss.", low=0)

    critic_model_name_or_path: str | None = option(
        None, "A language model, a reward model or a saved run, as a separate critic. By default, a value head."
    )
    critic_learning_rate: float | None = option(
        None, "By default learning_rate, but at least 1e-4 for a value head and 1e-5 for a model.", low=0
    )
    critic_uses_group: bool = option(
        False, "Add to each value the critic's mean error on the prompt's other completions. It lowers the variance."
    )
    critic_warmup: int = option(0, "Optimizer steps at the start in which only the critic learns.", low=0)
    vf_coef: float = option(0.1, "The weight of the value loss.", low=0)
    cliprange_value: float | None = option(0.5, "How far a value may move from the rollout's before clipping.", above=0)
    freeze_encoder: bool = option(
        False, "Freeze an encoder and the embeddings that it shares, and run it once for each prompt."
    )

    missing_eos_penalty: float | None = option(None, "Subtracted when a completion is cut off at the limit.", low=0)
    standardize_rewards: bool = option(False, "Shift and scale each total by the run's mean and standard deviation.")
    reward_clip: float | None = option(None, "Limit each total to plus or minus this, after standardizing.", above=0)
    reward_manager: str = option(
        "naive",
        "How scorers are called: row by row (naive), in worker processes (prime), row by row with a penalty near the "
        "length limit (dapo), or once a batch (batch).",
        choices=MANAGERS,
    )
    reward_workers: int | None = option(None, "Worker processes of prime. By default, this rank's CPUs.", low=1)
    reward_timeout: float = option(60.0, "Seconds that prime allows for one row.", above=0)
    reward_on_error: float | None = option(
        None, "The score of a row whose scorer raises, hangs or dies. By default the run stops."
    )
    overlong_buffer_length: int | None = option(
        None, "dapo's penalty grows over this many last tokens. By default, a fifth of the limit.", low=1
    )
    overlong_penalty_factor: float = option(1.0, "dapo's penalty at the length limit.", low=0)

    max_turns: int = option(
        20, "With an environment, the most turns of an episode. max_completion_length limits each turn.", low=1
    )
    keep_history: bool = option(
        True, "With an environment, whether the policy reads the whole episode so far, or the latest observation alone."
    )
    max_tool_calling_iterations: int | None = option(
        None,
        "The most turns whose tool calls are run. In place of max_turns, one more turn then ends the episode.",
        low=0,
    )
    tool_timeout: float = option(60.0, "Seconds that a tool may take.", above=0, high=1e6)
    max_tool_reply_length: int = option(4096, "The most tokens of a tool's reply. A notice replaces the rest.", low=1)

    nlpo_top_p: float | None = option(
        None, "NLPO: allow only the top-p tokens of a delayed copy of the policy. 0.9 is usual.", above=0, high=1
    )
    nlpo_min_tokens: int = option(100, "The fewest tokens that NLPO allows.", low=1)
    nlpo_refresh_rollouts: int = option(25, "Rollouts between refreshes of NLPO's copy.", low=1)

    num_generations_eval: int | None = option(
        None,
        "Completions for each prompt in evaluation. With 2 or more it gives pass@k too, and eval_temperature is by "
        "default temperature.",
        low=1,
    )
    num_logged_samples: int = option(
        4, "Completions whose sentence scores go to W&B and sentence_scores.jsonl at a log.", low=0
    )

    UNSUPPORTED: ClassVar[Reasons] = UNSUPPORTED
    IDLE_ERRORS: ClassVar[Rules] = ERRORS
    IDLE_WARNINGS: ClassVar[Rules] = WARNINGS
    OF_EPISODES: ClassVar = ("max_turns", "keep_history")
    OF_TOOLS: ClassVar = ("max_tool_calling_iterations", "tool_timeout", "max_tool_reply_length")

    def __post_init__(self) -> None:
        refuse_unsupported(self)
        self.top_k: int = self.top_k or 0
        check_values(self)
        self._map_beta()
        if self.num_generations is None:
            self.num_generations = _DEFAULT_GROUP_SIZE if self.estimator.needs_group else 1
        self.num_generations = _AnyGroupSize(self.num_generations)
        # TRL derives either batch field from the other and then refuses both, as `dataclasses.replace` passes them.
        steps = self.steps_per_generation if self.generation_batch_size else None
        if steps:
            self.steps_per_generation: int | None = None
        samples = self.num_generations_eval
        if (samples or 1) > 1 and "eval_temperature" not in self._passed and self.eval_num_beams == 1:
            self.eval_temperature = self.temperature
        self.num_generations_eval = 1  # or TRL would ask that evaluation batches hold whole groups
        super().__post_init__()
        self.__dict__.update(num_generations=int(self.num_generations), num_generations_eval=samples)  # not as if set
        if steps and steps != self.steps_per_generation:
            raise UsageError(
                f"generation_batch_size={self.generation_batch_size} makes steps_per_generation "
                f"{self.steps_per_generation}, not {steps}. Set one of them, and the other to None.",
                option="generation_batch_size",
            )
        check_combinations(self)
        self.warned_of: set[str] = set()
        warn_of_idle_options(self)

    @property
    def estimator(self) -> Estimator:
        return get_estimator(self.adv_estimator)

    @property
    def step_splitter(self) -> Steps:
        return Steps(self.step_unit, self.step_separator)

    @property
    def group_size(self) -> int:
        return self.num_generations or 1

    @property
    def sampling(self) -> Decoding:
        settings = {
            name: getattr(self, name) for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
        }
        return Decoding(max_new_tokens=self.max_completion_length, constraints=self.generation_kwargs or {}, **settings)

    @property
    def turn_limit(self) -> int:
        return self.max_turns if self.max_tool_calling_iterations is None else self.max_tool_calling_iterations + 1

    @property
    def tool_limits(self) -> ToolLimits:
        return ToolLimits(self.tool_timeout, self.max_tool_reply_length, self.max_tool_calling_iterations)

    @property
    def lam_of_returns(self) -> float:
        return self.lam if self.critic_lam is None else self.critic_lam

    @property
    def discounts_sentences(self) -> bool:
        return self.sentence_gamma < 1 and self.adv_estimator not in UNDISCOUNTED

    @property
    def uses_reference(self) -> bool:
        return self.use_kl_in_reward or self.use_kl_loss

    @property
    def _micro_steps_per_rollout(self) -> int:
        return int((self.steps_per_generation or 0) * self.num_iterations)

    def _map_beta(self) -> None:
        """TRL's own KL term is an unclamped k3, which overflows; ours takes its place."""
        if not self.beta:
            return
        if self.kl_loss_coef not in (self.beta, PPOConfig.kl_loss_coef):
            raise UsageError(f"beta={self.beta} is another name for kl_loss_coef. Set one of them.", option="beta")
        self.use_kl_loss, self.kl_loss_coef = True, self.beta
        self.beta: float = 0.0

    def stored_options(self) -> dict[str, Any]:
        """Without `steps_per_generation`, which follows from the rollout's size and the number of ranks."""
        return super().stored_options() | {"steps_per_generation": None}
