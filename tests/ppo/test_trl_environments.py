"""Environments of TRL's kind, whose methods are tools. TRL's own trainer is the second implementation."""

import json
import random

import pytest
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from tests import tiny
from tests.conformance.chat_models import Scripted, call, tokenizer_of
from tests.options.ppo_runs import ThreeTurns
from tests.scripts import recipes
from trl_ext import PPOTrainer
from trl_ext.errors import UsageError
from trl_ext.generation.generator import Generator
from trl_ext.generation.sampling import Samples

END = "<|im_end|>"


class Tank:
    def reset(self, goal=None, **row):
        self.level, self.goal = 0, int(goal or random.randint(2, 3))
        return f"Fill it to {self.goal}."

    def pour(self, litres: int) -> int:
        """Pour water in.

        Args:
            litres: How much.
        """
        self.level += litres
        return self.level

    def get_reward(self):
        return float(-abs(self.goal - self.level))

    def _leak(self):
        self.level = 0


class Stairs:
    async def reset(self, **row):
        self.row, self.height = row, 0
        return [{"type": "text", "text": "Climb."}]

    async def step(self, count: int) -> str:
        """Go up.

        Args:
            count: How far.
        """
        self.height += count
        return "up"

    async def get_reward(self):
        return self.height


def pour(litres):
    return call({"litres": litres}, "pour")


SCRIPTS = [
    [pour(1), pour(1), "Full."],
    ["<think>Hm.</think>" + pour(1) + pour(2), "Full."],
    [pour("much"), call({}, "_leak"), pour(2), "Full."],
    [pour(1), pour(1), pour(1), pour(1)],
    ["No."],
    [pour(3), "<tool_call>{</tool_call>", "Full."],
]


def build(trainer_class, args, rewards=None, **given):
    tokenizer = tokenizer_of("qwen3")
    tokenizer.eos_token = END
    model = tiny.model("llama", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    return trainer_class(model, rewards, args=args, processing_class=tokenizer, **given)


def script(monkeypatch, turn_of):
    def complete(self, contexts, decoding, streams, **_):
        texts = [
            turn_of(self.tokenizer.decode(ids), *stream[1:]) for ids, stream in zip(contexts, streams, strict=True)
        ]
        return Samples([self.tokenizer.encode(text + END) for text in texts])

    monkeypatch.setattr(Generator, "complete", complete)


@pytest.mark.filterwarnings("ignore:You are using")
def test_the_same_completions_get_the_same_prompts_tokens_and_rewards_as_under_trl(tmp_path, monkeypatch):
    seen, waiting = [], {}

    def levels(environments, completions, **_):
        seen.append([[(each["role"], each["content"]) for each in messages] for messages in completions])
        return [float(each.level) for each in environments]

    def trl_writes(self, prompt_ids, *_, **__):
        """Each episode is known by the tokens that it has so far."""
        is_first, written = not waiting, []
        for row, ids in enumerate(prompt_ids):
            known = max((key for key in waiting if tuple(ids[: len(key)]) == key), key=len, default=None)
            turns = SCRIPTS[row] if is_first else waiting[known].pop(0)
            written.append(self.processing_class.encode(turns[0] + END))
            waiting.setdefault((*ids, *written[-1]), []).append(turns[1:])
        return written, *[None] * (len(returns) - 1)

    returns = ("ids", "logprobs", "sampling_mask")[
        : 2 + ("sampling_mask" in GRPOTrainer._tool_call_loop.__code__.co_varnames)
    ]
    monkeypatch.setattr(GRPOTrainer, "_generate_single_turn", trl_writes)
    script(monkeypatch, lambda _, place, turn: SCRIPTS[place][turn])
    options = {"max_steps": 1, "per_device_train_batch_size": 6, "num_generations": 6, "max_completion_length": 900}
    options |= {"max_tool_calling_iterations": 3, "reward_weights": [2.0], "report_to": "none"}

    theirs = build(
        GRPOTrainer, GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, **options), levels, environment_factory=Tank
    )
    theirs.model.train()
    random.seed(0)
    expected = theirs._generate_and_score_completions([theirs.train_dataset[0]] * 6)

    recorder = tiny.Recorder()
    ours = build(
        PPOTrainer, tiny.arguments(tmp_path, **options), levels, environment_factory=Tank, callbacks=[recorder]
    )
    random.seed(0)
    rollout, grades = ours._draw([ours.train_dataset[0]] * 6)
    assert ours.reward_func_names == theirs.reward_func_names == ["levels", "Tank"] and grades.weights == [2, 1]
    assert grades.per_function().T.tolist() == [list(theirs._logs["rewards"][name]) for name in ("levels", "Tank")]
    assert grades.per_function()[:, 0].tolist() == [2, 3, 2, 3, 0, 3]
    for row in (0, 1, 3, 4):  # in the others, we word a failure in our own way
        episode, is_token = rollout.episodes[row], expected["completion_mask"][row].bool()
        assert episode.prompt_ids == expected["prompt_ids"][row].tolist() and seen[0][row] == seen[1][row]
        assert episode.completion_ids == expected["completion_ids"][row][is_token].tolist()
        assert episode.own_mask == expected["tool_mask"][row][is_token].tolist()
    ours.train()
    assert len(recorder.batches) == 1 and tiny.logged(ours, "rewards/levels/mean") == [pytest.approx(13 / 6)]


def test_each_row_gets_its_own_environment_and_its_tools_alone(tmp_path, monkeypatch):
    def turn_of(context, place, turn):
        assert ('"pour"' in context) == ("Fill" in context) and ("Go up." in context) == ("Climb" in context)
        return "Done." if turn else pour(1) if "Fill" in context else call({"count": 7}, "step")

    script(monkeypatch, turn_of)
    rows = Dataset.from_dict({"environment": ["tank", "stairs", "turns", "tank"] * 2, "goal": [1, 0, 0, 4, 3, 0, 0, 9]})
    args = tiny.arguments(tmp_path, max_steps=1, per_device_eval_batch_size=3)
    factories = {"tank": Tank, "stairs": Stairs, "turns": ThreeTurns}
    trainer = build(PPOTrainer, args, train_dataset=rows, environment_factory=factories)
    trainer.train()
    assert tiny.logged(trainer, "rewards/Stairs/mean") == [7] and tiny.logged(trainer, "rewards/Tank/mean") == [-3.25]
    trainer.evaluate(rows)  # in batches, between which the instances are reset
    lines = (tmp_path / "predictions" / "eval-step-1.jsonl").read_text().splitlines()
    assert [json.loads(line)["scores"]["reward"] for line in lines] == [0, 7, 3, -3, -2, 7, 3, -8]
    with pytest.raises(UsageError, match="'pool' as its \"environment\""):
        trainer.evaluate(Dataset.from_dict({"environment": ["pool"]}))


def test_reset_gets_the_rows_columns_and_no_seed_of_ours():
    collector = Scripted(tokenizer_of("qwen3"), factory={"stairs": Stairs})
    episode = collector.play("No." + END, environment="stairs", seed=5)
    assert collector.environments.in_use[0].row == {"prompt": episode.row["prompt"], "seed": 5}


def double(number: int) -> int:
    """Double it.

    Args:
        number: Any.
    """
    return 2 * number


@pytest.fixture
def ppo(tmp_path):
    trainer = build(PPOTrainer, tiny.arguments(tmp_path), tiny.cat_share)
    for each in (trainer.model, trainer.processing_class):
        each.save_pretrained(tmp_path / "model")

    def run(*flags):
        model = ["--model_name_or_path", tmp_path / "model", "--output_dir", tmp_path / "run"]
        recipes.call("recipes/rlhf_ppo.py", *model, *recipes.QUICK, "--max_eval_samples", 2, *flags)
        return recipes.report(tmp_path / "run")

    return run


@pytest.mark.slow
def test_the_command_takes_an_environment_and_tools_by_name_and_needs_no_data(ppo, monkeypatch):
    script(
        monkeypatch,
        lambda _, place, turn: "Done." if turn else call({"count": 7}, "step") + call({"number": 1}, "double"),
    )
    report = ppo("--environment", f"{__file__}:Stairs", "--tools", f"{__name__}.double", "--num_generations_eval", 2)
    assert [report["after"][name] for name in ("reward", "pass@2", "tool_calls", "tool_failures")] == [7, 7, 2, 0]


@pytest.mark.slow
def test_the_command_routes_rows_without_prompts_by_class_name(ppo, monkeypatch, tmp_path):
    script(monkeypatch, lambda *_: "No.")
    (tmp_path / "rows.csv").write_text("environment,goal\n" + "Tank,4\nStairs,1\n" * 24)
    report = ppo("--environment", f"{__file__}:Tank", f"{__file__}:Stairs", "--train_file", tmp_path / "rows.csv")
    assert report["after"]["reward"] in (-4, -2, 0) and {"rewards/Tank", "rewards/Stairs"} & report["after"].keys()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--environment", "Tank"], "names no code"),
        (["--environment", f"{__file__}:double"], "Pass a tool in --tools"),
        (["--environment", f"{__file__}:Tank", "other.py:Tank"], "two classes alike"),
        (["--environment", f"{__file__}:Tank", f"{__file__}:Stairs"], "one of: Tank, Stairs"),
        (["--tools", f"{__file__}:halve", "--reward_funcs", "final_answer"], 'defines no "halve"'),
    ],
)
def test_the_command_names_mistakes(ppo, flags, message):
    with pytest.raises(UsageError, match=message):
        ppo(*flags)
