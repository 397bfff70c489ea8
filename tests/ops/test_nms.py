import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npyolox import InputError, batched_nms, box_iou, nms, reference, weighted_nms
from npyolox.ops.nms import greedy, sweep
from npyolox.testing import nms_inputs

TEN = [0, 0, 10, 10]


@pytest.fixture(params=["all pairs", "sweep", "strips", "in parts"])
def path(request, monkeypatch):
    """Force small inputs down each of the routes that large ones take."""
    if request.param != "all pairs":
        monkeypatch.setattr(greedy, "_FEW", 0)
    if request.param in ("strips", "in parts"):
        monkeypatch.setattr(sweep, "_STRIPS_FROM", 0)
        monkeypatch.setattr(sweep, "_STRIP_HEIGHT", 0.5)
        monkeypatch.setattr(sweep, "_BAND_WIDTH", 0.5)
    if request.param == "in parts":
        monkeypatch.setattr(greedy, "_SPARE_PAIRS", 0)
        monkeypatch.setattr(greedy, "_PAIRS_PER_ENTRY", 0)
        monkeypatch.setattr(sweep, "_PAIRS_AT_ONCE", 3)


def test_every_route_equals_the_reference_and_writes_no_input(path):
    @given(nms_inputs())
    def check(case):
        boxes, scores, threshold, classes = case
        weights = scores[::-1] ** 2
        for array in boxes, scores, classes, weights:
            array.flags.writeable = False
        groups = reference.nms(boxes, scores, classes, threshold)
        kept, merged = weighted_nms(boxes, scores, threshold, class_ids=classes, weights=weights)
        assert kept.tolist() == [group[0] for group in groups]
        assert batched_nms(boxes, scores, classes, threshold).tolist() == kept.tolist()
        for box, group in zip(merged, groups, strict=True):
            np.testing.assert_allclose(
                box, reference.merge(boxes[group], weights[group]), atol=1e-5
            )
            assert (boxes[group].min(0) <= box).all()
            assert (box <= boxes[group].max(0)).all()

    check()


@given(nms_inputs())
def test_kept_boxes_are_apart_and_each_dropped_one_has_a_better_kept_one(case):
    boxes, scores, threshold, _ = case
    kept = nms(boxes, scores, threshold)
    above = box_iou(boxes, boxes) > threshold
    assert not np.triu(above[np.ix_(kept, kept)], 1).any()
    for dropped in set(range(len(boxes))) - set(kept):
        assert (above[kept, dropped] & (scores[kept] >= scores[dropped])).any()
    assert nms(boxes[kept], scores[kept], threshold).tolist() == list(range(len(kept)))


@given(nms_inputs(ties=False), st.randoms())
def test_input_order_does_not_matter(case, random):
    boxes, scores, threshold, _ = case
    order = np.array(random.sample(range(len(boxes)), len(boxes)), int)
    assert order[nms(boxes[order], scores[order], threshold)].tolist() == nms(*case[:3]).tolist()


@given(nms_inputs())
def test_classes_do_not_affect_each_other(case):
    boxes, scores, threshold, classes = case
    kept = batched_nms(boxes, scores, classes, threshold)
    for label in set(classes):
        own = np.flatnonzero(classes == label)
        assert (
            own[nms(boxes[own], scores[own], threshold)].tolist()
            == kept[classes[kept] == label].tolist()
        )


def onnxruntime_nms(boxes, scores, threshold):
    feed = {
        "boxes": boxes[None],
        "scores": scores[None, None],
        "most": np.array([len(boxes)]),
        "iou": np.float32([threshold]),
    }
    ports = [
        onnx.helper.make_tensor_value_info(
            name, onnx.helper.np_dtype_to_tensor_dtype(value.dtype), None
        )
        for name, value in feed.items()
    ]
    node = onnx.helper.make_node("NonMaxSuppression", list(feed), ["kept"])
    graph = onnx.helper.make_graph([node], "nms", ports, [onnx.ValueInfoProto(name="kept")])
    model = onnx.helper.make_model(
        graph, ir_version=7, opset_imports=[onnx.helper.make_opsetid("", 11)]
    )
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)[0][:, 2]


@pytest.mark.parametrize("threshold", [0, 0.02, 0.45, 0.9])
@pytest.mark.parametrize(
    ("count", "extent", "spread"), [(500, 200, 0.3), (6000, 300, 0.2), (6000, 3000, 1.5)]
)
def test_large_scenes_equal_onnxruntime(count, extent, spread, threshold):
    rng = np.random.default_rng(count)
    corner = rng.uniform(-extent, extent, (count, 2))
    boxes = np.hstack([corner, corner + 60 * rng.lognormal(0, spread, (count, 2))]).astype("f4")
    scores = (rng.permutation(count) - count / 2).astype("f4")
    assert (
        nms(boxes, scores, threshold).tolist() == onnxruntime_nms(boxes, scores, threshold).tolist()
    )


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i4"])
@pytest.mark.parametrize(
    ("boxes", "threshold", "kept"),
    [
        ([TEN, [0, 0, 10, 5]], 0.5, [0, 1]),
        ([TEN, [0, 0, 10, 5]], 0.4999, [0]),
        ([TEN, [0, 0, 10, 3]], 0.3, [0, 1]),
        ([TEN, [0, 0, 10, 4]], 0.4, [0, 1]),
        ([TEN, [0, 0, 10, 4]], np.float64(0.4), [0, 1]),
        ([TEN, [4, 0, 14, 10]], 0.45, [0, 1]),
        ([TEN, [3, 0, 13, 10], [6, 0, 16, 10]], 0.45, [0, 2]),
        ([[0, 0, 300, 300], [5, 5, 305, 305]], 0.5, [0]),
        ([[5, 5, 5, 5], [5, 5, 5, 5], [10, 10, 0, 0], TEN], 0, [0, 1, 2, 3]),
        ([TEN, TEN], 1, [0, 1]),
    ],
)
def test_known_edges(boxes, threshold, kept, dtype, path):
    scores = np.linspace(0.9, 0.5, len(boxes))
    assert nms(np.array(boxes, dtype), scores, threshold).tolist() == kept
    indices, merged = weighted_nms(np.array(boxes, dtype), scores, threshold)
    assert indices.tolist() == kept
    assert np.isfinite(merged).all()


@pytest.mark.parametrize("threshold", [0.05, 0.45, 0.9])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("how", ["shifted", "nested"])
def test_a_sweep_finds_every_pair_that_is_just_over_the_threshold(threshold, axis, how):
    rng, count = np.random.default_rng(0), 1500
    corner, sides = rng.uniform(0, 1000, (count, 2)), 1000 ** rng.uniform(0, 1, (count, 2))
    outer = np.hstack([corner, corner + sides])
    inner, overlap = outer.copy(), threshold + 1e-6
    if how == "shifted":
        inner[:, axis::2] += sides[:, axis, None] * (1 - overlap) / (1 + overlap)
    else:
        inner[:, axis] += sides[:, axis] * (1 - overlap)
    kept = batched_nms(
        np.vstack([outer, inner]), rng.random(2 * count), np.tile(np.arange(count), 2), threshold
    )
    assert len(kept) == count


def test_normalised_boxes_get_no_extra_pixel():
    assert nms([[0.1, 0.1, 0.2, 0.2], [0.4, 0.1, 0.5, 0.2]], [0.9, 0.8], 0.45).tolist() == [0, 1]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("count", [2, 17, 199, 200, 5000])
def test_of_equal_scores_the_lower_index_wins(count, dtype):
    boxes, zeros = np.tile(TEN, (count, 1)), np.resize(np.array([-0.0, 0.0], dtype), count)
    assert nms(boxes, np.full(count, 0.5, dtype), 0.5).tolist() == [0]
    assert nms(boxes, zeros, 1).tolist() == list(range(count))


def test_a_long_chain_keeps_every_second_box():
    left = np.arange(5000)[:, None] * 3
    assert nms(left * [1, 0, 1, 0] + TEN, -left[:, 0], 0.45).tolist() == list(range(0, 5000, 2))


@pytest.mark.parametrize(
    "classes", [[0, 1], [-1, 2**62], [2**62, 2**62 + 1], ["cat", "dog"], [0.0, 1.0]]
)
def test_classes_are_kept_apart_whatever_their_ids_and_corners(classes, path):
    for boxes in [[380, 380, 415, 415], [-36, -36, 2, 2]], [TEN, TEN]:
        assert batched_nms(boxes, [0.9, 0.8], classes, 0.45).tolist() == [0, 1]


def test_weights():
    boxes = [TEN, [2, 0, 12, 10]]
    assert weighted_nms(boxes, [0.9, 0.8], 0.5, weights=[1, 3])[1].tolist() == [[1.5, 0, 11.5, 10]]
    assert weighted_nms(boxes, [0.75, 0.25], 0.5)[1].tolist() == [[0.5, 0, 10.5, 10]]
    assert weighted_nms(boxes, [0.9, 0.8], 0.5, weights=[0, 0])[1].tolist() == [TEN]
    with pytest.raises(InputError, match="negative"):
        weighted_nms(boxes, [2, -1], 0.5)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("where", ["box", "score", "weight"])
def test_a_non_finite_row_is_announced_and_harms_no_other(bad, where):
    box, score, weight = (bad if where == name else 1 for name in ("box", "score", "weight"))
    with pytest.warns(RuntimeWarning, match="left out 1 box"):
        kept, merged = weighted_nms(
            [[0, 0, 10, 10 * box], TEN], [score, 0.5], 0.5, weights=[weight, 1]
        )
    assert kept.tolist() == [1]
    assert merged.tolist() == [TEN]


@pytest.mark.parametrize("threshold", [45, -1, np.nan, "0.5", None])
def test_a_bad_threshold_is_named(threshold):
    with pytest.raises(InputError, match="iou_threshold"):
        nms([TEN], [1], threshold)


def test_no_boxes():
    kept, merged = weighted_nms(np.empty((0, 4), "f4"), [], 0.5, class_ids=[])
    assert (kept.shape, kept.dtype, merged.shape, merged.dtype) == ((0,), np.intp, (0, 4), "f4")
    assert nms([], [], 0.5).shape == (0,)


def test_lengths_must_agree():
    with pytest.raises(InputError, match=r"class_ids must have shape \[1\]"):
        batched_nms([TEN], [1], [0, 1], 0.5)
