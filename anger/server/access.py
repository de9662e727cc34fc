"""Authentication: an API key, Twilio's signature, or a client on the same machine."""

import base64
import hmac
import logging
import re

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from anger.server.settings import Settings, is_loopback

TWILIO_PATH = "/v1/twilio"

_PUBLIC_PATHS = ("/healthz", "/docs", "/openapi.json")
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")
_PORT = re.compile(r":\d+$")

_logger = logging.getLogger(__name__)


class AccessMiddleware:
    """Refuses an unauthorised request or WebSocket handshake before its body is read."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._build_refusal(scope) or self._app)(scope, receive, send)

    def _build_refusal(self, scope: Scope) -> JSONResponse | None:
        headers, settings = Headers(scope=scope), self._settings
        if settings.api_key and _has_bearer_token(headers, settings.api_key):
            return None
        if scope["path"] == TWILIO_PATH and settings.twilio_auth_token:
            urls = [settings.twilio_url] if settings.twilio_url else _list_request_urls(scope)
            if _has_twilio_signature(headers, settings.twilio_auth_token, urls):
                return None
            _logger.warning("Invalid X-Twilio-Signature; check TWILIO_AUTH_TOKEN and --twilio-url")
            return JSONResponse({"detail": "X-Twilio-Signature is missing or invalid"}, 403)
        if settings.api_key:
            if scope["path"] in _PUBLIC_PATHS:
                return None
            detail = "the header `Authorization: Bearer KEY` is missing or has the wrong key"
            return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        if _is_local_request(headers):
            return None
        detail = "requests from proxies, other hosts or other origins require ANGER_API_KEY"
        return JSONResponse({"detail": detail}, 403)


def _has_bearer_token(headers: Headers, api_key: str) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    is_equal = hmac.compare_digest(token.strip().encode("latin-1"), api_key.encode())
    return is_equal and scheme.lower() == "bearer"


def _has_twilio_signature(headers: Headers, auth_token: str, urls: list[str]) -> bool:
    """Twilio signs the URL of a handshake with HMAC-SHA1, sometimes with a trailing slash."""
    signature = headers.get("x-twilio-signature", "").encode("latin-1")
    digests = [
        hmac.digest(auth_token.encode(), (url + suffix).encode(), "sha1")
        for url in urls
        for suffix in ("", "/")
    ]
    return any(hmac.compare_digest(signature, base64.b64encode(digest)) for digest in digests)


def _list_request_urls(scope: Scope) -> list[str]:
    """Return the URLs that the client may have used. A proxy hides the scheme and the port."""
    headers, query = Headers(scope=scope), scope["query_string"].decode("latin-1")
    host = headers.get("x-forwarded-host", headers.get("host", "")).partition(",")[0].strip()
    return [
        f"{scheme}://{authority}{TWILIO_PATH}" + (f"?{query}" if query else "")
        for scheme in ("wss", "ws")
        for authority in (host, _PORT.sub("", host))
    ]


def _is_local_request(headers: Headers) -> bool:
    """Exclude proxies, and web pages that reach loopback cross-origin or by DNS rebinding."""
    host = headers.get("host", "localhost").lower()  # HTTP/1.0 has no Host header
    return (
        is_loopback(_PORT.sub("", host).strip("[]"))
        and headers.get("origin") in (None, f"http://{host}")
        and not any(name in headers for name in _PROXY_HEADERS)
    )
