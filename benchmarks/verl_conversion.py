"""The conversion from and to verl commands, against a checkout of verl.

    python benchmarks/verl_conversion.py ../verl

It imports each script under `examples`, and runs none. It composes exports under verl's Hydra config, has verl validate
them, and compares each key with a value worked out here. verl's modules must import, which takes its requirements
(hydra-core, ray, tensordict and others) and no GPU.
"""

import argparse
import json
import re
import shlex
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

from trl_ext.errors import UsageError
from trl_ext.verl import from_verl, to_verl
from trl_ext.verl.names import ACTOR, ESTIMATORS, MODEL, ROLLOUT
from trl_ext.verl.script import read_overrides

SCORER = "def score(data_source, solution_str, ground_truth, extra_info):\n    return 0.25\n"
Case = tuple[dict[str, Any], dict[str, Any]]  # our options, and what verl should then hold


def under(prefix: str, **values: Any) -> dict[str, Any]:
    return {f"{prefix}.{key.replace('__', '.')}": value for key, value in values.items()}


def plain_case(estimator: str, scorer: Path) -> Case:
    """On 2 GPUs, a step has 2 × 4 × 2 = 16 completions, and a rollout two steps, twice over."""
    name = 'a "b" ${c}, 摘要'
    options: dict[str, Any] = {"adv_estimator": estimator, "model_name_or_path": "some/model"}
    options["reward_funcs"] = [f"{scorer}:score"]
    options |= {"train_file": "~/a b.parquet", "eval_file": "v.parquet", "max_train_samples": 900, "run_name": name}
    options |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "generation_batch_size": 32}
    options |= {"num_generations": 4, "num_iterations": 2, "max_steps": 40, "save_steps": 8, "save_total_limit": 3}
    options |= {"eval_strategy": "steps", "eval_steps": 20, "max_prompt_length": 100, "max_completion_length": 50}
    options |= {"learning_rate": 2e-5, "weight_decay": 0.1, "max_grad_norm": 0.3, "adam_beta2": 0.95, "seed": 7}
    options |= {"lr_scheduler_type": "cosine", "warmup_steps": 12, "epsilon": 0.1, "epsilon_high": 0.3, "delta": 5.0}
    options |= {"temperature": 0.7, "top_p": 0.9, "top_k": 20, "entropy_coef": 0.01, "activation_checkpointing": False}
    options |= {"report_to": ["tensorboard"], "project": "p", "output_dir": "out", "trust_remote_code": True}
    optim = {"clip_grad": 0.3, "betas": [0.9, 0.95], "lr_scheduler_type": "cosine", "lr_warmup_steps": 3}
    model = {"path": "some/model", "trust_remote_code": True, "enable_gradient_checkpointing": False}
    held = under("data", train_files="~/a b.parquet", val_files="v.parquet", train_max_samples=900, seed=7)
    held |= under("data", train_batch_size=8, max_prompt_length=100, max_response_length=50)
    held |= under(ACTOR, ppo_mini_batch_size=4, ppo_micro_batch_size_per_gpu=4, ppo_epochs=2, entropy_coeff=0.01)
    held |= under(ACTOR, clip_ratio_low=0.1, clip_ratio_high=0.3, clip_ratio_c=5, loss_agg_mode="token-mean")
    held |= under(f"{ACTOR}.optim", lr=2e-5, weight_decay=0.1, **optim) | under(MODEL, **model)
    held |= under(ROLLOUT, name="vllm", n=4, temperature=0.7, top_p=0.9, top_k=20, seed=7, response_length=50)
    held |= under(ROLLOUT, tensor_model_parallel_size=1, log_prob_micro_batch_size_per_gpu=4, prompt_length=100)
    held |= under("trainer", total_training_steps=10, total_epochs=10, save_freq=2, test_freq=5, resume_mode="disable")
    held |= under("trainer", nnodes=1, n_gpus_per_node=2, logger=["console", "tensorboard"], max_actor_ckpt_to_keep=3)
    held |= under("trainer", project_name="p", experiment_name=name, default_local_dir="out")
    held |= under("reward.custom_reward_function", path=str(scorer), name="score")
    held["algorithm.adv_estimator"] = estimator
    if estimator in ("gae", "reinforce_plus_plus"):
        options["gamma"] = held["algorithm.gamma"] = 0.99
    if estimator == "gae":
        options |= {"lam": 0.9, "critic_warmup": 8, "cliprange_value": 0.2}
        held |= under("critic.optim", lr=2e-5, weight_decay=0, **optim) | under("critic.model", **model)
        held |= under(
            "critic", ppo_micro_batch_size_per_gpu=4, ppo_mini_batch_size=4, ppo_epochs=2, cliprange_value=0.2
        )
        held |= {"algorithm.lam": 0.9} | under("trainer", critic_warmup=3, max_critic_ckpt_to_keep=3)
    if estimator == "remax":
        held |= {"trainer.use_v1": False, f"{ROLLOUT}.agent.num_workers": 8}
    return options, held


REFERENCE = {"actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu": 4}
# Each is laid over the plain case of grpo.
FEATURES: dict[str, Case] = {
    "KL loss": (
        {"use_kl_loss": True, "kl_loss_coef": 0.02, "kl_loss_type": "k2"},
        under(ACTOR, use_kl_loss=True, kl_loss_coef=0.02, kl_loss_type="k2") | REFERENCE,
    ),
    "adaptive KL": (
        {"use_kl_in_reward": True, "kl_ctrl": "adaptive", "kl_coef": 0.05, "target_kl": 0.2, "kl_horizon": 500},
        under("algorithm", use_kl_in_reward=True, kl_penalty="k1")
        | under("algorithm.kl_ctrl", type="adaptive", kl_coef=0.05, target_kl=0.2, horizon=500)
        | REFERENCE,
    ),
    "DAPO": (
        {"reward_manager": "dapo", "overlong_penalty_factor": 0.5, "dynamic_sampling_rounds": 3},
        under("reward", reward_manager__name="dapo", reward_kwargs__max_resp_len=50)
        | under("reward.reward_kwargs.overlong_buffer_cfg", enable=True, len=10, penalty_factor=0.5, log=False)
        | under("algorithm.filter_groups", enable=True, metric="acc"),
    ),
    "Dr. GRPO": (
        {"loss_type": "dr_grpo", "scale_rewards": "none"},
        under(ACTOR, loss_agg_mode="seq-mean-token-sum-norm", loss_scale_factor=50)
        | {"algorithm.norm_adv_by_std_in_grpo": False},
    ),
    "GSPO": (
        {"loss_type": "grpo", "importance_sampling_level": "sequence"},
        under(ACTOR, policy_loss__loss_mode="gspo", loss_agg_mode="seq-mean-token-mean", clip_ratio_c=3),
    ),
    "CISPO": (
        {"loss_type": "cispo", "epsilon_high": 4.0},
        under(ACTOR, policy_loss__loss_mode="cispo", clip_ratio_low=1, clip_ratio_high=3, clip_ratio_c=3),
    ),
    "SAPO": (
        {"loss_type": "sapo", "sapo_temperature_pos": 1.1, "sapo_temperature_neg": 1.2},
        under(ACTOR, policy_loss__loss_mode="sapo", tau_pos=1.1, tau_neg=1.2, loss_agg_mode="seq-mean-token-mean")
        | under(ACTOR, clip_ratio_low=0.2, clip_ratio_high=0.2, clip_ratio_c=3),
    ),
    "reward model": (
        {"reward_funcs": ["some/judge"]},
        under("reward.reward_model", enable=True, model_path="some/judge")
        | under("reward.reward_model.rollout", name="vllm", tensor_model_parallel_size=1)
        | under("reward.custom_reward_function", path=None, name="compute_score"),
    ),
    "vLLM": (
        {"use_vllm": True, "vllm_importance_sampling_mode": "token_truncate", "vllm_max_model_length": 200},
        under("algorithm.rollout_correction", rollout_is="token", rollout_is_threshold=3)
        | under(ROLLOUT, gpu_memory_utilization=0.3, max_model_len=200),
    ),
    "data and evaluation": (
        {"truncation": "drop", "chat_template_kwargs": {"enable_thinking": False}, "eval_temperature": 0.6}
        | {"eval_top_k": 5, "prompt_column": "chat", "shuffle_dataset": False, "max_eval_samples": 9},
        under("data", filter_overlong_prompts=True, apply_chat_template_kwargs__enable_thinking=False)
        | under("data", prompt_key="chat", shuffle=False, val_max_samples=9)
        | under(f"{ROLLOUT}.val_kwargs", do_sample=True, temperature=0.6, top_p=1, top_k=5),
    ),
    "LoRA": (
        {"use_peft": True, "lora_r": 8, "lora_target_modules": ["q_proj"], "attn_implementation": "sdpa"},
        under(
            MODEL, lora_rank=8, lora_alpha=32, target_modules=["q_proj"], override_config__attn_implementation="sdpa"
        ),
    ),
}


def export_faults(root: Path, options: dict[str, Any], held: dict[str, Any]) -> list[str]:
    from hydra import compose, initialize_config_dir
    from omegaconf import OmegaConf
    from verl.trainer.ppo.core_algos import get_adv_estimator_fn, get_policy_loss_fn
    from verl.trainer.ppo.reward import load_reward_manager
    from verl.trainer.ppo.utils import need_critic, need_reference_policy
    from verl.utils.config import validate_config

    overrides = to_verl(options, 2).arguments[3:]
    with initialize_config_dir(str(root / "verl/trainer/config"), version_base=None):
        config = compose("ppo_trainer", overrides)
    keys = {override.lstrip("+").partition("=")[0] for override in overrides}
    faults = [f"{key} is exported, and not expected" for key in keys - held.keys()]
    for key, wanted in held.items():
        if (found := OmegaConf.select(config, key)) != wanted:
            faults.append(f"{key} is {found!r}, not {wanted!r}")
    config.critic.model = None  # to validate it, verl would download the model
    config.actor_rollout_ref.model.lora_rank = 0  # and import vLLM, to see that the rank is 512 at most
    validate_config(config, need_reference_policy(config), need_critic(config))
    get_adv_estimator_fn(config.algorithm.adv_estimator)
    get_policy_loss_fn(config.actor_rollout_ref.actor.policy_loss.loss_mode)
    manager = load_reward_manager(config, tokenizer=None)
    if not config.reward.reward_model.enable and manager.compute_score("", "", "", {}) != 0.25:
        faults.append("verl's reward manager does not call the function")
    if options.get("reward_manager") == "dapo" and (manager.overlong_buffer_cfg.len, manager.max_resp_len) != (10, 50):
        faults.append("verl's reward manager lacks the penalty")
    return faults


def check_exports(root: Path) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        scorer = Path(folder, "scorer.py")
        scorer.write_text(SCORER)
        cases = {estimator: plain_case(estimator, scorer) for estimator in ESTIMATORS}
        plain, held = cases["grpo"]
        cases |= {name: (plain | options, held | more) for name, (options, more) in FEATURES.items()}
        faults = [f"{name}: {fault}" for name, case in cases.items() for fault in export_faults(root, *case)]
    keys = {key for _, held in cases.values() for key in held}
    print(f"exports: {len(ESTIMATORS)} estimators and {len(FEATURES)} features, {len(keys)} keys, {len(faults)} faults")
    return faults


def check_imports(root: Path, recorded: dict[str, list[str]]) -> list[str]:
    counts, faults = Counter[str](), []
    for path in sorted(root.glob("examples/**/*.sh")):
        name, text = path.relative_to(root).as_posix(), path.read_text()
        try:
            conversion, read = from_verl(text), read_overrides(text)
        except UsageError as error:
            counts[f"refused: {re.sub(r'[0-9]+', 'N', str(error).partition('. ')[0])}"] += 1
            continue
        unread = {note.partition(":")[0].partition("=")[0] for note in read.unread if "Write its value" in note}
        counts.update({"imported": 1, "with every value read": not unread})
        counts.update({"values read": len(read.values), "values named as unread": len(unread)})
        if name in recorded:
            counts["compared with the recording"] += 1
            passed = dict(word.lstrip("+").split("=", 1) for word in recorded[name] if re.match(r"[+\w].*=", word))
            known = {key: value for key, value in passed.items() if key not in unread}
            faults += [f"{name}: {key} differs" for key, _ in known.items() ^ read.values.items()]
            alone = from_verl(shlex.join(["python3", "-m", "verl.trainer.main_ppo", *map("=".join, known.items())]))
            if (alone.options, alone.num_processes) != (conversion.options, conversion.num_processes):
                faults.append(f"{name}: the options differ from those of its arguments")
    print("example scripts:", *(f"{count:6} {what}" for what, count in counts.items()), sep="\n")
    return faults if counts else [f"{root} has no example scripts"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument(
        "--recorded", type=Path, help='JSON of what each script passed to verl: {"examples/a.sh": ["key=value"]}'
    )
    given = parser.parse_args()
    root = given.checkout.resolve()
    sys.path.insert(0, str(root))
    warnings.simplefilter("ignore")
    faults = check_imports(root, json.loads(given.recorded.read_text()) if given.recorded else {}) + check_exports(root)
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
