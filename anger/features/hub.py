"""Downloads from the Hugging Face hub: whole files, or some tensors of a safetensors file.

The hub is contacted only on a cache miss.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import huggingface_hub as hub
from huggingface_hub import constants, utils
from tqdm import tqdm

from anger.errors import AngerError

SAFETENSORS_FILE = "model.safetensors"
_LENGTH_FIELD_BYTES = 8  # a safetensors file starts with the length of its JSON header
_MAX_HEADER_BYTES = 2**24
_REQUEST_BYTES = 2**24  # a failed request is repeated from its start
_PARTIAL_CONTENT = 206
_MAX_TIMEOUT_SECONDS = 86_400  # httpcore2 raises OverflowError above about 24 days


class MissingFileError(AngerError):
    """A model has none of the requested files."""


class UnsupportedRangeError(AngerError):
    """The server ignores range requests."""


def get_subset_path(digest: str) -> Path:
    """Return the cache file of the tensors with `digest`. It is under `HF_HOME` by default."""
    return Path(constants.HF_ASSETS_CACHE).expanduser() / "anger" / f"{digest}.safetensors"


def find_cached_file(model: str, revision: str | None, file_names: Sequence[str]) -> Path | None:
    """Return the first of `file_names` that is in the hub's local cache."""
    try:
        paths = [hub.try_to_load_from_cache(model, name, revision=revision) for name in file_names]
    except ValueError as error:
        raise AngerError(f"{model}: neither a directory nor a model name on the hub") from error
    return next((Path(path) for path in paths if isinstance(path, str)), None)


def download_file(model: str, revision: str | None, file_names: Sequence[str]) -> Path:
    """Return the first of `file_names` that `model` has, as `snapshots/COMMIT/NAME`."""
    if path := find_cached_file(model, revision, file_names):
        return path
    with _access_hub(model):
        for name in file_names:
            url = hub.hf_hub_url(model, name, revision=revision)
            try:
                # Without a network, this fails at once, whereas the download retries for minutes.
                hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            except utils.EntryNotFoundError:
                continue
            return Path(hub.hf_hub_download(model, name, revision=revision))
    raise MissingFileError(f"{model}: contains no {' or '.join(file_names)}")


def download_tensors(
    model: str, revision: str | None, is_used: Callable[[str], bool], output: BinaryIO
) -> None:
    """Write a safetensors file of the tensors whose names pass `is_used`, without verifying them.

    Raises:
        UnsupportedRangeError: If the server only sends whole files.
    """
    url = hub.hf_hub_url(model, SAFETENSORS_FILE, revision=revision)
    with _access_hub(model):
        data_start = _LENGTH_FIELD_BYTES + _request_header_length(url)
        header = json.loads(_request_range(url, _LENGTH_FIELD_BYTES, data_start))
        subset_header, ranges = _select_tensors(header, is_used)
    output.write(len(subset_header).to_bytes(_LENGTH_FIELD_BYTES, "little") + subset_header)
    total = sum(stop - start for start, stop in ranges)
    with tqdm(desc=model, total=total, unit="B", unit_scale=True, disable=None) as progress:
        for start, stop in ranges:
            with _access_hub(model):
                data = _request_range(url, data_start + start, data_start + stop)
            progress.update(output.write(data))


def _select_tensors(header: dict, is_used: Callable[[str], bool]) -> tuple[bytes, list[list[int]]]:
    """Return the header of the subset, and the ranges of the source's data that make up its own."""
    selected, size = {}, 0
    ranges: list[list[int]] = []
    for name in sorted(filter(is_used, header), key=lambda name: header[name]["data_offsets"]):
        start, stop = header[name]["data_offsets"]
        selected[name] = header[name] | {"data_offsets": [size, size + stop - start]}
        size += stop - start
        if ranges and ranges[-1][1] == start and stop - ranges[-1][0] <= _REQUEST_BYTES:
            ranges[-1][1] = stop
        else:
            ranges.append([start, stop])
    encoded = json.dumps(selected).encode()
    return encoded + b" " * (-len(encoded) % 8), ranges  # the padding aligns the tensors


def _request_header_length(url: str) -> int:
    """This request is not retried, so that it fails at once without a network."""
    headers, timeout = _build_headers(0, _LENGTH_FIELD_BYTES), constants.HF_HUB_ETAG_TIMEOUT
    with hub.get_session().stream("GET", url, headers=headers, timeout=timeout) as response:
        hub.hf_raise_for_status(response)
        if response.status_code != _PARTIAL_CONTENT:
            raise UnsupportedRangeError(f"{url}: the server ignores range requests")
        if (length := int.from_bytes(response.read(), "little")) > _MAX_HEADER_BYTES:
            raise ValueError("the response is not a safetensors file")
        return length


def _request_range(url: str, start: int, stop: int) -> bytes:
    headers, timeout = _build_headers(start, stop), constants.HF_HUB_DOWNLOAD_TIMEOUT
    response = utils.http_backoff("GET", url, headers=headers, timeout=timeout)
    hub.hf_raise_for_status(response)
    if len(response.content) != stop - start:
        raise ValueError(f"received {len(response.content)} bytes instead of {stop - start}")
    return response.content


def _build_headers(start: int, stop: int) -> dict[str, str]:
    headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    return utils.build_hf_headers(headers=headers)


@contextmanager
def _access_hub(model: str) -> Iterator[None]:
    """Limit the hub's timeouts, and convert the errors of the block to `AngerError`."""
    # `hf_hub_download` prefers these constants, which come from the environment, to its argument.
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, name, min(getattr(constants, name), _MAX_TIMEOUT_SECONDS))
    try:
        yield
    except AngerError:
        raise
    except Exception as error:  # the exception types depend on the hub's HTTP library
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise AngerError(
            f"could not download {model} from huggingface.co ({cause}). It is needed once; without "
            "a network, use a directory that `anger download` wrote, or `--model compact`"
        ) from error
