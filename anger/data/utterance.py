"""One labelled segment of speech."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True)
class Utterance:
    """One labelled segment of an audio file.

    Attributes:
        path: The absolute path of the file.
        name: The path as the corpus gives it, for `scores.csv` and reports.
        emotion: The corpus's own label, in lower case.
        angry: Whether the label is in the positive class.
        speaker: The speaker id, or "" if unknown.
        dialog: The dialog id, or "" if unknown.
        turn: The index that orders the dialog's utterances.
        split: "train", "dev", "test", or "" if not given.
        start: The segment's start in seconds, or None for the start of the file.
        end: The segment's end in seconds, or None for the end of the file.
        channel: The channel, counted from 1, or None if all channels are identical.
        corpus: The name of the manifest that lists it, or "" in a named corpus.
        class_index: The class in a multi-class task, else None.
        attributes: The manifest's other cells, as pairs of column name and text.
    """

    path: Path
    name: str
    emotion: str
    angry: bool
    speaker: str = ""
    dialog: str = ""
    turn: int | None = None
    split: str = ""
    start: float | None = None
    end: float | None = None
    channel: int | None = None
    corpus: str = ""
    class_index: int | None = None
    attributes: tuple[tuple[str, str], ...] = ()

    @property
    def label(self) -> int:
        """What training predicts: `class_index` in a multi-class task, else `angry`."""
        return self.angry if self.class_index is None else self.class_index
