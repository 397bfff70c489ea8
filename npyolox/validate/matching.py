"""Pair expected detections with actual detections, regardless of their order.

This module tests whether two implementations produced the same detections, so it compares corners
and scores directly and does not use IoU. `assert_detections_close` relies on this module, and so do
the commands that check a user's implementation: ``npyolox compare`` and
``npyolox vectors --check``.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from npyolox._base.arrays import Array
from npyolox.detections import Detections
from npyolox.ops.nms.sweep import expand_ranges

# The distance between two detections is their box error in pixels, plus their score error times
# this weight. The value is chosen, not measured.
_SCORE_ERROR_WEIGHT = 10

# The box tolerances that `min_tolerance_to_match` tries in turn: 0.25, 1, 4, ... 16384 pixels.
_BOX_TOLERANCES_TO_TRY = 4.0 ** np.arange(-1, 8)


class Tolerance(NamedTuple):
    """The largest differences at which two detections still count as the same detection."""

    box: float  # in pixels, for each of x1, y1, x2 and y2
    score: float


class Matching(NamedTuple):
    """The result of `match_detections`: ``P`` pairs, and the detections that have no pair.

    Attributes:
        expected_index: ``[P]`` each pair's index into the expected detections.
        actual_index: ``[P]`` each pair's index into the actual detections.
        missing: The indices of the expected detections that are in no pair.
        extra: The indices of the actual detections that are in no pair.
        box_error: ``[P]`` each pair's largest difference in a box coordinate, in pixels.
        score_error: ``[P]`` each pair's difference in score.
    """

    expected_index: Array
    actual_index: Array
    missing: Array
    extra: Array
    box_error: Array
    score_error: Array

    @property
    def is_complete(self) -> bool:
        """Whether every expected detection and every actual detection is in a pair."""
        return len(self.missing) == 0 and len(self.extra) == 0

    @property
    def max_errors(self) -> Tolerance:
        """The largest box error and the largest score error of any pair, or 0 without pairs."""
        return Tolerance(
            box=float(self.box_error.max(initial=0)), score=float(self.score_error.max(initial=0))
        )


class _PossiblePairs(NamedTuple):
    """The pairs that are within the tolerance. A detection may be in several of these pairs."""

    expected_index: Array
    actual_index: Array
    box_error: Array
    score_error: Array


def match_detections(
    expected: Detections, actual: Detections, tolerance: tuple[float | Array, float | Array]
) -> Matching:
    """Pair detections that have the same class and differ by no more than the tolerance.

    Pairing is greedy: the closest pair is taken first, and each detection is used at most once. A
    detection with NaN in its box or score is never paired.

    Args:
        tolerance: The box tolerance in pixels, and the score tolerance. Each is either a number or
            an array with a value for each expected detection.
    """
    box_tolerance, score_tolerance = tolerance
    pairs = _find_possible_pairs(
        expected,
        actual,
        box_tolerances=np.full(len(expected), box_tolerance, np.float64),
        score_tolerances=np.full(len(expected), score_tolerance, np.float64),
    )
    distances = pairs.box_error + _SCORE_ERROR_WEIGHT * pairs.score_error
    closest_first = np.argsort(distances, kind="stable")

    # Until it is paired, each expected detection is missing and each actual detection is extra.
    is_missing = [True] * len(expected)
    is_extra = [True] * len(actual)
    accepted_pairs = []
    for pair_index, expected_index, actual_index in zip(
        closest_first.tolist(),
        pairs.expected_index[closest_first].tolist(),
        pairs.actual_index[closest_first].tolist(),
        strict=True,
    ):
        if is_missing[expected_index] and is_extra[actual_index]:
            is_missing[expected_index] = False
            is_extra[actual_index] = False
            accepted_pairs.append(pair_index)
    return Matching(
        expected_index=pairs.expected_index[accepted_pairs],
        actual_index=pairs.actual_index[accepted_pairs],
        missing=np.flatnonzero(is_missing),
        extra=np.flatnonzero(is_extra),
        box_error=pairs.box_error[accepted_pairs],
        score_error=pairs.score_error[accepted_pairs],
    )


def _find_possible_pairs(
    expected: Detections, actual: Detections, box_tolerances: Array, score_tolerances: Array
) -> _PossiblePairs:
    """Return every pair of the same class whose box and score errors are within the tolerances.

    Both tolerance arrays have a value for each expected detection.
    """
    expected_index, actual_index = _pair_by_left_edge(expected.xyxy, actual.xyxy, box_tolerances)

    # The score error is the absolute difference, divided by the expected score if that is above 1.
    # Such scores arise when `npyolox compare` simulates a bug, such as a missing sigmoid.
    expected_scores = expected.confidence[expected_index]
    score_difference = abs(expected_scores - actual.confidence[actual_index])
    score_error = score_difference / np.maximum(abs(expected_scores), 1)
    has_same_class = expected.class_id[expected_index] == actual.class_id[actual_index]
    has_close_score = score_error <= score_tolerances[expected_index]

    # Drop the pairs that fail these cheap tests before comparing all four box coordinates.
    is_plausible = has_same_class & has_close_score
    expected_index = expected_index[is_plausible]
    actual_index = actual_index[is_plausible]
    score_error = score_error[is_plausible]

    coordinate_errors = abs(expected.xyxy[expected_index] - actual.xyxy[actual_index])
    box_error = coordinate_errors.max(axis=1, initial=0)
    has_close_box = box_error <= box_tolerances[expected_index]
    return _PossiblePairs(
        expected_index[has_close_box],
        actual_index[has_close_box],
        box_error[has_close_box],
        score_error[has_close_box],
    )


def _pair_by_left_edge(
    expected_boxes: Array, actual_boxes: Array, box_tolerances: Array
) -> tuple[Array, Array]:
    """Return the expected and actual indices of all pairs whose x1 values are within the tolerance.

    Once the actual boxes are sorted by x1, the boxes that are close to an expected box form one
    contiguous range. A binary search finds that range, without comparing all pairs of boxes.
    """
    actual_lefts = actual_boxes[:, 0]
    left_to_right = actual_lefts.argsort()
    sorted_lefts = actual_lefts[left_to_right]
    expected_lefts = expected_boxes[:, 0].astype(np.float64)
    range_starts = sorted_lefts.searchsorted(expected_lefts - box_tolerances, side="left")
    range_stops = sorted_lefts.searchsorted(expected_lefts + box_tolerances, side="right")
    # List every position in every range. The index of a range is the index of its expected box.
    expected_index, sorted_position = expand_ranges(range_starts, range_stops)
    return expected_index, left_to_right[sorted_position]


def min_tolerance_to_match(expected: Detections, actual: Detections) -> Tolerance | None:
    """Return a tolerance that is just large enough to pair all the detections.

    The box tolerance is raised in steps, with no limit on the scores, until every detection is
    paired. The result holds the largest box error and the largest score error of those pairs. It is
    ``None`` if no tolerance helps, for example because the two sets do not have the same classes.
    """
    if not np.array_equal(np.sort(expected.class_id), np.sort(actual.class_id)):
        return None
    for box_tolerance in _BOX_TOLERANCES_TO_TRY:
        matching = match_detections(expected, actual, Tolerance(box=box_tolerance, score=np.inf))
        if matching.is_complete:
            return matching.max_errors
    return None
