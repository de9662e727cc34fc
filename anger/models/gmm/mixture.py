"""The parameters of diagonal Gaussian mixtures, and the functions that update them.

Every function accepts leading batch axes. Off the CPU, none branches on a tensor's values, so
none synchronises with the host.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

MIN_WEIGHT = 1e-30
# A component with a smaller sum of responsibilities counts as empty. It is below 1 so that
# rounding does not decide the case of a component with exactly one frame.
_MIN_FRAME_COUNT = 0.999
# The mean of a half-normal distribution, in standard deviations.
_SPLIT_OFFSET = math.sqrt(2 / math.pi)
_MIN_VARIANCE = 1e-10


class Mixture(NamedTuple):
    """The parameters of one GMM or of a batch of GMMs.

    Attributes:
        weights: (..., components).
        means: (..., components, features).
        variances: (..., components, features).
    """

    weights: Tensor
    means: Tensor
    variances: Tensor

    def compute_centre(self) -> Tensor:
        """Return the mixture's mean, (..., features), without a gradient."""
        return (self.weights[..., None] * self.means).sum(-2).detach()

    def compute_projection(self, centre: Tensor) -> Tensor:
        """Return the linear map from [z, z², 1] to each component's `log2(weight * density)`.

        Args:
            centre: (..., features); `z = frame - centre`. Without centring, the z² terms cancel
                in float32.

        Returns:
            (..., components, 2 * features + 1).
        """
        means = self.means - centre[..., None, :]
        slopes = means / self.variances
        offsets = (means * slopes + (2 * math.pi * self.variances).log()).sum(-1, keepdim=True)
        offsets = self.weights.clamp(min=MIN_WEIGHT).log()[..., None] - 0.5 * offsets
        return torch.cat([slopes, -0.5 / self.variances, offsets], dim=-1) / math.log(2)


def run_m_step(moments: Tensor, centre: Tensor, variance_floor: Tensor) -> Mixture:
    """Compute the maximum-likelihood parameters, and reinitialise empty components.

    Args:
        moments: (..., components, 2 * features + 1), the sums of responsibility * [z, z², 1].
        centre: (..., features), the origin of z.
        variance_floor: (..., 1, 1), the minimum variance as a fraction of the data's.

    Returns:
        The parameters, in the dtype of `centre`.
    """
    centre = centre[..., None, :]
    counts = moments[..., -1:]
    total = moments.sum(-2, keepdim=True)
    frame_count = total[..., -1:]
    means, squares = (moments[..., :-1] / counts.clamp(min=1e-20)).chunk(2, dim=-1)
    data_mean, data_square = (total[..., :-1] / frame_count).chunk(2, dim=-1)
    # A constant feature's standard deviation stays above the rounding error of its mean.
    resolution = torch.finfo(centre.dtype).eps * (centre + data_mean)
    floor = variance_floor * (data_square - data_mean.square()).clamp(min=0)
    floor = floor + resolution.square() + _MIN_VARIANCE
    variances = torch.maximum(squares - means.square(), floor)
    mixture = Mixture((counts / frame_count)[..., 0], means + centre, variances)
    mixture = reinitialise_empty_components(mixture, frame_count[..., 0], floor)
    return Mixture(*(tensor.to(centre.dtype) for tensor in mixture))


def reinitialise_empty_components(
    mixture: Mixture, frame_count: Tensor, floor: Tensor | float = 0.0
) -> Mixture:
    """Replace each empty component by splitting a high-weight one along its widest feature.

    The component with the i-th lowest weight is paired with the one with the i-th highest.

    Args:
        mixture: The parameters.
        frame_count: (..., 1), the number of frames that the weights were estimated from.
        floor: (..., 1, features), the minimum variance.
    """
    weights, means, variances = mixture
    min_weight = _MIN_FRAME_COUNT / frame_count
    if weights.is_cpu and (weights >= min_weight).all():
        return mixture
    order = weights.argsort(dim=-1, descending=True, stable=True)
    partners = torch.empty_like(order).scatter_(-1, order, order.flip(-1))
    partner_weights = weights.gather(-1, partners)
    is_target = (weights < min_weight) & (partner_weights >= 4 * min_weight)
    is_source = is_target.gather(-1, partners)

    rows = partners[..., None].expand_as(means)
    means = means.gather(-2, rows).where(is_target[..., None], means)
    variances = variances.gather(-2, rows).where(is_target[..., None], variances)
    widest = variances.argmax(-1, keepdim=True)
    signs = is_source.to(means.dtype) - is_target.to(means.dtype)
    steps = torch.zeros_like(means).scatter_(-1, widest, _SPLIT_OFFSET * signs[..., None])
    steps = steps * variances.sqrt()
    weights = ((weights + partner_weights) / 2).where(is_source | is_target, weights)
    return Mixture(weights, means + steps, (variances - steps.square()).clamp(min=floor))


def split_components(mixture: Mixture, component_count: int, frame_count: Tensor) -> Mixture:
    """Split the highest-weight components to reach `component_count`, at most twice as many."""
    weights, means, variances = mixture
    added = component_count - weights.shape[-1]
    padded = Mixture(
        torch.cat([weights, torch.zeros_like(weights[..., :added])], dim=-1),
        torch.cat([means, means[..., :added, :]], dim=-2),
        torch.cat([variances, variances[..., :added, :]], dim=-2),
    )
    return reinitialise_empty_components(padded, frame_count)
