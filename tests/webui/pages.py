"""Using the page as a person would, and asserting on what can be seen."""

import csv
from contextlib import contextmanager

from playwright.sync_api import expect

from tests import tiny
from tests.webui.serving import PATIENCE

# HTML, and two template languages.
HOSTILE = "<script>window.hit=1</script><img/src/onerror=window.hit=1>${window.hit=1}{{value}}`."
NAME = 'it\'s "摘要"; $(touch pwned)'
VALID = "The config is valid."


@contextmanager
def visit(browser, site, address="", **settings):
    """It fails if the page throws, asks another site for anything, or runs a sample."""
    with browser.new_context(reduced_motion="reduce", **settings) as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", faults.append)
        page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        page.on("request", lambda sent: sent.url.startswith((site.url, "data:", "blob:")) or faults.append(sent.url))
        page.goto(site.link + address)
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
    expect(seen(page, ".editor")).to_have_attribute("aria-busy", "false")
    page.click(f"[data-format={name}]")
    return seen(page, ".export pre").inner_text()


def open_tab(page, title):
    page.get_by_role("tab", name=title, exact=True).click()


def upload(page, name, path):
    with page.expect_file_chooser() as chooser:
        page.click(f"[data-name={name}] .upload")
    chooser.value.set_files(path)


def fault_of(page, name):
    return seen(page, f"[data-name={name}] > .fault")


def tiny_inputs(folder, header=("document", "summary")):
    """A model whose every word is HOSTILE or ends a sentence, and rows for it."""
    words = [*tiny.WORDS[:4], *(f"{HOSTILE[:-1]}{number}." for number in range(8)), "Cat.", "Dog.", "Sat.", "Ran."]
    tiny.model("gpt2").save_pretrained(folder / "my model")
    tiny.tokenizer(words).save_pretrained(folder / "my model")
    with (folder / "my rows.csv").open("w", newline="", encoding="utf-8-sig") as file:
        rows = [(f"Cat. Sat. {HOSTILE} {row}", f"Cat. Dog. {HOSTILE}") for row in range(40)]
        csv.writer(file, delimiter=";").writerows([header, *rows])
    paths = {"model_name_or_path": str(folder / "my model"), "train_file": str(folder / "my rows.csv")}
    return paths | {"max_completion_length": "6", "bf16": "false", "report_to": ""}
