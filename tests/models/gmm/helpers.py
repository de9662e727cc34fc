"""Synthetic frames and a float64 reference for the E-step."""

import math

import pytest
import torch

from anger.models.gmm.mixture import Mixture

GPU_MARKS = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


def make_clusters(seed, frame_count=6000, features=7, cluster_count=4, spread=3.0):
    """Return frames from unit-variance clusters, and the clusters' centres."""
    generator = torch.Generator().manual_seed(seed)
    centres = spread * torch.randn(cluster_count, features, generator=generator)
    noise = torch.randn(frame_count, features, generator=generator)
    return centres[torch.arange(frame_count) % cluster_count] + noise, centres


def compute_logits(mixture, frames):
    """Return log(weight * density), (frames, components), of one GMM, in float64."""
    weights, means, variances = (tensor.double() for tensor in mixture)
    origin = means.mean(0)
    frames, means = frames.double() - origin, means - origin
    distances = frames.square() @ (1 / variances).T - 2 * frames @ (means / variances).T
    constants = (means.square() / variances + (math.tau * variances).log()).sum(1)
    return weights.log() - 0.5 * (distances + constants)


def compute_reference_statistics(mixture, frame_sets):
    """Return a batch's statistics in float64, and the sums of their terms' absolute values."""
    statistics, magnitudes = [], []
    for frames, centre, *parameters in zip(
        frame_sets, mixture.compute_centre(), *mixture, strict=True
    ):
        logits = compute_logits(Mixture(*parameters), frames)
        centred = frames.double() - centre
        expanded = torch.cat([centred, centred.square(), torch.ones_like(centred[:, :1])], dim=1)
        responsibilities, densities = logits.softmax(1).T, logits.logsumexp(1)
        for results, function in (statistics, torch.clone), (magnitudes, torch.abs):
            moments = responsibilities @ function(expanded)
            results.append(torch.cat([moments.flatten(), function(densities).sum()[None]]))
    return torch.stack(statistics), torch.stack(magnitudes)
