"""Triton kernels that compute the logits and sum the moments of each tile of frames.

Where one block holds all components, one kernel does both. Otherwise a first kernel computes each
frame's softmax normaliser, and the second one computes the logits again.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from anger.models.gmm.frames import FrameBatch, FrameSelection
from anger.models.gmm.fused.encoding import (
    LAUNCH_OPTIONS,
    UNIT,
    load_tile,
    pack_frames,
    pack_projections,
    sum_tiles,
)
from anger.models.gmm.mixture import Mixture

# Enough for several waves on a large GPU.
_PROGRAM_COUNT = 2048
# The upper limit bounds the rounding error of a tile's float32 sums.
_MIN_TILE_SIZE, _MAX_TILE_SIZE = 256, 16384
_MAX_SINGLE_PASS_COMPONENTS = _MAX_SINGLE_PASS_WIDTH = 128
_LOG2_UNIT = tl.constexpr(14.0)


class Blocks(NamedTuple):
    """The block sizes and launch options of a kernel."""

    FRAMES: int
    COMPONENTS: int
    num_warps: int
    num_stages: int


# In order of preference. The first that fits the device is used.
_SINGLE_PASS_BLOCKS = [Blocks(64, 64, 4, 2), Blocks(16, 64, 4, 1)]
_NORMALISER_BLOCKS = [Blocks(128, 64, 4, 3), Blocks(64, 32, 4, 2), Blocks(32, 16, 2, 1)]
_MOMENT_BLOCKS = [Blocks(64, 128, 8, 3), Blocks(32, 64, 4, 2), Blocks(16, 32, 2, 1)]


@torch.no_grad()
def compute_fused_statistics(
    mixture: Mixture,
    frames: FrameBatch,
    selection: FrameSelection,
    converged: Tensor,
    piece_count: int = 2,
) -> Tensor:
    """Run the E-step with a fixed number of launches and without atomic operations.

    Takes and returns what `anger.models.gmm.e_step.compute_tiled_statistics` does. `piece_count`
    is the number of float16 pieces in an operand, 1 or 2.
    """
    gmm_count, component_count, _ = mixture.means.shape
    with torch.cuda.device_of(mixture.means):
        key = gmm_count, piece_count
        if key not in frames.packed:
            frames.packed[key] = pack_frames(frames, *key)
        packed = frames.packed[key]
        width = packed.pieces.shape[2]
        _, counts = frames.find_intervals(selection)
        tile_size = _select_tile_size(int(counts.sum()), component_count)
        table = frames.build_tile_table(selection, tile_size)
        tile_count = len(table.tiles)
        pieces = packed.pieces
        if selection.strides.max() > 1:  # the kernels read consecutive rows
            pieces = pieces.index_select(0, table.compute_rows(selection, tile_size)[0].flatten())
            table.tiles[:, 1].zero_()
            table.tiles[:, 2] = tile_size * torch.arange(tile_count, device=pieces.device)
        projections, scales = pack_projections(mixture, packed)
        moments = scales.new_empty(tile_count, component_count, width)
        inputs = pieces, table.tiles, projections, scales, converged, component_count
        launch = partial(_launch_first_fitting, component_count, WIDTH=width, PIECES=piece_count)
        if component_count <= _MAX_SINGLE_PASS_COMPONENTS and width <= _MAX_SINGLE_PASS_WIDTH:
            size = max(64, triton.next_power_of_2(component_count))
            log2_densities = scales.new_empty(tile_count)
            launch(
                _sum_moments_single_pass[(tile_count,)],
                [blocks._replace(COMPONENTS=size) for blocks in _SINGLE_PASS_BLOCKS],
                (*inputs, moments, log2_densities),
            )
        else:
            normalisers = scales.new_zeros(tile_count, 2, tile_size)
            launch(
                _compute_normalisers[lambda meta: (tile_count * tile_size // meta["FRAMES"],)],
                _NORMALISER_BLOCKS,
                (*inputs, normalisers, tile_size),
            )
            launch(
                _sum_moments[
                    lambda meta: (tile_count * -(-component_count // meta["COMPONENTS"]),)
                ],
                _MOMENT_BLOCKS,
                (*inputs, normalisers, tile_size, moments),
            )
            log2_densities = normalisers.sum((1, 2))
        return sum_tiles(moments, log2_densities, table, packed, mixture.compute_centre())


def _select_tile_size(row_count: int, component_count: int) -> int:
    size = row_count * triton.cdiv(component_count, 128) // _PROGRAM_COUNT
    return min(_MAX_TILE_SIZE, (size // _MIN_TILE_SIZE + 1) * _MIN_TILE_SIZE)


def _launch_first_fitting(
    component_count: int,
    kernel: Callable[..., object],
    candidates: Sequence[Blocks],
    arguments: tuple[object, ...],
    **constants: int,
) -> None:
    """Launch `kernel` with the first of `candidates` whose compiled code fits the device."""
    for blocks in candidates:
        constants["PADDED"] = component_count % blocks.COMPONENTS != 0
        try:
            kernel(*arguments, **constants, **blocks._asdict(), **LAUNCH_OPTIONS)
            return
        except triton.OutOfResources:
            if blocks is candidates[-1]:
                raise


@triton.jit(do_not_specialize=["component_count"])
def _sum_moments_single_pass(
    pieces: tl.tensor,
    tiles: tl.tensor,
    projections: tl.tensor,
    scales: tl.tensor,
    converged: tl.tensor,
    component_count: tl.tensor,
    moments: tl.tensor,
    log2_densities: tl.tensor,
    WIDTH: tl.constexpr,
    PIECES: tl.constexpr,
    FRAMES: tl.constexpr,
    COMPONENTS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Hold all components, and loop over the frames of one tile."""
    tile = tl.program_id(0)
    gmm, first_row, row_count = load_tile(tiles, tile)
    row_count = tl.where(tl.load(converged + gmm), 0, row_count)
    scale = tl.load(scales + gmm)
    component = tl.arange(0, COMPONENTS)
    is_component = component < component_count
    rows = gmm * component_count + component
    projection = _load_operand(projections, rows, is_component, WIDTH, PIECES)
    sums = [tl.zeros((COMPONENTS, span[0].shape[1]), tl.float32) for span in projection]
    densities = tl.zeros((FRAMES,), tl.float32)
    for start in range(0, row_count, FRAMES):
        index = start + tl.arange(0, FRAMES)
        is_frame = index < row_count
        frames = _load_operand(pieces, first_row + index, is_frame, WIDTH, PIECES)
        products = _multiply_operands(frames, projection, True)
        if PADDED:
            products = tl.where(is_component[None, :], products, float("-inf"))
        peak = tl.max(products, 1) * scale
        relative = tl.exp2(products * scale - peak[:, None])
        total = tl.sum(relative, 1)
        densities += tl.where(is_frame, peak + tl.log2(total), 0.0)
        responsibilities = (relative * (UNIT / total[:, None])).to(tl.float16)
        sums = _add_moments(sums, tl.trans(responsibilities), frames)
    _store_moments(moments, sums, tile, component, component_count, WIDTH)
    tl.store(log2_densities + tile, tl.sum(densities))


@triton.jit(do_not_specialize=["component_count"])
def _compute_normalisers(
    pieces: tl.tensor,
    tiles: tl.tensor,
    projections: tl.tensor,
    scales: tl.tensor,
    converged: tl.tensor,
    component_count: tl.tensor,
    normalisers: tl.tensor,
    tile_size: tl.tensor,
    WIDTH: tl.constexpr,
    PIECES: tl.constexpr,
    FRAMES: tl.constexpr,
    COMPONENTS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Hold one block of frames, and loop over the components.

    Writes each frame's largest logit, and log2 of its total density relative to that peak. They are
    separate because, at a peak of -1e6, their sum rounds by 0.03, or 2% of the responsibilities.
    """
    block_count = tile_size // FRAMES
    tile, start = tl.program_id(0) // block_count, tl.program_id(0) % block_count * FRAMES
    gmm, first_row, row_count = load_tile(tiles, tile)
    if (start >= row_count) | tl.load(converged + gmm):
        return
    scale = tl.load(scales + gmm)
    index = start + tl.arange(0, FRAMES)
    is_frame = index < row_count
    frames = _load_operand(pieces, first_row + index, is_frame, WIDTH, PIECES)
    projections += gmm * component_count * (PIECES * WIDTH)
    peak = tl.full((FRAMES,), float("-inf"), tl.float32)
    total = tl.zeros((FRAMES,), tl.float32)
    for first_component in range(0, component_count, COMPONENTS):
        component = first_component + tl.arange(0, COMPONENTS)
        is_component = component < component_count
        projection = _load_operand(projections, component, is_component, WIDTH, PIECES)
        products = _multiply_operands(frames, projection, True)
        if PADDED:
            products = tl.where(is_component[None, :], products, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(products, 1) * scale)
        total *= tl.exp2(peak - new_peak)
        total += tl.sum(tl.exp2(products * scale - new_peak[:, None]), 1)
        peak = new_peak
    target = normalisers + tile.to(tl.int64) * 2 * tile_size + index
    tl.store(target, peak, is_frame)
    tl.store(target + tile_size, tl.log2(total), is_frame)


@triton.jit(do_not_specialize=["component_count"])
def _sum_moments(
    pieces: tl.tensor,
    tiles: tl.tensor,
    projections: tl.tensor,
    scales: tl.tensor,
    converged: tl.tensor,
    component_count: tl.tensor,
    normalisers: tl.tensor,
    tile_size: tl.tensor,
    moments: tl.tensor,
    WIDTH: tl.constexpr,
    PIECES: tl.constexpr,
    FRAMES: tl.constexpr,
    COMPONENTS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Hold one block of components, and loop over the frames of one tile."""
    # Consecutive programs read the same tile, so most of their loads hit the L2 cache.
    block_count = tl.cdiv(component_count, COMPONENTS)
    tile = tl.program_id(0) // block_count
    component = tl.program_id(0) % block_count * COMPONENTS + tl.arange(0, COMPONENTS)
    gmm, first_row, row_count = load_tile(tiles, tile)
    row_count = tl.where(tl.load(converged + gmm), 0, row_count)
    scale = tl.load(scales + gmm)
    rows = gmm * component_count + component
    projection = _load_operand(projections, rows, component < component_count, WIDTH, PIECES)
    normalisers += tile.to(tl.int64) * 2 * tile_size
    sums = [tl.zeros((COMPONENTS, span[0].shape[1]), tl.float32) for span in projection]
    for start in range(0, row_count, FRAMES):
        index = start + tl.arange(0, FRAMES)
        frame_rows = first_row + index
        frames = _load_operand(pieces, frame_rows, index < row_count, WIDTH, PIECES)
        products = _multiply_operands(frames, projection, False)
        peak = tl.load(normalisers + index)
        offset = _LOG2_UNIT - tl.load(normalisers + tile_size + index)
        # The minimum prevents an overflow if a large logit rounds differently this time.
        relative = tl.minimum(products * scale - peak[None, :], 0.0)
        responsibilities = tl.exp2(relative + offset[None, :])
        sums = _add_moments(sums, responsibilities.to(tl.float16), frames)
    _store_moments(moments, sums, tile, component, component_count, WIDTH)


@triton.jit
def _load_operand(
    pieces: tl.tensor,
    rows: tl.tensor,
    mask: tl.tensor,
    WIDTH: tl.constexpr,
    PIECES: tl.constexpr,
) -> tl.tuple:
    """Load `rows` of `pieces`. Masked rows are zero, so masked frames add nothing to the sums."""
    starts = pieces + rows[:, None] * (PIECES * WIDTH)
    operand: tl.tuple = ()
    for bit in tl.static_range(8, 3, -1):  # a span for each set bit of WIDTH
        if WIDTH & (1 << bit):
            source = starts + tl.arange(0, 1 << bit)[None, :]
            span: tl.tuple = (tl.load(source, mask[:, None], 0.0),)
            if PIECES == 2:
                span += (tl.load(source + WIDTH, mask[:, None], 0.0),)
            operand += (span,)
            starts += 1 << bit
    return operand


@triton.jit
def _multiply_operands(
    frames: tl.tuple, projection: tl.tuple, FRAMES_FIRST: tl.constexpr
) -> tl.tensor:
    """Return `frames @ projection.T`, or its transpose unless FRAMES_FIRST.

    The product of the two low pieces is negligible. The others are added smallest first, in the
    same order for both layouts, so that both round alike.
    """
    FRAMES: tl.constexpr = frames[0][0].shape[0]
    COMPONENTS: tl.constexpr = projection[0][0].shape[0]
    if FRAMES_FIRST:
        result = tl.zeros((FRAMES, COMPONENTS), tl.float32)
    else:
        result = tl.zeros((COMPONENTS, FRAMES), tl.float32)
    for order in tl.static_range(len(frames[0]) - 1, -1, -1):
        for piece in tl.static_range(order + 1):
            for span in tl.static_range(len(frames)):
                left, right = frames[span][piece], projection[span][order - piece]
                if FRAMES_FIRST:
                    result = tl.dot(left, tl.trans(right), result)
                else:
                    result = tl.dot(right, tl.trans(left), result)
    return result


@triton.jit
def _add_moments(sums: tl.tuple, responsibilities: tl.tensor, frames: tl.tuple) -> tl.tuple:
    """Return `sums + responsibilities @ frames`, for responsibilities (components, frames).

    One piece of the responsibilities suffices: its rounding is unbiased, and scales all columns
    of a frame alike.
    """
    updated: tl.tuple = ()
    for span in tl.static_range(len(sums)):
        if len(frames[span]) == 1:
            updated += (tl.dot(responsibilities, frames[span][0], sums[span]),)
        else:  # Tensor cores truncate their running sums, so each block starts from zero.
            product = tl.dot(responsibilities, frames[span][1])
            updated += (sums[span] + tl.dot(responsibilities, frames[span][0], product),)
    return updated


@triton.jit
def _store_moments(
    moments: tl.tensor,
    sums: tl.tuple,
    tile: tl.tensor,
    component: tl.tensor,
    component_count: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    rows = moments + (tile.to(tl.int64) * component_count + component[:, None]) * WIDTH
    for span in tl.static_range(len(sums)):
        columns = tl.arange(0, sums[span].shape[1])[None, :]
        tl.store(rows + columns, sums[span], component[:, None] < component_count)
        rows += sums[span].shape[1]
