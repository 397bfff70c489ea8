"""Post-processing gives the same results as other YOLOX implementations on real model outputs.

The fixture ``real_data`` is the folder of test data. Its subfolder ``recorded`` holds the model
outputs for four COCO photos, together with the detections that other implementations computed from
those outputs. In each .npz file, the detections have a key of the form ``<preset>_<conf>_<iou>``.
The preset is npyolox's name for the post-processing rules of the implementation:

- ``megvii``: the PyTorch code of the original YOLOX, by Megvii.
- ``megvii-onnx``: Megvii's NumPy demo for ONNX models.
- ``classic``: the tutorial ``bubbliiiing/yolox-pytorch``.

The outputs in ``*-megvii-416.npz`` have one row per anchor, and those in ``*-heads-640.npz`` have
one map per stride. The number is the model's input size.
"""

import numpy as np
import pytest
from PIL import Image

from npyolox import Letterbox, decode_outputs, non_max_suppression, postprocess

pytestmark = pytest.mark.parametrize(
    "photo_id", ["000000183709", "000000343803", "000000350679", "000000530836"]
)

BOX_TOLERANCE_PIXELS = 1e-3
SCORE_TOLERANCE = 1e-6

# Every compared row starts with a box. The remaining columns are scores or a class id.
BOX = slice(0, 4)
AFTER_BOX = slice(4, None)


def assert_rows_close(actual, expected, pixels_per_box_unit=1):
    """Compare two tables. For boxes that are fractions of the input, pass the input's size."""
    box_tolerance = BOX_TOLERANCE_PIXELS / pixels_per_box_unit
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual[:, BOX], expected[:, BOX], rtol=0, atol=box_tolerance)
    np.testing.assert_allclose(
        actual[:, AFTER_BOX], expected[:, AFTER_BOX], rtol=0, atol=SCORE_TOLERANCE
    )


def test_the_megvii_preset_equals_megviis_pytorch_code(real_data, photo_id):
    recorded = np.load(real_data / "recorded" / f"{photo_id}-megvii-416.npz")
    for conf, iou in [(0.25, 0.45), (0.001, 0.65)]:
        (detections,) = postprocess([recorded["output"]], 416, preset="megvii", conf=conf, iou=iou)
        class_probability = detections.confidence / detections.objectness
        rows = np.column_stack(
            [detections.xyxy, detections.objectness, class_probability, detections.class_id]
        )
        assert_rows_close(rows, recorded[f"megvii_{conf}_{iou}"])


def test_the_megvii_onnx_preset_equals_megviis_numpy_demo(real_data, photo_id):
    recorded = np.load(real_data / "recorded" / f"{photo_id}-megvii-416.npz")
    with Image.open(real_data / "coco" / "images" / f"{photo_id}.jpg") as photo:
        letterbox = Letterbox.fit((photo.height, photo.width), (416, 416))
    (detections,) = postprocess(
        [recorded["output"]], 416, preset="megvii-onnx", letterboxes=letterbox
    )
    rows = np.column_stack([detections.xyxy, detections.confidence, detections.class_id])
    assert_rows_close(rows, recorded["megvii-onnx_0.1_0.45"])  # the preset's own conf and iou


def test_decode_outputs_and_non_max_suppression_equal_the_tutorial_code(real_data, photo_id):
    recorded = np.load(real_data / "recorded" / f"{photo_id}-heads-640.npz")
    maps = [recorded[f"output{level}"] for level in range(3)]

    # `decode_outputs` and `non_max_suppression` give boxes as fractions of the input size.
    decoded = decode_outputs(maps, (640, 640))
    # The file holds the tutorial's decoded values for only every 7th anchor.
    assert_rows_close(decoded[0, ::7], recorded["decoded_every_7th"][0], pixels_per_box_unit=640)
    for conf, iou in [(0.5, 0.4), (0.05, 0.5)]:
        (rows,) = non_max_suppression(decoded, conf, iou)
        assert_rows_close(rows, recorded[f"classic_{conf}_{iou}"], pixels_per_box_unit=640)
