"""The Run tab, as HTML for each of its panes."""

from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qs

from trl_ext.webui.markup import explain, render
from trl_ext.webui.monitor.curves import charts, metric_names
from trl_ext.webui.monitor.library import Library
from trl_ext.webui.monitor.samples import before_and_after
from trl_ext.webui.monitor.tables import comparison, headlines, overview

_NO_RUNS = "No runs yet. Set one up under Configure, and press Start run."


def panes(library: Library, address: str) -> dict[str, str]:
    """`address` is what follows # in the page's own: the run, those to compare it with, the curves and the samples."""
    runs, view = library.all(), parse_qs(address)
    if not runs and "run" not in view:
        return {"status": render("notice", text=_NO_RUNS, tone="plain")}
    names = list(dict.fromkeys([*view.get("run", list(runs))[:1], *view.get("with", [])]))
    shown, wanted = [runs[name] for name in names if name in runs], view.get("curve", [])
    values: dict[str, Callable[[], dict[str, Any]]] = {
        "chooser": lambda: {"names": names, "known": list(runs)},
        "overview": lambda: {"rows": overview(list(runs.values())), "chosen": names[0]},
    }
    if run := runs.get(names[0]):
        page = next((int(each) for each in view.get("page", []) if each.isdecimal()), 1)
        source, order = (view.get(name, [""])[0] for name in ("source", "order"))
        values |= {
            "status": lambda: {"run": run},
            "stages": lambda: headlines(run),
            "menus": lambda: {"metrics": metric_names(shown), "wanted": wanted},
            "curves": lambda: {"charts": charts(shown, wanted), "runs": shown},
            "samples": lambda: before_and_after(run, source, order, page),
            "comparison": lambda: comparison(shown),
            "log": lambda: {"run": run},
        }
    return {name: _pane(name, find) for name, find in values.items()}


def _pane(template: str, find_values: Callable[[], dict[str, Any]]) -> str:
    try:
        return render(template, **find_values()).strip()
    except Exception as error:  # a damaged file spoils one pane, and not the page
        return render("notice", text=explain(error), tone="error")
