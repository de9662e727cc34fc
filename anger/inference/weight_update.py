"""A penalised update of a detector's linear back ends from a few labelled utterances."""

from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import cho_factor, cho_solve
from scipy.special import softmax

from anger.models.backends.pooled import PooledBackEnd
from anger.models.detector import Detector

# Prior variances, relative to the noise variance of a label. They apply to standardised inputs.
_WEIGHT_VARIANCES = (0.1, 0.3, 1, 3, 10)  # summed over dimensions
_GROUP_VARIANCES = (0, 0.3, 1, 3)
_BIAS_VARIANCE, _SLOPE_VARIANCE = 10, 0.04
_SLOPE_MEAN = 0.3
_DEVIATION_FLOOR = 0.03  # relative to the median over dimensions


class WeightUpdate(NamedTuple):
    """The new score `slope * score + vector @ weights + bias`; `weights` is (dimensions,)."""

    slope: float
    weights: np.ndarray
    bias: float

    def compute_scores(self, vectors: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return the new scores (batch,) of `vectors` (batch, dimensions) and their `scores`."""
        return self.slope * scores + vectors @ self.weights + self.bias


def list_adaptable_backends(model: Detector) -> list[PooledBackEnd]:
    """Return the linear back ends that contribute to the score of `model`."""
    return [
        branch.backend
        for branch, weight in zip(model.branches, model.weights[0], strict=True)
        if weight and isinstance(branch.backend, PooledBackEnd)
    ]


def fit_update(
    vectors: np.ndarray, scores: np.ndarray, labels: np.ndarray, groups: np.ndarray
) -> WeightUpdate:
    """Fit a Bayesian linear regression of the labels whose prior mean is the current score.

    The regression has an offset per group, which is then discarded, so that the weights do not
    learn to recognise the angry callers. The posterior mean is averaged over the prior variances
    in proportion to their marginal likelihood: noisy labels give a small update.

    Args:
        vectors: Shape (utterances, dimensions).
        scores: The current scores (utterances,).
        labels: Booleans (utterances,).
        groups: Speaker or call ids (utterances,).
    """
    mean, deviation = vectors.mean(0), vectors.std(0)
    deviation = (deviation + _DEVIATION_FLOOR * np.median(deviation)).clip(min=1e-5)
    scale = 1 / (deviation * len(deviation) ** 0.5)
    inputs, score_deviation = (vectors - mean) * scale, max(scores.std(), 1e-6)
    standard_scores = (scores - scores.mean()) / score_deviation
    residuals = labels - _SLOPE_MEAN * standard_scores

    # The dual form: there are far fewer utterances than dimensions.
    gram, is_same_group = (inputs @ inputs.T).astype(float), groups[:, None] == groups
    base = _SLOPE_VARIANCE * np.outer(standard_scores, standard_scores) + _BIAS_VARIANCE
    base += np.eye(len(labels))
    variances, duals, log_likelihoods = (
        np.array([*product(_WEIGHT_VARIANCES, _GROUP_VARIANCES)]),
        [],
        [],
    )
    for weight_variance, group_variance in variances:
        factor = cho_factor(base + weight_variance * gram + group_variance * is_same_group)
        duals.append(cho_solve(factor, residuals))
        # The noise variance is integrated out.
        fit = -len(labels) / 2 * np.log(residuals @ duals[-1])
        log_likelihoods.append(fit - np.log(factor[0].diagonal()).sum())
    posterior = softmax(log_likelihoods)
    dual, weight_dual = posterior @ duals, (posterior * variances[:, 0]) @ duals

    weights = (weight_dual.astype(inputs.dtype) @ inputs * scale).astype(float)
    slope = (_SLOPE_MEAN + _SLOPE_VARIANCE * standard_scores @ dual) / score_deviation
    bias = _BIAS_VARIANCE * dual.sum() - slope * scores.mean() - mean @ weights
    return WeightUpdate(float(slope), weights, float(bias))


@torch.no_grad()
def apply_update(model: Detector, update: WeightUpdate) -> None:
    """Change `model` in place so that it gives the scores of `update`."""
    backends, offset = list_adaptable_backends(model), 0
    model.weights[0] *= update.slope
    for index, branch in enumerate(model.branches):
        if isinstance(backend := branch.backend, PooledBackEnd) and backend in backends:
            change = backend.weights.new_tensor(update.weights[offset:][: backend.dimensions])
            backend.weights.add_(change / model.weights[0, index])
            offset += backend.dimensions
    model.biases[0] = update.slope * model.biases[0] + update.bias
