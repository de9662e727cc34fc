"""Every use of a private torch API, each with a public fallback.

A private operator is used only after a trial call has given the right result in this process.
CPU flags are not sufficient: `ONEDNN_MAX_CPU_ISA` or another torch build can disable an operator.
"""

from collections.abc import Callable
from functools import cache
from typing import Self

import torch
from torch import Tensor, nn

# Below this many multiply-adds, oneDNN's set-up costs more than it saves.
_MIN_ONEDNN_MULTIPLY_ADDS = 2_000_000
_TYPICAL_ROW_COUNT = 128  # oneDNN chooses a weight layout for this many input rows
_POINTWISE_CONVOLUTION = ([1, 1], [0, 0], [1, 1], 1)  # stride, padding, dilation, groups


class FixedBufferDtypeModule(nn.Module):
    """A module whose buffers follow its device but are never cast to another dtype.

    `half()`, `double()` and `to(dtype)` only set `dtype`. They all call `_apply`, which is the
    only hook that also sees the casts of a parent module. Without it, torch casts the buffers.

    Attributes:
        dtype: The dtype that the module was last cast to; initially torch's default dtype.
    """

    def __init__(self) -> None:
        super().__init__()
        self.dtype = torch.get_default_dtype()

    def register_constant(self, name: str, values: Tensor) -> None:
        """Register a buffer that keeps its dtype and is not part of `state_dict`."""
        self.register_buffer(name, values.contiguous(), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        buffers = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, original in buffers.items():
            if (converted := self.get_buffer(name)).dtype != original.dtype:
                setattr(self, name, original.to(converted.device))
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device="cpu")).dtype
        return self


def linear(rows: Tensor, weight: Tensor) -> Tensor:
    """Return `rows @ weight.T`, (..., n), for `rows` (..., k) and `weight` (n, k).

    Large float32 products on a CPU use oneDNN: torch's default, MKL, runs at less than half of
    oneDNN's rate on AMD processors.
    """
    if (
        not torch.compiler.is_compiling()
        and rows.is_cpu
        and rows.dtype == weight.dtype == torch.float32
        and rows.numel() * len(weight) > _MIN_ONEDNN_MULTIPLY_ADDS
        and not (rows.requires_grad or weight.requires_grad)
        and _has_float32_kernel()
    ):
        return _multiply_float32_with_onednn(rows, weight)
    return rows @ weight.T


def pack_int8_weight(weight: Tensor, scales: Tensor) -> Tensor | None:
    """Reorder `weight` (n, k) for `multiply_int8`, or return None if oneDNN has no kernel."""
    return _pack_int8_for_onednn(weight, scales) if weight.is_cpu and has_int8_kernel() else None


def multiply_int8(
    rows: Tensor, weight: Tensor, packed_weight: Tensor | None, scales: Tensor, bias: Tensor
) -> Tensor:
    """Return `(rows @ weight.T) * scales + bias`, (..., n), in float32.

    Args:
        rows: (..., k), uint8.
        weight: (n, k), int8. `|weight[:, 2i] + weight[:, 2i + 1]|` must be at most 128, because a
            CPU without VNNI adds each two adjacent products in 16 bits, with saturation.
        packed_weight: The result of `pack_int8_weight`.
        scales: (n,), float32.
        bias: (n,), float32.
    """
    if torch.compiler.is_compiling() or packed_weight is None or not rows.is_cpu:
        return torch.addcmul(bias, linear(rows.float(), weight.float()), scales)
    return _multiply_int8_with_onednn(rows, packed_weight, scales, bias)


@cache
def has_int8_kernel() -> bool:
    """Return whether oneDNN computes `multiply_int8` on this CPU, without saturation."""
    rows = torch.full((8, 64), 255, dtype=torch.uint8, device="cpu")
    weight = torch.tensor([127, 1, 64, 64], dtype=torch.int8, device="cpu").repeat(64, 16)
    ones = torch.ones(64, dtype=torch.float32, device="cpu")
    return _try_kernel(
        lambda: _multiply_int8_with_onednn(rows, _pack_int8_for_onednn(weight, ones), ones, ones),
        expected=255 * 64 * 64 + 1,
    )


@cache
def _has_float32_kernel() -> bool:
    ones = torch.ones(64, 64, dtype=torch.float32, device="cpu")
    return _try_kernel(lambda: _multiply_float32_with_onednn(ones, ones), expected=64)


def _try_kernel(function: Callable[[], Tensor], expected: int) -> bool:
    # Without AVX2, oneDNN may fall back to slow reference kernels.
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    try:
        return bool((function() == expected).all())
    except (AttributeError, RuntimeError):
        return False


def _multiply_float32_with_onednn(rows: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")


def _pack_int8_for_onednn(weight: Tensor, scales: Tensor) -> Tensor:
    input_shape = [1, weight.shape[1], 1, _TYPICAL_ROW_COUNT]
    return torch.ops.onednn.qconv_prepack(
        weight[:, :, None, None], scales, 1.0, 0, *_POINTWISE_CONVOLUTION, input_shape
    )


def _multiply_int8_with_onednn(
    rows: Tensor, packed_weight: Tensor, scales: Tensor, bias: Tensor
) -> Tensor:
    """Use the 1 × 1 convolution of torch's compiler. On AVX2, `qlinear` repacks on every call."""
    image = rows.reshape(1, 1, -1, rows.shape[-1]).permute(0, 3, 1, 2)
    zero_points = torch.zeros_like(scales, dtype=torch.long)
    inputs = (image, 1.0, 0, packed_weight, scales, zero_points, bias)
    output_format: tuple[object, ...] = (1.0, 0, torch.float32, "none", [], "")
    output = torch.ops.onednn.qconv_pointwise(*inputs, *_POINTWISE_CONVOLUTION, *output_format)
    return output.permute(0, 2, 3, 1).reshape(*rows.shape[:-1], -1)
