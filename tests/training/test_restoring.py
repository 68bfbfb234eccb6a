"""Every weight comes back from a checkpoint, however transformers renamed or merged it on the way out."""

import functools

import pytest
import torch
import transformers as hf
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests import tiny
from trl_ext.errors import UsageError
from trl_ext.evaluation.examiner import Examiner
from trl_ext.runs import checkpoints
from trl_ext.runs.restoring import load_weights
from trl_ext.sft.trainer import WarmStartConfig, WarmStartTrainer

SIZES = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EVERY_STEP = {"save_strategy": "steps", "save_steps": 1}
matrix = functools.partial(pytest.param, marks=pytest.mark.matrix)


def published(folder, family):
    """A model whose files differ from its memory: by a prefix (Qwen3.5, Gemma 3), or by experts kept apart."""
    torch.manual_seed(0)
    vision = {"hidden_size": 16, "intermediate_size": 16}
    if family == "qwen3_5":
        text = SIZES | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
        text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
        settings = {"text_config": text, "vision_config": vision | {"depth": 1, "num_heads": 2, "out_hidden_size": 16}}
    elif family == "gemma3":
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 8}
        settings = {"text_config": SIZES, "vision_config": vision, "mm_tokens_per_image": 4}
    else:  # more than ten experts, whose names do not sort as their numbers do
        experts = {"num_experts": 11, "moe_intermediate_size": 8} if family == "qwen3_moe" else {}
        settings = SIZES | (experts or {"num_local_experts": 11}) | {"num_experts_per_tok": 2}
    auto = hf.AutoModelForImageTextToText if "text_config" in settings else hf.AutoModelForCausalLM
    return tiny.saved(folder, auto.from_config(hf.AutoConfig.for_model(family, **settings)))


def length(completion_ids, **_):
    return [sum(row) % 7 / 7 for row in completion_ids]


@pytest.mark.parametrize(
    ("family", "parts"),
    [
        ("qwen3_5", "value head"),
        ("mixtral", "shards"),
        *(matrix(family, "value head") for family in ("gemma3", "qwen3_moe")),
        *(matrix(family, "lora") for family in ("qwen3_5", "gemma3", "mixtral")),
        matrix("mixtral", "separate critic"),
    ],
)
def test_a_resumed_run_ends_as_the_uninterrupted_one(tmp_path, family, parts):
    start = published(tmp_path / "start", family)

    def trainer(name, **options):
        given = {"peft_config": tiny.lora("llama")} if parts == "lora" else {}
        critic = start if parts == "separate critic" else None
        options |= {"use_kl_loss": True, "critic_model_name_or_path": critic}
        return tiny.trainer(tmp_path / name, start, length, given=given, **options)

    whole, checkpoint = trainer("whole", **EVERY_STEP), tmp_path / "whole" / "checkpoint-1"
    if parts == "shards":
        whole.model.save_pretrained = functools.partial(whole.model.save_pretrained, max_shard_size=3000)
    whole.train()
    assert (len(list(checkpoint.glob("model-*"))) > 1) == (parts == "shards")
    if parts != "lora":
        saved = {name for path in checkpoint.glob("model*.safetensors") for name in load_file(path)}
        assert saved - whole.model.state_dict().keys()  # the names that other tools read
    resumed = trainer("resumed")
    resumed.train(str(checkpoint))
    assert len(resumed.batches) == 1 and not tiny.changed(tiny.weights(whole.model), tiny.weights(resumed.model))


def test_the_best_checkpoint_comes_back_whole_in_the_supervised_trainer(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "max_steps": 2}
    options |= {"metric_for_best_model": "first", "max_completion_length": 1, "learning_rate": 0.01, "bf16": False}
    args = WarmStartConfig(str(tmp_path / "run"), **EVERY_STEP, **options)
    first = {"first": lambda completions, trainer_state, **_: [trainer_state.global_step == 1] * len(completions)}
    start, examiner = published(tmp_path / "start", "mixtral"), Examiner(reference_column="summary", metrics=first)
    trainer = WarmStartTrainer(start, args, tiny.prompts(), examiner, tiny.prompts(2))
    trainer.train()
    best, last = (
        tiny.weights(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "run" / f"checkpoint-{n}")) for n in (1, 2)
    )
    assert any("experts" in name for name in tiny.changed(best, last))
    assert not tiny.changed(best, tiny.weights(trainer.model))


@pytest.mark.parametrize(
    ("file", "lora"),
    [("model", False), ("critic", False), ("reference", False), ("adapter_model", True)],
)
def test_a_weight_that_is_missing_spare_or_misshapen_stops_the_run(tmp_path, file, lora):
    def trainer():
        given = {"peft_config": tiny.lora()} if lora else {}
        return tiny.trainer(tmp_path, given=given, use_kl_loss=True, max_steps=1, **EVERY_STEP)

    trainer().train()
    folder = tmp_path / "checkpoint-1"
    path = folder / f"{file}.safetensors"
    with safe_open(path, "pt") as opened:
        metadata, weights = opened.metadata(), {name: opened.get_tensor(name).clone() for name in opened.keys()}  # noqa: SIM118
    name, resumed = max(weights), trainer()
    for damaged, message in (
        ({key: weight for key, weight in weights.items() if key != name}, "it lacks"),
        (weights | {"one.more": torch.ones(3)}, "no place for"),
        (weights | {name: torch.ones(1)}, rf"{name} has the shape \[1\]"),  # which would broadcast
    ):
        save_file(damaged, path, metadata)
        checkpoints.seal(folder, checkpoints.read_manifest(folder))
        with pytest.raises(UsageError, match=message):
            resumed.train(True)


def test_a_missing_expert_stops_the_run(tmp_path):
    model = hf.AutoModelForCausalLM.from_pretrained(published(tmp_path, "mixtral"))
    weights = {name: weight.clone() for name, weight in load_file(tmp_path / "model.safetensors").items()}
    for lost in ("experts.3.w1", "experts.3.w2"):
        save_file({name: each for name, each in weights.items() if lost not in name}, tmp_path / "model.safetensors")
        with pytest.raises(UsageError, match=r"does not fit this run's model.*experts"):
            load_weights(model, tmp_path)
