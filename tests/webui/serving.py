"""The web UI on loopback, and a real browser for it."""

import http.client
import json
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import urlsplit

import pytest

from tests import processes
from tests.processes import ROOT, free_port
from trl_ext.webui import server
from trl_ext.webui.access import Access
from trl_ext.webui.form.service import Service

ENVIRONMENT = processes.ENVIRONMENT | {"POWERSHELL_TELEMETRY_OPTOUT": "1", "POWERSHELL_UPDATECHECK": "Off"}
PATIENCE = 240  # seconds; only a broken test waits this long
_QUIET_BROWSER = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def program(*names):
    """Its path. CI installs both Chromium and PowerShell, so there a missing one is a failure."""
    if not (found := next(filter(None, map(shutil.which, names)), None)):
        (pytest.fail if ENVIRONMENT.get("CI") else pytest.skip)(f"{names[0]} is not on the PATH")
    return found


def wait_until(find):
    deadline = time.monotonic() + PATIENCE
    while not (found := find()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


@dataclass(frozen=True)
class Site:
    link: str
    """As the command prints it."""

    @property
    def port(self):
        return urlsplit(self.link).port

    @property
    def token(self):
        return self.link.partition("token=")[2]

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def request(self, path, body=None, **headers):
        """The status, the text and the headers of the answer. It carries the token unless `X_Token` is another."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        try:
            named = {name.replace("_", "-"): value for name, value in ({"X_Token": self.token} | headers).items()}
            body = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, body, named)
            answer = connection.getresponse()
            return answer.status, answer.read().decode(errors="replace"), answer.headers
        finally:
            connection.close()

    def ask(self, action, **details):
        return json.loads(self.request("/ask", {"action": action, **details})[1])


@contextmanager
def served_here(runs_dir, port=None, wrap=lambda answer: answer, **how):
    """In this process, which has imported the trainers already."""
    access = Access(**how)
    answer = wrap(Service(access.is_trusted, runs_dir).answer)
    with server.serving(access, port or free_port(), runs_dir, answer) as links:
        yield Site(links[0])


@contextmanager
def served(folder):
    """By the real command."""
    log = folder / "server.log"
    with log.open("w") as file:
        command = [sys.executable, ROOT / "webui.py", "--port", str(free_port())]
        # A shell's background job ignores Ctrl-C, and its children would too.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        process = subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, stdout=file, stderr=subprocess.STDOUT)
        signal.signal(signal.SIGINT, before)
    try:
        wait_until(lambda: "\n" in log.read_text() or process.poll() is not None)
        yield Site(re.search(r"The web UI is at (\S+)", log.read_text())[1])
    finally:
        process.send_signal(signal.SIGINT)
        process.wait(PATIENCE)
    assert "Traceback" not in log.read_text() and "Closed." in log.read_text()


@contextmanager
def chromium():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE * 1000)
    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_QUIET_BROWSER)
        yield browser
        browser.close()
