import numpy as np
import pytest
import torch
from scipy.stats import linregress

from anger.features.prosody.segments import Segments
from anger.features.prosody.statistics import QUANTILE_LEVELS, compute_f0_statistics


@pytest.mark.parametrize("seed", range(3))
def test_compute_f0_statistics_matches_numpy(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(4, 30, 5)
    contours = [150 + rng.normal(0, 3, size).cumsum() for size in sizes]
    segments = Segments(torch.arange(5).repeat_interleave(torch.tensor(sizes)), 5)
    actual = compute_f0_statistics(
        torch.tensor(np.concatenate(contours), dtype=torch.float32), segments
    )
    for index, contour in enumerate(contours):
        time, delta = np.arange(len(contour)) / 100, np.diff(contour)
        slope = linregress(time, contour).slope
        expected = {
            "F0 minimum": contour.min(),
            "F0 maximum": contour.max(),
            "F0 mean": contour.mean(),
            "F0 slope": slope,
            "mean delta F0": np.abs(delta).mean(),
            "mean delta-delta F0": np.abs(np.diff(delta)).mean(),
            "relative position of F0 minimum": contour.argmin() / len(delta),
            "relative position of F0 maximum": contour.argmax() / len(delta),
            "fraction F0 rise": np.mean(delta > 1),
            "fraction F0 static": np.mean(np.abs(delta) <= 1),
            "fraction F0 fall": np.mean(delta < -1),
        }
        detrended = contour - slope * (time - time.mean())
        for name, values in [("F0", contour), ("detrended F0", detrended)]:
            expected |= {f"{name} range": np.ptp(values), f"{name} std": values.std()}
            for number, level in enumerate(QUANTILE_LEVELS, 1):
                expected[f"{name} quantile {number}"] = np.quantile(values, level)
        actual_statistics = {name: value[index].item() for name, value in actual.items()}
        assert actual_statistics == pytest.approx(expected, abs=2e-3)


def test_segments_ignore_nan():
    values = torch.tensor([1, torch.nan, 7, 2, torch.nan, 5, 6])
    segments = Segments(torch.tensor([0, 0, 0, 0, 1, 2, 2]), 3)
    np.testing.assert_allclose(segments.mean(values), [10 / 3, np.nan, 5.5], rtol=1e-6)
    np.testing.assert_allclose(segments.compute_quantiles(values, (0.5,))[0], [2, np.nan, 5.5])
