"""Triton kernels that encode frames and parameters as float16 pieces, and decode the sums."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from anger.models.gmm.frames import FrameBatch, FrameSelection, TileTable, get_padded_width
from anger.models.gmm.mixture import MIN_WEIGHT, Mixture

# Values within [-1, 1] are stored times this, which uses the top of float16's range.
UNIT = tl.constexpr(2.0**14)
_MIN_WEIGHT = tl.constexpr(MIN_WEIGHT)
_LOG2_E = tl.constexpr(1.4426950408889634)
_TWO_PI = tl.constexpr(6.283185307179586)
_TILE_SIZE = 2048
_BLOCK_ELEMENTS = 2048
LAUNCH_OPTIONS = {"enable_fp_fusion": True}  # Triton 3.10 turns it off by default


class PackedFrames(NamedTuple):
    """The encoding of a `FrameBatch`.

    Attributes:
        pieces: (rows, pieces, padded width) in float16, which add up to `UNIT * [u, u², 1, 1]`.
        standardisation: (gmms, 2, features), the centre and the radius of each GMM's frames.
    """

    pieces: Tensor
    standardisation: Tensor


def pack_frames(frames: FrameBatch, gmm_count: int, piece_count: int) -> PackedFrames:
    """Standardise the frames of each GMM, expand them, and split them into pieces."""
    values = frames.frames
    row_count, feature_count = values.shape
    width = get_padded_width(feature_count)
    table = frames.build_tile_table(FrameSelection.select_all(gmm_count), _TILE_SIZE)
    tile_count = len(table.tiles)
    summaries = values.new_empty(tile_count, 3, feature_count)
    standardisation = values.new_empty(gmm_count, 2, feature_count)
    pieces = values.new_empty(row_count, piece_count, width, dtype=torch.float16)
    blocks = _get_block_shape(feature_count)
    source = values, *values.stride(), table.tiles
    _summarise_tiles[(tile_count,)](*source, summaries, feature_count, *blocks, **LAUNCH_OPTIONS)
    _compute_standardisation[(gmm_count,)](
        *table[:2], summaries, standardisation, feature_count, *blocks, **LAUNCH_OPTIONS
    )
    blocks = _get_block_shape(width)
    _write_frame_pieces[(tile_count, triton.cdiv(min(row_count, _TILE_SIZE), blocks[0]))](
        *source,
        standardisation,
        pieces,
        feature_count,
        width,
        piece_count,
        *blocks,
        **LAUNCH_OPTIONS,
    )
    return PackedFrames(pieces, standardisation)


def pack_projections(mixture: Mixture, packed: PackedFrames) -> tuple[Tensor, Tensor]:
    """Encode the linear maps from `packed`'s columns to the logits.

    Returns:
        The pieces, (gmms, components, pieces, padded width) in float16, and the (gmms,) powers of
        two that scale their products with the frames' pieces to logits.
    """
    gmm_count, component_count, feature_count = mixture.means.shape
    _, piece_count, width = packed.pieces.shape
    pieces = packed.pieces.new_empty(gmm_count, component_count, piece_count, width)
    scales = mixture.weights.new_empty(gmm_count)
    _write_projection_pieces[(gmm_count,)](
        *(tensor.contiguous() for tensor in mixture),
        *(packed.standardisation, pieces, scales, component_count),
        *(feature_count, width, piece_count, *_get_block_shape(width)),
        **LAUNCH_OPTIONS,
    )
    return pieces, scales


def sum_tiles(
    moments: Tensor, log2_densities: Tensor, table: TileTable, packed: PackedFrames, centres: Tensor
) -> Tensor:
    """Add each GMM's tiles in a fixed order, in float64, and undo the standardisation.

    Args:
        moments: (tiles, components, padded width), the sums of `UNIT²` * responsibility * column.
        log2_densities: (tiles,).
        table: The tiles.
        packed: The frames.
        centres: (gmms, features), the origin of the returned moments.

    Returns:
        The statistics, as `anger.models.gmm.e_step` defines them.
    """
    gmm_count, feature_count = centres.shape
    tile_count, component_count, width = moments.shape
    size = component_count * (2 * feature_count + 1) + 1
    statistics = moments.new_empty(gmm_count, size, dtype=torch.float64)
    rows, columns = _get_block_shape(feature_count)
    # A block has many tiles of one component, or one tile of many components.
    tiles, components = (rows, 1) if tile_count > 32 * gmm_count else (1, rows)
    _write_statistics[(gmm_count, triton.cdiv(component_count, components))](
        *(moments, log2_densities, table.gmm_offsets, packed.standardisation),
        *(centres.contiguous(), statistics, component_count),
        *(feature_count, width, tiles, components, columns),
        num_warps=8,
        **LAUNCH_OPTIONS,
    )
    return statistics


def _get_block_shape(column_count: int) -> tuple[int, int]:
    columns = max(16, triton.next_power_of_2(column_count))
    return _BLOCK_ELEMENTS // columns, columns


@triton.jit
def load_tile(tiles: tl.tensor, index: tl.tensor) -> tl.tuple:
    """Return the GMM index, first row and row count of a tile of consecutive rows."""
    entry = tiles + 4 * index
    return tl.load(entry), tl.load(entry + 1) + tl.load(entry + 2), tl.load(entry + 3).to(tl.int32)


@triton.jit(do_not_specialize=["feature_stride"])
def _summarise_tiles(
    frames: tl.tensor,
    row_stride: tl.tensor,
    feature_stride: tl.tensor,
    tiles: tl.tensor,
    summaries: tl.tensor,
    FEATURES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write each feature's sum, minimum and maximum over one tile."""
    _, first_row, row_count = load_tile(tiles, tl.program_id(0))
    feature = tl.arange(0, COLUMNS)
    columns = frames + feature.to(tl.int64)[None, :] * feature_stride
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    lowest, highest = total + float("inf"), total - float("inf")
    for start in range(0, row_count, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        mask = (row < row_count) & (feature < FEATURES)[None, :]
        values = tl.load(columns + (first_row + row) * row_stride, mask, 0.0)
        total += values
        lowest = tl.where(mask, tl.minimum(lowest, values), lowest)
        highest = tl.where(mask, tl.maximum(highest, values), highest)
    target = summaries + tl.program_id(0) * 3 * FEATURES + feature
    tl.store(target, tl.sum(total, 0), feature < FEATURES)
    tl.store(target + FEATURES, tl.min(lowest, 0), feature < FEATURES)
    tl.store(target + 2 * FEATURES, tl.max(highest, 0), feature < FEATURES)


@triton.jit
def _compute_standardisation(
    tiles: tl.tensor,
    gmm_offsets: tl.tensor,
    summaries: tl.tensor,
    standardisation: tl.tensor,
    FEATURES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write the mean of one GMM's frames, and their largest distance from it."""
    gmm = tl.program_id(0)
    feature = tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    lowest, highest = total + float("inf"), total - float("inf")
    row_counts = tl.zeros((ROWS,), tl.int64)
    end = tl.load(gmm_offsets + gmm + 1)
    for start in range(tl.load(gmm_offsets + gmm), end, ROWS):
        tile = start + tl.arange(0, ROWS)
        row_counts += tl.load(tiles + 4 * tile + 3, tile < end, 0)
        source = summaries + tile[:, None] * 3 * FEATURES + feature[None, :]
        mask = (tile < end)[:, None] & (feature < FEATURES)[None, :]
        total += tl.load(source, mask, 0.0)
        lowest = tl.minimum(lowest, tl.load(source + FEATURES, mask, float("inf")))
        highest = tl.maximum(highest, tl.load(source + 2 * FEATURES, mask, float("-inf")))
    centre = tl.sum(total, 0) / tl.maximum(tl.sum(row_counts), 1).to(tl.float32)
    radius = tl.maximum(tl.max(highest, 0) - centre, centre - tl.min(lowest, 0))
    target = standardisation + gmm * 2 * FEATURES + feature
    tl.store(target, centre, feature < FEATURES)
    tl.store(target + FEATURES, tl.maximum(radius, 1e-15), feature < FEATURES)


@triton.jit
def _load_standardisation(
    standardisation: tl.tensor, gmm: tl.tensor, column: tl.tensor, FEATURES: tl.constexpr
) -> tl.tuple:
    source = standardisation + gmm * 2 * FEATURES + column % FEATURES
    return tl.load(source), tl.load(source + FEATURES)


@triton.jit
def _store_pieces(
    target: tl.tensor, values: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr, PIECES: tl.constexpr
) -> None:
    for piece in tl.static_range(PIECES):
        rounded = values.to(tl.float16)
        tl.store(target + piece * WIDTH, rounded, mask)
        values -= rounded.to(tl.float32)


@triton.jit(do_not_specialize=["feature_stride"])
def _write_frame_pieces(
    frames: tl.tensor,
    row_stride: tl.tensor,
    feature_stride: tl.tensor,
    tiles: tl.tensor,
    standardisation: tl.tensor,
    pieces: tl.tensor,
    FEATURES: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Encode one block of one tile."""
    gmm, first_row, row_count = load_tile(tiles, tl.program_id(0))
    index = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    row, column = first_row + index, tl.arange(0, COLUMNS)[None, :]
    mask = (index < row_count) & (column < WIDTH)
    centre, radius = _load_standardisation(standardisation, gmm, column, FEATURES)
    source = frames + row * row_stride + (column % FEATURES).to(tl.int64) * feature_stride
    linear = tl.where(mask, tl.load(source, mask) - centre, 0.0) * (UNIT / radius)
    if PIECES == 1:  # The square of the rounded value describes the same frame as that value.
        linear = linear.to(tl.float16).to(tl.float32)
    values = tl.where(column < 2 * FEATURES, linear * linear * (1 / UNIT), UNIT)
    values = tl.where(column < FEATURES, linear, values)
    _store_pieces(pieces + row * (PIECES * WIDTH) + column, values, mask, WIDTH, PIECES)


@triton.jit
def _compute_projection(
    parameters: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    centre: tl.tensor,
    radius: tl.tensor,
    FEATURES: tl.constexpr,
) -> tl.tuple:
    """Return the coefficients of [u, u²], the constant terms, and [u, u²] at the means."""
    weights, means, variances = parameters
    mean = tl.load(means + row * FEATURES + column % FEATURES) - centre
    variance = tl.load(variances + row * FEATURES + column % FEATURES)
    precision = _LOG2_E / variance
    is_linear = column < FEATURES
    coefficients = tl.where(is_linear, mean, -0.5 * radius) * precision * radius
    terms = tl.where(is_linear, mean * mean * precision + tl.log2(variance * _TWO_PI), 0.0)
    constants = tl.log2(tl.maximum(tl.load(weights + row), _MIN_WEIGHT))
    constants -= 0.5 * tl.sum(terms, 1, keep_dims=True)
    point = tl.clamp(mean / radius, -1.0, 1.0)
    point = tl.where(is_linear, point, point * point)
    return tl.where(column < 2 * FEATURES, coefficients, 0.0), constants, point


@triton.jit(do_not_specialize=["component_count"])
def _write_projection_pieces(
    weights: tl.tensor,
    means: tl.tensor,
    variances: tl.tensor,
    standardisation: tl.tensor,
    pieces: tl.tensor,
    scales: tl.tensor,
    component_count: tl.tensor,
    FEATURES: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Encode one GMM. The first loop finds the scale, and the second one writes the pieces."""
    gmm = tl.program_id(0).to(tl.int64)
    parameters = weights, means, variances
    column = tl.arange(0, COLUMNS)[None, :]
    centre, radius = _load_standardisation(standardisation, gmm, column, FEATURES)
    largest = tl.full((ROWS, COLUMNS), 1.0, tl.float32)
    for start in range(0, component_count, ROWS):
        component = start + tl.arange(0, ROWS)[:, None]
        row = gmm * component_count + tl.minimum(component, component_count - 1)
        values, constants, _ = _compute_projection(
            parameters, row, column, centre, radius, FEATURES
        )
        largest = tl.maximum(largest, tl.maximum(tl.abs(values), tl.abs(constants)))
    # Keeping only the exponent bits gives a power of two, so scaling does not round.
    scale = (tl.max(largest).to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    tl.store(scales + gmm, scale * (1 / UNIT / UNIT))
    for start in range(0, component_count, ROWS):
        component = start + tl.arange(0, ROWS)[:, None]
        row = gmm * component_count + tl.minimum(component, component_count - 1)
        values, constants, point = _compute_projection(
            parameters, row, column, centre, radius, FEATURES
        )
        values, constants = values * (UNIT / scale), constants * (UNIT / scale)
        if PIECES == 1:  # Cancel the coefficients' rounding errors at each component's mean.
            errors = values - values.to(tl.float16).to(tl.float32)
            constants += tl.sum(errors * point, 1, keep_dims=True)
        # Each constant takes two columns, so it has 22 bits even in one piece.
        leading = constants.to(tl.float16).to(tl.float32)
        values = tl.where(column == 2 * FEATURES, leading, values)
        values = tl.where(column == 2 * FEATURES + 1, constants - leading, values)
        mask = (component < component_count) & (column < WIDTH)
        _store_pieces(pieces + row * (PIECES * WIDTH) + column, values, mask, WIDTH, PIECES)


@triton.jit(do_not_specialize=["component_count"])
def _write_statistics(
    moments: tl.tensor,
    log2_densities: tl.tensor,
    gmm_offsets: tl.tensor,
    standardisation: tl.tensor,
    centres: tl.tensor,
    statistics: tl.tensor,
    component_count: tl.tensor,
    FEATURES: tl.constexpr,
    WIDTH: tl.constexpr,
    TILES: tl.constexpr,
    COMPONENTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write the moments of one block of components. Block 0 also writes the GMM's log density."""
    gmm = tl.program_id(0).to(tl.int64)
    component = tl.program_id(1) * COMPONENTS + tl.arange(0, COMPONENTS)[:, None]
    feature = tl.arange(0, COLUMNS)[None, :]
    is_component = component < component_count
    is_valid = is_component & (feature < FEATURES)
    linear = tl.zeros((TILES, COMPONENTS, COLUMNS), tl.float64)
    squares, counts = linear, tl.zeros((TILES, COMPONENTS, 1), tl.float64)
    densities = tl.zeros((TILES, 1, 1), tl.float64)
    end = tl.load(gmm_offsets + gmm + 1)
    for start in range(tl.load(gmm_offsets + gmm), end, TILES):
        tile = start + tl.arange(0, TILES).to(tl.int64)[:, None, None]
        row = moments + (tile * component_count + component) * WIDTH
        linear += tl.load(row + feature, (tile < end) & is_valid, 0.0).to(tl.float64)
        squares += tl.load(row + FEATURES + feature, (tile < end) & is_valid, 0.0).to(tl.float64)
        counts += tl.load(row + 2 * FEATURES, (tile < end) & is_component, 0.0).to(tl.float64)
        densities += tl.load(log2_densities + tile, tile < end, 0.0).to(tl.float64)
    centre, radius = _load_standardisation(standardisation, gmm, feature, FEATURES)
    radius = radius.to(tl.float64)
    origin = tl.load(centres + gmm * FEATURES + feature % FEATURES)
    shift = centre.to(tl.float64) - origin.to(tl.float64)
    count = tl.sum(counts, 0) * (1 / UNIT / UNIT)
    first = tl.sum(linear, 0) * radius * (1 / UNIT / UNIT)
    second = tl.sum(squares, 0) * radius * radius * (1 / UNIT / UNIT)
    second += shift * (2 * first + shift * count)
    size = component_count * (2 * FEATURES + 1) + 1
    target = statistics + gmm * size + component * (2 * FEATURES + 1)
    tl.store(target + feature, first + shift * count, is_valid)
    tl.store(target + FEATURES + feature, second, is_valid)
    tl.store(target + 2 * FEATURES, count, is_component)
    if tl.program_id(1) == 0:
        tl.store(statistics + (gmm + 1) * size - 1, tl.sum(densities) / _LOG2_E)
