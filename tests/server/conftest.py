from types import SimpleNamespace

import pytest

import anger
from anger.audio.samples import PacketDecoder
from examples.demo_calls import create_demo_call
from tests.server.clients import WebhookReceiver, encode_audio, run_server


@pytest.fixture(scope="package")
def detector(call_model):
    return anger.load(call_model, device="cpu")


@pytest.fixture(scope="package")
def call(detector):
    """A call that turns angry, with the library's result and alert for the caller's channel."""
    stereo, times = create_demo_call(["neutral", "anger", "anger", "anger"])
    ulaw = encode_audio(stereo[0])
    samples = PacketDecoder("ulaw").decode(ulaw)
    stream = detector.stream(8000, "ulaw")
    stream.feed(ulaw)
    stream.close()
    result = detector.detect(samples, 8000)
    assert result.angry and len(result.turns) == 4
    return SimpleNamespace(
        stereo=stereo, times=times, ulaw=ulaw, samples=samples, result=result, alert=stream.alert
    )


@pytest.fixture(scope="package")
def webhook():
    with WebhookReceiver() as receiver:
        yield receiver


@pytest.fixture(scope="package")
def client(detector, webhook):
    limits = {"max_upload_mb": 1, "max_upload_minutes": 1, "max_uploads": 2}
    with run_server(detector, limits, webhook_url=webhook.url) as client:
        yield client
