"""Several turns: what is read, what is trained on, and where each reward lands."""

import json
from statistics import mean

import pytest
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from tests import processes, tiny
from trl_ext import PPOTrainer
from trl_ext.errors import UsageError
from trl_ext.models.fast.caches import TurnCache
from trl_ext.models.fast.shortcuts import Shortcut, switched_off
from trl_ext.ppo import Step
from trl_ext.ppo.batches import split_turns
from trl_ext.rewards import Instructor

ONLY_CAT = {"suppress_tokens": [id_ for id_, word in enumerate(tiny.WORDS) if word != "cat"]}
CAT_THEN_STOP = {
    "suppress_tokens": [id_ for id_, word in enumerate(tiny.WORDS) if word not in ("cat", "</s>")],
    "min_new_tokens": 1,
    "no_repeat_ngram_size": 0,
    "bad_words_ids": [tiny.ids("cat cat")],
}


class Countdown:
    """Pays 1, 2, 3 for three turns, whatever is said."""

    def reset(self, seed, **row):
        self.turn = 0
        return "a"

    def step(self, text):
        self.turn += 1
        return Step("b c", self.turn, self.turn == 3, {"last": self.turn, "never": None}, {"heard": text})


def played(folder, environment=Countdown, policy="gpt2", rewards=None, given=None, **options):
    data = options.pop("data", Dataset.from_dict({"goal": list(range(32))}))
    given = {"environment_factory": environment} | (given or {})
    return tiny.trained(folder, policy, rewards, data, given=given, **{"max_steps": 1} | options)


def words(batch, key="completion_ids", row=0):
    return " ".join(tiny.WORDS[id_] for id_ in batch[key][row])


def test_each_turn_is_paid_on_its_last_token_and_credit_skips_the_other_speaker(tmp_path):
    run = played(tmp_path, generation_kwargs=CAT_THEN_STOP, gamma=0.5, lam=1.0)
    batch = run.batches[0]
    assert (words(batch, "prompt_ids"), words(batch)) == ("a", "cat </s> b c cat </s> b c cat </s>")
    assert batch["tool_mask"][0].tolist() == [1, 1, 0, 0, 1, 1, 0, 0, 1, 1]
    assert batch["token_rewards"][0].tolist() == [0, 1, 0, 0, 0, 2, 0, 0, 0, 3]
    assert batch["returns"][0].tolist() == [0.84375, 1.6875, 0, 0, 1.375, 2.75, 0, 0, 1.5, 3]
    logged = {name: tiny.logged(run, name) for name in ("reward", "turns", "env/last", "env/never")}
    assert logged == {"reward": [6], "turns": [3], "env/last": [3], "env/never": []}
    assert tiny.logged(run, "completions/clipped_ratio") == [0]


def test_a_chat_gets_each_observation_as_the_users_message(tmp_path):
    data = Dataset.from_dict({"prompt": [[{"role": "user", "content": "d "}]] * 8})
    chat = {"processing_class": tiny.tokenizer(chat=True)}
    batch = played(tmp_path, data=data, given=chat, generation_kwargs=CAT_THEN_STOP, max_turns=2).batches[0]
    assert words(batch, "prompt_ids") == "<s> user d a </s> bot"
    assert words(batch) == "cat </s> user b c </s> bot cat </s>"


def test_a_chats_turn_that_is_cut_off_is_closed_by_untrained_tokens(tmp_path):
    data = Dataset.from_dict({"prompt": [[{"role": "user", "content": ""}]] * 8})
    chat = {"processing_class": tiny.tokenizer(chat=True)}
    run = played(tmp_path, data=data, given=chat, generation_kwargs=ONLY_CAT, max_completion_length=1, max_turns=2)
    assert words(run.batches[0]) == "cat </s> user b c </s> bot cat"
    assert run.batches[0]["tool_mask"][0].tolist() == [1, 0, 0, 0, 0, 0, 0, 1]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "keep_history"), [("gpt2", True), ("llama", False), ("t5", False)])
def test_the_sampled_ids_are_scored_in_the_context_that_they_were_sampled_in(tmp_path, kind, keep_history):
    run = played(tmp_path, policy=kind, keep_history=keep_history, use_kl_loss=True, steps_per_generation=2)
    batch, model = run.batches[0], tiny.model(kind)
    ids, own = batch["completion_ids"][0].tolist(), batch["tool_mask"][0].tolist()
    expected, read, written = [], tiny.ids("a"), []
    for token, is_own in zip(ids[: int(batch["completion_mask"][0].sum())], own, strict=False):
        if not is_own:
            read, written = ((read + written if keep_history else []) if written else read) + [token], []
            continue
        inputs = (
            {"input_ids": read, "decoder_input_ids": [0, *written]} if kind == "t5" else {"input_ids": read + written}
        )
        logits = model(**{name: torch.tensor([value]) for name, value in inputs.items()}).logits
        expected.append(logits[0, -1].log_softmax(0)[token].item())
        written.append(token)
    assert batch["ref_per_token_logps"][0][batch["tool_mask"][0].bool()].tolist() == pytest.approx(expected, abs=1e-5)
    assert tiny.logged(run, "approx_kl") == pytest.approx([0], abs=1e-6)


@given(st.lists(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 4)), min_size=1, max_size=4), min_size=1))
def test_splitting_gives_back_each_turn_with_its_prompt(episodes):
    counter = iter(range(1, 10**6))
    turns = [[[[next(counter) for _ in range(size)] for size in sizes] for sizes in episode] for episode in episodes]
    rest = [[(id_, side) for pair in row for side in (0, 1) for id_ in pair[side]][len(row[0][0]) :] for row in turns]

    def padded(rows, side="right"):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, padding_side=side)

    batch = {"prompt_ids": padded([row[0][0] for row in turns], "left")}
    batch["completion_ids"] = padded([[id_ for id_, _ in row] for row in rest])
    batch |= {f"{name}_mask": batch[f"{name}_ids"] > 0 for name in ("prompt", "completion")}
    split = split_turns(batch | {"policy_mask": padded([[side for _, side in row] for row in rest])})
    for side, name in enumerate(("prompt", "completion")):
        found = [
            ids[mask.bool()].tolist() for ids, mask in zip(split[f"{name}_ids"], split[f"{name}_mask"], strict=True)
        ]
        assert found == [pair[side] for row in turns for pair in row]


class Delayed:
    """The first turn must name the animal that was asked for, and is paid only after the second."""

    def reset(self, seed, **row):
        self.wanted, self.said = ["cat", "dog"][seed % 2], []
        return "ab"[seed % 2]

    def step(self, text):
        self.said.append(text)
        won = len(self.said) == 2 and self.said[0] == self.wanted
        return Step("c", float(won), len(self.said) == 2, {"won": won})


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"use_kl_in_reward": True},
        {"use_kl_loss": True, "keep_history": False, "adv_estimator": "sentence_rloo"},
        {"adv_estimator": "remax", "nlpo_top_p": 0.99, "keep_history": False},
    ],
)
def test_a_late_reward_teaches_an_early_turn(tmp_path, options):
    sizes = {"max_steps": 40, "per_device_train_batch_size": 64, "max_completion_length": 1, "num_generations": 8}
    rows = Dataset.from_dict({"goal": list(range(32))})
    run = played(tmp_path, Delayed, "llama", given={"eval_dataset": rows}, learning_rate=5e-3, **sizes, **options)
    won = tiny.logged(run, "env/won")
    assert won[0] < 0.2 and mean(won[-5:]) > 0.8
    assert run.evaluate()["eval_won"] == 1


def test_a_group_shares_its_seed_and_rollouts_do_not(tmp_path):
    seeds = []

    class Noting(Countdown):
        def reset(self, seed, **row):
            seeds.append(seed)
            return super().reset(seed)

    played(tmp_path, Noting, num_generations=4, max_steps=2, max_turns=1)
    assert [len(set(seeds[start : start + 4])) for start in range(0, 16, 4)] == [1] * 4 and len(set(seeds)) == 4


@pytest.mark.parametrize("limit", [{"max_turns": 2}, {"max_prompt_length": 8}])
def test_an_episode_that_meets_a_limit_is_cut_off(tmp_path, limit):
    run = played(tmp_path, generation_kwargs=CAT_THEN_STOP, missing_eos_penalty=10, **limit)
    assert run.batches[0]["token_rewards"][0].tolist() == [0, 1, 0, 0, 0, -8]


def test_other_rewards_see_the_policys_turns_alone(tmp_path):
    class Lines(Instructor):
        def split(self, text):
            return text.splitlines(keepends=True)

        def score_sentences(self, prompts, sentences, turns, **_):
            assert sentences[0] == ["cat\n", "cat\n", "cat"] and turns[0][1]["observation"] == "b c"
            return [[10, 20, 30]] * len(sentences)

    run = played(tmp_path, rewards=[Lines()], reward_weights=[2.0], generation_kwargs=CAT_THEN_STOP)
    assert run.batches[0]["token_rewards"][0].tolist() == [20, 1, 0, 0, 40, 2, 0, 0, 60, 3]


def test_evaluation_stores_each_turn(tmp_path):
    run = played(tmp_path, eval_generation_kwargs=CAT_THEN_STOP)
    metrics = run.evaluate(Dataset.from_dict({"goal": [1, 2, 3]}))
    assert [metrics[f"eval_{name}"] for name in ("reward", "turns", "last", "length", "cut_off")] == [6, 3, 3, 6, 0]
    record = json.loads((tmp_path / "predictions" / "eval-step-1.jsonl").read_text().splitlines()[0])
    second = {"observation": "b c", "text": "cat", "tokens": 2, "reward": 2, "details": {"heard": "cat"}}
    assert record["turns"][1] == second


def test_a_run_resumes_inside_a_rollout_of_episodes(tmp_path):
    options = {"max_steps": 5, "steps_per_generation": 2, "keep_history": False, "use_kl_in_reward": True}
    whole = played(tmp_path / "whole", Delayed, save_strategy="steps", save_steps=3, **options)
    resumed = played(
        tmp_path / "again", Delayed, resume_from_checkpoint=str(tmp_path / "whole/checkpoint-3"), **options
    )
    assert len(resumed.batches) == 2 and not tiny.changed(tiny.weights(whole.model), tiny.weights(resumed.model))


def test_a_run_without_data_resumes_at_another_batch_size(tmp_path):
    def run(**options):
        given = {"environment_factory": Countdown, "processing_class": tiny.tokenizer()}
        trainer = PPOTrainer(tiny.model(), args=tiny.arguments(tmp_path, save_strategy="steps", **options), **given)
        return trainer.train().global_step

    assert run(max_steps=1) == 1
    assert run(max_steps=2, per_device_train_batch_size=4, resume_from_checkpoint=True) == 2


def test_a_turn_reads_only_what_is_new_and_learns_what_reading_all_again_does(tmp_path):
    def run(name, *off):
        model, widths = tiny.model("llama"), []
        switched_off(model).update(off)
        given, data = {"environment_factory": Countdown}, Dataset.from_dict({"prompt": ["a b c d " * 10, "a"] * 4})
        trainer = tiny.trainer(tmp_path / name, model, data=data, given=given)
        model.model.embed_tokens.register_forward_pre_hook(
            lambda _, ids: None if torch.is_grad_enabled() else widths.append(ids[0].shape[1])
        )
        tiny.without_self_check(trainer).train()
        return tiny.weights(trainer.model), sum(width > 40 for width in widths)

    (kept, long_reads), (plain, plain_long_reads) = run("kept"), run("plain", Shortcut.TURN_CACHE)
    assert not tiny.changed(kept, plain)
    assert plain_long_reads - long_reads == 2 * 2  # the second and third turn of two rollouts


def test_the_first_rollout_finds_a_cache_that_is_wrong_between_turns(tmp_path, monkeypatch):
    def wrong(self, *arguments, take=TurnCache.take):
        cache = take(self, *arguments)
        for layer in cache.layers if cache else ():
            layer.values = layer.values * 50
        return cache

    monkeypatch.setattr(TurnCache, "take", wrong)
    assert switched_off(played(tmp_path).model) == {Shortcut.TURN_CACHE}


def answering(step):
    return type("Broken", (Countdown,), {"step": lambda self, text: step})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"environment": Countdown()}, "Pass its class"),
        ({"environment": type("Tools", (), {"reset": lambda self: None})}, "Tools has no step method"),
        ({"environment": answering(("b", 1, True))}, "Return a trl_ext.ppo.Step"),
        ({"environment": answering(Step("b", float("nan")))}, "reward for .* is nan"),
        ({"environment": answering(Step("b", metrics={"why": "late"}))}, "why for .* is 'late'"),
        ({"environment": answering(Step("")), "keep_history": False}, "nothing to read"),
        ({"truncation": "drop", "keep_history": False}, "cannot be dropped"),
        ({"policy": "t5"}, "Set keep_history to false"),
        ({"data": Dataset.from_dict({"seed": [1] * 8})}, 'a column "seed"'),
        ({"environment": None, "max_turns": 3}, "max_turns has no effect without episodes"),
    ],
)
def test_mistakes_are_named(tmp_path, arguments, message):
    with pytest.raises(UsageError, match=message):
        played(tmp_path, **arguments)


@pytest.mark.matrix
def test_the_example_trains_without_data(tmp_path):
    output = processes.run("examples/guessing_game.py", tiny.saved(tmp_path / "model", tiny.model()), 10, cwd=tmp_path)
    assert "env/won" in output and (tmp_path / "runs/guessing/checkpoint-10/critic.safetensors").exists()
