"""Pair the boxes of two results for one photo, and score how far apart the results are."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from npyolox._base.arrays import Array
from npyolox.detections import Detections
from npyolox.ops.boxes import box_iou

# Two boxes of one class can be a pair above this IoU. It is low, because a pair is only a guess at
# what belongs together. Whether the two agree is decided later.
_MIN_PAIR_IOU = 0.3
# Boxes also pair if their scores are this close, so that a large shift is still seen as a shift.
_SAME_SCORE = 0.002
# Boxes of different classes pair above this IoU, so that a wrong class is seen as such.
_SAME_BOX_IOU = 0.8

# In `distance`, relative errors below the first value count as none. They are float32 noise.
# Errors above the second value all count the same, as does a box without any partner.
_NEGLIGIBLE_ERROR, _MAX_ERROR = 3e-4, 0.3
# To bound its time, `distance` compares only this many of the best boxes, and counts the rest.
_MAX_COMPARED_BOXES = 100


class Rounding(NamedTuple):
    """The step between the numbers that a port prints: 1 for whole pixels, 0 if not rounded."""

    box: float = 0.0
    score: float = 0.0

    @classmethod
    def of(cls, results: Iterable[Detections]) -> Rounding:
        """Read the steps from the number of decimals that the results have."""
        rows = np.concatenate(
            [np.column_stack([result.xyxy, result.confidence]) for result in results]
        )
        rows = rows[np.isfinite(rows).all(axis=1)].astype(np.float64)

        def find_step(values: Array, min_decimals: int) -> float:
            for decimals in range(min_decimals, 7):
                # The tolerance allows for numbers that were stored as float32.
                if values.size and np.allclose(values, values.round(decimals), rtol=2e-7, atol=0):
                    return 10.0**-decimals
            return 0.0

        return cls(find_step(rows[:, :4], 0), find_step(rows[:, 4], 2))


def box_scales(xyxy: Array, input_scale: float) -> Array:
    """Return ``[N]`` lengths in photo pixels to which the noise of each box is proportional.

    This is the box's mean side plus two cells of stride 8, because the noise of a centre
    does not shrink with the box. ``input_scale`` is the input's pixels per photo pixel.
    """
    return np.asarray(abs(xyxy[:, 2:] - xyxy[:, :2]).mean(axis=1) + 16 / input_scale)


def score_scales(scores: Array) -> Array:
    """Return the ``[N]`` slopes of the sigmoid at these scores, relative to the slope at 0.5."""
    clipped = abs(scores).clip(0.002, 0.9)
    return np.asarray(np.where(scores > 1, scores, 4 * clipped * (1 - clipped)))


def pair_boxes(reference: Detections, other: Detections, loosely: bool) -> tuple[Array, Array]:
    """Pair boxes one to one, the most similar first, and return the two arrays of indices.

    Args:
        loosely: Whether to also pair boxes that have only their score or their place in common.
    """
    overlaps = box_iou(reference.xyxy, other.xyxy)
    same_class = reference.class_id[:, None] == other.class_id
    score_gaps = abs(reference.confidence[:, None] - other.confidence)
    score_gaps = score_gaps / score_scales(reference.confidence)[:, None]
    can_pair = same_class & (overlaps > _MIN_PAIR_IOU)
    if loosely:
        can_pair |= (same_class & (score_gaps < _SAME_SCORE)) | (overlaps > _SAME_BOX_IOU)
    rows, columns = can_pair.nonzero()
    costs = (1 - overlaps + score_gaps + ~same_class)[rows, columns]

    partner_of: dict[int, int] = {}
    taken_columns = set()
    order = costs.argsort(kind="stable")
    for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        if row not in partner_of and column not in taken_columns:
            partner_of[row] = column
            taken_columns.add(column)
    return np.array(list(partner_of), np.intp), np.array(list(partner_of.values()), np.intp)


def distance(
    reference: Detections, port: Detections, input_scale: float, rounding: Rounding
) -> float:
    """Return how far two results are apart. It is 0 if they are equal up to the port's rounding.

    Each box of the port adds the logarithm of its error to the nearest reference box, so a
    hypothesis that halves all errors scores better even while other faults remain. A reference box
    that is nearest to none adds a smaller, fixed cost. At the full cost, a hypothesis that finds
    nothing at all would score better than one that finds each box roughly.
    """
    max_cost = 3 * np.log1p(_MAX_ERROR / _NEGLIGIBLE_ERROR)
    unused_box_cost = max_cost / 4
    if len(reference) == 0 or len(port) == 0:
        return float(unused_box_cost * len(reference) + max_cost * len(port))
    uncompared_counts = np.subtract([len(reference), len(port)], _MAX_COMPARED_BOXES).clip(0)
    if uncompared_counts.any():
        reference = reference[:_MAX_COMPARED_BOXES]
        port = port[np.argsort(-port.confidence, kind="stable")[:_MAX_COMPARED_BOXES]]

    box_gaps = (abs(reference.xyxy[:, None] - port.xyxy) - rounding.box).clip(0).mean(axis=2)
    score_gaps = (abs(reference.confidence[:, None] - port.confidence) - rounding.score).clip(0)
    # Unlike np.minimum, np.fmin also turns NaN into the largest error.
    box_errors = np.fmin(box_gaps / box_scales(port.xyxy, input_scale), _MAX_ERROR)
    score_errors = np.fmin(score_gaps / score_scales(port.confidence), _MAX_ERROR)
    # A box has more numbers than a score, so it counts twice.
    costs = 2 * np.log1p(box_errors / _NEGLIGIBLE_ERROR)
    costs += np.log1p(score_errors / _NEGLIGIBLE_ERROR)
    costs = np.where(reference.class_id[:, None] == port.class_id, costs, (costs + max_cost) / 2)
    num_unused = len(reference) - len(set(costs.argmin(axis=0).tolist()))
    num_unused += abs(uncompared_counts[0] - uncompared_counts[1])
    return float(costs.min(axis=0).sum() + unused_box_cost * num_unused)
