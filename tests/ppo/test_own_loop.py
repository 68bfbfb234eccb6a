"""`generate` and `step`: the user's own loop."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from datasets import Dataset

from tests import tiny
from tests.conformance.plain import rows_of
from trl_ext import PPOTrainer
from trl_ext.errors import UsageError
from trl_ext.rewards import Instructor
from trl_ext.runs import checkpoints

PROMPTS = list(tiny.prompts(8)["prompt"])


def looper(folder, policy="gpt2", callbacks=(), given=None, **options):
    recorder, options = tiny.Recorder(), {"max_steps": -1} | options
    arguments = {"processing_class": tiny.tokenizer(), "callbacks": [*callbacks, recorder]} | (given or {})
    trainer = PPOTrainer(tiny.model(policy), args=tiny.arguments(folder, **options), **arguments)
    trainer.batches = recorder.batches
    return trainer


def cat_steps(trainer, count, prompts=PROMPTS):
    results = []
    for _ in range(count):
        completions = trainer.generate(prompts)
        results.append(trainer.step(prompts, completions, tiny.cat_share([each.ids for each in completions])))
    return results


class Kept(Instructor):
    """Pays by length, and keeps each rollout."""

    def __init__(self):
        self.rollouts = []

    def score_sentences(self, prompts, sentences, completion_ids, **columns):
        scores = [[len(sentence) % 5 / 4 for sentence in row] for row in sentences]
        self.rollouts.append((prompts, completion_ids, scores))
        return scores


SEVERAL_STEPS = {"per_device_train_batch_size": 2, "steps_per_generation": 4, "gradient_accumulation_steps": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", SEVERAL_STEPS | {"use_kl_in_reward": True, "kl_ctrl": "adaptive", "num_iterations": 2}),
        ("t5", SEVERAL_STEPS | {"adv_estimator": "sentence_rloo", "num_generations": 4, "use_kl_loss": True}),
        ("gpt2", {"adv_estimator": "grpo", "nlpo_top_p": 0.8, "nlpo_min_tokens": 3, "nlpo_refresh_rollouts": 1}),
    ],
)
def test_fed_the_same_completions_and_rewards_step_makes_the_update_of_train(tmp_path, kind, options):
    options = options | {"optim": "sgd", "max_steps": 8, "lr_scheduler_type": "linear", "max_completion_length": 8}
    kept = Kept()
    trained = tiny.trained(tmp_path / "train", kind, kept, tiny.prompts(64), **options)
    own = looper(tmp_path / "step", kind, **options)
    for prompts, completion_ids, scores in kept.rollouts:
        assert [each.ids for each in own.generate(prompts)] == completion_ids
        own.step(prompts, completion_ids, scores)
    torch.testing.assert_close(own.batches, trained.batches, atol=1e-4, rtol=0)
    torch.testing.assert_close(tiny.weights(own.model), tiny.weights(trained.model), atol=1e-6, rtol=0)
    for name in ("loss", "reward", "learning_rate", "entropy", "train_loss"):
        assert tiny.logged(own, name) == pytest.approx(tiny.logged(trained, name), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["t5", "gpt2"])
def test_a_hand_written_loop_teaches_a_tiny_model_at_a_constant_rate(tmp_path, kind):
    results = cat_steps(looper(tmp_path, kind, lr_scheduler_type="linear", logging_steps=100), 25, PROMPTS * 2)
    assert results[0]["reward"] < 0.25 and results[-1]["reward"] > 0.8
    assert {round(each["learning_rate"], 9) for each in results} == {0.01}


def test_step_returns_what_is_logged(tmp_path):
    trainer = looper(tmp_path, use_kl_in_reward=True, gradient_accumulation_steps=2, per_device_train_batch_size=4)
    for returned, logged in zip(cat_steps(trainer, 2), trainer.state.log_history, strict=True):
        assert {"loss", "reward", "kl", "value_loss", "entropy", "grad_norm"} <= returned.keys()
        assert returned == pytest.approx({name: logged[name] for name in returned})


def test_completions_as_text_ids_or_tensors_and_rewards_for_sentences_land_on_their_tokens(tmp_path):
    text, ids = "cat sat. dog ran.", tiny.ids("cat sat. dog ran. </s>")
    completions = [text, ids, torch.tensor([*ids, tiny.PAD, tiny.PAD]), np.array(ids[:2]), ""]
    rewards = [[1, -2], torch.tensor([3.0, 4.0]), torch.tensor(5.0), [np.float32(6)], -1]
    trainer = looper(tmp_path, max_completion_length=6)
    trainer.step(["a", "b", "c", "d", "cat"], completions, rewards)
    batch = trainer.batches[0]
    found = [
        row[mask.bool()].tolist() for row, mask in zip(batch["token_rewards"], batch["completion_mask"], strict=True)
    ]
    assert sorted(found) == [[-1], [0, 0, 0, 0, 5], [0, 1, 0, -2, 0], [0, 3, 0, 4, 0], [0, 6]]


def test_each_call_of_generate_draws_anew_and_gives_text_ids_and_sentences(tmp_path):
    trainer = looper(tmp_path / "run", max_completion_length=12)
    first, second = trainer.generate(PROMPTS), trainer.generate(PROMPTS)
    assert [each.ids for each in first] != [each.ids for each in second]
    for each in first:
        assert "".join(each.sentences) == each.text == tiny.tokenizer().decode(each.ids, skip_special_tokens=True)
        assert each.is_cut_off == (each.ids[-1] != tiny.EOS)
    assert max(len(each.sentences) for each in first) > 1 and not list(tmp_path.rglob("*.json"))


def test_a_step_of_another_size_is_a_mean_over_its_own_tokens(tmp_path):
    completions, weights = ["cat", "dog a b", "a", "b cat", "c"], []
    for size, parts in ((5, 1), (2, 3)):
        options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 4, "optim": "sgd"}
        trainer = looper(tmp_path / str(size), **options)
        trainer.step(PROMPTS[:5], completions, [1, 0, 0, 2, 0])
        assert (len(trainer.batches), trainer.state.global_step) == (parts, 1)
        weights.append(tiny.weights(trainer.model))
    torch.testing.assert_close(*weights, atol=1e-7, rtol=0)
    assert tiny.changed(tiny.weights(tiny.model()), weights[0])


GOOD = {"prompts": ["a", "b"], "completions": ["cat sat. dog ran.", "dog"], "rewards": [[1, 2], 0]}


def test_wrong_input_is_refused_by_name_and_changes_nothing(tmp_path):
    mistakes = [
        ({"rewards": [1]}, "2 prompts, 2 completions and 1 rewards"),
        ({"rewards": [1, math.nan]}, r"rewards\[1\] is nan"),
        ({"rewards": [[1, math.inf], 0]}, r"rewards\[0\] is"),
        ({"rewards": [1e39, 0]}, r"rewards\[0\] is"),
        ({"rewards": ["1", None]}, r"rewards\[0\] is '1'"),
        ({"rewards": [[1], 0]}, "1 numbers, and its completion has 2 sentences"),
        ({"rewards": 1.0}, "rewards is 1.0. Pass a list"),
        ({"completions": ["cat", [99]]}, r"completions\[1\] .* from 0 to 15"),
        ({"completions": ["cat", []]}, r"completions\[1\]"),
        ({"completions": ["a " * 9, "b"]}, "9 tokens, and max_completion_length is 8"),
        ({"prompts": "ab"}, "prompts is 'ab'. Pass a list"),
        ({"prompts": ["a", [4, 5]]}, "the prompt of row 1"),
        ({"prompts": ["a", ""]}, r"prompts\[1\] has no tokens"),
    ]
    options = {"max_completion_length": 8, "standardize_rewards": True, "per_device_train_batch_size": 1}
    weights = []
    for name, tried in (("clean", []), ("troubled", mistakes)):
        trainer = looper(tmp_path / name, **options)
        for _ in range(2):
            for changes, message in tried:
                with pytest.raises(UsageError, match=message):
                    trainer.step(**GOOD | changes)
            trainer.step(**GOOD)
        weights.append(tiny.weights(trainer.model))
    assert not tiny.changed(*weights)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"adv_estimator": "grpo", "num_generations": 2}, "Repeat each prompt 2 times in a row"),
        ({"adv_estimator": "remax"}, "remax"),
        ({"keep_sampling_mask": True, "top_k": 3}, "keep_sampling_mask"),
        ({"gradient_accumulation_steps": 2, "steps_per_generation": 1}, "gradient_accumulation_steps above"),
        ({"lr_scheduler_type": "cosine"}, "lr_scheduler_type needs the length of the run"),
        ({"warmup_steps": 0.1}, "warmup_steps needs the length of the run"),
    ],
)
def test_options_that_a_step_cannot_serve_are_refused(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        looper(tmp_path, max_completion_length=8, **options).step(**GOOD)


def test_train_says_what_it_lacks(tmp_path):
    with pytest.raises(UsageError, match="There is no reward"):
        looper(tmp_path).train()
    with pytest.raises(UsageError, match="There is no train_dataset"):
        looper(tmp_path, given={"reward_funcs": tiny.cat_share}).train()


@pytest.mark.parametrize("saved_at", [4, 3], ids=["between steps", "inside a step"])
def test_a_loop_resumes_exactly(tmp_path, saved_at):
    options = SEVERAL_STEPS | {"save_strategy": "steps", "save_steps": 1, "use_kl_in_reward": True}
    whole = looper(tmp_path, **options)
    cat_steps(whole, 3)
    resumed = looper(tmp_path, resume_from_checkpoint=str(tmp_path / f"checkpoint-{saved_at}"), **options)
    cat_steps(resumed, 1)
    assert resumed.state.global_step == 6 and not tiny.changed(tiny.weights(whole.model), tiny.weights(resumed.model))


def test_callbacks_evaluation_and_the_end_of_the_run_are_those_of_train(tmp_path):
    events = []

    class Events(transformers.TrainerCallback):
        pass

    for name in ("train_begin", "epoch_begin", "step_end", "evaluate", "save", "epoch_end", "train_end"):
        setattr(Events, f"on_{name}", lambda *_, name=name, **__: events.append(name))
    options = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2, "max_steps": 2}
    trainer = looper(
        tmp_path, callbacks=[Events()], given={"eval_dataset": Dataset.from_dict({"prompt": ["a"]})}, **options
    )
    cat_steps(trainer, 2)
    assert (
        " ".join(events)
        == "train_begin evaluate epoch_begin step_end epoch_end epoch_begin step_end evaluate save epoch_end train_end"
    )
    assert checkpoints.resolve_resume(True, tmp_path).name == "checkpoint-2" and tiny.logged(trainer, "eval_length")
    with pytest.raises(UsageError, match="ended at step 2"):
        cat_steps(trainer, 1)


def test_the_folder_is_locked_until_the_loop_is_finished(tmp_path):
    def is_free():
        code = "import sys, filelock; filelock.FileLock(sys.argv[1]).acquire(blocking=False)"
        return subprocess.run([sys.executable, "-c", code, tmp_path / ".run.lock"], capture_output=True).returncode == 0

    trainer = looper(tmp_path)
    cat_steps(trainer, 1)
    trainer.save_model()
    assert not is_free()
    trainer.finish()
    assert is_free()


def test_a_resumed_loop_saves_and_evaluates_the_checkpoints_weights_before_any_step(tmp_path):
    options = {"save_strategy": "steps", "save_steps": 1}
    first = looper(tmp_path, **options)
    cat_steps(first, 1)
    first.finish()
    looper(tmp_path, resume_from_checkpoint="true", **options).save_model()
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert not tiny.changed(tiny.weights(saved), tiny.weights(first.model))
    assert tiny.changed(tiny.weights(saved), tiny.weights(tiny.model()))
    looper(tmp_path, resume_from_checkpoint="true", **options).evaluate(tiny.prompts(2))
    assert (tmp_path / "predictions" / "eval-step-1.jsonl").exists()


@pytest.mark.parametrize(("kind", "start"), [("t5", tiny.PAD), ("bart", tiny.EOS)])
def test_rows_as_transformers_generates_them_lose_the_decoders_start(tmp_path, kind, start):
    trainer = looper(tmp_path, kind)
    rows = torch.tensor([[start, *tiny.ids("cat sat. dog ran.")], [start, *tiny.ids("dog </s> <pad> <pad>")]])
    with torch.no_grad():
        trainer.step(["a", "b"], rows, torch.tensor([[1.0], [2.0]]))
    assert tiny.row_of(trainer.batches[0], "cat sat. dog ran.", "token_rewards") == [0, 0, 0, 1]
    assert tiny.row_of(trainer.batches[0], "dog </s>", "token_rewards") == [0, 2]


def test_generated_text_stands_for_its_own_tokens_and_a_missing_column_is_empty(tmp_path):
    trainer, rows = (
        looper(tmp_path, prompt_template="{prompt} {input}"),
        [{"prompt": "a", "input": "b"}, {"prompt": "c"}],
    )
    (completion, _) = completions = trainer.generate(rows)
    trainer.step(rows, [each.text for each in completions], [1, 0])
    assert sorted(rows_of(trainer.batches[0])) == [[[4, 5], completion.ids], [[6], completions[1].ids]]
