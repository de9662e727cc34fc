import re

import numpy as np
import pytest
import soundfile
import torch

import anger
from anger.data.utterance import Utterance
from anger.experiments.site_adaptation import adapt_model, average_windows, rescore_utterance
from anger.inference.labelled_turns import WindowedTurn, score_utterances
from anger.inference.recalibration import Sample, compute_utterance_score
from anger.inference.weight_update import WeightUpdate, apply_update, list_adaptable_backends
from anger.models.detector import Detector
from anger.models.serialization import save_model
from anger.reporting.suggestions import compute_inclusion_probabilities, suggest_turns
from tests.cli.conftest import UNSAFE_NAME
from tests.helpers import create_demo_rows, run_cli_in_process, write_manifest


def create_model(*backends):
    """Return a detector with random weights and a branch for each kind in `backends`."""
    settings = {"gmm": {"components": 2}, "logistic": {"pooling": "mean_std"}}
    branches = {
        str(index): {"frontend": {"kind": "mfcc"}, "backend": {"kind": kind, **settings[kind]}}
        for index, kind in enumerate(backends)
    }
    model, generator = Detector(8000, branches, speech_only=True), torch.Generator().manual_seed(0)
    model.weights[0] = torch.linspace(0.5, 2, len(backends))
    for backend in list_adaptable_backends(model):
        backend.weights.normal_(0, 0.01, generator=generator)
        backend.bias.fill_(0.3)
        backend.bounds.copy_(torch.tensor([[-2.0], [2.0]]))
    return model.requires_grad_(False).eval()


def simulate_site(count, shift, seed=0):
    """Return turns and labels. The scores see one of the two directions that separate classes."""
    rng = np.random.default_rng(seed)
    labels = rng.random(count) < 0.2
    vectors = rng.normal(
        size=(count, list_adaptable_backends(create_model("logistic"))[0].dimensions)
    )
    vectors[:, 0] += 1.5 * labels
    vectors[:, 1:20] += shift * labels[:, None]
    return [[WindowedTurn(1, np.ones(1), x[:1], x[None])] for x in vectors], labels


@pytest.fixture
def run_adapt(tmp_path, capsys):
    """Adapt a small linear model to manifest rows, and return what the command printed."""
    save_model(create_model("logistic"), tmp_path / "model")

    def run_and_read(rows, *options):
        write_manifest(tmp_path / "m.csv", rows)
        paths = ["--model", tmp_path / "model", "--output", tmp_path / "out"]
        run_cli_in_process("adapt", tmp_path / "m.csv", *paths, *options)
        return capsys.readouterr().out

    return run_and_read


def test_labelled_turns_have_scores_of_detect_before_and_after_update(calls, tmp_path):
    samples = soundfile.read(calls / UNSAFE_NAME)[0][: 8000 * 10]
    speech = np.concatenate(
        [soundfile.read(row["path"])[0][::2] for row in create_demo_rows()[:12]]
    )
    long_turn = speech[np.convolve(np.abs(speech), np.ones(400), "same") > 2]
    samples = np.concatenate([samples, np.stack([long_turn, 0 * long_turn], axis=1)])
    soundfile.write(path := tmp_path / "call.wav", samples, 8000)
    save_model(create_model("logistic", "gmm", "logistic"), tmp_path / "model")
    detector = anger.load(tmp_path / "model")
    expected = detector.detect(path).turns
    utterances = [
        Utterance(path, "", "", False, start=turn.start, end=turn.end, channel=turn.channel)
        for turn in expected
    ]
    turns = score_utterances(detector.model, utterances, list_adaptable_backends(detector.model))
    assert max(len(turn.scores) for (turn,) in turns) > 1
    scores = [compute_utterance_score(utterance_turns) for utterance_turns in turns]
    assert scores == pytest.approx([turn.score for turn in expected], abs=2e-4)

    weights = np.random.default_rng(0).normal(0, 0.1, average_windows(turns)[0].shape[1])
    apply_update(detector.model, update := WeightUpdate(0.5, weights, -1))
    scores = [rescore_utterance(utterance_turns, update) for utterance_turns in turns]
    assert scores == pytest.approx([t.score for t in detector.detect(path).turns], abs=2e-4)


def test_adapt_improves_unseen_speakers_and_records_provenance(run_adapt, tmp_path):
    rows = create_demo_rows()
    held_out = [row for row in rows if row["speaker"] == "s01"]
    printed = run_adapt([row for row in rows if row not in held_out], "--false-alarms", 0.1)
    assert "Cross-validated by speaker or call on 120 utterances" in printed
    assert "The adapted model is better" in printed and "`speaker` column" not in printed
    assert re.search(r"EER +(\d+\.\d% \(\S+ to \S+\) *){3}", printed)
    adapted = anger.load(tmp_path / "out")
    errors = [adapted.detect(r["path"]).angry != (r["emotion"] == "anger") for r in held_out]
    assert np.mean(errors) <= 0.25
    provenance = adapted.model.provenance
    assert provenance["adapted"].startswith("from model on 120 utterances (")
    assert (len(provenance["speakers"]), len(provenance["recordings"])) == (5, 120)


def test_adapt_says_that_calls_may_share_callers(run_adapt):
    printed = run_adapt([row | {"speaker": ""} for row in create_demo_rows()[:24]])
    assert "add a `speaker` column" in printed and "not chosen for their scores" in printed


def test_adapt_says_that_freely_chosen_turns_are_not_representative(run_adapt):
    rows = [row | {"inclusion_probability": ""} for row in create_demo_rows()[:24]]
    printed = run_adapt([row | {"speaker": "one"} for row in rows])
    assert printed.count("describe only the marked turns") == 2
    assert "too few to hold out" in printed and "precision" not in printed


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"emotion": "neutral"}, "0 are angry and 24 are not"),
        ({"inclusion_probability": "5"}, "inclusion_probability '5'"),
        ({"split": "test"}, "none can be used"),
    ],
)
def test_adapt_rejects_unusable_labels(run_adapt, tmp_path, changes, message):
    with pytest.raises(SystemExit, match=message):
        run_adapt([row | changes for row in create_demo_rows()[:24]])
    assert not (tmp_path / "out").exists()


def test_adapt_rejects_model_without_linear_back_end(run_command, tmp_path):
    run_command("adapt", "m.csv", "--output", tmp_path / "out", status="no linear back end")


@pytest.mark.parametrize(("shift", "is_better"), [(0.7, True), (0, False)])
def test_cross_validation_finds_only_real_gain(shift, is_better):
    turns, labels = simulate_site(150, shift)
    sample = Sample(labels, np.arange(150) // 5, np.ones(150))
    comparison = adapt_model(create_model("logistic"), turns, sample, 0.05)
    assert (comparison.eer_change[2] < 0) == is_better


def test_weights_correct_figures_of_score_biased_sample():
    turns, labels = simulate_site(4000, 0)
    scores = np.array([turn.score for (turn,) in turns])
    suggestions = suggest_turns(scores, range(4000), 500)
    rows = np.array([suggestion.position for suggestion in suggestions])
    model = create_model("logistic")
    model.threshold.fill_(1)
    sample = Sample(labels[rows], rows, 1 / compute_inclusion_probabilities(suggestions))
    estimates = adapt_model(model, [turns[row] for row in rows], sample, 0.05).estimates
    for name, label in (("false alarms", False), ("recall", True)):
        expected, estimate = np.mean(scores[labels == label] > 1), estimates["before"][name]
        unweighted = np.mean(scores[rows][labels[rows] == label] > 1)
        assert estimate.low < expected < estimate.high < unweighted
    recall = estimates["new threshold"]["recall"]
    assert recall.low < np.mean(scores[labels] > np.quantile(scores[~labels], 0.95)) < recall.high
