"""`postprocess` reports invalid arguments and broken model outputs with a helpful message.

``make_maps(input_shape, {anchor index: values})`` makes outputs in which only the given anchors
hold an object. A *layout* is an arrangement of such outputs in tensors. `in_both_layouts` runs a
test twice: with one map per stride (``heads``), and with one row per anchor (``megvii``). By
default, `make_anchor` gives a confident box that fills its cell; ``tx`` shifts the box, in cells.
"""

import numpy as np
import pytest
from planted_outputs import in_both_layouts, make_anchor, make_maps, to_heads_layout

from npyolox import (
    InputError,
    Letterbox,
    ModelError,
    decode_outputs,
    non_max_suppression,
    postprocess,
)
from npyolox.stages.final_tables import FINAL_COLUMNS


@in_both_layouts
@pytest.mark.parametrize(
    ("wrong_size", "message"), [(640, r"\(416, 416\) would fit"), (1080, r"\(1088, 1088\)")]
)
def test_the_error_for_a_wrong_input_size_suggests_a_valid_size(to_layout, wrong_size, message):
    # For 640, the error names the size that the outputs were made for. 1080 is not a multiple of
    # 32, so the error names the next multiple.
    outputs = to_layout(make_maps((416, 416), {}))
    with pytest.raises(InputError, match=message):
        postprocess(outputs, (wrong_size, wrong_size))


def test_an_output_without_its_batch_axis_is_an_error():
    rows = decode_outputs(make_maps((64, 64), {9: make_anchor()}), 64)
    with pytest.raises(InputError, match="batch axis"):
        postprocess(rows[0], 64)


@in_both_layouts
def test_outputs_that_hold_only_nan_are_an_error(to_layout):
    outputs = [output * np.nan for output in to_layout(make_maps((64, 64), {}))]
    with pytest.raises(ModelError, match="only NaN"):
        postprocess(outputs, 64)


def test_a_batch_in_which_one_image_holds_only_nan_is_an_error():
    valid_maps = make_maps((64, 64), {9: make_anchor()})
    batch = [np.concatenate([level_map, level_map * np.nan]) for level_map in valid_maps]
    with pytest.raises(ModelError, match="only NaN"):
        postprocess(batch, 64)


@in_both_layouts
@pytest.mark.parametrize("bad_value", [np.nan, np.inf])
@pytest.mark.parametrize("channel", [0, 2, 4, 6], ids=["tx", "tw", "objectness", "class"])
def test_a_non_finite_anchor_is_dropped_with_a_warning(to_layout, bad_value, channel):
    # Anchors 9 and 10 predict the same box. If anchor 10 were not dropped, NMS would merge the two
    # boxes, and the bad value would spoil the result.
    outputs = to_layout(make_maps((64, 64), {9: make_anchor(), 10: make_anchor(tx=-0.5)}))
    if to_layout is to_heads_layout:
        row, column = divmod(10, 8)  # The first map, at stride 8, has 64 / 8 = 8 columns.
        outputs[0][0, channel, row, column] = bad_value
    else:
        outputs[0][0, 10, channel] = bad_value

    with pytest.warns(RuntimeWarning, match="left out 1 box"):
        (detections,) = postprocess(outputs, 64)
    assert detections.xyxy.tolist() == [[8, 8, 16, 16]]


def make_nms_table():
    """Return a table of two detections, as a model with built-in NMS gives it.

    Each row is x1, y1, x2, y2, score, class. That layout is named ``ti``, after the exports of
    Texas Instruments.
    """
    return np.array([[[8, 8, 16, 16, 0.9, 1], [30, 30, 40, 40, 0.8, 2]]], np.float32)


@pytest.mark.parametrize(
    ("column", "bad_value"),
    [
        ("x1", np.nan),
        ("score", np.nan),
        ("score", np.inf),
        ("class", np.nan),
        ("class", np.inf),
        ("class", -np.inf),
    ],
)
def test_a_non_finite_row_of_built_in_nms_is_dropped_with_one_warning(column, bad_value):
    table = make_nms_table()
    table[0, 1, FINAL_COLUMNS.index(column)] = bad_value
    with pytest.warns(RuntimeWarning, match="left out 1 box") as recorded_warnings:
        (detections,) = postprocess(table, 64, layout="ti")
    assert len(recorded_warnings) == 1
    assert detections.xyxy.tolist() == [[8, 8, 16, 16]]
    assert detections.class_id.tolist() == [1]


@pytest.mark.filterwarnings("error")
def test_a_nan_class_id_in_a_padding_row_of_built_in_nms_is_ignored():
    table = make_nms_table()
    table[0, 1] = [0, 0, 0, 0, 0, np.nan]  # A score of 0 marks the row as padding.
    (detections,) = postprocess(table, 64, layout="ti")
    assert detections.class_id.tolist() == [1]


def test_a_table_of_built_in_nms_that_holds_only_nan_is_an_error():
    with pytest.raises(ModelError, match="only NaN"):
        postprocess(make_nms_table() * np.nan, 64, layout="ti")


@pytest.mark.parametrize("threshold", [45, -1, np.nan])
def test_the_error_for_an_invalid_threshold_names_the_argument(threshold):
    for argument in ("conf", "iou"):
        with pytest.raises(InputError, match=argument):
            postprocess(make_maps((64, 64), {}), 64, **{argument: threshold})
    for argument in ("conf_thres", "nms_thres"):
        with pytest.raises(InputError, match=argument):
            non_max_suppression(np.zeros((1, 9, 6)), **{argument: threshold})


def test_the_number_of_letterboxes_must_equal_the_batch_size():
    letterbox = Letterbox.fit((9, 9), (64, 64))
    with pytest.raises(InputError, match="2 letterboxes for a batch of 1"):
        postprocess(make_maps((64, 64), {}), 64, letterboxes=[letterbox, letterbox])


def test_a_letterbox_for_another_input_shape_is_an_error():
    letterbox = Letterbox.fit((9, 9), (32, 32))
    with pytest.raises(InputError, match="from preprocess at"):
        postprocess(make_maps((64, 64), {}), 64, letterboxes=letterbox)
