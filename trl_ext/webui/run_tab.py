"""The Run tab: starting and stopping, the log, live curves, and past runs side by side."""

import json
from typing import Any

import gradio as gr

from trl_ext.webui.events import DIRECT, WITH_DRAFT, Ask
from trl_ext.webui.markup import notice, or_notice, render
from trl_ext.webui.monitor.curves import charts, metric_names
from trl_ext.webui.monitor.library import Library
from trl_ext.webui.monitor.processes import stop
from trl_ext.webui.monitor.run import Run
from trl_ext.webui.monitor.tables import comparison, overview

_SECONDS_BETWEEN_REFRESHES = 1.5
_STOP_AT_ONCE = "Stop without saving"


def html_pane(element_id: str) -> gr.HTML:
    return gr.HTML(js_on_load=None, apply_default_css=False, elem_id=element_id, elem_classes="pane")


def run_chooser(label: str, **settings: Any) -> gr.Dropdown:
    """Any name passes Gradio's check, since a reloaded page may know other runs. The library looks it up."""
    return gr.Dropdown([], label=label, allow_custom_value=True, interactive=True, **settings)


class RunTab:
    def __init__(self, library: Library, ask: Ask) -> None:
        self._library, self._ask = library, ask
        self._draft = gr.Textbox(visible=False)
        with gr.Row(elem_classes="controls"):
            self.chosen = run_chooser("Run", scale=3)
            self._stop = gr.Button("Stop and save", interactive=False, min_width=130)
            self._resume = gr.Button("Resume", interactive=False, min_width=130)
        self._message, self._status = html_pane("run-message"), html_pane("run-status")
        with gr.Row(elem_classes="controls"):
            self._others = run_chooser("Compare with", multiselect=True, min_width=260)
            self._metrics = run_chooser("Curves to show, instead of the usual", multiselect=True, min_width=260)
        self._curves = html_pane("curves")
        with gr.Row(elem_classes="beside"):
            self._log, self._comparison = html_pane("log"), html_pane("comparison")
        self._overview = html_pane("overview")
        self._timer = gr.Timer(_SECONDS_BETWEEN_REFRESHES, active=False)
        self._offered = gr.Textbox(visible=False)
        self.remembered = [self.chosen, self._others, self._metrics]

    def connect(self, editor: gr.HTML, tabs: gr.Tabs, open_tab: gr.Textbox) -> None:
        panes = [self._status, self._curves, self._comparison, self._log, self._overview]
        outputs = [*panes, self._stop, self._resume, *self.remembered, self._offered]
        changes = [self._timer.tick, open_tab.change, *(each.change for each in self.remembered)]
        gr.on(changes, self._refresh, [*self.remembered, self._offered], outputs, trigger_mode="always_last", **DIRECT)
        open_tab.change(lambda tab: gr.Timer(active=tab == "run"), open_tab, self._timer, **DIRECT)
        started = [self._message, self.chosen, tabs, open_tab]
        editor.submit(self._start, self._draft, started, js=WITH_DRAFT, **DIRECT)
        self._resume.click(self._resume_run, self.chosen, self._message, **DIRECT)
        self._stop.click(self._stop_run, [self.chosen, self._stop], self._message, **DIRECT)
        self.chosen.input(lambda: "", None, self._message, **DIRECT)

    def _start(self, draft: str) -> tuple[Any, ...]:
        answer = self._ask({"action": "start", "draft": json.loads(draft)})
        return _refusal(answer), answer.get("run", gr.skip()), gr.Tabs(selected="run"), "run"

    def _resume_run(self, name: str) -> str:
        return _refusal(self._ask({"action": "resume", "run": name}))

    def _stop_run(self, name: str, label: str) -> str:
        def stop_it() -> str:
            stop(self._library.get(name), at_once=label == _STOP_AT_ONCE)
            return ""

        return or_notice(stop_it)

    def _refresh(
        self, name: str | None, others: list[str] | None, metrics: list[str] | None, offered: str
    ) -> list[Any]:
        runs = self._library.all()
        run = runs.get(name or "") or next(iter(runs.values()), None)
        if run is None:
            empty = notice("No runs yet. Set one up under Configure, and press Start run.")
            return [empty, "", "", "", "", *[gr.Button(interactive=False)] * 2, *[gr.skip()] * 4]
        shown = [run, *(runs[other] for other in others or [] if other in runs and other != run.name)]
        panes = [
            or_notice(lambda: render("status", run=run)),
            or_notice(lambda: render("curves", charts=charts(shown, metrics or []), runs=shown)),
            or_notice(lambda: render("comparison", **comparison(shown))),
            or_notice(lambda: render("log", run=run)),
            or_notice(lambda: render("overview", rows=overview(list(runs.values())), chosen=run.name)),
        ]
        return [*panes, *_buttons(run), *_choices(list(runs), run, shown, name, offered)]


def _refusal(answer: dict[str, Any]) -> str:
    return notice(f"Not started. {answer['failure']}", "error") if "failure" in answer else ""


def _buttons(run: Run) -> list[gr.Button]:
    try:
        state = run.state
    except (ValueError, LookupError, AttributeError):  # a damaged folder; the status pane says so
        return [gr.Button(interactive=False)] * 2
    label = {"starting": "Cancel", "stopping": _STOP_AT_ONCE}.get(state, "Stop and save")
    return [
        gr.Button(label, interactive=run.is_live, variant="stop" if state == "stopping" else "secondary"),
        gr.Button(interactive=state in ("stopped", "failed")),
    ]


def _choices(names: list[str], run: Run, shown: list[Run], asked_for: str | None, offered: str) -> list[Any]:
    """The lists are sent only when they change: sending one resets a menu that is open."""
    try:
        metrics = metric_names(shown)
    except (ValueError, LookupError, TypeError):  # a damaged folder; the pane of the curves says so
        metrics = []
    if (listed := repr((names, metrics))) == offered and asked_for:
        return [gr.skip()] * 4
    # The first refresh of a reloaded page may have left before the remembered choice was put back.
    chosen = gr.Dropdown(choices=names) if asked_for or not offered else gr.Dropdown(choices=names, value=run.name)
    return [chosen, gr.Dropdown(choices=names), gr.Dropdown(choices=metrics), listed]
