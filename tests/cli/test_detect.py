"""Test which sources ``npyolox detect`` accepts, its result formats, and its usage errors.

The ``detect`` fixture, in conftest.py, runs the command on the embedded model. The expected
detections come from the ``shapes_detector`` fixture, a `Detector` for the same model.
"""

import csv
import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from npyolox.io.output_names import output_stems
from npyolox.io.results.coco import CocoIds
from npyolox.io.results.readers import read_results
from npyolox.scenes import CLASS_NAMES
from npyolox.testing import assert_detections_close

# These constants describe the photos that the fixtures create.
PHOTO_PATHS = [f"photos/{i}.jpg" for i in range(4)]
PHOTO_HEIGHT = 240
PHOTO_WIDTH = 320


def get_photo_paths(jsonl_text):
    """Return the path of the photo in each line of JSON Lines results."""
    return [json.loads(line)["source"] for line in jsonl_text.splitlines()]


def test_the_default_output_is_one_summary_line_per_photo(detect, shapes_detector):
    run = detect("photos")
    assert run.status == 0
    assert run.out.splitlines() == [
        f"{path}: {shapes_detector(path).summary()}" for path in PHOTO_PATHS
    ]
    assert run.err == ""


@pytest.mark.parametrize("result_format", ["jsonl", "coco", "yolo", "csv"])
def test_saved_results_can_be_read_back_in_each_format(detect, shapes_detector, result_format):
    run = detect("photos", "--format", result_format, "-o", "out")
    assert run.status == 0
    assert run.out == ""

    results = read_results("out")
    coco_ids = CocoIds.assign(output_stems(PHOTO_PATHS), len(CLASS_NAMES), names=None)
    for path in PHOTO_PATHS:
        image_key = results.image_keys_for([path], coco_ids)[path]
        saved_detections = results.detections(image_key, (PHOTO_HEIGHT, PHOTO_WIDTH), coco_ids)
        assert_detections_close(
            saved_detections, shapes_detector(path), box_tol=2e-3, score_tol=1e-6
        )


@pytest.mark.parametrize(
    ("result_format", "source", "saved_path"),
    [
        ("jsonl", "photos", "out/detections.jsonl"),
        ("coco", "photos", "out/detections.json"),
        ("csv", "photos", "out/detections.csv"),
        # The YOLO format has one file per photo, so it can be printed only for a single photo.
        ("yolo", "photos/1.jpg", "out/labels/1.txt"),
    ],
)
def test_printed_results_equal_saved_results(detect, result_format, source, saved_path):
    detect("photos", "--format", result_format, "-o", "out")
    assert detect(source, "--format", result_format).out == Path(saved_path).read_text()


def test_the_coco_format_has_ids_and_an_xywh_box_in_pixels(detect, shapes_detector):
    expected = shapes_detector("photos/1.jpg")
    x1, y1, x2, y2 = expected.xyxy[0]

    first_record = json.loads(detect("photos/1.jpg", "--format", "coco").out)[0]
    assert first_record["image_id"] == 1
    assert first_record["category_id"] == expected.class_id[0]
    assert first_record["bbox"] == pytest.approx([x1, y1, x2 - x1, y2 - y1], abs=2e-3)


def test_the_yolo_format_has_a_centre_and_size_in_fractions_of_the_photo(detect, shapes_detector):
    expected = shapes_detector("photos/1.jpg")
    x1, y1, x2, y2 = expected.xyxy[0]
    expected_row = [
        expected.class_id[0],
        (x1 + x2) / 2 / PHOTO_WIDTH,
        (y1 + y2) / 2 / PHOTO_HEIGHT,
        (x2 - x1) / PHOTO_WIDTH,
        (y2 - y1) / PHOTO_HEIGHT,
        expected.confidence[0],
    ]

    rows = np.loadtxt(io.StringIO(detect("photos/1.jpg", "--format", "yolo").out))
    assert rows[0] == pytest.approx(expected_row, abs=1e-5)


def test_the_csv_format_starts_with_a_header(detect):
    run = detect("photos/1.jpg", "--format", "csv")
    assert run.out.startswith("source,x1,y1,x2,y2,confidence,class_id,class_name\n")


# A spreadsheet would evaluate a cell that starts with "=" or "+" as a formula. The CSV writer puts
# an apostrophe before such text, and also before text that already looks escaped ("'@a").
@pytest.mark.parametrize(
    ("file_name", "expected_csv_cell"),
    [
        ("사진 01.jpg", "사진 01.jpg"),
        ('a,"b".jpg', 'a,"b".jpg'),
        ("=cmd().jpg", "'=cmd().jpg"),
        ("'@a.jpg", "''@a.jpg"),
        ("[1]*.jpg", "[1]*.jpg"),
        ("a\nb.jpg", "a\nb.jpg"),
    ],
)
def test_special_characters_in_names_are_preserved(detect, file_name, expected_csv_cell):
    shutil.copy("photos/1.jpg", file_name)
    Path("names.txt").write_text("+猫\n" * len(CLASS_NAMES), encoding="utf-8")

    run = detect(file_name, "--format", "csv", "-o", "out", "--draw", "--names", "names.txt")
    assert run.status == 0
    with open("out/detections.csv", encoding="utf-8-sig", newline="") as csv_file:
        first_row = next(csv.DictReader(csv_file))
    assert first_row["source"] == expected_csv_cell
    assert first_row["class_name"] == "'+猫"
    assert list(read_results("out").rows) == [file_name]
    assert Path("out/drawn", file_name).exists()

    # The printed summary stays on one line, even if the file name contains a line break.
    assert detect(file_name).out.count("\n") == 1


def test_damaged_photos_are_reported_and_the_rest_of_the_folder_is_processed(detect, photos):
    jpeg_bytes = (photos / "1.jpg").read_bytes()
    (photos / "sub").mkdir()
    (photos / "sub/4.JPEG").write_bytes(jpeg_bytes)
    (photos / ".cache").mkdir()
    for ignored_name in [".cache/5.jpg", "._1.jpg", "notes.txt"]:
        (photos / ignored_name).write_bytes(jpeg_bytes)
    # Both damaged photos are truncated.
    (photos / "1a.jpg").write_bytes(jpeg_bytes[:2000])
    (photos / "1b.heic").write_bytes(b"\0\0\0\x18ftypheic")

    run = detect("photos", "--format", "coco", "-o", "out")
    assert run.status == 1
    assert "1a.jpg: damaged" in run.err
    assert "1b.heic: damaged" in run.err
    records = json.loads(Path("out/detections.json").read_text())
    assert {record["image_id"] for record in records} == {"0", "1", "2", "3", "4"}

    # If the damaged photo is the only source, the whole command fails.
    assert detect("photos/1a.jpg").refused("1a.jpg")


def test_a_glob_is_expanded_and_a_photo_that_is_named_twice_is_processed_once(detect):
    run = detect("**/[12].jpg", "./photos/2.jpg", "--format", "jsonl")
    assert get_photo_paths(run.out) == ["photos/1.jpg", "photos/2.jpg"]


@pytest.mark.parametrize(
    "stdin_bytes",
    [
        pytest.param(b"\xef\xbb\xbfphotos/3.jpg\r\n\r\nmissing.jpg\r\n", id="bom-and-crlf"),
        pytest.param(b"photos/3.jpg\0missing.jpg\0", id="null-separated"),
    ],
)
def test_paths_are_read_from_standard_input(detect, monkeypatch, stdin_bytes):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin_bytes)))
    run = detect("-", "--format", "jsonl")
    assert run.status == 1
    assert get_photo_paths(run.out) == ["photos/3.jpg"]
    assert "missing.jpg" in run.err


@pytest.mark.parametrize(
    ("arguments", "expected_fragment"),
    [
        ("missing.jpg", "no such file"),
        ("*.png", "no image or video matches"),
        ("empty_folder", "no images in this folder"),
        ("photos --conf 45", "conf must be"),
        ("photos --draw", "-o DIR"),
        ("photos --format yolo", "-o DIR"),
        ("photos --format xml", "jsonl"),
        ("photos --shard 4/4", "0 to N-1"),
        ("photos --vid-stride 0", "--vid-stride"),
        ("photos --classes cat", "no class 'cat'"),
        ("photos -m missing.onnx", "no such model"),
        ("photos -o photos/1.jpg", "is a file"),
        ("photos -o out --draw --font missing.ttf", "missing.ttf"),
        ("photos --names missing.txt", "missing.txt"),
    ],
)
def test_bad_usage_is_reported_in_one_line(detect, arguments, expected_fragment):
    Path("empty_folder").mkdir()
    assert detect(*arguments.split()).refused(expected_fragment)
