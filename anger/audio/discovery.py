"""Find audio files in a directory tree."""

from collections import deque
from pathlib import Path

_EXTENSIONS = (
    "3gp aac aif aifc aiff al alaw amr au awb caf flac g722 gsm m4a mka mkv mov mp3 mp4 oga ogg "
    "opus rf64 sln sln12 sln16 sln24 sln32 sln44 sln48 sln96 sln192 snd sph spx ul ulaw vox w64 "
    "wav wav49 webm wma"
)
AUDIO_SUFFIXES = frozenset(f".{extension}" for extension in _EXTENSIONS.split())


def list_audio_files(directory: Path) -> tuple[list[Path], list[OSError]]:
    """List the audio files below `directory`, except hidden files and directories.

    Symbolic links are followed. A file or directory that several paths lead to is listed once,
    under a path without links if it has one.

    Returns:
        The sorted paths whose suffix is in `AUDIO_SUFFIXES`, and one error, with its `filename`,
        for each directory that could not be listed and each dangling link.
    """
    files: list[Path] = []
    errors: list[OSError] = []
    visited: set[Path] = set()
    pending = deque([directory])
    while pending:
        path = pending.popleft()
        try:
            target = path.resolve(strict=True)
            is_audio = path.suffix.lower() in AUDIO_SUFFIXES and target.is_file()
            if target in visited or not (is_audio or target.is_dir() or path == directory):
                continue
            visited.add(target)
            if is_audio:
                files.append(path)
                continue
            children = sorted(child for child in path.iterdir() if not child.name.startswith("."))
            # Links go to the end of the queue, so their targets' own paths are visited first.
            links = {child for child in children if child.is_symlink()}
            pending.extend(sorted(links))
            pending.extendleft(child for child in reversed(children) if child not in links)
        except OSError as error:
            errors.append(OSError(error.errno, error.strerror, str(path)))
    return sorted(files), errors
