import pytest

from tests.features.whisper.checkpoint import create_reference_encoder, write_checkpoint


@pytest.fixture(scope="package")
def reference_encoder():
    return create_reference_encoder()


@pytest.fixture(scope="package")
def model_directory(reference_encoder, tmp_path_factory):
    return write_checkpoint(reference_encoder, tmp_path_factory.mktemp("whisper"))
