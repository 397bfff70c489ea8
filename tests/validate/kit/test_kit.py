import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from exports import derive

import npyolox
from npyolox.model.official import SHAPES_MODEL
from npyolox.testing import assert_detections_close
from npyolox.validate.kit.cases import standard_cases
from npyolox.validate.kit.folder import check_kit, write_kit


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    write_kit(folder := tmp_path_factory.mktemp("kit"), standard_cases())
    return folder


@pytest.fixture
def kit(original, here):
    return Path(shutil.copytree(original, "kit"))


def answer_perfectly(kit, suffix=".bin"):
    for case in json.loads((kit / "manifest.json").read_text())["cases"]:
        folder = kit / case["name"]
        for name in case["expected"]:
            shutil.copy(folder / "expected" / f"{name}{suffix}", folder / "answers")
        if case["error"]:
            (folder / "answers" / "error.txt").touch()


def failures(kit):
    return [grade.case for grade in check_kit(kit) if grade.verdict == "fail"]


@pytest.mark.parametrize(
    ("case", "name", "value"),
    [
        ("nms-at-threshold", "keep", [0, 1]),
        ("nms-chain", "keep", [0, 2]),
        ("nms-ties", "keep", [0]),
        ("nms-classes", "keep", [0, 1]),
        ("nms-half-precision", "keep", [0]),
        ("nms-non-finite-box", "keep", [2, 3]),
        ("weighted-nms-zero-weights", "boxes", [[0, 0, 10, 10], [6, 0, 16, 10]]),
        ("postprocess-anchor-161", "detections", [[8, 16, 16, 24, 0.99975, 0]]),
        ("postprocess-one-nan", "detections", [[64, 0, 72, 8, 0.99975, 0]]),
        ("postprocess-minus-infinity-flat", "detections", [[64, 0, 72, 8, 0.99975, 1]]),
        ("weighted-nms-non-finite-weight", "keep", [1]),
        ("postprocess-at-conf", "detections", [[60, -4, 68, 4, 0.25, 0]]),
        ("unletterbox-centered-722x1280-in-640x640", "boxes", [[320, 180, 960, 540]]),
    ],
)
def test_expected_values_are_the_written_rules(original, case, name, value):
    np.testing.assert_allclose(
        np.load(original / case / "expected" / f"{name}.npy"), value, atol=1e-4
    )


def test_just_the_bad_inputs_expect_an_error(original):
    cases = json.loads((original / "manifest.json").read_text())["cases"]
    bad = "threshold-(45|negative|nan)|wrong-size|size-1080|only-nan|load-(truncated|empty|text)"
    assert [c["name"] for c in cases if c["error"]] == [
        c["name"] for c in cases if re.search(bad, c["name"])
    ]


@pytest.mark.parametrize("suffix", [".bin", ".npy"])
def test_grading(kit, cli, suffix):
    assert cli("vectors", "--check", kit).refused("no answers")
    answer_perfectly(kit, suffix)
    run = cli("vectors", "--check", kit)
    assert run.status == 0
    assert " 0 failed, 0 in stages" in run.out

    def spoil(case, name, change):
        (kit / case / "answers" / f"{name}{suffix}").unlink()
        np.save(
            kit / case / "answers" / name, change(np.load(kit / case / "expected" / f"{name}.npy"))
        )

    spoil("postprocess-crowd-megvii", "detections", lambda rows: rows[::-1])  # order is free
    spoil("sigmoid-extremes", "y", lambda y: y * np.nan)
    spoil("nms-chain", "keep", lambda keep: keep[:1])
    spoil("postprocess-shapes", "detections", lambda rows: rows + np.float32([0.01, 0, 0, 0, 0, 0]))
    (kit / "nms-ties" / "answers" / f"keep{suffix}").unlink()
    (kit / "nms-threshold-45" / "answers" / "error.txt").unlink()
    assert failures(kit) == [
        "sigmoid-extremes",
        "nms-chain",
        "nms-ties",
        "nms-threshold-45",
        "postprocess-shapes",
    ]
    assert cli("vectors", "--check", kit).status == 1
    assert cli("vectors", "-o", kit).refused("not an empty folder")


def test_a_users_own_model(cli, photos, shapes):
    assert cli("vectors", "-o", "own", "-m", "shapes", photos / "1.jpg").status == 0
    rows = np.load("own/postprocess-model/expected/detections.npy")
    np.testing.assert_allclose(rows[:, :4], shapes(photos / "1.jpg").xyxy, atol=1e-3)
    assert len(np.load("own/candidates-model/expected/detections.npy")) > len(rows)
    assert cli("vectors", "-o", "other", "-m", "shapes").refused("IMAGE")


@pytest.mark.filterwarnings("ignore:left out")
def test_the_fast_path_passes_every_case(kit):
    def answer(stage, given, settings):
        recipe = npyolox.Recipe(**settings.get("recipe", {}))
        shape = tuple(given.get("input_shape", ()))
        outputs = [given[name] for name in given if name.startswith("output")]
        if "image_shape" in given:
            letterbox = npyolox.Letterbox.fit(given["image_shape"], shape, recipe.placement)
        if stage.endswith("nms"):
            boxes, scores, classes = given["boxes"], given["scores"], given["class_ids"]
            threshold = given["iou_threshold"][0]
        match stage:
            case "preprocess":
                return {"tensor": npyolox.preprocess(given["image"], shape, recipe)[0]}
            case "sigmoid":
                return {"y": npyolox.sigmoid(given["x"])}
            case "decode":
                return {"decoded": npyolox.decode_outputs(outputs, shape)}
            case "iou":
                return {"iou": npyolox.box_iou(given["boxes"], given["boxes"])}
            case "nms":
                return {"keep": npyolox.batched_nms(boxes, scores, classes, threshold)}
            case "weighted-nms":
                keep, merged = npyolox.weighted_nms(
                    boxes, scores, threshold, class_ids=classes, weights=given["weights"]
                )
                return {"keep": keep, "boxes": merged}
            case "unletterbox":
                return {"boxes": letterbox.to_image(given["boxes"])}
            case "postprocess":
                rules, layout = settings["preset"], settings["layout"]
                (found,) = npyolox.postprocess(
                    outputs,
                    shape,
                    preset=npyolox.Preset(**rules),
                    layout=npyolox.Layout(**layout),
                    letterboxes=letterbox,
                )
                return {"detections": np.c_[found.xyxy, found.confidence, found.class_id]}
        return {}

    for case in json.loads((kit / "manifest.json").read_text())["cases"]:
        folder = kit / case["name"]
        given = {name: np.load(folder / "inputs" / f"{name}.npy") for name in case["inputs"]}
        try:
            for name, array in answer(case["stage"], given, case["settings"]).items():
                np.save(folder / "answers" / name, array)
        except npyolox.InputError:
            (folder / "answers" / "error.txt").touch()
    assert failures(kit) == []
    assert sum(grade.verdict == "pass" for grade in check_kit(kit)) > 100


def test_a_port_of_one_recipe_and_preset_can_pass(kit, cli):
    megvii = "--recipe", "megvii", "--preset", "megvii", "--layout", "megvii"
    assert cli("vectors", "-o", "part", *megvii).status == 0
    names = [path.name for path in Path("part").iterdir() if path.is_dir()]
    assert {"preprocess-megvii-up", "nms-chain", "postprocess-crowd-megvii-flat"} <= set(names)
    assert not [name for name in names if re.search("legacy|stretch|weighted|cpp|strict", name)]
    answer_perfectly(Path("part"))
    for name in names:
        shutil.copytree(f"part/{name}/answers", kit / name / "answers", dirs_exist_ok=True)
    assert cli("vectors", "--check", kit).status == 1
    assert cli("vectors", "--check", kit, *megvii).status == 0
    assert cli("vectors", "--check", kit, "--stage", "sigmoid").out.startswith("pass  sigmoid-ex")
    assert cli("vectors", "--check", kit, "--stage", "nsm").refused("weighted-nms")
    assert cli("vectors", "--check", kit, "--recipe", "megvi").refused("unknown recipe")


def test_shapes_and_settings_are_plain_words(original):
    case = original / "postprocess-crowd-megvii-cpp"
    assert (case / "inputs/output1.shape").read_text() == "4 1 8 4 6\n"
    for path in original.glob("*/settings.txt"):
        assert {len(line.split()) for line in path.read_text().splitlines()} == {2}
    settings = dict(map(str.split, (case / "settings.txt").read_text().splitlines()))
    assert (settings["preset.conf"], settings["preset.agnostic"]) == ("0.3", "1")


def test_plain_onnxruntime_passes_the_kit_of_a_prepared_model(cli, photos):
    npyolox.prepare("shapes", "fast.onnx")
    assert (
        cli("vectors", "-o", "kit", "-m", "fast.onnx", photos / "1.jpg", "--conf", 0.99).status == 0
    )
    tensor = np.load("kit/inference-model/inputs/tensor.npy")
    outputs = onnxruntime.InferenceSession("fast.onnx").run(None, {"images": tensor})
    for index, output in enumerate(outputs):
        np.save(f"kit/inference-model/answers/output{index}", output)
    assert cli("vectors", "--check", "kit").out.endswith(
        "1 passed, 0 failed, 3 in stages with no answers\n"
    )


@pytest.mark.parametrize("layout", ["decoded", "hailo", "mmdeploy", "scrambled", "rect"])
def test_the_kit_of_any_export_holds_its_detections(cli, photos, here, layout):
    options, words = (
        {"classes": [0, 1, 2, 8], "max_det": 3},
        ["--classes", "0,1,2,8", "--max-det", 3],
    )
    if layout == "rect":
        npyolox.prepare("shapes", model := "fast.onnx")
        options |= {"rect": True, "recipe": "megvii,placement=center,resize=pillow-bicubic"}
        words += ["--rect", "--recipe", options["recipe"]]
    else:
        model = derive(SHAPES_MODEL, layout, here)
    assert cli("vectors", "-o", "kit", "-m", model, photos / "1.jpg", *words).status == 0
    expected = np.load("kit/postprocess-model/expected/detections.npy")
    assert len(expected) > 1
    assert_detections_close(npyolox.Detector(model, **options)(photos / "1.jpg"), expected)


@pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
def test_the_c_program_in_the_docs_passes_and_a_planted_fault_does_not(kit):
    page = (Path(__file__).parents[3] / "docs" / "vectors.md").read_text(encoding="utf-8")
    (source,) = re.findall(r"```c\n(.*?)```", page, re.DOTALL)

    def run(text):
        Path("nms.c").write_text(text)
        subprocess.run(["cc", "-Wall", "-Werror", "nms.c", "-o", "nms", "-lm"], check=True)
        for case in kit.glob("nms-*"):
            subprocess.run(["./nms", case], check=True)
        return failures(kit)

    assert run(source) == []
    assert "nms-at-threshold" in run(source.replace("> threshold", ">= threshold"))
