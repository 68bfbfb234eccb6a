"""TRL's own vLLM code, over a stand-in for the engine and the server. No real vLLM runs here."""

import itertools
from unittest.mock import patch

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import Qwen3_5Config, Qwen3_5ForConditionalGeneration, TrainerCallback

from tests import tiny, vllm_stand_in
from tests.vllm_stand_in import engine_of, largest_gap
from trl_ext import PPOTrainer
from trl_ext.errors import UsageError
from trl_ext.ppo import Step
from trl_ext.scripts.text_run import train_and_report

CAT, DOG, SAT = tiny.ids("cat dog sat.")
SLEEPING, SERVER = {"vllm_enable_sleep_mode": True}, {"vllm_mode": "server"}
MODES = pytest.mark.parametrize("mode", [{}, SLEEPING, SERVER], ids=["colocate", "sleeping", "server"])
ROUNDING = 1e-4


@pytest.fixture(autouse=True)
def _stand_in():
    with vllm_stand_in.installed():
        yield


def sum_of_ids(completion_ids, **_):
    return [sum(row) / 10 for row in completion_ids]


def build(folder, rewards=sum_of_ids, **options):
    return tiny.without_self_check(tiny.trainer(folder, "llama", rewards, use_vllm=True, **options))


def trained(folder, **options):
    run = build(folder, **options)
    run.train()
    return run


# Weights, and sleep


@pytest.mark.parametrize("mode", [{}, SERVER], ids=["colocate", "server"])
@pytest.mark.parametrize("setup", ["value head", "separate critic", "lora"])
def test_vllm_samples_from_the_present_policy_and_gets_no_critic(tmp_path, mode, setup):
    critic = tiny.saved(tmp_path / "critic", tiny.model("llama", seed=1)) if setup == "separate critic" else None
    given = {"peft_config": tiny.lora("llama")} if setup == "lora" else {}
    options = {"use_kl_loss": True, "critic_model_name_or_path": critic, "temperature": 0.7, "num_generations": 2}
    run = trained(tmp_path / "run", given=given, **options, **mode)
    assert engine_of(run).loaded == 2 * list(tiny.weights(tiny.model("llama")))
    assert largest_gap(run.batches) < ROUNDING
    assert tiny.changed(tiny.weights(tiny.model("llama")), tiny.weights(engine_of(run).model))


class Turns:
    """One to three of them, by the seed. The rows of a group are told different things."""

    openings = itertools.cycle("abc")

    def reset(self, seed, **row):
        self.left = 1 + seed % 3
        return " " + next(self.openings)

    def step(self, text):
        self.left -= 1
        return Step("yes no", text.count("cat"), done=not self.left)


def test_it_wakes_once_for_all_turns_of_a_rollout_and_sleeps_through_the_update(tmp_path):
    run = trained(tmp_path, given={"environment_factory": Turns}, **SLEEPING)
    rollout = ["wake weights", "sync", "wake kv_cache", "generate", "generate", "generate", "sleep"]
    assert engine_of(run).events == ["sleep", *rollout, *rollout]


def test_it_sleeps_after_an_error_and_trl_knows_it(tmp_path):
    def fails(prompts, trainer):
        raise KeyError

    run = build(tmp_path, given={"rollout_func": fails}, **SLEEPING)
    with pytest.raises(KeyError):
        run.train()
    assert engine_of(run).events[-1] == "sleep"
    engine_of(run).events.clear()
    run.vllm_generation.generate([[CAT]], None, 1)
    assert engine_of(run).events[:4] == ["wake weights", "sync", "wake kv_cache", "generate"]


@pytest.mark.parametrize("with_logps", [True, False])
def test_a_rollout_func_finds_it_awake(tmp_path, with_logps):
    def rollout(prompts, trainer):
        ids = [tiny.ids(prompt) for prompt in prompts]
        trainer.vllm_generation.generate(ids[:1], None, 1)
        _, completions, logps, *_ = trainer.vllm_generation.generate(ids, None, 1)
        logps = [[top[0] for top in row] for row in logps] if with_logps else None
        return {"prompt_ids": ids, "completion_ids": completions, "logprobs": logps}

    run = trained(tmp_path, given={"rollout_func": rollout}, **SLEEPING)
    assert engine_of(run).events.count("sync") == 2 and engine_of(run).asleep
    assert not with_logps or largest_gap(run.batches) < ROUNDING
    assert run.batches[0]["sampling_per_token_logps"][:, 0].isnan().all() != with_logps


@pytest.mark.slow
@pytest.mark.parametrize("mode", [{}, SLEEPING], ids=["colocate", "sleeping"])
def test_a_resumed_run_samples_as_the_whole_one(tmp_path, mode):
    whole = trained(tmp_path / "whole", save_strategy="steps", save_steps=1, **mode)
    resumed = build(tmp_path / "resumed", **mode)
    resumed.train(str(tmp_path / "whole" / "checkpoint-1"))
    assert not tiny.changed(tiny.weights(whole.model), tiny.weights(resumed.model))


def test_it_gets_weights_that_are_loaded_without_a_step(tmp_path):
    options = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "reward", "learning_rate": 0.1}
    steps = iter(range(100))
    run = build(
        tmp_path,
        rewards=lambda prompts, **_: [-next(steps)] * len(prompts),
        given={"eval_dataset": tiny.prompts(2)},
        **options,
    )

    class SamplesAtEachSave(TrainerCallback):
        def on_save(self, *_, **__):
            run.generate(["a"])

    run.add_callback(SamplesAtEachSave())
    run.train()
    assert run.state.best_global_step == 0
    run.generate(["a"])
    assert not tiny.changed(tiny.weights(engine_of(run).model), tiny.weights(run.model))


def test_the_seed_decides_what_it_samples(tmp_path):
    def drawn(seed):
        run = build(tmp_path, seed=seed)
        own = torch.rand(1).item()
        before = np.random.get_state()[1].tolist(), np.random.get_state()[2]
        calls = [[each.ids for each in run.generate(["a"] * 4)] for _ in range(2)]
        assert calls[0] != calls[1] and len(set(map(tuple, calls[0]))) > 1
        assert (np.random.get_state()[1].tolist(), np.random.get_state()[2]) == before
        return calls, own

    first, again, other = drawn(1), drawn(1), drawn(2)
    assert first == again and first[0] != other[0] and first[1] != other[1]


# Episodes, candidates, and a loop of the user's own


@pytest.mark.slow
@MODES
@pytest.mark.parametrize(("keep_history", "top_k"), [(True, 0), (True, 3), (False, 3)])
def test_episodes_keep_vllms_probabilities_on_their_own_tokens(tmp_path, mode, keep_history, top_k):
    options = {"keep_history": keep_history, "top_k": top_k, "num_generations": 2, "max_completion_length": 2}
    run = trained(tmp_path, given={"environment_factory": Turns}, **options, **mode)
    batch = run.batches[0]
    assert (batch["completion_mask"] - batch["policy_mask"]).sum(1).unique().numel() > 1
    assert ("sampling_mask" in batch) == bool(top_k) and largest_gap(run.batches) < ROUNDING


def test_tools_are_called_on_what_vllm_writes(tmp_path, monkeypatch):
    call = '<tool_call>{"name":"double","arguments":{"number":4}}</tool_call>'
    words = [call if word == "dog" else "8" if word == "no" else word for word in tiny.WORDS]
    complete = vllm_stand_in.Engine._complete

    def scripted(self, prompt, params):
        token = CAT if words.index("8") in prompt else DOG
        return complete(self, prompt, params | {"allowed_token_ids": [token], "max_tokens": 1})

    def double(number: int) -> int:
        """Doubles.

        Args:
            number: Any.
        """
        return 2 * number

    def reward(completions, **_):
        seen.extend(completions)
        return [0.0] * len(completions)

    seen = []
    monkeypatch.setattr(vllm_stand_in.Engine, "_complete", scripted)
    data = Dataset.from_dict({"prompt": [[{"role": "user", "content": "a"}]] * 8})
    given = {"tools": [double], "processing_class": tiny.tokenizer(words, chat=True)}
    stops = {"stop_token_ids": [CAT, DOG]}
    trained(tmp_path, rewards=reward, data=data, given=given, max_steps=1, generation_kwargs=stops)
    assert [(each["role"], each["content"]) for each in seen[0][1:]] == [("tool", "8"), ("assistant", "cat")]


def looping(folder, **options):
    recorder, args = tiny.Recorder(), tiny.arguments(folder, use_vllm=True, **options)
    run = PPOTrainer(tiny.model("llama"), args=args, processing_class=tiny.tokenizer(), callbacks=[recorder])
    return tiny.without_self_check(run), recorder.batches


@pytest.mark.parametrize(("mode", "syncs"), [({"top_k": 3}, 2), (SLEEPING, 4), (SERVER, 2)])
def test_generate_and_step(tmp_path, mode, syncs):
    (run, batches), prompts = looping(tmp_path, **mode), ["a", "b c"] * 4
    for _ in range(2):
        run.generate(["d"])
        run.step(prompts, run.generate(prompts), list(range(8)))
    assert largest_gap(batches) < ROUNDING and engine_of(run).events.count("sync") == syncs


def test_text_that_vllm_did_not_write_is_learned_from_in_full(tmp_path):
    def learned(folder, **options):
        run, _ = looping(folder, optim="sgd", **options)
        run.step(["a"] * 8, ["cat sat.", "dog"] * 4, [1, 0] * 4)
        return tiny.weights(run.model)

    uncorrected = learned(tmp_path / "uncorrected", vllm_importance_sampling_correction=False)
    torch.testing.assert_close(learned(tmp_path / "corrected"), uncorrected)


def test_prompts_leave_a_completion_room_in_its_context(tmp_path):
    with pytest.raises(UsageError, match="up to about 2 tokens, and the limit is 1"):
        build(tmp_path, vllm_max_model_length=5)
    with pytest.raises(UsageError, match="vllm_max_model_length=8 has no room"):
        build(tmp_path, vllm_max_model_length=8, max_prompt_length=5)
    run = trained(tmp_path, given={"environment_factory": Turns}, vllm_max_model_length=14, max_steps=1)
    assert 3 < max(len(prompt) for prompts, _ in engine_of(run).requests for prompt in prompts) <= 10


@pytest.mark.parametrize(
    ("options", "length"),
    [
        ({"max_prompt_length": 6}, 10),
        ({"max_prompt_length": 6, "vllm_max_model_length": 12}, 12),
        ({"max_prompt_length": 10**6}, tiny.config("llama").max_position_embeddings),
        ({}, tiny.config("llama").max_position_embeddings),
        ({"given": {"environment_factory": Turns}}, None),
    ],
)
def test_a_colocated_engine_is_sized_from_the_runs_limits(tmp_path, options, length):
    run = build(tmp_path, **options)
    assert engine_of(run).max_model_len == length
    assert run.args.vllm_max_model_length == options.get("vllm_max_model_length")


@pytest.mark.parametrize(("words", "length"), [(3, 4096), (5000, 5004)])
def test_with_no_limit_on_prompts_an_engine_is_sized_from_the_data(tmp_path, words, length):
    model = tiny.saved(tmp_path / "model", tiny.model("llama", max_position_embeddings=2**17))
    data = Dataset.from_dict({"prompt": ["a"] * 7 + ["b " * words]})
    run = tiny.without_self_check(tiny.trainer(tmp_path / "run", model, data=data, use_vllm=True))
    assert engine_of(run).max_model_len == length
    with pytest.raises(UsageError, match=f"need 6004 tokens, and vLLM was started for {length}"):
        run.generate(["a " * 6000])


@pytest.mark.parametrize(("mode", "ends"), [({}, 0), (SERVER, 1)], ids=["colocate", "server"])
def test_a_recipe_leaves_the_process_groups_to_a_colocated_engine(tmp_path, mode, ends):
    run = build(tmp_path, given={"eval_dataset": tiny.prompts(4)}, max_steps=1, **mode)
    with patch.object(run.accelerator, "end_training") as end_training:
        train_and_report(run, None, ())
    assert end_training.call_count == ends


def test_the_text_half_of_a_model_is_sent_under_the_names_in_its_checkpoint(tmp_path):
    text = {"vocab_size": len(tiny.WORDS), "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64, "layer_types": ["full_attention"]}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 16}
    whole = Qwen3_5ForConditionalGeneration(Qwen3_5Config(text_config=text, vision_config=vision))
    run = tiny.trainer(tmp_path / "run", tiny.saved(tmp_path / "model", whole), use_vllm=True)
    with patch.object(engine_of(run), "load_weights") as load_weights:
        run.send_weights_to_vllm()
    sent = {name for call in load_weights.call_args_list for name, _ in call.args[0]}
    assert sent == {name for name in load_file(tmp_path / "model" / "model.safetensors") if ".visual." not in name}


# Options


@pytest.mark.slow
@pytest.mark.parametrize("mode", [{}, SERVER], ids=["colocate", "server"])
@pytest.mark.parametrize(
    ("given", "ends"),
    [
        ({"stop_token_ids": [SAT]}, {SAT, tiny.EOS}),
        ({"eos_token_id": SAT}, {SAT}),
        ({"stop": "at."}, {SAT, tiny.EOS}),
        ({"stop_strings": ["w", "x", "z", "q", "sat."], "include_stop_str_in_output": True}, {SAT, tiny.EOS}),
    ],
)
def test_a_completion_that_ends_on_a_stop_is_not_cut_off(tmp_path, mode, given, ends):
    others = [token for token in range(len(tiny.WORDS)) if token not in (CAT, SAT, tiny.EOS)]
    run, _ = looping(tmp_path, generation_kwargs=given | {"suppress_tokens": others}, **mode)
    completions = run.generate(["a"] * 24)
    assert {each.ids[-1] for each in completions if not each.is_cut_off} == ends
    for each in completions:
        assert not ends & {*each.ids[:-1]} and each.text.endswith("sat.") == (each.ids[-1] == SAT)
        assert not each.is_cut_off or (len(each.ids) == 4 and each.ids[-1] not in ends)
    assert (
        SAT in run._local.generator.fitted(run.args.eval_decoding, "a").stop_ids or run.args.eval_decoding.stop_strings
    )


@pytest.mark.parametrize("mode", [{}, SERVER], ids=["colocate", "server"])
def test_limits_reach_vllm_under_its_own_names(tmp_path, mode):
    given = {"min_new_tokens": 9, "suppress_tokens": [4], "bad_words_ids": [[5]], "logit_bias": {str(CAT): 50}}
    given |= {"frequency_penalty": 0.5, "bad_words": ["um"]}
    run, _ = looping(tmp_path, generation_kwargs=given, **mode)
    assert run.generate(["a"])[0].ids == [CAT] * 4
    expected = {"min_tokens": 4, "logit_bias": {CAT: 50, 4: -100, 5: -100}, "bad_words": ["um"]}
    expected |= {"frequency_penalty": 0.5, "presence_penalty": 0}
    assert {name: engine_of(run).requests[0][1][name] for name in expected} == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"no_repeat_ngram_size": 2}, "no_repeat_ngram_size, which use_vllm refuses: vLLM has no such"),
        ({"temperature": 0.5}, "Set the option of that name"),
        ({"seed": 1}, "seed, .* would be the same"),
        ({"skip_special_tokens": True}, "skip_special_tokens, which use_vllm refuses"),
        ({"stop": "a", "stop_strings": "b"}, "stop and stop_strings, which mean the same"),
        ({"bad_words_ids": [[4, 5]]}, "as text, in bad_words"),
        ({"stop_token_ids": 5}, r"stop_token_ids=5.*\[5, 8\]"),
        ({"stop_token_ids": [16]}, "the token 16 in stop_token_ids"),
        ({"logit_bias": {"16": 1}}, "the token 16 in logit_bias"),
        ({"logit_bias": {"cat": 1}}, "Give token ids"),
        ({"presence_penalty": 3}, "from -2 to 2"),
        ({"bad_words": "um"}, "Give texts"),
        ({"structured_outputs": "a|b"}, "Give a mapping"),
        ({"structured_outputs": {"regex": "a"}, "eos_token_id": 4}, "Use stop_token_ids"),
        ({"allowed_token_ids": [4]}, "Set top_k"),
        ({"suppress_tokens": list(range(1025))}, "vLLM takes 1024"),
        ([], "is not a mapping"),
    ],
)
def test_what_vllm_cannot_do_is_refused_by_name(tmp_path, given, message):
    with pytest.raises(UsageError, match=message):
        build(tmp_path, generation_kwargs=given, top_k=3 * ("structured_outputs" in given))


def test_a_temperature_that_vllm_would_not_use_is_refused(tmp_path):
    for temperature in (0.005, 2.5):
        with pytest.raises(UsageError, match="out of vLLM's range"):
            tiny.arguments(tmp_path, use_vllm=True, temperature=temperature)


def test_two_grammars_are_refused(tmp_path):
    """TRL's colocated engine would follow the one, and its server the other."""
    options = {"generation_kwargs": {"structured_outputs": {"regex": "a"}}, "vllm_structured_outputs_regex": "b"}
    with pytest.raises(UsageError, match="Keep one of them"):
        tiny.arguments(tmp_path, use_vllm=True, top_k=3, **options)


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, on adapting tied layers
def test_an_adapter_on_one_of_two_tied_layers_is_refused(tmp_path):
    given = {"peft_config": LoraConfig(target_modules=["embed_tokens"], task_type="CAUSAL_LM")}
    with pytest.raises(UsageError, match="vLLM keeps them tied"):
        tiny.trainer(tmp_path, tiny.model("llama", tie_word_embeddings=True), given=given, use_vllm=True)
