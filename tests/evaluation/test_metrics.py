import numpy as np
import pytest
from scipy.optimize import brentq
from sklearn.metrics import confusion_matrix, roc_auc_score, roc_curve

from anger.evaluation.eer import bootstrap_eers, compute_eer, compute_interval
from anger.evaluation.metrics import compute_cllr, compute_metrics


def generate_scores(seed, count=400, separation=2):
    rng = np.random.default_rng(seed)
    angry = np.arange(count) % 4 == 0
    return rng.normal(size=count) + separation * angry, angry, np.arange(count) // 40


@pytest.mark.parametrize("decimals", [0, 1, 8])
def test_compute_eer_matches_scikit_learn_roc(decimals):
    scores, angry, _ = generate_scores(decimals)
    scores = scores.round(decimals)
    false_alarms, hits, _ = roc_curve(angry, scores)
    expected = brentq(lambda x: 1 - x - np.interp(x, false_alarms, hits), 0, 1)
    assert compute_eer(scores, angry) == pytest.approx(expected, abs=1e-6)


def test_compute_eer_handles_separable_tied_and_inverted_scores():
    angry = np.array([True, False, False])
    eers = [compute_eer(np.array(s), angry) for s in ([1, 0, 0], [0, 0, 0], [0, 1, 1])]
    assert eers == [0, 0.5, 1]


def test_bootstrap_eers_resamples_whole_groups():
    scores, angry, groups = generate_scores(0)
    scores[groups == 0] *= -1
    widths = [
        np.ptp(compute_interval(bootstrap_eers(scores, angry, g))) for g in (groups, np.arange(400))
    ]
    assert widths[0] > 1.5 * widths[1]


def test_compute_metrics_returns_recalls_and_cost():
    angry = np.array([1, 1, 0, 0, 0, 0], bool)
    scores = np.array([1.0, -1, -2, -2, -2, 3])
    metrics = compute_metrics(scores, scores > 0, angry, np.zeros(6))
    assert (metrics["anger_recall"], metrics["false_alarm_rate"]) == (0.5, 0.25)
    assert (metrics["average_recall"], metrics["confusion"]) == (0.625, [[3, 1], [1, 1]])
    assert metrics["eer_interval"] is None
    assert compute_cllr(np.zeros(6), angry) == pytest.approx(1)


@pytest.mark.parametrize("decimals", [0, 1, 8])
def test_compute_metrics_matches_scikit_learn(decimals):
    scores, angry, _ = generate_scores(decimals)
    scores = scores.round(decimals)
    metrics = compute_metrics(scores, scores > 1, angry)
    assert metrics["auc"] == pytest.approx(roc_auc_score(angry, scores))
    assert metrics["confusion"] == confusion_matrix(angry, scores > 1).tolist()


def test_compute_metrics_returns_none_for_metrics_of_absent_class():
    scores = np.array([1.0, -1, -2, -2])
    metrics = compute_metrics(scores, scores > 0, np.zeros(4, bool), np.arange(4))
    assert metrics["false_alarm_rate"] == 0.25
    for name in ("eer", "eer_interval", "auc", "cllr", "anger_recall", "average_recall"):
        assert metrics[name] is None


def test_bootstrap_eers_equal_eers_of_explicit_resamples():
    scores, angry, groups = generate_scores(0, count=120)
    scores = scores.round(1)
    expected = []
    for counts in np.random.default_rng(0).multinomial(3, [1 / 3] * 3, 50):
        expected.append(compute_eer(scores.repeat(counts[groups]), angry.repeat(counts[groups])))
    assert bootstrap_eers(scores, angry, groups)[:50] == pytest.approx(expected)
