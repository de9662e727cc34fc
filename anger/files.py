"""The cache directory, and atomic file writes."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs


def get_cache_directory() -> Path:
    """Return `ANGER_CACHE`, or the user's cache directory for this package."""
    return Path(os.environ.get("ANGER_CACHE") or platformdirs.user_cache_dir("anger")).expanduser()


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block succeeds.

    Raises:
        OSError: With `path` as its file name, if writing or renaming fails.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial{path.suffix}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def encode_text(text: str) -> bytes:
    """Encode `text` as UTF-8, escaping the surrogates of undecodable file names."""
    return text.encode("utf-8", "backslashreplace")


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    write_bytes(path, encode_text(text))


def write_bytes(path: Path, data: bytes) -> None:
    """Write `data` to `path` atomically."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)
