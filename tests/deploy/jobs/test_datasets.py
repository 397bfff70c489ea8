"""Data sets, crops, and several formats in one pass."""

import contextlib
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import supervision as sv
import yaml
from outcomes import read_visible_files
from PIL import Image
from pycocotools.coco import COCO
from videos import write_scene_video

from npyolox import Detector, load_image
from npyolox.scenes import CLASS_NAMES, make_scene

BOTH = "--format", "coco-dataset", "--format", "yolo-dataset"
DETECT = "detect", "p", "-m", "shapes"
FILES = "a/1.jpg", "b/1.jpg", "b/c/1.jpg", "b/2.jpg", "b/2.png", "1.jpg"


@pytest.fixture(autouse=True)
def nested(working_folder):
    for seed, name in enumerate(FILES):
        Path("p", name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(make_scene(seed, (200 + 20 * seed, 320)).image).save(Path("p", name))
    Image.new("RGB", (90, 60), "grey").save("p/a/empty.jpg")


def assert_in_place(dataset, shapes, count):
    assert list(dataset.classes) == list(CLASS_NAMES)
    assert len(dataset) == count
    for path, _, theirs in dataset:
        ours = shapes(path)
        np.testing.assert_allclose(theirs.xyxy, ours.xyxy, atol=0.01)
        assert theirs.class_id.tolist() == ours.class_id.tolist()


def test_other_tools_load_them(cli, shapes_detector):
    assert cli(*DETECT, *BOTH, "-o", "out").status == 0
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO("out/annotations.json")
    assert len(coco.imgs) == 7
    assert all(type(key) is int for key in (*coco.imgs, *coco.anns))
    assert_in_place(sv.DetectionDataset.from_coco("p", "out/annotations.json"), shapes_detector, 7)
    for folder, count in {"": 1, "a": 2, "b": 3, "b/c": 1}.items():  # it reads no subfolders
        places = f"out/images/{folder}", f"out/labels/{folder}", "out/data.yaml"
        assert_in_place(sv.DetectionDataset.from_yolo(*places), shapes_detector, count)
    assert Path("out/labels/a/empty.txt").read_text() == ""


def test_the_yolo_one_passes_ultralytics_checks(cli):
    shutil.copytree("p/a", "p/images")
    cli(*DETECT, "--format", "yolo-dataset", "--preset", "megvii", "--conf", 0.001, "-o", "out")
    settings = yaml.safe_load(Path("out/data.yaml").read_text())
    assert settings["nc"] == len(settings["names"])
    assert settings["train"]
    assert settings["val"]
    photos = [str(own) for own in Path("out", settings["train"]).rglob("*.*")]
    assert len(photos) == 9
    for photo in photos:
        label = Path("/labels/".join(photo.rsplit("/images/", 1))).with_suffix(".txt")
        rows = np.array([line.split() for line in label.read_text().splitlines()], "f4")
        assert not len(rows) or (rows.shape[1] == 5 and rows.min() >= 0 and rows[:, 1:].max() <= 1)
        assert len(np.unique(rows, axis=0)) == len(rows)


@pytest.mark.parametrize(
    ("photos", "truth"),
    [("p", "out/annotations.json"), ("p", "out/data.yaml"), ("p", "out/labels")],
)
def test_a_data_set_against_its_run_scores_100(cli, photos, truth):
    cli(*DETECT, *BOTH, "-o", "out")
    assert json.loads(cli("eval", photos, truth, "--results", "out", "--json").out)["AP"] == 100
    run = cli("eval", "out/images", "out/data.yaml", "-m", "shapes", "--json")
    assert json.loads(run.out)["AP50"] == 100


def test_shards_and_resuming(cli):
    every = *BOTH, "--format", "csv", "--crops"
    cli(*DETECT, *every, "-o", "whole")
    for shard in "1/2", "0/2":
        assert cli(*DETECT, *every, "-o", "parts", "--shard", shard).status == 0
    whole, parts = read_visible_files("whole"), read_visible_files("parts")
    assert whole.keys() - parts.keys() == {"annotations.json", "detections.csv"}
    assert all(parts[name] == whole[name] for name in whole.keys() & parts.keys())
    ids = [
        b["id"] for n in parts if n.startswith("anno") for b in json.loads(parts[n])["annotations"]
    ]
    assert len(set(ids)) == len(ids) == len(json.loads(whole["annotations.json"])["annotations"])
    assert cli("eval", "p", "parts", "--results", "whole").refused("two data sets")
    Path("parts/data.yaml").unlink()
    assert json.loads(cli("eval", "p", "parts", "--results", "whole", "--json").out)["AP"] == 100

    for name in (
        "labels/b/1.txt",
        "images/1.jpg",
        "data.yaml",
        max(whole, key=lambda n: "crops" in n),
    ):
        Path("whole", name).unlink()
    assert cli(*DETECT, *every, "-o", "whole", "--resume").status == 0
    assert read_visible_files("whole") == whole
    assert cli(*DETECT, "-o", "whole", "--overwrite").status == 0
    assert list(read_visible_files("whole")) == ["detections.jsonl"]


def test_several_formats_equal_their_own_runs(cli):
    formats = "jsonl", "csv", "coco", "yolo"
    cli(*DETECT, *(word for own in formats for word in ("--format", own)), "-o", "all")
    for own in formats:
        cli(*DETECT, "--format", own, "-o", own)
    assert read_visible_files("all") == {
        k: v for own in formats for k, v in read_visible_files(own).items()
    }
    assert cli("compare", "p", "all", "-m", "shapes").status == 0
    assert cli(*DETECT, "--format", "yolo", "--format", "yolo-dataset", "-o", "x").refused(
        "labels/"
    )
    assert cli(*DETECT, "--format", "csv", "--format", "coco").refused("-o DIR")
    assert cli("detect", write_scene_video("v.mp4"), "-m", "shapes", *BOTH, "-o", "x").refused(
        "video"
    )


def test_crops_stay_in_their_folder_and_are_no_sources(cli, shapes_detector, working_folder):
    names = ["../../up", "/root", "a/b", "..", "CON", "猫", "x" * 300, "Dog", "dog"]
    Path("n.json").write_text(json.dumps(names))
    words = *DETECT, "--names", "n.json", "--crops", "--format", "yolo-dataset", "-o", "p/out"
    assert cli(*words).status == 0
    crops = [own for own in Path("p/out/crops").rglob("*") if own.is_file()]
    assert len(crops) == sum(len(shapes_detector(f"p/{name}")) for name in FILES)
    assert len({own.name.casefold() for own in Path("p/out/crops").iterdir()}) == 9
    assert sorted(own.name for own in working_folder.iterdir()) == ["n.json", "p"]
    first = next(own for own in crops if own.name == "2.png_0.png")
    assert (load_image(first) == shapes_detector("p/b/2.png").crops("p/b/2.png")[0]).all()
    assert "7 result(s)" in cli(*words, "--resume").err

    cli("detect", write_scene_video("v.mp4"), "-m", "shapes", "--crops", "-o", "v")
    assert len(list(Path("v/crops").rglob("*.jpg"))) == sum(
        map(len, shapes_detector.stream("v.mp4"))
    )


def test_ids_are_of_one_kind_and_a_csv_is_marked_as_utf8(cli):
    shutil.copy("p/1.jpg", "사진.jpg")
    rows = json.loads(cli("detect", "p/1.jpg", "사진.jpg", "-m", "shapes", "--format", "coco").out)
    assert {row["image_id"] for row in rows} == {"1", "사진"}
    for photo, start in ("p/1.jpg", b"source"), ("사진.jpg", b"\xef\xbb\xbfsource"):
        cli("detect", photo, "-m", "shapes", "--format", "csv", "-o", "out", "--overwrite")
        assert Path("out/detections.csv").read_bytes().startswith(start)
        assert cli("compare", photo, "out/detections.csv", "-m", "shapes").status == 0


def test_thresholds_by_class(cli, shapes_detector):
    low, name = shapes_detector("p/1.jpg", conf=0.001), shapes_detector("p/1.jpg").class_name[0]
    expected = low[np.where(low.class_name == name, low.confidence >= 1, low.confidence >= 0.001)]
    found = Detector("shapes", conf={name: 1, "*": 0.001})("p/1.jpg")
    assert 0 < len(found) < len(low)
    assert found.to_dict() == expected.to_dict()
    run = cli("detect", "p/1.jpg", "-m", "shapes", "--conf", f"0.001,{name}=1", "--format", "jsonl")
    assert len(json.loads(run.out)["detections"]) == len(found)
    assert cli(*DETECT, "--conf", "cat=0.5").refused("conf: the model has no class 'cat'")
    assert cli(*DETECT, "--conf", "0.1,0.2").refused("expected 0.3")
    assert cli(*DETECT, "--conf", f"{name}=45").refused(name)
