"""A model or file that npyolox cannot run is refused, with an error that says what it is.

Running such a model would give boxes that look plausible and are wrong.

A layout describes how a model's outputs are arranged, and a recipe describes how a photo becomes
the input tensor. "megvii" names the layout and the recipe of Megvii's original YOLOX.
`SHAPES_MODEL` is the path of the tiny built-in YOLOX model. `Export` and `derive_model` rebuild a
model with other outputs.
"""

import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
from exports import Export, derive_model, write_constant_model

from npyolox import Detector, ModelError
from npyolox.model.official import SHAPES_MODEL

# `write_constant_model` writes a model that ignores its input, which is 64 x 64 by default. For
# that input and the strides 8, 16 and 32, YOLOX would have grids with these sides, and 84 anchors.
GRID_SIDES = (8, 4, 2)

# For empty background, a YOLOv5 anchor has these logits: 4 for the box, 1 for objectness and 80 for
# the classes. Each cell of YOLOv5's grid has three anchors.
YOLOV5_ANCHOR_LOGITS = [0, 0, 0, 0, -9] + [-4] * 80
YOLOV5_CELL_LOGITS = np.tile(YOLOV5_ANCHOR_LOGITS, 3).reshape(255, 1, 1)


@pytest.mark.parametrize(
    ("output_shapes", "output_value", "message_fragment"),
    [
        ([(1, 1000)], 0, "classifier"),
        ([(1, 3 * 84, 85)], 0, "YOLOv5"),
        ([(1, 3, side, side, 85) for side in GRID_SIDES], 0, "YOLOv5"),
        ([(1, 255, side, side) for side in GRID_SIDES], YOLOV5_CELL_LOGITS, "YOLOv5"),
        ([(1, 11, 84)], 0, "YOLOv8"),  # YOLOv8 has its anchors on the last axis.
        ([(1, 84, 85)], 0.5, "sigmoid twice"),  # A second sigmoid turns a score of 0 into 0.5.
        ([(1, 84, 85)], np.nan, "only NaN"),
        ([(1, 3, 64, 64)], 0, "no YOLOX layout"),
    ],
)
def test_a_model_that_is_not_a_working_yolox_is_identified_by_its_outputs(
    output_shapes, output_value, message_fragment, cli
):
    write_constant_model("model.onnx", output_shapes, value=output_value)
    assert cli("inspect", "model.onnx").refused("model.onnx", message_fragment)


def test_yolov8_at_its_usual_size_is_identified(cli):
    # The output has 4 box values and 80 class scores for each of 8400 anchors.
    write_constant_model("model.onnx", [(1, 84, 8400)], input_shape=(1, 3, 640, 640))
    assert cli("inspect", "model.onnx").refused("YOLOv8")


def test_a_model_whose_input_is_not_an_image_is_refused(cli):
    write_constant_model("model.onnx", [(1, 9)], input_shape=(1, 128))
    assert cli("inspect", "model.onnx").refused("one image")


def test_a_single_row_of_scores_is_called_a_classifier(cli):
    write_constant_model("model.onnx", [(1, 7)])
    assert cli("inspect", "model.onnx").refused("classifier")


@pytest.mark.parametrize("output_shape", [[300, 6], [1, 300, 6]])
def test_a_table_with_many_rows_is_not_called_a_classifier(output_shape, cli):
    write_constant_model("model.onnx", [output_shape])
    result = cli("inspect", "model.onnx")
    assert result.refused(str(output_shape))
    assert "classifier" not in result.err


@pytest.mark.parametrize("options", [[], ["--layout", "megvii", "--recipe", "megvii"]])
def test_a_keypoint_model_is_identified(real_data, coco_photos, cli, options):
    model = real_data / "models/nano-keypoints-480.onnx"
    result = cli("detect", coco_photos[0], "-m", model, *options)
    output_shape_text = "[1, 4725, 15]"
    assert result.refused("keypoint", output_shape_text)
    assert "--layout" not in result.err  # No layout would help, so none may be suggested.


@pytest.mark.parametrize(
    ("wrong_layout", "message_fragment"),
    [
        # The model's probabilities are mistaken for logits, so they all become 0.5 or more.
        ("flat-logits", "anchors detect an object on a blank image"),
        # Box values are mistaken for scores, so some scores lie outside 0 to 1.
        ("megvii,order=class-box-objectness", "a score of"),
    ],
)
def test_a_wrong_layout_option_is_refused(wrong_layout, message_fragment, tmp_path):
    correct_layout = "megvii"
    path = derive_model(SHAPES_MODEL, correct_layout, tmp_path)
    with pytest.raises(ModelError, match=message_fragment):
        Detector(path, layout=wrong_layout, recipe="megvii")


@pytest.mark.parametrize("quantization_step", [1.1, 2.5])
def test_scores_quantised_in_one_tensor_with_decoded_boxes_are_refused(quantization_step, tmp_path):
    """A quantisation step that suits boxes in pixels is larger than the whole range of a score."""
    export = Export(SHAPES_MODEL)
    rows = export.op("Concat", *export.decoded_parts(), axis=2)
    zero_point = np.uint8(3)
    quantized = export.op("QuantizeLinear", rows, quantization_step, zero_point)
    dequantized = export.op("DequantizeLinear", quantized, quantization_step, zero_point)
    path = export.save(tmp_path / "model.onnx", [dequantized])
    for options in {}, {"layout": "decoded", "recipe": "megvii"}:
        with pytest.raises(ModelError, match="scores are lost"):
            Detector(path, **options)


GIT_LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


@pytest.mark.parametrize(
    ("content", "message_fragment"),
    [
        pytest.param(b"", "empty", id="empty file"),
        pytest.param(GIT_LFS_POINTER, "git lfs pull", id="Git LFS pointer"),
        pytest.param(b"\n\n<!DOCTYPE html><html></html>", "HTML", id="web page"),
        pytest.param(pickle.dumps({"model": 1}, protocol=2), "PyTorch", id="pickled checkpoint"),
        pytest.param(SHAPES_MODEL.read_bytes()[:200_000], "truncated", id="partial download"),
        pytest.param(b"hello", "not an ONNX file", id="text"),
    ],
)
def test_a_file_that_is_not_a_complete_onnx_model_is_identified(content, message_fragment, cli):
    Path("model.onnx").write_bytes(content)
    assert cli("inspect", "model.onnx").refused("model.onnx", message_fragment)


def test_a_zipped_pytorch_checkpoint_is_refused_with_the_name_of_the_export_script(cli):
    with zipfile.ZipFile("model.pth", "w") as archive:
        archive.writestr("archive/data.pkl", "x")
    assert cli("inspect", "model.pth").refused("export_onnx.py")
