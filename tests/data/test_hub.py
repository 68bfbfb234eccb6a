"""A Hub id, fetched by `datasets` from a stand-in for the Hub on this machine."""

import hashlib
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

import pytest

from tests import processes

COMMIT = "a" * 40
FILES = {
    "train.csv": "My export\r\nDocument;Summary\r\nCafé, open;007\r\nnull;NA\r\n".encode("cp1252"),
    "validation.csv": b"document,summary\nlate,1e5\n",
}
LOAD = """
import json
from trl_ext.errors import UsageError
from trl_ext.scripts.data_options import SummaryData

splits = SummaryData(dataset_name="me/notes").load(has_chat_template=False)
print(json.dumps([[row["prompt"], row["summary"]] for split in (splits.train, splits.eval) for row in split]))
try:
    SummaryData(dataset_name="me/other").load(has_chat_template=False)
except UsageError as error:
    print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = urlparse(self.path).path
        name, status, headers = path.rpartition("/")[2], 200, {"X-Repo-Commit": COMMIT}
        if "/me/notes" not in path:
            status, body, headers = 404, b"", {"X-Error-Code": "RepoNotFound"}
        elif "/resolve/" in path and name in FILES:
            body, headers["ETag"] = FILES[name], hashlib.sha1(FILES[name]).hexdigest()
        elif "/paths-info/" in path or path.endswith(f"/tree/{COMMIT}"):
            listed = [{"type": "file", "path": each, "size": len(FILES[each]), "oid": COMMIT} for each in FILES]
            body = json.dumps(listed).encode()
        elif path.endswith("/me/notes") or "/revision/" in path:
            body = json.dumps({"id": "me/notes", "sha": COMMIT}).encode()
        else:
            status, body, headers["X-Error-Code"] = 404, b"", "EntryNotFound"
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    do_HEAD = do_POST = do_GET


@pytest.mark.slow
def test_a_hub_id_gives_the_same_text_and_a_wrong_one_is_named(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {name: value for name, value in processes.ENVIRONMENT.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",  # datasets would report to a host of its own
            "NO_PROXY": "127.0.0.1",
        }
        try:
            printed = subprocess.check_output([sys.executable, "-c", LOAD], env=environment, text=True)
        finally:
            server.shutdown()
    *_, rows, refusal = printed.splitlines()
    assert json.loads(rows) == [["Café, open", "007"], ["null", "NA"], ["late", "1e5"]]
    assert refusal.startswith('The data set "me/other" cannot be loaded') and "Check --dataset_name" in refusal
