import csv
import io
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from npyolox.cli.main import COMMANDS, main
from npyolox.io.output_names import output_stems
from npyolox.io.results.coco import CocoIds
from npyolox.io.results.readers import read_results
from npyolox.testing import assert_detections_close


@pytest.fixture
def detect(cli, photos):
    return lambda *words: cli("detect", "-m", "shapes", *words)


def sources(text):
    return [json.loads(line)["source"] for line in text.splitlines()]


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_line_for_each_image(detect, shapes):
    run = detect("photos")
    assert run.out.splitlines() == [
        f"photos/{i}.jpg: {shapes(f'photos/{i}.jpg').summary()}" for i in range(4)
    ]
    assert (run.status, run.err) == (0, "")


@pytest.mark.parametrize("kind", ["jsonl", "coco", "yolo", "csv"])
def test_each_format_holds_the_detections(detect, shapes, kind):
    run = detect("photos", "--format", kind, "-o", "out")
    assert (run.status, run.out) == (0, "")
    results = read_results("out")
    ids = CocoIds.assign(output_stems([f"photos/{i}.jpg" for i in range(4)]), 9, None)
    for source in ids.images:
        found = results.detections(results.image_keys_for([source], ids)[source], (240, 320), ids)
        assert_detections_close(found, shapes(source), box_tol=2e-3, score_tol=1e-6)
    written = next(Path("out").glob("labels/1.txt" if kind == "yolo" else "detections.*"))
    assert (
        detect("photos/1.jpg" if kind == "yolo" else "photos", "--format", kind).out
        == written.read_text()
    )


def test_formats_follow_their_conventions(detect, shapes):
    best = shapes("photos/1.jpg")[0]
    (x1, y1, x2, y2), class_id, score = best.xyxy[0], best.class_id[0], best.confidence[0]
    coco = json.loads(detect("photos/1.jpg", "--format", "coco").out)[0]
    assert (coco["image_id"], coco["category_id"]) == (1, class_id)
    assert coco["bbox"] == pytest.approx([x1, y1, x2 - x1, y2 - y1], abs=2e-3)
    yolo = np.loadtxt(io.StringIO(detect("photos/1.jpg", "--format", "yolo").out))[0]
    assert yolo == pytest.approx(
        [class_id, (x1 + x2) / 640, (y1 + y2) / 480, (x2 - x1) / 320, (y2 - y1) / 240, score],
        abs=1e-5,
    )
    assert detect("photos/1.jpg", "--format", "csv").out.startswith(
        "source,x1,y1,x2,y2,confidence,class_id,class_name\n"
    )


@pytest.mark.parametrize(
    "name", ["사진 01.jpg", 'a,"b".jpg', "=cmd().jpg", "'@a.jpg", "[1]*.jpg", "a\nb.jpg"]
)
def test_names_stay_text(detect, name):
    shutil.copy("photos/1.jpg", name)
    Path("names.txt").write_text("+猫\n" * 9, encoding="utf-8")
    assert (
        detect(name, "--format", "csv", "-o", "out", "--draw", "--names", "names.txt").status == 0
    )
    with open("out/detections.csv", encoding="utf-8-sig", newline="") as file:
        row = next(csv.DictReader(file))
    assert (row["source"], row["class_name"]) == ("'" * (name[0] in "='") + name, "'+猫")
    assert list(read_results("out").rows) == [name]
    assert Path("out/drawn", name).exists()
    assert detect(name).out.count("\n") == 1


def test_a_folder_run_survives_its_files(detect, photos):
    (photos / "sub").mkdir()
    (photos / ".cache").mkdir()
    for name in "sub/4.JPEG", ".cache/5.jpg", "._1.jpg", "notes.txt":
        shutil.copy(photos / "1.jpg", photos / name)
    (photos / "1a.jpg").write_bytes((photos / "1.jpg").read_bytes()[:2000])
    (photos / "1b.heic").write_bytes(b"\0\0\0\x18ftypheic")
    run = detect("photos", "--format", "coco", "-o", "out")
    assert run.status == 1
    assert "1a.jpg: damaged" in run.err
    assert "1b.heic: damaged" in run.err
    assert {row["image_id"] for row in json.loads(Path("out/detections.json").read_text())} == set(
        "01234"
    )
    assert detect("photos/1a.jpg").refused("1a.jpg")


def test_globs_and_standard_input(detect, monkeypatch):
    assert sources(detect("**/[12].jpg", "./photos/2.jpg", "--format", "jsonl").out) == [
        "photos/1.jpg",
        "photos/2.jpg",
    ]
    for listing in b"\xef\xbb\xbfphotos/3.jpg\r\n\r\ngone.jpg\r\n", b"photos/3.jpg\0gone.jpg\0":
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(listing)))
        run = detect("-", "--format", "jsonl")
        assert (run.status, sources(run.out)) == (1, ["photos/3.jpg"])
        assert "gone.jpg" in run.err


def test_one_stem_twice_overwrites_nothing(detect):
    Path("other").mkdir()
    shutil.copy("photos/2.jpg", "other/1.jpg")
    Image.open("photos/3.jpg").save("other/1.bmp")
    assert detect("photos/1.jpg", "other", "-o", "out", "--draw", "--format", "yolo").status == 0
    assert (
        len(set(snapshot("out/labels").values())) == len(set(snapshot("out/drawn").values())) == 3
    )


def test_inputs_and_strangers_files_are_never_overwritten(detect):
    Path("out/labels").mkdir(parents=True)
    Path("out/labels/1.txt").write_text("ground truth")
    assert detect("photos", "-o", "out", "--format", "yolo", "--overwrite").refused("1.txt exists")
    assert detect("photos", "-o", "out", "--draw").status == 0
    before = snapshot("out")
    assert detect("out/drawn", "-o", "out", "--draw", "--overwrite").refused("is an input")
    assert snapshot("out") == before


def test_a_second_run_neither_replaces_nor_mixes(detect):
    detect("photos", "-o", "photos/out", "--draw")
    before = snapshot("photos")
    assert detect("photos", "-o", "photos/out", "--format", "csv").refused(
        "--resume", "--overwrite"
    )
    assert detect("photos", "-o", "photos/out", "--draw", "--resume", "--conf", 0.5).refused(
        "conf=0.5"
    )
    assert detect("photos/1.jpg", "-o", "photos/out", "--draw", "--resume").refused("0.jpg")
    assert snapshot("photos") == before
    assert detect("photos", "-o", "photos/out", "--draw", "--resume").status == 0
    assert snapshot("photos") == before  # and the drawn pictures were not taken for photos
    assert detect("photos/1.jpg", "-o", "photos/out", "--format", "csv", "--overwrite").status == 0
    assert [path.name for path in snapshot("photos/out") if path.name[0] != "."] == [
        "detections.csv"
    ]


def test_resume_takes_new_files_but_none_that_would_take_anothers_name(detect, photos):
    (photos / "day").mkdir()
    (photos / "1.jpg").rename(photos / "day/1.jpg")
    command = "photos", "-o", "out", "--format", "yolo", "--resume"
    detect(*command)
    shutil.copy(photos / "2.jpg", photos / "9.jpg")
    assert detect(*command).status == 0
    assert len(before := snapshot("out/labels")) == 5
    shutil.copy(photos / "2.jpg", photos / "1.jpg")
    assert detect(*command).refused("day/1.jpg")
    assert snapshot("out/labels") == before


def test_shards_must_see_the_same_files_and_all_be_there(detect, cli, photos):
    detect("photos", "-o", "out", "--shard", "0/2", "--format", "yolo")
    assert cli("compare", "photos", "out", "-m", "shapes").refused("shard 1/2 is missing")
    shutil.copy(photos / "2.jpg", photos / "00.jpg")
    run = detect("photos", "-o", "out", "--shard", "1/2", "--format", "yolo", "--resume")
    assert run.refused("4 files", "5 files")


def test_drawn_pictures_are_no_photos_to_anyone(detect, cli, shapes):
    shutil.copy("photos/1.jpg", f"photos/{'a' * 250}.jpg")
    assert detect("photos", "-o", "photos/out", "--draw").status == 0
    assert len(list(shapes.stream("photos"))) == detect("photos/**/*.jpg").out.count("\n") == 5
    assert cli("compare", "photos", "photos/out", "-m", "shapes").status == 0
    assert detect("photos/out/drawn/*.jpg").out.count("\n") == 5


def test_resume_refuses_another_model(detect, cli):
    detect("photos", "-o", "out")
    other = Path(__file__).parents[1] / "data" / "shapes-legacy.onnx"
    assert cli("detect", "photos", "-m", other, "-o", "out", "--resume").refused("SHA-256")


def test_shards_share_a_folder_and_cover_everything(detect):
    for index in range(3):
        assert detect("photos", "-o", "out", "--shard", f"{index}/3", "--draw").status == 0
    joined = "".join(path.read_text() for path in Path("out").glob("detections-*-of-3.jsonl"))
    assert sorted(joined.splitlines()) == detect("photos", "--format", "jsonl").out.splitlines()
    assert len(read_results("out").rows) == 4
    assert detect("photos", "-o", "out", "--shard", "0/2", "--draw").refused("earlier run")
    assert detect("photos", "--shard", "7/9") == (0, "", "")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("gone.jpg", "no such file"),
        ("*.png", "no image or video matches"),
        ("empty", "no images in this folder"),
        ("photos --conf 45", "conf must be"),
        ("photos --draw", "-o DIR"),
        ("photos --format yolo", "-o DIR"),
        ("photos --format xml", "jsonl"),
        ("photos --shard 4/4", "0 to N-1"),
        ("photos --vid-stride 0", "--vid-stride"),
        ("photos --classes cat", "no class 'cat'"),
        ("photos -m gone.onnx", "no such model"),
        ("photos -o photos/1.jpg", "is a file"),
        ("photos -o out --draw --font gone.ttf", "gone.ttf"),
        ("photos --names gone.txt", "gone.txt"),
    ],
)
def test_bad_usage_is_one_line(detect, words, cause):
    os.mkdir("empty")
    assert detect(*words.split()).refused(cause)


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)])
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command, "--help"])
    assert capsys.readouterr().out.startswith(" ".join(["usage: npyolox", *command]))


def test_demo(cli):
    run = cli("demo")
    assert run.status == 0
    assert "Found 5 of 5" in run.out
    assert "npyolox detect photo.jpg" in run.out
    assert "npyolox-demo-2.png" in cli("demo").out
    assert Image.open("npyolox-demo.png").size == (
        640,
        480,
    )
