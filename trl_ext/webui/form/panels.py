"""Where each field stands. A field that is named nowhere falls into a folded section."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from trl_ext.slateq.replies.config import RerankConfig
from trl_ext.webui.form.fields import Field
from trl_ext.webui.form.recipes import Recipe

# A panel's title: (its common fields, in order; patterns of the names that are folded away in it)
Layout = dict[str, tuple[str, str]]

_OPTIMIZER = "lr_* warmup_steps optim* weight_decay adam_* max_grad_norm"
_MODEL = "model_* dtype attn_* lora_* use_rslora use_dora load_in_* *bnb_* trust_remote_code activation_* bf16 fp16"
_LORA = "use_peft lora_r lora_alpha"
_TRAINER = (
    "project run_name report_to output_dir max_steps num_train_epochs save_steps eval_steps logging_steps "
    "save_total_limit accelerate_config num_processes"
)
_BATCHES = "per_device_train_batch_size gradient_accumulation_steps steps_per_generation generation_batch_size"
_TEXT_DATA = (
    "train_file eval_file dataset_name dataset_config document_column summary_column prompt_column reference_column "
    "answer_column "
    f"{_BATCHES} num_generations max_prompt_length max_completion_length",
    "test_file dataset_* max_*_samples *_template* truncation system_prompt per_device_* shuffle_dataset dataloader_*",
)
_PPO: Layout = {
    "Data": _TEXT_DATA,
    "Actor": (
        "model_name_or_path sft_steps learning_rate epsilon epsilon_high temperature top_k top_p num_iterations "
        + _LORA,
        f"{_MODEL} {_OPTIMIZER} delta min_p generation_kwargs repetition_penalty freeze_encoder disable_dropout "
        "keep_sampling_mask max_policy_drift nlpo_* *vllm* ds3_* router_* sft_*",
    ),
    "Reference": (
        "use_kl_in_reward use_kl_loss kl_penalty kl_coef kl_ctrl target_kl kl_horizon kl_loss_type kl_loss_coef",
        "*_kl kl_* beta *ref_model*",
    ),
    "Critic": (
        "critic_model_name_or_path critic_learning_rate critic_warmup",
        "vf_coef cliprange_value critic_* value_*",
    ),
    "Reward": (
        "reward_funcs reward_weights judge_rubric judge_base_url judge_scope step_unit "
        "reward_manager reward_workers reward_timeout overlong_buffer_length "
        "overlong_penalty_factor missing_eos_penalty sentence_credit tools environment max_turns",
        "reward_* judge_* step_separator standardize_rewards mask_truncated_completions metrics faithfulness_model "
        "word_credit support_weight junk_penalty allow_new_names keep_history *tool_*",
    ),
    "Algorithm": (
        "adv_estimator gamma sentence_gamma lam scale_rewards loss_type entropy_coef",
        "importance_* sapo_* vespo_* *entropy* off_policy_* *advantage* *gamma* *lam",
    ),
    "Trainer": (_TRAINER, ""),
}
_DIALOGUE: Layout = {
    "Task": (
        "data_dir train_split test_split held_out_share max_eval_samples max_turns waste_cost "
        "patience acts_per_turn change_of_mind mishear_rate user tracker",
        "keep_history max_prompt_length truncation shuffle_dataset dataloader_*",
    ),
    "Policy": (
        f"model_name_or_path hidden_size num_layers max_completion_length eval_only {_LORA}",
        f"{_MODEL} disable_dropout",
    ),
    "Imitation": (
        "skip_imitation imitation_learning_rate imitation_batch_size imitation_patience imitation_max_epochs",
        "imitation_*",
    ),
    "PPO": (
        f"{_PPO['Algorithm'][0]} learning_rate epsilon temperature num_iterations num_generations {_BATCHES}",
        " ".join([_PPO["Algorithm"][1], *_PPO["Actor"], *_PPO["Reward"], "per_device_*"]),
    ),
    "Reference": _PPO["Reference"],
    "Critic": _PPO["Critic"],
    "Trainer": _PPO["Trainer"],
}
_SUPERVISED: Layout = {
    "Data": _TEXT_DATA,
    "Model": (f"model_name_or_path learning_rate max_length {_LORA}", f"{_MODEL} {_OPTIMIZER}"),
    "Trainer": (_TRAINER, ""),
}
_RERANK: Layout = {
    "Data": _TEXT_DATA,
    "Samples": ("model_name_or_path temperature top_k top_p", f"{_MODEL} generation_kwargs"),
    "Reward": _PPO["Reward"],
    "Head": ("learning_rate head_penalty hidden_size", _OPTIMIZER),
    "Trainer": (_TRAINER, ""),
}
_SLATEQ: Layout = {
    "Data": (
        "train_file eval_file dataset_name dataset_config items_file log_columns all_candidates num_candidates "
        "slate_size num_envs eval_episodes per_device_train_batch_size",
        "time_limit eval_wordings support_threshold min_id_count per_device_* gradient_accumulation_steps",
    ),
    "Ranker": (
        f"model_name_or_path hidden_size head_layers choice_model slate_optimizer serve position_bias {_LORA}",
        "null_value use_ids *backbone* pooling *text_* lora_* bf16 fp16",
    ),
    "Learning": (
        "target gamma n_step learning_rate td_loss double_q",
        f"{_OPTIMIZER} target_* q_weight_decay huber_delta reward_scale choice_loss_coef id_penalty",
    ),
    "Exploration": (
        "exploration epsilon_start epsilon_end exploration_fraction exploration_temperature replay",
        "priority_* replay_size learning_starts env_steps_per_update",
    ),
    "Trainer": (_TRAINER, ""),
}


@dataclass(frozen=True)
class Panel:
    title: str
    common: list[Field]
    folded: list[Field]


def panels_of(recipe: Recipe) -> list[Panel]:
    layout, unplaced = _layout(recipe), dict(recipe.fields)
    panels = [
        Panel(title, [unplaced.pop(name) for name in common.split() if name in unplaced], [])
        for title, (common, _) in layout.items()
    ]
    for name, each in unplaced.items():
        homes = (panel for panel in panels if any(fnmatchcase(name, p) for p in layout[panel.title][1].split()))
        next(homes, panels[-1]).folded.append(each)
    return [panel for panel in panels if panel.common or panel.folded]


def _layout(recipe: Recipe) -> Layout:
    if recipe.is_slateq:
        return _SLATEQ
    if recipe.is_dialogue:
        return _DIALOGUE
    if recipe.class_of(RerankConfig):
        return _RERANK
    return _PPO if recipe.is_ppo else _SUPERVISED
