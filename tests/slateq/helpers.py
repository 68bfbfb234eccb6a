"""Tiny logs, environments, text models and trainers."""

import gymnasium as gym
import numpy as np
import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast, PrinterCallback

from trl_ext import SlateQConfig, SlateQTrainer
from trl_ext.callbacks import LearnCallback
from trl_ext.slateq import InterestEvolution

WORDS = ["[PAD]", "[UNK]", "cats", "dogs", "about", "news", "on", "more"]
_TRAINER_ARGUMENTS = {"model", "env", "eval_env", "train_dataset", "eval_dataset", "choice_fn", "processing_class"}
_TRAINER_ARGUMENTS |= {"peft_config", "callbacks"}


def make_trainer(folder, **settings):
    given = {name: settings.pop(name) for name in settings.keys() & _TRAINER_ARGUMENTS}
    for name in ("train_dataset", "eval_dataset"):
        if isinstance(given.get(name), list):
            given[name] = Dataset.from_list(given[name])
    defaults = {"max_steps": 4, "per_device_train_batch_size": 32, "save_strategy": "no", "disable_tqdm": True}
    if "env" in given:
        defaults |= {"learning_starts": 16, "replay_size": 256}
    if not hasattr(given.get("model"), "q_head"):
        defaults["hidden_size"] = 8
    args = SlateQConfig(output_dir=str(folder), **defaults | settings)
    args.is_resolved = True  # values that are worked by hand need the plain defaults, and none chosen for the job
    trainer = SlateQTrainer(args=args, **given)
    trainer.remove_callback(PrinterCallback)
    return trainer


def train(folder, **settings):
    trainer = make_trainer(folder, **settings)
    trainer.train()
    return trainer


def simulator(**settings):
    return InterestEvolution(**{"num_envs": 8, "num_candidates": 5, "slate_size": 2} | settings)


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=tolerance)


class Batches(LearnCallback):
    def __init__(self):
        self.seen = []

    def on_learn_on_batch(self, args, state, control, *, model, batch, result, **kwargs):
        self.seen.append(batch)
        result["rows"] = len(batch["td_error"])


def bait_logs(sessions=64):
    """The user takes whichever item is shown. Bait pays 2 and ends the session; a keeper pays 1, twice at most."""
    rows = []
    for session in range(sessions):
        plan = [["bait"], ["keeper", "bait"], ["keeper", "keeper"], ["keeper", "keeper"]][session % 4]
        for step, item in enumerate(plan):
            rows.append(
                {"session_id": session, "step": step, "user_features": [step], "candidates": ["bait", "keeper"]}
                | {"slate": [item], "clicks": [1], "reward": 2 if item == "bait" else 1}
            )
    return rows


def pet_logs():
    """A user clicks the text that has the query's animal, wherever it stands."""
    rows = []
    for query in ("cats", "dogs"):
        for texts in (["about cats", "about dogs"], ["news on dogs", "news on cats", "more"], ["dogs", "cats"]):
            for order in (texts, texts[::-1]):
                clicks = [int(query in text) for text in order]
                rows.append({"query": query, "slate": order, "item_texts": order, "clicks": clicks})
    return rows


def text_model(kind="bert"):
    """The `model` and `processing_class` of a trainer."""
    sizes = {
        "bert": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16},
        "gpt2": {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0},
        "llama": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16},
        "t5": {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2},
    }
    torch.manual_seed(0)
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return {
        "model": AutoModel.from_config(AutoConfig.for_model(kind, vocab_size=len(WORDS), **sizes[kind])),
        "processing_class": PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]"),
    }


class Kiosk(gym.Env):
    """A user's own environment. Item 0 is always taken and pays 1; sessions end only at a time limit."""

    observation_space = gym.spaces.Dict(
        {"item_ids": gym.spaces.MultiDiscrete([4] * 3), "item_mask": gym.spaces.MultiBinary(3)}
    )
    action_space = gym.spaces.MultiDiscrete([3])

    def _offer(self):
        self.items = np.append(self.np_random.permutation(2), 3)
        return {"item_ids": self.items, "item_mask": np.array([1, 1, 0], np.int8)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._offer(), {}

    def step(self, action):
        assert action[0] != 2, "a masked candidate was shown"
        click = int(self.items[action[0]] == 0)
        return self._offer(), float(click), False, False, {"clicks": [click]}


def kiosk():
    return gym.wrappers.TimeLimit(Kiosk(), 2)
