"""The form, as one Gradio component.

A recipe has some 250 options. As components of their own, each edit would send and redraw all of them.
"""

from typing import Any

import gradio as gr

from trl_ext.training.secrets import SECRET_IN_TEXT
from trl_ext.webui.events import Ask
from trl_ext.webui.markup import STATIC, render


def build_editor(answer: Ask, is_trusted: bool) -> gr.HTML:
    def ask(question: Any) -> dict[str, Any]:  # the script calls it by this name
        return answer(question)

    return gr.HTML(
        render("editor", is_trusted=is_trusted, secret=SECRET_IN_TEXT),
        js_on_load=(STATIC / "editor.js").read_text(encoding="utf-8"),
        server_functions=[ask],
        apply_default_css=False,
        elem_id="editor",
    )
