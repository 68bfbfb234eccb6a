"""The Inspect tab: a run's samples, what the rewards pay for a typed text, and `trl-ext check`."""

import json
from collections.abc import Callable
from typing import Any

import gradio as gr

from trl_ext.webui.events import DIRECT, WITH_DRAFT, Ask
from trl_ext.webui.markup import notice, or_notice, render
from trl_ext.webui.monitor.library import Library
from trl_ext.webui.monitor.samples import ORDERS, SOURCES, before_and_after
from trl_ext.webui.run_tab import html_pane, run_chooser


class InspectTab:
    def __init__(self, library: Library, ask: Ask) -> None:
        self._library, self._ask = library, ask
        self._draft = gr.Textbox(visible=False)
        with gr.Row(elem_classes="controls"):
            self._run = run_chooser("Samples of", scale=3)
            self._source = gr.Dropdown(SOURCES, label="From", filterable=False, scale=2, min_width=140)
            self._order = gr.Dropdown(ORDERS, label="Order", filterable=False, scale=2, min_width=140)
            self._page = gr.Number(1, label="Page", precision=0, min_width=90)
            self._reload = gr.Button("Refresh", min_width=100)
        self._samples = html_pane("samples")
        gr.HTML(render("heading", title="Try the rewards", text="What the rewards under Configure would pay."))
        with gr.Row(elem_classes="controls"):
            self._texts = [
                gr.Textbox(label=name, lines=4, min_width=260) for name in ("Document", "Reference", "Summary")
            ]
        self._score = gr.Button("Score", variant="primary", elem_classes="compact")
        self._scored = html_pane("scored")
        explanation = "trl-ext check scores degenerate texts beside the reference, on the first rows of your data."
        gr.HTML(render("heading", title="Check the rewards", text=explanation))
        self._check = gr.Button("Run the check", variant="primary", elem_classes="compact")
        self._checked = html_pane("checked")
        self._latest = {"score": "", "check": ""}
        self.remembered = [self._source, self._order, self._page, *self._texts]

    def connect(self, page: gr.Blocks, open_tab: gr.Textbox, chosen_run: gr.Dropdown) -> None:
        choices = [self._run, self._source, self._order, self._page]
        follows = [open_tab.change, chosen_run.change]
        gr.on(follows, self._offer, chosen_run, self._run, trigger_mode="always_last", **DIRECT)
        self._run.input(None, self._run, chosen_run, js="(name) => name")
        changes = [open_tab.change, self._reload.click, *(each.change for each in choices)]  # type: ignore[attr-defined]
        gr.on(changes, self._show_samples, choices, self._samples, trigger_mode="always_last", **DIRECT)
        for button, action, inputs, pane, waiting in (
            (self._score, "score", self._texts, self._scored, "Scoring. A reward's model is loaded the first time."),
            (self._check, "check", [], self._checked, "Checking. It loads the model, which can take a minute."),
        ):
            busy = button.click(_busy(waiting), None, [pane, button], **DIRECT)
            done = busy.then(self._asking(action), [self._draft, *inputs], pane, js=WITH_DRAFT, **DIRECT)
            done.then(lambda: gr.Button(interactive=True), None, button, **DIRECT)
        page.load(lambda: list(self._latest.values()), None, [self._scored, self._checked], **DIRECT)

    def _asking(self, action: str) -> Callable[..., str]:
        """The answer may take minutes, so it is kept for a reloaded page."""

        def ask(draft: str, *texts: str | None) -> str:
            answer = self._ask({"action": action, "draft": json.loads(draft), "texts": [text or "" for text in texts]})
            self._latest[action] = answer.get("html") or notice(answer["failure"], "error")
            return self._latest[action]

        return ask

    def _offer(self, name: str | None) -> gr.Dropdown:
        names = list(self._library.all())
        return gr.Dropdown(choices=names, value=name if name in names else next(iter(names), None))

    def _show_samples(self, name: str | None, source: str, order: str, page: int | None) -> str:
        if not name:
            return notice("No runs yet. Their samples will show here, with each sentence coloured by its score.")
        return or_notice(
            lambda: render("samples", **before_and_after(self._library.get(name), source, order, page or 1))
        )


def _busy(text: str) -> Any:
    return lambda: (notice(text, "busy"), gr.Button(interactive=False))
