"""The page in headless Chromium."""

import json
import re
import subprocess
import sys
import threading
from contextlib import ExitStack, redirect_stdout
from io import StringIO
from unittest.mock import Mock, patch

import pytest
from playwright.sync_api import expect
from transformers import AutoTokenizer

from tests import tiny
from tests.processes import ENVIRONMENT
from tests.reward_training.test_checker import nli
from tests.scripts import recipes
from tests.webui.pages import (
    HOSTILE,
    NAME,
    VALID,
    exported,
    fault_of,
    fill,
    holds,
    open_tab,
    reads,
    seen,
    shows,
    tiny_inputs,
    upload,
    visit,
)
from tests.webui.runs import logged, spawned
from tests.webui.serving import PATIENCE, chromium, served, served_here
from trl_ext.commands import check
from trl_ext.data.stored import write_json
from trl_ext.rewards.text_formats import mark
from trl_ext.runs.checkpoints import find_flaw, list_checkpoints
from trl_ext.scripts.run_files import read_lines
from trl_ext.webui.form import probes, starting
from trl_ext.webui.markup import format_number
from trl_ext.webui.monitor.processes import spawn

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser(rehearsals):
    with chromium() as launched:
        yield launched


@pytest.fixture
def site(tmp_path):
    with served_here(tmp_path / "runs") as started:
        yield started


@pytest.fixture
def page(browser, site, tmp_path):
    """With a valid form for a tiny model."""
    texts = {"model_name_or_path": tiny.saved(tmp_path / "model", tiny.model()), "max_completion_length": "10"}
    draft = {"drafts": {"summarize": texts | {"max_train_samples": "20"}}}
    storage = {
        "origins": [{"origin": site.url, "localStorage": [{"name": "trl_ext.form.1", "value": json.dumps(draft)}]}]
    }
    with visit(browser, site, storage_state=storage) as opened:
        expect(seen(opened, ".editor")).to_have_attribute("aria-busy", "false")
        yield opened


def test_from_an_uploaded_file_to_a_verdict(browser, tmp_path, library):
    texts = tiny_inputs(tmp_path, header=("Ticket <b>", "摘要"))
    with served(tmp_path) as site, visit(browser, site) as page:
        upload(page, "train_file", texts.pop("train_file"))
        fill(page, **texts, max_steps="4", logging_steps="1", eval_steps="4", eval_temperature="1", run_name=NAME)
        shows(fault_of(page, "document_column"), 'has no column "document"')
        shows(seen(page, ".preview"), "my_rows.csv has 40 rows.")
        shows(seen(page, ".preview td").first, HOSTILE)
        seen(page, "select#option-document_column").select_option("Ticket <b>")
        seen(page, "select#option-summary_column").select_option("摘要")
        reads(seen(page, ".messages"), VALID)

        page.click("[data-do=start]")
        reads(seen(page, "#status .state"), re.compile("finished|failed"))
        run = library.get("summarize-1")
        assert run.state == "finished", run.log
        page.reload()
        shows(seen(page, "#status .outcome"), f"Verdict: {run.report['verdict']}.")
        shows(seen(page, "#status .outcome"), run.report["reasons"][0])
        expect(seen(page, "#status .outcome")).to_be_in_viewport()
        expect(seen(page, "#curves [data-metric=eval_reward] circle")).to_have_count(2)
        shows(seen(page, "#samples article").first, re.compile(r"Start \(.*(Result|Last) \(step 4", re.DOTALL))
        expect(seen(page, "#samples article mark", has_text=HOSTILE[:-1]).first).to_be_visible()
        colours = "marks => marks.map(mark => getComputedStyle(mark).backgroundColor)"
        assert len(set(seen(page, "#samples article mark").evaluate_all(colours))) > 1
        shows(seen(page, "#comparison"), re.compile(r"Start.*step 4", re.DOTALL))
        assert run.report["config"]["run_name"] == NAME and site.token not in page.url


def test_the_form_takes_input_before_the_trainers_are_imported(browser, tmp_path):
    is_imported = threading.Event()
    with (
        served_here(tmp_path, wrap=lambda answer: lambda asked: is_imported.wait(PATIENCE) and answer(asked)) as site,
        visit(browser, site) as page,
    ):
        page.select_option("#recipe", "slateq")
        expect(seen(page, "[data-panel=Ranker]")).to_be_visible()
        page.fill("#option-num_candidates", "1")
        reads(seen(page, ".messages"), "Loading the checks.")
        is_imported.set()
        shows(fault_of(page, "num_candidates"), "cannot be filled from 1 candidate")
        page.keyboard.type("2")  # where the cursor was
        reads(seen(page, ".messages"), VALID)
        assert "num_candidates: 12" in exported(page, "yaml")


def test_start_can_be_pressed_before_the_trainers_are_imported(browser, tmp_path, library, monkeypatch):
    def sleep_instead(run, _, *rest):
        spawn(run, [sys.executable, "-S", "-c", "import time; time.sleep(600)", str(run.folder)], *rest)

    is_imported = threading.Event()
    monkeypatch.setattr(starting, "spawn", sleep_instead)
    with (
        served_here(
            tmp_path / "runs", wrap=lambda answer: lambda asked: is_imported.wait(PATIENCE) and answer(asked)
        ) as site,
        visit(browser, site) as page,
    ):
        page.fill("#option-num_generations", "2")
        page.click("[data-do=start]")
        reads(seen(page, ".messages"), "The run starts once the checks are loaded.")
        expect(seen(page, "[data-do=start]")).to_be_disabled()
        is_imported.set()
        reads(seen(page, "#status .state"), "starting")
        assert "num_generations: 2" in library.get("summarize-1").config_file.read_text()


def test_finished_runs_show_their_stages_their_unsupported_sentences_and_a_paired_comparison(browser, site, tmp_path):
    texts, folders = tiny_inputs(tmp_path), [tmp_path / "runs" / name for name in "ab"]
    data = ["--train_file", texts["train_file"], "--eval_file", texts["train_file"], "--max_eval_samples", 12]
    mark(tokenizer := AutoTokenizer.from_pretrained(checker := nli(tmp_path)), checker={"label": 0})
    tokenizer.save_pretrained(checker)
    flags = [*data, "--model_name_or_path", texts["model_name_or_path"], "--max_completion_length", 6, *recipes.QUICK]
    flags += ["--faithfulness_model", checker, "--keep_model", "last", "--eval_temperature", 1, "--learning_rate", 0.05]
    for seed, folder in enumerate(folders):
        recipes.call("recipes/summarize_ppo.py", *flags, "--seed", seed, "--output_dir", folder)
    kept = recipes.report(folders[1])
    records = read_lines(folders[1] / "predictions" / f"eval-step-{kept['steps']}.jsonl", 1)
    with visit(browser, site, "#run=b") as page:
        stages = ("Start", *["Supervised stage"] * bool(kept.get("supervised")), "Result")
        reads(seen(page, ".stages h2"), [re.compile(name) for name in stages])
        expect(seen(page, ".stages")).to_be_in_viewport()
        shows(seen(page, ".stages .kept"), format_number(kept["after"]["rouge1"]))
        row, span = next((row, each["unsupported"][0]) for row, each in enumerate(records) if each["unsupported"])
        result = seen(page, "#samples article").nth(row).locator(".sides > div").last
        reads(result.locator(".text .unsupported").filter(visible=True).first, span["text"])
        reads(result.locator("blockquote").filter(visible=True).first, f"The passage that was read: {span['passage']}")
        assert span["passage"] == records[row]["prompt"]

        page.get_by_text("Compare with").click()
        page.get_by_role("checkbox", name="a", exact=True).check()
        shows(seen(page, "#paired"), "b (B) against a (A)")
        shows(seen(page, "#paired"), "on the 12 validation rows")
        gain = kept["after"]["rouge1"] - recipes.report(folders[0])["after"]["rouge1"]
        shows(seen(page, "#paired tr", has_text="rouge1"), f"{gain:+.3f} (")


def test_the_columns_of_uploaded_logs_are_named_above_their_rows(browser, site, tmp_path):
    rows = [f"{row // 4},{row // 2},{row % 2},item {row % 5},{int(row % 3 == 0)}" for row in range(80)]
    (tmp_path / "logs.csv").write_text("\n".join(["session_id,step,position,Article,Opened", *rows]))
    with visit(browser, site) as page:
        page.select_option("#recipe", "slateq")
        expect(seen(page, "[data-panel=Ranker]")).to_be_visible()
        upload(page, "train_file", tmp_path / "logs.csv")
        for column, meaning in (("Article", "click"), ("Opened", "click"), ("Article", "item_id")):
            page.get_by_label(f"What {column} holds").select_option(label=meaning)
        reads(seen(page, ".messages"), VALID)
        assert "log_columns:\n- click=Opened\n- item_id=Article\n" in exported(page, "yaml")


def test_the_page_follows_a_restart_of_the_server(browser, tmp_path):
    with ExitStack() as first:
        site = first.enter_context(served_here(tmp_path, config_only=True))
        with visit(browser, site) as page:
            fill(page, seed="7")
            first.close()
            shows(seen(page, ".connection"), "The server does not answer.")
            page.fill("#option-max_completion_length", "9")
            expect(seen(page, "[data-do=copy]")).to_be_disabled()
            with served_here(tmp_path, site.port, config_only=True) as again:
                shows(seen(page, ".connection"), "restarted. Open the link that it printed.")
                other = page.context.new_page()
                other.goto(site.link)
                shows(seen(other, "form"), "This page needs its token")
                other.goto(again.link)
                shows(seen(page, ".export pre"), "max_completion_length: 9")
                expect(seen(page, ".connection p")).to_have_count(0)
                assert "seed: 7" in exported(page, "yaml")


def test_a_password_leads_to_the_page(browser, tmp_path):
    with served_here(tmp_path, password="sésame") as site, visit(browser, site, "#tab=run") as page:
        for password, selector, text in (("open", ".error", "not the password"), ("sésame", "#status", "No runs yet")):
            page.get_by_label("Password").fill(password)
            page.keyboard.press("Enter")
            shows(seen(page, selector), text)


def test_a_check_is_shown_only_for_the_settings_that_were_checked(page, site, tmp_path, monkeypatch):
    def run_here(command, **_):
        with patch("sys.argv", command[4:]), redirect_stdout(StringIO()) as printed:
            check.main()
        return subprocess.CompletedProcess(command, 0, printed.getvalue().encode())

    def is_stale(expected):
        open_tab(page, "Rewards")
        shows(seen(page, "#check"), "no result for the present settings" if expected else "Passed")
        expect(seen(page, "#check table")).to_have_count(0 if expected else 1)

    monkeypatch.setattr(probes, "subprocess", Mock(run=run_here))
    (rows := tmp_path / "rows.csv").write_text(
        "document,summary\n" + "A cat sat down. Dogs ran.,A cat sat down.\n" * 20
    )
    fill(page, train_file=str(rows))
    open_tab(page, "Rewards")
    page.get_by_role("button", name="Run the check").click()
    is_stale(False)
    other = page.context.new_page()
    other.goto(f"{site.url}/#tab=rewards")
    expect(other.locator(".editor")).to_have_attribute("aria-busy", "false")
    expect(seen(other, "#check > *")).to_have_count(0)

    open_tab(page, "Configure")
    page.click("[data-panel=Reward]")
    fill(page, reward_funcs="rouge2")
    is_stale(True)
    open_tab(page, "Configure")
    page.click("[data-name=reward_funcs] [data-do=reset]")
    is_stale(False)
    page.reload()
    is_stale(False)
    rows.write_text(rows.read_text().replace("cat", "dog"))
    is_stale(True)


def test_a_tried_text_earns_what_training_would_pay(page):
    fill(page, reward_funcs="rouge1")
    fill(page, reward_manager="dapo", overlong_buffer_length="8", junk_penalty="0", missing_eos_penalty="0.125")
    open_tab(page, "Rewards")
    page.get_by_role("button", name="Score").click()
    shows(seen(page, "#score .error"), "Type one")
    page.get_by_label("Reference or answer").fill("a cat sat.")
    # F1 falls from 1 to 2 × 3 / (3 + 5), and 6 tokens are half way into the last 8 of 10.
    page.get_by_label("Text to score").fill("a cat sat.\ndog ran.")
    page.get_by_role("button", name="Score").click()
    reads(seen(page, "#score h3 > span"), ["rouge1 0.75, overlong −0.5", "training pays 0.25"])
    # Cut at 10 tokens, F1 is 2 × 3 / (3 + 10).
    page.get_by_label("Text to score").fill("a cat sat. b c d b c d b c d")
    shows(seen(page, "#score"), "no result")
    page.get_by_role("button", name="Score").click()
    reads(seen(page, "#score h3 > span"), ["rouge1 0.462, overlong −1", "training pays −0.663"])
    shows(seen(page, "#score"), "It is cut off there, which costs 0.125")


def test_a_hidden_field_no_longer_counts(page):
    page.click("[data-panel=Critic]")
    fill(page, adv_estimator="gae")
    fill(page, critic_warmup="many")
    shows(fault_of(page, "critic_warmup"), "is not a whole number")
    expect(seen(page, "[data-do=start]")).to_be_disabled()
    fill(page, adv_estimator="grpo")
    reads(seen(page, ".messages"), VALID)
    shows(seen(page, ".warnings"), "critic_warmup: left out")
    expect(seen(page, "[data-do=start]")).to_be_enabled()


def test_what_the_trainer_refuses_stands_beside_its_field(page):
    page.fill("#option-max_completion_length", "500")
    shows(fault_of(page, "max_completion_length"), "The model has 192 positions")
    expect(seen(page, "[data-do=start]")).to_be_disabled()


def test_a_rate_that_is_no_number_leaves_no_command_to_copy(page):
    page.click("[data-panel=Actor]")
    fill(page, learning_rate="fast")
    shows(fault_of(page, "learning_rate"), "is not a number")
    for name in ("yaml", "bash", "powershell", "verl"):
        page.click(f"[data-format={name}]")
        shows(seen(page, ".export"), "Mend the config first.")
        expect(seen(page, ".export pre, .export .card-bar > button:enabled")).to_have_count(0)


def test_undo_goes_back_through_presets_to_ones_own_edits(page):
    own = exported(page, "yaml")
    for preset, line in (("Reinforce++", "reinforce_plus_plus"), ("GRPO with a KL loss", "grpo")):
        page.select_option("#preset", preset)
        shows(seen(page, ".export pre"), f"adv_estimator: {line}")
    page.click("[data-do=undo]")
    shows(seen(page, ".export pre"), "reinforce_plus_plus")
    page.reload()
    shows(seen(page, ".loaded"), "Preset: Reinforce++")
    page.click("[data-do=undo]")
    reads(seen(page, ".export pre"), own)
    expect(seen(page, "[data-do=undo]")).to_have_count(0)


def test_runs_are_chosen_compared_and_stopped(browser, site, library, tmp_path):
    logged(tmp_path / "runs" / "older", [0, 1])
    live = library.get(spawned(library, tmp_path / "runs" / NAME, "import time; time.sleep(600)"))
    logged(live.folder, [2, 3])
    write_json(live.progress_file, {"step": 1, "max_steps": 9, "seconds_left": 100}, 1)
    with visit(browser, site, "#run=mistyped") as page:
        shows(seen(page, "#chooser"), 'No such run: "mistyped"')
        expect(seen(page, "#status, #curves")).to_have_count(0)
        page.select_option("#run", NAME)
        shows(seen(page, "#status"), "Step 1 of 9")
        page.get_by_text("Compare with").click()
        page.get_by_role("checkbox", name="older").check()
        reads(seen(page, ".legend span"), [NAME, "older"])
        page.reload()
        reads(seen(page, ".legend span"), [NAME, "older"])

        spot = seen(page, "#control").bounding_box()
        page.get_by_role("button", name="Stop and save").dblclick()
        reads(seen(page, "#status .state"), "stopping")
        page.mouse.click(spot["x"] + spot["width"] / 2, spot["y"] + spot["height"] / 2)  # a slow second click
        expect(seen(page, "#confirm")).to_have_count(0)
        for answer, state in (("Let it go on", "stopping"), ("Yes, stop it", "stopped")):
            page.get_by_role("button", name="Stop without saving").dblclick()
            shows(seen(page, "#confirm"), "all its training is lost")
            assert library.get(NAME).is_live
            page.get_by_role("button", name=answer).click()
            reads(seen(page, "#status .state"), state)
        reads(seen(page, "#control"), "Start again")


def test_a_double_click_on_resume_does_not_cancel(browser, library, tmp_path):
    def resume_at_once(answer):
        def resume(asked):
            return {"run": spawned(library, folder, "import time; time.sleep(600)")}

        return lambda asked: (resume if asked["action"] == "resume" else answer)(asked)

    folder = tmp_path / "runs" / "paused"
    logged(folder, [0, 1])
    for path in (folder / "checkpoint-1" / "checkpoint.json", library.get("paused").stop_file):
        path.parent.mkdir()
        write_json(path, {"files": {"model.safetensors": 1}}, 1)
    with served_here(tmp_path / "runs", wrap=resume_at_once) as site, visit(browser, site, "#run=paused") as page:
        reads(seen(page, "#control"), "Resume")
        page.hover("#control")
        page.mouse.down()
        page.mouse.up()
        reads(seen(page, "#status .state"), "starting")
        expect(seen(page, "#status button:hover")).to_have_count(0)
        page.get_by_role("button", name="Cancel the run").click()
        shows(seen(page, "#confirm"), "paused: What it has done so far is lost.")
        page.keyboard.press("Enter")
        expect(seen(page, "#confirm")).to_have_count(0)
        reads(seen(page, "#status .state"), "starting")


def test_edits_outlive_a_reload_whatever_an_older_tab_does(browser, site):
    template = "Fill in {document}, token: and date"
    with visit(browser, site) as page:
        older = page.context.new_page()
        # A tab that the browser has put to sleep hears nothing of the others.
        older.add_init_script("addEventListener('storage', event => window.asleep && event.stopImmediatePropagation())")
        older.goto(site.link)
        fill(older, max_steps="9")
        holds(page, "max_steps", "9")
        older.evaluate("window.asleep = true")
        fill(page, seed="7", prompt_template=template)
        older.select_option("#recipe", "slateq")
        older.click("[data-panel=Ranker]")
        page.reload()
        expect(seen(page, "#recipe")).to_have_value("summarize")
        for name, text in (("seed", "7"), ("max_steps", "9"), ("prompt_template", template)):
            holds(page, name, text)


def test_a_preset_keeps_the_data_and_says_what_it_changed(page, tmp_path):
    presets = page.locator("#preset option").all_inner_texts()
    assert "summarize_scitldr" in presets and "summarize_rank_scitldr" not in presets
    (rows := tmp_path / "rows.csv").write_text("text,summary\n" + "".join(f"A cat {n}.,A cat.\n" for n in range(30)))
    fill(page, train_file=f"{rows} ")
    shows(seen(page, ".preview"), "rows.csv has 30 rows.")
    upload(page, "train_file", rows)
    shows(seen(page, ".export pre"), "_uploads")
    seen(page, "select#option-document_column").select_option("text")
    page.select_option("#preset", "summarize_cnn_dailymail")
    shows(seen(page, ".loaded"), "Your data stays: train_file, document_column.")
    shows(seen(page, ".loaded"), "max_completion_length: 10 → 100")
    shows(seen(page, ".export pre"), "t5-base")
    config = exported(page, "yaml")
    assert "rows.csv" in config and "document_column: text" in config and not re.search("dataset_|highlights", config)
    fill(page, seed="7")
    page.click("[data-do=undo]")
    holds(page, "max_completion_length", "10")
    holds(page, "seed", "7")


def test_a_verl_script_is_sharded_and_its_missing_file_is_marked(page, tmp_path):
    (tmp_path / "score.py").write_text("def compute_score(*_, **__):\n    return 1.0\n")
    script = (
        "python3 -m verl.trainer.main_ppo data.train_files=~/absent/train.parquet data.val_files=~/absent/test.parquet "
        "actor_rollout_ref.model.path=Qwen/Qwen3-8B actor_rollout_ref.actor.strategy=fsdp trainer.n_gpus_per_node=8"
    )
    for scorer in ("", f" reward.custom_reward_function.path={tmp_path}/score.py"):
        page.click("[data-do=import]")
        page.fill("#import-text", script + scorer)
        page.click("[data-do=verl]")
        reads(seen(page, ".panels .faulty"), [re.compile("Data"), *([] if scorer else [re.compile("Reward")])])
        shows(fault_of(page, "train_file"), "absent/train.parquet does not exist")
        shows(fault_of(page, "eval_file"), "absent/test.parquet does not exist")
    assert "accelerate_configs/fsdp2.yaml" in exported(page, "bash")


def test_a_search_leads_to_the_switch_and_a_switch_warns_of_nothing_that_was_not_set(page):
    page.fill("#search", "lora_r")
    shows(seen(page, ".waiting"), "lora_r: hidden, having no effect without use_peft.")
    seen(page, "#option-use_peft").check()
    expect(seen(page, "#option-lora_r")).to_be_visible()
    expect(seen(page, ".waiting")).to_have_count(0)
    page.select_option("#recipe", "ppo")
    expect(seen(page, "#option-prompt_column")).to_be_visible()
    fill(page, use_kl_in_reward="false")
    shows(seen(page, ".export pre"), "use_kl_in_reward: false")
    assert "kl_coef" not in seen(page, "aside").inner_text()


def test_the_restricted_page_imports_and_exports_on_a_phone(browser, tmp_path):
    with (
        served_here(tmp_path, allowed_hosts=("trainer.test",)) as site,
        visit(browser, site, viewport={"width": 375, "height": 700}) as page,
    ):
        page.select_option("#preset", "LoRA on eight GPUs with ZeRO-2")
        shows(seen(page, ".arithmetic"), "8 processes")
        assert "accelerate_configs/deepspeed_zero2.yaml" in exported(page, "bash")
        shows(seen(page, "header"), "only writes configs")
        expect(page.locator("[data-do=start], [data-do=preview], .upload, #status, #score")).to_have_count(0)

        page.click("[data-do=import]")
        page.fill("#import-text", f"python3 -m verl.trainer.main_ppo algorithm.gamma=0.9 'odd.key=<b>{HOSTILE}'")
        page.click("[data-do=verl]")
        shows(seen(page, ".loaded"), "odd.key=<b><script>")
        expect(seen(page, "#recipe")).to_have_value("ppo")
        holds(page, "gamma", "0.9")
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        page.click("[data-do=undo]")
        expect(seen(page, "#recipe")).to_have_value("summarize")

        fill(page, model_init_kwargs='{"token": "DUMMY_TOKEN"}')
        shows(seen(page, ".messages"), "model_init_kwargs holds a token")
        stored = page.evaluate("JSON.stringify([localStorage, sessionStorage])")
        shows(seen(page, ".warnings"), "a reload will not keep it")
        assert "use_peft" in stored and "DUMMY" not in stored + page.locator("aside").text_content()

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


@pytest.mark.matrix
def test_a_real_run_is_stopped_and_its_command_trains_alike(browser, tmp_path, library):
    texts = tiny_inputs(tmp_path) | {
        "run_name": NAME,
        "max_steps": "100000",
        "eval_temperature": "1",
        "sft_steps": "2",  # or it would follow max_steps, which differs below
        "eval_steps": "8",
    }
    with served(tmp_path) as site, visit(browser, site) as page:
        fill(page, **texts)
        command = exported(page, "bash")
        page.click("[data-do=start]")
        shows(seen(page, "#comparison"), re.compile(r"step 0\)\s+Latest \(step [1-9]"))
        shows(seen(page, "#log"), "/100000")
        page.get_by_role("button", name="Stop and save").dblclick()
        reads(seen(page, "#status .state"), "stopped")
        run = library.get("summarize-1")
        saved = list_checkpoints(run.folder)[-1]
        assert find_flaw(saved) is None and not run.is_live
        shows(seen(page, "#status"), saved.name)
        assert "Traceback" not in seen(page, "#log pre").inner_text()
        open_tab(page, "Rewards")
        page.get_by_role("button", name="Run the check").click()
        reads(seen(page, "#check tbody tr").first, re.compile(r"reference\s*1\.0000"))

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
