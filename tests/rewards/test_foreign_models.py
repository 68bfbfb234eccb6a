"""Reward models that other trainers saved, against those trainers' own arithmetic."""

import json

import pytest
import torch
import transformers as hf
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from trl import RewardConfig, RewardTrainer

from tests import tiny
from trl_ext.errors import UsageError
from trl_ext.rewards import RewardModel
from trl_ext.rewards.named import RewardLoader

ROWS = [{"prompt": "a b", "chosen": " cat sat.", "rejected": " dog"}, {"prompt": "c", "chosen": "d a", "rejected": "b"}]
PROMPTS, CHOSEN = ([row[name] for row in ROWS] for name in ("prompt", "chosen"))


@torch.no_grad()
def score(model, ids):
    return model.eval()(input_ids=torch.tensor([ids])).logits.item()


def trained_by_trl(tmp_path, lora=None, **tokenizer_options):
    base = tiny.saved(tmp_path / "base", tiny.model("llama"), **tokenizer_options)
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "activation_checkpointing": False}
    args = RewardConfig(str(tmp_path / "reward"), max_steps=2, learning_rate=0.03, bf16=False, use_cpu=True, **quiet)
    trainer = RewardTrainer(base, args, train_dataset=Dataset.from_list(ROWS), peft_config=lora)
    trainer.train()
    trainer.save_model()
    return trainer, args.output_dir


@pytest.mark.parametrize(
    ("lora", "pad"),
    [(None, "<pad>"), (None, "</s>"), (LoraConfig(task_type="SEQ_CLS", target_modules=["q_proj"]), "<pad>")],
)
def test_trls_model_is_read_on_the_tokens_that_trl_trained_on(tmp_path, lora, pad):
    trainer, folder = trained_by_trl(tmp_path, lora, pad=pad, adds_bos=True)
    wanted = pytest.approx([score(trainer.model, ids) for ids in trainer.train_dataset["chosen_ids"]], abs=1e-5)
    assert RewardModel(folder)(PROMPTS, CHOSEN) == wanted
    assert RewardModel(trainer.model, tokenizer=trainer.processing_class)(PROMPTS, CHOSEN) == wanted


def test_the_end_token_outlasts_a_cut_which_is_announced(tmp_path, caplog):
    model = tiny.classifier("llama")
    reward = RewardModel(tiny.saved(tmp_path / "short", model), made_by="trl", max_length=4)
    assert reward(["a b c"], [" cat dog cat dog"]) == [pytest.approx(score(model, tiny.ids("cat dog cat </s>")))]
    assert "short reads 4 tokens" in caplog.text


@pytest.mark.parametrize(("version", "text"), [("0.23.1", "a cat"), ("0.24.0", "a cat </s>"), ("1.20.0", "a cat </s>")])
def test_a_model_card_tells_whether_its_trl_appended_the_end_token(tmp_path, version, text):
    model = tiny.classifier("llama")
    folder = tiny.saved(tmp_path, model)
    (tmp_path / "README.md").write_text(f"---\ntags:\n- reward-trainer\n---\n- TRL: {version}\n")
    assert RewardModel(folder)(["a"], [" cat"]) == [pytest.approx(score(model, tiny.ids(text)))]
    assert RewardModel(folder, made_by="other")(["a"], [" cat"]) == [pytest.approx(score(model, tiny.ids("a cat")))]


def test_an_adapter_without_its_head_is_refused(tmp_path):
    base = tiny.saved(tmp_path / "base", tiny.model("llama"))
    model = hf.AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    get_peft_model(model, LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "adapter")  # as OpenRLHF
    with pytest.raises(UsageError, match=r'saved without its head \(score.weight\).*"score" in modules_to_save'):
        RewardModel(str(tmp_path / "adapter"))


@pytest.mark.parametrize(("head", "normalize"), [("score", False), ("value_head", True)])
def test_openrlhfs_model_is_read_on_its_end_token_though_that_pads_too(tmp_path, head, normalize):
    body, weight = tiny.model("llama").model, torch.randn(1, 32)
    weights = {f"model.{name}": value for name, value in body.state_dict().items()}
    save_file(weights | {f"{head}.weight": weight}, tmp_path / "model.safetensors")
    own = {"architectures": ["RewardModel"], "value_head_prefix": head, "normalize_reward": normalize}
    (tmp_path / "config.json").write_text(json.dumps(body.config.to_diff_dict() | own | {"mean": 0.5, "std": 2.0}))
    tiny.tokenizer(pad="</s>", adds_bos=True).save_pretrained(tmp_path)
    wanted = []
    for text in ("a b cat sat. </s>", "c dog </s>"):  # with no start token
        raw = (body(torch.tensor([tiny.ids(text)])).last_hidden_state[0, -1] @ weight[0]).item()
        wanted.append((raw - 0.5) / 2 if normalize else raw)
    assert RewardModel(str(tmp_path))(PROMPTS, [" cat sat.\n", " dog"]) == pytest.approx(wanted, abs=1e-5)


def test_a_model_of_whole_texts_pays_each_sentence_its_change(tmp_path):
    model = tiny.classifier("llama")
    instructor = RewardLoader(reference_column="summary").load(f"prefix:{tiny.saved(tmp_path, model)}")
    first, both = (score(model, tiny.ids(text)) for text in ("a cat sat.", "a cat sat. dog ran."))
    assert instructor.score_sentences(["a"], [["cat sat. ", "dog ran."]]) == [pytest.approx([first, both - first])]
    assert instructor.split_by("line").split("cat sat. dog ran.\na") == ["cat sat. dog ran.\n", "a"]
