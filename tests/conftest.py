import os
from pathlib import Path

import pytest

from tests.helpers import run_fast


@pytest.fixture(scope="session")
def real_data():
    """The directory of real speech, noise and calls."""
    if not os.environ.get("ANGER_DATA"):
        pytest.skip("needs real speech: set ANGER_DATA")
    return Path(os.environ["ANGER_DATA"]).resolve()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ANGER_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def call_model(tmp_path_factory, private_cache):
    """The path of a small telephone model of the demo corpus."""
    telephone = ["channel=telephone", "detector.speech_only=true", "false_alarms=0.1"]
    return run_fast("train", tmp_path_factory.mktemp("model"), *telephone) / "model.safetensors"
