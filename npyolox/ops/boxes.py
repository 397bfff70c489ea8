"""Box formats and intersection over union."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from npyolox._base.arrays import Array, as_boxes

_BLOCK = 1 << 15  # IoUs at a time: the temporaries then stay in the CPU's cache
_LARGEST_SINGLE = 1e18  # the largest corner at which areas surely fit in float32
_EPSILON = {info.bits // 8: info.tiny for info in map(np.finfo, ("f2", "f4", "f8"))}


def cxcywh_to_xyxy(boxes: Array) -> Array:
    """Turn ``[N, 4]`` centres and sizes into corners."""
    centre, half = boxes.T[:2], boxes.T[2:] * 0.5
    return np.concatenate([centre - half, centre + half]).T


def clip_boxes(boxes: Array, shapes: ArrayLike) -> Array:
    """Return ``[N, 4]`` corners from 0 up to a (height, width), or to one for each box."""
    limits = np.asarray(shapes, boxes.dtype)[..., [1, 0, 1, 0]]
    clipped: Array = np.minimum(np.maximum(boxes, 0), limits)
    return clipped


def rescale_to_avoid_overflow(boxes: Array) -> Array:
    """Return finite boxes in a precision, and at a scale, at which no area overflows."""
    if np.vdot(boxes, boxes) < _LARGEST_SINGLE**2:
        return boxes
    largest = float(np.abs(boxes).max())
    if largest <= _LARGEST_SINGLE:
        return boxes
    # Scaling by a power of two changes no IoU.
    return boxes.astype(np.float64) * (2.0 ** min(500 - math.frexp(largest)[1], 0))


def corner_area_table(boxes: Array) -> Array:
    """Turn ``[N, 4]`` corners into the ``[5, N]`` rows x1, y1, x2, y2, area that `table_iou` reads.

    An empty or inverted box gets an epsilon as its area, so that its IoU is 0, not 0/0.
    """
    table = np.empty((5, len(boxes)), boxes.dtype)
    table[:4] = boxes.T
    sides = table[2:4] - table[:2]
    np.maximum(sides[0] * sides[1], _EPSILON[boxes.itemsize], out=table[4])
    return table


def table_iou(first: Array, second: Array) -> Array:
    """Return the IoU of two ``[5, ...]`` tables from `corner_area_table`, which broadcast."""
    sides = np.minimum(first[2:4], second[2:4])
    sides -= np.maximum(first[:2], second[:2])
    np.maximum(sides, 0, out=sides)
    shared: Array = sides[0] * sides[1]
    union = first[4] + second[4]
    union -= shared
    shared /= union
    return shared


def box_iou(boxes1: ArrayLike, boxes2: ArrayLike) -> Array:
    """Return the IoU of every pair of boxes.

    Args:
        boxes1: ``[N, 4]`` corners x1, y1, x2, y2, in any unit.
        boxes2: ``[M, 4]`` corners in the same unit.

    Returns:
        ``[N, M]`` values from 0 to 1. An empty, inverted or non-finite box overlaps nothing.
    """
    pair = as_boxes("boxes1", boxes1), as_boxes("boxes2", boxes2)
    both = np.concatenate(pair)
    table = corner_area_table(
        rescale_to_avoid_overflow(np.where(np.isfinite(both).all(1, keepdims=True), both, 0))
    )
    rows, columns, dtype = table[:, : len(pair[0])], table[:, len(pair[0]) :], both.dtype
    result = np.empty((rows.shape[1], columns.shape[1]), dtype)
    step = _BLOCK // (columns.shape[1] + 1) + 1
    for start in range(0, len(result), step):
        block = slice(start, start + step)
        result[block] = table_iou(rows[:, block, None], columns[:, None])
    return result
