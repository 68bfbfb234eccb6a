"""The web UI as a real process on loopback, and a real browser for it."""

import http.client
import json
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
import pytest

from tests import processes
from tests.processes import ROOT, free_port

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
    port: int

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def request(self, path, body=None, method=None, **headers):
        """The status, the text and the headers of the answer. A body that is no text is sent as JSON."""
        if body is not None and not isinstance(body, str):
            body, headers = json.dumps(body), {"Content_Type": "application/json"} | headers
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        try:
            named = {name.replace("_", "-"): value for name, value in headers.items()}
            connection.request(method or ("GET" if body is None else "POST"), path, body, named)
            answer = connection.getresponse()
            return answer.status, answer.read().decode(errors="replace"), answer.headers
        finally:
            connection.close()

    def is_up(self):
        try:
            return bool(self.request("/"))
        except OSError:
            return False


@contextmanager
def served(folder, *flags, launcher=(sys.executable, ROOT / "webui.py"), port_flag="--port"):
    site = Site(free_port())
    with (folder / "server.log").open("w") as log:
        command = [*map(str, launcher), port_flag, str(site.port), *flags]
        server = subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, stdout=log, stderr=subprocess.STDOUT)
    try:
        wait_until(lambda: site.is_up() or server.poll() is not None)
        assert server.poll() is None, (folder / "server.log").read_text()
        yield site
    finally:
        if server.poll() is None:
            for process in [*psutil.Process(server.pid).children(recursive=True), server]:
                process.kill()
        server.wait()


@contextmanager
def chromium():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE * 1000)
    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_QUIET_BROWSER)
        yield browser
        browser.close()
