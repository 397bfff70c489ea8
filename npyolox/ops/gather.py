"""The quickest ways to pick a few anchors from many. They save time, and state no rule."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from npyolox._base.arrays import Array


def images_per_chunk(conf: float) -> int:
    """Return how many batch items to take together, so that their candidates stay in the cache."""
    return 4 if conf < 0.01 else 64


def indices_not_below(values: Array, floor: float) -> tuple[Array, Array]:
    """Return the rows and columns of the ``[B, n]`` values that reach ``floor`` or are NaN."""
    # A column of a wide array compares several times faster once it is copied together.
    flat = (~(np.ascontiguousarray(values).ravel() < floor)).nonzero()[0]
    if len(values) == 1:
        return np.zeros(len(flat), np.intp), flat
    return np.divmod(flat, values.shape[1])


def take_rows(rows: Array, items: Array, cells: Array) -> Array:
    """Return ``rows[items, cells]`` of ``[B, n, K]``."""
    # take is the quicker, but would first copy the whole of an array that is not contiguous.
    taken: Array
    if len(rows) == 1:
        taken = rows.take(cells, 1)[0] if rows.flags.c_contiguous else rows[0][cells]
    elif rows.flags.c_contiguous:
        taken = rows.reshape(-1, rows.shape[2]).take(items * rows.shape[1] + cells, 0)
    else:
        taken = rows[items, cells]
    return taken


def split_by_image(
    columns: Sequence[Array], items: Array, batch_size: int, most: int | None
) -> list[Sequence[Any]]:
    """Return each item's part of some columns whose rows go item by item: its first ``most``."""
    if batch_size == 1:
        return [columns if most is None else [column[:most] for column in columns]]
    edges = items.searchsorted(np.arange(batch_size + 1)).tolist()
    parts = (
        slice(start, stop if most is None else min(stop, start + most))
        for start, stop in itertools.pairwise(edges)
    )
    return [[column[part] for column in columns] for part in parts]


def concatenate_if_several(arrays: list[Array], axis: int = 0) -> Array:
    """Concatenate, without copying a single array."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis)


def surely_finite(values: Array) -> bool:
    """True means that no value is NaN or infinite. Huge values can give False too."""
    return math.isfinite(np.vdot(values, values))
