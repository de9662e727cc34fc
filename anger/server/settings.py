"""The service's settings and limits."""

from dataclasses import dataclass, field
from ipaddress import IPv4Network, IPv6Network, ip_address
from urllib.parse import urlsplit

from anger.errors import AngerError, check_integer, check_number

MAX_MESSAGE_BYTES = 2**20
MAX_CALL_ID_LENGTH = 128


@dataclass(frozen=True)
class Limits:
    """Limits on what clients may send.

    Attributes:
        max_calls: Concurrent live calls, or None to measure the capacity at start-up.
        max_lag_seconds: New calls are refused while audio waits longer than this for a thread.
        max_uploads: Concurrent requests to `/v1/detect`.
        max_upload_mb: Size of a request body, in units of 10^6 bytes.
        max_upload_minutes: Duration of an uploaded recording.
        idle_timeout: Seconds without data after which a call or a request ends.
    """

    max_calls: int | None = None
    max_lag_seconds: float = 0.5
    max_uploads: int = 16
    max_upload_mb: float = 100
    max_upload_minutes: float = 120
    idle_timeout: float = 60

    def __post_init__(self) -> None:
        if self.max_calls is not None:
            check_integer("--max-calls", self.max_calls, 1, 100_000)
        check_number("--max-lag-seconds", self.max_lag_seconds, 0.01, 3600)
        check_integer("--max-uploads", self.max_uploads, 1, 1000)
        check_number("--max-upload-mb", self.max_upload_mb, 0.001, 100_000)
        check_number("--max-upload-minutes", self.max_upload_minutes, 0.01, 24 * 60)
        check_number("--idle-timeout", self.idle_timeout, 0.5, 24 * 3600)


@dataclass(frozen=True)
class Settings:
    """The options and environment variables of `anger serve`. A port of 0 selects a free one."""

    host: str = "127.0.0.1"
    port: int = 8000
    audiosocket_port: int | None = None
    audiosocket_networks: tuple[IPv4Network | IPv6Network, ...] = ()
    twilio_url: str | None = None
    webhook_url: str | None = field(default=None, repr=False)
    api_key: str | None = field(default=None, repr=False)
    twilio_auth_token: str | None = field(default=None, repr=False)
    limits: Limits = Limits()

    def __post_init__(self) -> None:
        check_integer("--port", self.port, 0, 65535)
        if self.audiosocket_port is not None:
            check_integer("--audiosocket-port", self.audiosocket_port, 0, 65535)
        elif self.audiosocket_networks:
            raise AngerError("--audiosocket-allow requires --audiosocket-port")
        if not (self.api_key or is_loopback(self.host)):
            raise AngerError(f"--host {self.host} is not a loopback address: set ANGER_API_KEY")
        if self.webhook_url is not None:
            _check_url("--webhook", self.webhook_url, ("https", "http"))
        if self.twilio_url is not None:
            _check_url("--twilio-url", self.twilio_url, ("wss",))
            if not self.twilio_auth_token:
                raise AngerError("--twilio-url requires TWILIO_AUTH_TOKEN")

    @property
    def audiosocket_host(self) -> str:
        """AudioSocket has no authentication, so it listens on loopback unless peers are listed."""
        return self.host if self.audiosocket_networks or is_loopback(self.host) else "127.0.0.1"


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback address. No name is resolved."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _check_url(option: str, url: str, schemes: tuple[str, ...]) -> None:
    """Raise an `AngerError` that omits `url`, which may contain a password."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in schemes and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not (is_valid and url.isprintable()):
        prefixes = " or ".join(f"{scheme}://" for scheme in schemes)
        raise AngerError(f"{option} must be a URL that starts with {prefixes} and names a host")
