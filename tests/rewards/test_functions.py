"""Reward functions as people write them."""

import asyncio
import json
import re
import sys
from contextlib import closing
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import torch

from tests import tiny
from tests.scripts import recipes
from trl_ext.errors import RewardError, UsageError
from trl_ext.generation.rollout import RewardInputs
from trl_ext.rewards import Instructor, PrefixInstructor, final_answer
from trl_ext.rewards.combined import RewardSet
from trl_ext.rewards.managers import Manager
from trl_ext.rewards.named import FORMS, RewardLoader, is_reward_model
from trl_ext.scripts.data_options import ProbeData, PromptData

TEXTS = ["One. Two.", "Three. Four."]
# Model-written, in the shape in which GSM8K is published.
PROBLEMS = [
    {"question": "Ida has 3 bags of 4 figs. How many figs?", "answer": "She has 3*4=<<3*4=12>>12 figs.\n#### 12"},
    {"question": "A van costs $600. What do two cost?", "answer": "2*600=$<<2*600=1200>>1,200\n#### 1,200"},
    {"question": "It is 2 degrees, and cools by 5. How warm is it?", "answer": "2-5=<<2-5=-3>>-3\n#### -3"},
]
load = RewardLoader(reference_column="summary").load


def graded(*functions, **manager):
    inputs = RewardInputs.of([{"prompt": "p"}] * 2, TEXTS, TEXTS)
    with closing(RewardSet(functions, None, Manager(**manager))) as rewards:
        return rewards.grade(inputs).per_function().tolist()


def test_all_async_calls_of_all_rewards_are_under_way_at_once():
    together = asyncio.Barrier(4)

    async def after_all(value):
        await asyncio.wait_for(together.wait(), 10)
        return value

    async def function(completions, **_):
        return await after_all([1, 2])

    async def scorer(solution_str):
        return await after_all({"score": len(solution_str)})

    class Patient(Instructor):
        async def score_sentences(self, prompts, sentences, **columns):
            return await after_all([[1, 2], [3, 4]])

    assert graded(function, lambda **_: [5, 6], scorer, Patient()) == [[1, 5, 9, 3], [2, 6, 12, 7]]


def test_an_async_scorer_fails_for_its_own_row_and_a_prefix_reward_may_be_async():
    async def scorer(solution_str):
        return 1 / solution_str.count("One")

    async def length(completions, **_):
        return [len(text) for text in completions]

    assert graded(scorer, PrefixInstructor(length), default=-1.0) == [[1, 9], [-1, 12]]


@pytest.mark.parametrize("kind", ["function", "scorer", "async scorer", "scorer in a worker", "prefix"])
def test_running_out_of_memory_is_never_forgiven_and_names_what_helps(kind):
    def hungry(**_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    async def later(solution_str):
        hungry()

    rewards = {"function": hungry, "prefix": PrefixInstructor(hungry), "async scorer": later}
    reward = rewards.get(kind, lambda solution_str: hungry())
    reward.__name__ = "hungry"
    with pytest.raises(torch.OutOfMemoryError, match=r"while scoring with hungry.*smaller batch_size") as caught:
        graded(reward, default=0.0, name="prime" if "worker" in kind else "naive", workers=1)
    assert len(caught.value.__notes__) == 1


def returning(value, kind):
    """A reward named `sloppy`, which gives `value` where a list of two numbers belongs."""

    def sloppy(**_):
        return value

    class Sloppy(Instructor):
        __name__ = "sloppy"

        def score_sentences(self, prompts, sentences, **columns):
            return [value, value]

    return {"function": sloppy, "instructor": Sloppy(), "prefix": PrefixInstructor(sloppy).split_by("line")}[kind]


@pytest.mark.parametrize("kind", ["function", "instructor", "prefix"])
def test_a_wrong_shape_or_type_names_the_function_and_is_never_paid(kind):
    wrong = ["12", b"12", {0: 1.0, 1: 1.0}, {1.0, 2.0}, 1.0, torch.tensor(1.0), torch.ones(2, 2), [1.0], [1.0] * 3]
    wrong += [["1", "2"], [b"1", b"2"], np.array(["1", "2"]), [[1.0], [2.0]], [1j, 2j], [{"reward": 1}] * 2]
    for value in [*wrong, pd.DataFrame([[1, 2], [3, 4]])]:
        with pytest.raises(RewardError, match="sloppy returned"):
            graded(returning(value, kind), default=0.0)
    right = [(1, 2), np.array([1, 2]), torch.tensor([[1.0], [2.0]]), [True, Decimal(2)], pd.Series([1, 2], [5, 6])]
    for value in right:
        assert graded(returning(value, kind)) == ([[3], [3]] if kind == "instructor" else [[1], [2]])
    with pytest.raises(RewardError, match=r"sloppy failed.*finite"):
        graded(returning([1e39, 1.0], kind))


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes modules under the working folder, and forgets them afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(name, code=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(code)

    yield write
    for name in [name for name in sys.modules if name.startswith("shop")]:
        del sys.modules[name]


def test_only_a_models_id_or_folder_is_a_plain_reward_model(write):
    for folder in ("suport", "rm.final", "runs/12:30"):
        write(f"{folder}/config.json")
    assert all(map(is_reward_model, ["org/rm-v1.5", "gpt2", "./rouge1", "suport", "rm.final", "runs/12:30", r"C:\rm"]))
    built_in = [form.split()[0] for form in re.sub(r"\(.*?\)|[][]", "", FORMS).split(", a reward model")[0].split(", ")]
    assert {"rougeLsum", "support:MODEL", "ranker:FOLDER", "final_answer"} <= set(built_in)
    others = ["rouge", "rouge3", "process", "org/rm:POSITIVE", "my/score.py", "score.py:mine", "shop.Flat", "covrage"]
    assert not list(filter(is_reward_model, [*built_in, *others]))


def test_dotted_names(write):
    chats = [[{"content": "<think>a</think>b"}], [{"content": "b"}]]
    assert load("trl.rewards.think_format_reward")(completions=chats) == [1, 0]
    write("shop/prices.py", "class Flat:\n    def __call__(self): return 3\n")
    assert load("shop.prices.Flat")() == 3
    with pytest.raises(UsageError, match=r'shop.prices defines no "flat" \(it has: Flat\)'):
        load("shop.prices.flat")
    with pytest.raises(UsageError, match=r"shop\.price cannot be imported"):
        load("shop.price.Flat")


def test_a_file_in_a_package_imports_relatively_and_absolutely(write):
    write("src/shop/__init__.py", "from .rules.cats import compute_score")
    write("src/shop/rules/__init__.py")
    write("src/shop/sizes.py", "A, B = 1, 2")
    write("src/shop/rules/cats.py", "from ..sizes import A\nfrom shop.sizes import B\ncompute_score = lambda: A + B")
    assert load("src/shop/rules/cats.py")() == 3


def test_a_file_that_needs_nothing_of_its_package_loads_without_it(write):
    write("shop/__init__.py", "import a_cluster_library")
    write("shop/alone.py", "compute_score = lambda: 1")
    assert load("shop/alone.py")() == 1


@pytest.mark.parametrize("folder", ["shop", "json"])
def test_a_relative_import_that_cannot_work_gets_a_message(write, folder):
    write("json/__init__.py")  # its name is taken, and shop has none
    write(f"{folder}/mine.py", "from .decoder import JSONDecoder as compute_score")
    with pytest.raises(UsageError, match=r"mine\.py cannot be imported.*__init__\.py"):
        load(f"{folder}/mine.py")


@pytest.mark.parametrize(
    ("truth", "right", "wrong"),
    [
        ("1200", ["#### $1,200.00\nThat took 3 steps.", "2 vans cost 1200.", r"\boxed{1,200} for 2"], ["#### 12000"]),
        ("3", ["10-3", "#### 3 figs"], ["-3", "1/3", "0.3", "#### 2 or 3", "<think>3", "3\n####", "9" * 5000]),
        (-0.5, ["so -1/2", "-$.50"], ["0.5", ""]),
        (["Paris", "Lutetia"], ["#### paris.", r"\boxed{Lutetia}"], ["#### not Paris"]),
    ],
)
def test_final_answer(truth, right, wrong):
    assert [final_answer(text, truth) for text in right + wrong] == [1] * len(right) + [0] * len(wrong)


@pytest.fixture
def problems(tmp_path):
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in PROBLEMS))
    return str(tmp_path / "train.jsonl")


def test_the_answer_column_becomes_the_ground_truth(problems):
    rows = PromptData(problems, problems, prompt_column="question", answer_column="answer").load(False).eval
    assert rows["ground_truth"] == rows["solution"] == ["12", "1200", "-3"]
    assert rows["answer"] == [row["answer"] for row in PROBLEMS]
    rows, references = ProbeData(problems, document_column="question", answer_column="answer").load(False)
    assert [final_answer(row[references], row["ground_truth"]) for row in rows] == [1, 1, 1]
    with pytest.raises(UsageError, match=r'no column "result".*--answer_column'):
        PromptData(problems, prompt_column="question", answer_column="result").load(False)


@pytest.mark.slow
def test_the_shipped_config_trains_on_rows_in_gsm8ks_shape(problems, tmp_path):
    model = tiny.saved(tmp_path / "model", tiny.model(), words=[*tiny.WORDS[:-3], "12", "1200", "-3"], chat=True)
    flags = ["--config", "ppo_gsm8k", "--model_name_or_path", model, "--train_file", problems, "--eval_file", problems]
    flags += ["--max_prompt_length", 64, "--generation_batch_size", 24, "--gradient_accumulation_steps", 3]
    recipes.call(
        "recipes/rlhf_ppo.py", *flags, *recipes.QUICK, "--num_logged_samples", 24, "--output_dir", tmp_path / "run"
    )
    samples = [json.loads(line) for line in (tmp_path / "run" / "sentence_scores.jsonl").read_text().splitlines()]
    for sample in samples:
        numbers = [word for word in sample["completion"].split() if word[-1].isdigit()]
        assert sample["reward"] == (numbers[-1:] == [["12", "1200", "-3"][sample["row"]]])
    assert {sample["reward"] for sample in samples} == {0, 1}
