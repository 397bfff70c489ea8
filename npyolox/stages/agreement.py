"""Measure the *agreement*, from 0 to 1, between two sets of detections of the same photos.

Every box has a weight that grows with its confidence, and the agreement is the share of the total
weight that has a match in the other set. The measure needs no ground-truth labels. npyolox uses it
to compare a quantised model with the float model, faster settings with the original settings, and
a user's implementation with npyolox itself.

`agreement_over_photos` takes the detections of all the photos at once. To work on one photo at a
time instead, call `agreement_sums` for each photo, add up the results, and pass the total to
`agreement`.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from npyolox._base.arrays import Array
from npyolox.detections import Detections
from npyolox.ops.boxes import box_iou

# These three values follow COCO's AP, which scores the 100 most confident boxes of a photo at IoU
# thresholds from 0.5 to 0.95.
_MAX_BOXES_PER_PHOTO = 100
_NO_CREDIT_IOU = 0.5
_IOU_RANGE_TO_FULL_CREDIT = 0.45  # A match gets full credit at IoU 0.5 + 0.45 = 0.95.


def agreement_over_photos(
    first_results: Iterable[Detections], second_results: Iterable[Detections]
) -> float:
    """Return the agreement, from 0 to 1, of two lists that hold a `Detections` per photo."""
    sums_per_photo = [
        agreement_sums(first, second)
        for first, second in zip(first_results, second_results, strict=True)
    ]
    return agreement(np.sum(sums_per_photo, axis=0))


def agreement_sums(first: Detections, second: Detections) -> Array:
    """Return ``[matched weight, total weight]`` for two sets of detections of one photo.

    The weight of a box is its squared confidence, and the total weight is the sum over both sets.
    Two boxes of the same class, one from each set, match if neither has a higher IoU with another
    box of that class in the opposite set. A match earns a credit, which rises linearly from 0 at
    IoU 0.5 to 1 at IoU 0.95, and adds ``2 * credit * the smaller of its two weights`` to the
    matched weight.
    """
    first = _keep_most_confident(first)
    second = _keep_most_confident(second)
    first_weights = _box_weights(first)
    second_weights = _box_weights(second)
    total_weight = first_weights.sum() + second_weights.sum()
    if len(first) == 0 or len(second) == 0:
        return np.array([0.0, total_weight])

    is_same_class = first.class_id[:, None] == second.class_id
    iou = box_iou(first.xyxy, second.xyxy) * is_same_class  # [len(first), len(second)]
    first_indices = np.arange(len(first))
    best_in_second = iou.argmax(axis=1)  # for each box of the first set
    best_in_first = iou.argmax(axis=0)  # for each box of the second set
    # A box of the first set is matched if its best partner chooses it in return.
    is_match = best_in_first[best_in_second] == first_indices

    best_iou = iou[first_indices, best_in_second]
    credit = ((best_iou - _NO_CREDIT_IOU) / _IOU_RANGE_TO_FULL_CREDIT).clip(0, 1) * is_match
    smaller_weights = np.minimum(first_weights, second_weights[best_in_second])
    matched_weight = (2 * credit) @ smaller_weights  # A match consists of 2 boxes.
    return np.array([matched_weight, total_weight])


def agreement(sums: Array) -> float:
    """Return the agreement, from 0 to 1, given `agreement_sums` added up over all photos.

    Two empty sets of detections agree completely.
    """
    matched_weight, total_weight = sums
    if total_weight == 0:
        return 1.0
    return min(float(matched_weight / total_weight), 1.0)


def _keep_most_confident(detections: Detections) -> Detections:
    if len(detections) <= _MAX_BOXES_PER_PHOTO:
        return detections
    most_confident_first = np.argsort(-detections.confidence, kind="stable")
    return detections[most_confident_first[:_MAX_BOXES_PER_PHOTO]]


def _box_weights(detections: Detections) -> Array:
    """Return the ``[N]`` squared confidences, limited to 0..1. A NaN confidence counts as 0."""
    weights: Array = np.nan_to_num(detections.confidence).clip(0, 1) ** 2.0
    return weights
