"""A reference implementation of `experiment=pohjalainen2013` with librosa and scikit-learn.

It runs the stages and iterations of `gmm.schedule=plain` on EmoDB, in float32. Options with
several values are swept, and features are extracted once. It prints one JSON line per job.
"""

import argparse
import itertools
import json
import time
import warnings
from pathlib import Path

import librosa
import numpy as np
import scipy.fft
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_curve
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import LeaveOneGroupOut, StratifiedGroupKFold

ITERATIONS = 20
CALIBRATION_FOLDS = 2


def append_deltas(static: np.ndarray) -> np.ndarray:
    """Append deltas and delta-deltas to `static` (..., features, frames)."""
    deltas = librosa.feature.delta(static, width=5, mode="nearest")
    return np.concatenate(
        [static, deltas, librosa.feature.delta(deltas, width=5, mode="nearest")], -2
    )


def compute_lp_mfcc(samples: np.ndarray, rate: int) -> np.ndarray:
    """Return the LP-MFCCs (..., frames, 39) of `samples` (..., samples) at `rate` Hz."""
    length, fft_size = rate // 40, rate * 32 // 1000
    samples = librosa.effects.preemphasis(samples, zi=np.zeros((*samples.shape[:-1], 1), "f"))
    frames = librosa.util.frame(samples, frame_length=length, hop_length=rate // 100).swapaxes(
        -1, -2
    )
    frames = frames * np.hamming(length).astype(np.float32)
    coefficients = librosa.lpc(frames, order=4 + rate // 1000)
    spectrum = 1 / (np.abs(scipy.fft.rfft(coefficients, fft_size)) ** 2 + 1e-10)
    bank = librosa.filters.mel(sr=rate, n_fft=fft_size, n_mels=8 + rate // 500, htk=True, norm=None)
    static = librosa.feature.mfcc(S=np.log(bank @ spectrum.swapaxes(-1, -2)), n_mfcc=13)
    energy = np.log(np.square(frames).sum(-1) + 1e-10)[..., None, :]
    static = np.concatenate([static[..., 1:, :], energy - energy.mean(-1, keepdims=True)], -2)
    return append_deltas(static).swapaxes(-1, -2)


def stack_lags(x: np.ndarray, r: int, s: int) -> np.ndarray:
    """Return `x` (frames, features) delayed by s, 2s, ..., rs frames: (r, frames, features)."""
    return x[np.maximum(np.arange(len(x)) - s * np.arange(1, r + 1)[:, None], 0)]


def fit_gmm(frames: np.ndarray, components: int) -> GaussianMixture:
    """Initialise on a subsample of `frames` (frames, features), then run EM on all of them."""
    gmm = GaussianMixture(
        components, covariance_type="diag", tol=0, max_iter=1, warm_start=True, random_state=0
    )
    gmm.fit(frames[:: max(1, len(frames) // 4096)])
    return gmm.set_params(max_iter=ITERATIONS).fit(frames)


def train_and_score(
    features: list[np.ndarray],
    angry: np.ndarray,
    train: np.ndarray,
    test: np.ndarray,
    settings: tuple[int, int, int],
) -> np.ndarray:
    """Train on the indices `train` with `settings` (r, s, components), and score `test`."""
    r, s, components = settings
    anger = [features[i] for i in train if angry[i]]
    lagged, target = (
        np.concatenate([stack_lags(x, r, s) for x in anger], axis=1),
        np.concatenate(anger),
    )
    designs = (np.c_[lagged[..., j].T, np.ones_like(target[:, j])] for j in range(39))
    taps = np.stack([np.linalg.lstsq(d, y)[0] for d, y in zip(designs, target.T, strict=True)], 1)

    def apply_filter(index: int) -> np.ndarray:
        return np.einsum("ktj,kj->tj", stack_lags(features[index], r, s), taps[:-1]) + taps[-1]

    anger_gmm, other_gmm = (
        fit_gmm(np.concatenate([apply_filter(i) for i in train if angry[i] == label]), components)
        for label in (True, False)
    )
    return np.array([anger_gmm.score(x) - other_gmm.score(x) for x in map(apply_filter, test)])


def cross_validate(
    features: list[np.ndarray],
    angry: np.ndarray,
    speakers: np.ndarray,
    settings: tuple[int, int, int],
) -> float:
    """Return the leave-one-speaker-out EER of calibrated scores."""
    scores = np.zeros(len(angry))
    for train, test in LeaveOneGroupOut().split(angry, groups=speakers):
        held_out = np.zeros(len(train))
        splitter = StratifiedGroupKFold(CALIBRATION_FOLDS, shuffle=True, random_state=0)
        for inner, outer in splitter.split(train, angry[train], speakers[train]):
            held_out[outer] = train_and_score(features, angry, train[inner], train[outer], settings)
        calibration = LogisticRegression(alpha=0.1, class_weight="balanced")
        calibration.fit(held_out[:, None], angry[train])
        raw = train_and_score(features, angry, train, test, settings)
        scores[test] = calibration.decision_function(raw[:, None])
    false_alarms, recalls, _ = roc_curve(angry, scores)
    return float(np.maximum(false_alarms, 1 - recalls).min())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("emodb", type=Path)
    parser.add_argument("--r", type=int, nargs="+", default=[8])
    parser.add_argument("--s", type=int, nargs="+", default=[4])
    parser.add_argument("--components", type=int, nargs="+", default=[64])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    paths = sorted(arguments.emodb.rglob("*.wav"))
    features = [compute_lp_mfcc(*librosa.load(path, sr=16000)) for path in paths]  # type: ignore[arg-type]
    angry = np.array([path.name[5] == "W" for path in paths])
    speakers = np.array([path.name[:2] for path in paths])
    for settings in itertools.product(arguments.r, arguments.s, arguments.components):
        start = time.perf_counter()
        eer = cross_validate(features, angry, speakers, settings)
        seconds = time.perf_counter() - start
        print(json.dumps({"settings": settings, "seconds": seconds, "eer": eer}), flush=True)


if __name__ == "__main__":
    main()
