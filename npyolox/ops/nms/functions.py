"""Non-maximum suppression for boxes in any order. The rule itself is in `greedy`."""

from __future__ import annotations

import warnings

import numpy as np
from numpy.typing import ArrayLike

from npyolox._base.arrays import Array, as_boxes, as_floats, as_fraction, check_one_per_box
from npyolox.errors import InputError
from npyolox.ops.nms.greedy import find_leaders, merge_groups


def nms(boxes: ArrayLike, scores: ArrayLike, iou_threshold: float) -> Array:
    """Keep each box that no better kept box overlaps by more than ``iou_threshold``.

    Of equal scores the lower index wins. A box with a NaN or infinite corner or score is left
    out, with a ``RuntimeWarning``.

    Args:
        boxes: ``[N, 4]`` corners x1, y1, x2, y2, in any unit.
        scores: ``[N]``; higher is better.
        iou_threshold: From 0 to 1.

    Returns:
        ``[K]`` indices of the kept boxes, best first.
    """
    order, _, _, kept = _group(boxes, scores, iou_threshold, None)
    return order.take(kept)


def batched_nms(
    boxes: ArrayLike, scores: ArrayLike, class_ids: ArrayLike, iou_threshold: float
) -> Array:
    """Run `nms` within each of the ``[N]`` ``class_ids``. Return ``[K]`` indices, best first."""
    order, _, _, kept = _group(boxes, scores, iou_threshold, class_ids)
    return order.take(kept)


def weighted_nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    iou_threshold: float,
    *,
    class_ids: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Keep the boxes that `nms` keeps, and average each with those that it suppressed.

    Args:
        boxes: ``[N, 4]`` corners x1, y1, x2, y2, in any unit.
        scores: ``[N]``; higher is better.
        iou_threshold: From 0 to 1.
        class_ids: ``[N]``; boxes are grouped within a class only.
        weights: ``[N]``, none negative. The scores by default; YOLOX uses objectness.

    Returns:
        ``[K]`` indices of the leaders, best first, and their ``[K, 4]`` merged boxes.
    """
    shares = as_floats("weights", scores if weights is None else weights)
    order, ranked, leaders, kept = _group(boxes, scores, iou_threshold, class_ids, shares)
    shares = shares.take(order)
    if (shares < 0).any():
        raise InputError("weights must not be negative; if the scores are logits, pass weights=")
    return order.take(kept), merge_groups(ranked, leaders, shares, kept)


def argsort_by_score(scores: Array) -> Array:
    """Return the ``[N]`` order of falling score; among equals, of rising index."""
    falling = 0 - scores  # unlike -scores, this makes one zero of 0.0 and -0.0
    if len(scores) < 200 or scores.dtype != np.float32:
        return falling.argsort(kind="stable")
    # Several times faster: sort 64-bit keys made of the score's bits and the index.
    bits = falling.view(np.int32).astype(np.int64)
    keys: Array = np.where(bits < 0, bits ^ 0x7FFFFFFF, bits) << 32 | np.arange(len(scores))
    keys.sort()
    return keys & 0xFFFFFFFF


def warn_non_finite(count: int) -> None:
    """Announce that boxes were left out."""
    message = f"left out {count} box(es) with NaN or infinite values"
    warnings.warn(message, RuntimeWarning, stacklevel=4)


def _group(
    boxes: ArrayLike,
    scores: ArrayLike,
    iou_threshold: float,
    class_ids: ArrayLike | None,
    weights: Array | None = None,
) -> tuple[Array, Array, Array, Array]:
    """Return the order by score and, in that order, the boxes, their leaders and the kept."""
    corners = as_boxes("boxes", boxes).T
    count = corners.shape[1]
    ranking = check_one_per_box("scores", as_floats("scores", scores), count)
    threshold = as_fraction("iou_threshold", iou_threshold)

    finite = np.isfinite(ranking)
    if weights is not None:
        finite &= np.isfinite(check_one_per_box("weights", weights, count))
    if not np.isfinite(corners).all():
        finite &= np.isfinite(corners).all(0)
    order = argsort_by_score(ranking)
    if not finite.all():
        order = order[finite[order]]
        warn_non_finite(count - len(order))

    classes = None
    if class_ids is not None:
        classes = _small_ids(check_one_per_box("class_ids", np.asarray(class_ids), count)).take(
            order
        )
    ranked = corners.T.take(order, 0)
    leaders = find_leaders(ranked, threshold, classes)
    return order, ranked, leaders, (leaders == np.arange(len(order))).nonzero()[0]


def _small_ids(labels: Array) -> Array:
    """Number any labels, such as names or 64-bit keys, from 0."""
    if labels.dtype.kind in "iu" and labels.min(initial=0) >= 0 and labels.max(initial=0) < 2**16:
        return labels.astype(np.intp)
    return np.unique(labels, return_inverse=True)[1]
