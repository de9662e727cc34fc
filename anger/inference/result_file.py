"""The file of `anger detect --output`: one JSON line per recording, updated incrementally.

This module imports neither torch nor numpy, so that a run without new recordings is fast.
"""

import codecs
import json
import os
import shutil
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from anger.data.digests import compute_file_digest
from anger.errors import AngerError
from anger.files import replace_atomically

type Record = dict[str, Any]  # `Result.to_dict()` with `model`, `threshold`, `settings`, `source`

_REQUIRED_KEYS = {"path", "status", "score", "channels", "turns", "model", "threshold", "settings"}
_LINE_PREFIX = b'{"path": "'


class Source(NamedTuple):
    """The identity of a recording.

    Attributes:
        path: The absolute path.
        digest: The digest of the content, or None unless it is a readable regular file.
        stamp: The size and the timestamps. While they are unchanged, the file is not read again.
    """

    path: str
    digest: str | None = None
    stamp: str | None = None

    @property
    def content_key(self) -> tuple[str | None, str]:
        """What determines the samples: the suffix selects the codec of a headerless file."""
        return self.digest, self.path.rpartition(".")[2].lower()


def identify_source(path: str, previous: Source | None = None) -> Source:
    """Return the identity of the absolute `path`, reusing `previous` if its stamp is current."""
    with suppress(OSError, ValueError):
        status = os.stat(path)  # noqa: PTH116 (building a Path takes longer than the system call)
        stamp = f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
        if previous and (previous.path, previous.stamp) == (path, stamp):
            return previous
        if stat.S_ISREG(status.st_mode):
            return Source(path, compute_file_digest(path), stamp)
    return Source(path)


def resolve_names(names: Iterable[str]) -> dict[str, str]:
    """Map the absolute path of each distinct file to its first name in `names`."""
    resolve_directory, names_by_path = cache(os.path.realpath), dict[str, str]()
    for name in names:
        directory, file_name = os.path.split(name)
        path = os.path.join(resolve_directory(directory), file_name)  # noqa: PTH118
        names_by_path.setdefault(path, name)
    return names_by_path


def build_record(
    result: dict[str, Any], model: str, threshold: float, settings: str, source: Source
) -> Record:
    """Return the content of one line.

    Args:
        result: The result of `Result.to_dict`.
        model: The model's name.
        threshold: The model's threshold.
        settings: A digest of the model, the options and the code.
        source: The recording, identified before it was decoded.
    """
    fields = {"model": model, "threshold": threshold, "settings": settings}
    return result | fields | {"source": source._asdict()}


def read_records(path: Path) -> list[Record]:
    """Return the records of a result file, ignoring a last line that was cut short."""
    return [record for _, record in _parse_lines(path)]


class _Line(NamedTuple):
    """A record that stays serialised, because parsed turns take ten times the memory."""

    text: bytes
    name: str
    settings: str
    is_error: bool
    source: Source

    def relocate(self, name: str, source: Source) -> "_Line":
        if (name, source) == (self.name, self.source):
            return self
        record = json.loads(self.text) | {"path": name, "source": source._asdict()}
        return self._replace(text=json.dumps(record).encode(), name=name, source=source)


class ResultFile:
    """A locked result file. After a kill at any point, each path has at most one complete line.

    Call `select_pending`, then `remove_stale_lines`, then `append_record` for each pending file.

    Args:
        path: The file, which need not exist.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._lines = path, dict[str, _Line]()
        for text, record in _parse_lines(path) if path.exists() else ():
            source, is_error = Source(**record["source"]), record["status"] == "error"
            line = _Line(text, record["path"], record["settings"], is_error, source)
            self._lines[source.path] = line
        self._stored_texts = [line.text for line in self._lines.values()]

    def select_pending(
        self, names_by_path: dict[str, str], arguments: Sequence[str], settings: str
    ) -> dict[str, Source]:
        """Decide in memory which lines stay, and return the inputs without one, by name.

        Args:
            names_by_path: The input files, from `resolve_names`.
            arguments: The files and directories that were searched for them.
            settings: A digest of the model, the options and the code.
        """
        valid = {
            path: line
            for path, line in self._lines.items()
            if line.settings == settings and line.source.digest and not line.is_error
        }
        by_content = {line.source.content_key: line for line in valid.values()}
        current, pending, input_names = {}, {}, dict[str | None, set[str]]()
        for path, name in names_by_path.items():
            previous = self._lines.get(path)
            source = identify_source(path, previous and previous.source)
            input_names.setdefault(source.digest, set()).add(name)
            if (line := valid.get(path)) is None or line.source.digest != source.digest:
                line = by_content.get(source.content_key)
            if line:
                current[path] = line.relocate(name, source)
            else:
                pending[name] = source
        roots = tuple(f"{Path(name).resolve()}{os.sep}" for name in arguments if _has_entries(name))
        for path, line in self._lines.items():
            if path not in names_by_path and (kept := _check_line(line, input_names, roots)):
                current[path] = kept
        self._lines = {path: current[path] for path in self._lines | current if path in current}
        return pending

    def remove_stale_lines(self) -> None:
        """Replace the file atomically with the lines that stay, unless it holds exactly those."""
        texts = [line.text for line in self._lines.values()]
        size = sum(len(text) + 1 for text in texts)
        if self._path.exists() and (texts, size) == (self._stored_texts, self._path.stat().st_size):
            return
        with replace_atomically(self._path) as temporary_path, temporary_path.open("wb") as file:
            if self._path.exists():
                shutil.copymode(self._path, temporary_path)
            file.writelines(text + b"\n" for text in texts)
            file.flush()
            os.fsync(file.fileno())

    def append_record(self, record: Record) -> None:
        """Append the line of a pending file."""
        with self._path.open("ab") as file:
            file.write(json.dumps(record).encode() + b"\n")


@contextmanager
def open_result_file(path: Path) -> Iterator[ResultFile]:
    """Lock and read `path`. Raise an `AngerError` if it is locked or is not a result file."""
    from filelock import FileLock, Timeout

    target = path.resolve()
    lock = FileLock(target.with_name(f".{target.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise AngerError(
            f"another run is writing to {path}; wait, or choose another --output"
        ) from error
    try:
        yield ResultFile(target)
    finally:
        lock.release()


def _check_line(
    line: _Line, input_names: dict[str | None, set[str]], roots: tuple[str, ...]
) -> _Line | None:
    """Return the line of a file that is not among the inputs, or None if the line is stale."""
    path, digest, _ = line.source
    if digest and line.name in input_names.get(digest, ()):
        return None  # the directory was copied, and an input has replaced this line
    source = identify_source(path, line.source)
    if source.digest:
        return line.relocate(line.name, source) if source.digest == digest else None
    if line.is_error or not digest:
        return None
    try:
        Path(path).stat()
    except (FileNotFoundError, NotADirectoryError):
        # If the whole directory is missing or empty, its volume may only be unmounted.
        is_deleted = path.startswith(roots) or _has_entries(Path(path).parent)
        return None if is_deleted or digest in input_names else line
    except OSError:
        pass  # without permission, the state of the file is unknown
    return line


def _has_entries(directory: str | Path) -> bool:
    with suppress(OSError, ValueError), os.scandir(directory) as entries:
        return any(entries)
    return False


def _parse_lines(path: Path) -> Iterator[tuple[bytes, Record]]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not (text := line.removeprefix(codecs.BOM_UTF8).strip()):
                continue
            try:
                record = json.loads(text)
                is_valid = record.keys() >= _REQUIRED_KEYS and Source(**record["source"])
            except ValueError:
                # After a power failure, the unwritten part of the file can read as zeros.
                start = text.rstrip(b"\0")[: len(_LINE_PREFIX)]
                is_own = _LINE_PREFIX.startswith(start) and (start or number > 1)
                if is_own and not line.endswith(b"\n"):
                    return
                is_valid = False
            except (AttributeError, KeyError, TypeError):
                is_valid = False
            if not is_valid:
                raise AngerError(f"{path} line {number}: not written by `anger detect --output`")
            yield text, record
