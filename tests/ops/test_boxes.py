"""Tests of `box_iou`, including unusual boxes. A box is x1, y1, x2, y2.

`npyolox.reference` is the plain, unoptimised implementation that the results must match.
"""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import npyolox.testing
from npyolox import InputError, box_iou, nms, reference

# The arrays include negative coordinates, empty boxes and inverted boxes (x2 < x1 or y2 < y1).
ANY_BOXES = npyolox.testing.boxes(lowest=-12, min_side=-2)


@given(ANY_BOXES, ANY_BOXES)
def test_iou_is_symmetric_bounded_and_matches_the_reference(boxes1, boxes2):
    ious = box_iou(boxes1, boxes2)
    assert ious.shape == (len(boxes1), len(boxes2))
    assert (ious >= 0).all()
    assert (ious <= 1).all()
    np.testing.assert_array_equal(ious, box_iou(boxes2, boxes1).T)
    expected = [reference.iou(box1, box2) for box1 in boxes1.tolist() for box2 in boxes2.tolist()]
    np.testing.assert_allclose(ious.ravel(), expected, rtol=1e-6)


@given(boxes=ANY_BOXES, shift=st.floats(-1e3, 1e3), scale=st.floats(1e-3, 1e3))
def test_iou_is_unchanged_when_all_boxes_are_shifted_and_scaled(boxes, shift, scale):
    moved_boxes = (boxes.astype(np.float64) + shift) * scale
    np.testing.assert_allclose(box_iou(moved_boxes, moved_boxes), box_iou(boxes, boxes), atol=1e-6)


def test_a_large_iou_matrix_equals_the_matrix_computed_row_by_row():
    # 400 x 400 IoUs are so many that `box_iou` computes them in several blocks of rows.
    top_lefts = np.random.default_rng(0).uniform(0, 50, (400, 2))
    boxes = np.hstack([top_lefts, top_lefts + 20])
    expected = [box_iou([box], boxes)[0] for box in boxes]
    np.testing.assert_array_equal(box_iou(boxes, boxes), expected)


@pytest.mark.parametrize(
    "invalid_box",
    [
        pytest.param([5, 5, 5, 5], id="empty"),
        pytest.param([9, 9, 0, 0], id="inverted"),
        pytest.param([np.nan, 0, 9, 9], id="nan"),
        pytest.param([0, 0, np.inf, 9], id="infinite"),
    ],
)
def test_an_invalid_box_overlaps_nothing_including_itself(invalid_box):
    assert box_iou([invalid_box], [invalid_box, [0, 0, 10, 10]]).tolist() == [[0, 0]]


def test_areas_do_not_overflow_for_float16_or_uint8_boxes():
    # An area of 300 x 300 is above 65504, the largest float16.
    float16_boxes = np.float16([[0, 0, 300, 300], [5, 5, 305, 305]])
    assert box_iou(float16_boxes, float16_boxes)[0, 1] == pytest.approx(0.936, abs=1e-3)
    uint8_boxes = np.uint8([[0, 0, 200, 200], [0, 0, 200, 100]])
    assert box_iou(uint8_boxes, uint8_boxes)[0, 1] == 0.5


def test_the_error_for_a_wrong_shape_names_the_argument():
    with pytest.raises(InputError, match=r"boxes2 must have shape \[N, 4\], got \[1, 5\]"):
        box_iou([], [[1, 2, 3, 4, 5]])


@pytest.mark.parametrize(
    ("huge_side", "dtype"), [(1e25, "float32"), (1e38, "float32"), (1e300, "float64")]
)
def test_iou_and_nms_are_correct_when_huge_and_small_boxes_are_mixed(huge_side, dtype):
    huge_boxes = [[0, 0, huge_side, huge_side], [0, 0, huge_side, huge_side / 2]]
    small_boxes = [[0, 0, 9, 9], [0, 0, 9, 8]]
    boxes = np.array(huge_boxes + small_boxes, dtype)
    ious = box_iou(boxes, boxes)
    np.testing.assert_allclose(ious[0, 1], 0.5, rtol=1e-6)
    np.testing.assert_allclose(ious[2, 3], 8 / 9, rtol=1e-6)
    assert nms(boxes, scores=[4, 3, 2, 1], iou_threshold=0.4).tolist() == [0, 2]
