import json
import pickle
import zipfile
from pathlib import Path

import exports
import numpy as np
import onnx
import pytest
from exports import Export, constant_model, derive
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

from npyolox import (
    LAYOUTS,
    RECIPES,
    Detector,
    InputError,
    ModelError,
    load_image,
    postprocess,
    preprocess,
)
from npyolox.model.official import SHAPES_MODEL
from npyolox.model.session import Model
from npyolox.scenes import make_scene
from npyolox.testing import assert_detections_close
from npyolox.validate.matching import Tolerance, match_detections

VARIANTS = Path(__file__).parents[1] / "data"
SOURCES = {
    "shapes": "megvii",
    "shapes-legacy": "legacy",
    "shapes-centered": "centered",
    "nano-megvii-416": "megvii",
    "nano-legacy-416": "legacy",
    "nano-heads-640": "centered",
}


@pytest.fixture(scope="module", params=SOURCES)
def source(request):
    """A model's path, its recipe, and a photo in which it finds something."""
    name = request.param
    if name.startswith("shapes"):
        path = SHAPES_MODEL if name == "shapes" else VARIANTS / f"{name}.onnx"
        return path, SOURCES[name], make_scene(1).image
    path = request.getfixturevalue("data") / "models" / f"{name}.onnx"
    return path, SOURCES[name], load_image(request.getfixturevalue("coco_photos")[0])


@pytest.fixture
def inferences(monkeypatch):
    calls, run = [], Model.run
    monkeypatch.setattr(Model, "run", lambda *a, **k: calls.append(1) or run(*a, **k))
    return calls


@pytest.mark.parametrize("name", exports.LAYOUTS)
def test_each_layout_gives_its_sources_detections(source, name, tmp_path, inferences):
    path, recipe, photo = source
    if name.startswith("p6") and "416" in path.name:
        pytest.skip("416 is no multiple of 64")
    preset = "megvii" if name == "mmdeploy" else "default"  # its own NMS is hard
    detector = Detector(derive(path, name, tmp_path), preset=preset, threads=1)
    assert len(inferences) < 10
    assert detector.info.layout == LAYOUTS[exports.LAYOUTS[name][0]]
    assert detector.info.recipe.normalization == RECIPES[recipe].normalization

    # No model shows where it wants its padding. Where that is not its family's, only a photo
    # that needs none can give the source's detections.
    if detector.info.recipe != RECIPES[recipe]:
        square = preprocess(
            photo, detector.info.input_shape, "megvii,channels=rgb,placement=stretch"
        )
        photo = square[0][0].transpose(1, 2, 0).astype(np.uint8)
    expected, seen = Detector(path, recipe=recipe, preset=preset, threads=1)(photo), {}
    assert len(expected) > 2
    assert_detections_close(detector(photo, tap=seen.setdefault), expected)
    letterbox = detector.pipeline.preprocess(photo)[1]
    (alone,) = postprocess(
        seen["outputs"], letterbox.input_shape, preset=preset, letterboxes=letterbox
    )
    assert_detections_close(alone, expected)


@pytest.mark.parametrize("classes", [1, 4, 5])
@pytest.mark.parametrize(
    "name", ["heads", "megvii", "decoded", "mmyolo", "mmdet", "hailo", "scrambled"]
)
def test_class_counts_that_make_shapes_ambiguous(source, name, classes, tmp_path):
    info = Detector(derive(source[0], name, tmp_path, classes), threads=1).info
    assert (info.layout, info.num_classes, info.names) == (LAYOUTS[name], classes, None)


@pytest.mark.parametrize("kind", ["float16", "int8-static", "int8-dynamic"])
def test_low_precision_models(source, kind, tmp_path):
    path, _, photo = source
    original, target = Detector(path, threads=1), tmp_path / "model.onnx"
    if kind == "float16":
        model = onnx.load(path)
        for index, node in enumerate(model.graph.node):
            node.name = f"node{index}"  # the converter names its own nodes after these
        onnx.save(convert_float_to_float16(model), target)
    elif kind == "int8-dynamic":
        quantization.quantize_dynamic(path, target, weight_type=quantization.QuantType.QUInt8)
    else:
        feeds = iter([{"images": original.pipeline.preprocess(photo)[0]}, None])
        reader = type("Reader", (), {"get_next": lambda self: next(feeds)})()
        quantization.quantize_static(
            path,
            target,
            reader,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QUInt8,
        )
    detector = Detector(target, threads=1)
    assert (detector.info.layout, detector.info.recipe) == (
        original.info.layout,
        original.info.recipe,
    )
    if kind == "float16" or "shapes" in path.name:  # plain int8 ruins nano's depthwise layers
        expected = original(photo)
        assert len(
            match_detections(expected, detector(photo), Tolerance(15, 0.2)).expected_index
        ) >= 0.75 * len(expected)


@pytest.mark.parametrize("nhwc", [False, True])
def test_uint8_input(shapes, scene, tmp_path, nhwc):
    export = Export(SHAPES_MODEL).with_input(onnx.TensorProto.UINT8, nhwc=nhwc)
    path = export.save(tmp_path / "m.onnx", export.maps())
    assert_detections_close(Detector(path)(scene.image), shapes(scene.image))
    with pytest.raises(ModelError, match="uint8"):
        Detector(path, recipe="legacy")


def test_dynamic_size(shapes, scene, tmp_path):
    export = Export(SHAPES_MODEL).with_input(shape=["n", 3, "h", "w"])
    path = export.save(tmp_path / "m.onnx", [export.flat()])
    assert_detections_close(Detector(path, imgsz=256)(scene.image), shapes(scene.image))
    assert len(Detector(path, imgsz=(192, 256))(scene.image)) == len(scene.xyxy)
    assert "assumed" in Detector(path).info.evidence["input_shape"]
    with pytest.raises(InputError, match="1088"):
        Detector(path, imgsz=1080)
    with pytest.raises(InputError, match="fixed at"):
        Detector("shapes", imgsz=320)


def test_external_weights(shapes, scene, tmp_path):
    export = Export(SHAPES_MODEL)
    path = export.save(
        tmp_path / "m.onnx", export.maps(), save_as_external_data=True, location="m.data"
    )
    detector = Detector(path)
    assert_detections_close(detector(scene.image), shapes(scene.image))
    assert detector.model.file.paths == (path, tmp_path / "m.data")
    (tmp_path / "m.data").unlink()
    with pytest.raises(ModelError, match="external weights"):
        Detector(path)


def test_options_leave_one_check_and_the_embedded_model_needs_none(inferences):
    assert Detector(SHAPES_MODEL, layout="heads", recipe="legacy").info.recipe == RECIPES["legacy"]
    assert inferences.pop()
    assert Detector("shapes").info.assumed == set()
    assert not inferences


def test_a_model_that_ignores_its_input_is_refused_until_told(tmp_path):
    quiet = np.array([0.5, 0.5, 1, 1, -9, -3])[:, None, None]
    path = constant_model(tmp_path / "m.onnx", [(1, 6, n, n) for n in (8, 4, 2)], value=quiet)
    with pytest.raises(ModelError, match=r"cannot tell.*--recipe"):
        Detector(path)
    assert Detector(path, recipe="megvii").info.num_classes == 1


def test_a_close_call_between_layouts_is_refused():
    values = {4: 0.5, 1: -9}
    maps = [np.full((1, k, n, n), values[k], "f4") for n in (8, 4, 2) for k in (4, 1, 1)]
    with pytest.raises(ModelError, match=r"two layouts.*layout="):
        postprocess(maps, 64)


YOLOV5_CELL = np.tile([0, 0, 0, 0, -9] + [-4] * 80, 3)[:, None, None]


@pytest.mark.parametrize(
    ("shapes", "value", "words"),
    [
        ([(1, 1000)], 0, "classifier"),
        ([(1, 252, 85)], 0, "YOLOv5"),
        ([(1, 3, n, n, 85) for n in (8, 4, 2)], 0, "YOLOv5"),
        ([(1, 255, n, n) for n in (8, 4, 2)], YOLOV5_CELL, "YOLOv5"),
        ([(1, 11, 84)], 0, "YOLOv8"),
        ([(1, 84, 85)], 0.5, "sigmoid twice"),
        ([(1, 84, 85)], np.nan, "only NaN"),
        ([(1, 3, 64, 64)], 0, "no YOLOX layout"),
    ],
)
def test_other_models_are_named(shapes, value, words, cli):
    constant_model("m.onnx", shapes, value=value)
    assert cli("inspect", "m.onnx").refused("m.onnx", words)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
        (b"\n\n<!DOCTYPE html><html></html>", "HTML"),
        (pickle.dumps({"model": 1}, 2), "PyTorch"),
        (SHAPES_MODEL.read_bytes()[:200_000], "truncated"),
        (b"hello", "not an ONNX file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named(content, words, cli):
    Path("m.onnx").write_bytes(content)
    assert cli("inspect", "m.onnx").refused("m.onnx", words)


def test_yolov8_at_its_usual_size_is_named(cli):
    assert cli("inspect", constant_model("m.onnx", [(1, 84, 8400)], (1, 3, 640, 640))).refused(
        "YOLOv8"
    )


def test_a_zipped_checkpoint_and_a_text_model_are_named(cli):
    with zipfile.ZipFile("m.pth", "w") as archive:
        archive.writestr("archive/data.pkl", "x")
    assert cli("inspect", "m.pth").refused("export_onnx.py")
    assert cli("inspect", constant_model("m.onnx", [(1, 9)], (1, 128))).refused("one image")


def test_inspect_gives_evidence_and_a_call_that_works(cli, scene, shapes, here):
    path = derive(SHAPES_MODEL, "scrambled", here)
    run = cli("inspect", path, "--json")
    facts = json.loads(run.out)
    assert (facts["layout"], facts["strides"], facts["classes"], facts["recipe"]) == (
        "scrambled",
        [8, 16, 32],
        9,
        "megvii",
    )
    assert "no transpose" in facts["evidence"]["layout"]
    assert "scrambled" in run.err
    assert "assumed" in facts["evidence"]["recipe"]
    detector = eval(facts["call"], {"npyolox": __import__("npyolox")})
    assert_detections_close(detector(scene.image), shapes(scene.image))
    assert facts["call"] in cli("inspect", path).out


def test_metadata_with_the_key_location(cli, photos):
    model = onnx.load(SHAPES_MODEL)
    onnx.helper.set_model_props(model, {"location": "Lisbon"})
    onnx.save(model, "m.onnx")
    assert cli("detect", photos, "-m", "m.onnx", "-o", "out").status == 0
