"""Tests of `nms`, `batched_nms` and `weighted_nms`.

The results are compared with the plain loops of `npyolox.reference` on small random inputs, with
onnxruntime on large inputs, and with known results on edge cases. A box is x1, y1, x2, y2.

NMS has several code paths. With few boxes it tests all pairs. With many boxes it uses a *sweep*, a
search for nearby boxes. A sweep may group the boxes into *bands* of similar height, and divide the
image into horizontal *strips*. A sweep that finds very many pairs is *crowded*, and is processed in
rounds.
"""

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npyolox import InputError, batched_nms, box_iou, nms, reference, weighted_nms
from npyolox.ops.nms import greedy, sweep
from npyolox.testing import nms_inputs

SQUARE = [0, 0, 10, 10]


@pytest.fixture(params=["all pairs", "plain sweep", "sweep with strips", "crowded sweep"])
def each_code_path(request, monkeypatch):
    """Run a test once for each NMS code path, by lowering the size limits that select the paths."""
    code_path = request.param
    if code_path != "all pairs":
        monkeypatch.setattr(greedy, "_MAX_BOXES_FOR_ALL_PAIRS", 0)
    if code_path in ("sweep with strips", "crowded sweep"):
        monkeypatch.setattr(sweep, "_MIN_BOXES_FOR_STRIPS", 0)
        # Low values of these two make the strips and bands narrow, so many boxes fall into several.
        monkeypatch.setattr(sweep, "_STRIP_HEIGHT_IN_CORES", 0.5)
        monkeypatch.setattr(sweep, "_BAND_SPAN_EXPONENT", 0.5)
    if code_path == "crowded sweep":  # With both limits at 0, every input counts as crowded.
        monkeypatch.setattr(greedy, "_CROWDED_PAIRS_ALLOWANCE", 0)
        monkeypatch.setattr(greedy, "_CROWDED_PAIRS_PER_ENTRY", 0)
        monkeypatch.setattr(sweep, "_PAIRS_PER_BATCH", 3)


@pytest.mark.usefixtures("each_code_path")
def test_every_code_path_matches_the_reference_and_does_not_modify_its_input():
    # Hypothesis rejects a test that uses a function-scoped fixture, so the @given function is
    # nested inside the test.
    @given(nms_inputs())
    def check_against_reference(nms_input):
        boxes, scores, threshold, class_ids = nms_input
        weights = scores[::-1] ** 2  # Any weights that differ from the scores will do.
        for array in (boxes, scores, class_ids, weights):
            array.flags.writeable = False

        # A group lists the index of a kept box, and then those of the boxes that it suppressed.
        groups = reference.nms(boxes, scores, class_ids, threshold)
        expected_indices = [group[0] for group in groups]
        kept_indices, merged_boxes = weighted_nms(
            boxes, scores, threshold, class_ids=class_ids, weights=weights
        )
        assert kept_indices.tolist() == expected_indices
        assert batched_nms(boxes, scores, class_ids, threshold).tolist() == expected_indices
        for merged_box, group in zip(merged_boxes, groups, strict=True):
            expected_box = reference.merge(boxes[group], weights[group])
            np.testing.assert_allclose(merged_box, expected_box, atol=1e-5)
            assert (merged_box >= boxes[group].min(axis=0)).all()
            assert (merged_box <= boxes[group].max(axis=0)).all()

    check_against_reference()


@given(nms_inputs())
def test_exactly_the_boxes_that_overlap_a_better_kept_box_are_dropped(nms_input):
    boxes, scores, threshold, _ = nms_input
    kept_indices = nms(boxes, scores, threshold)
    is_overlapping = box_iou(boxes, boxes) > threshold

    overlaps_among_kept = is_overlapping[np.ix_(kept_indices, kept_indices)]
    assert not np.triu(overlaps_among_kept, k=1).any()
    for dropped_index in set(range(len(boxes))) - set(kept_indices):
        has_equal_or_higher_score = scores[kept_indices] >= scores[dropped_index]
        assert (is_overlapping[kept_indices, dropped_index] & has_equal_or_higher_score).any()


@given(nms_inputs())
def test_running_nms_again_on_its_result_keeps_every_box(nms_input):
    boxes, scores, threshold, _ = nms_input
    kept_indices = nms(boxes, scores, threshold)
    kept_again = nms(boxes[kept_indices], scores[kept_indices], threshold)
    assert kept_again.tolist() == list(range(len(kept_indices)))


@given(nms_inputs(ties=False), st.randoms())
def test_the_order_of_the_input_does_not_change_the_result(nms_input, random_generator):
    boxes, scores, threshold, _ = nms_input
    permutation = np.array(random_generator.sample(range(len(boxes)), len(boxes)), int)
    kept_after_shuffling = nms(boxes[permutation], scores[permutation], threshold)
    assert permutation[kept_after_shuffling].tolist() == nms(boxes, scores, threshold).tolist()


@given(nms_inputs())
def test_batched_nms_equals_a_separate_nms_for_each_class(nms_input):
    boxes, scores, threshold, class_ids = nms_input
    kept_indices = batched_nms(boxes, scores, class_ids, threshold)
    for class_id in set(class_ids):
        class_members = np.flatnonzero(class_ids == class_id)
        kept_members = nms(boxes[class_members], scores[class_members], threshold)
        kept_in_class = kept_indices[class_ids[kept_indices] == class_id]
        assert kept_in_class.tolist() == class_members[kept_members].tolist()


def run_onnxruntime_nms(boxes, scores, threshold):
    """Return the indices that ONNX's NonMaxSuppression operator keeps."""
    inputs = {
        "boxes": boxes[None],
        "scores": scores[None, None],
        "max_output_boxes": np.array([len(boxes)]),
        "iou_threshold": np.float32([threshold]),
    }
    input_infos = []
    for name, array in inputs.items():
        element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        input_infos.append(onnx.helper.make_tensor_value_info(name, element_type, shape=None))
    node = onnx.helper.make_node("NonMaxSuppression", list(inputs), ["kept"])
    graph = onnx.helper.make_graph([node], "nms", input_infos, [onnx.ValueInfoProto(name="kept")])
    model = onnx.helper.make_model(
        graph, ir_version=7, opset_imports=[onnx.helper.make_opsetid("", 11)]
    )
    (kept_rows,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    _batch_indices, _class_ids, box_indices = kept_rows.T
    return box_indices


@pytest.mark.parametrize("threshold", [0, 0.02, 0.45, 0.9])
@pytest.mark.parametrize(
    ("box_count", "max_position", "log_size_std"),
    [(500, 200, 0.3), (6000, 300, 0.2), (6000, 3000, 1.5)],
)
def test_large_inputs_match_onnxruntime(box_count, max_position, log_size_std, threshold):
    rng = np.random.default_rng(box_count)
    top_lefts = rng.uniform(-max_position, max_position, (box_count, 2))
    sizes = 60 * rng.lognormal(0, log_size_std, (box_count, 2))
    boxes = np.hstack([top_lefts, top_lefts + sizes]).astype(np.float32)
    # The scores all differ, and half of them are negative.
    scores = (rng.permutation(box_count) - box_count / 2).astype(np.float32)
    expected_indices = run_onnxruntime_nms(boxes, scores, threshold)
    assert nms(boxes, scores, threshold).tolist() == expected_indices.tolist()


@pytest.mark.usefixtures("each_code_path")
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int32"])
@pytest.mark.parametrize(
    ("box_list", "threshold", "expected_indices"),
    [
        pytest.param([SQUARE, [0, 0, 10, 5]], 0.5, [0, 1], id="IoU equals the threshold"),
        pytest.param([SQUARE, [0, 0, 10, 5]], 0.4999, [0], id="IoU is just above the threshold"),
        # No float is exactly 0.3 or 0.4, so the IoU and the threshold must be rounded alike.
        pytest.param([SQUARE, [0, 0, 10, 3]], 0.3, [0, 1], id="IoU equals a threshold of 0.3"),
        pytest.param([SQUARE, [0, 0, 10, 4]], 0.4, [0, 1], id="IoU equals a threshold of 0.4"),
        pytest.param([SQUARE, [0, 0, 10, 4]], np.float64(0.4), [0, 1], id="NumPy threshold"),
        # This IoU is 0.43. It would be 0.47 if widths and heights were computed as x2 - x1 + 1.
        pytest.param([SQUARE, [4, 0, 14, 10]], 0.45, [0, 1], id="sizes have no extra pixel"),
        pytest.param(
            [SQUARE, [3, 0, 13, 10], [6, 0, 16, 10]],
            0.45,
            [0, 2],
            id="a suppressed box suppresses nothing",
        ),
        pytest.param([[0, 0, 300, 300], [5, 5, 305, 305]], 0.5, [0], id="area overflows float16"),
        pytest.param(
            [[5, 5, 5, 5], [5, 5, 5, 5], [10, 10, 0, 0], SQUARE],
            0,
            [0, 1, 2, 3],
            id="empty and inverted boxes are kept",
        ),
        pytest.param([SQUARE, SQUARE], 1, [0, 1], id="a threshold of 1 keeps duplicates"),
    ],
)
def test_edge_cases_keep_the_expected_boxes(box_list, threshold, expected_indices, dtype):
    boxes = np.array(box_list, dtype)
    scores = np.linspace(0.9, 0.5, len(boxes))
    assert nms(boxes, scores, threshold).tolist() == expected_indices
    kept_indices, merged_boxes = weighted_nms(boxes, scores, threshold)
    assert kept_indices.tolist() == expected_indices
    assert np.isfinite(merged_boxes).all()


@pytest.mark.parametrize("threshold", [0.05, 0.45, 0.9])
@pytest.mark.parametrize("axis", [0, 1], ids=["x", "y"])
@pytest.mark.parametrize("arrangement", ["shifted", "nested"])
def test_the_sweep_finds_every_pair_that_is_just_above_the_threshold(threshold, axis, arrangement):
    pair_count = 1500
    rng = np.random.default_rng(0)
    top_lefts = rng.uniform(0, 1000, (pair_count, 2))
    sizes = 1000 ** rng.uniform(0, 1, (pair_count, 2))
    boxes = np.hstack([top_lefts, top_lefts + sizes])

    # Give each box a partner with exactly the target IoU, by shifting or shortening a copy.
    target_iou = threshold + 1e-6
    partners = boxes.copy()
    start_column = axis
    end_column = axis + 2
    if arrangement == "shifted":
        shifts = sizes[:, axis] * (1 - target_iou) / (1 + target_iou)
        partners[:, start_column] += shifts
        partners[:, end_column] += shifts
    else:
        partners[:, start_column] += sizes[:, axis] * (1 - target_iou)

    # Each pair has a class of its own, so exactly one box of each pair must be kept.
    class_ids = np.tile(np.arange(pair_count), 2)
    scores = rng.random(2 * pair_count)
    kept_indices = batched_nms(np.vstack([boxes, partners]), scores, class_ids, threshold)
    assert len(kept_indices) == pair_count


def test_separate_boxes_with_coordinates_from_0_to_1_are_both_kept():
    # An IoU formula that adds 1 to each width and height would make these boxes overlap.
    boxes = [[0.1, 0.1, 0.2, 0.2], [0.4, 0.1, 0.5, 0.2]]
    assert nms(boxes, [0.9, 0.8], 0.45).tolist() == [0, 1]


# `argsort_by_score` switches to another sorting method at 200 scores, so test both 199 and 200.
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("box_count", [2, 17, 199, 200, 5000])
def test_equal_scores_are_ranked_by_index(box_count, dtype):
    boxes = np.tile(SQUARE, (box_count, 1))
    equal_scores = np.full(box_count, 0.5, dtype)
    assert nms(boxes, equal_scores, 0.5).tolist() == [0]
    zeros_of_alternating_sign = np.resize(np.array([-0.0, 0.0], dtype), box_count)
    # A threshold of 1 keeps every box, so the result shows the complete ranking.
    assert nms(boxes, zeros_of_alternating_sign, 1).tolist() == list(range(box_count))


def test_a_long_chain_of_overlapping_boxes_keeps_every_second_box():
    # Only direct neighbours have an IoU above the threshold. The scores fall from left to right.
    left_edges = 3 * np.arange(5000)
    boxes = np.array([[left, 0, left + 10, 10] for left in left_edges])
    scores = -left_edges
    assert nms(boxes, scores, 0.45).tolist() == list(range(0, 5000, 2))


@pytest.mark.usefixtures("each_code_path")
@pytest.mark.parametrize(
    "class_ids", [[0, 1], [-1, 2**62], [2**62, 2**62 + 1], ["cat", "dog"], [0.0, 1.0]]
)
@pytest.mark.parametrize(
    "boxes",
    [
        pytest.param([SQUARE, SQUARE], id="identical boxes"),
        # Some NMS code keeps classes apart by adding class_id * (largest coordinate + 1) to each
        # box. For class 1, that would move the second box onto the first.
        pytest.param([[380, 380, 415, 415], [-36, -36, 2, 2]], id="negative coordinates"),
    ],
)
def test_boxes_of_different_classes_never_suppress_each_other(boxes, class_ids):
    assert batched_nms(boxes, [0.9, 0.8], class_ids, 0.45).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("scores", "weights", "expected_box"),
    [
        pytest.param([0.9, 0.8], [1, 3], [1.5, 0, 11.5, 10], id="explicit weights"),
        pytest.param([0.75, 0.25], None, [0.5, 0, 10.5, 10], id="the scores are the default"),
        pytest.param([0.9, 0.8], [0, 0], SQUARE, id="zero weights give the best box"),
    ],
)
def test_weighted_nms_averages_overlapping_boxes_by_weight(scores, weights, expected_box):
    _, merged_boxes = weighted_nms([SQUARE, [2, 0, 12, 10]], scores, 0.5, weights=weights)
    assert merged_boxes.tolist() == [expected_box]


def test_weighted_nms_rejects_negative_scores_as_weights():
    with pytest.raises(InputError, match="negative"):
        weighted_nms([SQUARE, [2, 0, 12, 10]], [2, -1], 0.5)


@pytest.mark.parametrize("non_finite_value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("field", ["y2", "score", "weight"])
def test_a_non_finite_box_is_left_out_with_a_warning_and_affects_no_other_box(
    field, non_finite_value
):
    first_box = {"y2": 10, "score": 1, "weight": 1}
    first_box[field] = non_finite_value
    boxes = [[0, 0, 10, first_box["y2"]], SQUARE]
    scores = [first_box["score"], 0.5]
    weights = [first_box["weight"], 1]
    with pytest.warns(RuntimeWarning, match="left out 1 box"):
        kept_indices, merged_boxes = weighted_nms(boxes, scores, 0.5, weights=weights)
    assert kept_indices.tolist() == [1]
    assert merged_boxes.tolist() == [SQUARE]


@pytest.mark.parametrize("threshold", [45, -1, np.nan, "0.5", None])
def test_the_error_for_an_invalid_threshold_names_the_argument(threshold):
    with pytest.raises(InputError, match="iou_threshold"):
        nms([SQUARE], [1], threshold)


def test_an_empty_input_gives_empty_arrays_of_the_usual_shape_and_type():
    kept_indices, merged_boxes = weighted_nms(np.empty((0, 4), np.float32), [], 0.5, class_ids=[])
    assert kept_indices.shape == (0,)
    assert kept_indices.dtype == np.intp
    assert merged_boxes.shape == (0, 4)
    assert merged_boxes.dtype == np.float32
    assert nms([], [], 0.5).shape == (0,)


def test_the_number_of_class_ids_must_equal_the_number_of_boxes():
    with pytest.raises(InputError, match=r"class_ids must have shape \[1\]"):
        batched_nms([SQUARE], scores=[1], class_ids=[0, 1], iou_threshold=0.5)
