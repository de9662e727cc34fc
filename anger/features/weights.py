"""Locating, reading and verifying pretrained weights."""

import hashlib
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from pickle import UnpicklingError

import torch
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from anger.errors import AngerError
from anger.features import hub
from anger.files import get_cache_directory, replace_atomically, write_text

# The revision and SHA-256 of each name. Format-1 models depend on these: they store neither.
PINNED_WEIGHTS = {
    "facebook/wav2vec2-base-960h": (
        "22aad52d435eb6dbaf354bdad9b0da84ce7d6156",
        "8aa76ab2243c81747a1f832954586bc566090c83a0ac167df6f31f0fa917d74a",
    ),
    "openai/whisper-tiny": (
        "169d4a4341b33bc18d8881c4b69c2e104e1cc0af",
        "7ebd0e69e78190ffe1438491fa05cc1f5c1aa3a4c4db3bc1723adbb551ea2395",
    ),
    "openai/whisper-base": (
        "e37978b90ca9030d5170a5c07aadb050351a65bb",
        "07cadb9f25677c8d50df603e66a98fbd842cce45047139baeb16e6219a1e807b",
    ),
    "openai/whisper-small": (
        "973afd24965f72e36ca33b3055d56a652f456b4d",
        "1d7734884874f1a1513ed9aa760a4f8e97aaa02fd6d93a3a85d27b2ae9ca596b",
    ),
}
_SHA256_PATTERN = re.compile("[0-9a-f]{64}")
_TIMESTAMP_RESOLUTION_SECONDS = 2  # of the coarsest common file system


@dataclass(frozen=True)
class WeightsSource:
    """A hub name or a directory, with the hub revision and the file's SHA-256 where known."""

    model: str
    revision: str | None
    digest: str | None

    @property
    def directory(self) -> Path | None:
        """The directory that `model` names, or None for a hub name."""
        path = Path(self.model).expanduser()
        return path if path.is_dir() else None


def create_weights_source(model: str, revision: str | None, digest: str | None) -> WeightsSource:
    """Validate the arguments, and complete them from `PINNED_WEIGHTS` unless they contradict it."""
    if not isinstance(model, str) or not model:
        raise AngerError(f"frontend.model must be a hub name or a directory, not {model!r}")
    if revision is not None and not (
        isinstance(revision, str) and re.fullmatch(r"\w[\w./-]*", revision) and ".." not in revision
    ):
        raise AngerError(f"frontend.revision must be a commit, tag or branch, not {revision!r}")
    if digest is not None and not (isinstance(digest, str) and _SHA256_PATTERN.fullmatch(digest)):
        raise AngerError(f"frontend.digest must be a SHA-256 in lower-case hex, not {digest!r}")
    if model in PINNED_WEIGHTS:
        pinned_revision, pinned_digest = PINNED_WEIGHTS[model]
        if revision in (None, pinned_revision) and digest in (None, pinned_digest):
            return WeightsSource(model, pinned_revision, pinned_digest)
    return WeightsSource(model, revision, digest)


def find_file(source: WeightsSource, file_names: Sequence[str]) -> tuple[Path, WeightsSource]:
    """Locate the first of `file_names` that the model has, downloading it if necessary.

    Returns:
        The file, and `source` with the commit of a hub name.
    """
    if not (directory := source.directory):
        path = hub.download_file(source.model, source.revision, file_names)
        return path, replace(source, revision=path.parent.name)
    if source.revision and not source.digest:
        raise AngerError(
            f"frontend.revision={source.revision} applies only to a hub name, and "
            f"{source.model} is a directory; pin its weights with frontend.digest"
        )
    for name in file_names:
        if (directory / name).is_file():
            return directory / name, source
    raise hub.MissingFileError(f"{source.model}: contains no {' or '.join(file_names)}")


def find_weights(source: WeightsSource, file_names: Sequence[str]) -> tuple[Path, WeightsSource]:
    """Call `find_file`, verify the file's digest, and add the digest to the returned source."""
    path, source = find_file(source, file_names)

    def hash_file() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    digest = _get_cached_digest(path, "", hash_file)
    if source.digest not in (None, digest):
        raise AngerError(
            f"{path}: not the expected weights of {source.model}: the SHA-256 is {digest}, "
            f"but frontend.digest is {source.digest}"
        )
    return path, replace(source, digest=digest)


def read_hub_subset(
    source: WeightsSource, is_used: Callable[[str], bool], digest: str
) -> dict[str, Tensor] | None:
    """Return some tensors of a hub model, downloading only their bytes on a cache miss.

    Args:
        source: A hub name.
        is_used: Selects tensors by name.
        digest: The expected `compute_tensors_digest` of the selection.

    Returns:
        None if the cached whole file has other tensors, or if the server only sends whole files.
    """
    path = hub.get_subset_path(digest)
    with suppress(AngerError):  # a missing or damaged file is downloaded again
        return read_verified_tensors(path, "", digest)
    if whole := hub.find_cached_file(source.model, source.revision, [hub.SAFETENSORS_FILE]):
        # Hashing the unused tensors too would take several times as long.
        tensors = {name: tensor for name, tensor in read_tensors(whole).items() if is_used(name)}
        actual = _get_cached_digest(whole, f"-{digest}", lambda: compute_tensors_digest(tensors))
        return tensors if actual == digest else None
    with FileLock(path.with_suffix(".lock")):
        with suppress(AngerError):  # another process may have downloaded it meanwhile
            return read_verified_tensors(path, "", digest)
        try:
            with replace_atomically(path) as temporary_path:
                with temporary_path.open("wb") as file:
                    hub.download_tensors(source.model, source.revision, is_used, file)
                if compute_tensors_digest(read_tensors(temporary_path)) != digest:
                    raise AngerError(f"{source.model}: the download is not the expected weights")
        except hub.UnsupportedRangeError:
            return None
    return read_tensors(path)


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Return the tensors of a safetensors file, memory-mapped, or of a PyTorch `.bin` file."""
    try:
        if path.suffix != ".bin":
            return load_file(path)
        return dict(torch.load(path, "cpu", weights_only=True))  # runs no code from the file
    except (SafetensorError, UnpicklingError, OSError, RuntimeError, EOFError) as error:
        cause = str(error).partition("\n")[0]
        raise AngerError(f"{path}: not a readable file of tensors ({cause})") from error


def read_verified_tensors(path: Path, prefix: str, digest: str | None) -> dict[str, Tensor]:
    """Return the tensors whose names start with `prefix`, without it, if they have `digest`."""
    tensors = {
        name.removeprefix(prefix): tensor
        for name, tensor in read_tensors(path).items()
        if name.startswith(prefix)
    }
    if _get_cached_digest(path, f"-{prefix}", lambda: compute_tensors_digest(tensors)) != digest:
        raise AngerError(f"{path}: its pretrained weights are damaged: the SHA-256 is not {digest}")
    return tensors


def compute_tensors_digest(tensors: Mapping[str, Tensor]) -> str:
    """Return the SHA-256 of the names, dtypes, shapes and values, whatever file holds them."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name!r} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _get_cached_digest(path: Path, key_suffix: str, compute_digest: Callable[[], str]) -> str:
    """Call `compute_digest`, cached on disk until the file's size, inode or timestamps change."""
    try:
        status = path.stat()
        key = f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
        cache_entry = get_cache_directory() / "weight_digests" / f"{key}{key_suffix}"
        with suppress(OSError, UnicodeError):
            if _SHA256_PATTERN.fullmatch(digest := cache_entry.read_text("ascii")):
                return digest
        # A write within the timestamps' resolution would leave the key unchanged.
        is_cacheable = time.time() - status.st_ctime > _TIMESTAMP_RESOLUTION_SECONDS
        digest = compute_digest()
    except OSError as error:
        raise AngerError(f"{path}: cannot be read ({error.strerror})") from error
    if is_cacheable:
        with suppress(OSError, AngerError):  # the cache directory may be read-only
            write_text(cache_entry, digest)
    return digest
