"""Who may use the page, and for what."""

import ipaddress
import secrets
import socket
from dataclasses import dataclass, field

from trl_ext.errors import UsageError

LOOPBACK = ("127.0.0.1", "localhost", "::1")
PASSWORD_VARIABLE = "TRL_EXT_WEBUI_PASSWORD"
MOST_MEGABYTES = 200  # of an upload


@dataclass(frozen=True)
class Access:
    host: str = LOOPBACK[0]
    share: bool = False
    password: str | None = field(default=None, repr=False)
    config_only: bool = False
    allowed_hosts: tuple[str, ...] = ()
    token: str = field(default_factory=lambda: secrets.token_hex(24), repr=False)
    """Every request carries it. The printed link holds it, or else the password earns it."""

    def __post_init__(self) -> None:
        if self.password is not None and not self.password.strip():
            raise UsageError("The password is empty. Give one, or leave it out.")
        if not self.host.strip():
            raise UsageError("--host is empty. Give an address, such as 127.0.0.1.")

    @property
    def is_exposed(self) -> bool:
        return self.share or bool(self.allowed_hosts) or self.host.strip("[]") not in LOOPBACK

    @property
    def is_trusted(self) -> bool:
        """Whether a visitor may start processes, load models and read files."""
        return not self.config_only and (not self.is_exposed or self.password is not None)

    def knows_host(self, name: str) -> bool:
        """A stranger can point a name at this machine, and so pass for the same origin. An address is safe."""
        if name in LOOPBACK:
            return True
        own = (self.host, socket.gethostname(), *self.allowed_hosts)
        return self.is_exposed and (name in map(str.lower, own) or _is_address(name))


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
