import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npyolox import (
    PRESETS,
    RECIPES,
    InputError,
    Letterbox,
    ModelError,
    decode_outputs,
    non_max_suppression,
    postprocess,
    reference,
    sigmoid,
)
from npyolox.testing import assert_detections_close, heads

SURE = [0.5, 0.5, 0, 0, 9, 9, -9, -9]


def planted(shape, values, strides=(8, 16, 32)):
    """Raw heads of 3 classes, empty but for {anchor: its 8 values}."""
    sizes = [(shape[0] // stride, shape[1] // stride) for stride in strides]
    rows = np.tile(np.float32([0, 0, 0, 0, -20, -9, -9, -9]), (sum(h * w for h, w in sizes), 1))
    for anchor, row in values.items():
        rows[anchor] = row
    pieces = np.split(rows, np.cumsum([h * w for h, w in sizes])[:-1])
    return [piece.T.reshape(1, 8, *size).copy() for piece, size in zip(pieces, sizes, strict=True)]


def flat(maps):
    rows = (
        np.concatenate([level.reshape(*level.shape[:2], -1) for level in maps], 2)
        .swapaxes(1, 2)
        .copy()
    )
    rows[..., 4:] = sigmoid(rows[..., 4:])
    return [rows]


both_forms = pytest.mark.parametrize("form", [list, flat])


@pytest.mark.parametrize("preset", PRESETS)
@given(heads())
def test_each_batch_item_equals_the_reference_alone_and_no_input_is_written(preset, case):
    maps, shape = case
    letterbox = Letterbox.fit((shape[0] * 3 - 20, shape[1] * 3), shape)
    for outputs in maps, flat(maps):
        for array in outputs:
            array.flags.writeable = False
        results = postprocess(outputs, shape, preset=preset, letterboxes=[letterbox] * len(maps[0]))
        for item, found in enumerate(results):
            rows = reference.flatten([level[item : item + 1] for level in maps])
            fitted = reference.fit(letterbox.image_shape, shape, RECIPES["megvii"])
            expected = reference.postprocess(reference.decode(rows, shape), fitted, PRESETS[preset])
            assert_detections_close(found, expected, box_tol=1e-3, score_tol=1e-6)
            assert (np.diff(found.confidence) <= 0).all()


@given(heads(), st.sampled_from([0, 0.1, 0.5]))
def test_sparse_equals_dense(case, conf):
    maps, shape = case
    decoded = decode_outputs(maps, shape)
    decoded.flags.writeable = False
    sparse = postprocess(maps, shape, preset="classic", conf=conf)
    for found, rows in zip(sparse, non_max_suppression(decoded, conf), strict=True):
        np.testing.assert_allclose(rows[:, :4] * (shape[::-1] * 2), found.xyxy, atol=1e-3)
        np.testing.assert_array_equal(rows[:, 4] * rows[:, 5], found.confidence)
        np.testing.assert_array_equal(rows[:, 6], found.class_id)


@given(
    st.integers(0, 3), st.floats(0, 0.99), st.floats(0, 0.99), st.floats(1, 500), st.floats(1, 500)
)
def test_decoding_inverts_an_encoder(level, x, y, width, height):
    shape, strides = (128, 192), (8, 16, 32, 64)
    stride, centre = strides[level], np.array([x * 192, y * 128])
    column, row = (centre // stride).astype(int)
    anchor = sum(128 * 192 // s**2 for s in strides[:level]) + row * (192 // stride) + column
    encoded = [*(centre / stride - [column, row]), *np.log([width / stride, height / stride])]
    maps = planted(shape, {anchor: encoded + SURE[4:]}, strides)
    expected = [*centre, width, height]
    np.testing.assert_allclose(
        decode_outputs(maps, shape)[0, anchor, :4] * ([192, 128] * 2), expected, atol=1e-3
    )
    for outputs in maps, flat(maps):
        (box,) = postprocess(outputs, shape)[0].xyxy
        np.testing.assert_allclose(
            [*(box[:2] + box[2:]) / 2, *(box[2:] - box[:2])], expected, atol=1e-3
        )


@both_forms
def test_known_anchors(form):
    (found,) = postprocess(form(planted((640, 640), {161: SURE})), (640, 640))
    assert found.xyxy.tolist() == [[8, 16, 16, 24]]
    assert found.anchor_index.tolist() == [161]
    (found,) = postprocess(form(planted((64, 96), {8: [0, 0, *SURE[2:]]})), (64, 96))
    assert found.xyxy.tolist() == [[60, -4, 68, 4]]


def test_rows_full_of_objects_are_not_taken_for_scrambled():
    rows = np.zeros((1, 84, 85), np.float32)
    rows[..., [4, 7]] = 0.9
    assert postprocess([rows], 64, iou=1)[0].class_name.tolist() == ["car"] * 84


def test_a_sigmoid_that_overshoots_is_still_a_sigmoid():
    rows = decode_outputs(planted((64, 64), {9: SURE}), 64)
    rows[0, 9, 4] = 1.0000001
    assert len(postprocess([rows], 64)[0]) == 1
    with pytest.raises(InputError, match="batch axis"):
        postprocess(rows[0], 64)


def test_the_class_count_comes_from_the_tensor():
    outputs = flat(planted((416, 416), {0: [0, 0, 0, 0, 9, -9, -9, 9]}))
    assert outputs[0].shape == (1, 3549, 8)
    assert postprocess(outputs, 416)[0].class_name.tolist() == ["2"]
    with pytest.raises(InputError, match=r"2 class names.*3 classes"):
        postprocess(outputs, 416, names=["a", "b"])


@both_forms
@pytest.mark.parametrize(
    ("said", "words"), [(640, r"\(416, 416\) would fit"), (1080, r"\(1088, 1088\)")]
)
def test_a_wrong_size_names_the_right_one(form, said, words):
    with pytest.raises(InputError, match=words):
        postprocess(form(planted((416, 416), {})), (said, said))


@both_forms
def test_extreme_logits_stay_finite(form):
    maps = planted(
        (64, 64), {0: [0, 0, 89, 1000, 1000, 1000, -1000, 0], 1: [0, 0, 89, -1000, *SURE[4:]]}
    )
    (found,) = postprocess(form(maps), 64)
    assert len(found) == 2
    assert np.isfinite(found.xyxy).all()
    assert np.isfinite(non_max_suppression(decode_outputs(maps, 64))[0]).all()


def test_of_saturated_classes_the_lowest_wins_everywhere():
    maps = planted((64, 64), {0: [*SURE[:5], 17, 18, 20]})
    assert non_max_suppression(decode_outputs(maps, 64))[0][:, 6].tolist() == [0]
    assert [postprocess(form(maps), 64)[0].class_id.tolist() for form in (list, flat)] == [[0], [0]]


@both_forms
@pytest.mark.parametrize("logit", [-7.3, -1.1, 0, 2.7, 16])
def test_a_score_at_the_threshold_does_as_the_preset_says(form, logit):
    outputs, conf = (
        form(planted((64, 64), {9: [0, 0, 0, 0, logit, 50, -9, -9]})),
        sigmoid(np.float32(logit)),
    )
    counts = [len(postprocess(outputs, 64, preset=preset, conf=conf)[0]) for preset in PRESETS]
    assert counts == [1, 1, 1, 0, 0]


@pytest.mark.parametrize("coding", ["normalized", "cxcywh", "xyxy"])
def test_decoded_boxes_are_not_decoded_again(coding):
    rows = decode_outputs(planted((640, 640), {161: SURE}), 640)
    rows[..., :4] *= 1 if coding == "normalized" else 640
    if coding == "xyxy":
        rows[..., :4] = np.dstack(
            [rows[..., :2] - rows[..., 2:4] / 2, rows[..., :2] + rows[..., 2:4] / 2]
        )
    np.testing.assert_allclose(postprocess([rows], 640)[0].xyxy, [[8, 16, 16, 24]], atol=1e-4)


@both_forms
def test_only_nan_is_an_error(form):
    with pytest.raises(ModelError, match="only NaN"):
        postprocess([array * np.nan for array in form(planted((64, 64), {}))], 64)


@both_forms
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("channel", [0, 2, 4, 6])
def test_a_broken_anchor_is_announced_and_harms_no_other(form, bad, channel):
    outputs = form(planted((64, 64), {9: SURE, 10: [-0.5, *SURE[1:]]}))
    outputs[0][(0, channel, 1, 2) if form is list else (0, 10, channel)] = bad
    with pytest.warns(RuntimeWarning, match="left out 1 box"):
        (found,) = postprocess(outputs, 64)
    assert found.xyxy.tolist() == [[8, 8, 16, 16]]


def test_nothing_found_gives_empty_arrays():
    maps = planted((64, 64), {})
    (found,) = postprocess(maps, 64, letterboxes=Letterbox.fit((9, 9), (64, 64)))
    assert (found.xyxy.shape, found.xyxy.dtype, found.class_id.dtype) == ((0, 4), "f4", np.intp)
    assert str(found) == "no detections"
    assert found.class_name.shape == (0,)
    assert non_max_suppression(decode_outputs(maps, 64))[0].shape == (0, 7)
    assert postprocess([level[:0] for level in maps], 64) == []


def test_classes_max_det_and_agnostic():
    maps = planted((64, 64), {9: SURE, 10: [-0.5, 0.5, 0, 0, 9, -9, 3, -9]})

    def classes(**options):
        return postprocess(maps, 64, names=["Cat", "dog", "eel"], **options)[0].class_id.tolist()

    assert classes() == [0, 1]
    assert classes(agnostic=True) == classes(max_det=1) == classes(classes="cat") == [0]
    assert classes(agnostic=True, classes=[1]) == [1]
    with pytest.raises(InputError, match="did you mean 'dog'"):
        classes(classes=["dogs"])


@pytest.mark.parametrize("value", [45, -1, np.nan])
def test_bad_thresholds_are_named(value):
    for name in "conf", "iou":
        with pytest.raises(InputError, match=name):
            postprocess(planted((64, 64), {}), 64, **{name: value})
    for name in "conf_thres", "nms_thres":
        with pytest.raises(InputError, match=name):
            non_max_suppression(np.zeros((1, 9, 6)), **{name: value})


def test_letterboxes_must_suit_the_batch():
    with pytest.raises(InputError, match="2 letterboxes for a batch of 1"):
        postprocess(planted((64, 64), {}), 64, letterboxes=[Letterbox.fit((9, 9), (64, 64))] * 2)
    with pytest.raises(InputError, match="from preprocess at"):
        postprocess(planted((64, 64), {}), 64, letterboxes=Letterbox.fit((9, 9), (32, 32)))


def test_the_stages_need_only_numpy():
    script = (
        "import sys, numpy, npyolox\n"
        "npyolox.preprocess(numpy.zeros((9, 9, 3), 'u1'), 32)\n"
        "npyolox.postprocess, npyolox.nms, npyolox.decode_outputs\n"
        "assert not {'PIL', 'onnxruntime'} & set(sys.modules)\n"
        "[getattr(npyolox, name) for name in npyolox.__all__ if name != 'prepare']\n"
        "assert not {'cv2', 'torch', 'onnx', 'av', 'matplotlib', 'distributed'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@given(heads(max_batch=5), st.sampled_from(list(PRESETS)), st.sampled_from([None, 0, 3]))
def test_a_batch_equals_its_items_to_the_bit(case, preset, max_det):
    maps, shape = case
    boxes = [Letterbox.fit((50 + 40 * item, 90), shape, "center") for item in range(len(maps[0]))]
    for outputs in maps, flat(maps):
        options = {"preset": preset, "max_det": max_det}
        together = postprocess(outputs, shape, letterboxes=boxes, **options)
        tapped = postprocess(outputs, shape, letterboxes=boxes, tap=lambda _, own: own, **options)
        for item, letterbox in enumerate(boxes):
            own = [output[item : item + 1] for output in outputs]
            (alone,) = postprocess(own, shape, letterboxes=letterbox, **options)
            for found in together[item], tapped[item]:
                np.testing.assert_equal(vars(found), vars(alone))


def test_one_item_of_only_nan_is_an_error():
    maps = [np.concatenate([level, level * np.nan]) for level in planted((64, 64), {9: SURE})]
    with pytest.raises(ModelError, match="only NaN"):
        postprocess(maps, 64)
