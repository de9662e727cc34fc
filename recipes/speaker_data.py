"""Read the speech on which speaker separation is trained, tuned and measured."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from anger.audio.decode import read_audio
from anger.audio.resample import resample
from anger.simulation.band import TELEPHONE_SAMPLE_RATE
from recipes.corpora import list_test_actors
from recipes.study import read_csv

_HARPER_DEV_SPEAKERS = {f"harper{number}" for number in (17, 35, 38, 41, 53, 56, 59)}
_ALIGNMENT_RATE, _MAX_SHIFT_SECONDS = 20, 6


class Clip(NamedTuple):
    """An utterance at 8 kHz. Clips of one `speaker` and `session` share a line."""

    corpus: str
    speaker: str
    session: str
    emotion: str
    samples: np.ndarray


def read_split(data: Path, corpus: str, split: str) -> list[dict[str, str]]:
    """Return a corpus's manifest rows of `split`: `train`, `dev` or `test`.

    The test speakers are those of the shipped detectors. `dev` is for choosing thresholds.
    """
    rows = read_csv(data / corpus / "manifest.csv")
    speakers = sorted({row["speaker"] for row in rows})
    dev, test = {
        "cremad": (speakers[4::8], list_test_actors(rows)),
        "banglaser": (speakers[::7], []),
        "speechocean": ([], []),
        "emodb": (speakers, []),
        "harper": (_HARPER_DEV_SPEAKERS, {r["speaker"] for r in rows if r.get("split") == "test"}),
    }.get(corpus, ([], speakers))
    splits = dict.fromkeys(dev, "dev") | dict.fromkeys(test, "test")
    return [row for row in rows if splits.get(row["speaker"], "train") == split]


def read_clips(data: Path, corpus: str, rows: Iterable[dict[str, str]]) -> Iterator[Clip]:
    """Decode the manifest `rows` of `corpus`."""
    for path, group in groupby(rows, lambda row: row["path"]):
        channels, file_rows = read_telephone_audio(data / corpus / path), list(group)
        for row, (channel, start, end) in zip(
            file_rows, align_turns(channels, file_rows), strict=True
        ):
            first, last = (max(round(x * TELEPHONE_SAMPLE_RATE), 0) for x in (start, end))
            samples = channels[channel - 1, first:last].copy()
            yield Clip(corpus, row["speaker"], row.get("dialog", ""), row["emotion"], samples)


def align_turns(channels: np.ndarray, rows: list[dict[str, str]]) -> list[tuple[int, float, float]]:
    """Return each row's channel, start and end, shifted per channel to where `channels` is loudest.

    In many of harper's calls, the agent's times are about 2 s later than the audio.
    """
    if "start" not in rows[0]:
        return [(1, 0, channels.shape[1] / TELEPHONE_SAMPLE_RATE)] * len(rows)
    turns = np.array([[float(row[key]) for key in ("channel", "start", "end")] for row in rows])
    shifts = np.arange(-_MAX_SHIFT_SECONDS, _MAX_SHIFT_SECONDS, 1 / _ALIGNMENT_RATE)
    for number, samples in enumerate(channels, 1):
        step = TELEPHONE_SAMPLE_RATE // _ALIGNMENT_RATE
        totals = np.sqrt(np.abs(samples)).cumsum(dtype=np.float64)[::step]
        times, is_own = np.arange(len(totals)) / _ALIGNMENT_RATE, turns[:, 0] == number
        edges = np.interp(turns[is_own, 1:] + shifts[:, None, None], times, totals)
        turns[is_own, 1:] += shifts[np.diff(edges).sum(axis=(1, 2)).argmax()]
    return [(int(channel), start, end) for channel, start, end in turns.tolist()]


def read_telephone_audio(path: Path) -> np.ndarray:
    """Return a file's (channels, samples) at 8 kHz."""
    channels, rate = read_audio(path)
    return np.stack([resample(channel, rate, TELEPHONE_SAMPLE_RATE) for channel in channels])


def read_harper_calls(data: Path, split: str) -> Iterator[tuple[np.ndarray, list[dict[str, str]]]]:
    """Yield each call (2, samples) whose speakers both belong to `split`, and its manifest rows."""
    for path, group in groupby(read_split(data, "harper", split), lambda row: row["path"]):
        rows = list(group)
        if len({row["channel"] for row in rows}) == 2:
            yield read_telephone_audio(data / "harper" / path), rows
