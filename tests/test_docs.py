import re
import runpy

import pytest

from tests import processes, tiny
from tests.processes import ROOT
from trl_ext.functional.estimators import ESTIMATORS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), anchor


@pytest.mark.parametrize("name", ["instructors", "estimators", "metrics"])
def test_examples_run(name, tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / f"{name}.md").read_text(), re.DOTALL)
    (tmp_path / "example.py").write_text(example)
    assert runpy.run_path(str(tmp_path / "example.py"))
    ESTIMATORS.pop("above_the_median", None)


@pytest.mark.slow
def test_the_readme_example_trains(tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (tmp_path / "example.py").write_text(
        example.replace("google-t5/t5-small", tiny.saved(tmp_path / "t5", tiny.model("t5")))
    )
    processes.run(tmp_path / "example.py", cwd=tmp_path)
    assert (tmp_path / "out" / "checkpoint-3" / "critic.safetensors").exists()
