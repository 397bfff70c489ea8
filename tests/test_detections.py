"""Test the conversions of `Detections` to other forms, and several ways to call a `Detector`.

"shapes" is the name of the small model that is built into the package, and ``SHAPES_MODEL`` is its
path. The tests use these fixtures:

- ``shapes_detector`` is a `Detector` for that model.
- ``scene.image`` is a generated picture, 640 wide and 480 high, in which the model finds objects.
- ``photos`` writes more such pictures, as photos/0.jpg to photos/3.jpg.
- ``cli`` runs an npyolox command.
"""

import io
import json
import pickle

import pandas as pd
import pytest
from PIL import Image

from npyolox import Detections, Detector, ImageError, InputError, prepare
from npyolox.model.official import SHAPES_MODEL
from npyolox.model.session import Model
from npyolox.testing import assert_detections_close


def test_to_dict_equals_the_jsonl_output_and_from_dict_reverses_it(shapes_detector, photos, cli):
    detections = shapes_detector("photos/1.jpg")
    record = json.loads(cli("detect", "photos/1.jpg", "-m", "shapes", "--format", "jsonl").out)
    assert detections.to_dict() == record
    assert Detections.from_dict(record).to_dict() == record

    empty_record = detections[:0].to_dict()
    assert len(Detections.from_dict(empty_record)) == 0


@pytest.mark.parametrize(
    "record", [{}, {"detections": [{"box": [1]}]}, {"version": 9, "detections": []}]
)
def test_from_dict_rejects_a_malformed_dict_or_a_newer_format_version(record):
    with pytest.raises(InputError, match="not a record"):
        Detections.from_dict(record)


def test_to_rows_gives_a_data_frame_with_the_boxes_and_names(shapes_detector, scene):
    detections = shapes_detector(scene.image)
    table = pd.DataFrame(detections.to_rows())
    assert (table[["x1", "y1", "x2", "y2"]].to_numpy() == detections.xyxy).all()
    assert list(table["class_name"]) == list(detections.class_name)


def test_tolist_gives_plain_python_values(shapes_detector, scene):
    box, confidence, class_id, class_name = shapes_detector(scene.image).tolist()[0]
    assert [type(coordinate) for coordinate in box] == [float, float, float, float]
    assert type(confidence) is float
    assert type(class_id) is int
    assert type(class_name) is str


def test_to_supervision_keeps_the_boxes_and_names(shapes_detector, scene):
    detections = shapes_detector(scene.image)
    converted = detections.to_supervision()
    assert (converted.xyxy == detections.xyxy).all()
    assert list(converted["class_name"]) == list(detections.class_name)
    assert len(detections[:0].to_supervision()) == 0


def test_the_html_table_escapes_class_names(shapes_detector, scene):
    detections = shapes_detector(scene.image)
    detections.names = ("<b>",) * len(detections.names)
    assert detections._repr_html_().count("<td>&lt;b&gt;</td>") == len(detections)


def test_crops_are_rounded_outwards_and_limited_to_the_photo(shapes_detector, scene):
    fractional_box = [10.2, 20, 30.5, 25]
    box_partly_outside = [-9, -9, 4, 3]
    empty_box_in_the_corner = [640, 480, 640, 480]
    detections = shapes_detector(scene.image)[:3]
    detections.xyxy[:] = [fractional_box, box_partly_outside, empty_box_in_the_corner]

    crops = detections.crops(scene.image)
    # Even an empty box gives a crop of one pixel.
    assert [crop.shape for crop in crops] == [(5, 21, 3), (3, 4, 3), (1, 1, 3)]
    assert (crops[0] == scene.image[20:25, 10:31]).all()


def test_crops_rejects_a_photo_of_another_shape(shapes_detector, scene):
    detections = shapes_detector(scene.image)
    with pytest.raises(InputError, match=r"belong to a photo of shape \(480, 640\)"):
        detections.crops(scene.image[:99])


def test_options_passed_to_a_call_apply_to_that_call_only(shapes_detector, scene, tmp_path):
    # `prepare` writes a faster copy of the model, which takes the confidence threshold as an input
    # and skips the class scores of anchors whose objectness is below it. The copy is tested too,
    # because a call's `conf` must also be passed to that input.
    prepare(shapes_detector, tmp_path / "prepared.onnx")
    for detector in (shapes_detector, Detector(tmp_path / "prepared.onnx")):
        default_count = len(detector(scene.image))
        # Each of these options changes the number of detections. The last sets conf for class 1.
        for options in ({"conf": 0.001}, {"iou": 0.99}, {"classes": 1}, {"conf": {1: 1e-4}}):
            expected = Detector("shapes", **options)(scene.image)
            assert len(expected) != default_count
            assert_detections_close(detector(scene.image, **options), expected)
            assert len(detector(scene.image)) == default_count


def test_a_model_can_be_given_as_bytes_and_a_photo_as_an_open_binary_file(
    shapes_detector, scene, photos
):
    detector = Detector(SHAPES_MODEL.read_bytes())
    png_file = io.BytesIO()
    Image.fromarray(scene.image).save(png_file, "png")

    # The same file object is read three times, without being rewound by the caller.
    detections = detector(png_file)
    assert_detections_close(detections, shapes_detector(scene.image))
    assert len(detections.crops(png_file)) == len(detections)
    streamed_detections = next(detector.stream(png_file))
    assert len(streamed_detections) == len(detections)

    with open("photos/1.jpg", "rb") as binary_file:
        assert_detections_close(detector(binary_file), shapes_detector("photos/1.jpg"))
    with open("photos/1.jpg") as text_file, pytest.raises(ImageError, match="binary mode"):
        detector(text_file)


def test_unpickling_a_detector_a_second_time_reuses_the_loaded_model(scene, monkeypatch):
    pickled_detector = pickle.dumps(Detector("shapes"))
    first_detector = pickle.loads(pickled_detector)
    expected = first_detector(scene.image)

    # Replace the method that loads a model into onnxruntime with None, so that calling it fails.
    monkeypatch.setattr(Model, "_open_session", None)
    second_detector = pickle.loads(pickled_detector)
    assert_detections_close(second_detector(scene.image), expected)
