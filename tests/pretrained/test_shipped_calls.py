"""The shipped weights on whole calls of people that they were not trained on."""

from collections import defaultdict

import numpy as np
import pytest

import anger
from anger.data.utterance import Utterance
from anger.inference.aggregation import compute_channel_score
from anger.inference.batch import detect_files
from anger.models.serialization import SHIPPED_MODELS
from benchmarks.calls import score_in_calls, simulate_calls
from recipes.speaker_data import read_split

# The fraction of polite callers that each model should flag at most, and does flag.
TARGET_RATES = {"accurate": 0.01, "compact": 0.03}
DOCUMENTED_RATES = {"accurate": 3 / 80, "compact": 2 / 80}


@pytest.fixture(scope="module", params=SHIPPED_MODELS)
def flagged_callers(request, real_data):
    """The model's name, and the fraction of Harper Valley Bank's test callers that it flags."""
    rows, results = read_split(real_data, "harper", "test"), []
    paths = sorted({str(real_data / "harper" / row["path"]) for row in rows})
    detect_files(anger.load(request.param, "cpu"), paths, 1, results.append)
    assert len(results) == 80 and not any(result.status == "error" for result in results)
    return request.param, np.mean([result.angry for result in results])


def test_polite_callers_are_flagged_at_most_as_documented(flagged_callers):
    name, rate = flagged_callers
    assert rate <= DOCUMENTED_RATES[name]


def test_polite_callers_meet_target_rate(flagged_callers, request):
    name, rate = flagged_callers
    if name == "accurate":
        request.applymarker(pytest.mark.xfail(strict=True, reason="see docs/models.md"))
    assert rate <= TARGET_RATES[name]


def test_compact_finds_most_three_turn_outbursts(real_data):
    detector, rng, actors = (
        anger.load("compact", "cpu"),
        np.random.default_rng(0),
        defaultdict(list),
    )
    for row in read_split(real_data, "cremad", "test"):
        if (emotion := row["emotion"]) in ("neutral", "anger"):
            path, speaker = real_data / "cremad" / row["path"], row["speaker"]
            actors[speaker].append(Utterance(path, path.name, emotion, emotion == "anger", speaker))
    scored = list(score_in_calls(detector, list(actors.values()), rng))
    # Several simulations, because each has a standard error of 2.4 points.
    calls = [
        call for _ in range(5) for call in simulate_calls(scored, rng)["three angry turns, 1 min"]
    ]
    assert np.mean([compute_channel_score(*x) > detector.threshold for (x,) in calls]) >= 0.6
