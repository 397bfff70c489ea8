"""Anchors: one per cell, row by row, finest level first."""

from __future__ import annotations

import functools
import math

import numpy as np

from npyolox._base.arrays import Array, Shape
from npyolox.errors import InputError

_LEVEL_COUNTS = (3, 4, 5, 2, 1)  # the usual first


class InputSizeError(InputError):
    """The input size does not suit the strides or the outputs."""


def grid_shape(input_shape: Shape, stride: int) -> Shape:
    """Return the (rows, columns) of the level at this stride. A part of a cell counts."""
    return math.ceil(input_shape[0] / stride), math.ceil(input_shape[1] / stride)


def anchors_per_level(input_shape: Shape, strides: tuple[int, ...]) -> list[int]:
    """Return the number of anchors at each stride."""
    return [math.prod(grid_shape(input_shape, stride)) for stride in strides]


@functools.lru_cache(maxsize=32)
def make_grid(input_shape: Shape, strides: tuple[int, ...]) -> Array:
    """Return read-only float32 ``[3, A]``: each anchor's column, row and stride in pixels."""
    levels = []
    for stride in strides:
        rows, columns = np.indices(grid_shape(input_shape, stride))
        levels.append([columns.ravel(), rows.ravel(), np.full(rows.size, stride)])
    grid = np.concatenate(levels, axis=1, dtype=np.float32)
    grid.flags.writeable = False
    return grid


def round_up_to_stride(shape: Shape, stride: int) -> Shape:
    """Return the smallest ``(height, width)`` of whole cells that holds ``shape``."""
    rows, columns = grid_shape(shape, stride)
    return rows * stride, columns * stride


def check_input_shape(input_shape: Shape, largest_stride: int = 32) -> None:
    """Refuse an input that the coarsest level cannot tile."""
    fitting = round_up_to_stride(input_shape, largest_stride)
    if fitting != input_shape:
        raise InputSizeError(
            f"the input size {input_shape} is not a multiple of the largest stride, "
            f"{largest_stride}; use {fitting}"
        )


def strides_of_maps(input_shape: Shape, map_shapes: list[Shape]) -> tuple[int, ...]:
    """Return each map's stride: the one at which the input has that many cells."""
    strides = []
    for height, width in map_shapes:
        ratio = max(input_shape[0] / max(height, 1), 1)
        likely = 2 ** math.ceil(math.log2(ratio)), int(ratio)
        fitting = [
            stride for stride in likely if grid_shape(input_shape, stride) == (height, width)
        ]
        strides += fitting[:1]
        if not fitting:
            check_input_shape(input_shape)
            height, width = max(map_shapes)
            raise InputSizeError(
                f"maps of {map_shapes} cells do not tile an input of {input_shape}; "
                f"(height, width) = {(height * 8, width * 8)} would fit from stride 8"
            )
    return tuple(strides)


def strides_of_rows(input_shape: Shape, anchors: int, finest: int = 8) -> tuple[int, ...]:
    """Return the strides, doubling from ``finest``, that give this input that many anchors."""
    choices = [tuple(finest << level for level in range(count)) for count in _LEVEL_COUNTS]
    for strides in choices:
        if sum(anchors_per_level(input_shape, strides)) == anchors:
            return strides
    check_input_shape(input_shape, choices[0][-1])
    advice = "pass the (height, width) of the tensor that the model was given"
    for strides in choices[:2]:
        side = math.isqrt(anchors // sum(4**level for level in range(len(strides)))) * strides[-1]
        if sum(anchors_per_level((side, side), strides)) == anchors:
            advice = f"{(side, side)} would fit"
    raise InputSizeError(f"{anchors} anchors do not fit an input of {input_shape}; {advice}")
