"""The size limit of the feature cache. Any entry can be deleted at any time."""

import os
from contextlib import suppress
from pathlib import Path

from anger.errors import AngerError
from anger.files import get_cache_directory

_DEFAULT_LIMIT_GB = 50


def get_features_directory() -> Path:
    """Return the directory of the cached feature shards."""
    return get_cache_directory() / "features"


def get_size_limit() -> float:
    """Return the limit `ANGER_CACHE_GB` in bytes."""
    text = os.environ.get("ANGER_CACHE_GB") or str(_DEFAULT_LIMIT_GB)
    if not text.replace(".", "", 1).isdecimal():
        raise AngerError(f"ANGER_CACHE_GB must be a number, not {text!r}")
    return float(text) * 2**30


def mark_used(entry: Path) -> bool:
    """Update the modification time of `entry`, and return whether it exists."""
    with suppress(OSError):  # missing, or owned by another user
        os.utime(entry)
    return entry.exists()


def list_entries() -> list[tuple[float, int, Path]]:
    """Return the last use, size and path of each entry, least recently used first."""
    entries = []
    # Only digest names: ANGER_CACHE may point at a directory that holds other files.
    for path in get_features_directory().glob(f"{'[0-9a-f]' * 32}.safetensors"):
        with suppress(FileNotFoundError):  # removed by a parallel job
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    return sorted(entries)


def evict_entries(max_bytes: float, used_before: float = float("inf")) -> None:
    """Delete entries until at most `max_bytes` remain, keeping those used since `used_before`."""
    entries = list_entries()
    excess_bytes = sum(size for _, size, _ in entries) - max_bytes
    for last_used, size, path in entries:
        if excess_bytes <= 0 or last_used >= used_before:
            return
        path.unlink(missing_ok=True)
        excess_bytes -= size
