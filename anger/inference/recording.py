"""Detection in one recording, block by block, with each channel scored separately."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from anger.audio.preprocess import check_minimum_sample_rate
from anger.audio.samples import are_channels_identical, check_channel
from anger.audio.silero import VAD_SAMPLE_RATE
from anger.audio.windowing import Window
from anger.errors import AngerError
from anger.inference.channel_scorer import (
    ChannelWindower,
    ScoredWindow,
    collect_turns,
    score_windows,
)
from anger.inference.diarisation import Diariser
from anger.inference.results import Result, build_result
from anger.models.detector import Detector

_BATCH_WINDOWS = 32  # the last batch has up to 1.5 times as many
MIN_DIALOG_SECONDS = 6  # of windows; a recording with less has one speaker, and is not embedded
# A low-rate codec leaves this much difference between two channels of one signal: -10 dB, and
# -60 dBFS in pauses.
_MAX_COPY_DIFFERENCE, _MAX_COPY_NOISE_POWER = 0.1, 1e-6

type Blocks = Iterable[tuple[np.ndarray, int]]  # (channels, samples) and the sample rate


@dataclass
class _ChannelGroup:
    """The state of the channels with these `numbers`, which have been identical so far."""

    numbers: list[int]
    windower: ChannelWindower
    pending: list[Window] = field(default_factory=list)
    scored: list[ScoredWindow] = field(default_factory=list)

    def pop_batches(self, is_final: bool) -> Iterator[list[Window]]:
        """Remove and yield batches of `pending`, whose limits do not depend on the block sizes."""
        while (is_full := len(self.pending) > 1.5 * _BATCH_WINDOWS) or (is_final and self.pending):
            count = _BATCH_WINDOWS if is_full else len(self.pending)
            batch, self.pending = self.pending[:count], self.pending[count:]
            yield batch


def detect_recording(
    model: Detector,
    blocks: Blocks,
    path: str | None,
    channel: int | None,
    speaker: int | None = None,
) -> Result:
    """Score a recording in bounded memory. Identical channels are scored and reported once.

    Args:
        model: The detector.
        blocks: Consecutive blocks (channels, samples), each with its sample rate.
        path: The file name for the result and for error messages, if there is one.
        channel: The channel to score, starting at 1, or None for all channels.
        speaker: The person to score in a channel that holds two, 1 or 2, or None for both.
    """
    source = path or "the audio"
    groups: list[_ChannelGroup] = []
    diariser: Diariser | None = Diariser()  # of the first group
    for block, sample_rate, is_final in _check_blocks(model, blocks, source, channel):
        if not groups:
            numbers = [channel] if channel else list(range(1, len(block) + 1))
            groups.append(_ChannelGroup(numbers, ChannelWindower(model, sample_rate)))
        groups = _split_diverged_channels(groups, block)
        if diariser and not (channel and speaker) and not _is_one_signal(block):
            if speaker:
                raise AngerError(
                    f"{source}: its {len(block)} channels differ, so use --channel; "
                    f"--speaker {speaker} is for one channel that holds two people"
                )
            diariser = None
        for group in groups:
            audio = _select_sides(block, group.numbers[0])
            group.pending += group.windower.split_samples(*audio, is_final)
            for batch in group.pop_batches(is_final):
                group.scored += (scored := score_windows(model, batch))
                if diariser and group is groups[0] and not _is_short(group.scored):
                    diariser.add_batch(model, batch, scored)
    if diariser and (speaker_turns := diariser.build_turns(model)):
        number = groups[0].numbers[0]
        selected = [
            replace(t, channel=number) for t in speaker_turns if speaker in (None, t.speaker)
        ]
        result = build_result(path, {number: selected}, model)
        if channel:
            _check_same_verdict(source, channel, result)
        return result
    turns = {
        group.numbers[0]: [
            replace(turn, channel=group.numbers[0])
            for turn in collect_turns(model, group.scored)[0]
        ]
        for group in groups
    }
    if speaker == 2 and any(turns.values()):
        raise AngerError(f"{source}: has no speaker 2; only one person was found in it")
    return build_result(path, turns, model)


def find_turn_windows(
    model: Detector, blocks: Blocks, path: str | None, channel: int
) -> Iterator[list[Window]]:
    """Yield the unscored windows of each turn of `channel`, as `detect_recording` finds them.

    Turns are not split at a change of speaker. A turn's last window has `completed_turn`.
    """
    windower, windows = None, []
    for block, sample_rate, is_final in _check_blocks(model, blocks, path or "the audio", channel):
        windower = windower or ChannelWindower(model, sample_rate)
        for window in windower.split_samples(*_select_sides(block, channel), is_final):
            windows.append(window)
            if window.completed_turn:
                yield windows
                windows = []


def _check_blocks(
    model: Detector, blocks: Blocks, source: str, channel: int | None
) -> Iterator[tuple[np.ndarray, int, bool]]:
    """Yield each block, its rate and whether it is the last, which is an appended empty one."""
    final = None
    for block, sample_rate in blocks:
        if final is None:
            check_minimum_sample_rate(source, sample_rate, model.lowest_sample_rate)
            check_channel(source, channel or 1, len(block))
            final = np.empty((len(block), 0), np.float32), sample_rate, True
        yield block, sample_rate, False
    if final is not None:
        yield final


def _check_same_verdict(source: str, channel: int, result: Result) -> None:
    """Refuse a verdict for `channel` that depends on which of its two people is the caller."""
    flagged = [speaker.speaker for speaker in result.speakers if speaker.angry]
    if 0 < len(flagged) < len(result.speakers):
        raise AngerError(
            f"{source}: channel {channel} holds two people, and only speaker {flagged[0]} is "
            f"{result.target}; choose the caller with --speaker, or omit --channel to list both"
        )


def _is_short(windows: list[ScoredWindow]) -> bool:
    """Return whether a channel's `windows` so far are all that it has, and too few for a dialog."""
    spans = (window.span.end - window.span.start for window in windows)
    return len(windows) < _BATCH_WINDOWS and sum(spans) < MIN_DIALOG_SECONDS * VAD_SAMPLE_RATE


def _is_one_signal(block: np.ndarray) -> bool:
    """Return whether the channels of `block` differ by no more than a codec's noise."""
    noise = _MAX_COPY_NOISE_POWER * block.shape[1]
    limit = _MAX_COPY_DIFFERENCE * np.square(block[0]).sum() + noise
    return bool((np.square(block[1:] - block[0]).sum(axis=1) <= limit).all())


def _select_sides(block: np.ndarray, number: int) -> tuple[np.ndarray, np.ndarray | None]:
    """Return channel `number` and its echo reference: the sum of the other distinct channels."""
    distinct = [block[number - 1]]
    for other in block:
        if not any(are_channels_identical(samples, other) for samples in distinct):
            distinct.append(other)
    near, *others = distinct
    return near, sum(others, np.zeros_like(near)) if len(block) > 1 else None


def _split_diverged_channels(groups: list[_ChannelGroup], block: np.ndarray) -> list[_ChannelGroup]:
    """Give channels that differ from their group in `block` a copy of the group's state."""
    new_groups = []
    for group in groups:
        while True:
            first, *others = group.numbers
            copies = [n for n in others if are_channels_identical(block[first - 1], block[n - 1])]
            new_groups.append(replace(group, numbers=[first, *copies]))
            if not (numbers := [n for n in others if n not in copies]):
                break
            group = replace(copy.deepcopy(group), numbers=numbers)
    return new_groups
