"""Measure whose speech is scored: with echo, with two people on one channel, and during a rant."""

import argparse
from collections import defaultdict
from collections.abc import Iterable
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from anger.inference.call_detector import CallDetector, load
from anger.inference.results import Turn
from anger.reporting.tables import Table, format_markdown_table
from anger.simulation.band import TELEPHONE_SAMPLE_RATE as RATE
from anger.simulation.band import apply_telephone_band
from anger.simulation.calls import add_echo, assemble_call
from anger.simulation.codecs import apply_codec
from benchmarks.calls import format_rate
from recipes.speaker_data import align_turns, read_clips, read_harper_calls, read_split

ECHO_CODECS = ("gsm", "opus_6kbps")
_FRAME_SECONDS = 0.01
_TURN_COUNT = 4  # per side of a call with echo

type Rows = list[dict[str, str]]


class Actor:
    """One speaker's manifest `rows` in `corpus`, which are decoded when they are sampled."""

    def __init__(self, data: Path, corpus: str, rows: Rows) -> None:
        self.data, self.corpus, self.rows = data, corpus, rows

    def sample_clips(self, emotion: str, count: int, rng: np.random.Generator) -> list[np.ndarray]:
        """Return `count` utterances in the telephone band, all different if there are enough."""
        rows = [row for row in self.rows if row["emotion"] == emotion]
        rows = [rows[index] for index in np.resize(rng.permutation(len(rows)), count)]
        clips = read_clips(self.data, self.corpus, rows)
        return [apply_telephone_band(clip.samples, RATE) for clip in clips]


def list_actors(data: Path, corpus: str, split: str) -> list[Actor]:
    """Return the speakers of a corpus's `split` who have both neutral and angry utterances."""
    speakers = defaultdict(list)
    for row in read_split(data, corpus, split):
        speakers[row["speaker"]].append(row)
    return [
        Actor(data, corpus, rows)
        for rows in speakers.values()
        if {"neutral", "anger"} <= {row["emotion"] for row in rows}
    ]


def assemble_dialog(
    actors: list[Actor], emotions: tuple[str, str], rng: np.random.Generator
) -> tuple[np.ndarray, list[tuple[float, float]]]:
    """Return a call (2, samples) of two random actors, and the turn times; channel 2 starts."""
    pair = [actors[index] for index in rng.permutation(len(actors))[:2]]
    sides = [a.sample_clips(e, _TURN_COUNT, rng) for a, e in zip(pair, emotions, strict=True)]
    exchanges = zip(*sides, strict=True)
    return assemble_call([x for near, far in exchanges for x in ((2, far), (1, near))], rng)


def assemble_outburst(actor: Actor, rng: np.random.Generator) -> np.ndarray:
    """Return one speaker's call (samples,): 4 to 10 neutral turns, and 3 consecutive angry ones."""
    clips = actor.sample_clips("neutral", rng.integers(4, 11), rng)
    index = rng.integers(1, len(clips) + 1)
    clips[index:index] = actor.sample_clips("anger", 3, rng)
    return apply_codec(assemble_call([(1, clip) for clip in clips], rng)[0][0], "gsm")


def flag_calls_with_echo(
    detector: CallDetector,
    actors: list[Actor],
    emotions: tuple[str, str],
    call_count: int,
    has_double_talk: bool,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the caller's verdicts (calls, 3): no echo, echo without the far side, and with it."""
    verdicts = []
    for gain, codec in zip(np.linspace(-10, -35, call_count), cycle(ECHO_CODECS)):
        near, far = assemble_dialog(actors, emotions, rng)[0]
        if has_double_talk:
            far = np.roll(far, round(rng.uniform(1.5, 3.5) * RATE))
        echoed = apply_codec(add_echo(near, far, gain, rng.uniform(0, 0.4)), codec)
        far = apply_codec(far, codec)
        results = [
            detector.detect(np.stack(sides), RATE, channel=1)
            for sides in ([apply_codec(near, codec), far], [echoed, 0 * far], [echoed, far])
        ]
        verdicts.append([result.angry for result in results])
    return np.array(verdicts)


def compute_attribution(
    turns: list[Turn], labels: Iterable[tuple[int, float, float]]
) -> np.ndarray:
    """Return the seconds (3,) of detected speech: with a right speaker, in all, and in overlap.

    Args:
        turns: The detected turns. Without speakers, they all count as one person's.
        labels: The true side (1 or 2), start and end of each turn. In overlap, both are right.
    """
    times = np.arange(0, max((turn.end for turn in turns), default=0), _FRAME_SECONDS)
    true, detected = np.zeros((2, 2, len(times)), bool)
    for side, start, end in labels:
        true[side - 1] |= (start <= times) & (times < end)
    for turn in turns:
        detected[(turn.speaker or 1) - 1] |= (turn.start <= times) & (times < turn.end)
    right = max((true & detected).sum(), (true[::-1] & detected).sum())
    side_counts = true.sum(axis=0)[detected.any(axis=0)]
    return _FRAME_SECONDS * np.array([right, (side_counts > 0).sum(), (side_counts > 1).sum()])


def measure_rant(
    detector: CallDetector, actor: Actor, rng: np.random.Generator
) -> tuple[bool, float]:
    """Stream two neutral turns and an unbroken rant; return its verdict and the alert's delay."""
    speech = []
    for clip in actor.sample_clips("anger", 6, rng):
        first, last = np.flatnonzero(np.abs(clip) > 0.1 * np.abs(clip).max())[[0, -1]]
        speech.append(clip[first:last] / clip[first:last].std())
    clips = [*actor.sample_clips("neutral", 2, rng), np.concatenate(speech)]
    call, times = assemble_call([(1, clip) for clip in clips], rng)
    stream = detector.stream(RATE)
    stream.feed(apply_codec(call[0], "gsm"))
    stream.close()
    return stream.result.angry, stream.alert.time - times[-1][0] if stream.alert else np.inf


def report_echo(detector: CallDetector, options: argparse.Namespace) -> Table:
    actors, rows = list_actors(options.data, "cremad", options.split), []
    for caller, agent in (("neutral", "anger"), ("anger", "neutral")):
        for has_double_talk in (False, True):
            rng = np.random.default_rng(0)
            verdicts = flag_calls_with_echo(
                detector, actors, (caller, agent), options.calls, has_double_talk, rng
            )
            name = f"caller {caller}, agent {agent}" + ", double talk" * has_double_talk
            rows.append([name, *map(format_rate, verdicts.T)])
    return Table("Callers flagged", ["call", "no echo", "echo", "echo suppressed"], rows)


def report_speakers(detector: CallDetector, options: argparse.Namespace) -> Table:
    rng, seconds, mixed, sides = np.random.default_rng(0), np.zeros((2, 3)), [], []
    for samples, call_rows in read_harper_calls(options.data, options.split):
        result = detector.detect(samples.mean(axis=0), RATE)
        published = [(int(r["channel"]), float(r["start"]), float(r["end"])) for r in call_rows]
        for index, labels in enumerate([align_turns(samples, call_rows), published]):
            seconds[index] += compute_attribution(result.turns, labels)
        mixed.append(bool(result.speakers))
        sides.append(bool(detector.detect(samples[0], RATE).speakers))
    (right, total, overlap), (published_right, published_total, _) = seconds
    rows = [
        ["harper, mixed: speech with a right speaker", f"{right / total:.1%}"],
        ["the same, without overlap", f"{(right - overlap) / (total - overlap):.1%}"],
        ["the same, by the manifest's unaligned times", f"{published_right / published_total:.1%}"],
        ["harper, mixed: two speakers found", format_rate(mixed)],
        ["harper, the caller alone: split", format_rate(sides)],
    ]
    for corpus in ("cremad", "ravdess", "nemo") if options.split == "test" else ("cremad", "emodb"):
        actors, splits, found = list_actors(options.data, corpus, options.split), [], []
        for actor in islice(cycle(actors), options.calls):
            splits.append(bool(detector.detect(assemble_outburst(actor, rng), RATE).speakers))
            call = assemble_dialog(actors, ("neutral", "anger"), rng)[0].sum(axis=0)
            found.append(bool(detector.detect(apply_codec(call, "gsm"), RATE).speakers))
        rows.append([f"{corpus}, one speaker with an outburst: split", format_rate(splits)])
        rows.append([f"{corpus}, a calm and an angry speaker: both found", format_rate(found)])
    return Table("Two people on one channel", ["metric", "value"], rows)


def report_rants(detector: CallDetector, options: argparse.Namespace) -> Table:
    rng, actors = np.random.default_rng(0), list_actors(options.data, "cremad", options.split)
    rants = [measure_rant(detector, actor, rng) for actor in islice(cycle(actors), options.calls)]
    delays = np.array([delay for is_flagged, delay in rants if is_flagged])
    rows = [
        ["flagged at the end of the call", format_rate([is_flagged for is_flagged, _ in rants])],
        ["of those, with an alert within 4 s", format_rate(delays <= 4)],
        ["median delay of the alert", f"{np.median(delays):.1f} s"],
    ]
    return Table("Rants", ["metric", "value"], rows)


def main() -> None:
    reports = {"echo": report_echo, "mono": report_speakers, "rant": report_rants}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speakers", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path, help="has NAME/manifest.csv per corpus")
    parser.add_argument("reports", nargs="+", choices=reports)
    parser.add_argument("--split", choices=["dev", "test"], default="test")
    parser.add_argument("--calls", type=int, default=12, help="assembled calls per row")
    options = parser.parse_args()
    detector = load(options.model)
    for name in options.reports:
        print(format_markdown_table(reports[name](detector, options)), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
