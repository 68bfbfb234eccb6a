"""Answers the page. What needs a trainer goes on to the form's process; the rest does not wait for that."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from trl_ext.webui.access import Access
from trl_ext.webui.form import as_path
from trl_ext.webui.markup import explain, render
from trl_ext.webui.monitor.library import Library
from trl_ext.webui.monitor.panes import panes
from trl_ext.webui.monitor.processes import stop

Ask = Callable[[Any], dict[str, Any]]
"""Puts a question to `form.service.Service`."""

OUTLINES = Path(__file__).parent / "outlines.json"
"""The forms as `make records` found them. They stand in while the form's process imports the trainers."""


class Desk:
    def __init__(self, access: Access, runs_dir: Path, ask: Ask) -> None:
        self._access, self._library, self._ask = access, Library(runs_dir), ask

    def answer(self, question: Any) -> dict[str, Any]:
        """Each answer has the "stamp" of the settings that it is about. Whatever goes wrong is its "failure"."""
        try:
            stamp = self._stamp(question.get("draft"))  # first, since a file may change during a slow answer
            return self._answer(question) | {"stamp": stamp}
        except Exception as error:
            return {"failure": explain(error)}

    def _answer(self, question: dict[str, Any]) -> dict[str, Any]:
        match question.get("action"):
            case "stamp":
                return {}
            case "outline":
                return _outline(question["draft"]["recipe"], self._access.is_trusted)
            case "watch" if self._access.is_trusted:
                return {"panes": panes(self._library, question["view"])}
            case "stop" | "kill" as action if self._access.is_trusted:
                stop(self._library.get(question["run"]), at_once=action == "kill")
                return {}
        return self._ask(question)

    def _stamp(self, draft: Any) -> str:
        """It changes with the form, with any file that the form names, and when the server starts again."""
        files = []
        for text in draft["texts"].values() if draft and self._access.is_trusted else ():
            for line in map(as_path, str(text).split("\n")):
                for name in (line, line.rpartition(":")[0], f"{line}/config.json"):  # data, a reward, or a model
                    with suppress(OSError, ValueError, RuntimeError):
                        if (path := Path(name).expanduser()).is_file():
                            files.append(path.stat().st_mtime_ns)
        return hashlib.sha256(json.dumps([self._access.token, draft, files], sort_keys=True).encode()).hexdigest()


def json_fields() -> list[str]:
    return sorted(
        {each["name"] for each in json.loads(OUTLINES.read_bytes())["fields"].values() if each["kind"] == "json"}
    )


def _outline(name: str, is_trusted: bool) -> dict[str, Any]:
    stored = json.loads(OUTLINES.read_bytes())
    if (recipe := stored["recipes"].get(name)) is None:
        return {}
    return {
        "form": render("form", **recipe["form"], fields=stored["fields"], is_trusted=is_trusted),
        "review": recipe["review"],
    }
