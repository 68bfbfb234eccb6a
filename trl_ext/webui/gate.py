"""Lets a request through only if it has the token, and comes from the page itself."""

import hmac
import re
import secrets

from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from trl_ext.webui.access import Access
from trl_ext.webui.markup import render

# In a frame, another site could steer a click to Start.
_POLICY = (
    "default-src 'none'; script-src 'nonce-{}'; style-src 'unsafe-inline'; img-src data:; connect-src 'self'; "
    "base-uri 'none'; frame-ancestors 'none'"
)


class Gate:
    """The token travels in a header. A cookie would also go to any other user's server on another port."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(Request(scope)) or self._app)(scope, receive, send)

    def _refusal(self, request: Request) -> Response | None:
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        if not self._access.knows_host(re.sub(r":\d+$", "", host).strip("[]")):
            return failure("This page is not served under that host name. If it is yours, add --allow_host NAME.", 403)
        if origin is not None and origin.lower().partition("://")[2] not in (host, *self._access.allowed_hosts):
            return failure("Requests from other sites are refused.", 403)
        route = request.method, request.scope["path"]
        if route == ("GET", "/") and not is_same(request.query_params.get("token", ""), self._access.token):
            return page("locked", 401, has_password=self._access.password is not None)
        if route in (("GET", "/"), ("POST", "/login")):
            return None
        if not is_same(request.headers.get("x-token", ""), self._access.token):
            return failure("The token is missing, or is that of an earlier start.", 401)
        return None


def is_same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode(errors="replace"))


def failure(message: str, status: int) -> Response:
    return JSONResponse({"failure": message}, status)


def page(template: str, status: int = 200, **values: object) -> Response:
    """Its scripts and styles are inside it, so that no route has to serve files."""
    nonce = secrets.token_hex()
    headers = {"Content-Security-Policy": _POLICY.format(nonce), "Cache-Control": "no-store"}
    return HTMLResponse(render(template, nonce=nonce, **values), status, headers)
