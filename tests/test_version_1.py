"""What 0.1.0 wrote still opens. data/write_version_1.py made these files with that release."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from outcomes import visible

from npyolox import Detector, preprocess
from npyolox.testing import assert_detections_close

DETECT = "detect", "photos", "-m", "shapes", "-o"


@pytest.fixture(autouse=True)
def stored(here):
    shutil.unpack_archive(Path(__file__).parent / "data" / "version-1.zip")


@pytest.mark.parametrize("results", ["jsonl/detections.jsonl", "jsonl", "coco", "yolo"])
def test_results(cli, results):
    run = cli("compare", "photos", results, "-m", "shapes", "--json")
    assert (run.status, json.loads(run.out)["images_matched"]) == (0, 3)


@pytest.mark.parametrize(
    ("folder", "options"),
    [("jsonl", []), ("coco", ["--format", "coco"]), ("yolo", ["--format", "yolo", "--draw"])],
)
def test_a_finished_run_resumes_with_a_new_photo_and_can_be_replaced(cli, folder, options):
    before = visible(folder)
    shutil.copy("photos/1.jpg", "photos/7.jpg")
    assert cli(*DETECT, folder, "--resume", *options).err.startswith("4 result(s)")
    assert visible(folder).keys() >= before.keys()
    assert visible(folder) != before
    assert cli("compare", "photos", folder, "-m", "shapes").status == 0
    assert cli(*DETECT, folder, "--overwrite", "--format", "csv").status == 0
    assert list(visible(folder)) == ["detections.csv"]


def test_a_stopped_run_and_a_sharded_one_finish(cli):
    assert list(visible("stopped/labels")) == ["0.txt"]
    assert cli(*DETECT, "stopped", "--format", "yolo", "--resume").status == 0
    assert cli(*DETECT, "sharded", "--format", "csv", "--shard", "1/2").status == 0
    for folder in "stopped", "sharded":
        assert cli("compare", "photos", folder, "-m", "shapes").status == 0


def test_a_kit(cli):
    case = Path("kit/preprocess-megvii-up")
    np.save(case / "answers/tensor", preprocess(np.load(case / "inputs/image.npy"), 64)[0])
    np.int32([0, 2]).tofile("kit/nms-chain/answers/keep.bin")
    Path("kit/postprocess-only-nan/answers/error.txt").touch()
    assert "fail  preprocess-legacy-up" in cli("vectors", "--check", "kit").out
    assert "3 passed, 0 failed" in cli("vectors", "--check", "kit", "--recipe", "megvii").out


def test_a_prepared_model(shapes, scene):
    detector = Detector("prepared.onnx")
    assert detector.info == shapes.info
    assert "metadata" in detector.info.evidence["recipe"]
    assert_detections_close(detector(scene.image), shapes(scene.image))
    assert len(Detector("prepared.onnx", rect=True)(scene.image)) == len(scene.xyxy)
