"""`postprocess` and `decode_outputs` turn known raw values into the right boxes and classes.

A level is the grid of anchors at one stride, and the finest level has stride 8. A layout is an
arrangement of a model's outputs. `in_both_layouts` runs a test twice: with one map per level, and
with one row per anchor (the ``megvii`` layout).

``make_maps(input_shape, {anchor index: values})`` makes the maps of a model with three classes, in
which only the given anchors hold an object. `make_anchor` gives an anchor's raw values, by default
for a confident box of class 0 that fills its cell. tx and ty are the offset of the box's centre
from the cell's top-left corner, and tw and th are the logarithms of its size, all in cells.
"""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from planted_outputs import (
    BOX,
    NMS_CLASS_ID_COLUMN,
    OBJECTNESS,
    in_both_layouts,
    make_anchor,
    make_maps,
    to_megvii_layout,
)

from npyolox import InputError, decode_outputs, non_max_suppression, postprocess

# At an input size of 640, the finest level has 80 columns, so this anchor is in row 2, column 1.
ANCHOR_AT_640 = 161
CELL_XYXY_AT_640 = [8, 16, 16, 24]  # the corners of that anchor's cell, in pixels


@given(
    level=st.integers(0, 3),
    relative_x=st.floats(0, 0.99),
    relative_y=st.floats(0, 0.99),
    box_width=st.floats(1, 500),
    box_height=st.floats(1, 500),
)
def test_decoding_recovers_an_encoded_box(level, relative_x, relative_y, box_width, box_height):
    height, width = 128, 192
    strides = (8, 16, 32, 64)
    centre_x = relative_x * width
    centre_y = relative_y * height
    expected_cxcywh = [centre_x, centre_y, box_width, box_height]

    # Encode the box in the anchor of the cell that contains its centre.
    stride = strides[level]
    column = int(centre_x // stride)
    row = int(centre_y // stride)
    anchors_in_finer_levels = sum(height * width // finer**2 for finer in strides[:level])
    anchor_index = anchors_in_finer_levels + row * (width // stride) + column
    anchor = make_anchor(
        tx=centre_x / stride - column,
        ty=centre_y / stride - row,
        tw=np.log(box_width / stride),
        th=np.log(box_height / stride),
    )
    maps = make_maps((height, width), {anchor_index: anchor}, strides)

    relative_cxcywh = decode_outputs(maps, (height, width))[0, anchor_index, BOX]
    cxcywh = relative_cxcywh * (width, height, width, height)
    np.testing.assert_allclose(cxcywh, expected_cxcywh, atol=1e-3)

    for outputs in (maps, to_megvii_layout(maps)):
        (detections,) = postprocess(outputs, (height, width))
        assert len(detections) == 1
        x1, y1, x2, y2 = detections.xyxy[0]
        cxcywh = [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1]
        np.testing.assert_allclose(cxcywh, expected_cxcywh, atol=1e-3)


@in_both_layouts
def test_a_box_that_fills_its_cell_gets_the_corners_of_the_cell(to_layout):
    maps = make_maps((640, 640), {ANCHOR_AT_640: make_anchor()})
    (detections,) = postprocess(to_layout(maps), (640, 640))
    assert detections.xyxy.tolist() == [CELL_XYXY_AT_640]
    assert detections.anchor_index.tolist() == [ANCHOR_AT_640]


@in_both_layouts
def test_anchors_are_numbered_row_by_row_in_a_non_square_input(to_layout):
    # The finest level has 8 rows and 12 columns, so anchor 8 is still in the first row.
    maps = make_maps((64, 96), {8: make_anchor(tx=0, ty=0)})
    (detections,) = postprocess(to_layout(maps), (64, 96))
    assert detections.xyxy.tolist() == [[60, -4, 68, 4]]  # an 8x8 box centred on (8 * 8, 0)


@pytest.mark.parametrize("encoding", ["normalized", "cxcywh", "xyxy"])
def test_decoded_boxes_are_not_decoded_again(encoding):
    # `decode_outputs` gives the "normalized" encoding: cx, cy, w, h as fractions of the input size.
    rows = decode_outputs(make_maps((640, 640), {ANCHOR_AT_640: make_anchor()}), 640)
    if encoding != "normalized":
        rows[..., BOX] *= 640
    if encoding == "xyxy":
        centres, sizes = np.split(rows[..., BOX], 2, axis=-1)
        rows[..., BOX] = np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=-1)

    (detections,) = postprocess([rows], 640)
    np.testing.assert_allclose(detections.xyxy, [CELL_XYXY_AT_640], atol=1e-4)


def test_rows_with_an_object_at_every_anchor_are_not_mistaken_for_the_scrambled_layout():
    # The layout named "scrambled" has the same shape as one row per anchor, but stores the values
    # channel by channel. `postprocess` must tell the two apart by the values, even when the outputs
    # have no background.
    num_anchors = 84  # at an input size of 64
    car_channel = 5 + 2  # The classes start at channel 5, and "car" is class 2 of COCO's 80.
    rows = np.zeros((1, num_anchors, 85), np.float32)
    rows[..., OBJECTNESS] = 0.9
    rows[..., car_channel] = 0.9
    (detections,) = postprocess([rows], 64, iou=1)  # At iou=1, NMS keeps every box.
    assert detections.class_name.tolist() == ["car"] * num_anchors


def test_a_score_slightly_above_1_is_still_read_as_a_probability():
    rows = decode_outputs(make_maps((64, 64), {9: make_anchor()}), 64)
    rows[0, 9, OBJECTNESS] = 1.0000001
    (detections,) = postprocess([rows], 64)
    assert len(detections) == 1


def test_the_number_of_classes_is_read_from_the_output_shape():
    anchor_of_class_2 = make_anchor(tx=0, ty=0, classes=(-9, -9, 9))
    outputs = to_megvii_layout(make_maps((416, 416), {0: anchor_of_class_2}))
    assert outputs[0].shape == (1, 3549, 8)
    (detections,) = postprocess(outputs, 416)
    assert detections.class_name.tolist() == ["2"]  # A class without a name is named by its id.
    with pytest.raises(InputError, match=r"2 class names.*3 classes"):
        postprocess(outputs, 416, names=["a", "b"])


@in_both_layouts
def test_extreme_logits_give_finite_boxes(to_layout):
    # A box side is exp(tw) or exp(th) cells long, and exp(89) already overflows float32.
    huge_box = make_anchor(tx=0, ty=0, tw=89, th=1000, objectness=1000, classes=(1000, -1000, 0))
    box_without_height = make_anchor(tx=0, ty=0, tw=89, th=-1000)
    maps = make_maps((64, 64), {0: huge_box, 1: box_without_height})

    (detections,) = postprocess(to_layout(maps), 64)
    assert len(detections) == 2
    assert np.isfinite(detections.xyxy).all()
    (table,) = non_max_suppression(decode_outputs(maps, 64))
    assert np.isfinite(table).all()


def test_the_lowest_class_id_is_chosen_when_probabilities_are_equal():
    # In float32, the sigmoid of each of these logits is exactly 1.
    maps = make_maps((64, 64), {0: make_anchor(classes=(17, 18, 20))})
    (table,) = non_max_suppression(decode_outputs(maps, 64))
    assert table[:, NMS_CLASS_ID_COLUMN].tolist() == [0]
    for outputs in (maps, to_megvii_layout(maps)):
        (detections,) = postprocess(outputs, 64)
        assert detections.class_id.tolist() == [0]
