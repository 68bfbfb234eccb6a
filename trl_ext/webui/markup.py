"""All HTML comes from these templates, which escape every value."""

import logging
import math
from pathlib import Path
from typing import Any

import jinja2

from trl_ext.errors import UsageError
from trl_ext.webui.access import MOST_MEGABYTES

logger = logging.getLogger(__name__)

STATIC = Path(__file__).parent / "static"


def format_number(value: object, signed: bool = False) -> str:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        return "" if value is None else str(value)
    digits = ",.0f" if abs(value) >= 1000 else ".4g" if abs(value) >= 1 else ".3g"
    return format(value, "+" * (signed and value != 0) + digits).replace("-", "−", value < 0)


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters["number"] = format_number
_TEMPLATES.globals["most_megabytes"] = MOST_MEGABYTES
_TEMPLATES.globals["static"] = lambda name: (STATIC / name).read_text(encoding="utf-8")


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(f"{template}.html").render(values)


def explain(error: BaseException) -> str:
    """A user's mistake is shown as it is. Anything else goes to the terminal too."""
    if isinstance(error, UsageError):
        return str(error)
    logger.error("A request from the page failed.", exc_info=error)
    return f"{type(error).__name__}: {error} (the server's terminal has the traceback)"
