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
from trl_ext.rewards import JudgeInstructor, RewardModel
from trl_ext.rewards.named import RewardLoader
from trl_ext.scripts.model_options import RewardOptions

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


def encoder(labels):
    tokenizer = hf.BertTokenizer(
        {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "cat"])}
    )
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = hf.BertConfig(vocab_size=8, num_labels=labels, initializer_range=0.3, **sizes)
    return hf.BertForSequenceClassification(config).eval(), tokenizer


@pytest.mark.parametrize(
    ("labels", "options", "texts"),
    [
        (1, {}, ["a b a", "cat"]),
        (1, {"max_length": 6}, ["a b", "cat"]),
        (1, {"with_prompt": False}, ["cat"]),
        (1, {"made_by": "other"}, ["a b a cat"]),
        (2, {}, ["a b a cat"]),
        (2, {"made_by": "pair"}, ["a b a", "cat"]),
    ],
)
def test_an_encoder_with_one_output_reads_a_pair_and_one_with_classes_a_text(labels, options, texts):
    model, tokenizer = encoder(labels)
    wanted = model(**tokenizer(*texts, return_tensors="pt")).logits[0, 0].item()
    reward = RewardModel(model, 0, tokenizer=tokenizer, **options)
    chat = [{"role": "user", "content": "a b a"}]
    assert reward(["a b a", chat, "b"], ["cat"] * 3)[:2] == pytest.approx([wanted] * 2, abs=1e-5)


def with_config(folder, model, **changes):
    """None removes a key."""
    tiny.saved(folder, model)
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: each for key, each in config.items() if each is not None}))
    return str(folder)


@pytest.mark.parametrize("labels", [1, 2])
def test_a_config_need_not_count_the_outputs(tmp_path, labels):
    model = tiny.classifier("llama", labels=labels)
    reward = RewardModel(with_config(tmp_path, model, id2label=None, label2id=None), 0)
    assert reward(["a"], ["cat"]) == [pytest.approx(model(torch.tensor([tiny.ids("a cat")])).logits[0, 0].item())]


OWN_CODE = """
import transformers


class Doubled(transformers.LlamaForSequenceClassification):
    def forward(self, input_ids, attention_mask):
        output = super().forward(input_ids, attention_mask)
        output.logits = 2 * output.logits[:, 0]
        return output
"""


def test_a_models_own_code_is_run_if_trusted_and_never_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    model, own = tiny.classifier("llama"), {"AutoModelForSequenceClassification": "own.Doubled"}
    folder = with_config(tmp_path, model, architectures=["Doubled"], auto_map=own)
    (tmp_path / "own.py").write_text(OWN_CODE)
    with pytest.raises(UsageError, match=r"is a Doubled, which needs the code.*trust_remote_code"):
        RewardOptions([folder]).load("summary")
    (reward,) = RewardOptions([folder]).load("summary", trust_remote_code=True)
    assert reward(["a"], ["cat"]) == [pytest.approx(2 * score(model, tiny.ids("a cat")))]


OWN_FAMILY = """
import transformers


class OwnConfig(transformers.LlamaConfig):
    model_type = "own_judge"


class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_judge_of_a_family_of_its_own_is_run_if_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    model, own = tiny.model("llama"), {"AutoConfig": "family.OwnConfig", "AutoModelForCausalLM": "family.OwnModel"}
    folder = with_config(tmp_path, model, model_type="own_judge", auto_map=own)
    (tmp_path / "family.py").write_text(OWN_FAMILY)
    plain = JudgeInstructor(model, tokenizer=tiny.tokenizer())
    assert JudgeInstructor(folder, trust_remote_code=True)(["a"], ["cat"]) == pytest.approx(plain(["a"], ["cat"]))


@pytest.mark.parametrize(
    ("auto_map", "reason"),
    [({"AutoModel": "own.Gated"}, "offers no AutoModelForSequenceClassification"), (None, "head transformers cannot")],
)
def test_a_head_that_cannot_be_built_is_not_called_untrained(tmp_path, auto_map, reason):
    with pytest.raises(UsageError, match=f"is a Gated, .*{reason}.*reward function"):
        RewardModel(with_config(tmp_path, tiny.model("llama").model, architectures=["Gated"], auto_map=auto_map))
