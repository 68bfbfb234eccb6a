"""Each family of models, held to plain transformers. A sample runs in CI, and all under `make test-matrix`."""

import json
import logging

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig
from transformers.models.falcon.modeling_falcon import FalconLinear
from transformers.pytorch_utils import Conv1D

from tests import tiny
from tests.conformance import architectures, plain
from trl_ext.errors import UsageError
from trl_ext.evaluation import Examiner
from trl_ext.generation.decoding import Decoding
from trl_ext.generation.sampling import beam_search, can_batch_beams, left_pad, sample, token_logps
from trl_ext.models import head
from trl_ext.models.critic import NO_SEPARATE_CRITIC, build_critic
from trl_ext.models.families import REFUSED, adapt
from trl_ext.models.fast import encoders, layers
from trl_ext.models.fast.caches import TurnCache
from trl_ext.models.fast.shortcuts import Shortcut, switched_off
from trl_ext.models.loading import load_policy
from trl_ext.models.positions import max_tokens
from trl_ext.models.precision import hold_as_multiplied
from trl_ext.models.scoring import score
from trl_ext.models.weights import copy_model
from trl_ext.sft.trainer import WarmStartConfig, WarmStartTrainer

IN_CI = ("gemma3", "mamba", "mixtral", "qwen3_5", "t5gemma", "mbart", "gpt_neo", "roberta")
TRAINED_IN_CI = ("gemma3", "llama4_text", "t5gemma")

LONG = tiny.ids("a b c d cat dog a b c yes no")
PROMPTS = [LONG, LONG, LONG, tiny.ids("d c"), tiny.ids("d c"), tiny.ids("cat dog sat. a b")]
DATA = Dataset.from_dict({"prompt": ["a b", "a b c d cat dog a b c", "cat dog sat. a b", "d c b a yes no a"]})
CLOSE = {"atol": 5e-4, "rtol": 0}


def families(in_ci):
    marked = [pytest.param(name, marks=() if name in in_ci else pytest.mark.matrix) for name in architectures.USABLE]
    return pytest.mark.parametrize("name", marked)


def pair(name, **changes):
    """The model as our trainers use it, and an untouched one."""
    ours = architectures.model(name, **changes)
    adapt(ours)
    return ours, architectures.model(name, **changes)


def batch_of(prompts, completions):
    batch = dict(zip(("prompt_ids", "prompt_mask"), left_pad(prompts, tiny.PAD, "cpu"), strict=True))
    rows = [torch.tensor(row) for row in completions]
    masks = [torch.ones_like(row) for row in rows]
    return batch | {"completion_ids": pad_sequence(rows, True), "completion_mask": pad_sequence(masks, True)}


def decoding(**settings):
    return Decoding(**{"max_new_tokens": 6, "pad_id": tiny.PAD, "stop_ids": [tiny.EOS, 16, 17, 18]} | settings)


@pytest.mark.slow
@families(IN_CI)
@torch.no_grad()
def test_sampling_and_scoring_give_the_plain_logps_with_each_shortcut_on_and_off(name, monkeypatch):
    monkeypatch.setattr(encoders, "_CHUNK_TOKENS", {"cpu": 2 * len(LONG)})
    monkeypatch.setattr(head, "_LEAST_TOKENS", 16)
    monkeypatch.setattr(layers, "_LEAST_WEIGHTS", 0)
    monkeypatch.setattr(layers, "_ROWS", range(2, 7))
    (ours, stock), uniforms = pair(name), torch.rand(6, 6, generator=torch.Generator().manual_seed(1))
    off, by_default, expected = switched_off(ours), set(switched_off(ours)), None
    for more in (set(Shortcut), set(), *({each} for each in Shortcut)):
        off.clear()
        off |= by_default | more
        with layers.faster_products(ours):
            samples = sample(ours, PROMPTS, decoding(temperature=2.0), uniforms, with_logps=True)
        if expected is None:
            completions, batch = samples.completion_ids, batch_of(PROMPTS, samples.completion_ids)
            valid = batch["completion_mask"].bool()
            logits = torch.cat([plain.logits(stock, *row) for row in zip(PROMPTS, completions, strict=True)])
            tokens, candidates = batch["completion_ids"][valid], torch.arange(4, 12).expand(*valid.shape, 8)
            expected = (logits / 2).log_softmax(1)[range(len(tokens)), tokens]
            among_few = token_logps(logits, tokens, 2.0, candidates[valid])
        assert samples.completion_ids == completions, more
        results = samples.scores["logps"][:, : valid.shape[1]], score(ours, ours, batch, 2.0).logps
        narrowed = score(ours, ours, batch | {"sampling_mask": candidates}, 2.0).logps
        torch.testing.assert_close(
            [each[valid] for each in (*results, narrowed)], [expected, expected, among_few], **CLOSE
        )


@families((*IN_CI, "llama", "gpt2", "vibevoice_asr"))
@torch.no_grad()
def test_a_cache_that_is_kept_between_turns_gives_the_plain_logps(name):
    (ours, stock), kept = pair(name), TurnCache()
    contexts, uniforms = [LONG[:6], LONG[:6], LONG[3:5], LONG[:1]], torch.rand(3, 4, 2, generator=torch.manual_seed(1))
    # The rows grow unequally, a shared prompt parts, and one row ends early.
    for turn, going_on in enumerate([[0, 1, 2, 3], [0, 2, 3], []]):
        settings = decoding(max_new_tokens=2, temperature=2.0)
        samples = sample(ours, contexts, settings, uniforms[turn, : len(contexts)], with_logps=True, turn_cache=kept)
        for context, ids, logps in zip(contexts, samples.completion_ids, samples.scores["logps"], strict=True):
            expected = (plain.logits(stock, context, ids) / 2).log_softmax(1)[range(len(ids)), ids]
            torch.testing.assert_close(logps[: len(ids)], expected, **CLOSE)
        kept.keep(going_on)
        contexts = [contexts[row] + samples.completion_ids[row] + LONG[row : 2 * row] for row in going_on]


@pytest.mark.slow
@families(IN_CI)
@torch.no_grad()
def test_generation_starts_and_stops_as_generate_does(name):
    ours, stock = pair(name)
    is_encoder_decoder, limits = stock.config.is_encoder_decoder, {"suppress_tokens": [0], "no_repeat_ngram_size": 1}
    # `generate` would give RoBERTa other positions than its own forward pass does.
    stock.register_forward_pre_hook(plain.without_positions, with_kwargs=True)
    for forced in (None, 7) if is_encoder_decoder else (None,):
        own = stock.generation_config
        start = {"decoder_start_token_id": own.decoder_start_token_id, "bos_token_id": own.bos_token_id}
        stock.generation_config = GenerationConfig(forced_bos_token_id=forced, **start | limits)
        ours.generation_config.update(forced_bos_token_id=forced, forced_eos_token_id=9, min_length=99)

        def generated(prompt, stops, beams=1, forced=forced):
            settings = {"max_new_tokens": 6 + bool(forced), "eos_token_id": stops, "pad_token_id": tiny.PAD}
            written = stock.generate(torch.tensor([prompt]), num_beams=beams, use_cache=False, **settings)[0]
            return written[1 + bool(forced) if is_encoder_decoder else len(prompt) :].tolist()

        prompts = PROMPTS[2:4]
        stops = [generated(prompt, None)[place] for prompt, place in zip(prompts, (4, 2), strict=True)]
        greedy = sample(ours, prompts, decoding(temperature=0, stop_ids=stops, constraints=limits), torch.zeros(2, 6))
        assert greedy.completion_ids == [generated(prompt, stops) for prompt in prompts]
        two_beams = decoding(num_beams=2, stop_ids=[tiny.EOS], constraints=limits)
        batches = [prompts] if can_batch_beams(ours) else [[prompt] for prompt in prompts]
        beams = [ids for batch in batches for ids in beam_search(ours, batch, two_beams, "cpu").completion_ids]
        assert beams == [generated(prompt, [tiny.EOS], beams=2) for prompt in prompts]


@families(IN_CI)
@torch.no_grad()
def test_its_limit_is_known_and_rows_that_fill_it_are_read_rightly_in_one_batch(name):
    ours, stock = pair(name)
    words, limit = LONG * 9, max_tokens(ours, "decoder")
    if limit is None:
        assert max_tokens(ours) is None
        limit = 2 * architectures.POSITIONS - 4  # any length will do, and this one is past all of its config's
    else:
        assert architectures.POSITIONS - 2 <= limit <= architectures.POSITIONS
    if stock.config.is_encoder_decoder:
        batch = batch_of([words[:limit], words[:2]], [words[:2], words[: limit - 1]])
    else:
        batch = batch_of([words[: limit - 2], words[:2]], [words[:2], words[: limit - 2]])
    logps = score(ours, ours, batch, 1.0).logps[batch["completion_mask"].bool()]
    torch.testing.assert_close(logps, plain.batch_logps(stock, batch), atol=2e-3, rtol=0)


def adapter_for(model):
    """LoRA on the linear layers of its text model, but for the head, routers, and those that a mixer reads directly."""
    kinds = (torch.nn.Linear, Conv1D, FalconLinear)
    targets = [
        path
        for path, module in model.named_modules()
        if type(module) in kinds and module is not model.get_output_embeddings()
        if not path.endswith(("out_proj", "dt_proj", "gate", "router", "router.classifier"))
    ]
    return LoraConfig(r=2, target_modules=targets)


@families(TRAINED_IN_CI)
@pytest.mark.parametrize("variant", ["value_head", "lora_and_separate_critic"])
@pytest.mark.slow
def test_it_trains_and_all_that_it_learns_is_saved_and_resumed(name, variant, tmp_path, caplog):
    folder = tiny.saved(tmp_path / "start", architectures.model(name))
    stock, has_adapter = load_policy(folder).eval(), variant != "value_head"
    critic_name = folder if has_adapter and stock.config.model_type not in NO_SEPARATE_CRITIC else None
    if has_adapter and not critic_name:
        with pytest.raises(UsageError, match="cannot be a separate critic"):
            build_critic(stock, folder, folder, False)

    def trainer(output):
        return tiny.trainer(
            tmp_path / output,
            folder,
            lambda completion_ids, **_: [sum(row) % 7 / 7 for row in completion_ids],
            DATA,
            given={"peft_config": adapter_for(stock)} if has_adapter else {},
            critic_model_name_or_path=critic_name,
            generation_kwargs={"suppress_tokens": [tiny.PAD]},
            **{"max_steps": 3, "learning_rate": 1e-3, "save_strategy": "steps", "save_steps": 2, "top_k": 0},
            **{"per_device_train_batch_size": 4, "use_kl_in_reward": True},
        )

    run, updates = trainer("run"), []
    score_policy, before = run._models.score_policy, tiny.weights(run.model)
    run._models.score_policy = lambda *args: updates.append(score_policy(*args)) or updates[-1]
    with caplog.at_level(logging.WARNING):
        run.train()
    assert "shortcut is off" not in caplog.text

    first = run.batches[0]
    valid, expected = first["completion_mask"].bool(), plain.batch_logps(stock, first).detach()
    for logps in (first["old_per_token_logps"], first["ref_per_token_logps"], updates[0].logps.detach()):
        torch.testing.assert_close(logps[valid], expected, **CLOSE)
    moved = tiny.changed(before, tiny.weights(run.model))
    assert any(not key.startswith("critic.") and ".critic." not in key for key in moved)
    assert any(("critic.backbone" if critic_name else "critic.head") in key for key in moved)

    resumed = trainer("resumed")
    resumed.train(str(tmp_path / "run" / "checkpoint-2"))
    assert not tiny.changed(tiny.weights(run.model), tiny.weights(resumed.model))

    if name == "youtu":  # transformers zeroes this row whenever it loads the family
        run.model.get_input_embeddings().weight.data[tiny.PAD] = 0
    saved = str(tmp_path / "run" / "checkpoint-3")
    loaded = load_policy(saved).eval()
    critic = build_critic(loaded, saved, saved if critic_name else None, False).eval()
    with torch.no_grad():
        trained = score(run.model.eval(), run.model, first, 1.0, critic=run._models.critic)
        torch.testing.assert_close(vars(score(loaded, loaded, first, 1.0, critic=critic)), vars(trained), **CLOSE)
    learned = {key: weight for key, weight in tiny.weights(run.model, without_critic=True).items() if key in moved}
    assert not tiny.changed(learned, tiny.weights(loaded))


@families(TRAINED_IN_CI)
def test_the_supervised_loss_is_the_plain_one(name, tmp_path):
    model, stock = architectures.model(name), architectures.model(name)
    if model.config.is_encoder_decoder:
        model.generation_config.forced_bos_token_id = stock.generation_config.forced_bos_token_id = 7
    rows = DATA.add_column("summary", ["cat sat. dog ran.", "yes", "no no", "dog"])
    args = WarmStartConfig(str(tmp_path), max_completion_length=8, bf16=False, report_to="none")
    run = WarmStartTrainer(model, args, rows, Examiner(reference_column="summary"), processing_class=tiny.tokenizer())
    pairs = [(tiny.ids(row["prompt"]), [*tiny.ids(row["summary"]), tiny.EOS]) for row in rows]
    expected = -plain.batch_logps(stock, batch_of(*zip(*pairs, strict=True))).mean()
    torch.testing.assert_close(run.compute_loss(model.eval(), run.data_collator(list(rows))), expected, **CLOSE)


@pytest.mark.parametrize("name", sorted(REFUSED))
def test_a_family_that_cannot_work_is_refused_by_name_before_its_weights_are_loaded(name, tmp_path):
    needed = {"gemma4_assistant": {"text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}}}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": name} | needed.get(name, {})))
    with pytest.raises(UsageError, match=f'family "{name}" cannot be used'):
        tiny.trainer(tmp_path / "run", str(tmp_path))


@families(IN_CI)
@torch.no_grad()
def test_a_reference_that_is_held_in_bf16_scores_exactly_as_under_autocast(name):
    if name in ("dbrx", "xmod"):
        pytest.skip("transformers' own model fails under a CPU's autocast")
    model, _ = pair(name)
    reference, batch = copy_model(model), batch_of(PROMPTS, [tiny.ids("a b c")] * len(PROMPTS))
    hold_as_multiplied(reference, model, torch.bfloat16)
    with torch.autocast("cpu"):
        assert score(reference, reference, batch, 1.0).logps.equal(score(model, model, batch, 1.0).logps)
