"""Binary and multinomial logistic regression whose data stays on its device."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


def compute_cross_entropy(scores: Tensor, labels: Tensor) -> Tensor:
    """Return the loss `(samples,)` of log odds `(samples,)` or of logits `(samples, classes)`."""
    return functional.cross_entropy(_convert_to_logits(scores), labels.long(), reduction="none")


def fit_logistic_regression(
    vectors: Tensor,
    labels: Tensor,
    sample_weights: Tensor,
    penalty: float,
    tolerance: float,
    classes: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Minimise the weighted mean cross-entropy plus `penalty / 2 * |weights|²` with L-BFGS.

    Args:
        vectors: `(samples, dimensions)`, or `(samples, classes, dimensions)` for weights that all
            classes share.
        labels: `(samples,)` booleans, or class indices.
        sample_weights: `(samples,)`.
        penalty: L2 penalty. The bias is not penalised.
        tolerance: The largest gradient element at which the search stops.
        classes: The number of classes, or None for the log odds of a binary target.

    Returns:
        The weights and the bias in float64. `torch.inner(vectors, weights) + bias` are the scores.
    """
    from scipy.optimize import minimize

    bias_shape = (classes,) if classes else ()
    weight_shape = (*(bias_shape if vectors.ndim == 2 else ()), vectors.shape[-1])
    weight_count, sample_axes = math.prod(weight_shape), list(range(vectors.ndim - 1))
    fractions = sample_weights.double() / sample_weights.sum()
    targets = functional.one_hot(labels.long(), classes or 2)

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        weights, bias = np.split(parameters, [weight_count])
        products = torch.inner(vectors, vectors.new_tensor(weights).view(weight_shape))
        scores = products.double() + fractions.new_tensor(bias)
        residuals = fractions[:, None] * (_convert_to_logits(scores).softmax(1) - targets)
        residuals = residuals if classes else residuals[:, 1]
        gradient = torch.tensordot(residuals.to(vectors.dtype), vectors, [sample_axes] * 2)
        loss = float(fractions @ compute_cross_entropy(scores, labels))
        return loss + penalty / 2 * (weights**2).sum(), np.append(
            gradient.flatten().cpu().numpy() + penalty * weights, residuals.sum(0).cpu().numpy()
        )

    options = {"maxiter": 300, "maxls": 50, "gtol": tolerance, "ftol": 64 * np.finfo(float).eps}
    start = np.zeros(weight_count + (classes or 1))
    result = minimize(
        compute_loss_and_gradient, start, method="L-BFGS-B", jac=True, options=options
    )
    weights, bias = fractions.new_tensor(result.x).tensor_split([weight_count])
    return weights.view(weight_shape), bias.view(bias_shape)


def _convert_to_logits(scores: Tensor) -> Tensor:
    return scores if scores.ndim == 2 else functional.pad(scores[:, None], (1, 0))
