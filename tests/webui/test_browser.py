"""The page in headless Chromium, served by a process of its own."""

import json
import re
import subprocess
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests import tiny
from tests.processes import ENVIRONMENT, ROOT
from tests.webui.serving import PATIENCE, chromium, program, served
from trl_ext.training.checkpoints import find_flaw, list_checkpoints

pytestmark = pytest.mark.slow

# HTML, and the two template languages that Gradio's HTML component knows.
HOSTILE = "<script>window.hit=1</script><img/src/onerror=window.hit=1>${window.hit=1}{{value}}`."
NAME = 'it\'s "摘要"; $(touch pwned)'


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@contextmanager
def visit(browser, site, **settings):
    """It fails if the page throws, asks another site for anything, or runs a sample."""
    with browser.new_context(**settings) as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", faults.append)
        page.on("request", lambda sent: sent.url.startswith((site.url, "data:", "blob:")) or faults.append(sent.url))
        page.goto(site.url)
        yield page
        assert not faults and page.evaluate("window.hit") is None


def fill(page, **texts):
    for name, text in texts.items():
        page.fill("#search", name)
        control = page.locator(f"#option-{name}")
        match control.evaluate("control => control.type"):
            case "checkbox":
                control.set_checked(text == "true")
            case "select-one":
                control.select_option(text)
            case _:
                control.fill(text)
    page.fill("#search", "")
    expect(page.locator(".editor")).to_have_attribute("aria-busy", "false")


def exported(page, name):
    page.click(f"[data-format={name}]")
    return page.locator(".export pre").text_content()


def open_tab(page, title):
    page.get_by_role("tab", name=title, exact=True).click()


def tiny_inputs(folder):
    """A model whose every word is HOSTILE or ends a sentence, and rows for it."""
    words = [*tiny.WORDS[:4], *(f"{HOSTILE[:-1]}{number}." for number in range(8)), "Cat.", "Dog.", "Sat.", "Ran."]
    tiny.model("gpt2").save_pretrained(folder / "my model")
    tiny.tokenizer(words).save_pretrained(folder / "my model")
    row = {"document": f"Cat. Sat. {HOSTILE}", "summary": f"Cat. Dog. {HOSTILE}"}
    (folder / "rows.jsonl").write_text((json.dumps(row) + "\n") * 40)
    return {"model_name_or_path": "my model", "train_file": "rows.jsonl"}


def test_a_run_is_set_up_started_watched_inspected_and_stopped(browser, tmp_path, library):
    texts = tiny_inputs(tmp_path) | {"run_name": NAME, "max_steps": "100000", "max_completion_length": "6"}
    texts |= {"adv_estimator": "grpo", "eval_temperature": "1", "eval_steps": "8", "bf16": "false", "report_to": ""}
    with served(tmp_path) as site, visit(browser, site) as page:
        fill(page, **texts, gradient_accumulation_steps="many")
        expect(page.locator(".messages")).to_contain_text("gradient_accumulation_steps='many' is not a whole number")
        expect(page.locator("[data-do=start]")).to_be_disabled()
        page.click("[data-name=gradient_accumulation_steps] [data-do=reset]")
        expect(page.locator(".messages")).to_have_text("The config is valid.")
        page.click("[data-do=preview]")
        expect(page.locator(".preview td").first).to_contain_text(HOSTILE)
        config, command = exported(page, "yaml"), exported(page, "bash")

        page.click("[data-do=start]")
        expect(page.locator("#run-status .state")).to_have_text("running")
        expect(page.locator("#curves [data-metric=reward] polyline")).to_have_attribute("points", re.compile(r"\d \d"))
        expect(page.locator("#log")).to_contain_text("/100000")
        expect(page.locator("#comparison")).to_contain_text("→")

        page.reload()
        expect(page.locator("#run-status progress[value]")).to_be_visible()
        page.get_by_role("button", name="Stop and save").click()
        expect(page.locator("#run-status .state")).to_have_text("stopped")
        run = library.get("summarize-1")
        saved = list_checkpoints(run.folder)[-1]
        assert find_flaw(saved) is None and not run.is_live
        expect(page.locator("#run-status")).to_contain_text(saved.name)
        expect(page.locator("#log")).not_to_contain_text("Traceback")

        (tmp_path / "runs" / "newer").mkdir()
        (tmp_path / "runs" / "newer" / "metrics.jsonl").touch()
        page.get_by_label("Compare with").click()
        page.get_by_role("option", name="newer").click()
        expect(page.locator(".legend span")).to_have_text(["summarize-1", "newer"])
        page.reload()
        expect(page.locator(".legend span")).to_have_text(["summarize-1", "newer"])

        open_tab(page, "Inspect")
        expect(page.locator("#samples article").first).to_contain_text(re.compile(r"Before, step 0.*After", re.DOTALL))
        expect(page.locator("#samples article mark", has_text=HOSTILE[:-1]).first).to_be_visible()
        colours = "marks => marks.map(mark => getComputedStyle(mark).backgroundColor)"
        assert len(set(page.locator("#samples article mark").evaluate_all(colours))) > 1
        page.get_by_role("button", name="Score", exact=True).click()
        expect(page.locator("#scored .error", has_text="Type one")).to_be_visible()
        page.get_by_role("textbox", name="Reference").fill("The cat sat.")
        page.get_by_role("textbox", name="Summary").fill("The cat sat. Dogs bark all day.")
        page.get_by_role("button", name="Score", exact=True).click()
        # F1 is 1 after the first sentence, and 2 × 3 / (7 + 3) after the second.
        expect(page.locator("#scored mark")).to_have_text(["The cat sat.+1", "Dogs bark all day.−0.4"])
        page.get_by_role("button", name="Run the check").click()
        expect(page.locator("#checked tbody tr").first).to_have_text(re.compile(r"reference\s*1\.0000"))

        page.reload()
        expect(page.get_by_role("textbox", name="Reference")).to_have_value("The cat sat.")
        expect(page.locator("#checked table")).to_be_visible()
        open_tab(page, "Configure")
        expect(page.locator("#option-run_name")).to_have_value(NAME)
        assert exported(page, "yaml") == config

    # The command trains as the page's run did. A flag that comes later wins.
    further = " --output_dir by_shell --max_steps 4"
    subprocess.run(["bash", "-c", command + further], cwd=tmp_path, env=ENVIRONMENT, check=True, timeout=PATIENCE)
    stored = [
        json.loads((each / "training_config.json").read_text())["options"] for each in (saved, tmp_path / "by_shell")
    ]
    assert {name for name in stored[0] if stored[0][name] != stored[1][name]} == {"output_dir", "max_steps"}
    assert stored[1]["run_name"] == NAME and not (tmp_path / "pwned").exists()
    before = [(each / "predictions" / "eval-step-0.jsonl").read_text() for each in (run.folder, tmp_path / "by_shell")]
    assert before[0] == before[1]


def test_the_restricted_page_imports_and_exports_on_a_phone(browser, tmp_path):
    launcher = (program("pwsh"), "-NoProfile", "-File", ROOT / "run_webui.ps1")
    with (
        served(tmp_path, "--allow_host", "trainer.test", launcher=launcher, port_flag="-Port") as site,
        visit(browser, site, viewport={"width": 375, "height": 700}) as page,
    ):
        page.select_option("#preset", "LoRA on eight GPUs with ZeRO-2")
        expect(page.locator(".arithmetic")).to_contain_text("8 processes")
        assert "accelerate_configs/deepspeed_zero2.yaml" in exported(page, "bash")
        expect(page.locator("header")).to_contain_text("only writes configs")
        expect(page.locator("[data-do=start], [data-do=preview], #run-status, #samples")).to_have_count(0)

        page.click("[data-do=import]")
        page.fill("#import-text", f"python3 -m verl.trainer.main_ppo algorithm.gamma=0.9 'odd.key=<b>{HOSTILE}'")
        page.click("[data-do=verl]")
        expect(page.locator(".loaded")).to_contain_text("odd.key=<b><script>")
        expect(page.locator("#recipe")).to_have_value("ppo")
        assert "gamma: 0.9" in exported(page, "yaml")
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        page.click("[data-do=undo]")
        expect(page.locator("#recipe")).to_have_value("summarize")

        fill(page, run_name=NAME, prompt_template="摘要：\n{document}")
        config = exported(page, "yaml")
        with page.expect_download() as download:
            page.click("[data-do=download]")
        download.value.save_as(tmp_path / "saved.yaml")
        page.select_option("#recipe", "slateq")
        expect(page.locator("[data-panel=Ranker]")).to_be_visible()
        page.click("[data-do=import]")
        page.set_input_files("dialog [type=file]", tmp_path / "saved.yaml")
        expect(page.locator("#option-prompt_template")).to_have_value("摘要：\n{document}")
        assert exported(page, "yaml") == config and "use_peft: true" in config
