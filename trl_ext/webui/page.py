"""The page: Configure, and for a trusted visitor, Run and Inspect."""

import json
from contextlib import suppress
from pathlib import Path

import gradio as gr

from trl_ext.webui.access import Access
from trl_ext.webui.configure_tab import build_editor
from trl_ext.webui.events import DIRECT, Ask
from trl_ext.webui.inspect_tab import InspectTab
from trl_ext.webui.markup import render
from trl_ext.webui.monitor.library import Library
from trl_ext.webui.run_tab import RunTab

_STORAGE_KEY = "trl_ext.page.1"  # it ends in the version of what is stored


def build_page(access: Access, runs_dir: Path, ask: Ask) -> gr.Blocks:
    with gr.Blocks(title="trl_ext", analytics_enabled=False, fill_width=True) as page:
        gr.HTML(render("header", is_trusted=access.is_trusted), js_on_load=None, apply_default_css=False)
        if access.is_trusted:
            _build_tabs(page, Library(runs_dir), ask)
        else:
            build_editor(ask, is_trusted=False)  # what is not built cannot be called
    return page


def _build_tabs(page: gr.Blocks, library: Library, ask: Ask) -> None:
    with gr.Tabs() as tabs:
        with gr.Tab("Configure", id="configure", render_children=True) as configure:
            editor = build_editor(ask, is_trusted=True)
        with gr.Tab("Run", id="run") as run:
            run_tab = RunTab(library, ask)
        with gr.Tab("Inspect", id="inspect") as inspect:
            inspect_tab = InspectTab(library, ask)
    open_tab = gr.Textbox("configure", visible=False)
    for tab in (configure, run, inspect):
        tab.select(None, None, open_tab, js=f"() => '{tab.id}'")
    run_tab.connect(editor, tabs, open_tab)
    inspect_tab.connect(page, open_tab, run_tab.chosen)
    _keep_across_reloads(page, tabs, [open_tab, *run_tab.remembered, *inspect_tab.remembered])


def _keep_across_reloads(page: gr.Blocks, tabs: gr.Tabs, components: list[gr.components.Component]) -> None:
    """The first of `components` names the open tab."""
    stored = gr.Textbox(visible=False)

    def restore(text: str | None) -> list[object]:
        with suppress(ValueError):
            if isinstance(values := json.loads(text or ""), list) and len(values) == len(components):
                return [gr.Tabs(selected=values[0]), *values]
        return [gr.skip()] * (1 + len(components))

    page.load(restore, stored, [tabs, *components], js=f"() => localStorage.getItem('{_STORAGE_KEY}')", **DIRECT)
    changes = [component.change for component in components]  # type: ignore[attr-defined]
    store = f"(...values) => {{ localStorage.setItem('{_STORAGE_KEY}', JSON.stringify(values)); }}"
    gr.on(changes, None, components, js=store, trigger_mode="multiple")
