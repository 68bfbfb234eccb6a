"""Tiny random models on a word-level vocabulary, and short real training runs of them."""

import torch
import transformers as hf
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from trl_ext import PPOConfig, PPOTrainer
from trl_ext.callbacks import LearnCallback

WORDS = ["<pad>", "<s>", "</s>", "<unk>", "a", "b", "c", "d", "cat", "dog", "sat.", "ran.", "user", "bot", "yes", "no"]
PAD, BOS, EOS = 0, 1, 2
KINDS = ["gpt2", "llama", "t5", "bart"]
CHAT_TEMPLATE = (
    "<s> {% for m in messages %}{{ 'bot' if m.role == 'assistant' else 'user' }} {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}bot{% endif %}"
)


def ids(text):
    return [WORDS.index(word) for word in text.split()]


def tokenizer(words=WORDS, adds_bos=False, chat=False, pad="<pad>"):
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        pad_token=pad,
        chat_template=CHAT_TEMPLATE if chat else None,
        model_input_names=["input_ids", "attention_mask"],
    )


def config(kind, dropout=0.0, **changes):
    shared = {"vocab_size": len(WORDS), "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS} | changes
    if kind == "gpt2":
        rates = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), dropout)
        return hf.GPT2Config(n_embd=32, n_layer=1, n_head=2, n_positions=192, **rates, **shared)
    if kind == "llama":
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        return hf.LlamaConfig(attention_dropout=dropout, **sizes, **shared)
    if kind == "t5":
        sizes = {"d_model": 32, "d_ff": 32, "d_kv": 16, "num_layers": 1, "num_heads": 2}
        return hf.T5Config(dropout_rate=dropout, decoder_start_token_id=PAD, **sizes, **shared)
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
    }
    rates = dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), dropout)
    return hf.BartConfig(d_model=32, max_position_embeddings=192, init_std=0.2, **sizes, **rates, **shared)


def auto_class(kind):
    return hf.AutoModelForSeq2SeqLM if kind in ("t5", "bart") else hf.AutoModelForCausalLM


def model(kind="gpt2", seed=0, **changes):
    torch.manual_seed(seed)
    return auto_class(kind).from_config(config(kind, **changes)).eval()


def classifier(kind="gpt2", seed=0, labels=1, **changes):
    torch.manual_seed(seed)
    return hf.AutoModelForSequenceClassification.from_config(config(kind, num_labels=labels, **changes)).eval()


def saved(folder, built, **tokenizer_options):
    built.save_pretrained(folder)
    tokenizer(**tokenizer_options).save_pretrained(folder)
    return str(folder)


def lora(kind="gpt2", **changes):
    targets = {"gpt2": ["c_attn"], "t5": ["q", "v"]}.get(kind, ["q_proj", "v_proj"])
    task = "SEQ_2_SEQ_LM" if kind in ("t5", "bart") else "CAUSAL_LM"
    return LoraConfig(r=4, target_modules=targets, task_type=task, fan_in_fan_out=kind == "gpt2", **changes)


def prompts(count=16):
    """Distinct prompts of several lengths."""
    texts = [" ".join("abcd"[int(digit)] for digit in _base4(row)) for row in range(count)]
    return Dataset.from_dict({"prompt": texts, "summary": ["cat sat. dog ran."] * count})


def _base4(number):
    return (_base4(number // 4) if number > 3 else "") + str(number % 4)


def cat_share(completion_ids, **_):
    """The simple reward: about 1/16 by chance, and 1 for four cats."""
    return [row.count(WORDS.index("cat")) / 4 for row in completion_ids]


def arguments(output_dir, **options):
    defaults = {"max_steps": 2, "max_completion_length": 4, "learning_rate": 1e-2, "lr_scheduler_type": "constant"}
    quiet = {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, "bf16": False}
    config = PPOConfig(str(output_dir), **defaults | quiet | options)
    config.is_resolved = True  # values that are worked by hand need the plain defaults, and none chosen for the job
    return config


class Recorder(LearnCallback):
    def __init__(self):
        self.batches = []

    def on_learn_on_batch(self, args, state, control, *, model, batch, result, **kwargs):
        self.batches.append({key: value.to("cpu", copy=True) for key, value in batch.items()})


def trainer(output_dir, policy="gpt2", rewards=cat_share, data=None, callbacks=(), given=None, **options):
    """`given` holds further arguments of the trainer, and `options` those of its config. See `.batches` after a run."""
    recorder = Recorder()
    built = PPOTrainer(
        model=model(policy) if policy in KINDS else policy,
        reward_funcs=rewards,
        args=arguments(output_dir, **options),
        train_dataset=prompts() if data is None else data,
        callbacks=[*callbacks, recorder],
        **{"processing_class": tokenizer()} | (given or {}),
    )
    built.remove_callback(hf.PrinterCallback)
    built.batches = recorder.batches
    return built


def trained(*args, **kwargs):
    built = trainer(*args, **kwargs)
    built.train()
    return built


def without_self_check(built):
    """For counting a run's own forward passes."""
    built._local.generator.is_checked = True
    return built


def scripted(*completions, env_masks=None):
    """Trainer arguments under which row i of every rollout is completion i, in turn."""

    def rollout(prompts, trainer):
        rows = [index % len(completions) for index in range(len(prompts))]
        result = {"prompt_ids": [ids(prompt) for prompt in prompts], "logprobs": None}
        masks = {"env_mask": [env_masks[row] for row in rows]} if env_masks else {}
        return result | masks | {"completion_ids": [ids(completions[row]) for row in rows]}

    return {"rollout_func": rollout}


def row_of(batch, text, key):
    """`batch[key]` on the tokens of the completion `text`."""
    rows = zip(batch["completion_ids"], batch["completion_mask"], batch[key], strict=True)
    return next(values[mask.bool()].tolist() for row, mask, values in rows if row[mask.bool()].tolist() == ids(text))


def logged(built, name):
    return [entry[name] for entry in built.state.log_history if name in entry]


def weights(module, without_critic=False):
    named = module.named_parameters()
    return {
        name: value.detach().to("cpu", copy=True) for name, value in named if not (without_critic and "critic" in name)
    }


def changed(before, after):
    return {name for name in before if not torch.equal(before[name], after[name])}
