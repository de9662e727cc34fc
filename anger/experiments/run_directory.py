"""The output directory of one run: its lock, its results and its checkpoint."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from anger.errors import AngerError
from anger.experiments.config import Command
from anger.experiments.output_files import OutputFiles

# The first name of each command is its main result.
OUTPUT_NAMES = {
    "train": ["model.safetensors"],
    "evaluate": ["metrics.json", "scores.csv", "branch_scores.csv", "det.png", "report.html"],
}
_EVENT_FILES = "events.out.tfevents.*.anger"  # the suffix is set in conf/logger/tensorboard.yaml


class RunDirectory:
    """`train` and `evaluate` can share a directory: each has its own outputs and log directory.

    Args:
        path: The directory.
        command: The command that runs.
        fingerprint: A digest of the settings and the data.
        code_digest: A digest of the code, which must also match for a result to be reused.
    """

    def __init__(self, path: Path, command: Command, fingerprint: str, code_digest: str) -> None:
        self.path, self.fingerprint, self.code_digest = path, fingerprint, code_digest
        self.log_directory = path / command
        self.result_path = path / OUTPUT_NAMES[command][0]
        self.checkpoint_path = self.log_directory / f"{fingerprint}.ckpt"
        self.outputs = OutputFiles(
            path, OUTPUT_NAMES[command], self.log_directory / "anger-run.json"
        )

    def is_up_to_date(self) -> bool:
        """Return whether the outputs are complete, and of the same settings, data and code."""
        metadata = self.outputs.read_metadata()
        identity = metadata.get("fingerprint"), metadata.get("code")
        return identity == (self.fingerprint, self.code_digest) and self.outputs.is_complete()

    def prepare_outputs(self, overwrite: bool, inputs: Iterable[Path]) -> None:
        """Check that the run may write its outputs, and delete the events of earlier runs."""
        self.outputs.check_writable(inputs)
        is_same_run = self.outputs.read_metadata().get("fingerprint") == self.fingerprint
        if (existing := self.outputs.list_existing()) and not (overwrite or is_same_run):
            raise AngerError(
                f"{self.path / existing[0]} comes from other settings or data: "
                "choose another output_dir, or give overwrite=true"
            )
        if not self.checkpoint_path.exists():
            for path in self.log_directory.glob(_EVENT_FILES):
                path.unlink()

    def write_result(self, contents: Mapping[str, bytes], settings: Mapping[str, Any]) -> None:
        """Write the outputs and delete the checkpoint."""
        metadata = {"fingerprint": self.fingerprint, "code": self.code_digest, "settings": settings}
        self.outputs.write_files(contents, metadata)
        self.checkpoint_path.unlink(missing_ok=True)


@contextmanager
def acquire_lock(directory: Path, wait: bool) -> Iterator[None]:
    """Hold the lock of `directory`. Unless `wait` is set, raise `AngerError` if it is held."""
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / ".anger.lock")
    try:
        lock.acquire(blocking=wait)
    except Timeout as error:
        raise AngerError(
            f"another run is writing to {directory.parent}; wait, or choose another output_dir"
        ) from error
    try:
        yield
    finally:
        lock.release()
