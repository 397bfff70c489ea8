"""How well two sets of detections agree, without labels."""

from __future__ import annotations

import numpy as np

from npyolox._base.arrays import Array
from npyolox.detections import Detections
from npyolox.ops.boxes import box_iou

_COMPARED = 100  # the best boxes of a photo, as in COCO's AP


def agreement_sums(one: Detections, other: Detections) -> Array:
    """Return ``[2]``: the weight that two results of a photo share, and their whole weight.

    A box weighs its squared confidence. Two of one class that are each other's best overlap share
    the lesser weight, in full from IoU 0.95 and not at all below 0.5: the range of COCO's AP.
    """
    one, other = (_best(found) for found in (one, other))
    weights = [np.nan_to_num(found.confidence).clip(0, 1) ** 2.0 for found in (one, other)]
    total = weights[0].sum() + weights[1].sum()
    if not len(one) or not len(other):
        return np.array([0.0, total])
    overlaps = box_iou(one.xyxy, other.xyxy) * (one.class_id[:, None] == other.class_id)
    rows, partners = np.arange(len(one)), overlaps.argmax(1)
    mutual = overlaps.argmax(0)[partners] == rows
    credit = ((overlaps[rows, partners] - 0.5) / 0.45).clip(0, 1) * mutual
    return np.array([2 * credit @ np.minimum(weights[0], weights[1][partners]), total])


def agreement(sums: Array) -> float:
    """Turn `agreement_sums`, added up over photos, into a score from 0 to 1."""
    return min(float(sums[0] / sums[1]), 1.0) if sums[1] else 1.0


def _best(found: Detections) -> Detections:
    if len(found) <= _COMPARED:
        return found
    return found[np.argsort(-found.confidence, kind="stable")[:_COMPARED]]
