"""Tests that the fast pre- and post-processing give the same results as `npyolox.reference`.

The reference is a short, slow implementation that serves as the specification. A recipe holds the
pre-processing settings, and a preset holds the post-processing settings. The property tests draw
random recipes and presets. The Hypothesis strategy `heads` generates random output maps, one for
each stride. The tests in tests/ops compare NMS and IoU with the reference in more detail.
"""

import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import npyolox
from npyolox import PRESETS, RECIPES, Preset, Recipe, reference
from npyolox.testing import assert_detections_close, heads, nms_inputs

MAX_REFERENCE_LINES = 270
NON_FINITE_VALUES = [np.nan, np.inf, -np.inf]
NON_FINITE_WARNING = "left out"  # the start of the warning about boxes with NaN or infinity
# Each of these logits is a special case in float32. The sigmoid of 0 is exactly 0.5, which is one
# of the confidence thresholds below. The sigmoids of 17 and 20 both round to 1, exp(89) overflows,
# and the sigmoid of -1000 is 0.
EDGE_LOGITS = [0, 17, 20, 89, -1000]

ANY_SHAPE = st.tuples(st.integers(1, 90), st.integers(1, 90))
ANY_RECIPE = st.builds(
    Recipe,
    channels=st.sampled_from(["rgb", "bgr"]),
    normalization=st.sampled_from(["none", "unit", "imagenet"]),
    placement=st.sampled_from(["top-left", "center", "stretch"]),
    pad_value=st.integers(0, 255),
    rounding=st.sampled_from(["down", "nearest"]),
)
ANY_PRESET = st.builds(
    Preset,
    conf=st.sampled_from([0.05, 0.25, 0.5, 1]),
    iou=st.sampled_from([0, 0.3, 0.45, 1]),
    filter=st.sampled_from(["score", "objectness"]),
    strict=st.booleans(),
    labels=st.sampled_from(["best", "all"]),
    agnostic=st.booleans(),
    merge=st.sampled_from(["weighted", "hard"]),
    plus_one=st.booleans(),
    nms_space=st.sampled_from(["input", "photo"]),
    clip=st.sampled_from(["none", "edge", "last-pixel"]),
)
# Each edit is (channel, cell, value), and overwrites one value in the output map of stride 8. Every
# generated map has at least 6 channels and 16 cells.
OUTPUT_EDITS = st.lists(
    st.tuples(
        st.integers(0, 5), st.integers(0, 15), st.sampled_from(NON_FINITE_VALUES + EDGE_LOGITS)
    )
)
# Each edit is (flat index, value), and overwrites one value in a table of up to 12 boxes. Each box
# has 6 values: x1, y1, x2, y2, the score, and the box's weight in weighted NMS.
BOX_TABLE_EDITS = st.lists(
    st.tuples(st.integers(0, 12 * 6 - 1), st.sampled_from(NON_FINITE_VALUES))
)


def test_the_reference_stays_short_enough_to_read_in_one_sitting():
    lines = Path(reference.__file__).read_text().splitlines()
    assert len(lines) <= MAX_REFERENCE_LINES


@given(ANY_SHAPE, ANY_SHAPE, ANY_RECIPE)
def test_preprocess_matches_the_reference_exactly(image_shape, input_shape, recipe):
    image = np.random.default_rng(0).integers(256, size=(*image_shape, 3), dtype=np.uint8)
    tensor, letterbox = npyolox.preprocess(image, input_shape, recipe)
    expected_tensor, expected_letterbox = reference.preprocess(image, input_shape, recipe)
    np.testing.assert_array_equal(tensor, expected_tensor, strict=True)
    for field, expected_value in expected_letterbox._asdict().items():
        assert getattr(letterbox, field) == expected_value


@given(heads(max_batch=1), ANY_PRESET, ANY_RECIPE, ANY_SHAPE, OUTPUT_EDITS)
def test_postprocess_matches_the_reference_for_any_preset_and_extreme_outputs(
    maps_and_input_shape, preset, recipe, image_shape, edits
):
    maps, input_shape = maps_and_input_shape
    finest_map = maps[0]
    for channel, cell, value in edits:
        finest_map[0, channel].flat[cell] = value

    rows = reference.flatten(maps)
    reference_letterbox = reference.fit(image_shape, input_shape, recipe)
    decoded_rows = reference.decode(rows, input_shape)
    expected = reference.postprocess(decoded_rows, reference_letterbox, preset)
    expected_boxes = expected[:, :4]
    expected_scores, expected_class_ids = expected[:, 4:].T

    letterbox = npyolox.Letterbox.fit(
        image_shape, input_shape, recipe.placement, rounding=recipe.rounding
    )
    # A layout arranges a model's outputs: "heads" as raw maps, "megvii" as one row per anchor.
    outputs_by_layout = {"heads": maps, "megvii": [rows[None]]}
    for layout, outputs in outputs_by_layout.items():
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=NON_FINITE_WARNING)
            (detections,) = npyolox.postprocess(
                outputs, input_shape, preset=preset, letterboxes=letterbox, layout=layout
            )
        np.testing.assert_array_equal(detections.confidence, expected_scores)
        np.testing.assert_array_equal(detections.class_id, expected_class_ids)
        np.testing.assert_allclose(detections.xyxy, expected_boxes, rtol=1e-5, atol=1e-3)


@pytest.mark.filterwarnings(f"ignore:{NON_FINITE_WARNING}")
@given(nms_inputs(), BOX_TABLE_EDITS)
def test_nms_leaves_out_the_same_non_finite_boxes_as_the_reference(nms_input, edits):
    finite_boxes, finite_scores, threshold, class_ids = nms_input
    finite_weights = finite_scores[::-1]  # arbitrary weights that differ from the scores
    table = np.column_stack([finite_boxes, finite_scores, finite_weights])
    if table.size:
        for flat_index, value in edits:
            table.flat[flat_index % table.size] = value
    boxes = table[:, :4]
    scores, weights = table[:, 4:].T

    groups = reference.nms(boxes, scores, class_ids, threshold, weights)
    kept_indices, _ = npyolox.weighted_nms(
        boxes, scores, threshold, class_ids=class_ids, weights=weights
    )
    # Each group of the reference is a kept box, followed by the boxes that it suppresses.
    assert kept_indices.tolist() == [group[0] for group in groups]


def test_the_reference_rejects_a_recipe_whose_resize_filter_it_does_not_implement():
    image = np.zeros((9, 9, 3), np.uint8)
    # The recipe "centered" uses Pillow's bicubic filter, but the reference has only a linear one.
    with pytest.raises(ValueError, match="pillow-bicubic"):
        reference.preprocess(image, (32, 32), RECIPES["centered"])


@pytest.mark.parametrize("preset_name", PRESETS)
def test_the_detector_matches_the_reference_on_real_photos(real_data, coco_photos, preset_name):
    input_shape = (416, 416)
    preset = replace(PRESETS[preset_name], conf=0.05)
    detector = npyolox.Detector(real_data / "models/nano-megvii-416.onnx", preset=preset, threads=1)
    for photo_path in coco_photos[::20]:
        image = npyolox.load_image(photo_path)
        tensor, letterbox = reference.preprocess(image, input_shape, RECIPES["megvii"])
        (batch_rows,) = detector.model.run(tensor)
        decoded_rows = reference.decode(batch_rows[0], input_shape)
        expected = reference.postprocess(decoded_rows, letterbox, preset)
        assert len(expected) > 0
        assert_detections_close(detector(photo_path), expected, box_tol=1e-3, score_tol=0)
