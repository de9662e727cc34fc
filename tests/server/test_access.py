import base64
import hashlib
import hmac
import sys
from ipaddress import ip_network

import pytest

from anger.server.settings import Settings
from tests.helpers import run_cli_in_process
from tests.server.clients import run_server

KEY, TOKEN = "api-key", "twilio-token"
BEARER = {"Authorization": f"Bearer {KEY}"}


@pytest.fixture(scope="module")
def secured_client(detector):
    networks = (ip_network("127.0.0.2"),)
    settings = {"api_key": KEY, "twilio_auth_token": TOKEN, "audiosocket_networks": networks}
    with run_server(detector, **settings) as client:
        yield client


def sign_url(url, token=TOKEN):
    digest = hmac.new(token.encode(), url.encode(), hashlib.sha1).digest()
    return {"X-Twilio-Signature": base64.b64encode(digest).decode()}


def get_twilio_status(client, headers):
    return client.get_handshake_response("/v1/twilio", headers).status_code


@pytest.mark.parametrize("value", [None, "Bearer wrong", f"Basic {KEY}", KEY, b"Bearer \xe4"])
def test_missing_or_wrong_key_is_refused(secured_client, value):
    headers = {"Authorization": value} if value else {}
    for method, path in [("POST", "/v1/detect"), ("GET", "/metrics")]:
        response = secured_client.http.request(method, path, headers=headers)
        assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")


def test_key_opens_every_route(secured_client):
    assert secured_client.get_handshake_response().status_code == 401
    assert secured_client.get_handshake_response(headers=BEARER).status_code == 101
    assert get_twilio_status(secured_client, BEARER) == 101
    assert secured_client.http.get("/metrics", headers=BEARER).status_code == 200


def test_openapi_page_needs_no_key(secured_client):
    assert "swagger" in secured_client.http.get("/docs").text
    schema = secured_client.http.get("/openapi.json").json()
    assert set(schema["paths"]) == {"/v1/detect", "/healthz", "/metrics"}
    assert "turns" in schema["components"]["schemas"]["Result"]["properties"]


def test_twilio_signature_authenticates_only_its_url(secured_client, caplog):
    url, proxy = "wss://calls.example/v1/twilio", {"X-Forwarded-Host": "calls.example:443"}
    for headers, status in [
        (sign_url(f"wss://127.0.0.1:{secured_client.port}/v1/twilio"), 101),
        (sign_url(url) | proxy, 101),
        (sign_url(f"{url}/") | proxy, 101),
        (sign_url(url), 403),
        (sign_url(url, "other-token") | proxy, 403),
        (proxy, 403),
    ]:
        assert get_twilio_status(secured_client, headers) == status
    assert secured_client.get_handshake_response(headers=sign_url(url) | proxy).status_code == 401
    assert KEY not in caplog.text and TOKEN not in caplog.text


def test_twilio_url_replaces_the_request_url(detector):
    url = "wss://calls.example/anger/twilio"
    with run_server(detector, twilio_url=url, twilio_auth_token=TOKEN) as client:
        assert get_twilio_status(client, sign_url(url) | {"X-Forwarded-For": "127.0.0.2"}) == 101
        assert (
            get_twilio_status(client, sign_url(f"wss://127.0.0.1:{client.port}/v1/twilio")) == 403
        )


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Origin": "http://page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"X-Forwarded-For": "127.0.0.2"}, 403),
    ],
)
def test_only_local_requests_pass_without_a_key(client, headers, status):
    assert client.http.get("/metrics", headers=headers).status_code == status


@pytest.mark.parametrize("path", ["/v1/stream?encoding=ulaw", "/v1/twilio"])
def test_cross_origin_websocket_is_refused(client, path):
    assert client.get_handshake_response(path, origin="http://page.example").status_code == 403


def test_audiosocket_refuses_unlisted_peers(secured_client, caplog):
    with secured_client.connect_audiosocket() as connection:
        assert connection.recv(1) == b""
    assert "not in --audiosocket-allow" in caplog.text


def test_audiosocket_stays_on_loopback_unless_peers_are_listed():
    settings = {"host": "0.0.0.0", "api_key": KEY, "audiosocket_port": 0}
    assert Settings(**settings).audiosocket_host == "127.0.0.1"
    networks = (ip_network("127.0.0.2"),)
    assert Settings(**settings, audiosocket_networks=networks).audiosocket_host == "0.0.0.0"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--host", "0.0.0.0"], "--host 0.0.0.0 is not a loopback address: set ANGER_API_KEY"),
        (["--host", ""], "set ANGER_API_KEY"),
        (["--port", 70_000], "--port must be an integer from 0 to 65535, not 70000"),
        (["--idle-timeout", "nan"], "--idle-timeout must be a number"),
        (["--webhook", "user:password@localhost"], "--webhook must be a URL that starts with"),
        (["--twilio-url", "wss://localhost"], "requires TWILIO_AUTH_TOKEN"),
        (["--audiosocket-allow", "127.0.0.2"], "requires --audiosocket-port"),
    ],
)
def test_invalid_options_fail_before_the_model_loads(monkeypatch, arguments, message):
    monkeypatch.setenv("ANGER_API_KEY", " \n")
    monkeypatch.delenv("TWILIO_AUTH_TOKEN", raising=False)
    with pytest.raises(SystemExit, match=message) as error:
        run_cli_in_process("serve", "--model", "missing", *arguments)
    assert "password" not in str(error.value)


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(SystemExit, match=r"needs uvicorn: .*\[serve\]"):
        run_cli_in_process("serve", "--model", "missing")


def test_occupied_port_is_named(client, call_model):
    with pytest.raises(SystemExit, match=f"cannot listen on 127.0.0.1 port {client.port}: "):
        run_cli_in_process("serve", "--model", call_model, "--port", client.port)
