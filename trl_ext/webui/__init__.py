"""`trl-ext webui`: its flags, and starting the server. `main` is the only public name of this package."""

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from trl_ext.errors import UsageError, require_extra
from trl_ext.webui.access import LOOPBACK, PASSWORD_VARIABLE, Access
from trl_ext.webui.worker import Worker

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> None:
    """Serve the web UI until Ctrl-C. `argv` holds the command's flags, by default those of this process."""
    flags = _parser().parse_args(argv)
    # Runs and rewards inherit this environment, and have no use for the password.
    from_environment = os.environ.pop(PASSWORD_VARIABLE, None)
    os.environ.update(GRADIO_ANALYTICS_ENABLED="False", HF_HUB_DISABLE_TELEMETRY="1")
    try:
        require_extra("webui", "gradio", "The web UI")
        access = Access(
            host=flags.host,
            share=flags.share,
            password=flags.password if flags.password is not None else from_environment or None,
            config_only=flags.config_only,
            allowed_hosts=tuple(flags.allow_host),
        )
        runs_dir = flags.runs_dir.expanduser()
        with closing(Worker(access.is_trusted, runs_dir)) as worker:
            from trl_ext.webui.server import serve  # it needs the extra

            serve(access, flags.port, runs_dir, worker.answer)
    except UsageError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("Closed. Any run that was started goes on.")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Set runs up, start them and inspect them in a browser. With --share, --allow_host or another "
        "--host, the page only writes configs unless a password is set.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--port", type=_port, default=7860, help="The port to listen on (default: %(default)s).")
    add("--host", default=LOOPBACK[0], help="The address to listen on (default: %(default)s).")
    add("--share", action="store_true", help="Also open a public link, through Gradio's tunnel.")
    add("--password", help=f"Ask for this at login. Other users can see a flag, so prefer ${PASSWORD_VARIABLE}.")
    add("--config_only", action="store_true", help="Only write configs, even on this machine.")
    add("--allow_host", nargs="+", default=[], metavar="NAME", help="Further names that the page is reached by.")
    add("--runs_dir", type=Path, default=Path("runs"), help="Where runs are put and found (default: %(default)s).")
    return parser


def _port(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 65535:
        raise argparse.ArgumentTypeError(f"{text} is no port. Pass a number from 1 to 65535")
    return int(text)
