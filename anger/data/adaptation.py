"""Reference utterances for speaker adaptation (Neiberg and Elenius, 2008)."""

from collections.abc import Sequence

import numpy as np

from anger.data.utterance import Utterance
from anger.errors import AngerError


def find_references(utterances: Sequence[Utterance]) -> np.ndarray:
    """Return for each utterance the index of its dialog's first neutral utterance, or -1.

    Without dialogs, each speaker counts as one dialog. Without the label `neutral`, every
    utterance that is neither angry nor emphatic counts as neutral.
    """
    keys = [(u.dialog, u.speaker) for u in utterances]
    if not all(any(key) for key in keys):
        raise AngerError("speaker_adaptation needs a `dialog` or `speaker` in every row")
    neutral = [i for i, u in enumerate(utterances) if not u.angry and u.emotion != "emphatic"]
    neutral = [i for i in neutral if utterances[i].emotion == "neutral"] or neutral
    references: dict[tuple[str, str], int] = {}
    for index in sorted(neutral, key=lambda i: utterances[i].turn or 0):
        references.setdefault(keys[index], index)
    return np.array([references.get(key, -1) for key in keys])
