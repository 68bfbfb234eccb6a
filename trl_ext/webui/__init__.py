"""The web UI. `main` is its only public name; the rest is private to the page."""

from trl_ext.webui.command import main

__all__ = ["main"]
