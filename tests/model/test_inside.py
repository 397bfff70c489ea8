"""Models with their own post-processing, odd inputs, and models that must give no boxes."""

import json

import numpy as np
import onnxruntime
import pytest
from exports import Export, constant_model

from npyolox import LAYOUTS, Detector, ModelError, postprocess, prepare, preprocess
from npyolox.model.official import SHAPES_MODEL
from npyolox.testing import assert_detections_close

TABLES = {
    "pinto": lambda e: e.table("item class score box"),
    "ti": lambda e: e.table("box score class"),
    "ti-batched": lambda e: e.table("box score class", [1, -1, 6]),
    "mmyolo-nms": Export.mmyolo_nms,
    "paddle": Export.paddle,
    "unheard-of": lambda e: e.table("score item yxyx class"),
}
ALL_LABELS = "megvii,labels=all,iou=0.6,clip=edge"


def saved(build, folder, source=SHAPES_MODEL):
    export = Export(source)
    return export.save(folder / "m.onnx", build(export))


def from_heads(scene, root):
    found = Detector("shapes", preset=ALL_LABELS, conf=0.25**2 if root else 0.25)(scene.image)
    found.confidence = found.confidence ** (0.5 if root else 1)
    return found


@pytest.mark.parametrize("name", TABLES)
def test_own_nms_as_exported_and_prepared(name, scene, tmp_path):
    detector, seen = Detector(saved(TABLES[name], tmp_path), recipe="megvii"), {}
    expected = from_heads(scene, root=name == "paddle")
    assert_detections_close(detector(scene.image, tap=seen.setdefault), expected)
    assert_detections_close(detector([scene.image] * 2)[1], expected)
    assert detector.info.num_classes == 9
    if name != "unheard-of":
        assert detector.info.layout == LAYOUTS[name.removesuffix("-batched")]
        letterbox = preprocess(scene.image, 256)[1]
        assert_detections_close(
            postprocess(seen["outputs"], 256, letterboxes=letterbox)[0], expected
        )

    assert prepare(detector, tmp_path / "cut.onnx")["own NMS cut off"] == "done"
    cut = Detector(tmp_path / "cut.onnx")
    assert cut.info.layout.is_raw_heads
    assert cut.model.input.size == (None, None)
    assert_detections_close(cut(scene.image), expected)
    low = [len(Detector(tmp_path / own, conf=1e-4)(scene.image)) for own in ("m.onnx", "cut.onnx")]
    assert low[0] < low[1]


def test_the_other_commands_take_a_model_with_its_own_nms(data, coco_photos, cli):
    model = data / "models/nano-rows7-416.onnx"
    prepare(model, "cut.onnx")
    assert cli("profile", coco_photos[0], "-m", model, "--runs", 1).status == 0
    assert cli("vectors", data / "coco/images/000000183709.jpg", "-m", model, "-o", "v").status == 0
    assert cli("grid", coco_photos[0], "-m", model, "-o", "g.png").refused("npyolox prepare")
    for own in model, "cut.onnx":
        cli("detect", data / "coco/images", "-m", own, "-o", "out", "--overwrite")
        assert cli("compare", data / "coco/images", "out", "-m", own).status == 0


def test_a_second_nms_runs_only_on_request(scene, tmp_path):
    path = saved(
        lambda e: [e.suppressed("box score class", *e.corners_and_scores(), 0.95)], tmp_path
    )
    own = len(Detector(path)(scene.image))
    for asked in {"iou": 0.45}, {"preset": "default"}, {"agnostic": True}:
        assert len(Detector(path, **asked)(scene.image)) < own


def test_paddle_without_nms_and_rows_without_objectness_run_from_their_heads(
    shapes, scene, tmp_path
):
    path = saved(lambda e: e.paddle(nms=False), tmp_path)
    assert Detector(path).info.recipe.channels == "rgb"
    found = Detector(path, recipe="megvii", preset=ALL_LABELS)(scene.image)
    assert_detections_close(found, from_heads(scene, root=True))

    path = saved(lambda e: [e.op("Concat", *e.corners_and_scores(), axis=2)], tmp_path)
    assert Detector(path).info.num_classes == 9
    assert_detections_close(Detector(path)(scene.image), shapes(scene.image))
    with pytest.raises(ModelError, match="no objectness"):
        Detector(path, layout="decoded,boxes=xyxy")


def own_boxes(session, photo):
    """Run the graph with nothing of ours but the letterbox, and return clipped rows."""
    tensor, letterbox = preprocess(photo, 416)
    first, *labels = session.run(None, {session.get_inputs()[0].name: tensor})
    rows = np.c_[first[0], labels[0][0]] if labels else first[:, [3, 4, 5, 6, 2, 1]]
    rows[:, :4] = letterbox.to_image(rows[:, :4]).clip(0, letterbox.image_shape[::-1] * 2)
    return rows[rows[:, 4] > 0]


@pytest.mark.parametrize(("name", "conf"), [("mmdeploy", 0.01), ("rows7", 0.1)])
def test_real_graphs_and_their_prepared_copies_give_the_same_boxes(
    data, coco_photos, name, conf, tmp_path
):
    path, boxes = data / "models" / f"nano-{name}-416.onnx", 0
    assert set(prepare(path, tmp_path / "cut.onnx").values()) == {"done"}
    detectors = [Detector(own, conf=conf, max_det=100) for own in (path, tmp_path / "cut.onnx")]
    session = onnxruntime.InferenceSession(path)
    for photo in coco_photos:
        expected = own_boxes(session, photo)
        boxes += len(expected)
        for detector in detectors:
            assert_detections_close(detector(photo), expected, box_tol=0.05)
    assert boxes > 20


def test_mmdeploy_keeps_its_ten_boxes_and_is_no_coco_model(data):
    path, photo = data / "models/nano-mmdeploy-416.onnx", data / "coco/images/000000183709.jpg"
    found = Detector(path, conf=0.3)(photo)
    assert (len(found), found.names) == (10, None)
    assert Detector(path, names="person", conf=0.3)(photo).summary() == "10 person"


@pytest.mark.parametrize("shape", [(416, 416), (240, 320)])
def test_focus_outside_the_graph_and_an_odd_size(data, coco_photos, shape, cli, here):
    source = data / "models/nano-megvii-416.onnx"
    path = saved(lambda e: [e.without_focus(shape).flat()], here, source)
    detector, original = Detector(path), Detector(source)
    assert detector.info.input_shape == shape
    assert detector.info.names
    assert cli("prepare", path, "-o", "fast.onnx").status == 0
    fast, photo = Detector("fast.onnx"), coco_photos[2]
    assert not fast.model.input.has_external_focus
    assert_detections_close(fast(photo), detector(photo))
    if shape == (416, 416):
        assert_detections_close(detector(photo), original(photo))
        return
    assert len(detector.model.run(np.zeros((1, 3, *shape), "f4"))[0][0]) == 1580
    ap = json.loads(
        cli("eval", data / "coco/images", data / "coco/instances.json", "-m", path, "--json").out
    )
    assert ap["AP"] > 18
    for model in path, "fast.onnx":
        assert cli("detect", photo, "-m", model, "--rect").refused("leave that option out")
    assert "try `npyolox prepare`" not in cli("detect", photo, "-m", path, "--rect").err


@pytest.mark.parametrize("given", [[], ["--layout", "megvii", "--recipe", "megvii"]])
def test_a_keypoint_head_is_named(data, coco_photos, cli, given):
    run = cli("detect", coco_photos[0], "-m", data / "models/nano-keypoints-480.onnx", *given)
    assert run.refused("keypoint", "[1, 4725, 15]")
    assert "--layout" not in run.err


@pytest.mark.parametrize(
    ("layout", "words"),
    [("flat-logits", "anchors fire"), ("megvii,order=class-box-objectness", "a score of")],
)
def test_a_wrong_layout_is_refused(layout, words, tmp_path):
    with pytest.raises(ModelError, match=words):
        Detector(saved(lambda e: [e.flat()], tmp_path), layout=layout, recipe="megvii")


def test_another_exporters_table_layout_is_refused(tmp_path):
    with pytest.raises(ModelError, match="its layout is ti"):
        Detector(saved(TABLES["ti"], tmp_path), layout="paddle")


@pytest.mark.parametrize("scale", [1.1, 2.5])
def test_scores_that_a_quantiser_has_flattened(scale, tmp_path):
    def build(e):
        rows, zero = e.op("Concat", *e.decoded_parts(), axis=2), np.uint8(3)
        return [e.op("DequantizeLinear", e.op("QuantizeLinear", rows, scale, zero), scale, zero)]

    for given in {}, {"layout": "decoded", "recipe": "megvii"}:
        with pytest.raises(ModelError, match="scores are lost"):
            Detector(saved(build, tmp_path), **given)


@pytest.mark.parametrize(
    ("shapes", "words"),
    [([(1, 7)], "classifier"), ([(300, 6)], "[300, 6]"), ([(1, 300, 6)], "[1, 300, 6]")],
)
def test_only_a_classifier_is_called_one(shapes, words, cli):
    run = cli("inspect", constant_model("m.onnx", shapes))
    assert run.refused(words)
    assert ("classifier" in run.err) == (words == "classifier")


def test_a_tail_that_decodes_otherwise_is_refused(tmp_path):
    def build(e):
        boxes, scores = e.corners_and_scores()
        return [e.suppressed("box score class", e.op("Add", boxes, 4.0), scores)]

    path = saved(build, tmp_path)
    with pytest.raises(ModelError, match="does not decode them as YOLOX does"):
        Detector(path)
    assert Detector(path, layout="ti").info.num_classes == 9


def test_boxes_in_whole_pixels(tmp_path):
    def build(e):
        boxes, scores = e.corners_and_scores()
        return [e.suppressed("box score class", e.op("Floor", boxes), scores)]

    assert Detector(saved(build, tmp_path)).info.layout == LAYOUTS["ti"]
