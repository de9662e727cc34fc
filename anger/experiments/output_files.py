"""Output files with a record of their digests, so that no other file is ever replaced."""

import json
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from anger.data.digests import compute_bytes_digest, compute_file_digest
from anger.errors import AngerError
from anger.files import write_bytes, write_text


class OutputFiles:
    """A fixed set of file names in one directory.

    A file is owned if its digest is in the record. Only owned files are replaced or deleted.

    Args:
        directory: Where the files are.
        names: Every file name that may be written.
        record_path: The JSON file with the digests and the metadata of the last complete write.
    """

    def __init__(self, directory: Path, names: Collection[str], record_path: Path) -> None:
        self.directory, self.names, self.record_path = directory, names, record_path

    def list_existing(self) -> list[str]:
        """Return the names of the files that exist, including dangling links."""
        return [
            name for name in self.names if (self.directory / name).exists(follow_symlinks=False)
        ]

    def read_metadata(self) -> dict[str, Any]:
        """Return the metadata of the last write, even if it was interrupted."""
        return self._read_record()["metadata"]

    def is_complete(self) -> bool:
        """Return whether the files of the last write all exist unchanged."""
        record = self._read_record()
        actual = {name: [digest] for name, digest in self._compute_digests().items()}
        return record["is_complete"] and actual == record["digests"]

    def check_writable(self, inputs: Iterable[Path] = ()) -> None:
        """Raise `AngerError` if an existing file is not owned, or is one of `inputs`."""
        owned, inputs = self._read_record()["digests"], list(inputs)
        for name, digest in self._compute_digests().items():
            path = self.directory / name
            if digest and any(path.samefile(input_path) for input_path in inputs):
                raise AngerError(f"{path} is an input of this run; choose another output_dir")
            if digest not in owned.get(name, ()):
                raise AngerError(
                    f"{path} was not written by anger, or has been edited; "
                    "move it or choose another output_dir"
                )

    def adopt_files(self, names: Collection[str], metadata: Mapping[str, Any]) -> None:
        """Record existing files as owned."""
        digests = {name: [d] for name, d in self._compute_digests().items() if name in names}
        self._write_record(digests, metadata, is_complete=False)

    def write_files(self, contents: Mapping[str, bytes], metadata: Mapping[str, Any]) -> None:
        """Write `contents` in order, and delete the other owned files.

        The record lists the new digests first, so the files stay owned wherever this is killed.
        """
        self.check_writable()
        existing = self._compute_digests()
        digests = {name: [compute_bytes_digest(data)] for name, data in contents.items()}
        both = digests | {name: [old, *digests.get(name, ())] for name, old in existing.items()}
        self._write_record(both, metadata, is_complete=False)
        for name, data in contents.items():
            write_bytes(self.directory / name, data)
        for name in existing.keys() - contents.keys():
            (self.directory / name).unlink()
        self._write_record(digests, metadata, is_complete=True)

    def _compute_digests(self) -> dict[str, str]:
        paths = {name: self.directory / name for name in self.list_existing()}
        return {name: compute_file_digest(p) if p.is_file() else "" for name, p in paths.items()}

    def _read_record(self) -> dict[str, Any]:
        if not self.record_path.exists():
            return {"digests": {}, "metadata": {}, "is_complete": False}
        try:
            record = json.loads(self.record_path.read_bytes())
            return {key: record[key] for key in ("digests", "metadata", "is_complete")}
        except (ValueError, KeyError, TypeError) as error:
            raise AngerError(f"{self.record_path} is damaged; choose another output_dir") from error

    def _write_record(
        self, digests: Mapping[str, list[str]], metadata: Mapping[str, Any], is_complete: bool
    ) -> None:
        record = {"is_complete": is_complete, "digests": digests, "metadata": metadata}
        write_text(self.record_path, json.dumps(record, indent=2))
