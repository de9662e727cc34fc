"""Measure detection on simulated calls that are assembled from a manifest's utterances.

Each utterance is scored twice: within a stereo call, and in isolation. The results for long
calls and for recalibration resample those turn scores.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product, zip_longest
from pathlib import Path

import numpy as np

from anger.audio.decode import read_audio
from anger.data.audio import read_utterance
from anger.data.manifest import read_manifests
from anger.data.utterance import Utterance
from anger.errors import AngerError
from anger.inference.aggregation import (
    CHANNEL_WINDOW_SECONDS,
    LENGTH_PENALTY,
    compute_channel_score,
)
from anger.inference.call_detector import CallDetector, load
from anger.inference.recalibration import check_sample_count, compute_utterance_score
from anger.inference.results import Turn
from anger.models.calibration import compute_threshold
from anger.models.detector import NO_SPEECH_SCORE
from anger.reporting.tables import Table, format_markdown_table, format_percent
from anger.simulation.band import TELEPHONE_SAMPLE_RATE
from anger.simulation.calls import assemble_call
from anger.simulation.channel import Condition
from anger.simulation.line_sounds import LINE_SOUNDS

TELEPHONE = Condition("telephone", "gsm")
NEUTRAL_LABELS = ("neutral", "calm")
WINDOW_SECONDS, PENALTIES = (2.0, 3.0, 4.0, 5.0), (0.0, 0.05, 0.15, 0.3)
TURNS_PER_MINUTE = 8  # per channel
SIMULATED_CALL_COUNT = 400

type ChannelTurns = tuple[list[float], list[float]]  # durations and scores
type SimulatedCalls = dict[str, list[list[ChannelTurns]]]  # scenario to calls to channels


@dataclass
class ScoredUtterance:
    """An utterance, the turns detected for it within a call, and its score in isolation."""

    utterance: Utterance
    turns: list[Turn]
    isolated_score: float


def score_in_calls(
    detector: CallDetector, speakers: list[list[Utterance]], rng: np.random.Generator
) -> Iterator[ScoredUtterance]:
    """Assemble one stereo call per pair of `speakers`, and match its turns to the utterances."""
    for index in range(0, len(speakers), 2):
        exchanges = zip_longest(*speakers[index : index + 2])
        script = [(channel, u) for pair in exchanges for channel, u in enumerate(pair, 1) if u]
        clips = [(channel, TELEPHONE.apply(*read_utterance(u), rng)[0]) for channel, u in script]
        call, times = assemble_call(clips, rng)
        result = detector.detect(call, TELEPHONE_SAMPLE_RATE)
        for (channel, utterance), (_, clip), (start, end) in zip(script, clips, times, strict=True):
            turns = [t for t in result.get_turns(channel) if start < (t.start + t.end) / 2 < end]
            isolated = detector.detect(clip, TELEPHONE_SAMPLE_RATE)
            yield ScoredUtterance(utterance, turns, compute_utterance_score(isolated.turns))


def compute_turn_metrics(scored: list[ScoredUtterance], threshold: float) -> Iterator[list[str]]:
    """Yield table rows that compare turns within calls with isolated utterances."""
    pairs = np.array([(turn.score, x.isolated_score) for x in scored for turn in x.turns])
    agreements = (pairs[:, 0] > threshold) == (pairs[:, 1] > threshold)
    yield ["utterances detected on their channel", format_rate([bool(x.turns) for x in scored])]
    yield ["turns with the isolated utterance's decision", format_rate(agreements)]
    yield ["median of turn score minus isolated score", f"{np.median(pairs @ [1, -1]):+.2f}"]
    for name, subset in {
        "angry": [x for x in scored if x.utterance.angry],
        "other": [x for x in scored if not x.utterance.angry],
        "neutral": [x for x in scored if x.utterance.emotion in NEUTRAL_LABELS],
    }.items():
        yield [f"{name} turns flagged", format_rate([t.angry for x in subset for t in x.turns])]


def compute_calibration_metrics(
    scored: list[ScoredUtterance], rng: np.random.Generator
) -> Iterator[list[str]]:
    """Yield table rows on the false alarm rate that a 2% threshold gives on other speakers."""
    scores = np.array([compute_utterance_score(x.turns) for x in scored])
    labels = np.array([x.utterance.angry for x in scored])
    speakers = np.array([x.utterance.speaker for x in scored])
    names, rates = np.unique(speakers), []
    description = "false alarms on half of the speakers, calibrated for 2% on the other half"
    for _ in range(200):
        is_training = np.isin(speakers, rng.permutation(names)[: len(names) // 2])
        negative_scores = scores[is_training & ~labels & (scores > NO_SPEECH_SCORE)]
        try:
            check_sample_count(len(negative_scores), 0.02, "utterances")
        except AngerError as error:
            yield [description, str(error)]
            return
        # Recalibration is monotonic, so only the threshold affects this rate.
        threshold = compute_threshold(0.02, negative_scores)
        rates.append(np.mean(scores[~is_training & ~labels] > threshold))
    low, median, high = 100 * np.quantile(rates, [0.05, 0.5, 0.95])
    yield [description, f"median {median:.1f}%, {low:.1f}% to {high:.1f}% in 90% of the splits"]
    yield ["splits with 0.5% to 6%", format_rate([0.005 <= rate <= 0.06 for rate in rates])]


def compute_false_alarm_metrics(
    detector: CallDetector, data: Path, rng: np.random.Generator
) -> Iterator[list[str]]:
    """Yield table rows on polite calls and on non-speech audio."""
    calls = [detector.detect(path) for path in sorted(data.glob("calls/*.wav"))]
    yield ["polite calls flagged", format_rate([call.angry for call in calls])]
    yield ["their turns flagged", format_rate([t.angry for call in calls for t in call.turns])]
    line_sounds = [generate(5, rng) for generate in LINE_SOUNDS.values() for _ in range(25)]
    line_sounds.append(np.zeros(5 * TELEPHONE_SAMPLE_RATE))
    for name, clips in {
        "ESC-10 fold 3": [read_audio(path) for path in sorted(data.glob("esc10/audio/3-*"))],
        "tones, music and silence": [(x, TELEPHONE_SAMPLE_RATE) for x in line_sounds],
    }.items():
        results = [detector.detect(*clip) for clip in clips]
        yield [f"{name}: detected as speech", format_rate([x.status == "ok" for x in results])]
        yield [f"{name}: flagged", format_rate([x.angry for x in results])]


def simulate_calls(scored: list[ScoredUtterance], rng: np.random.Generator) -> SimulatedCalls:
    """Build calls of 1 and 30 minutes by sampling scored turns with replacement."""

    def group_by_speaker(predicate: Callable[[Utterance], bool]) -> dict[str, list]:
        pools: dict[str, list[ScoredUtterance]] = {}
        for item in scored:
            if predicate(item.utterance):
                pools.setdefault(item.utterance.speaker, []).append(item)
        return pools

    def sample_channel(pool: list, minutes: int, angry_pool: Sequence = ()) -> ChannelTurns:
        script = [pool[i] for i in rng.integers(len(pool), size=minutes * TURNS_PER_MINUTE)]
        index = rng.integers(len(script))
        script[index:index] = [angry_pool[i] for i in rng.permutation(len(angry_pool))[:3]]
        turns = [turn for item in script for turn in item.turns]
        return [turn.seconds for turn in turns], [turn.score for turn in turns]

    neutral = group_by_speaker(lambda u: u.emotion in NEUTRAL_LABELS)
    angry, others = group_by_speaker(lambda u: u.angry), group_by_speaker(lambda u: not u.angry)
    names = sorted(neutral.keys() & angry.keys())
    pairs = [rng.choice(names, 2, replace=False) for _ in range(SIMULATED_CALL_COUNT)]
    all_neutral = [item for pool in neutral.values() for item in pool]
    calls = {}
    for minutes in (1, 30):
        calls[f"neutral, {minutes} min"] = [
            [sample_channel(neutral[name], minutes) for name in pair] for pair in pairs
        ]
        calls[f"three angry turns, {minutes} min"] = [
            [sample_channel(neutral[name], minutes, angry[name])] for name, _ in pairs
        ]
    calls["neutral, all speakers, 30 min"] = [
        [sample_channel(all_neutral, 30) for _ in pair] for pair in pairs
    ]
    calls["other emotions, 1 min"] = [
        [sample_channel(others[name], 1) for name in pair] for pair in pairs
    ]
    return calls


def build_aggregation_table(scenarios: SimulatedCalls, threshold: float) -> Table:
    """Tabulate the percentage of flagged calls for each window length and length penalty."""
    default, rows = (CHANNEL_WINDOW_SECONDS, LENGTH_PENALTY), []
    for setting in sorted({default, *product(WINDOW_SECONDS, PENALTIES)}):
        row = [f"{setting[0]:g} s, penalty {setting[1]:g}" + " (default)" * (setting == default)]
        for calls in scenarios.values():
            flagged = [
                any(compute_channel_score(*x, *setting) > threshold for x in channels if x[0])
                for channels in calls
            ]
            row.append(format_percent(float(np.mean(flagged))))
        rows.append(row)
    return Table("Flagged calls (%)", ["aggregation", *scenarios], rows)


def format_rate(outcomes: Sequence[bool] | np.ndarray) -> str:
    """Return the percentage of true `outcomes`, with its numerator and denominator."""
    count = int(np.sum(outcomes))
    return f"{count / max(len(outcomes), 1):.1%} ({count:,} of {len(outcomes):,})"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calls", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path, help="the directory that contains calls/ and esc10/")
    parser.add_argument("--manifest", required=True, help="speakers outside the training data")
    parser.add_argument("--speakers", type=int, help="maximum number of speakers")
    parser.add_argument("--utterances", type=int, help="maximum number of utterances per speaker")
    arguments = parser.parse_args()
    detector, rng = load(arguments.model), np.random.default_rng(0)
    corpus = read_manifests(arguments.manifest)
    shuffled = [corpus[index] for index in rng.permutation(len(corpus))]
    names = list(dict.fromkeys(u.speaker for u in shuffled))[: arguments.speakers]
    speakers = [[u for u in shuffled if u.speaker == n][: arguments.utterances] for n in names]
    scored = list(score_in_calls(detector, speakers, rng))
    rows = [
        *compute_turn_metrics(scored, detector.threshold),
        *compute_calibration_metrics(scored, rng),
        *compute_false_alarm_metrics(detector, arguments.data, rng),
    ]
    for table in (
        Table(f"{arguments.model}, {len(names)} speakers", ["metric", "value"], rows),
        build_aggregation_table(simulate_calls(scored, rng), detector.threshold),
    ):
        print(format_markdown_table(table), end="\n\n")
    print(
        "Each channel resamples one speaker's turns, which underestimates errors in long calls. "
        "`all speakers` samples from every speaker's turns instead."
    )


if __name__ == "__main__":
    main()
