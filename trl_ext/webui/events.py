"""What the tabs' Gradio events share."""

from collections.abc import Callable
from typing import Any

Ask = Callable[[Any], dict[str, Any]]
"""Puts a question to `form.service.Service`."""

DIRECT: dict[str, Any] = {"queue": False, "api_visibility": "private", "show_progress": "hidden"}
"""One request and one answer. An event that went through the queue would wait behind a slow one."""

WITH_DRAFT = "(_, ...others) => [JSON.stringify(window.trlExtDraft?.() ?? null), ...others]"
"""As an event's `js`, it puts the form, as JSON, in place of the first input."""
