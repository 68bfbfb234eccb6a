"""The web server: the page, its questions, uploads and the login."""

import asyncio
import hashlib
import json
import re
import secrets
import socket
import tempfile
import threading
import time
from collections.abc import AsyncIterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from trl_ext.errors import UsageError
from trl_ext.options.secrets import LOGIN_IN_URL, SECRET_IN_JSON
from trl_ext.webui.access import MOST_MEGABYTES, PASSWORD_VARIABLE, Access
from trl_ext.webui.gate import Gate, failure, is_same, page
from trl_ext.webui.questions import Ask, Desk, json_fields

_SECONDS_AFTER_WRONG_PASSWORD = 1
_MOST_BYTES = 2**20
_MOST_NAME_CHARACTERS = 60  # of up to four bytes each


def serve(access: Access, port: int, runs_dir: Path, ask: Ask) -> None:
    with serving(access, port, runs_dir, ask) as links:
        print(*(f"The web UI is at {link}" for link in links), sep="\n", flush=True)
        if not access.is_trusted:
            way_out = "" if access.config_only else f" To start runs too, set ${PASSWORD_VARIABLE}."
            print(f"It only writes configs.{way_out}", flush=True)
        while True:
            time.sleep(60)


@contextmanager
def serving(access: Access, port: int, runs_dir: Path, ask: Ask) -> Iterator[list[str]]:
    """Serve in a thread. Gives the page's links."""
    desk, host = Desk(access, runs_dir, ask), access.host.strip("[]")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UsageError(
            f"Cannot listen on {host}, port {port}: the port is taken, or the address is not this machine's. "
            "Pass another --port or --host."
        ) from error
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # else each answer waits 40 ms
        addresses = [f"http://{f'[{host}]' if ':' in host else host}:{port}"]
        if access.share and (public := _open_tunnel(host, port)):
            access = replace(access, allowed_hosts=(*access.allowed_hosts, public))
            addresses.append(f"https://{public}")
        app = Gate(Starlette(routes=_routes(access, desk, runs_dir)), access)
        # Its log of requests would hold the token.
        server = uvicorn.Server(uvicorn.Config(app, ws="none", lifespan="off", log_level="warning", access_log=False))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield [f"{address}/" if access.password else f"{address}/?token={access.token}" for address in addresses]
        finally:
            server.should_exit = True
            thread.join(timeout=1)  # a check may have minutes to go


def _routes(access: Access, desk: Desk, runs_dir: Path) -> list[Route]:
    logins = asyncio.Lock()

    async def home(_: Request) -> Response:
        return page(
            "page", access=access, secret_in_json=SECRET_IN_JSON, login_in_url=LOGIN_IN_URL, json_fields=json_fields()
        )

    async def ask(request: Request) -> Response:
        try:
            question = json.loads(await _body(request))
        except (ValueError, RecursionError, ClientDisconnect) as error:
            return failure(f"The request cannot be read: {error}", 400)
        answer = await run_in_threadpool(desk.answer, question)
        return Response(json.dumps(answer), media_type="application/json")  # as ASCII, which any text survives

    async def log_in(request: Request) -> Response:
        try:
            given = (await _body(request)).decode()
        except (ValueError, ClientDisconnect):
            given = ""
        async with logins:  # guesses wait their turn
            if access.password and is_same(given, access.password):
                return JSONResponse({"token": access.token})
            await asyncio.sleep(_SECONDS_AFTER_WRONG_PASSWORD)
        return failure("That is not the password.", 401)

    async def upload(request: Request) -> Response:
        try:
            path = await _store_upload(runs_dir, request.query_params.get("name", ""), request.stream())
        except (UsageError, OSError, ClientDisconnect) as error:
            return failure(f"Not uploaded. {error}", 400)
        return JSONResponse({"path": str(path)})

    posts = {"/ask": ask} | ({"/login": log_in} if access.password else {})
    posts |= {"/upload": upload} if access.is_trusted else {}
    return [Route("/", home), *(Route(path, handler, methods=["POST"]) for path, handler in posts.items())]


async def _body(request: Request) -> bytes:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _MOST_BYTES:
            raise UsageError("it is over a megabyte.")
    return body


async def _store_upload(runs_dir: Path, name: str, chunks: AsyncIterable[bytes]) -> Path:
    """Byte for byte, in a folder named after its content, so that a second file never replaces a run's data."""
    name = re.sub(r"[^\w.-]+", "_", name)[-_MOST_NAME_CHARACTERS:].lstrip(".") or "data"
    (uploads := runs_dir / "_uploads").mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=uploads) as scratch:
        draft, digest = Path(scratch, name), hashlib.sha256()
        with draft.open("wb") as file:
            async for chunk in chunks:
                if file.tell() + len(chunk) > MOST_MEGABYTES * 10**6:
                    raise UsageError(f"{name} is over {MOST_MEGABYTES} MB. Copy it to the server, and type its path.")
                digest.update(chunk)
                file.write(chunk)
        path = uploads / digest.hexdigest()[:8] / name
        path.parent.mkdir(exist_ok=True)
        return draft.replace(path)


def _open_tunnel(host: str, port: int) -> str | None:
    """The public host name."""
    from gradio.networking import setup_tunnel  # importing Gradio takes longer than all the rest of the start

    try:
        return urlsplit(setup_tunnel(host, port, secrets.token_urlsafe(32), None, None)).netloc
    except Exception as error:  # it downloads a program and runs it, which can fail in many ways
        print(f"There is no public link: {error}", flush=True)
        return None
