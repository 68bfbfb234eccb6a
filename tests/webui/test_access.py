"""Who may do what. Each server is a real one on loopback, and no tunnel is ever opened."""

import json
import sys
from pathlib import Path
from unittest.mock import Mock
from urllib.parse import quote

import pytest

from tests import tiny
from tests.webui.forms import review
from tests.webui.serving import served_here
from trl_ext.errors import UsageError
from trl_ext.webui import main, server
from trl_ext.webui.access import PASSWORD_VARIABLE, Access
from trl_ext.webui.form import editor, starting
from trl_ext.webui.form.plan import Draft
from trl_ext.webui.form.recipes import all_recipes, get_recipe

DRAFT = {"format_version": 1, "recipe": "slateq", "texts": {}}
START = {"action": "start", "draft": DRAFT}


@pytest.fixture
def started(monkeypatch):
    """The commands that would have been run."""
    commands = []
    monkeypatch.setattr(starting, "spawn", lambda run, command, *_: commands.append(command))
    return commands


@pytest.fixture
def tunnel(monkeypatch):
    """In place of Gradio's."""
    networking = Mock(**{"setup_tunnel.return_value": "http://link.test"})
    monkeypatch.setitem(sys.modules, "gradio.networking", networking)
    return networking.setup_tunnel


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
    monkeypatch.setattr("trl_ext.webui.Worker", worker := Mock())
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


def test_no_route_answers_without_the_token(tmp_path):
    asked, access = Mock(), Access(password="sesame")
    routes = {route.path for route in server._routes(access, asked, tmp_path)}
    assert routes == {"/", "/ask", "/upload", "/login"} and access.token != Access().token
    with served_here(tmp_path / "runs", wrap=lambda _: asked) as site:
        for token in ("", site.token[:-1], site.token.upper(), "é"):
            for route in (*routes, "/static/page.js"):
                for body in (None, START):
                    status, text, _ = site.request(f"{route}?name=a.csv&token={quote(token)}", body, X_Token=token)
                    assert status in ((404,) if (route, body) == ("/login", START) else (401,)), (route, body)
                    assert site.token not in text and "Configure</button>" not in text
        assert not asked.called and not (tmp_path / "runs").exists()
        status, text, headers = site.request(f"/?token={site.token}", X_Token="")
        assert status == 200 and "Configure</button>" in text
        assert "frame-ancestors 'none'" in headers["Content-Security-Policy"] and "Set-Cookie" not in headers


def test_only_the_page_itself_can_start_a_run(started, tmp_path):
    with served_here(tmp_path / "runs") as site:
        for headers in (
            {"Origin": "http://other.test"},
            {"Origin": "null"},
            {"Origin": f"http://127.0.0.1:{site.port + 1}"},
            {"Host": f"other.test:{site.port}", "Origin": f"http://other.test:{site.port}"},
            {"Host": "other.test", "X_Forwarded_Host": f"127.0.0.1:{site.port}"},
        ):
            assert site.request("/ask", START, **headers)[0] == 403, headers
        assert site.request("/ask", "{")[0] == site.request("/ask", " " * 2**20 + "{}")[0] == 400
        assert not started and not (tmp_path / "runs").exists()
        assert site.request("/ask", START, Origin=site.url)[0] == 200 and len(started) == 1
        with pytest.raises(UsageError, match="port is taken"), served_here(tmp_path, site.port):
            pass


def test_a_shared_page_only_writes_configs(started, tunnel, tmp_path):
    (rows := tmp_path / "rows.csv").write_text("document,summary\na secret,b\nc,d\n")
    draft = DRAFT | {"recipe": "summarize", "texts": {"train_file": str(rows)}}
    with served_here(tmp_path / "runs", share=True) as site:
        reviewed = site.ask("review", draft=draft)
        assert "train_file" in reviewed["review"]["exports"]["yaml"]["text"]
        for action in ("preview", "start", "resume", "score", "check", "watch", "stop", "kill"):
            assert "only writes configs" in site.ask(action, draft=draft)["failure"]
        assert site.request("/upload?name=a.csv", "rows")[0] == 404
        rows.unlink()
        assert site.ask("stamp", draft=draft)["stamp"] == reviewed["stamp"]
        assert "the data" in site.ask("rehearse", draft=draft)["unchecked"]
        assert site.request("/ask", {"action": "stamp"}, Host="link.test", Origin="https://link.test")[0] == 200
        assert tunnel.call_args.args[:2] == ("127.0.0.1", site.port)
    assert not started and not (tmp_path / "runs").exists()


def test_a_password_opens_a_shared_page(started, tunnel, tmp_path, monkeypatch):
    monkeypatch.setattr(server, "_SECONDS_AFTER_WRONG_PASSWORD", 0)
    with served_here(tmp_path, share=True, password="sesame") as site:
        assert not site.token and site.request("/login", "open")[0] == site.request("/ask", START)[0] == 401
        token = json.loads(site.request("/login", "sesame")[1])["token"]
        assert site.request("/ask", START, X_Token=token)[0] == 200 and len(started) == 1


def test_an_upload_stays_in_its_folder_and_replaces_nothing(tmp_path, monkeypatch):
    def send(name, content):
        return json.loads(site.request(f"/upload?name={name}", content)[1])

    monkeypatch.setattr(server, "MOST_MEGABYTES", 1)
    with served_here(tmp_path) as site:
        sent = {"rows.csv": b"\xff\xfea\0", "..%2F..%2Frows.csv": b"b", "..": b"c", "%00" + "%E6%91%98" * 200: b"d"}
        paths = [Path(send(name, content)["path"]) for name, content in [*sent.items(), ("rows.csv", b"e" * 10**6)]]
        assert "over 1 MB" in send("large.csv", b"f" * (10**6 + 1))["failure"]
        assert "No runs yet" in site.ask("watch", view="")["panes"]["status"]
    assert [path.read_bytes()[:4] for path in paths] == [*sent.values(), b"eeee"]
    assert sorted(paths) == sorted(path for path in tmp_path.glob("_uploads/*/*"))
    assert (tmp_path / "_uploads").stat().st_mode & 0o077 == 0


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
        editor.rehearsed(Draft(get_recipe("summarize"), {"model_name_or_path": folder}), is_trusted=False)
        assert not events
        review("summarize", is_trusted=True, model_name_or_path=folder)
        assert events
    finally:
        is_watching.clear()
