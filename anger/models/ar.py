"""Modulation filtering: each feature is replaced by its autoregressive prediction."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from anger.errors import AngerError, check_integer
from anger.models.backends.base import MAX_FEATURES


class ARFilter(nn.Module):
    """Autoregressive filter along time, as a depthwise 1-D convolution.

    `y[t, j] = bias[j] + sum(taps[j, k - 1] * x[t - s * k, j] for k in 1..r)`. The first frame
    is repeated before the start of an utterance, so an utterance of any length has a prediction.

    Args:
        features: Number of features per frame.
        r: Filter order. With 0, the output equals the input.
        s: Distance between taps, in frames.
        learnable: Whether `taps` and `bias` require gradients.
    """

    least_squares_taps: Tensor  # (features, r): the taps before gradient training, if learnable

    def __init__(self, features: int, r: int = 8, s: int = 4, learnable: bool = False) -> None:
        super().__init__()
        check_integer("ar.r", r, 0, 128)
        check_integer("ar.s", s, 1, 64)
        if r:
            check_integer("the number of features of an AR filter", features, 1, MAX_FEATURES)
        if not isinstance(learnable, bool) or (learnable and not r):
            raise AngerError("ar.learnable must be true or false, and true requires ar.r > 0")
        self.features, self.r, self.s, self.learnable = features, r, s, learnable
        moving_average = torch.ones(features, r, dtype=torch.float32) / max(r, 1)
        self.taps = nn.Parameter(moving_average, requires_grad=learnable)
        self.bias = nn.Parameter(moving_average.new_zeros(features), requires_grad=learnable)
        if learnable:
            self.register_buffer("least_squares_taps", moving_average.clone())
        self.register_load_state_dict_pre_hook(_match_least_squares_taps)

    def extra_repr(self) -> str:
        return f"features={self.features}, r={self.r}, s={self.s}, learnable={self.learnable}"

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Filter a padded batch.

        Args:
            x: `(batch, frames, features)`.
            lengths: `(batch,)` valid frames per utterance. Later frames become zero.

        Returns:
            `(batch, frames, features)`.
        """
        x = torch.as_tensor(x, device=self.taps.device)
        if x.ndim != 3 or x.shape[2] != self.features or not x.is_floating_point():
            raise AngerError(
                f"x must be floats of shape (batch, frames, {self.features}), "
                f"not {x.dtype} of shape {tuple(x.shape)}"
            )
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        if self.r and x.numel():
            x = self._predict_frames(torch.cat([self._create_history(x), x], dim=1))
        if lengths is None:
            return x
        lengths = torch.as_tensor(lengths, device=x.device)
        is_valid = torch.arange(x.shape[1], device=x.device) < lengths[:, None]
        return x.where(is_valid[..., None], 0)

    def filter_packed(self, utterances: Sequence[Tensor]) -> Tensor:
        """Filter `(frames, features)` utterances and concatenate them on the filter's device."""
        utterances = [x for x in utterances if len(x)] or utterances[:1]
        if not self.r or not len(utterances[0]):
            return torch.cat(list(utterances)).to(self.taps.device)
        packed = torch.cat([part for x in utterances for part in (self._create_history(x), x)])
        predicted = self._predict_frames(packed.to(self.taps.device)[None])[0]
        sizes = [size for x in utterances for size in (len(x), self.r * self.s)]
        return torch.cat(predicted.split(sizes[:-1])[::2])

    def fit(self, utterances: Sequence[Tensor] | Tensor) -> Self:
        """Fit `taps` and `bias` by least squares to `(frames, features)` utterances."""
        self.solve_taps(torch.stack([self.compute_statistics(x) for x in utterances]).sum(0))
        return self

    @torch.no_grad()
    def compute_statistics(self, x: Tensor) -> Tensor:
        """Return the Gram matrices of `[x[t - s * r], ..., x[t - s], x[t], 1]`.

        Args:
            x: One utterance, `(frames, features)`.

        Returns:
            `(features, r + 2, r + 2)` in float64. They add up over utterances.
        """
        x = torch.as_tensor(x, device=self.taps.device)
        series = torch.cat([self._create_history(x), x]).T.double().contiguous()
        lagged = series.unfold(1, len(x), self.s)  # (features, r + 1, frames)
        design = torch.cat([lagged, torch.ones_like(lagged[:, :1])], dim=1)
        return design @ design.mT

    @torch.no_grad()
    def solve_taps(self, gram: Tensor) -> None:
        """Set `taps` and `bias` from the sum of the results of `compute_statistics`."""
        r = self.r
        means = gram[:, -1, :-1] / gram[:, -1, -1:]
        covariance = gram[:, :-1, :-1] / gram[:, -1:, -1:] - means[:, :, None] * means[:, None]
        # The ridge keeps the system of a constant feature non-singular.
        ridge = 1e-10 * (covariance[:, r, r] + means[:, r].square()) + 1e-20
        regularised = covariance[:, :r, :r] + torch.diag_embed(ridge[:, None].expand(-1, r))
        taps = torch.linalg.solve(regularised, covariance[:, :r, r:])[..., 0]
        self.bias.copy_(means[:, r] - (taps * means[:, :r]).sum(1))
        self.taps.copy_(taps.flip(1))
        if self.learnable:
            self.least_squares_taps.copy_(self.taps)

    def compute_gain(self, cycles_per_frame: Tensor, taps: Tensor | None = None) -> Tensor:
        """Return the magnitude response `(features, frequencies)` of `taps`, by default its own."""
        taps = self.taps.detach() if taps is None else taps
        lags = self.s * torch.arange(1, self.r + 1, device=self.taps.device)
        phases = torch.exp(-2j * torch.pi * lags[:, None] * cycles_per_frame)
        return (taps.to(phases.dtype) @ phases).abs()

    def _create_history(self, x: Tensor) -> Tensor:
        return x[..., :1, :].expand(*x.shape[:-2], self.r * self.s, -1)

    def _predict_frames(self, x: Tensor) -> Tensor:
        """Map `(batch, r * s + frames, features)` to `(batch, frames, features)`."""
        dtype = torch.promote_types(x.dtype, torch.float32)
        past, taps, bias = x[:, : -self.s].to(dtype), self.taps.flip(1), self.bias.to(dtype)
        if not x.is_cpu:  # cuDNN would round to TF32 and may choose a non-deterministic algorithm
            frame_count, predicted = x.shape[1] - self.r * self.s, bias
            for index, tap in enumerate(taps.to(dtype).T):
                predicted = predicted.addcmul(past.narrow(1, index * self.s, frame_count), tap)
            return predicted
        # conv2d with height 1 keeps features innermost: three times as fast as conv1d.
        with torch.autocast("cpu", enabled=False):
            predicted = functional.conv2d(
                past[:, None].permute(0, 3, 1, 2),
                taps[:, None, None].to(dtype),
                bias,
                dilation=(1, self.s),
                groups=self.features,
            )
        return predicted[:, :, 0].mT


def _match_least_squares_taps(
    module: ARFilter, state: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    """Make the states of fixed and learnable filters interchangeable."""
    if not module.learnable:
        state.pop(f"{prefix}least_squares_taps", None)
    elif f"{prefix}taps" in state:
        state.setdefault(f"{prefix}least_squares_taps", state[f"{prefix}taps"])
