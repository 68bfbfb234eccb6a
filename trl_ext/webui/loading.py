"""The trainers take many seconds to import, so the page is served first."""

import threading
from importlib import import_module

_IMPORTING = threading.Lock()  # two threads that import transformers at once can each see half of it


def wait_for_trainers() -> None:
    """Call it before importing from `trl_ext.webui.form`."""
    with _IMPORTING:
        import_module("trl_ext.webui.form.editor")
        import_module("trl_ext.webui.form.probes")
        import_module("trl_ext.webui.form.recipes").all_recipes()
