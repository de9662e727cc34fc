import numpy as np
import pytest

from anger.models.calibration import fit_calibration
from anger.models.detector import Detector


def test_fit_calibration_recovers_the_likelihood_ratio_for_any_prior():
    rng = np.random.default_rng(0)
    labels = rng.random(200_000) < 0.05
    ratios = rng.normal(np.where(labels, 2, -2), 2)
    slopes, bias = fit_calibration((ratios[:, None] - 3) / 10, labels)
    assert (slopes[0], bias) == pytest.approx((10, 3), rel=0.03)


def test_fit_calibration_returns_nonnegative_weights():
    labels = np.arange(100) < 30
    scores = np.c_[-1.0 * labels, labels + np.random.default_rng(0).normal(size=100)]
    assert fit_calibration(scores[:, :1], labels)[0] > 0
    assert np.sign(fit_calibration(scores, labels)[0]).tolist() == [0, 1]


@pytest.mark.parametrize(("fusion", "expected_ratio"), [("sum", 1), ("learned", 4)])
def test_fusion_sets_the_ratio_of_branch_weights(fusion, expected_ratio):
    rng, labels = np.random.default_rng(0), np.arange(40_000) % 2 == 0
    scores = labels[:, None] + rng.normal(0, [1, 2], (len(labels), 2))
    branch = {"frontend": {"kind": "mfcc"}, "backend": {"kind": "logistic"}}
    detector = Detector(8000, {"precise": branch, "noisy": branch}, fusion)
    detector.fit_calibration(scores, labels, np.ones(len(labels)))
    assert float(detector.weights[0, 0] / detector.weights[0, 1]) == pytest.approx(
        expected_ratio, 0.1
    )
