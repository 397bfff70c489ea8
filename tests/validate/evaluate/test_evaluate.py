import json
from pathlib import Path

import pytest
from PIL import Image

from npyolox.scenes import CLASS_NAMES, make_scene

CATEGORY_IDS = [70, 3, 41, 0, 12, 99, 5, 8, 20]


def annotated(count, names=CLASS_NAMES, ids=CATEGORY_IDS):
    """Write scenes that training never saw, with COCO annotations under odd ids."""
    Path("scenes").mkdir(exist_ok=True)
    images, boxes = [], []
    for seed in range(count):
        scene = make_scene(seed, [(480, 640), (300, 200), (256, 256)][seed % 3])
        Image.fromarray(scene.image).save(f"scenes/s{seed}.jpg", quality=90)
        images.append(
            {
                "id": 500 - seed,
                "file_name": f"s{seed}.jpg",
                "height": len(scene.image),
                "width": scene.image.shape[1],
            }
        )
        for (x1, y1, x2, y2), class_id in zip(scene.xyxy.tolist(), scene.class_id, strict=True):
            boxes.append(
                {
                    "id": len(boxes),
                    "image_id": 500 - seed,
                    "category_id": ids[class_id],
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                }
            )
    categories = [{"id": i, "name": name} for i, name in zip(ids, names, strict=True)]
    Path("truth.json").write_text(
        json.dumps({"images": images, "annotations": boxes, "categories": categories})
    )
    return "eval", "scenes", "truth.json", "--json"


def test_the_embedded_model_reaches_its_ap50(cli):
    result = json.loads(cli(*annotated(300), "-m", "shapes").out)
    print(result)
    assert result["AP50"] >= 90
    assert min(result["per_class"].values()) > 50
    assert sum(result["per_class"].values()) / 9 == pytest.approx(result["AP"], abs=0.01)


@pytest.mark.parametrize("kind", ["jsonl", "coco", "yolo", "csv"])
def test_a_results_file_scores_like_its_model(cli, kind):
    command = annotated(9)
    extra = ["--annotations", "truth.json"] * (kind == "coco")
    cli(
        "detect",
        "scenes",
        "-m",
        "shapes",
        "--conf",
        0.001,
        "--iou",
        0.65,
        "--format",
        kind,
        "-o",
        "out",
        *extra,
    )
    expected = json.loads(cli(*command, "-m", "shapes").out)["AP"]
    lender = ["-m", "shapes"] * (kind == "yolo")  # the other formats say what their classes are
    assert json.loads(cli(*command, "--results", "out", *lender).out)["AP"] == pytest.approx(
        expected, abs=0.01
    )


def test_categories_without_matching_names_go_by_rising_id(cli):
    command = annotated(9, "abcdefghi", sorted(CATEGORY_IDS))
    assert json.loads(cli(*command, "-m", "shapes").out)["AP50"] > 85
    assert cli(*annotated(9, "abcdefghi"), "-m", "shapes").refused("--names")
    command = annotated(9, [*CLASS_NAMES[:8], "other"])
    assert "lacks 1 class(es), which were not scored: other" in cli(*command, "-m", "shapes").err


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("area", "big"),
        ("bbox", []),
        ("bbox", [0, 0, float("inf"), 9]),
        ("bbox", [9, 9, -5, 9]),
        ("iscrowd", 2),
        ("image_id", 7),
        ("category_id", 1),
    ],
)
def test_broken_annotations_are_named(cli, field, value):
    command, dataset = annotated(1), json.loads(Path("truth.json").read_text())
    dataset["annotations"] = [{**box, field: value} for box in dataset["annotations"]]
    Path("truth.json").write_text(json.dumps(dataset))
    assert cli(*command, "-m", "shapes").refused(field)


def test_a_size_that_is_no_number_is_named(cli):
    command, dataset = annotated(1), json.loads(Path("truth.json").read_text())
    dataset["images"][0]["width"] = "wide"
    Path("truth.json").write_text(json.dumps(dataset))
    assert cli(*command, "-m", "shapes").refused("width is not a number")


def test_no_detections_score_zero_and_mismatches_are_refused(cli):
    command = annotated(3)
    assert json.loads(cli(*command, "-m", "shapes", "--conf", 1).out)["AP"] == 0
    Path("r.json").write_text(
        '[{"image_id": 500, "category_id": 1, "bbox": [0, 0, 9, 9], "score": 1}]'
    )
    assert cli(*command, "--results", "r.json").refused("category_id 1")
    Path("r.json").write_text(
        '[{"image_id": 0, "category_id": 3, "bbox": [0, 0, 9, 9], "score": 1}]'
    )
    assert cli(*command, "--results", "r.json").refused("image_id 0")
    assert cli("eval", "scenes", "r.json", "-m", "shapes").refused("not COCO annotations")
    Image.new("RGB", (9, 9)).save("scenes/s0.jpg")
    assert cli(*command, "-m", "shapes").refused("s0.jpg", "annotated as")


@pytest.mark.parametrize(
    ("name", "hard", "weighted"),
    [
        ("megvii-416", 31.30, 32.24),
        ("legacy-416", 31.24, 31.05),
        ("heads-640", 34.20, 34.41),
        ("scrambled-640", 34.20, 34.41),
    ],
)
def test_real_models_reach_their_recorded_ap(real_data, cli, name, hard, weighted):
    command = "eval", real_data / "coco/images", real_data / "coco/instances.json", "--json"
    for preset, expected in ("megvii", hard), ("default,clip=none", weighted):
        run = cli(*command, "-m", real_data / "models" / f"nano-{name}.onnx", "--preset", preset)
        assert json.loads(run.out)["AP"] == pytest.approx(expected, abs=0.05)


def test_coco_results_carry_cocos_own_ids(real_data, cli):
    options = "--preset", "megvii", "--conf", 0.001, "--iou", 0.65, "--format", "coco"
    run = cli(
        "detect",
        real_data / "coco/images",
        "-m",
        real_data / "models/nano-megvii-416.onnx",
        *options,
    )
    Path("r.json").write_text(run.out)
    run = cli(
        "eval", real_data / "coco/images", real_data / "coco/instances.json", "--results", "r.json"
    )
    assert "\nAP         31.30\n" in run.out
