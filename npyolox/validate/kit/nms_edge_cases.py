"""Small NMS inputs, each of which tests one rule that implementations often get wrong.

`npyolox.validate.kit.nms_cases` turns these inputs into test cases for implementations in any
language, and `npyolox.testing.check_nms` runs a user's Python function on the same inputs.
"""

from __future__ import annotations

from math import inf, nan
from typing import NamedTuple

import numpy as np

from npyolox._base.arrays import Array


class NmsInput(NamedTuple):
    """The arguments of one call to NMS."""

    boxes: Array  # [N, 4] x1, y1, x2, y2
    scores: Array  # [N]
    iou_threshold: float
    class_ids: Array | None = None  # [N], or None if all the boxes have the same class


class NmsEdgeCase(NamedTuple):
    """A rule of NMS in words, and an input that tests the rule."""

    rule: str
    nms_input: NmsInput


def _edge_case(
    rule: str,
    boxes: list[list[float]],
    iou_threshold: float,
    scores: list[float] | None = None,
    class_ids: list[int] | None = None,
    dtype: str = "float32",
) -> NmsEdgeCase:
    """Build an edge case from lists. By default the scores fall from the first box to the last."""
    if scores is None:
        scores = np.linspace(0.9, 0.5, len(boxes)).tolist()
    nms_input = NmsInput(
        boxes=np.array(boxes, dtype).reshape(-1, 4),
        scores=np.array(scores, dtype),
        iou_threshold=iou_threshold,
        class_ids=None if class_ids is None else np.array(class_ids),
    )
    return NmsEdgeCase(rule, nms_input)


_SQUARE: list[float] = [0, 0, 10, 10]

NMS_EDGE_CASES = {
    # The IoU of these boxes is 0.43, but it would be 0.47 with 1 added to widths and heights.
    "plain-iou": _edge_case(
        "IoU does not add 1 to widths and heights",
        boxes=[_SQUARE, [4, 0, 14, 10]],
        iou_threshold=0.45,
    ),
    # These boxes, given as fractions of the image size, do not overlap. An implementation that adds
    # 1 pixel to widths and heights would find an IoU of 0.57.
    "normalised": _edge_case(
        "boxes may be in any unit",
        boxes=[[0.1, 0.1, 0.2, 0.2], [0.4, 0.1, 0.5, 0.2]],
        iou_threshold=0.45,
    ),
    # In the next three cases the IoU of the two boxes equals the threshold.
    "at-threshold": _edge_case(
        "a box is suppressed only if its IoU is above the threshold",
        boxes=[_SQUARE, [0, 0, 10, 5]],
        iou_threshold=0.5,
    ),
    # In float32, 0.3 and 0.4 both round up slightly. A float32 IoU of 0.3 or 0.4 would therefore
    # seem to be above the threshold if the threshold were left in float64.
    "at-threshold-0.3": _edge_case(
        "the threshold is rounded to the boxes' precision",
        boxes=[_SQUARE, [0, 0, 10, 3]],
        iou_threshold=0.3,
    ),
    "at-threshold-0.4": _edge_case(
        "the threshold is rounded to the boxes' precision",
        boxes=[_SQUARE, [0, 0, 10, 4]],
        iou_threshold=0.4,
    ),
    # The IoU is above the threshold for neighbouring boxes, but not for the first and the third.
    "chain": _edge_case(
        "a suppressed box does not suppress other boxes",
        boxes=[_SQUARE, [3, 0, 13, 10], [6, 0, 16, 10]],
        iou_threshold=0.45,
    ),
    # This case has many boxes, because an unstable sort often keeps the order of a short list.
    "ties": _edge_case(
        "among equal scores, the box with the lowest index is kept",
        boxes=[_SQUARE] * 40,
        iou_threshold=0.5,
        scores=[0.5] * 40,
    ),
    # Many implementations keep the classes apart by adding (class id * largest coordinate) to a
    # box. Here that adds 415 to the second box, whose corner at -36 then lands next to the first
    # box's corner at 380, so the two boxes overlap.
    "classes": _edge_case(
        "boxes of different classes never suppress each other",
        boxes=[[380, 380, 415, 415], [-36, -36, 2, 2]],
        iou_threshold=0.45,
        class_ids=[0, 1],
    ),
    # The area of these boxes, 90,000, overflows float16.
    "half-precision": _edge_case(
        "IoU is computed in float32 or wider",
        boxes=[[0, 0, 300, 300], [5, 5, 305, 305]],
        iou_threshold=0.5,
        dtype="float16",
    ),
    "degenerate": _edge_case(
        "an empty or inverted box overlaps nothing",
        boxes=[[5, 5, 5, 5], [5, 5, 5, 5], [10, 10, 0, 0], _SQUARE],
        iou_threshold=0.45,
    ),
    "threshold-one": _edge_case(
        "a threshold of 1 keeps every box", boxes=[_SQUARE, _SQUARE], iou_threshold=1.0
    ),
    "non-finite-box": _edge_case(
        "a box with a NaN or infinite corner is left out, and does not affect other boxes",
        boxes=[[nan, 0, 10, 10], [0, 0, inf, 10], _SQUARE, [20, 0, 30, 10]],
        iou_threshold=0.5,
    ),
    "non-finite-score": _edge_case(
        "a box with a NaN or infinite score is left out, and does not affect other boxes",
        boxes=[_SQUARE] * 3,
        iou_threshold=0.5,
        scores=[nan, inf, 0.5],
    ),
    "empty": _edge_case("an input with no boxes gives no indices", boxes=[], iou_threshold=0.5),
    "threshold-45": _edge_case(
        "a threshold outside 0..1 is an error", boxes=[_SQUARE], iou_threshold=45
    ),
    "threshold-negative": _edge_case(
        "a threshold outside 0..1 is an error", boxes=[_SQUARE], iou_threshold=-1
    ),
    "threshold-nan": _edge_case(
        "a threshold outside 0..1 is an error", boxes=[_SQUARE], iou_threshold=nan
    ),
}
