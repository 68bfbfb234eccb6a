"""What the tabs' Gradio events share."""

import json
from typing import TYPE_CHECKING, Any

from trl_ext.webui.loading import wait_for_trainers

if TYPE_CHECKING:
    from trl_ext.webui.form.plan import Plan

DIRECT: dict[str, Any] = {"queue": False, "api_visibility": "private", "show_progress": "hidden"}
"""One request and one answer. An event that went through the queue would wait behind a slow one."""

WITH_DRAFT = "(_, ...others) => [JSON.stringify(window.trlExtDraft?.() ?? null), ...others]"
"""As an event's `js`, it puts the form in place of the first input."""


def plan_from(sent: str) -> "Plan":
    wait_for_trainers()
    from trl_ext.webui.form.plan import Draft, Plan

    return Plan(Draft.from_page(json.loads(sent or "null")), reads_files=True)
