import numpy as np
import pytest
from sklearn.metrics import recall_score

from anger.evaluation.comparison import EER, UAR, EvaluationSet, RunScores, estimate_system
from anger.evaluation.eer import RESAMPLE_COUNT, bootstrap_eers, compute_eer

INDICES = np.arange(96)
ANGRY, GROUPS = INDICES % 3 == 0, INDICES // 16


def create_run(scores, labels=ANGRY.astype(int), metric=EER, mask=INDICES >= 0):  # noqa: B008
    columns = [(f"{i:03}",) for i in INDICES[mask]], map(str, labels[mask]), map(str, GROUPS[mask])
    return RunScores(EvaluationSet(*map(tuple, columns)), None, metric, {"clean": scores[mask]})


def generate_scores(seed, separation=2):
    return np.random.default_rng(seed).normal(size=len(ANGRY)) + separation * ANGRY


def list_resamples(count=RESAMPLE_COUNT):
    group_counts = np.random.default_rng(0).multinomial(6, [1 / 6] * 6, count)
    return [INDICES.repeat(counts[GROUPS]) for counts in group_counts]


def estimate_overall(*runs):
    return estimate_system(runs, ["clean"]).overall


def test_difference_equals_that_of_explicit_speaker_resamples():
    a, b, c = generate_scores(0, 0.5), generate_scores(1, 3), generate_scores(2, 3)

    def compute_difference(rows):
        eers = [compute_eer(scores[rows], ANGRY[rows]) for scores in (a, b, c)]
        return (eers[1] + eers[2]) / 2 - eers[0]

    baseline = estimate_overall(create_run(a))
    estimate = estimate_overall(create_run(b), create_run(c))
    expected = [compute_difference(rows) for rows in list_resamples(40)]
    assert (estimate.resampled - baseline.resampled)[:40] == pytest.approx(expected)
    difference, (low, high) = estimate.subtract(baseline)
    assert difference == pytest.approx(compute_difference(INDICES))
    assert low < difference < high < 0
    assert baseline.subtract(estimate).interval == pytest.approx((-high, -low))
    assert estimate.subtract(estimate) == (0, (0, 0))


def test_runs_on_different_speakers_share_one_resample():
    scores, masks = generate_scores(0), [GROUPS < 5, GROUPS > 0]
    estimate = estimate_overall(*(create_run(scores, mask=mask) for mask in masks))
    expected = [
        np.mean([compute_eer(scores[rows[m[rows]]], ANGRY[rows[m[rows]]]) for m in masks])
        for rows in list_resamples(20)
    ]
    assert estimate.resampled[:20] == pytest.approx(expected)


def test_unweighted_average_recall_matches_scikit_learn():
    rng = np.random.default_rng(0)
    labels = np.where(INDICES < 4, 3, rng.choice(3, 96, p=[0.6, 0.3, 0.1]))  # 3 has one speaker
    predictions = np.where(rng.random(96) < 0.6, labels, 0)
    estimate = estimate_overall(create_run(predictions == labels, labels, UAR))
    expected = [
        recall_score(
            labels[rows], predictions[rows], labels=np.unique(labels[rows]), average="macro"
        )
        for rows in [INDICES, *list_resamples(10)]
    ]
    assert [estimate.mean, *estimate.resampled[:10]] == pytest.approx(expected)


def test_single_speaker_has_no_interval():
    a, b = (estimate_overall(create_run(generate_scores(s), mask=GROUPS == 0)) for s in (0, 1))
    assert b.subtract(a).interval is None


def test_sampling_weights_act_as_repetitions():
    scores, counts = generate_scores(0), 1 + INDICES % 4
    repeated = [x.repeat(counts) for x in (scores, ANGRY, GROUPS)]
    assert compute_eer(scores, ANGRY, counts / 3) == pytest.approx(compute_eer(*repeated[:2]))
    expected = bootstrap_eers(*repeated)
    assert bootstrap_eers(scores, ANGRY, GROUPS, counts / 3) == pytest.approx(expected)
