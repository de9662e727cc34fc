"""Frozen linear layers that compute in float32 or in int8. Inputs and outputs are float32."""

import torch
from torch import Tensor

from anger.torch_private import (
    FixedBufferDtypeModule,
    linear,
    multiply_int8,
    pack_int8_weight,
)

_GELU_MINIMUM = -0.17
_MIN_SCALE = 1e-20


class Float32Linear(FixedBufferDtypeModule):
    """Maps (batch, frames, inputs) to (batch, frames, outputs).

    Args:
        weight: (outputs, inputs).
        bias: (outputs,).
    """

    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.register_constant("weight", weight)
        self.register_constant("bias", bias)

    def forward(self, rows: Tensor) -> Tensor:
        return linear(rows, self.weight).add_(self.bias)

    def convert_to_int8(self, follows_gelu: bool = False) -> "Int8Linear":
        """Return this layer in int8."""
        return Int8Linear(self.weight, self.bias, follows_gelu)


class Int8Linear(FixedBufferDtypeModule):
    """`Float32Linear` with 8-bit operands: one scale per output and one per frame.

    Args:
        weight: (outputs, inputs), with an even number of inputs.
        bias: (outputs,).
        follows_gelu: Whether the inputs are GELU outputs. They are at least -0.17, so most of the
            256 levels can represent positive values.
    """

    weight: Tensor  # (outputs, inputs), int8
    output_scales: Tensor  # (outputs,)
    offset_correction: Tensor  # (outputs,)
    input_offsets: Tensor  # (inputs,): added before truncation to uint8
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, follows_gelu: bool = False) -> None:
        super().__init__()
        zero_point = 16 if follows_gelu else 128
        self.follows_gelu, self.peak_level = follows_gelu, 255 - zero_point
        self.min_peak = (
            -_GELU_MINIMUM / zero_point * self.peak_level if follows_gelu else _MIN_SCALE
        )
        # Bounding the sums of adjacent weights too is what `multiply_int8` requires.
        pair_sums = weight[:, 0::2] + weight[:, 1::2]
        bounds = _compute_max_magnitude(weight).maximum(_compute_max_magnitude(pair_sums))
        scales = (bounds / 127).clamp_(min=_MIN_SCALE)
        levels = (weight * scales.reciprocal()).round_()
        self.register_constant("weight", levels.to(torch.int8))
        self.register_constant("output_scales", scales[:, 0] / self.peak_level)
        # Subtractive dither: most GELU outputs are slightly negative and would all round to 0.
        dither = (torch.arange(weight.shape[1]).float() * 7 % 16 + 0.5) / 16
        self.register_constant("input_offsets", zero_point + dither)
        correction = levels @ (0.5 - self.input_offsets) * self.output_scales
        self.register_constant("offset_correction", correction)
        self.register_constant("bias", bias)
        self.packed_weight = pack_int8_weight(self.weight, self.output_scales)

    def forward(self, rows: Tensor) -> Tensor:
        peaks = rows.amax(-1, keepdim=True) if self.follows_gelu else _compute_max_magnitude(rows)
        peaks.clamp_(min=self.min_peak)
        levels = torch.addcmul(self.input_offsets, rows, peaks.reciprocal(), value=self.peak_level)
        levels = levels.short().byte()  # twice as fast as the direct conversion
        products = multiply_int8(
            levels, self.weight, self.packed_weight, self.output_scales, self.offset_correction
        )
        return torch.addcmul(self.bias, products, peaks, out=products)


def _compute_max_magnitude(rows: Tensor) -> Tensor:
    """Return `rows.abs().amax(-1, keepdim=True)` without a temporary of the same size."""
    return rows.amax(-1, keepdim=True).maximum(-rows.amin(-1, keepdim=True))
