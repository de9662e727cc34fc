"""The feed-forward block of an encoder layer, in float32 and in int8."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from anger.features.whisper.linear import Float32Linear, Int8Linear
from anger.torch_private import FixedBufferDtypeModule

_MIN_RELATIVE_GAIN = 0.3
_MERGED_UNIT_COUNT = 16


class FeedForward(nn.Module):
    """Two linear layers with GELU units between them."""

    def __init__(self, up_projection: Float32Linear, down_projection: Float32Linear) -> None:
        super().__init__()
        self.up_projection, self.down_projection = up_projection, down_projection

    def forward(self, inputs: Tensor, units_only: bool) -> tuple[Tensor | None, Tensor]:
        """Return the output (batch, frames, width), or None if `units_only`, and the units."""
        units = functional.gelu(self.up_projection(inputs))
        return None if units_only else self.down_projection(units), units


class Int8FeedForward(FixedBufferDtypeModule):
    """An approximation of a `FeedForward` in int8, with its low-gain units merged.

    A unit's gain is the product of the norms of its input and output weights. In whisper-small,
    up to 40% of a layer's units have decayed to nearly identical small weights. Each is too small
    for 8 bits, but their sum is not negligible, so they are merged into 16 float32 units.

    Args:
        source: The block to approximate.
        norm_weight: (width,), the scale of the layer norm that precedes the block.
        typical_input: (width,). Units with a similar response to it are merged.
        returns_units: Whether `forward` must return all units; otherwise it omits the merged ones.
    """

    kept_indices: Tensor | None  # the inputs of `down_projection`; None means all units
    merged_up_weight: Tensor  # (width, merged_units)
    merged_up_bias: Tensor  # (merged_units,)
    merged_down_weight: Tensor  # (merged_units, width)

    def __init__(
        self, source: FeedForward, norm_weight: Tensor, typical_input: Tensor, returns_units: bool
    ) -> None:
        super().__init__()
        up, down = source.up_projection, source.down_projection
        gains = (up.weight.square() @ norm_weight.square() * down.weight.square().sum(0)).sqrt()
        low_gain_count = int((gains < _MIN_RELATIVE_GAIN * gains.quantile(0.9)).sum())
        group_size = low_gain_count // _MERGED_UNIT_COUNT
        merged, kept = gains.argsort(stable=True).tensor_split([group_size * _MERGED_UNIT_COUNT])
        responses = torch.addmv(up.bias, up.weight, typical_input)[merged]
        groups = merged[responses.argsort(stable=True)].view(_MERGED_UNIT_COUNT, group_size)
        self.register_constant("merged_up_weight", up.weight[groups].sum(1).T / max(1, group_size))
        self.register_constant("merged_up_bias", up.bias[groups].sum(1) / max(1, group_size))
        self.register_constant(
            "merged_down_weight",
            down.weight.index_select(1, groups.flatten()).unflatten(1, groups.shape).sum(2).T,
        )

        kept = kept.sort().values
        computed = slice(None) if returns_units else kept
        self.up_projection = Int8Linear(up.weight[computed], up.bias[computed])
        self.down_projection = Int8Linear(
            down.weight.index_select(1, kept), down.bias, follows_gelu=True
        )
        self.register_buffer("kept_indices", kept if returns_units else None, persistent=False)

    def forward(self, inputs: Tensor, units_only: bool) -> tuple[Tensor | None, Tensor]:
        """See `FeedForward.forward`."""
        kept_units = units = torch.ops.aten.gelu_(self.up_projection(inputs))
        if units_only:
            return None, units
        if self.kept_indices is not None:
            kept_units = units.gather(2, self.kept_indices.expand(*units.shape[:2], -1))
        merged_units = functional.gelu(inputs @ self.merged_up_weight + self.merged_up_bias)
        output = self.down_projection(kept_units).flatten(0, 1)
        output.addmm_(merged_units.flatten(0, 1), self.merged_down_weight)
        return output.view_as(inputs), units
