"""Find audio that manifests list twice. Recordings are identified by their decoded samples."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from anger.audio.decode import AudioInfo, read_blocks
from anger.data.utterance import Utterance

# Adjacent turns of a mono recording are often padded, so their boundaries overlap slightly.
_MAX_OVERLAP_SECONDS = 0.25
# Channels of equal length are compared over ever longer prefixes, so few are decoded in full.
_PREFIX_SECONDS = (0.1, 2.0, 30.0, float("inf"))

_FileChannel = tuple[Path, int]


@dataclass(frozen=True, slots=True)
class ListedSegment:
    """The audio that one manifest row selects.

    Attributes:
        utterance: The parsed row.
        location: The manifest and line number, for messages.
        source: The resolved path and the channel, counted from 1.
        start: Seconds from the start of the file.
        end: Seconds from the start of the file, at most its duration.
    """

    utterance: Utterance
    location: str
    source: _FileChannel
    start: float
    end: float


def find_duplicates(
    segments: Sequence[ListedSegment], infos: Mapping[Path, AudioInfo]
) -> Iterator[str]:
    """Yield a message that names both rows for each segment that duplicates another.

    A duplicate is the same segment of the same file, or audio of one recording that could be in
    two folds. Copies within one speaker and split are allowed: published corpora contain some.

    Args:
        segments: All rows of all manifests.
        infos: The properties of each resolved path.
    """
    first_copies = _find_identical_channels(list(dict.fromkeys(s.source for s in segments)), infos)
    first_listings: dict[Hashable, ListedSegment] = {}
    recordings = defaultdict(list)
    for segment in segments:
        first = first_listings.setdefault((segment.source, segment.start, segment.end), segment)
        if first is segment:
            recordings[first_copies.get(segment.source, segment.source)].append(segment)
        else:
            name = segment.utterance.name
            yield f"{segment.location}: {name}: repeats the audio of {first.location}"
    for recording in recordings.values():
        yield from _find_conflicting_overlaps(recording)


def _find_conflicting_overlaps(segments: list[ListedSegment]) -> Iterator[str]:
    # For each assignment to folds, only the segment that ends last can overlap the most.
    active: dict[Hashable, ListedSegment] = {}
    for segment in sorted(segments, key=lambda s: s.start):
        active = {key: other for key, other in active.items() if other.end > segment.start}
        utterance = segment.utterance
        tolerance = min(_MAX_OVERLAP_SECONDS, (segment.end - segment.start) / 2)
        for other in active.values():
            overlap = min(segment.end, other.end) - segment.start
            if overlap > tolerance and (conflict := _describe_conflict(utterance, other.utterance)):
                yield (
                    f"{segment.location}: {utterance.name} shares {overlap:.2f} s of audio with "
                    f"{other.utterance.name} of {other.location}, but {conflict}; that audio "
                    "could be in both training and test data, so remove or correct one row"
                )
                break
        else:
            key = (utterance.speaker, utterance.dialog or utterance.path, utterance.split)
            active[key] = max(segment, active.get(key, segment), key=lambda s: s.end)


def _describe_conflict(first: Utterance, second: Utterance) -> str | None:
    """Return why two utterances may be assigned to different folds, or None if they cannot."""
    splits = first.split or "train", second.split or "train"
    if splits[0] != splits[1]:
        return f"their splits are {splits[0]} and {splits[1]}"
    if first.speaker and second.speaker:
        speakers = f"their speakers are {first.speaker!r} and {second.speaker!r}"
        return speakers if first.speaker != second.speaker else None
    if (first.dialog or first.path) != (second.dialog or second.path):
        return "they have no speaker or dialog in common"
    return None


def _find_identical_channels(
    sources: list[_FileChannel], infos: Mapping[Path, AudioInfo]
) -> dict[_FileChannel, _FileChannel]:
    """Map each of `sources` that has the same samples as another to the first of those."""
    compute_digests = cache(_compute_channel_digests)
    keys: dict[_FileChannel, Hashable] = {
        (path, channel): (info.sample_rate, info.seconds, info.first_samples[channel - 1])
        for path, channel in sources
        for info in [infos[path]]
    }
    for seconds in _PREFIX_SECONDS:
        keys = {source: keys[source] for group in _group_collisions(keys) for source in group}
        for (path, channel), key in keys.items():
            end = seconds if seconds < infos[path].seconds else None
            keys[path, channel] = (key, compute_digests(path, end)[channel - 1])
    return {
        (path, channel): group[0]
        for group in _group_collisions(keys)
        for path, channel in group
        if compute_digests(path, None)[channel - 1] is not None  # silence identifies no speaker
    }


def _group_collisions(keys: Mapping[_FileChannel, Hashable]) -> list[list[_FileChannel]]:
    groups = defaultdict(list)
    for source, key in keys.items():
        groups[key].append(source)
    return [group for group in groups.values() if len(group) > 1]


def _compute_channel_digests(path: Path, end: float | None) -> list[bytes | None]:
    """Hash each channel's samples up to `end` seconds; None for a channel of zeros."""
    hashes: dict[int, hashlib._Hash] = defaultdict(hashlib.sha256)
    nonzero_channels = set()
    for block, _ in read_blocks(path, 0, end):
        for index, samples in enumerate(block):
            hashes[index].update(np.ascontiguousarray(samples).data)
            if samples.any():
                nonzero_channels.add(index)
    return [hashes[index].digest() if index in nonzero_channels else None for index in hashes]
