"""The Run tab, as HTML for each of its panes."""

from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import parse_qs

from trl_ext.webui.markup import notice, or_notice, render
from trl_ext.webui.monitor.curves import charts, metric_names
from trl_ext.webui.monitor.library import Library
from trl_ext.webui.monitor.samples import ORDERS, SOURCES, before_and_after
from trl_ext.webui.monitor.tables import comparison, headlines, overview


def panes(library: Library, address: str) -> dict[str, str]:
    """`address` is what follows # in the page's own: the run, those to compare it with, the curves and the samples."""
    runs, view = library.all(), parse_qs(address)

    def choice(name: str, among: tuple[str, ...]) -> str:
        return next((each for each in view.get(name, []) if each in among), among[0])

    if not runs and "run" not in view:
        return {"status": notice("No runs yet. Set one up under Configure, and press Start run.")}
    names = list(dict.fromkeys([*view.get("run", list(runs))[:1], *view.get("with", [])]))
    shown, wanted = [runs[name] for name in names if name in runs], view.get("curve", [])
    values: dict[str, Callable[[], dict[str, Any]]] = {
        "chooser": lambda: {"names": names, "known": list(runs)},
        "overview": lambda: {"rows": overview(list(runs.values())), "chosen": names[0]},
    }
    if run := runs.get(names[0]):
        page = next((int(each) for each in view.get("page", []) if each.isdecimal()), 1)
        values |= {
            "status": lambda: {"run": run},
            "stages": lambda: headlines(run),
            "menus": lambda: {"metrics": metric_names(shown), "wanted": wanted},
            "curves": lambda: {"charts": charts(shown, wanted), "runs": shown},
            "samples": lambda: before_and_after(run, choice("source", SOURCES), choice("order", ORDERS), page),
            "comparison": lambda: comparison(shown),
            "log": lambda: {"run": run},
        }
    return {name: or_notice(partial(_pane, name, find)).strip() for name, find in values.items()}


def _pane(template: str, find_values: Callable[[], dict[str, Any]]) -> str:
    return render(template, **find_values())
