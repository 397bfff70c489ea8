"""The public functions for non-maximum suppression (NMS).

These functions check their arguments, leave out non-finite boxes and sort the rest by score.
`npyolox.ops.nms.greedy` then divides the sorted boxes into groups. A group consists of one kept
box, called its *leader*, and the boxes that the leader suppresses.
"""

from __future__ import annotations

import warnings
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from npyolox._base.arrays import Array, as_boxes, as_floats, as_fraction, check_one_per_box
from npyolox.errors import InputError
from npyolox.ops.nms.greedy import find_leaders, merge_groups

# Given at least this many scores, `argsort_by_score` converts them to integer keys, which sort
# faster. With fewer scores, the conversion is not worth its fixed cost. The value is chosen, not
# measured, and affects only speed.
_MIN_SCORES_FOR_KEY_SORT = 200
_FLOAT32_MAGNITUDE_MASK = 0x7FFF_FFFF  # This selects every bit except the sign.
_LOW_32_BITS_MASK = 0xFFFF_FFFF
# If any class id is above this limit, all ids are renumbered from 0. The search for overlapping
# boxes (`npyolox.ops.nms.sweep`) packs a class id and a coordinate into one float64, and the limit
# is chosen to leave enough precision for the coordinate.
_MAX_CLASS_ID = 65_535


class _GroupedBoxes(NamedTuple):
    """The result of NMS on the N finite boxes of an input, of which K are kept.

    Attributes:
        input_indices: ``[N]`` indices of the boxes in the caller's input, highest score first.
        sorted_boxes: ``[N, 4]`` corners of the boxes, highest score first.
        leaders: ``[N]`` index in ``sorted_boxes`` of the leader of each box.
        kept_indices: ``[K]`` indices in ``sorted_boxes`` of the kept boxes.
    """

    input_indices: Array
    sorted_boxes: Array
    leaders: Array
    kept_indices: Array


def nms(boxes: ArrayLike, scores: ArrayLike, iou_threshold: float) -> Array:
    """Run non-maximum suppression, and return the indices of the boxes that are kept.

    The boxes are visited from the highest score to the lowest. A box is kept unless its IoU with a
    box that was already kept is above ``iou_threshold``. If scores are equal, the box with the
    lower index is visited first. A box with a NaN or infinite corner or score is left out, with a
    ``RuntimeWarning``.

    Args:
        boxes: ``[N, 4]`` corners x1, y1, x2, y2, in any unit.
        scores: ``[N]`` scores, where higher is better.
        iou_threshold: A number from 0 to 1.

    Returns:
        ``[K]`` indices of the kept boxes, highest score first.
    """
    groups = _group_boxes(boxes, scores, iou_threshold)
    return groups.input_indices.take(groups.kept_indices)


def batched_nms(
    boxes: ArrayLike, scores: ArrayLike, class_ids: ArrayLike, iou_threshold: float
) -> Array:
    """Run `nms` separately for each class, so that a box suppresses only boxes of the same class.

    Args:
        boxes: ``[N, 4]`` corners x1, y1, x2, y2, in any unit.
        scores: ``[N]`` scores, where higher is better.
        class_ids: ``[N]`` class of each box, as numbers or strings.
        iou_threshold: A number from 0 to 1.

    Returns:
        ``[K]`` indices of the kept boxes of all classes, highest score first.
    """
    groups = _group_boxes(boxes, scores, iou_threshold, class_ids)
    return groups.input_indices.take(groups.kept_indices)


def weighted_nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    iou_threshold: float,
    *,
    class_ids: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Run `nms`, and average each kept box with the boxes that it suppressed.

    Args:
        boxes: ``[N, 4]`` corners x1, y1, x2, y2, in any unit.
        scores: ``[N]`` scores, where higher is better.
        iou_threshold: A number from 0 to 1.
        class_ids: ``[N]`` class of each box. If given, a box suppresses only boxes of its class.
        weights: ``[N]`` non-negative weight of each box in the average. The default is
            ``scores``. To match npyolox's own post-processing, pass the objectness.

    Returns:
        ``[K]`` indices of the kept boxes, highest score first, and their ``[K, 4]`` averaged
        corners.
    """
    box_weights = as_floats("weights", scores if weights is None else weights)
    groups = _group_boxes(boxes, scores, iou_threshold, class_ids, box_weights)
    sorted_weights = box_weights.take(groups.input_indices)
    if (sorted_weights < 0).any():
        raise InputError("weights must not be negative; if the scores are logits, pass weights=")
    merged_boxes = merge_groups(
        groups.sorted_boxes, groups.leaders, sorted_weights, groups.kept_indices
    )
    return groups.input_indices.take(groups.kept_indices), merged_boxes


def argsort_by_score(scores: Array) -> Array:
    """Return the indices that sort ``[N]`` scores from high to low, with ties in index order."""
    # Sorting the negated scores puts the highest score first. Unlike `-scores`, `0 - scores` maps
    # both 0.0 and -0.0 to the same bits, so the integer keys below treat those scores as a tie.
    negated_scores = 0 - scores
    if len(scores) < _MIN_SCORES_FOR_KEY_SORT or scores.dtype != np.float32:
        return negated_scores.argsort(kind="stable")

    # In NumPy, a plain sort of integers is several times faster than a stable argsort of floats. So
    # build a 64-bit integer key for each score, with the negated score in the high half and the
    # index in the low half. Sorting the keys orders them by score first and by index second.
    #
    # Read as signed integers, the bits of positive floats are already in numeric order, but those
    # of negative floats are in reverse order. Inverting the magnitude bits of the negative floats
    # corrects their order.
    float_bits = negated_scores.view(np.int32).astype(np.int64)
    ordered_bits = np.where(float_bits < 0, float_bits ^ _FLOAT32_MAGNITUDE_MASK, float_bits)
    keys: Array = (ordered_bits << 32) | np.arange(len(scores))
    keys.sort()
    return keys & _LOW_32_BITS_MASK


def warn_non_finite(box_count: int) -> None:
    """Warn that boxes were left out because they contain NaN or infinite values."""
    message = f"left out {box_count} box(es) with NaN or infinite values"
    # In a call from `nms`, stacklevel=4 skips this function, `_group_boxes` and `nms`, so that the
    # warning points to the user's line.
    warnings.warn(message, RuntimeWarning, stacklevel=4)


def _group_boxes(
    boxes: ArrayLike,
    scores: ArrayLike,
    iou_threshold: float,
    class_ids: ArrayLike | None = None,
    weights: Array | None = None,
) -> _GroupedBoxes:
    """Check the arguments of a public function, sort the finite boxes by score, and group them."""
    boxes = as_boxes("boxes", boxes)
    box_count = len(boxes)
    scores = check_one_per_box("scores", as_floats("scores", scores), box_count)
    iou_threshold = as_fraction("iou_threshold", iou_threshold)

    is_finite = np.isfinite(scores)
    if weights is not None:
        check_one_per_box("weights", weights, box_count)
        is_finite &= np.isfinite(weights)
    # Checking the whole array is faster than checking each box, and is nearly always enough.
    if not np.isfinite(boxes).all():
        is_finite &= np.isfinite(boxes).all(axis=1)

    input_indices = argsort_by_score(scores)
    if not is_finite.all():
        input_indices = input_indices[is_finite[input_indices]]
        warn_non_finite(box_count - len(input_indices))

    sorted_class_ids = None
    if class_ids is not None:
        class_ids = check_one_per_box("class_ids", np.asarray(class_ids), box_count)
        sorted_class_ids = _to_small_integers(class_ids).take(input_indices)
    sorted_boxes = boxes.take(input_indices, axis=0)
    leaders = find_leaders(sorted_boxes, iou_threshold, sorted_class_ids)
    (kept_indices,) = (leaders == np.arange(len(leaders))).nonzero()
    return _GroupedBoxes(input_indices, sorted_boxes, leaders, kept_indices)


def _to_small_integers(class_ids: Array) -> Array:
    """Convert class ids of any type, such as names or 64-bit keys, to small integers from 0 up."""
    is_integer = class_ids.dtype.kind in "iu"
    if is_integer and class_ids.min(initial=0) >= 0 and class_ids.max(initial=0) <= _MAX_CLASS_ID:
        return class_ids.astype(np.intp)
    _, renumbered_ids = np.unique(class_ids, return_inverse=True)
    return renumbered_ids
