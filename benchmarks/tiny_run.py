"""A model and data small enough to run the summarization recipe many times."""

import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast, T5Config, T5ForConditionalGeneration

from trl_ext.data.sample import workshop_notes


def recipe_flags(folder: Path, width: int = 64) -> list[str]:
    """Write both into `folder`, and return the flags for a run that keeps every kind of state."""
    notes = workshop_notes(24)
    backend = Tokenizer(models.WordLevel(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    texts = [*notes["document"], *notes["summary"]]
    backend.train_from_iterator(texts, trainers.WordLevelTrainer(special_tokens=["<pad>", "</s>", "<unk>"]))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="</s>", unk_token="<unk>"
    )
    torch.manual_seed(0)
    sizes = {"d_model": width, "d_ff": 2 * width, "d_kv": 16, "num_layers": 2, "num_heads": 2}
    model = T5ForConditionalGeneration(T5Config(vocab_size=len(tokenizer), decoder_start_token_id=0, **sizes))
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in notes))
    options = {
        **{"model_name_or_path": folder / "model", "train_file": folder / "rows.jsonl", "report_to": "none"},
        **{"max_completion_length": 8, "kl_ctrl": "adaptive", "standardize_rewards": True, "bf16": False},
        **{"nlpo_top_p": 0.9, "nlpo_refresh_rollouts": 2, "eval_strategy": "no"},
    }
    return [str(part) for name, value in options.items() for part in (f"--{name}", value)]
