"""Tests of `npyolox.testing`: the NMS check and the assertion on detections.

The NMS check reports a *departure* for each rule of NMS that the checked function breaks. A
departure has the rule's short ``name``, a minimal failing input (``example``) and a description
(``problem``). The argument ``examples`` is the number of random inputs that the check tries.
"""

import subprocess
import sys

import cv2
import numpy as np
import pytest

from npyolox import batched_nms, box_iou, nms
from npyolox.testing import assert_detections_close, check_nms, nms_departures

COLUMNS = ("x1", "y1", "x2", "y2", "score", "class")
DETECTIONS = np.array([[0, 0, 9, 9, 0.9, 1], [5, 5, 8, 8, 0.5, 0]])


def test_the_nms_functions_of_npyolox_pass_the_check():
    check_nms(nms, examples=30)
    check_nms(batched_nms, batched=True, examples=30)


def test_a_non_greedy_nms_is_reported_with_an_example_of_three_boxes():
    def non_greedy_nms(boxes, scores, threshold):
        """Drop each box that overlaps a better box, even if the better box is dropped too."""
        order = np.argsort(-scores, kind="stable")
        is_overlapping = box_iou(boxes[order], boxes[order]) > threshold
        overlaps_better_box = np.triu(is_overlapping, k=1).any(axis=0)
        return order[~overlaps_better_box]

    first_departure = nms_departures(non_greedy_nms)[0]
    assert first_departure.name == "greedy"
    # The mistake needs three boxes: the first suppresses the second, which overlaps the third.
    assert len(first_departure.example.boxes) == 3
    with pytest.raises(
        AssertionError, match="the function dropped a box that no kept box overlaps"
    ):
        check_nms(non_greedy_nms, examples=5)


def test_an_nms_whose_only_mistake_is_tie_breaking_gets_exactly_one_departure():
    def nms_preferring_higher_indices(boxes, scores, threshold):
        indices_from_end = nms(boxes[::-1], scores[::-1], threshold)
        return len(boxes) - 1 - indices_from_end

    (departure,) = nms_departures(nms_preferring_higher_indices, examples=30)
    assert departure.name == "ties"
    assert len(departure.example.boxes) == 2
    assert departure.problem.startswith("the function did not prefer the highest score")


def test_the_check_finds_that_opencv_suppresses_across_classes():
    # OpenCV keeps the classes apart by shifting each class's boxes by a different distance. With
    # negative coordinates, the shifted boxes of two classes can still overlap.
    def opencv_nms(boxes, scores, class_ids, threshold):
        top_lefts = boxes[:, :2]
        sizes = boxes[:, 2:] - top_lefts
        return cv2.dnn.NMSBoxesBatched(
            np.hstack([top_lefts, sizes]).tolist(),
            scores.tolist(),
            class_ids.tolist(),
            score_threshold=0,
            nms_threshold=threshold,
        )

    departures = nms_departures(opencv_nms, batched=True, examples=10)
    assert "classes" in [departure.name for departure in departures]
    # Every problem must be a sentence about the checked function.
    for departure in departures:
        assert departure.problem.startswith("the function ")


def test_assert_detections_close_accepts_any_order_and_empty_results():
    assert_detections_close(DETECTIONS[::-1], DETECTIONS)
    assert_detections_close([], [])


@pytest.mark.parametrize(
    ("column", "change", "expected_message"),
    [
        ("x1", 0.5, "box_tol=0.5"),
        ("score", 0.01, "score_tol=0.01"),
        ("class", 1, "no tolerance would pass"),
        ("y1", np.nan, "no tolerance would pass"),
    ],
)
def test_assert_detections_close_reports_the_tolerance_needed(column, change, expected_message):
    changed_detections = DETECTIONS.copy()
    changed_detections[:, COLUMNS.index(column)] += change
    with pytest.raises(AssertionError, match=expected_message):
        assert_detections_close(changed_detections, DETECTIONS)


def test_assert_detections_close_counts_a_duplicate_as_an_extra_detection():
    with_duplicate = DETECTIONS[[0, 0, 1]]
    with pytest.raises(AssertionError, match="0 missing and 1 extra"):
        assert_detections_close(with_duplicate, DETECTIONS)


def test_assert_detections_close_works_without_hypothesis_installed():
    script = (
        "import sys\n"
        "sys.modules['hypothesis'] = None  # This makes the import of Hypothesis fail.\n"
        "from npyolox.testing import assert_detections_close\n"
        "assert_detections_close([], [])"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_suggested_tolerance_is_rounded_up():
    expected = [[0, 0, 10, 10, 0.5, 0]]
    actual = [[0.1234, 0, 10, 10, 0.5, 0]]
    with pytest.raises(AssertionError, match=r"box_tol=0\.124,"):
        assert_detections_close(actual, expected)
