"""Write detection results to standard output, flushing after each row."""

import json
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Protocol

import numpy as np

from anger.cli.terminal import print_status
from anger.data.labels import DEFAULT_TARGET
from anger.inference.results import Channel, Result, Speaker, Turn, find_main_label
from anger.inference.stream import Stream
from anger.text import escape_control_characters, format_csv, format_timestamp

_MAX_LISTED_TIMES = 4
_MAX_PATH_WIDTH = 60
_COLUMN_WIDTH, _LABEL_WIDTH = 11, 16


class OutputWriter(Protocol):
    """One output format. A header, if the format has one, is written on construction."""

    def write_result(self, result: Result) -> None:
        """Write the result of one file."""

    def write_turn(self, path: str, turn: Turn) -> None:
        """Write one turn of `path`. Requires `per_turn`."""


def create_writer(
    output_format: str, paths: Sequence[str], target: str, per_turn: bool, has_labels: bool = False
) -> OutputWriter:
    """Create a writer and write its header.

    Args:
        output_format: `table`, `csv` or `jsonl`.
        paths: All file names, which set the width of the table's first column.
        target: The name of the model's target class.
        per_turn: Whether tables and CSV have one row per turn.
        has_labels: Whether the model is multi-class, so that tables and CSV need a `label` column.
    """
    if output_format == "table":
        return _TableWriter(paths, target, per_turn, has_labels)
    target_field = {} if target == DEFAULT_TARGET else {"target": target}
    if output_format == "csv":
        return _CsvWriter(target_field, per_turn, has_labels)
    return _JsonLinesWriter(target_field)


def write_stream(
    stream: Stream, packets: Iterable[np.ndarray], output_format: str, path: str
) -> None:
    """Feed `packets` to `stream` and write each turn as it ends.

    The alert and the final verdict go to standard error, so that every output row is a turn.
    """
    target, has_alerted = stream.model.target_name, False
    writer = create_writer(output_format, [path], target, True, bool(stream.model.class_names))
    for packet in chain(packets, [None]):
        for turn in stream.close() if packet is None else stream.feed(packet):
            writer.write_turn(path, turn)
        if (alert := stream.alert) and not has_alerted:
            has_alerted = True
            print_status(f"Alert at {alert.time:.1f} s: {target.upper()}, score {alert.score:+.1f}")
    result = stream.result
    score = "" if result.score is None else f", score {result.score:+.1f}"
    verdict = format_verdict(result.score, result.angry, target)
    label = "" if result.label is None else f", label {escape_control_characters(result.label)}"
    print_status(f"The call as a whole: {verdict}{score}{label}")


def format_verdict(score: float | None, is_flagged: bool, target: str) -> str:
    """Return `TARGET`, `not target`, or `no speech` if `score` is None."""
    return "no speech" if score is None else target.upper() if is_flagged else f"not {target}"


class _JsonLinesWriter:
    def __init__(self, target_field: dict[str, str]) -> None:
        self._target_field = target_field

    def write_result(self, result: Result) -> None:
        _write_text(json.dumps(result.to_dict()) + "\n")

    def write_turn(self, path: str, turn: Turn) -> None:
        _write_text(json.dumps(turn.to_dict() | self._target_field) + "\n")


class _CsvWriter:
    def __init__(self, target_field: dict[str, str], per_turn: bool, has_labels: bool) -> None:
        self._target_field, self._per_turn, self._has_labels = target_field, per_turn, has_labels
        header = (
            "path,channel,start,end,score,angry,speaker"
            if per_turn
            else "path,status,score,angry,speech_seconds,channel,turns,angry_turns,message,speaker"
        )
        _write_text(",".join([header, *target_field, *["label"] * has_labels]) + "\n")

    def write_result(self, result: Result) -> None:
        if self._per_turn:
            for turn in result.turns:
                self.write_turn(result.path or "", turn)
            if result.status == "no_speech":  # every row is a turn, so this goes to stderr
                print_status(escape_control_characters(f"{result.path}: no speech"))
            return
        top_channels = (c.channel for c in result.channels if c.score == result.score is not None)
        top_speakers = (s.speaker for s in result.speakers if s.score == result.score)
        cells = [result.path, result.status, result.score, int(result.angry), result.speech_seconds]
        turn_counts = [len(result.turns), sum(turn.angry for turn in result.turns)]
        cells += [next(top_channels, None), *turn_counts, result.message]
        self._write_row([*cells, next(top_speakers, None)], result.label)

    def write_turn(self, path: str, turn: Turn) -> None:
        cells = [path, turn.channel, turn.start, turn.end, turn.score, int(turn.angry)]
        self._write_row([*cells, turn.speaker], turn.label)

    def _write_row(self, cells: Iterable[object], label: str | None) -> None:
        cells = [*cells, *self._target_field.values(), *[label] * self._has_labels]
        escaped = [escape_control_characters(x) if isinstance(x, str) else x for x in cells]
        _write_text(format_csv([escaped]))


class _TableWriter:
    """Column widths are fixed in advance, because rows are written as they become available."""

    def __init__(self, paths: Sequence[str], target: str, per_turn: bool, has_labels: bool) -> None:
        self._target, self._per_turn = target, per_turn
        path_width = max(len(escape_control_characters(path)) for path in ["file", *paths])
        verdict_width = max(len(f"not {target}  "), _COLUMN_WIDTH)
        self._widths = [min(path_width, _MAX_PATH_WIDTH), _COLUMN_WIDTH, verdict_width]
        self._widths += [_LABEL_WIDTH] * has_labels + [_COLUMN_WIDTH] * 3
        details = ["start", "end"] if per_turn else ["speech", f"{target} turns"]
        self._write_row("file", "channel", "verdict", *["label"] * has_labels, "score", *details)

    def write_result(self, result: Result) -> None:
        path = result.path or ""
        if not result.channels:
            self._write_row(path, "", result.status)
        for channel in result.channels:
            if not (turns := result.get_turns(channel.channel)):
                self._write_row(path, str(channel.channel), format_verdict(None, False, ""))
            elif not (self._per_turn or result.speakers):
                self._write_summary(path, channel, turns)
            elif not self._per_turn:
                for speaker in result.speakers:
                    turns = result.get_turns(channel.channel, speaker.speaker)
                    self._write_summary(path, speaker, turns)
        if self._per_turn:
            for turn in result.turns:
                self.write_turn(path, turn)

    def write_turn(self, path: str, turn: Turn) -> None:
        times = f"{turn.start:.2f}", f"{turn.end:.2f}"
        self._write_verdict(path, turn, [turn], *times)

    def _write_summary(self, path: str, summary: Channel | Speaker, turns: list[Turn]) -> None:
        duration = format_timestamp(sum(turn.seconds for turn in turns))
        self._write_verdict(path, summary, turns, duration, _format_flagged_turns(turns))

    def _write_verdict(
        self, path: str, scored: Channel | Speaker | Turn, turns: list[Turn], *details: str
    ) -> None:
        channel, speaker, label = turns[0].channel, turns[0].speaker, find_main_label(turns)
        cells = [str(channel) if speaker is None else f"speaker {speaker}"]
        cells += [format_verdict(scored.score, scored.angry, self._target)]
        cells += [] if label is None else [f"{label}  "]
        self._write_row(path, *cells, f"{scored.score:+.1f}", *details)

    def _write_row(self, *cells: str) -> None:
        path, *padded = map(str.ljust, map(escape_control_characters, cells), self._widths)
        _write_text(f"{path}  {''.join(padded).rstrip()}\n")


def _format_flagged_turns(turns: list[Turn]) -> str:
    times = [format_timestamp(turn.start) for turn in turns if turn.angry]
    listed = ", ".join(times[:_MAX_LISTED_TIMES] + ["..."] * (len(times) > _MAX_LISTED_TIMES))
    return f"{len(times)} of {len(turns)}" + (f", at {listed}" if times else "")


def _write_text(text: str) -> None:
    print(text, end="", flush=True)
