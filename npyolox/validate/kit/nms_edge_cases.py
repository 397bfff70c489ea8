"""Small NMS inputs that break other implementations, shared by the kit and the NMS check."""

from __future__ import annotations

from math import inf, nan
from typing import NamedTuple

import numpy as np

from npyolox._base.arrays import Array


class NmsInput(NamedTuple):
    """``[N, 4]`` corners, ``[N]`` scores, the IoU threshold and, optionally, ``[N]`` classes."""

    boxes: Array
    scores: Array
    iou_threshold: float
    class_ids: Array | None = None


def _case(
    boxes: list[list[float]],
    threshold: float,
    scores: list[float] | None = None,
    classes: list[int] | None = None,
    dtype: str = "float32",
) -> NmsInput:
    ranking = np.linspace(0.9, 0.5, len(boxes)) if scores is None else scores
    corners = np.array(boxes, dtype).reshape(-1, 4)
    return NmsInput(
        corners, np.array(ranking, dtype), threshold, None if classes is None else np.array(classes)
    )


_TEN: list[float] = [0, 0, 10, 10]

# name: (the rule, an input that shows it)
NMS_EDGE_CASES = {
    "plain-iou": ("IoU has no +1", _case([_TEN, [4, 0, 14, 10]], 0.45)),
    "normalised": (
        "boxes may be in any unit",
        _case([[0.1, 0.1, 0.2, 0.2], [0.4, 0.1, 0.5, 0.2]], 0.45),
    ),
    "at-threshold": (
        "only an IoU above the threshold suppresses",
        _case([_TEN, [0, 0, 10, 5]], 0.5),
    ),
    "at-threshold-0.3": (
        "the threshold is rounded to the boxes' precision",
        _case([_TEN, [0, 0, 10, 3]], 0.3),
    ),
    "at-threshold-0.4": (
        "the threshold is rounded to the boxes' precision",
        _case([_TEN, [0, 0, 10, 4]], 0.4),
    ),
    "chain": (
        "a suppressed box suppresses nothing",
        _case([_TEN, [3, 0, 13, 10], [6, 0, 16, 10]], 0.45),
    ),
    "ties": ("of equal scores the lower index wins", _case([_TEN] * 40, 0.5, [0.5] * 40)),
    "classes": (
        "classes never suppress each other",
        _case([[380, 380, 415, 415], [-36, -36, 2, 2]], 0.45, classes=[0, 1]),
    ),
    "half-precision": (
        "IoU is computed in float32 or wider",
        _case([[0, 0, 300, 300], [5, 5, 305, 305]], 0.5, dtype="float16"),
    ),
    "degenerate": (
        "an empty or inverted box overlaps nothing",
        _case([[5, 5, 5, 5], [5, 5, 5, 5], [10, 10, 0, 0], _TEN], 0.45),
    ),
    "threshold-one": ("a threshold of 1 keeps everything", _case([_TEN, _TEN], 1.0)),
    "non-finite-box": (
        "a NaN or infinite box is left out and harms no other",
        _case([[nan, 0, 10, 10], [0, 0, inf, 10], _TEN, [20, 0, 30, 10]], 0.5),
    ),
    "non-finite-score": (
        "a NaN or infinite score is left out and harms no other",
        _case([_TEN] * 3, 0.5, [nan, inf, 0.5]),
    ),
    "empty": ("no boxes give no indices", _case([], 0.5)),
    "threshold-45": ("a threshold outside 0..1 is an error", _case([_TEN], 45)),
    "threshold-negative": ("a threshold outside 0..1 is an error", _case([_TEN], -1)),
    "threshold-nan": ("a threshold outside 0..1 is an error", _case([_TEN], nan)),
}
