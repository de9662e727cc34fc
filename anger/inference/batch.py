"""Detection in many files, one file per thread, with results in input order."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from pathlib import Path

from tqdm import tqdm

from anger.audio.decode import read_blocks
from anger.errors import AngerError
from anger.inference.call_detector import CallDetector
from anger.inference.recording import Blocks, detect_recording
from anger.inference.results import Result
from anger.parallel import parallel_map


def detect_files(
    detector: CallDetector,
    paths: Sequence[str],
    channel: int | None,
    on_result: Callable[[Result], None],
    speaker: int | None = None,
) -> None:
    """Score files in parallel, with a progress bar on standard error.

    Args:
        detector: The detector.
        paths: Audio files. An unreadable file gives a result with status `error`.
        channel: The channel to score, starting at 1, or None for all channels.
        on_result: Called with each result, in the order of `paths`, as early as possible.
        speaker: The person to score in a channel that holds two, or None for both.
    """
    finished: dict[int, Result] = {}
    lock, cancelled = threading.Lock(), threading.Event()
    next_index, decoded_seconds = 0, 0.0
    progress = tqdm(total=len(paths), unit="file", disable=None, leave=False, miniters=0)

    def read_with_progress(path: str) -> Blocks:
        nonlocal decoded_seconds
        if path and Path(path).is_dir():
            list(Path(path).iterdir())  # raises OSError if the directory is unreadable
            raise AngerError(f"{path}: the directory contains no audio files")
        for block, sample_rate in read_blocks(path):
            if cancelled.is_set():
                raise CancelledError
            with lock:
                decoded_seconds += block.shape[1] / sample_rate
                progress.set_postfix_str(f"{decoded_seconds / 60:,.0f} min of audio", refresh=False)
                progress.update(0)
            yield block, sample_rate

    def detect_file(index: int) -> None:
        nonlocal next_index
        path = paths[index]
        try:
            blocks = read_with_progress(path)
            result = detect_recording(detector.model, blocks, path, channel, speaker)
        except (AngerError, OSError) as error:
            message = f"{path}: {error.strerror}" if isinstance(error, OSError) else str(error)
            result = Result(path, "error", message=message, target=detector.model.target_name)
        with lock:
            finished[index] = result
            progress.update()
            while next_index in finished:
                with progress.external_write_mode():
                    on_result(finished.pop(next_index))
                next_index += 1

    try:
        parallel_map(detect_file, range(len(paths)))
    finally:
        cancelled.set()  # after an interrupt, the other threads stop at their next block
        progress.close()
