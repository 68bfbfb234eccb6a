"""Serving the page through Gradio, with all that the page does not need turned off."""

import asyncio
import gc
import hmac
import time
from functools import partial
from pathlib import Path

import gradio as gr
from starlette.middleware import Middleware

from trl_ext.errors import UsageError
from trl_ext.webui.access import PASSWORD_VARIABLE, Access
from trl_ext.webui.events import Ask
from trl_ext.webui.gate import Gate
from trl_ext.webui.markup import STATIC
from trl_ext.webui.page import build_page

_SECONDS_AFTER_WRONG_PASSWORD = 1


def serve(access: Access, port: int, runs_dir: Path, ask: Ask) -> None:
    page = launch(access, port, runs_dir, ask)
    print(f"The web UI is at {page.local_url}", flush=True)
    if not access.is_trusted:
        way_out = "" if access.config_only else f" To start runs too, set ${PASSWORD_VARIABLE}."
        print(f"It only writes configs.{way_out}", flush=True)
    try:
        gc.freeze()  # else a full collection walks every module, in the middle of an edit
        gc.enable()
        while True:
            time.sleep(60)
    finally:
        page.close(verbose=False)


def launch(access: Access, port: int, runs_dir: Path, ask: Ask) -> gr.Blocks:
    """Start serving, in a thread. Each setting is given, since Gradio would take a missing one from the environment."""
    page, logins = build_page(access, runs_dir, ask), asyncio.Lock()

    async def knows_password(_: str, password: str) -> bool:
        async with logins:  # guesses wait their turn
            is_right = hmac.compare_digest(password.encode(), (access.password or "").encode())
            await asyncio.sleep(0 if is_right else _SECONDS_AFTER_WRONG_PASSWORD)
        return is_right

    try:
        page.launch(
            server_name=f"[{access.host}]" if ":" in access.host and "[" not in access.host else access.host,
            server_port=port,
            share=access.share,
            auth=knows_password if access.password else None,  # type: ignore[arg-type]  # Gradio awaits it
            auth_message="Any user name will do.",
            app_kwargs={"middleware": [Middleware(Gate, access=access, share_url=lambda: page.share_url)]},
            theme=_theme(),
            css_paths=STATIC / "page.css",
            favicon_path=STATIC / "icon.svg",
            footer_links=[],
            run_history=False,
            enable_monitoring=False,
            mcp_server=False,
            ssr_mode=False,  # it would start Node
            num_workers=0,
            pwa=False,
            quiet=True,
            prevent_thread_lock=True,
        )
    except OSError as error:
        raise UsageError(
            f"Cannot listen on {access.host}, port {port}: the port is taken, or the address is not this machine's. "
            "Pass another --port or --host."
        ) from error
    return page


def _theme() -> gr.themes.Base:
    """Its fonts come with Gradio, so that the page asks no other site for anything."""
    local = partial(gr.themes.LocalFont, weights=(400, 700))  # its files for 600 lack most letters
    return gr.themes.Base(
        primary_hue="indigo",
        neutral_hue="slate",
        font=(local("IBM Plex Sans"), "system-ui", "sans-serif"),
        font_mono=(local("IBM Plex Mono"), "ui-monospace", "monospace"),
    ).set(
        body_text_color_subdued="*neutral_500",
        button_primary_background_fill="*primary_600",
        button_primary_background_fill_hover="*primary_700",
        input_background_fill="*background_fill_primary",
        input_background_fill_dark="*neutral_900",
        input_border_width="1px",
        input_border_color="*neutral_300",
        input_radius="7px",
        input_padding="7px 10px",
        block_background_fill_dark="*neutral_900",
        block_title_text_size="13px",
        button_large_radius="7px",
    )
