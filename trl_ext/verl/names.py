"""verl's keys beside ours, as of verl's commit 1dda039b. `docs/migration.md` explains the pairs."""

from typing import Any

MODEL, ACTOR, ROLLOUT = "actor_rollout_ref.model", "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
SCORER, REWARD_MODEL, MANAGER = "reward.custom_reward_function", "reward.reward_model", "reward.reward_manager.name"
OVERLONG, OVERLONG_LIMIT = "reward.reward_kwargs.overlong_buffer_cfg", "reward.reward_kwargs.max_resp_len"
CORRECTION, FILTER = "algorithm.rollout_correction.rollout_is", "algorithm.filter_groups"
TEMPLATE, ATTENTION = "data.apply_chat_template_kwargs", f"{MODEL}.override_config.attn_implementation"

Table = dict[str, tuple[str, type, Any]]
"""verl's key: (our option, its type, verl's default)."""

# These mean the same on both sides.
SAME: Table = {
    "data.prompt_key": ("prompt_column", str, "prompt"),
    "data.max_prompt_length": ("max_prompt_length", int, 512),
    "data.max_response_length": ("max_completion_length", int, 512),
    "data.shuffle": ("shuffle_dataset", bool, True),
    "data.seed": ("seed", int, None),
    f"{MODEL}.path": ("model_name_or_path", str, None),
    f"{MODEL}.trust_remote_code": ("trust_remote_code", bool, False),
    f"{MODEL}.enable_gradient_checkpointing": ("activation_checkpointing", bool, None),
    ATTENTION: ("attn_implementation", str, None),
    f"{ACTOR}.optim.lr": ("learning_rate", float, 1e-6),
    f"{ACTOR}.optim.weight_decay": ("weight_decay", float, 0.01),
    f"{ACTOR}.optim.clip_grad": ("max_grad_norm", float, 1.0),
    f"{ACTOR}.ppo_epochs": ("num_iterations", int, 1),
    f"{ACTOR}.entropy_coeff": ("entropy_coef", float, 0.0),
    f"{ACTOR}.use_kl_loss": ("use_kl_loss", bool, False),
    f"{ROLLOUT}.n": ("num_generations", int, 1),
    f"{ROLLOUT}.temperature": ("temperature", float, 1.0),
    f"{ROLLOUT}.top_p": ("top_p", float, 1.0),
    "algorithm.adv_estimator": ("adv_estimator", str, "gae"),
    "algorithm.use_kl_in_reward": ("use_kl_in_reward", bool, False),
    MANAGER: ("reward_manager", str, "naive"),
    "trainer.project_name": ("project", str, None),
    "trainer.experiment_name": ("run_name", str, None),
    "trainer.default_local_dir": ("output_dir", str, None),
    "trainer.max_actor_ckpt_to_keep": ("save_total_limit", int, None),
}

# The same again, but only while one of our options has one of some values.
SAME_WHEN: dict[tuple[str, tuple[Any, ...]], Table] = {
    ("use_kl_loss", (True,)): {
        f"{ACTOR}.kl_loss_coef": ("kl_loss_coef", float, 0.001),
        f"{ACTOR}.kl_loss_type": ("kl_loss_type", str, "low_var_kl"),
    },
    ("use_kl_in_reward", (True,)): {
        "algorithm.kl_penalty": ("kl_penalty", str, "kl"),
        "algorithm.kl_ctrl.kl_coef": ("kl_coef", float, 0.001),
        "algorithm.kl_ctrl.type": ("kl_ctrl", str, "fixed"),
    },
    ("kl_ctrl", ("adaptive",)): {
        "algorithm.kl_ctrl.target_kl": ("target_kl", float, 0.1),
        "algorithm.kl_ctrl.horizon": ("kl_horizon", int, 10000),
    },
    ("adv_estimator", ("gae", "reinforce_plus_plus")): {"algorithm.gamma": ("gamma", float, 1.0)},
    ("adv_estimator", ("gae",)): {
        "algorithm.lam": ("lam", float, 1.0),
        "critic.model.path": ("critic_model_name_or_path", str, None),
        "critic.optim.lr": ("critic_learning_rate", float, 1e-5),
        "critic.cliprange_value": ("cliprange_value", float, 0.5),
    },
    ("use_vllm", (True,)): {
        f"{ROLLOUT}.gpu_memory_utilization": ("vllm_gpu_memory_utilization", float, None),
        f"{ROLLOUT}.tensor_model_parallel_size": ("vllm_tensor_parallel_size", int, None),
        f"{ROLLOUT}.max_model_len": ("vllm_max_model_length", int, None),
    },
}

# verl's critic has settings of its own, where ours shares the policy's.
SHARED_WITH_CRITIC = {
    **{
        f"critic.optim.{name}": f"{ACTOR}.optim.{name}"
        for name in ("clip_grad", "betas", "lr_scheduler_type", "lr_warmup_steps", "lr_warmup_steps_ratio")
    },
    **{
        f"critic.model.{name}": f"{MODEL}.{name}"
        for name in ("trust_remote_code", "enable_gradient_checkpointing", "override_config.attn_implementation")
    },
    "critic.strategy": f"{ACTOR}.strategy",
    "trainer.max_critic_ckpt_to_keep": "trainer.max_actor_ckpt_to_keep",
}

# Earlier releases' spellings, of a key or of its beginning. verl's config still takes most of them, and ignores them.
EARLIER = {
    "custom_reward_function": SCORER,
    "reward_model.enable": f"{REWARD_MODEL}.enable",
    "reward_model.model.path": f"{REWARD_MODEL}.model_path",
    "reward_model.reward_manager": MANAGER,
    "reward_manager.name": MANAGER,
    "reward_model.reward_kwargs": "reward.reward_kwargs",
    f"{ACTOR}.optim.warmup_style": f"{ACTOR}.optim.lr_scheduler_type",
    f"{ACTOR}.grad_clip": f"{ACTOR}.optim.clip_grad",
    "critic.grad_clip": "critic.optim.clip_grad",
}

# Hydra wants a + before a key that verl's config lacks.
ADDED = ("reward.reward_kwargs.", f"{TEMPLATE}.", f"{MODEL}.override_config.", "critic.model.override_config.")

ESTIMATORS = ("gae", "grpo", "rloo", "reinforce_plus_plus", "reinforce_plus_plus_baseline", "remax")
LOSS_TYPES = {"token-mean": "dapo", "seq-mean-token-mean": "grpo", "seq-mean-token-sum-norm": "dr_grpo"}
LOSS_MODES = {"cispo": "token-mean", "sapo": "seq-mean-token-mean"}  # each with the mean that it takes here
TRACKERS = ("wandb", "tensorboard", "mlflow", "swanlab", "clearml", "trackio")
