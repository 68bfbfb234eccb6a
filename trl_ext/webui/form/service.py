"""All that the page may ask of the form. Questions and answers are plain data."""

from pathlib import Path
from typing import Any

from trl_ext.errors import UsageError, in_a_command, worded_for_form
from trl_ext.webui.form import editor, probes
from trl_ext.webui.form.comparing import comparisons
from trl_ext.webui.form.config_files import read_config
from trl_ext.webui.form.plan import Draft, Plan
from trl_ext.webui.form.recipes import all_recipes
from trl_ext.webui.form.starting import resume_run, start_run
from trl_ext.webui.markup import explain, render
from trl_ext.webui.monitor.library import Library
from trl_ext.webui.monitor.samples import painted


class Service:
    def __init__(self, is_trusted: bool, runs_dir: Path) -> None:
        self._is_trusted, self._runs_dir = is_trusted, runs_dir
        all_recipes()  # now, since two threads that import transformers at once can each see half of it

    @in_a_command()
    def answer(self, question: dict[str, Any]) -> dict[str, Any]:
        """Whatever goes wrong is the answer's "failure"."""
        try:
            return self._write_config(question) or self._use_machine(question)
        except (Exception, SystemExit) as error:  # a user's reward file may do anything
            return {"failure": worded_for_form(explain(error))}

    def _write_config(self, question: dict[str, Any]) -> dict[str, Any] | None:
        text = str(question.get("text", ""))
        match question.get("action"):
            case "review":
                return {"review": editor.review(_draft(question), self._is_trusted)}
            case "open":
                draft = _draft(question)
                form = render("form", **editor.outline(draft.recipe), is_trusted=self._is_trusted)
                return {"form": form, "review": editor.review(draft, self._is_trusted)}
            case "rehearse":
                return editor.rehearsed(_draft(question), self._is_trusted)
            case "preset":
                draft, notes = editor.load_preset(_draft(question), text)
            case "yaml":
                draft, notes = read_config(text, _draft(question).recipe)
            case "verl":
                draft, notes = editor.load_verl(text)
            case _:
                return None
        return {"draft": draft.for_page(), "notes": notes}

    def _use_machine(self, question: dict[str, Any]) -> dict[str, Any]:
        if not self._is_trusted:
            raise UsageError("This page cannot do that. It only writes configs.")
        library = Library(self._runs_dir)
        if question.get("action") == "resume":
            return {"run": resume_run(library.get(question["run"]), library).name}
        if question.get("action") == "compare":
            others = [run for name, run in library.all().items() if name in question["others"]]
            return {"html": render("paired", pairs=comparisons(library.get(question["run"]), others))}
        plan = Plan(_draft(question), reads_files=True)
        match question.get("action"):
            case "start":
                return {"run": start_run(plan, library).name}
            case "preview":
                rows = probes.preview_rows(plan)
                return {"html": render("preview", **rows), "columns": rows["columns"]}
            case "check":
                return {"html": render("check", **probes.run_check(plan))}
            case "score":
                record = probes.score_text(plan, *question["texts"])
                return {"html": render("scored", sample=painted([record])[0])}
        raise UsageError("The page and the server do not agree. Reload the page.")


def _draft(question: dict[str, Any]) -> Draft:
    return Draft.from_page(question.get("draft"))
