"""npyolox recognises a model's layout and recipe without being told them.

The layout is how the outputs are arranged, and the recipe is how a photo becomes the input tensor.
Most tests take a trained model, rewrite its graph as another exporter would (see exports.py), and
require the same detections from the rewritten model as from its source.

The models called "shapes" are small ones that detect coloured shapes in generated pictures, and
`SHAPES_MODEL` is the one that ships with npyolox. The models called "nano" are real YOLOX-Nano
exports.
"""

import json
from pathlib import Path
from typing import NamedTuple

import exports
import numpy as np
import onnx
import pytest
from exports import Export, derive_model, write_constant_model
from inferences import record_batch_sizes
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

import npyolox
from npyolox import LAYOUTS, RECIPES, Detector, ModelError, load_image, postprocess, preprocess
from npyolox.model.official import SHAPES_MODEL
from npyolox.scenes import make_scene
from npyolox.testing import assert_detections_close
from npyolox.validate.matching import Tolerance, match_detections

DATA_FOLDER = Path(__file__).parents[1] / "data"
# These are the trained models, each with the recipe that it was trained with.
RECIPE_BY_SOURCE_MODEL = {
    "shapes": "megvii",
    "shapes-legacy": "legacy",
    "shapes-centered": "centered",
    "nano-megvii-416": "megvii",
    "nano-legacy-416": "legacy",
    "nano-heads-640": "centered",
}
# A model from `write_constant_model` has a 64 x 64 input. These are the sides of its three grids.
GRID_SIDES = (8, 4, 2)


class SourceModel(NamedTuple):
    """A trained model, the name of its recipe, and a photo in which it detects several objects."""

    path: Path
    recipe: str
    photo: np.ndarray


@pytest.fixture(scope="module", params=RECIPE_BY_SOURCE_MODEL)
def source(request):
    name = request.param
    recipe = RECIPE_BY_SOURCE_MODEL[name]
    if name.startswith("shapes"):
        path = SHAPES_MODEL if name == "shapes" else DATA_FOLDER / f"{name}.onnx"
        return SourceModel(path, recipe, make_scene(1).image)
    # `real_data` and `coco_photos` skip the test if their files are missing, so they are requested
    # only for the nano models.
    path = request.getfixturevalue("real_data") / "models" / f"{name}.onnx"
    return SourceModel(path, recipe, load_image(request.getfixturevalue("coco_photos")[0]))


def stretch(photo, shape):
    """Return the photo resized to exactly this (height, width), so that it needs no padding."""
    tensor, _ = preprocess(photo, shape, "megvii,channels=rgb,placement=stretch")
    return tensor[0].transpose(1, 2, 0).astype(np.uint8)


@pytest.mark.parametrize("export_name", exports.DERIVED_MODELS)
def test_each_layout_is_recognised_and_gives_the_detections_of_its_source(
    source, export_name, tmp_path, monkeypatch
):
    if export_name.startswith("p6") and "416" in source.path.name:
        pytest.skip("a P6 model needs a multiple of 64 as its size, and 416 is not one")
    # A preset is a set of post-processing rules. The default preset averages each kept box with the
    # boxes that it suppresses. The NMS inside the mmdeploy export does not, so that export is
    # compared under the preset "megvii", which also leaves the kept boxes unchanged.
    preset = "megvii" if export_name == "mmdeploy" else "default"
    inferences = record_batch_sizes(monkeypatch)
    detector = Detector(derive_model(source.path, export_name, tmp_path), preset=preset, threads=1)
    assert len(inferences) < 10  # These are the inferences that recognising the model took.
    expected_layout, _ = exports.DERIVED_MODELS[export_name]
    assert detector.info.layout == LAYOUTS[expected_layout]
    assert detector.info.recipe.normalization == RECIPES[source.recipe].normalization

    # npyolox cannot measure whether the model expects the photo at the top left or in the centre of
    # its input, so it guesses from the layout. If the guess is wrong for this source model, the
    # detections agree only on a photo that fills the whole input.
    photo = source.photo
    if detector.info.recipe != RECIPES[source.recipe]:
        photo = stretch(photo, detector.info.input_shape)
    expected = Detector(source.path, recipe=source.recipe, preset=preset, threads=1)(photo)
    assert len(expected) > 2
    value_by_stage = {}  # The `tap` callback stores the result of each stage of detection here.
    assert_detections_close(detector(photo, tap=value_by_stage.setdefault), expected)

    # `postprocess` has no access to the model, and must recognise the layout from the outputs.
    _, letterbox = detector.pipeline.preprocess(photo)
    (detections,) = postprocess(
        value_by_stage["outputs"], letterbox.input_shape, preset=preset, letterboxes=letterbox
    )
    assert_detections_close(detections, expected)


@pytest.mark.parametrize("num_classes", [1, 4, 5])
@pytest.mark.parametrize(
    "layout", ["heads", "megvii", "decoded", "mmyolo", "mmdet", "hailo", "scrambled"]
)
def test_a_layout_is_recognised_when_the_class_count_makes_shapes_ambiguous(
    source, layout, num_classes, tmp_path
):
    """1, 4 or 5 class channels can be mistaken for the objectness (1), the box (4) or both (5)."""
    info = Detector(derive_model(source.path, layout, tmp_path, num_classes), threads=1).info
    assert info.layout == LAYOUTS[layout]
    assert info.num_classes == num_classes
    assert info.names is None


class SingleTensorReader(quantization.CalibrationDataReader):
    """Gives onnxruntime's quantiser one input tensor to calibrate on."""

    def __init__(self, tensor):
        self._feeds = iter([{"images": tensor}])

    def get_next(self):
        return next(self._feeds, None)


def save_with_low_precision(source_path, target_path, precision, calibration_tensor):
    quant_type = quantization.QuantType.QUInt8
    if precision == "float16":
        model = onnx.load(source_path)
        # The converter derives the names of new nodes from the existing names, which must be
        # unique.
        for index, node in enumerate(model.graph.node):
            node.name = f"node{index}"
        onnx.save(convert_float_to_float16(model), target_path)
    elif precision == "int8-dynamic":
        quantization.quantize_dynamic(source_path, target_path, weight_type=quant_type)
    else:
        reader = SingleTensorReader(calibration_tensor)
        quantization.quantize_static(
            source_path, target_path, reader, activation_type=quant_type, weight_type=quant_type
        )


@pytest.mark.parametrize("precision", ["float16", "int8-static", "int8-dynamic"])
def test_a_low_precision_copy_is_recognised_like_its_source(source, precision, tmp_path):
    original = Detector(source.path, threads=1)
    tensor, _ = original.pipeline.preprocess(source.photo)
    save_with_low_precision(source.path, tmp_path / "model.onnx", precision, tensor)
    detector = Detector(tmp_path / "model.onnx", threads=1)
    assert detector.info.layout == original.info.layout
    assert detector.info.recipe == original.info.recipe

    # Plain int8 quantisation destroys the accuracy of YOLOX-Nano's depthwise layers, so the
    # detections of its int8 copies are not compared.
    if precision == "float16" or "shapes" in source.path.name:
        expected = original(source.photo)
        # Low precision moves boxes and scores, so only 75% of the detections must roughly match.
        matching = match_detections(expected, detector(source.photo), Tolerance(box=15, score=0.2))
        assert len(matching.missing) <= 0.25 * len(expected)


def test_external_weights_are_loaded_and_an_error_says_if_they_are_missing(
    shapes_detector, scene, tmp_path
):
    export = Export(SHAPES_MODEL)
    model_path = tmp_path / "model.onnx"
    weights_path = tmp_path / "weights.data"
    export.save(
        model_path, export.head_maps(), save_as_external_data=True, location=weights_path.name
    )
    detector = Detector(model_path)
    assert_detections_close(detector(scene.image), shapes_detector(scene.image))
    assert detector.model.file.paths == (model_path, weights_path)

    weights_path.unlink()
    with pytest.raises(ModelError, match="external weights"):
        Detector(model_path)


def test_metadata_with_the_key_location_is_not_mistaken_for_external_weights(cli, photos):
    """ONNX also uses the key "location" for the file name of external weights."""
    model = onnx.load(SHAPES_MODEL)
    onnx.helper.set_model_props(model, {"location": "Lisbon"})
    onnx.save(model, "model.onnx")
    assert cli("detect", photos, "-m", "model.onnx", "-o", "out").status == 0


def test_with_layout_and_recipe_given_loading_takes_one_inference(monkeypatch):
    inferences = record_batch_sizes(monkeypatch)
    detector = Detector(SHAPES_MODEL, layout="heads", recipe="legacy")
    assert detector.info.recipe == RECIPES["legacy"]
    assert len(inferences) == 1


def test_the_model_that_ships_with_npyolox_loads_without_inference_or_assumption(monkeypatch):
    inferences = record_batch_sizes(monkeypatch)
    assert Detector("shapes").info.assumed == set()
    assert len(inferences) == 0


def test_a_model_that_ignores_its_input_is_refused_unless_its_recipe_is_given(tmp_path):
    # A cell without an object has four box values, a low objectness logit and a low class logit.
    empty_cell = np.array([0.5, 0.5, 1, 1, -9, -3]).reshape(6, 1, 1)
    output_shapes = [(1, 6, side, side) for side in GRID_SIDES]
    path = write_constant_model(tmp_path / "model.onnx", output_shapes, value=empty_cell)
    with pytest.raises(ModelError, match=r"cannot tell.*--recipe"):
        Detector(path)
    assert Detector(path, recipe="megvii").info.num_classes == 1


def test_outputs_that_fit_two_layouts_equally_well_are_refused():
    """With one class and equal values, the objectness map and the class map look the same."""
    outputs = []
    for side in GRID_SIDES:
        outputs.append(np.full((1, 4, side, side), 0.5, np.float32))
        outputs.append(np.full((1, 1, side, side), -9, np.float32))
        outputs.append(np.full((1, 1, side, side), -9, np.float32))
    with pytest.raises(ModelError, match=r"two layouts.*layout="):
        postprocess(outputs, 64)


def test_inspect_reports_the_facts_with_evidence_and_a_working_detector_call(
    cli, scene, shapes_detector, working_folder
):
    # The layout "scrambled" comes from an exporter that reshapes its maps without transposing them.
    path = derive_model(SHAPES_MODEL, "scrambled", working_folder)
    result = cli("inspect", path, "--json")
    facts = json.loads(result.out)
    assert facts["layout"] == "scrambled"
    assert facts["strides"] == [8, 16, 32]
    assert facts["classes"] == 9
    assert facts["recipe"] == "megvii"
    assert "no transpose" in facts["evidence"]["layout"]
    assert "assumed" in facts["evidence"]["recipe"]
    assert "scrambled" in result.err

    # The report includes a line of Python that creates a detector with the facts that were found.
    detector = eval(facts["call"], {"npyolox": npyolox})
    assert_detections_close(detector(scene.image), shapes_detector(scene.image))
    assert facts["call"] in cli("inspect", path).out
