"""Image resizing with a separable filter, such as that of OpenCV's cubic mode or area mode.

The results are within one grey level of OpenCV's. By default npyolox uses neither mode, but some
users' pre-processing code does, and npyolox must be able to reproduce that code's results. The
linear and nearest-neighbour modes, which match OpenCV exactly, are in `npyolox.ops.resize`.

A filter is described by its *taps*, in the signal-processing sense: the source pixels that
contribute to an output pixel, and the weight of each.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from npyolox._base.arrays import Array

# A tap function takes the source length and the target length of one image axis, in pixels. It
# returns source indices and their weights, both of shape [taps per pixel, target length]. The
# indices are whole numbers, but may have a float type and may lie outside the image.
TapFunction = Callable[[int, int], tuple[Array, Array]]


def cubic_taps(source_length: int, target_length: int) -> tuple[Array, Array]:
    """Return the taps of ``INTER_CUBIC``: the four nearest source pixels, at any scale.

    The weights are those of Keys' cubic convolution kernel with the parameter a = -0.75.
    """
    source_positions = (np.arange(target_length) + 0.5) * source_length / target_length - 0.5
    indices = np.floor(source_positions) + np.arange(-1, 3)[:, None]
    distances = abs(indices - source_positions)
    # These are the kernel's two polynomials, for distances up to 1 and for distances from 1 to 2.
    near_weights = (1.25 * distances - 2.25) * distances * distances + 1
    far_weights = -0.75 * (((distances - 5) * distances + 8) * distances - 4)
    return indices, np.where(distances <= 1, near_weights, far_weights)


def area_taps(source_length: int, target_length: int) -> tuple[Array, Array]:
    """Return the taps of ``INTER_AREA``, which averages the source pixels under an output pixel.

    A source pixel's weight is the length of its overlap with the output pixel, divided by the
    length of the output pixel.
    """
    output_pixel_size = source_length / target_length  # in source pixels
    starts = np.arange(target_length) * output_pixel_size
    ends = starts + output_pixel_size
    taps_per_pixel = math.ceil(output_pixel_size) + 1
    indices = np.floor(starts) + np.arange(taps_per_pixel)[:, None]
    overlaps = np.minimum(indices + 1, ends) - np.maximum(indices, starts)
    return indices, overlaps.clip(min=0) / output_pixel_size


def resize_filtered(
    image: Array, out: Array, taps: TapFunction, round_values: Callable[[Array], Array] = np.rint
) -> None:
    """Resize an image with the filter that the function ``taps`` describes.

    Args:
        image: uint8 ``[H, W, channels]``.
        out: The ``[channels, height, width]`` array that receives the result.
        taps: A tap function, such as `cubic_taps` or `area_taps`.
        round_values: The function that rounds the filtered values to integer grey levels.
    """
    _, height, width = out.shape
    # Like OpenCV, resize the width first and compute in float32. Values halfway between two grey
    # levels then round in the same direction as they do in OpenCV.
    width_resized = _resize_first_axis(image.swapaxes(0, 1), width, taps).swapaxes(0, 1)
    resized = _resize_first_axis(width_resized, height, taps)
    out[:] = round_values(resized).clip(0, 255).transpose(2, 0, 1)


def _resize_first_axis(image: Array, target_length: int, find_taps: TapFunction) -> Array:
    """Return a 3-dimensional image in float32, with its first axis resized to ``target_length``."""
    indices, weights = find_taps(len(image), target_length)
    # A tap outside the image reads the nearest edge pixel.
    indices = indices.clip(0, len(image) - 1).astype(np.intp)
    weights = weights.astype(np.float32)[..., None, None]
    weighted_sum = sum(
        image[tap_indices] * tap_weights
        for tap_indices, tap_weights in zip(indices, weights, strict=True)
    )
    return np.asarray(weighted_sum)
