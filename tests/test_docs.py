"""The manual's links lead somewhere, and its examples run. A tiny model and two steps stand in for the real ones."""

import csv
import re
import runpy
import shlex
import shutil
from dataclasses import fields
from pathlib import Path

import pytest

from tests import tiny
from tests.processes import ROOT
from tests.rewards.judge_server import serving
from tests.scripts.recipes import QUICK, call, inputs, report
from trl_ext.commands import evaluate_ranker
from trl_ext.commands.table import COMMANDS, TOOLS
from trl_ext.functional.estimators import ESTIMATORS
from trl_ext.shipped import RECIPE_CONFIGS, RECIPES, find_shipped

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
BY_NAME = {"ids": lambda page: page.name}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def shell_lines(page):
    lines = "".join(blocks(page, "bash")).replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def model(tmp_path, monkeypatch):
    """A tiny T5, in an empty working folder."""
    monkeypatch.chdir(tmp_path)
    return tiny.saved(tmp_path / "t5", tiny.model("t5"))


@pytest.mark.parametrize("page", PAGES, **BY_NAME)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), anchor


def test_every_image_is_shown():
    text = "".join(page.read_text() for page in PAGES)
    assert not [image.name for image in (ROOT / "docs" / "images").iterdir() if f"images/{image.name}" not in text]


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/(\w+\.md)\)", (ROOT / "README.md").read_text().split("## Manual")[1]))
    assert listed == {page.name for page in (ROOT / "docs").glob("*.md")}


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples_run(page, model, monkeypatch):
    code = "\n".join(blocks(page, "python")).replace("google-t5/t5-small", model)
    Path("example.py").write_text(re.sub(r"max_steps=\d+", "max_steps=2", code))
    if "runs/rentals" in code:
        shutil.copytree(ROOT / "examples" / "rentals", "examples/rentals")
        brief = ("--max_steps", 1, "--imitation_max_epochs", 1, "--max_eval_samples", 2, "--report_to", "none")
        call("recipes/dialogue_ppo.py", *brief, *shell_lines(page)[0][2:])
    built_in = set(ESTIMATORS)
    with serving() as judge:
        monkeypatch.setenv("OPENAI_BASE_URL", judge.url)
        runpy.run_path("example.py")
    for name in ESTIMATORS.keys() - built_in:
        del ESTIMATORS[name]


@pytest.mark.parametrize("page", [page for page in PAGES if shell_lines(page)], **BY_NAME)
def test_commands_use_flags_and_configs_that_exist(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    known = {key: each for name, each in COMMANDS.items() if name not in TOOLS for key in (name, each.target)}
    for words in shell_lines(page):
        assert words[0] != "trl-ext" or words[1] in COMMANDS
        names = [word.removeprefix("recipes/") for word in words]
        if (start := next((at for at, name in enumerate(names) if name in known), None)) is None:
            continue
        classes = (
            *known[names[start]].load()["OPTIONS"],
            *[evaluate_ranker.RankerEvaluation] * (names[start] == "evaluate"),
        )
        options = {spec.name for each in classes for spec in fields(each)}
        assert {word[2:] for word in words[start:] if word.startswith("--")} <= {*options, "config", "help"}, words
        if "--config" in words[start:]:
            find_shipped(words[words.index("--config") + 1], RECIPE_CONFIGS, "--config")


@pytest.mark.slow
def test_getting_started_leads_from_a_csv_to_summaries(model):
    tiny.prompts(20).rename_columns({"prompt": "dialogue", "summary": "section_text"}).to_csv("train.csv")
    Path("new.csv").write_text("dialogue\na b\nc d\n")
    for _, name, *flags in shell_lines(ROOT / "docs" / "getting_started.md"):
        command = COMMANDS[name]
        script = RECIPES / command.target if command.is_recipe else f"{command.target.replace('.', '/')}.py"
        call(script, "--model_name_or_path", model, *flags, *(QUICK if command.is_recipe else ()))
    with Path("summaries.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [(row["dialogue"], "prediction" in row) for row in rows] == [("a b", True), ("c d", True)]
    assert Path("my-summarizer/model.safetensors").exists()


@pytest.mark.slow
def test_the_changed_recipe_trains_with_its_own_flag_and_reward(tmp_path):
    (script := tmp_path / "mine.py").write_text(blocks(ROOT / "docs" / "own_recipe.md", "python")[0])
    call(script, *inputs(tmp_path), *QUICK, "--banned_word", "b", "--output_dir", tmp_path / "out")
    found = report(tmp_path / "out")
    assert found["config"]["banned_word"] == "b" and {"rewards/plain_words", "rouge1"} <= found["after"].keys()
    assert found["config"]["save_total_limit"] == 1
