"""Content digests of files, recordings and source code."""

import hashlib
import json
import os
import time
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from anger.data.utterance import Utterance
from anger.errors import AngerError

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# Feature extraction imports none of these, which the import contracts enforce.
_PACKAGES_AFTER_FEATURES = {
    *("cli", "conf", "evaluation", "experiments", "inference", "models", "reporting", "training")
}
_FEATURE_LIBRARIES = ("av", "numpy", "scipy", "soundfile", "torch", "torchaudio", "transformers")
# A file changed more recently could change again without getting a new timestamp.
_TIMESTAMP_RESOLUTION_SECONDS = 2
_file_digests: dict[tuple[int, ...], str] = {}


def compute_digest(*values: object) -> str:
    """Return a 128-bit hexadecimal digest of JSON values."""
    return compute_bytes_digest(json.dumps(values, sort_keys=True).encode())


def compute_bytes_digest(data: bytes) -> str:
    """Return the first 128 bits of the SHA-256 digest of `data`."""
    return hashlib.sha256(data).hexdigest()[:32]


def compute_file_digest(path: str | Path) -> str:
    """Return the digest of a file's content. An unchanged file is read once per process."""
    try:
        with Path(path).open("rb") as file:
            status = os.fstat(file.fileno())
            key = (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
            if key in _file_digests:
                return _file_digests[key]
            is_stable = time.time() - status.st_ctime > _TIMESTAMP_RESOLUTION_SECONDS
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except OSError as error:
        raise AngerError(f"{path}: cannot be read ({error.strerror})") from error
    if is_stable:
        _file_digests[key] = digest
    return digest


def compute_audio_digests(utterances: Sequence[Utterance]) -> list[str]:
    """Return a digest of each utterance's file content, suffix, segment and channel."""
    files = {path: compute_file_digest(path) for path in {u.path for u in utterances}}
    return [
        compute_digest(files[u.path], u.path.suffix, u.start, u.end, u.channel) for u in utterances
    ]


@cache
def compute_code_digest(features_only: bool = False) -> str:
    """Return a digest of the package's source and of the versions of its numerical libraries.

    Args:
        features_only: Whether to leave out the packages that cannot affect features.
    """
    excluded = _PACKAGES_AFTER_FEATURES if features_only else set()
    sources = [
        path
        for path in sorted(_PACKAGE_DIRECTORY.rglob("*.py"))
        if path.relative_to(_PACKAGE_DIRECTORY).parts[0] not in excluded
    ]
    sources.append(_PACKAGE_DIRECTORY / "pretrained" / "silero.safetensors")
    versions = [version(name) for name in _FEATURE_LIBRARIES if find_spec(name)]
    return compute_digest([compute_file_digest(path) for path in sources], versions)
