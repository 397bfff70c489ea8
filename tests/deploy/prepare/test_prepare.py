import json
from pathlib import Path

import exports
import numpy as np
import onnx
import onnxruntime
import pytest

from npyolox import LAYOUTS, RECIPES, Detector, ModelError, preprocess
from npyolox.deploy.prepare import steps as preparing
from npyolox.deploy.prepare.steps import prepare
from npyolox.model.file import OBJECTNESS_FLOOR_DECLARATION, OBJECTNESS_FLOOR_INPUT
from npyolox.model.official import SHAPES_MODEL
from npyolox.model.session import Model
from npyolox.scenes import make_scene
from npyolox.testing import assert_detections_close


@pytest.fixture(scope="module")
def prepared(shapes, tmp_path_factory):
    prepare(shapes, path := tmp_path_factory.mktemp("prepared") / "m.onnx")
    return path


@pytest.mark.parametrize("name", exports.LAYOUTS)
def test_every_layout_keeps_its_detections(name, scene, tmp_path):
    original = Detector(exports.derive(SHAPES_MODEL, name, tmp_path), threads=1)
    prepare(original, tmp_path / "out.onnx")
    onnx.checker.check_model(tmp_path / "out.onnx")
    detector = Detector(tmp_path / "out.onnx", threads=1)
    assert_detections_close(detector(scene.image), original(scene.image))
    if name not in ("p6-heads", "p6-flat"):  # these end in more than convolutions
        assert detector.info.layout == LAYOUTS["heads"]
        assert (detector.model.input.batch_size, detector.model.input.size) == (None, (None, None))


@pytest.mark.parametrize("classes", [1, 4])
def test_objectness_and_class_are_not_mixed_up(classes, scene, tmp_path):
    model = onnx.load(SHAPES_MODEL)
    for tensor in model.graph.initializer:
        if ".classes." in tensor.name:
            tensor.CopyFrom(
                onnx.numpy_helper.from_array(
                    onnx.numpy_helper.to_array(tensor)[:classes], tensor.name
                )
            )
    model.graph.ClearField("value_info")
    onnx.save(model, tmp_path / "few.onnx")
    original = Detector(exports.derive(tmp_path / "few.onnx", "mmdet", tmp_path))
    assert prepare(original, tmp_path / "out.onnx")["raw heads exposed"] == "done"
    np.testing.assert_allclose(
        Detector(tmp_path / "out.onnx")(scene.image).objectness,
        original(scene.image).objectness,
        atol=1e-5,
    )


@pytest.mark.parametrize("name", ["megvii-416", "legacy-416", "heads-640", "scrambled-640"])
def test_real_models_take_every_step(data, coco_photos, name, tmp_path):
    original = Detector(data / "models" / f"nano-{name}.onnx", threads=1)
    assert set(prepare(original, tmp_path / "out.onnx").values()) == {"done"}
    detector = Detector(tmp_path / "out.onnx", threads=1)
    for photo in coco_photos[::8]:
        assert_detections_close(detector(photo), original(photo))


def test_metadata_makes_the_probe_needless(prepared, shapes, monkeypatch):
    monkeypatch.setattr(Model, "run", None)
    assert Detector(prepared).info == shapes.info
    assert Detector(prepared, recipe="legacy").info.recipe == RECIPES["legacy"]


def test_metadata_version_1_opens_and_a_newer_one_is_refused(tmp_path):
    stored = {
        "version": 1,
        "input_shape": [256, 256],
        "layout": "heads",
        "strides": [8, 16, 32],
        "num_classes": 9,
        "recipe": "megvii,pad_value=0",
    }
    model = onnx.load(SHAPES_MODEL)
    for version in 1, 3:
        names = str(dict(enumerate("abcdefgh猫")))
        onnx.helper.set_model_props(
            model, {"npyolox": json.dumps({**stored, "version": version}), "names": names}
        )
        onnx.save(model, tmp_path / f"{version}.onnx")
    info = Detector(tmp_path / "1.onnx").info
    assert (info.recipe.pad_value, info.names[-1]) == (0, "猫")
    with pytest.raises(ModelError, match="upgrade npyolox"):
        Detector(tmp_path / "3.onnx")


def test_other_programs_get_every_value_and_no_warning(prepared, shapes, scene, capfd):
    tensor, session = preprocess(scene.image, 256)[0], onnxruntime.InferenceSession(prepared)
    assert [port.name for port in session.get_inputs()] == ["images"]
    for ours, original in zip(
        session.run(None, {"images": tensor}), shapes.model.run(tensor), strict=True
    ):
        np.testing.assert_allclose(ours, original, atol=1e-3)
    assert capfd.readouterr() == ("", "")
    (port,) = onnx.load_from_string(OBJECTNESS_FLOOR_DECLARATION).graph.input
    assert port == onnx.helper.make_tensor_value_info(
        OBJECTNESS_FLOOR_INPUT, onnx.TensorProto.FLOAT, [1]
    )


@pytest.mark.parametrize("cells", [0, 1, 5, 400])
@pytest.mark.parametrize("batch", [1, 2])
def test_classes_are_true_wherever_objectness_passes(prepared, cells, batch):
    """Noise puts the best cells anywhere, and a small input puts most of them at a border."""
    model = Detector(prepared).model
    for seed in range(6):
        tensor = np.random.default_rng(seed).uniform(0, 255, (batch, 3, 96, 160)).astype("f4")
        whole = model.run(tensor)
        floor = np.sort(whole[0][:, 4].ravel())[::-1][min(cells, 239)] + 1e-4
        for sparse, dense in zip(model.run(tensor, floor=floor), whole, strict=True):
            passing = np.broadcast_to(dense[:, 4:5] >= floor, dense.shape)
            np.testing.assert_allclose(sparse[passing], dense[passing], atol=1e-4)
            np.testing.assert_array_equal(sparse[:, :5], dense[:, :5])
        finest = model.run(tensor, floor=floor)[0]
        assert (finest[:, 5:] == -100).any() == (cells < 400)


@pytest.mark.parametrize("recipe", ["megvii", "megvii,placement=center"])
def test_rect_pads_to_the_next_stride(prepared, recipe):
    detector, seen = Detector(prepared, rect=True, recipe=recipe), {}
    wide, tall = (make_scene(3, shape, 2) for shape in ((360, 640), (640, 360)))
    detector(wide.image, tap=seen.setdefault)
    assert seen["input"].shape == (1, 3, 160, 256)
    for found, scene in zip(detector([wide.image, tall.image]), (wide, tall), strict=True):
        truth = np.c_[scene.xyxy, np.ones(len(scene.xyxy)), scene.class_id]
        assert_detections_close(found, truth, box_tol=8, score_tol=1)


def test_a_rewrite_that_changes_results_is_left_out(shapes, scene, tmp_path, monkeypatch):
    def sabotage(draft, info, source):
        (model := onnx.ModelProto()).CopyFrom(draft.model)
        bias = next(t for t in model.graph.initializer if t.name.endswith("2.box.bias"))
        bias.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(bias) + 0.05, bias.name)
        )
        yield draft._replace(model=model)

    monkeypatch.setattr(preparing, "_STEPS", {"sabotage": sabotage})
    assert prepare(shapes, tmp_path / "m.onnx")["sabotage"].startswith("left out")
    assert_detections_close(Detector(tmp_path / "m.onnx")(scene.image), shapes(scene.image))


def test_the_command(cli, prepared):
    assert cli("prepare", prepared, "-o", "m.onnx", "--no-branches").refused("original")
    Path("names.txt").write_text("\n".join("abcdefghi"))
    assert (
        cli("prepare", "shapes", "-o", "m.onnx", "--names", "names.txt", "--no-branches").status
        == 0
    )
    assert Detector("m.onnx").info.names == tuple("abcdefghi")
    assert "If" not in {node.op_type for node in onnx.load("m.onnx").graph.node}
    assert cli("prepare", "shapes", "-o", "m.onnx").refused("--overwrite")
    assert cli("prepare", "m.onnx", "-o", "./m.onnx", "--overwrite").refused("also an input")
