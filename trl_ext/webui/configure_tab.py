"""The form, as one Gradio component.

A recipe has some 250 options. As components of their own, each edit would send and redraw all of them.
"""

from typing import Any

import gradio as gr

from trl_ext.errors import UsageError
from trl_ext.webui.loading import wait_for_trainers
from trl_ext.webui.markup import STATIC, explain, render


def build_editor(is_trusted: bool) -> gr.HTML:
    def ask(question: Any) -> dict[str, Any]:
        try:
            return _answer(question, is_trusted)
        except Exception as error:
            return {"failure": explain(error)}

    return gr.HTML(
        render("editor", is_trusted=is_trusted),
        js_on_load=(STATIC / "editor.js").read_text(encoding="utf-8"),
        server_functions=[ask],
        apply_default_css=False,
        elem_id="editor",
    )


def _answer(question: Any, is_trusted: bool) -> dict[str, Any]:
    wait_for_trainers()
    from trl_ext.webui.form import editor, probes
    from trl_ext.webui.form.config_files import read_config
    from trl_ext.webui.form.plan import Draft, Plan

    if not isinstance(question, dict):
        raise UsageError("The page and the server do not agree. Reload the page.")
    draft, text, notes = Draft.from_page(question.get("draft")), str(question.get("text", "")), list[str]()
    match question.get("action"):
        case "review":
            return {"review": editor.review(draft, is_trusted)}
        case "preview" if is_trusted:
            return {"preview": render("preview", **probes.preview_rows(Plan(draft, reads_files=True)))}
        case "open":
            pass
        case "preset":
            draft, notes = editor.load_preset(draft.recipe, text)
        case "yaml":
            draft, notes = read_config(text, draft.recipe)
        case "verl":
            draft, notes = editor.load_verl(text)
        case _:
            raise UsageError("This page cannot do that. It only writes configs.")
    form, review = editor.form_of(draft.recipe, is_trusted), editor.review(draft, is_trusted)
    return {"draft": draft.for_page(), "notes": notes, "form": form, "review": review}
