"""Results as data."""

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


def test_a_record_and_its_inverse(shapes, photos, cli):
    found = shapes("photos/1.jpg")
    line = cli("detect", "photos/1.jpg", "-m", "shapes", "--format", "jsonl").out
    assert json.loads(line) == found.to_dict() == Detections.from_dict(json.loads(line)).to_dict()
    assert len(Detections.from_dict(found[:0].to_dict())) == 0
    for broken in {}, {"detections": [{"box": [1]}]}, {"version": 9, "detections": []}:
        with pytest.raises(InputError, match="not a record"):
            Detections.from_dict(broken)


def test_rows_tuples_supervision_and_html(shapes, scene):
    found = shapes(scene.image)
    table = pd.DataFrame(found.to_rows())
    assert (table[["x1", "y1", "x2", "y2"]].to_numpy() == found.xyxy).all()
    box, confidence, class_id, name = found.tolist()[0]
    assert list(map(type, (*box, confidence, class_id, name))) == [float] * 5 + [int, str]
    theirs = found.to_supervision()
    assert (theirs.xyxy == found.xyxy).all()
    assert list(theirs["class_name"]) == list(table.class_name)
    assert len(found[:0].to_supervision()) == 0
    found.names = ("<b>",) * 9
    assert found._repr_html_().count("<td>&lt;b&gt;</td>") == len(found)


def test_crops(shapes, scene):
    found = shapes(scene.image)[:3]
    found.xyxy[:] = [10.2, 20, 30.5, 25], [-9, -9, 4, 3], [640, 480, 640, 480]
    crops = found.crops(scene.image)
    assert [own.shape[:2] for own in crops] == [(5, 21), (3, 4), (1, 1)]
    assert (crops[0] == scene.image[20:25, 10:31]).all()
    with pytest.raises(InputError, match="of a"):
        found.crops(scene.image[:99])


def test_settings_for_one_call(shapes, scene, tmp_path):
    prepare(shapes, tmp_path / "m.onnx")  # its class branch must follow the call's threshold
    for detector in shapes, Detector(tmp_path / "m.onnx"):
        before = len(detector(scene.image))
        for given in {"conf": 0.001}, {"iou": 0.99}, {"classes": 1}, {"conf": {1: 1e-4}}:
            expected = Detector("shapes", **given)(scene.image)
            assert_detections_close(detector(scene.image, **given), expected)
            assert len(expected) != before == len(detector(scene.image))


def test_open_files_and_a_model_as_bytes(shapes, scene, photos):
    Image.fromarray(scene.image).save(buffer := io.BytesIO(), "png")
    detector = Detector(SHAPES_MODEL.read_bytes())
    assert_detections_close(found := detector(buffer), shapes(scene.image))
    assert len(found.crops(buffer)) == len(found) == len(next(detector.stream(buffer)))
    with open("photos/1.jpg", "rb") as file:
        assert_detections_close(detector(file), shapes("photos/1.jpg"))
    with open("photos/1.jpg") as text, pytest.raises(ImageError, match="binary mode"):
        detector(text)


def test_unpickling_again_opens_no_session(scene, monkeypatch):
    data = pickle.dumps(Detector("shapes"))
    expected = pickle.loads(data)(scene.image)
    monkeypatch.setattr(Model, "_open", None)
    assert_detections_close(pickle.loads(data)(scene.image), expected)
