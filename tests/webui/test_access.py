"""Who may do what. Each server is a real one on loopback, and no tunnel is ever opened."""

import json
import sys
from contextlib import ExitStack
from unittest.mock import Mock

import gradio as gr
import pytest

from tests import tiny
from tests.processes import free_port
from tests.webui.forms import review
from tests.webui.serving import Site
from trl_ext.errors import UsageError
from trl_ext.webui import main, server
from trl_ext.webui.access import PASSWORD_VARIABLE, Access
from trl_ext.webui.form import starting
from trl_ext.webui.form.recipes import all_recipes
from trl_ext.webui.form.service import Service

DRAFT = {"format_version": 1, "recipe": "slateq", "texts": {}}


@pytest.fixture
def serve(tmp_path, monkeypatch):
    real_launch = gr.Blocks.launch
    monkeypatch.setattr(gr.Blocks, "launch", lambda page, **how: real_launch(page, **how | {"share": False}))
    with ExitStack() as stack:

        def start(**access):
            site = Site(free_port())
            service = Service(Access(**access).is_trusted, tmp_path / "runs")
            page = server.launch(Access(**access), site.port, tmp_path / "runs", service.answer)
            stack.callback(page.close, verbose=False)
            return site, page

        yield start


@pytest.fixture
def started(monkeypatch):
    """The commands that would have been run."""
    commands = []
    monkeypatch.setattr(starting, "spawn", lambda run, command, *_: commands.append(command))
    return commands


def press_start(site, page, **headers):
    index = next((index for index, event in page.fns.items() if event.name == "_start"), 0)
    body = {"data": [json.dumps(DRAFT)], "fn_index": index, "session_hash": "a"}
    return site.request("/gradio_api/run/predict", body, **headers)[0]


def ask(site, page, action, draft=DRAFT, **headers):
    editor = next(index for index, block in page.blocks.items() if block.elem_id == "editor")
    body = {"data": {"action": action, "draft": draft}, "component_id": editor, "fn_name": "ask", "session_hash": "a"}
    status, text, _ = site.request("/gradio_api/component_server/", body, **headers)
    return json.loads(text) if status == 200 else status


@pytest.mark.parametrize(
    ("flags", "password", "is_trusted"),
    [
        ([], None, True),
        (["--host", "localhost"], None, True),
        (["--share"], None, False),
        (["--share"], "", False),
        (["--host", "0.0.0.0"], None, False),
        (["--allow_host", "trainer.test"], None, False),
        (["--share"], "sesame", True),
        (["--host", "0.0.0.0", "--password", "sesame"], None, True),
        (["--config_only"], "sesame", False),
    ],
)
def test_the_flags_decide_who_is_trusted(flags, password, is_trusted, monkeypatch):
    calls, environment = [], {} if password is None else {PASSWORD_VARIABLE: password}
    monkeypatch.setattr(server, "serve", lambda *arguments: calls.append(arguments))
    monkeypatch.setattr("os.environ", environment)
    monkeypatch.setattr("trl_ext.webui.command.Worker", worker := Mock())
    main(flags)
    access, port, *_ = calls[0]
    assert worker.call_args.args[0] is is_trusted
    assert (access.is_trusted, port) == (is_trusted, 7860)
    assert "--host" in flags or access.host == "127.0.0.1"
    assert PASSWORD_VARIABLE not in environment and environment["GRADIO_ANALYTICS_ENABLED"] == "False"


@pytest.mark.parametrize(("flags", "message"), [(["--port", "70000"], "is no port"), (["--password", " "], "is empty")])
def test_a_bad_flag_is_refused(flags, message, capsys):
    with pytest.raises(SystemExit) as stopped:
        main(flags)
    assert message in capsys.readouterr().err + str(stopped.value)


@pytest.mark.slow
def test_only_the_page_itself_can_start_a_run(serve, started, tmp_path):
    site, page = serve()
    for headers in (
        {"Origin": "http://other.test"},
        {"Origin": "null"},
        {"Origin": f"http://127.0.0.1:{site.port + 1}"},
        {"Sec_Fetch_Site": "cross-site"},
        {"Host": f"other.test:{site.port}", "Origin": f"http://other.test:{site.port}"},
        {"Host": "other.test", "X_Forwarded_Host": f"127.0.0.1:{site.port}"},
    ):
        assert press_start(site, page, **headers) == ask(site, page, "preview", **headers) == 403, headers
    assert press_start(site, page, Content_Type="text/plain") == 415
    assert not started and not (tmp_path / "runs").exists()
    assert press_start(site, page, Origin=site.url) == 200 and len(started) == 1
    assert site.request("/")[2]["Content-Security-Policy"] == "frame-ancestors 'none'"
    assert not page.analytics_enabled
    with pytest.raises(UsageError, match="port is taken"):
        server.launch(Access(), site.port, tmp_path / "runs", print)


@pytest.mark.slow
def test_a_shared_page_only_writes_configs(serve, started, tmp_path):
    site, page = serve(share=True)
    (tmp_path / "rows.csv").write_text("document,summary\na secret,b\nc,d\n")
    draft = DRAFT | {"recipe": "summarize", "texts": {"train_file": str(tmp_path / "rows.csv")}}
    assert "train_file" in ask(site, page, "review", draft)["review"]["exports"]["yaml"]["text"]
    for action in ("preview", "start", "resume", "score", "check"):
        assert "only writes configs" in ask(site, page, action, draft)["failure"]
    assert not page.fns and press_start(site, page) == 404 and not started
    assert site.request(f"/gradio_api/file={tmp_path / 'rows.csv'}")[0] == 404
    assert site.request("/gradio_api/upload", "rows")[0] == site.request("/gradio_api/queue/join", {})[0] == 404
    assert site.request("/", Host="link.test")[0] == 403
    page.share_url = "https://link.test"  # as Gradio sets it once its tunnel is open
    assert "review" in ask(site, page, "review", Host="link.test", Origin="https://link.test")


@pytest.mark.slow
def test_a_password_opens_a_shared_page(serve, started):
    site, page = serve(share=True, password="sesame")
    form = {"Content_Type": "application/x-www-form-urlencoded"}
    assert site.request("/login", "username=a&password=open", **form)[0] == 400
    assert press_start(site, page) == ask(site, page, "review") == 401 and not started
    cookies = site.request("/login", "username=a&password=sesame", **form)[2].get_all("Set-Cookie")
    cookie = "; ".join(each.partition(";")[0] for each in cookies)
    assert press_start(site, page, Cookie=cookie, Origin="http://other.test") == 403 and not started
    assert press_start(site, page, Cookie=cookie) == 200 and len(started) == 1


@pytest.mark.slow
def test_no_field_makes_the_restricted_form_open_a_file_or_start_a_process(tmp_path):
    folder, events, is_watching = tiny.saved(tmp_path / "private", tiny.model()), [], [True]

    def watch(event, arguments):
        is_reading = event in ("open", "os.listdir", "os.scandir", "os.mkdir") and folder in str(arguments[0])
        if is_watching and (is_reading or event in ("subprocess.Popen", "socket.connect", "socket.getaddrinfo")):
            events.append((event, arguments[0]))

    for name in all_recipes():
        review(name)  # what is imported late is no reading
    sys.addaudithook(watch)  # it cannot be removed
    try:
        seen = set()
        for name, recipe in all_recipes().items():
            for field in recipe.fields.values():
                is_new = (field.name, field.owner) not in seen
                seen.add((field.name, field.owner))
                if is_new and field.kind in ("text", "list", "json") and not field.choices:
                    path = folder if "model" in field.name or "dir" in field.name else f"{folder}/config.json"
                    review(name, **{field.name: path}, use_peft="true")
        assert not events
        review("summarize", is_trusted=True, model_name_or_path=folder)
        assert events
    finally:
        is_watching.clear()
