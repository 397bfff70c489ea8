"""The anchor grid: where each prediction of a YOLOX network lies in the input image.

The network predicts at several *levels*. A level divides the input into square cells whose side is
the level's *stride*, usually 8, 16 or 32 pixels. Each cell is one *anchor*, which predicts one box.
Anchors are numbered level by level, smallest stride first, and row by row within a level.

This module builds the grid that decoding needs, and infers the strides from the shapes of a
model's outputs.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from npyolox._base.arrays import Array, Shape
from npyolox.errors import InputError

# `infer_strides_from_anchor_count` tries these numbers of levels in order, the common ones first.
_COMMON_LEVEL_COUNTS = (3, 4)
_RARE_LEVEL_COUNTS = (5, 2, 1)
# Standard YOLOX has the strides 8, 16 and 32. The "finest" level is the one with the smallest
# stride, and the "coarsest" level is the one with the largest.
_STANDARD_FINEST_STRIDE = 8
_STANDARD_LEVEL_COUNT = 3


class InputSizeError(InputError):
    """The input size does not match the model's strides or the shapes of its outputs."""


def grid_shape(input_shape: Shape, stride: int) -> Shape:
    """Return the (rows, columns) of cells at this stride. A partial cell counts as a cell."""
    height, width = input_shape
    return math.ceil(height / stride), math.ceil(width / stride)


def anchors_per_level(input_shape: Shape, strides: tuple[int, ...]) -> list[int]:
    """Return the number of anchors at each stride."""
    return [math.prod(grid_shape(input_shape, stride)) for stride in strides]


@functools.lru_cache(maxsize=32)
def make_grid(input_shape: Shape, strides: tuple[int, ...]) -> Array:
    """Return float32 ``[3, anchors]``: the column, the row and the stride of each anchor.

    The array is read-only, because it is cached and shared between callers.
    """
    levels = []
    for stride in strides:
        row_indices, column_indices = np.indices(grid_shape(input_shape, stride))
        anchor_strides = np.full(row_indices.size, stride)
        levels.append([column_indices.ravel(), row_indices.ravel(), anchor_strides])
    grid = np.concatenate(levels, axis=1, dtype=np.float32)
    grid.flags.writeable = False
    return grid


def round_up_to_stride(shape: Shape, stride: int) -> Shape:
    """Round both sides of a (height, width) up to a multiple of ``stride``."""
    rows, columns = grid_shape(shape, stride)
    return rows * stride, columns * stride


def check_input_shape(input_shape: Shape, largest_stride: int = 32) -> None:
    """Raise `InputSizeError` unless both sides of the input are multiples of the largest stride."""
    rounded_shape = round_up_to_stride(input_shape, largest_stride)
    if rounded_shape != input_shape:
        raise InputSizeError(
            f"the input size {input_shape} is not a multiple of the largest stride, "
            f"{largest_stride}; use {rounded_shape}"
        )


def infer_strides_from_maps(input_shape: Shape, map_shapes: list[Shape]) -> tuple[int, ...]:
    """Infer the strides of a model that outputs one map per level.

    ``map_shapes`` holds the (rows, columns) of each map. `InputSizeError` is raised if a map's
    shape cannot result from any stride.
    """
    strides = []
    for map_shape in map_shapes:
        stride = _find_stride(input_shape, map_shape)
        if stride is None:
            # Report an invalid input size first, because that is the more specific error.
            check_input_shape(input_shape)
            rows, columns = max(map_shapes)  # The largest map has the smallest stride.
            suggested_shape = (rows * _STANDARD_FINEST_STRIDE, columns * _STANDARD_FINEST_STRIDE)
            raise InputSizeError(
                f"output maps of {map_shapes} cells do not tile an input of {input_shape}; "
                f"(height, width) = {suggested_shape} would fit if the smallest stride is "
                f"{_STANDARD_FINEST_STRIDE}"
            )
        strides.append(stride)
    return tuple(strides)


def _find_stride(input_shape: Shape, map_shape: Shape) -> int | None:
    """Return a stride that divides the input into ``map_shape`` cells, or ``None``."""
    input_height, _ = input_shape
    rows, columns = map_shape
    mean_cell_height = max(input_height / max(rows, 1), 1)
    # The mean cell height equals the stride, or is smaller if the last row of cells is partial.
    # Strides are usually powers of two, so first try the next power of two. Then try the mean cell
    # height itself, for a stride that is not a power of two.
    next_power_of_two: int = 2 ** math.ceil(math.log2(mean_cell_height))
    for stride in (next_power_of_two, int(mean_cell_height)):
        if grid_shape(input_shape, stride) == (rows, columns):
            return stride
    return None


def infer_strides_from_anchor_count(
    input_shape: Shape, anchor_count: int, finest_stride: int = _STANDARD_FINEST_STRIDE
) -> tuple[int, ...]:
    """Infer the strides of a model that outputs one row per anchor, with all levels concatenated.

    The strides start at ``finest_stride`` and double at each level, so only the number of levels
    is unknown. `InputSizeError` is raised if no number of levels gives ``anchor_count`` anchors.
    """
    for level_count in _COMMON_LEVEL_COUNTS + _RARE_LEVEL_COUNTS:
        strides = _doubling_strides(finest_stride, level_count)
        if sum(anchors_per_level(input_shape, strides)) == anchor_count:
            return strides

    # Report an invalid input size first, because that is the more specific error.
    check_input_shape(input_shape, max(_doubling_strides(finest_stride, _STANDARD_LEVEL_COUNT)))
    advice = "pass the (height, width) of the tensor that the model was given"
    for level_count in _COMMON_LEVEL_COUNTS:
        square_shape = _find_square_input(anchor_count, finest_stride, level_count)
        if square_shape is not None:
            advice = f"an input of {square_shape} would fit"
    raise InputSizeError(f"{anchor_count} anchors do not fit an input of {input_shape}; {advice}")


def _doubling_strides(finest_stride: int, level_count: int) -> tuple[int, ...]:
    return tuple(finest_stride * 2**level for level in range(level_count))


def _find_square_input(anchor_count: int, finest_stride: int, level_count: int) -> Shape | None:
    """Return the square input shape that has exactly ``anchor_count`` anchors, or ``None``."""
    strides = _doubling_strides(finest_stride, level_count)
    # A cell of the coarsest level covers 4 cells one level finer, 16 two levels finer, and so on.
    anchors_per_coarsest_cell = sum(4**level for level in range(level_count))
    side = math.isqrt(anchor_count // anchors_per_coarsest_cell) * max(strides)
    if sum(anchors_per_level((side, side), strides)) == anchor_count:
        return side, side
    return None
