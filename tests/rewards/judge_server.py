"""A chat server on 127.0.0.1, which answers as a test tells it to."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def count_cats(material):
    """5 for each cat in what is graded."""
    return json.dumps(
        {"reason": "cats", "score": min(material.get("sentence", material.get("response")).count("cat"), 2) * 5}
    )


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(request | {"authorization": self.headers["Authorization"], "path": self.path})
            server.live += 1
            server.most_at_once = max(server.most_at_once, server.live)
        material = json.loads(request["messages"][-1]["content"].rpartition("\n")[2])
        answer = server.refusal(request) or server.answer(material)
        with server.lock:
            server.live -= 1
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": answer}}
        status, body = answer if isinstance(answer, tuple) else (200, json.dumps({"choices": [choice]}))
        with suppress(ConnectionError):  # the client has timed out
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body.encode())))
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            server.write(self.wfile, body.encode())

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def serving(answer=count_cats):
    """`answer` gets the judge's material, and gives the reply's text, or a status and a whole body."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.requests, server.lock = answer, [], threading.Lock()
        server.refusal, server.write = lambda request: None, lambda file, body: file.write(body)
        server.live = server.most_at_once = 0
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
