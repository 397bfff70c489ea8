"""Fast array helpers for picking a few candidate anchors out of a batch of model outputs.

Post-processing calls these functions for every image. Most are faster forms of a simple NumPy
expression, and none contains detection logic. In array shapes, B is the number of images in the
batch and A is the number of anchors per image.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from npyolox._base.arrays import Array

# A large batch is post-processed in chunks of several images. A confidence threshold below
# _LOW_CONF is typical when measuring accuracy. Many anchors then pass, and the data of only
# a few images fits in the CPU cache. All three values are chosen, not measured, and affect
# only speed.
_LOW_CONF = 0.01
_IMAGES_PER_CHUNK_AT_LOW_CONF = 4
_IMAGES_PER_CHUNK = 64


def images_per_chunk(conf: float) -> int:
    """Return how many images of a batch to post-process together at this confidence threshold."""
    return _IMAGES_PER_CHUNK_AT_LOW_CONF if conf < _LOW_CONF else _IMAGES_PER_CHUNK


def indices_not_below(values: Array, floor: float) -> tuple[Array, Array]:
    """Find the elements of ``[B, A]`` ``values`` that are at least ``floor``, or are NaN.

    NaN values are included so that the caller can report them.

    Returns:
        The image index and the anchor index of each such element, as two arrays.
    """
    # `values` is usually one column of a wide array. Copying it to contiguous memory first makes
    # the comparison several times faster.
    is_below = np.ascontiguousarray(values).ravel() < floor
    (flat_indices,) = (~is_below).nonzero()
    batch_size, anchor_count = values.shape
    if batch_size == 1:
        return np.zeros(len(flat_indices), np.intp), flat_indices
    return np.divmod(flat_indices, anchor_count)


def take_rows(rows: Array, image_indices: Array, anchor_indices: Array) -> Array:
    """Return ``rows[image_indices, anchor_indices]`` for ``rows`` of shape ``[B, A, channels]``."""
    # `take` is faster than indexing, but only on a contiguous array. On any other array, `take`
    # starts by copying all of the data.
    batch_size, anchor_count, channel_count = rows.shape
    is_contiguous = rows.flags.c_contiguous
    selected_rows: Array
    if batch_size == 1 and is_contiguous:
        selected_rows = rows.take(anchor_indices, axis=1)[0]
    elif batch_size == 1:
        selected_rows = rows[0][anchor_indices]
    elif is_contiguous:
        flat_indices = image_indices * anchor_count + anchor_indices
        selected_rows = rows.reshape(-1, channel_count).take(flat_indices, axis=0)
    else:
        selected_rows = rows[image_indices, anchor_indices]
    return selected_rows


def split_by_image(
    fields: Sequence[Array], image_indices: Array, batch_size: int, max_rows: int | None
) -> list[Sequence[Any]]:
    """Split the detections of a batch into the detections of each image.

    Args:
        fields: Arrays with one row per detection, such as the boxes and the scores.
        image_indices: ``[N]`` index of the image of each detection, in ascending order.
        batch_size: The number of images, including any that have no detections.
        max_rows: Keep only the first ``max_rows`` rows of each image. ``None`` keeps all rows.

    Returns:
        For each image, its slice of every array in ``fields``.
    """
    if batch_size == 1:
        if max_rows is None:
            return [fields]
        return [[field[:max_rows] for field in fields]]

    # The rows of image i start at boundary i, and end just before boundary i + 1.
    image_boundaries = image_indices.searchsorted(np.arange(batch_size + 1)).tolist()
    fields_per_image: list[Sequence[Any]] = []
    for start, stop in itertools.pairwise(image_boundaries):
        if max_rows is not None:
            stop = min(stop, start + max_rows)
        fields_per_image.append([field[start:stop] for field in fields])
    return fields_per_image


def concatenate_if_several(arrays: list[Array], axis: int = 0) -> Array:
    """Concatenate ``arrays``. If the list has only one array, return that array without a copy."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis)


def is_surely_finite(values: Array) -> bool:
    """Check quickly that no value is NaN or infinite, by testing the sum of squares.

    A result of True is always reliable. A result of False can also mean that huge finite values
    made the sum overflow, so the caller must then check each value.
    """
    return math.isfinite(np.vdot(values, values))
