"""Lets through only the page's own requests. Gradio also has routes that upload, serve and proxy files."""

import re
from collections.abc import Callable
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trl_ext.webui.access import Access

_READS = re.compile(
    r"/(|config|theme\.css|favicon\.ico|manifest\.json|(assets|static)/.+|gradio_api/(startup-events|info|heartbeat/\w+))"
)
_FORM_CALLS = ("/login", "/gradio_api/component_server")
_EVENTS = "/gradio_api/run/predict"
_MOST_BYTES = 2**20


class Gate:
    def __init__(self, app: ASGIApp, access: Access, share_url: Callable[[], str | None]) -> None:
        self._app, self._access, self._share_url = app, access, share_url

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_unframed(message: Message) -> None:
            if message["type"] == "http.response.start":  # in a frame, another site could steer a click to Start
                MutableHeaders(scope=message)["Content-Security-Policy"] = "frame-ancestors 'none'"
            await send(message)

        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        elif scope["type"] != "http":
            await send({"type": "websocket.close"})
        elif refusal := self._refusal(scope["method"], scope["path"], Headers(scope=scope)):
            await PlainTextResponse(refusal[1], refusal[0])(scope, receive, send)
        else:
            await self._app(scope, receive, send_unframed)

    def _refusal(self, method: str, path: str, headers: Headers) -> tuple[int, str] | None:
        host, shared = headers.get("host", "").lower(), urlsplit(self._share_url() or "").netloc
        name = re.sub(r":\d+$", "", host).strip("[]")
        if not (self._access.knows_host(name) or (shared and name == shared)):
            return 403, "This page is not served under that host name. If it is yours, start with --allow_host NAME."
        origin = headers.get("origin")
        is_foreign = origin is not None and origin.lower().partition("://")[2] not in (host, shared or host)
        if is_foreign or (method == "POST" and headers.get("sec-fetch-site", "same-origin") != "same-origin"):
            return 403, "Requests from other sites are refused."
        if method in ("GET", "HEAD") and _READS.fullmatch(path):
            return None
        posts = (*_FORM_CALLS, _EVENTS) if self._access.is_trusted else _FORM_CALLS
        if method != "POST" or path.rstrip("/") not in posts:
            return 404, "The web UI has no such route."
        if not (length := headers.get("content-length", "")).isdecimal() or int(length) > _MOST_BYTES:
            return 413, "A request must state its length, and be no more than a megabyte."
        if "login" not in path and not headers.get("content-type", "").startswith("application/json"):
            return 415, "A request must be JSON."
        return None
