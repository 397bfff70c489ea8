"""OpenCV's 8-bit resizes, to the bit.

`INTER_LINEAR` is integer arithmetic with weights in 2048ths, and does not antialias. Each output
row reads two source rows at most, so the cost follows the output's size.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from npyolox.ops.checks import Array, Shape

_BAND_VALUES = 60_000  # output values at a time, so that the temporaries stay in the CPU's cache


class _Band(NamedTuple):
    output_rows: slice
    source_rows: Array  # [R] the rows that the band reads, each once
    taps: Array  # [T, rows] positions in source_rows
    weights: Array  # [T, rows, 1]


def resize_linear(image: Array, shape: Shape) -> Array:
    """Resize uint8 ``[H, W, K]`` into uint8 planes ``[K, height, width]``."""
    if image.strides[2] < 0:  # reversed channels are slow to copy, and free to reverse after
        return resize_linear(image[..., ::-1], shape)[::-1]
    if image.strides[2] == 0 and image.shape[2] > 1:  # grey: one plane serves for all
        return resize_linear(image[..., :1], shape).repeat(image.shape[2], 0)
    columns, column_weights, bands = _plan(image.shape, shape)
    planes = np.empty((shape[0], columns.shape[1]), np.uint8)
    if image.strides[2] == 1:  # as single items, the pixels of a turned photo copy much faster
        image = image.view(f"V{image.shape[2]}")
    for band in bands:
        rows = image[band.source_rows].reshape(len(band.source_rows), -1)
        rows = np.ascontiguousarray(rows).view(np.uint8)
        across = 0
        for tap, weight in zip(columns, column_weights, strict=True):
            across += rows.take(tap, 1) * weight
        across >>= 4
        down = np.take(across, band.taps, 0)
        down *= band.weights
        down >>= 16
        planes[band.output_rows] = (sum(down[1:], down[0] + 2)) >> 2
    return planes.reshape(shape[0], -1, shape[1]).swapaxes(0, 1)


def resize_nearest(image: Array, shape: Shape) -> Array:
    """Like `resize_linear`, for `INTER_NEAREST`, which takes no half-pixel offset."""
    rows, columns = (
        np.minimum((np.arange(target) * _step(source, target)).astype(np.intp), source - 1)
        for source, target in zip(image.shape, shape, strict=False)
    )
    planes: Array = image[rows].take(columns, 1).transpose(2, 0, 1)
    return planes


def _step(source: int, target: int) -> float:
    return 1 / (target / source)  # not source / target: OpenCV rounds twice


def _taps(source: int, target: int, horizontal: bool) -> tuple[Array, Array]:
    """Return ``[T, target]`` source indices and weights. T is 1 if the second tap is idle."""
    position = ((np.arange(target) + 0.5) * _step(source, target) - 0.5).astype(np.float32)
    first = np.floor(position)
    fraction = position - first
    if horizontal:
        fraction[(first < 0) | (first >= source - 1)] = 0
    indices = np.clip([first, first + 1], 0, source - 1).astype(np.intp)
    weights = np.rint(np.array([1 - fraction, fraction]) * 2048).astype(np.int32)
    busy = weights.any(1)
    return indices[busy], weights[busy]


@functools.lru_cache(maxsize=64)
def _plan(source: tuple[int, ...], shape: Shape) -> tuple[Array, Array, list[_Band]]:
    """Return ``[T, K * width]`` byte positions in a row with their weights, and the bands."""
    height, width, channels = source
    columns, column_weights = _taps(width, shape[1], horizontal=True)
    positions = columns[:, None] * channels + np.arange(channels)[:, None]  # plane by plane
    rows, row_weights = _taps(height, shape[0], horizontal=False)
    step = _BAND_VALUES // (shape[1] * channels) + 1
    bands = []
    for top in range(0, shape[0], step):
        part = slice(top, top + step)
        needed = np.unique(rows[:, part])
        taps = needed.searchsorted(rows[:, part])
        bands.append(_Band(part, needed, taps, row_weights[:, part, None]))
    return positions.reshape(len(columns), -1), np.tile(column_weights, channels), bands
