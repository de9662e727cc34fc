"""An audio file that is never written to disk."""

import io
from pathlib import PurePath


class MemoryFile:
    """A file's content, with the members of `Path` that the decoder uses.

    Args:
        name: The name in error messages. Its suffix identifies a headerless format.
        content: The bytes of the file.
    """

    def __init__(self, name: str, content: bytes) -> None:
        self._name, self._content = name, content
        self.suffix = PurePath(name).suffix

    def __str__(self) -> str:
        return self._name

    def is_file(self) -> bool:
        """Return True: unlike a pipe, the content can be read more than once."""
        return True

    def open(self, mode: str, buffering: int = -1) -> io.BytesIO:
        """Return a new binary reader. `mode` and `buffering` have no effect."""
        return io.BytesIO(self._content)

    def release_content(self) -> None:
        """Free the content. The decoder's caches keep this object as a key."""
        self._content = b""
