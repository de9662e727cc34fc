"""The E-step of diagonal GMMs in torch, as two matrix products per chunk of frames.

With z = frame - centre, the logits (log2 of each component's weighted density) are linear in
[z, z², 1]. The responsibilities times the same expansion are the moments that the M-step needs.
Logits are in base 2 because torch's exp2 is four times as fast as its exp.

A GMM's *statistics* are its flattened (components, 2 * features + 1) moments followed by the sum of
its frames' log densities, in float64. They add up over frames.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch.nn import functional

from anger.models.gmm.frames import FrameBatch, FrameSelection, get_padded_width
from anger.models.gmm.mixture import Mixture
from anger.parallel import parallel_map, run_single_threaded
from anger.torch_private import linear

# Responsibilities below 2**-60 have no effect, and denormal ones slow a CPU badly.
_MIN_LOGIT = -60.0
_GPU_CHUNK_ELEMENTS = 2**28
_GPU_TILE_SIZE = 1024


def compute_log_density(mixture: Mixture, frames: Tensor) -> Tensor:
    """Return one GMM's log density, (frames,), of `frames`, (frames, features). Differentiable."""

    def sum_components(logits: Tensor) -> Tensor:
        densities, peak = compute_relative_densities(logits)
        return (densities.sum(0).log2() + peak) * math.log(2)

    return _map_logits(sum_components, mixture, frames)


def compute_responsibilities(mixture: Mixture, frames: Tensor) -> Tensor:
    """Return one GMM's posteriors, (frames, components), of `frames`. Differentiable."""
    return _map_logits(lambda logits: (math.log(2) * logits).softmax(0).T, mixture, frames)


def find_components(mixture: Mixture, frames: Tensor) -> Tensor:
    """Return the index, (frames,), of the most probable component of each of `frames`."""
    return _map_logits(lambda logits: logits.argmax(0), mixture, frames)


def _map_logits(function: Callable[[Tensor], Tensor], mixture: Mixture, frames: Tensor) -> Tensor:
    """Apply `function` to the logits, (components, frames), of each chunk, and concatenate."""

    def process_chunk(chunk: Tensor, centre: Tensor, projection: Tensor) -> Tensor:
        return function(linear(projection, expand_frames(chunk, centre)))

    is_compiling = torch.compiler.is_compiling()
    chunks = (frames,) if is_compiling else _split_chunks(frames, len(mixture.weights))
    device = frames.device
    with use_full_precision(device):
        if len(chunks) == 1:
            return process_chunk(frames, *compute_padded_form(mixture))
        form = run_single_threaded(lambda: compute_padded_form(mixture), device)
        parts = parallel_map(lambda chunk: process_chunk(chunk, *form), chunks, device)
        return run_single_threaded(lambda: torch.cat(parts), device)


@torch.no_grad()
def compute_tiled_statistics(
    mixture: Mixture, frames: FrameBatch, selection: FrameSelection, converged: Tensor
) -> Tensor:
    """Run the E-step on an accelerator, as batched products over equal tiles of all GMMs.

    The number of operations depends on the total size of the logits, not on the number of GMMs.

    Args:
        mixture: The parameters, with a leading GMM axis.
        frames: At least one segment.
        selection: The frames to read.
        converged: (gmms,) booleans. The statistics of these GMMs are unspecified.

    Returns:
        The statistics, (gmms, components * (2 * features + 1) + 1).
    """
    gmm_count, component_count, feature_count = mixture.means.shape
    device = mixture.means.device
    centres, projections = compute_padded_form(mixture)
    moments = torch.zeros_like(projections, dtype=torch.float64)
    log2_densities = moments.new_zeros(gmm_count)
    tile_elements = _GPU_TILE_SIZE * (component_count + 2 * projections.shape[2])
    table = frames.build_tile_table(selection, _GPU_TILE_SIZE)
    with use_full_precision(device):
        for tiles in table.tiles.split(_GPU_CHUNK_ELEMENTS // tile_elements):
            indices = tiles[:, 0]
            rows, is_valid = table._replace(tiles=tiles).compute_rows(selection, _GPU_TILE_SIZE)
            expanded = expand_frames(frames.frames[rows], centres[indices][:, None])
            densities, peak = compute_relative_densities(projections[indices] @ expanded.mT)
            total = densities.sum(1)
            tile_moments = densities @ expanded.mul_((is_valid / total)[..., None])
            tile_densities = ((total.log2() + peak) * is_valid).sum(1, dtype=torch.float64)
            # A one-hot product adds in a fixed order, which index_add_ on CUDA does not.
            one_hot = (torch.arange(gmm_count, device=device)[:, None] == indices).double()
            moments.flatten(1).addmm_(one_hot, tile_moments.flatten(1).double())
            log2_densities.addmv_(one_hot, tile_densities)
    return join_statistics(moments, log2_densities, feature_count)


@contextmanager
def use_full_precision(device: torch.device) -> Iterator[None]:
    """Turn off autocast and TF32 for the matrix products on `device`."""
    with nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False):
        if device.type != "cuda" or torch.compiler.is_compiling():
            yield
            return
        matmul = torch.backends.cuda.matmul
        precision, matmul.fp32_precision = matmul.fp32_precision, "ieee"
        try:
            yield
        finally:
            matmul.fp32_precision = precision


def compute_padded_form(mixture: Mixture, centre: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the centre (by default the mixture's) and the projection, padded with zeros."""
    centre = mixture.compute_centre() if centre is None else centre
    projection = mixture.compute_projection(centre)
    padding = get_padded_width(centre.shape[-1]) - projection.shape[-1]
    return centre, functional.pad(projection, (0, padding))


def join_statistics(moments: Tensor, log2_densities: Tensor, feature_count: int) -> Tensor:
    """Return the statistics for `moments`, (gmms, components, padded width), and (gmms,) sums."""
    unpadded = moments[..., : 2 * feature_count + 1].flatten(1)
    return torch.cat([unpadded, math.log(2) * log2_densities[:, None]], dim=1)


def get_chunk_size(frame_count: int, feature_count: int, component_count: int) -> int:
    """Return the number of frames in each of nearly equal chunks that stay in a CPU's cache.

    The size ignores the thread count, so that results do too.
    """
    limit = 1024 * min(8, max(1, 2048 // (component_count + 2 * feature_count)))
    if frame_count <= limit:
        return limit
    return 64 * math.ceil(frame_count / (128 * math.ceil(frame_count / (2 * limit))))


def _split_chunks(frames: Tensor, component_count: int) -> tuple[Tensor, ...]:
    frame_count, feature_count = frames.shape
    if frames.is_cpu:
        return frames.split(get_chunk_size(frame_count, feature_count, component_count))
    return frames.split(_GPU_CHUNK_ELEMENTS // (component_count + 2 * feature_count))


def expand_frames(frames: Tensor, centre: Tensor, out: Tensor | None = None) -> Tensor:
    """Map (..., features) to [z, z², 1, 1, ...], (..., padded width), written to `out` if given."""
    feature_count = frames.shape[-1]
    width = get_padded_width(feature_count)
    if torch.compiler.is_compiling() or (torch.is_grad_enabled() and frames.requires_grad):
        centred = frames - centre
        powers = torch.cat([centred, centred.square()], dim=-1)
        return functional.pad(powers, (0, width - 2 * feature_count), value=1.0)
    expanded = frames.new_empty(*frames.shape[:-1], width) if out is None else out
    centred, squares, ones = expanded.tensor_split((feature_count, 2 * feature_count), dim=-1)
    torch.sub(frames, centre, out=centred)
    torch.mul(centred, centred, out=squares)
    ones.fill_(1)
    return expanded


def compute_relative_densities(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Overwrite `logits`, (..., components, frames), with the densities over each frame's largest.

    Returns:
        Those densities, and each frame's largest logit, (..., frames).
    """
    peak = logits.detach().amax(-2)
    return logits.sub_(peak.unsqueeze(-2)).clamp_(min=_MIN_LOGIT).exp2_(), peak
