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


def seen(page, selector, **filters):
    """Playwright finds hidden elements too, so every assertion on the page goes through this."""
    return page.locator(selector, **filters).filter(visible=True)


def shows(element, text):
    """`element` comes from `seen`. Its inner text leaves out its hidden parts."""
    expect(element).to_contain_text(text, use_inner_text=True)


def reads(element, text):
    expect(element).to_have_text(text, use_inner_text=True)


def holds(page, name, text):
    page.fill("#search", name)
    expect(seen(page, f"#option-{name}")).to_have_value(text)
    page.fill("#search", "")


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
    expect(seen(page, ".editor")).to_have_attribute("aria-busy", "false")


def exported(page, name):
    page.click(f"[data-format={name}]")
    return seen(page, ".export pre").inner_text()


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
        shows(seen(page, ".messages"), "gradient_accumulation_steps='many' is not a whole number")
        expect(seen(page, "[data-do=start]")).to_be_disabled()
        page.click("[data-name=gradient_accumulation_steps] [data-do=reset]")
        reads(seen(page, ".messages"), "The config is valid.")
        page.click("[data-do=preview]")
        shows(seen(page, ".preview td").first, HOSTILE)
        config, command = exported(page, "yaml"), exported(page, "bash")

        page.click("[data-do=start]")
        reads(seen(page, "#run-status .state"), "running")
        expect(seen(page, "#curves [data-metric=reward] polyline")).to_have_attribute("points", re.compile(r"\d \d"))
        shows(seen(page, "#log"), "/100000")
        shows(seen(page, "#comparison"), "→")
        shows(seen(page, "#overview"), "summarize-1")
        expect(page.locator("#run-message")).to_be_hidden()  # an empty pane leaves no gap

        page.reload()
        expect(seen(page, "#run-status progress[value]")).to_be_visible()
        page.get_by_role("button", name="Stop and save").click()
        reads(seen(page, "#run-status .state"), "stopped")
        run = library.get("summarize-1")
        saved = list_checkpoints(run.folder)[-1]
        assert find_flaw(saved) is None and not run.is_live
        shows(seen(page, "#run-status"), saved.name)
        assert "Traceback" not in seen(page, "#log pre").inner_text()

        (tmp_path / "runs" / "newer").mkdir()
        (tmp_path / "runs" / "newer" / "metrics.jsonl").touch()
        page.get_by_label("Compare with").click()
        page.get_by_role("option", name="newer").click()
        reads(seen(page, ".legend span"), ["summarize-1", "newer"])
        page.reload()
        reads(seen(page, ".legend span"), ["summarize-1", "newer"])

        open_tab(page, "Inspect")
        shows(seen(page, "#samples article").first, re.compile(r"Before, step 0.*After", re.DOTALL))
        expect(seen(page, "#samples article mark", has_text=HOSTILE[:-1]).first).to_be_visible()
        colours = "marks => marks.map(mark => getComputedStyle(mark).backgroundColor)"
        assert len(set(seen(page, "#samples article mark").evaluate_all(colours))) > 1
        page.get_by_role("button", name="Score", exact=True).click()
        expect(seen(page, "#scored .error", has_text="Type one")).to_be_visible()
        page.get_by_role("textbox", name="Reference").fill("The cat sat.")
        page.get_by_role("textbox", name="Summary").fill("The cat sat. Dogs bark all day.")
        page.get_by_role("button", name="Score", exact=True).click()
        # F1 is 1 after the first sentence, and 2 × 3 / (7 + 3) after the second.
        reads(seen(page, "#scored mark"), ["The cat sat.+1", "Dogs bark all day.−0.4"])
        page.get_by_role("button", name="Run the check").click()
        reads(seen(page, "#checked tbody tr").first, re.compile(r"reference\s*0\.9100"))  # 1, less its junk

        page.reload()
        expect(page.get_by_role("textbox", name="Reference")).to_have_value("The cat sat.")
        expect(seen(page, "#checked table")).to_be_visible()
        open_tab(page, "Configure")
        holds(page, "run_name", NAME)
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
        shows(seen(page, ".arithmetic"), "8 processes")
        assert "accelerate_configs/deepspeed_zero2.yaml" in exported(page, "bash")
        shows(seen(page, "header"), "only writes configs")
        expect(page.locator("[data-do=start], [data-do=preview], #run-status, #samples")).to_have_count(0)

        page.click("[data-do=import]")
        page.fill("#import-text", f"python3 -m verl.trainer.main_ppo algorithm.gamma=0.9 'odd.key=<b>{HOSTILE}'")
        page.click("[data-do=verl]")
        shows(seen(page, ".loaded"), "odd.key=<b><script>")
        expect(seen(page, "#recipe")).to_have_value("ppo")
        assert "gamma: 0.9" in exported(page, "yaml")
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        page.click("[data-do=undo]")
        expect(seen(page, "#recipe")).to_have_value("summarize")

        fill(page, model_init_kwargs='{"token": "DUMMY_TOKEN"}')
        shows(seen(page, ".messages"), "model_init_kwargs holds a token")
        stored = page.evaluate("JSON.stringify(localStorage)")
        assert "use_peft" in stored and "DUMMY" not in stored + exported(page, "bash") + exported(page, "yaml")

        fill(page, model_init_kwargs="", run_name=NAME, prompt_template="摘要：\n{document}")
        config = exported(page, "yaml")
        with page.expect_download() as download:
            page.click("[data-do=download]")
        download.value.save_as(tmp_path / "saved.yaml")
        page.select_option("#recipe", "slateq")
        expect(seen(page, "[data-panel=Ranker]")).to_be_visible()
        page.click("[data-do=import]")
        page.set_input_files("dialog [type=file]", tmp_path / "saved.yaml")
        shows(seen(page, ".loaded"), "The YAML is loaded")
        holds(page, "prompt_template", "摘要：\n{document}")
        assert exported(page, "yaml") == config and "use_peft: true" in config
