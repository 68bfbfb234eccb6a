"""Tiny encoders, and labels in which cats are good and dogs are bad."""

import json
import random

import torch
import transformers as hf
from tokenizers import processors

from tests import tiny
from tests.scripts.recipes import call, report

BRIEF = ["--bf16", "false", "--report_to", "none", "--disable_tqdm", "true", "--learning_rate", "5e-3"]
BRIEF += ["--num_train_epochs", "3"]


def encoder(folder, auto_class=hf.AutoModel, **changes):
    """A BERT whose tokenizer has no end token, as the real one."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.BertConfig(vocab_size=len(tiny.WORDS), max_position_embeddings=64, **sizes, **changes)
    auto_class.from_config(config).save_pretrained(folder)
    backend = tiny.tokenizer().backend_tokenizer
    frame = [("<s>", tiny.BOS), ("</s>", tiny.EOS)]
    backend.post_processor = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=frame)
    names = {"cls_token": "<s>", "sep_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
    hf.PreTrainedTokenizerFast(tokenizer_object=backend, **names).save_pretrained(folder)
    return str(folder)


def rows(kind, count=80):
    """Neither length nor position tells the label."""
    rng, made = random.Random(0), []
    for prompt in tiny.prompts(count)["prompt"]:
        labels = rng.sample([True, False, rng.random() < 0.5], 3)
        steps = [
            f"{word} {'cat' if label else 'dog'}" for word, label in zip(rng.sample("abcd", 3), labels, strict=True)
        ]
        if kind == "pairs":
            made.append({"prompt": prompt, "chosen": steps[labels.index(True)], "rejected": steps[labels.index(False)]})
        elif kind == "steps":
            made.append({"prompt": prompt, "completions": steps, "labels": labels})
        else:
            spans = [{"start": 7 * at, "end": 7 * at + 5, "label": "dog"} for at in range(3) if not labels[at]]
            made.append({"prompt": prompt, "completion": "\n\n".join(steps), "spans": spans})
    return made


def written(path, table):
    path.write_text("".join(json.dumps(row) + "\n" for row in table))
    return str(path)


def train(folder, model, table, *flags):
    """Runs the recipe into `folder / "reward"`, and gives its report."""
    data = ["--model_name_or_path", model, "--train_file", written(folder / "labels.jsonl", table)]
    call("recipes/reward_model.py", *data, "--output_dir", folder / "reward", *BRIEF, *flags)
    return report(folder / "reward")
