"""From the recipes' dataclasses to a form, and from what is typed there to a config. It runs in the worker."""


def as_path(pasted: str) -> str:
    """Without the spaces that come with a selection, or the quotes of Windows' "Copy as path"."""
    text = pasted.strip()
    return text[1:-1] if len(text) > 2 and text[0] == text[-1] == '"' else text
