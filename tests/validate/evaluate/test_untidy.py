"""Annotations and results as tools write them: the clean files' AP, or a refusal."""

import contextlib
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from npyolox import Detector, evaluate, plot_evaluation
from npyolox.cli.main import main
from npyolox.scenes import CLASS_NAMES, make_scene

LOW = "--conf", "0.001", "--iou", "0.65"
EVAL = "eval", "p", "t.json", "--json"


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """1.jpg to 11.jpg, annotated under other numbers, and a run in every format."""
    folder, images, boxes = tmp_path_factory.mktemp("stock"), [], []
    (folder / "p").mkdir()
    for seed in range(1, 12):
        scene, image_id = make_scene(seed, (240, 320)), seed % 11 + 1
        Image.fromarray(scene.image).save(folder / f"p/{seed}.jpg", quality=30)
        images.append({"id": image_id, "file_name": f"{seed}.jpg", "width": 320, "height": 240})
        for (x1, y1, x2, y2), own in zip(scene.xyxy.tolist(), scene.class_id.tolist(), strict=True):
            bbox = [x1, y1, x2 - x1, y2 - y1]
            boxes.append({"image_id": image_id, "category_id": own + 1, "bbox": bbox, "iscrowd": 0})
    categories = [{"id": i, "name": name} for i, name in enumerate(CLASS_NAMES, 1)]
    truth = {"images": images, "annotations": boxes, "categories": categories}
    (folder / "t.json").write_text(json.dumps(truth))
    formats = [word for own in ("jsonl", "csv", "coco", "yolo") for word in ("--format", own)]
    main(["detect", str(folder / "p"), "-m", "shapes", *LOW, "-o", str(folder / "run"), *formats])
    clean = evaluate(folder / "p", folder / "t.json", Detector("shapes", conf=0.001, iou=0.65))
    assert 50 < clean.overall["AP"] < 99
    return folder, clean


@pytest.fixture
def clean(stock, working_folder):
    shutil.copytree(stock[0], working_folder, dirs_exist_ok=True)
    shutil.copytree("run", "bare", ignore=shutil.ignore_patterns(".*"))
    return stock[1]


def edit(change, name="t.json"):
    data = json.loads(Path(name).read_text())
    change(data)
    Path(name).write_text(json.dumps(data))


def ap(run):
    assert run.status == 0, run.err
    return pytest.approx(json.loads(run.out)["AP"], abs=0.02)


def dummy(name):
    return lambda data: data["categories"].insert(0, {"id": 0, "name": name})


def as_text(data):
    for box in data["annotations"][::2]:
        box.update(iscrowd="0", image_id=str(box["image_id"]), area=None)
        box.update(category_id=float(box["category_id"]), bbox=list(map(str, box["bbox"])))
    data["images"][3].update(id=str(data["images"][3]["id"]), width="320")


@pytest.mark.parametrize("change", [len, dummy("shapes"), dummy("Red_Ellipse"), as_text])
@pytest.mark.parametrize(
    "scored",
    [
        "-m shapes",
        "run",
        "bare/labels",
        *(f"bare/detections.{s}" for s in ("json", "jsonl", "csv")),
    ],
)
def test_untidy_annotations_give_the_clean_ap(cli, clean, change, scored):
    edit(change)
    words = scored.split() if " " in scored else ["--results", scored]
    assert ap(cli(*EVAL, *words)) == clean.overall["AP"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda d: d["images"].append({**d["images"][0], "id": 99}), "image 12: 1.jpg is listed"),
        (lambda d: d["images"][1].update(id=2), "image 2 has the id 2"),
        (lambda d: d["categories"][2].update(name=" "), "category 3 has no name"),
        (lambda d: d["images"][0].update(width=240, height=320), "unturned copy"),
        (lambda d: [b.update(bbox=[0.1] * 4) for b in d["annotations"]], "fractions"),
        (lambda d: [b.update(bbox=[200, 150, 300, 220]) for b in d["annotations"]], "far beyond"),
    ],
)
def test_ambiguous_annotations_are_refused(cli, clean, change, words):
    edit(change)
    assert cli(*EVAL, "--results", "bare/labels").refused(words)


def test_hostile_sizes_are_refused_at_once(cli, clean):
    Path("deep.json").write_text("[" * 100_000)
    assert cli("eval", "p", "deep.json", "-m", "shapes").refused("not valid JSON")
    assert cli(*EVAL, "--results", "deep.json").refused("not valid JSON")
    Path("r.csv").write_text("source,x1,y1,x2,y2,confidence,class_id\n1.jpg,0,0,9,9,0.5,300000000")
    assert cli(*EVAL, "--results", "r.csv").refused("class id")


def test_image_ids_of_neither_kind_are_refused(cli, clean):
    edit(
        lambda rows: [r.update(image_id=(r["image_id"] + 4) % 11 + 1) for r in rows],
        "bare/detections.json",
    )
    assert cli(*EVAL, "--results", "bare/detections.json").refused("image ids")


def test_the_mean_covers_what_was_asked_for(cli, clean):
    name = CLASS_NAMES[1]
    for scored in ["-m", "shapes"], ["--results", "bare/labels"], ["--results", "run"]:
        assert ap(cli(*EVAL, *scored, "--classes", name)) == clean.per_class[name]
    cli("detect", "p", "-m", "shapes", *LOW, "--classes", name, "-o", "one")
    assert ap(cli(*EVAL, "--results", "one")) == clean.per_class[name]
    shutil.copy("one/detections.jsonl", "one.jsonl")
    assert cli(*EVAL, "--results", "one.jsonl").refused("hold nothing of 8", "--classes")
    boxes = clean.classes[name].instances
    text = cli(*EVAL[:3], "--results", "one").out
    assert f"on 11 images, {boxes} boxes and 1 class(es)" in text


def test_incomplete_and_doubled_results_are_refused(cli, clean):
    for shard in "0/2", "1/2":
        cli("detect", "p", "-m", "shapes", *LOW, "--format", "csv", "-o", "s", "--shard", shard)
    assert ap(cli(*EVAL, "--results", "s")) == clean.overall["AP"]
    assert cli(*EVAL, "--results", "s/detections-0-of-2.csv").refused("one shard")

    lines = Path("run/detections.jsonl").read_text().splitlines(keepends=True)
    for name, kept, words in (
        ("detections.partial.jsonl", lines, "unfinished"),
        ("few.jsonl", lines[:7], "lacks 4 of the 11"),
        ("twice.jsonl", lines * 2, "twice"),
    ):
        Path(name).write_text("".join(kept))
        assert cli(*EVAL, "--results", name).refused(words)
        Path(name).unlink()
    Path("twice.csv").write_text(Path("run/detections.csv").read_text() * 2)
    assert cli(*EVAL, "--results", "twice.csv").refused("twice")
    cli("detect", "p/1.jpg", "p/2.jpg", "-m", "shapes", "--format", "csv", "-o", "two")
    assert cli(*EVAL, "--results", "two").refused("lacks 9")
    shutil.copy("two/detections.csv", "two.csv")
    assert "9 photo(s) have no rows" in cli(*EVAL, "--results", "two.csv").err


def test_a_stray_file_is_not_read_and_a_cut_is_named(cli, clean):
    cli("detect", "p", "-m", "shapes", "-o", "cut")
    for folder in "run", "bare":
        for name in "detections.csv", "detections.json":
            Path(folder, name).unlink()
        shutil.copy("cut/detections.jsonl", f"{folder}/detections_old.jsonl")
        run = cli(*EVAL, "--results", folder)
        assert ap(run) == clean.overall["AP"]
        assert not run.err
    assert "cut at a threshold" in cli(*EVAL, "--results", "cut").err


def test_300_objects_found_perfectly(cli, clean):
    boxes = [[15 * (i % 20), 15 * (i // 20), 10, 10] for i in range(300)]
    rows = [{"image_id": 2, "category_id": 1, "bbox": box, "score": 0.9} for box in boxes]
    edit(lambda data: data.update(annotations=rows, images=data["images"][:1]))
    Path("r.json").write_text(json.dumps(rows))
    run = cli(*EVAL, "--results", "r.json")
    assert ap(run) == 100
    assert "cap of 100 was lifted" in run.err


def test_the_thresholds_give_what_they_promise(cli, clean):
    conf = {name: own.conf for name, own in clean.classes.items()}
    again = evaluate("p", "t.json", Detector("shapes", conf=conf, iou=0.65, preset="megvii"))
    low = evaluate("p", "t.json", Detector("shapes", conf=0.001, iou=0.65, preset="megvii"))
    assert again.best.f1 >= low.best.f1 > 50
    hits = np.trace(clean.confusion)
    assert 100 * hits / clean.boxes == pytest.approx(clean.best.recall, abs=3)
    everything = evaluate("p", "t.json", "run", worst=99).worst
    missed = sum(len(own.missed) for own in everything)
    assert 100 * (1 - missed / clean.boxes) == pytest.approx(clean.best.recall, abs=0.01)


def test_a_class_without_objects_has_no_ap_but_false_alarms(clean):
    edit(lambda d: d.update(annotations=[b for b in d["annotations"] if b["category_id"] != 1]))
    result = evaluate("p", "t.json", "run")
    assert result.per_class[CLASS_NAMES[0]] is None
    assert len(result.classes) == 8
    assert result.best.precision < clean.best.precision - 3


def test_lent_names_are_held_against_the_boxes(cli, clean):
    edit(lambda d: [own.update(supercategory="all") for own in d["categories"]])
    edit(dummy("all"))
    shutil.move("bare/labels", "theirs")
    assert ap(cli(*EVAL, "--results", "theirs", "--names", "t.json")) == clean.overall["AP"]
    commonest = sorted(CLASS_NAMES, key=lambda name: -clean.classes[name].instances)[:2]
    swap = dict(zip(commonest, commonest[::-1], strict=True))
    swapped = ",".join(swap.get(name, name) for name in CLASS_NAMES)
    assert cli(*EVAL, "--results", "theirs", "--names", swapped).refused("given names")
    assert cli(*EVAL, "--results", "run", "--names", "a,b").refused("2 names were given")


def test_a_renamed_class_counts_only_if_its_boxes_agree(cli, clean):
    first, second = sorted(CLASS_NAMES, key=lambda name: -clean.classes[name].instances)[:2]
    ids = {CLASS_NAMES.index(name) + 1 for name in (first, second)}
    edit(
        lambda d: [own.update(name=f"x{own['id']}") for own in d["categories"] if own["id"] in ids]
    )
    assert ap(cli(*EVAL, "--results", "run")) == clean.overall["AP"]
    edit(
        lambda d: [
            b.update(category_id=sum(ids) - b["category_id"])
            for b in d["annotations"]
            if b["category_id"] in ids
        ]
    )
    assert "lacks 2 class(es)" in cli(*EVAL, "--results", "run").err
    assert cli(*EVAL, "--results", "bare/labels").refused("cannot match")


def test_a_yolo_set_with_splits(cli, clean):
    cli("detect", "p", "-m", "shapes", "--format", "yolo-dataset", "-o", "made")
    for split in "train", "valid":
        for part in "images", "labels":
            shutil.copytree(f"made/{part}", f"set/{split}/{part}")
    shutil.copy("made/data.yaml", "set")
    shutil.copytree("p", "elsewhere/valid")
    Path("set/valid/labels/1.txt").unlink()
    for photos, truth in ("set/valid/images", "set/valid"), ("elsewhere/valid", "set/data.yaml"):
        result = json.loads(cli("eval", photos, truth, "-m", "shapes", "--json").out)
        assert "1 photo(s) have no label" in result["notes"][0]
        assert CLASS_NAMES[1] in result["classes"]


def test_pictures(cli, clean):
    words = *EVAL, "--results", "run", "--plot", "pr.png", "--draw", "worst", "--worst", 2
    assert cli(*words).status == 0
    assert Image.open("pr.png").size == (1500, 750)
    assert sorted(own.name for own in Path("worst").iterdir()) == sorted(
        Path(own.source).name for own in clean.worst[:2]
    )
    assert cli(*words).refused("--overwrite")
    assert cli(*EVAL, "--results", "run", "--draw", "p", "--overwrite").status == 2
    assert len(plot_evaluation(clean).axes[0].lines) == 10


def test_the_figures_are_pycocotools(cli, clean):
    def crowded(data):
        for number, box in enumerate(data["annotations"], 1):
            box.update(
                id=number, iscrowd=int(number % 7 == 0), area=box["bbox"][2] * box["bbox"][3] * 0.7
            )
        data["info"] = {}

    edit(crowded)
    cli(
        "detect",
        "p",
        "-m",
        "shapes",
        *LOW,
        "--format",
        "coco",
        "--annotations",
        "t.json",
        "-o",
        "c",
    )
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO("t.json")
        theirs = COCOeval(truth, truth.loadRes("c/detections.json"), "bbox")
        theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    ours = evaluate("p", "t.json", "c/detections.json").overall
    assert list(ours.values()) == pytest.approx(100 * theirs.stats[:6], abs=0.001)


def test_a_coco_model_on_a_roboflow_file(cli, real_data):
    truth = json.loads((real_data / "coco/instances.json").read_text())
    new_ids = {1: 3, 3: 1, 18: 2}  # person, car and dog, as Roboflow sorts them
    names = ["things", "car", "dog", "person"]
    truth["categories"] = [{"id": i, "name": name} for i, name in enumerate(names)]
    kept = (box for box in truth["annotations"] if box["category_id"] in new_ids)
    truth["annotations"] = [{**box, "category_id": new_ids[box["category_id"]]} for box in kept]
    Path("t.json").write_text(json.dumps(truth))
    photos, model = real_data / "coco/images", ("-m", real_data / "models/nano-megvii-416.onnx")
    cli("detect", photos, *model, *LOW, "--format", "yolo", "--format", "coco", "-o", "run")
    shutil.copytree("run", "bare", ignore=shutil.ignore_patterns(".*"))
    for scored in model, ("--results", "bare/labels"), ("--results", "bare/detections.json"):
        result = json.loads(cli("eval", photos, "t.json", "--json", *scored).out)
        assert result["per_class"]["person"] == pytest.approx(41.08, abs=0.02)
        assert list(result["classes"]) == names[1:]
    run = cli(
        "eval", photos, real_data / "coco/instances.json", *model, "--classes", "person", "--json"
    )
    assert ap(run) == 41.08
