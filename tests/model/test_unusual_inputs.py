"""Models whose input is not the usual float32 ``[1, 3, H, W]`` tensor of a fixed size."""

import json

import numpy as np
import onnx
import pytest
from exports import Export

from npyolox import Detector, InputError, ModelError
from npyolox.model.official import SHAPES_MODEL
from npyolox.testing import assert_detections_close

NANO_MODEL = "models/nano-megvii-416.onnx"


@pytest.mark.parametrize("nhwc", [False, True])
def test_a_uint8_input_works_but_cannot_take_normalised_values(
    shapes_detector, scene, tmp_path, nhwc
):
    export = Export(SHAPES_MODEL).with_input(onnx.TensorProto.UINT8, nhwc=nhwc)
    path = export.save(tmp_path / "model.onnx", export.head_maps())
    assert_detections_close(Detector(path)(scene.image), shapes_detector(scene.image))
    with pytest.raises(ModelError, match="uint8"):
        Detector(path, recipe="legacy")  # This recipe normalises the input.


def test_imgsz_sets_a_dynamic_input_size(shapes_detector, scene, tmp_path):
    export = Export(SHAPES_MODEL).with_input(shape=["n", 3, "h", "w"])
    path = export.save(tmp_path / "model.onnx", [export.flat_rows()])
    assert_detections_close(Detector(path, imgsz=256)(scene.image), shapes_detector(scene.image))
    assert len(Detector(path, imgsz=(192, 256))(scene.image)) == len(scene.xyxy)
    assert Detector(path).info.evidence["input_shape"].startswith("Assumed")
    with pytest.raises(InputError, match="1088"):  # The error suggests the next multiple of 32.
        Detector(path, imgsz=1080)


def test_imgsz_cannot_change_a_fixed_input_size():
    with pytest.raises(InputError, match="fixed at"):
        Detector("shapes", imgsz=320)


def export_without_focus_and_prepare(cli, data, photo, input_shape):
    """Write exported.onnx and prepared.onnx from YOLOX-Nano, and check that they agree.

    Focus is YOLOX's first layer, which turns each 2x2 block of pixels into 12 channels. The export
    leaves that step to the caller, and `prepare` must put it back into the graph.

    Returns:
        A detector for exported.onnx.
    """
    export = Export(data / NANO_MODEL).without_focus(input_shape)
    export.save("exported.onnx", [export.flat_rows()])
    detector = Detector("exported.onnx")
    assert detector.info.input_shape == input_shape
    assert detector.info.names

    assert cli("prepare", "exported.onnx", "-o", "prepared.onnx").status == 0
    prepared_detector = Detector("prepared.onnx")
    assert not prepared_detector.model.input.has_external_focus
    assert_detections_close(prepared_detector(photo), detector(photo))
    return detector


def test_a_model_without_its_focus_layer_gives_the_original_detections(real_data, coco_photos, cli):
    photo = coco_photos[2]
    detector = export_without_focus_and_prepare(cli, real_data, photo, (416, 416))
    assert_detections_close(detector(photo), Detector(real_data / NANO_MODEL)(photo))


def test_an_input_size_that_is_not_a_multiple_of_32_works_but_stays_fixed(
    real_data, coco_photos, cli
):
    photo = coco_photos[2]
    detector = export_without_focus_and_prepare(cli, real_data, photo, (240, 320))

    # At stride 32, the 240 rows of the input are rounded up to 8 rows of cells.
    (output,) = detector.model.run(np.zeros((1, 3, 240, 320), np.float32))
    _, num_anchors, _ = output.shape
    assert num_anchors == 30 * 40 + 15 * 20 + 8 * 10
    annotations = real_data / "coco/instances.json"
    evaluation = cli(
        "eval", real_data / "coco/images", annotations, "-m", "exported.onnx", "--json"
    )
    assert json.loads(evaluation.out)["AP"] > 18

    for model in "exported.onnx", "prepared.onnx":
        result = cli("detect", photo, "-m", model, "--rect")
        assert result.refused("leave that option out")
        assert "try `npyolox prepare`" not in result.err
