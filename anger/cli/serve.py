"""`anger serve`: detect anger over HTTP, WebSocket, Twilio Media Streams and AudioSocket."""

import argparse
import os
from dataclasses import fields
from importlib.util import find_spec
from ipaddress import ip_network

from anger.cli.interrupts import exit_on_signal
from anger.cli.options import ArgumentParser, add_model_options
from anger.cli.startup import pause_garbage_collection
from anger.errors import AngerError
from anger.server.settings import Limits, Settings

_EXTRA_MODULES = ("fastapi", "httpx2", "prometheus_client", "uvicorn", "websockets")


@exit_on_signal()  # until the server installs its own handlers
def main(argv: list[str]) -> None:
    """Run the command with the arguments `argv`."""
    arguments = _build_parser().parse_args(argv)
    settings = _build_settings(arguments)
    if missing := [name for name in _EXTRA_MODULES if find_spec(name) is None]:
        raise AngerError(
            f"anger serve needs {', '.join(missing)}: in the checkout, run pip install '.[serve]'"
        )
    with pause_garbage_collection():
        from anger.inference.call_detector import load
        from anger.server.runner import Server

    Server(load(arguments.model, arguments.device), settings).run()


def _build_settings(arguments: argparse.Namespace) -> Settings:
    return Settings(
        host=arguments.host,
        port=arguments.port,
        audiosocket_port=arguments.audiosocket_port,
        audiosocket_networks=tuple(arguments.audiosocket_allow),
        twilio_url=arguments.twilio_url,
        webhook_url=arguments.webhook,
        api_key=_read_secret("ANGER_API_KEY"),
        twilio_auth_token=_read_secret("TWILIO_AUTH_TOKEN"),
        limits=Limits(**{field.name: getattr(arguments, field.name) for field in fields(Limits)}),
    )


def _read_secret(name: str) -> str | None:
    """Return an environment variable without the newline that a secrets file often adds."""
    secret = os.environ.get(name, "").strip()
    if not secret.isprintable():
        raise AngerError(f"{name} contains a line break or another unprintable character")
    return secret or None


def _build_parser() -> argparse.ArgumentParser:
    parser = ArgumentParser(
        prog="anger serve",
        description="Detect anger in uploaded files and live calls. If ANGER_API_KEY is set, "
        "clients send it as a Bearer token; TWILIO_AUTH_TOKEN verifies Twilio's signature.",
        epilog="example: anger serve --audiosocket-port 9092 --webhook https://example.com/events",
    )
    add_model_options(parser)
    parser.add_argument(
        "--host",
        default=Settings.host,
        help="default: %(default)s; an address other than loopback requires ANGER_API_KEY",
    )
    parser.add_argument("--port", type=int, default=Settings.port, help="default: %(default)s")
    parser.add_argument(
        "--webhook", metavar="URL", help="receives alerts and results (default: standard output)"
    )
    parser.add_argument(
        "--twilio-url", metavar="URL", help="the wss:// URL in the TwiML, if a proxy rewrites it"
    )
    parser.add_argument(
        "--audiosocket-port", type=int, metavar="N", help="serve Asterisk's AudioSocket on loopback"
    )
    parser.add_argument(
        "--audiosocket-allow",
        type=ip_network,
        action="append",
        default=[],
        metavar="NETWORK",
        help="serve AudioSocket on --host, to this address or network only; may be repeated",
    )
    limits = parser.add_argument_group("limits")
    limits.add_argument(
        "--max-calls", type=int, metavar="N", help="live calls (default: measured at start-up)"
    )
    for name, value_type, description in [
        ("max_lag_seconds", float, "refuse new calls while scoring lags by more than this"),
        ("max_uploads", int, "concurrent uploads"),
        ("max_upload_mb", float, "size of an upload"),
        ("max_upload_minutes", float, "duration of an upload"),
        ("idle_timeout", float, "seconds without audio after which a call or an upload ends"),
    ]:
        limits.add_argument(
            f"--{name.replace('_', '-')}",
            type=value_type,
            default=getattr(Limits, name),
            metavar="N",
            help=f"{description} (default: %(default)s)",
        )
    return parser
